-- Begins an epoch if Redis may have lost anything. Takes the log's keys, its `channel`, a random
-- `fresh_epoch`, and whether entries are `sharded`.
local function run_id()
  return string.match(info('server') or '', 'run_id:(%x+)') or ''
end

local function read_state()
  local got = redis.pcall('HMGET', meta, 'epoch', 'head', 'mark', 'lineage', 'bytes', 'span',
    'room', 'due', 'held')
  local state = {
    epoch = got[1], head = count(got[2]), mark = got[3], lineage = got[4], bytes = count(got[5]),
    span = got[6], room = got[7], due = got[8], held = got[9],
  }
  local whole = state.epoch and #state.epoch == 8 and state.mark and #state.mark == 16
    and state.head and state.lineage and state.bytes and count(state.span)
  return whole and state or nil
end

local function has_tags()
  return tonumber(redis.pcall('ZSCORE', tags, '')) ~= nil
end

-- Without `meta`, the log's last entry still tells where the epoch ended.
local function last_logged()
  local found = redis.pcall('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
  local message = found and found[2][2] or ''
  local head = #message >= 57 and string.sub(message, 10, 10) == '0' and count(string.sub(message, 11, 25))
  return head and {
    epoch = string.sub(message, 2, 9), head = head, mark = string.sub(message, 42, 57), lineage = '',
  }
end

-- What is still there stays, for a witness to vouch for. Positions go by the clock, so that they
-- are above all earlier ones, forgotten or not.
local function new_epoch(old, known_position, surveyed)
  local length, tags_kept = redis.pcall('XLEN', log), has_tags()
  local ended = old or length ~= 0 and last_logged()
  local start = string.format('%d', math.max(clock(), (ended and ended.head or 0) + 1,
    (known_position or 0) + 1))
  local lost = old and tags_kept and 0 or (old or tags_kept or length ~= 0) and 1 or 2
  if not old then
    redis.call('UNLINK', meta)
    -- Its size is no longer known.
    if ended then redis.call('XTRIM', log, 'MAXLEN', 10000) else redis.call('UNLINK', log) end
  end
  -- The epoch's start, as an event's header under another letter.
  local header = 'S' .. fresh_epoch .. '0' .. start .. string.rep(fresh_epoch, 4)
  if type(redis.pcall('XADD', log, start .. '-0', 'e', header)) == 'table' then
    redis.call('UNLINK', log)
    redis.call('XADD', log, start .. '-0', 'e', header)
  end
  if lost > 0 then
    redis.call('UNLINK', tags)
    redis.call('ZADD', tags, 0, '')
    redis.call('HSET', meta, 'horizon', start, 'restored', start)
    redis.call('HDEL', meta, 'general')
    redis.call('UNLINK', KEYS[4], KEYS[5])
  end
  local prior = tostring(lost)
  if ended then
    local alive = old and (count(redis.call('HMGET', meta, 'alive')[1]) or 0) or now[1]
    prior = prior .. ended.epoch .. ended.mark .. string.format('%d %d ', ended.head, alive)
      .. ended.lineage
  end
  redis.call('HSET', meta, 'format', 1, 'epoch', fresh_epoch, 'head', start,
    'mark', fresh_epoch .. fresh_epoch, 'lineage', replication_id .. (surveyed or ''),
    'bytes', old and old.bytes or 0, 'span', old and old.span or 0, 'floored', start,
    'start', start, 'base', start, 'root', '', 'prior', prior, 'run', run_id(),
    'withheld', old and old.held or 0)
  redis.call('HDEL', meta, 'held', 'shown', 'checked')
  if not redis.call('HMGET', meta, 'intact')[1] then redis.call('HSET', meta, 'intact', start) end
  if sharded and (surveyed or '') == '' then redis.call('HSET', meta, 'unsurveyed', 1) end
  redis.pcall('PUBLISH', channel, 'N')
  return read_state()
end

-- A primary with an unknown replication id was restarted or promoted, and may lack recent writes.
-- But a backup or a first replica gives it a new id too, in the same run and with no former one.
local function is_the_same_server(state)
  if string.find(state.lineage, replication_id, 1, true) then return true end
  local run = redis.call('HMGET', meta, 'run')[1]
  if run ~= run_id() or not string.find(replication, 'master_replid2:0+%s') then return false end
  state.lineage = replication_id .. ' ' .. string.sub(state.lineage, 41)
  redis.call('HSET', meta, 'lineage', state.lineage)
  return true
end

local state = read_state()

-- The second result is an error to return.
local function is_sound()
  if not identify() then return false, {err = HIDDEN} end
  if state and has_tags() and type(redis.pcall('XLEN', log)) == 'number' and is_the_same_server(state) then
    return true
  end
  -- An epoch has to name its server.
  return false, told ~= '' and not string.find(told, 'run_id:') and {err = HIDDEN}
end
