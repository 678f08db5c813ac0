-- A witness has sent again what Redis lost, so earlier entries count. ARGV[6..]: pairs of a floor
-- and its group, then of a floor and its tag.
-- include when_full
local meta, tags = KEYS[1], KEYS[2]
local epoch, base, root, horizon, groups = ARGV[1], ARGV[2], ARGV[3], ARGV[4], tonumber(ARGV[5])
local state = redis.pcall('HMGET', meta, 'epoch', 'start', 'base', 'horizon', 'restored', 'intact')
if state[1] ~= epoch then return 0 end

for i = 6, 5 + 2 * groups, 2 do
  local field = 'floor:' .. ARGV[i + 1]
  if (tonumber(redis.call('HMGET', meta, field)[1]) or 0) < tonumber(ARGV[i]) then
    redis.call('HSET', meta, field, ARGV[i])
  end
end
-- A witness that remembers more lowers the horizon, unless floors have been trimmed since.
if horizon ~= '' and state[4] == state[5] and tonumber(horizon) < (tonumber(state[4]) or 0)
  and tonumber(redis.pcall('ZSCORE', tags, '')) then
  for i = 6 + 2 * groups, #ARGV, 2 do
    redis.call('ZADD', tags, 'GT', ARGV[i], ARGV[i + 1])
  end
  redis.call('HSET', meta, 'horizon', horizon, 'restored', horizon)
end
if state[2] == state[3] then redis.call('HSET', meta, 'base', base, 'root', root) end
if tonumber(base) < (tonumber(state[6]) or 0) then redis.call('HSET', meta, 'intact', base) end
return 1
