-- Nil if the ACL denies it. Asking first keeps that out of the server's ACL log.
local function info(section)
  if told ~= '' then return told end
  local known, allowed = pcall(redis.acl_check_cmd, 'INFO', section)
  if known and not allowed then return nil end
  local text = redis.pcall('INFO', section)
  return type(text) == 'string' and text or ''
end

local replication, replication_id
-- Sets those two. False if they are hidden.
local function identify()
  replication = info('replication')
  local _, at = string.find(replication or '', 'master_replid:', 1, true)
  replication_id = at and string.sub(replication, at + 1, at + 40) or ''
  return at or not replication or told ~= ''
end
