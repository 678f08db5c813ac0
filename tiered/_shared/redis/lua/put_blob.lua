local data, milliseconds, conditional, expected = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
if conditional == '1' and (redis.call('MGET', KEYS[1])[1] or '') ~= expected then return 0 end
if data == '' then
  redis.call('UNLINK', KEYS[1])
else
  redis.call('SET', KEYS[1], data, 'PX', milliseconds)
end
return 1
