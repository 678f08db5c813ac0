-- The nodes' reports, and when each lapses. With arguments, post one; without, list them all.
-- include when_full
-- include clock
local reports, deadlines = KEYS[1], KEYS[2]
local now = now[1] * 1000 + math.floor(now[2] / 1000)

for _, node in ipairs(redis.call('ZRANGE', deadlines, 0, now, 'BYSCORE')) do
  redis.call('HDEL', reports, node)
  redis.call('ZREM', deadlines, node)
end
-- Without their deadlines, the reports of dead nodes would stay for ever.
if redis.call('ZCARD', deadlines) == 0 then redis.call('UNLINK', reports) end
if #ARGV == 1 then return redis.call('HGETALL', reports) end

local node, data, milliseconds = ARGV[2], ARGV[3], tonumber(ARGV[4])
if data == '' then return redis.call('HDEL', reports, node) end
redis.call('HSET', reports, node, data)
redis.call('ZADD', deadlines, now + milliseconds, node)
for _, key in ipairs(KEYS) do
  if redis.call('PTTL', key) < milliseconds then redis.call('PEXPIRE', key, milliseconds) end
end
return 1
