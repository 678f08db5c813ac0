-- Redis lets a script that has begun to write go on when memory is full, so begin with a write
-- that needs none. A replica refuses it. Flags in a first line do the same, but only from 7.0 on.
local begun = redis.pcall('HDEL', KEYS[1], '')
if type(begun) == 'table' and not string.find(begun.err, 'WRONGTYPE') then return begun end
