-- KEYS[4..]: entries to delete. ARGV[9..]: a lease or '' for each, then the groups, then the tags.
local mark, payload = ARGV[4], ARGV[5]
local groups, lease_ms = tonumber(ARGV[6]), ARGV[7]
local overhead, span_bytes, max_floors = string.match(ARGV[8], '(%d+) (%d+) (%d+)')

local function add(state)
  local message = 'E' .. state.epoch .. string.format('%016d', state.head + 1)
    .. state.mark .. mark .. payload
  local id = redis.pcall('XADD', log, string.format('%d-0', state.head + 1), 'e', message)
  return message, id
end

local state = current_epoch()
local message, id = add(state)
if type(id) == 'table' then
  -- Someone else wrote to the stream, unless the fault is one that a new stream has too.
  if not string.find(id.err, 'equal or smaller') and not string.find(id.err, 'exhausted') then
    return id
  end
  state = new_epoch()
  message = add(state)
end
local position = state.head + 1

local bytes, span = state.bytes + #message + overhead, state.span
if bytes > tonumber(span_bytes) then
  redis.call('XTRIM', log, 'MINID', string.format('%d', span))
  bytes, span = 0, position
end
redis.call('HSET', meta, 'head', position, 'mark', mark, 'bytes', bytes, 'span', span)

local at = 9
for i = 4, #KEYS do
  if ARGV[at] == '' then
    redis.call('UNLINK', KEYS[i])
  else
    redis.call('SET', KEYS[i], ARGV[at], 'PX', lease_ms)
  end
  at = at + 1
end
for i = at, at + groups - 1 do
  redis.call('HSET', meta, 'floor:' .. ARGV[i], position)
end
if at + groups <= #ARGV then
  for i = at + groups, #ARGV do
    redis.call('ZADD', tags, position, ARGV[i])
  end
  local excess = redis.call('ZCARD', tags) - 1 - max_floors
  if excess > 0 then
    redis.call('HSET', meta, 'horizon', redis.call('ZRANGE', tags, excess, excess, 'WITHSCORES')[2])
    redis.call('ZREMRANGEBYRANK', tags, 1, excess)
  end
end

redis.call('PUBLISH', channel, message)
return {state.epoch, position}
