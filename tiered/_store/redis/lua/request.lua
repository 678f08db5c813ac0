-- The start of a write: whether Redis is full, whether the request is in time, and whether it has
-- run before. Takes `header`, `receipt`, a `hash` that it may write, and `time` if that is known.
local id, epoch, known, node_time, prompt, deadline, late, touches, sharded, changes, kept =
  struct.unpack('<c16c8ddddBBBHs', header)
late = late == 1
local full, has_run
-- The receipt can be claimed only by the request's first copy, and only while Redis has room.
local claimed = receipt and not late and redis.pcall('SET', receipt, '', 'NX', 'PX', kept)
if not claimed or claimed.err then
  if claimed and not string.find(claimed.err, 'OOM') then return claimed end
  -- Redis lets a script that has begun to write go on when memory is full, so begin with a write
  -- that needs none. A replica refuses it.
  local begun = hash and redis.pcall('HDEL', hash, '')
  if type(begun) == 'table' and not string.find(begun.err, 'WRONGTYPE') then return begun end
  local earlier = receipt and redis.call('MGET', receipt)[1] or ''
  if earlier ~= '' and not late then return earlier end
  -- A late write is given the receipt of its first attempt, which may have ended the entry.
  full, has_run = claimed, (string.byte(earlier, 26) or 0) % 4 >= 2
end
if late then receipt = nil end
if receipt and not time then
  -- Where scripts have no TIME, an expiry at a known time tells it.
  local ahead = math.floor(deadline + 86400) * 1000
  redis.call('SET', receipt, '', 'PXAT', string.format('%d', ahead))
  time = (ahead - redis.call('PTTL', receipt)) / 1000
  redis.call('PEXPIRE', receipt, kept)
end
time = time or 0
local overdue, expired = time > prompt, time > deadline
