-- One edit, where the log is out of reach. KEYS: the entry, and a receipt unless it only invalidates.
local time = redis.pcall('TIME')
local call, answer = begin(ARGV[1], KEYS[2], time[2] and time[1] + time[2] / 1e6, KEYS[2])
if not call then return answer end
call.on_shard, call.overtaken = true, call.overdue

local reply, outcomes = {0, ''}, {}
note(reply, outcomes, select(3, edit(call, KEYS[1], 2)))
return finish(call, reply, outcomes)
