#!lua flags=no-writes
local state = redis.pcall('HMGET', KEYS[1], 'epoch', 'horizon')
if state[1] ~= ARGV[1] or type(redis.pcall('ZSCORE', KEYS[2], '')) ~= 'string' then return false end
local floors = {}
for i = 2, #ARGV do
  floors[i - 1] = tonumber(redis.call('ZSCORE', KEYS[2], ARGV[i]) or state[2]) or 0
end
return floors
