-- One edit, where the log is out of reach. KEYS: the entry, and a receipt unless it only invalidates.
local now = redis.pcall('TIME')
local header, receipt, hash, time = ARGV[1], KEYS[2], KEYS[2], now[2] and now[1] + now[2] / 1e6
-- include request
local on_shard, overtaken, stale = true, overdue, false
-- include edit

local outcome, ends_copies, entry = edit(KEYS[1], 2, select(3, struct.unpack(EDIT, ARGV[2])))
-- include reply
reply = struct.pack(RECEIPT, time, epoch, 0, 0) .. reply
if receipt then redis.call('SET', receipt, reply, 'PX', kept) end
return reply
