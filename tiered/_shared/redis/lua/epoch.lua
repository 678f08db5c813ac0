-- The start of every script that writes the log. Its three keys live and die together.
local meta, log, tags = KEYS[1], KEYS[2], KEYS[3]
local channel, fresh_epoch, shard_ids = ARGV[1], ARGV[2], ARGV[3]

-- Asking the ACL first keeps a denied INFO out of the server's ACL log.
local function replication_id()
  local known, allowed = pcall(redis.acl_check_cmd, 'INFO', 'replication')
  local info = known and allowed and redis.pcall('INFO', 'replication')
  return type(info) == 'string' and string.match(info, 'master_replid:(%x+)') or ''
end

local function new_epoch()
  local state = {
    epoch = fresh_epoch, head = 0, mark = fresh_epoch .. fresh_epoch,
    lineage = replication_id() .. shard_ids, bytes = 0, span = 0,
  }
  redis.call('UNLINK', meta, log, tags)
  redis.call('HSET', meta, 'format', 1, 'epoch', state.epoch, 'head', 0, 'mark', state.mark,
    'lineage', state.lineage, 'bytes', 0, 'span', 0)
  -- Placeholders, so that a missing key always means a lost one.
  redis.call('XADD', log, '0-1', 'e', '')
  redis.call('ZADD', tags, 0, '')
  redis.pcall('PUBLISH', channel, 'N')
  return state
end

local function current_epoch()
  local got = redis.pcall('HMGET', meta, 'epoch', 'head', 'mark', 'lineage', 'bytes', 'span')
  local function count(text)
    return text and #text < 16 and string.match(text, '^%d+$') and tonumber(text)
  end
  local state = {
    epoch = got[1], head = count(got[2]), mark = got[3],
    lineage = got[4], bytes = count(got[5]), span = count(got[6]),
  }
  local whole = state.epoch and #state.epoch == 8 and state.mark and #state.mark == 16
    and state.head and state.lineage and state.bytes and state.span
    and type(redis.pcall('XLEN', log)) == 'number'
    and type(redis.pcall('ZSCORE', tags, '')) == 'string'
  return whole and state or new_epoch()
end
