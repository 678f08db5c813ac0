-- A publish costs Redis time for each subscriber, whatever it carries. So in a large fleet each one
-- runs up a debt of time, `due`, and events that come before then are `held` for the next.
-- `shown` is the last head that was all published on a checked server, and when.
local function show(position, mark)
  return string.format('0%d %d ', clock(), position) .. mark
end

local function publish(position, mark, message, forced)
  local due, time = tonumber(state.due) or 0, state.due and clock() or 0
  if due > time + LONGEST_GAP then due = time end -- The clock was set back.
  if time < due and not forced then
    if not state.held then redis.call('HSET', meta, 'held', string.format('%d', position)) end
    return false
  end
  if state.held then
    local parts, room = {'W\255'}, PAGE_BYTES
    local events = redis.call('XRANGE', log, string.format('%d', count(state.held) or position), '+')
    for i, event in ipairs(events) do
      room = room - #event[2][2]
      if room < 0 then break end -- Heartbeats fetch the rest.
      parts[2 * i], parts[2 * i + 1] = #event[2][2] .. ' ', event[2][2]
    end
    message = table.concat(parts)
    redis.call('HDEL', meta, 'held')
  end
  local audience = redis.call('PUBLISH', channel, message)
  if audience >= LARGE_FLEET then
    time = clock()
    due = math.min(math.max(due, time - BURST) + audience * GAP_A_SUBSCRIBER, time + LONGEST_GAP)
    redis.call('HSET', meta, 'due', string.format('%d', due), 'shown', show(position, mark))
  elseif state.due then
    redis.call('HDEL', meta, 'due')
  end
  return true
end

