-- Release 0.2 writes `shown` with no zero in front.
local function has_old_nodes()
  local got = redis.call('HMGET', meta, 'shown', 'old')
  return got[1] and string.byte(got[1]) ~= 48 or (tonumber(got[2]) or 0) > now[1] - OLD_NODES_LINGER
end
