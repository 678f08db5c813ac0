-- From now on, the keys of these namespaces leave floors when they are invalidated.
-- include when_full
-- include floors
local state = redis.pcall('HMGET', KEYS[1], 'epoch', 'head')
if state[1] ~= ARGV[1] then return 0 end
open_input_floors(KEYS[2], tonumber(state[2]) or 0)
for i = 2, #ARGV do
  local field = 'follow:' .. ARGV[i]
  if not redis.call('HMGET', KEYS[1], field)[1] then redis.call('HSET', KEYS[1], field, state[2]) end
end
return 1
