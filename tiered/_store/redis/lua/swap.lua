-- Change an entry only if it still begins with the stamp. A key of another type counts as empty.
local name, stamp, action, data = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local milliseconds, offset, channel = ARGV[4], ARGV[5], ARGV[6]
-- A large value is under this key already, and not in `data`. -1 says that it could not be moved.
local staged = KEYS[2]

local head = redis.pcall('GETRANGE', name, 0, 13)
if type(head) == 'table' then
  if not string.find(head.err, 'WRONGTYPE') then return head end
  head = ''
end
local matches = string.sub(head, 1, 13) == stamp
if staged and not (matches and not redis.pcall('RENAME', staged, name).err) then
  redis.call('UNLINK', staged)
  return matches and -1 or 0
end
if not matches then return 0 end

local reply
if staged then
  redis.call('PEXPIRE', name, milliseconds)
elseif action == '0' then
  reply = redis.pcall('SET', name, data, 'PX', milliseconds)
elseif action == '1' then
  reply = redis.pcall('SETRANGE', name, offset, data)
  local left = milliseconds ~= '0' and redis.call('PTTL', name) or -1
  if left >= 0 and left < tonumber(milliseconds) then redis.call('PEXPIRE', name, milliseconds) end
end
local refused = type(reply) == 'table' and reply.err
if refused and not string.find(refused, 'OOM') then return reply end
if action == '2' or (refused and action == '0') then redis.call('UNLINK', name) end

if channel ~= '' and string.byte(head, 14) == 1 then redis.call('PUBLISH', channel, 'W' .. name) end
return 1
