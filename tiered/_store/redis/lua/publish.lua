-- Publishes `message`, the event at `head`, after any that are `held`, and sets `published`. A
-- publish costs Redis time for each subscriber. So in a large fleet each publish moves `due` ahead,
-- and events that come before then are held back and published together.
local debt, tick = tonumber(due) or 0, due and clock() or 0
if debt > tick + LONGEST_GAP then debt = tick end -- The clock was set back.
published = forced or tick >= debt
if published then
  if held then
    local parts, bytes_left = {'W\255'}, PAGE_BYTES
    for i, event in ipairs(redis.call('XRANGE', log, string.format('%d', count(held) or head), '+')) do
      bytes_left = bytes_left - #event[2][2]
      if bytes_left < 0 then break end -- Heartbeats fetch the rest.
      parts[2 * i], parts[2 * i + 1] = #event[2][2] .. ' ', event[2][2]
    end
    message = table.concat(parts)
    redis.call('HDEL', meta, 'held')
  end
  local audience = redis.call('PUBLISH', channel, message)
  if audience >= LARGE_FLEET then
    tick = clock()
    debt = math.min(math.max(debt, tick - BURST) + audience * GAP_A_SUBSCRIBER, tick + LONGEST_GAP)
    -- `shown` is the last head that was all published on a checked server, and when.
    redis.call('HSET', meta, 'due', string.format('%d', debt), 'shown', string.format('0%d %d ', tick, head) .. mark)
  elseif due then
    redis.call('HDEL', meta, 'due')
  end
elseif not held then
  redis.call('HSET', meta, 'held', string.format('%d', head))
end
