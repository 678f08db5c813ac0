-- include floors
local meta, tags, inputs = KEYS[1], KEYS[2], KEYS[3]
local state = redis.pcall('HMGET', meta, 'epoch', 'head')
if state[1] ~= ARGV[1] or not tonumber(redis.pcall('ZSCORE', tags, '')) then return false end

local floors = {}
for i = 2, #ARGV do
  floors[i - 1] = whole_floor(ARGV[i], meta, tags, inputs, KEYS[4], tonumber(state[2]) or 0)
end
return floors
