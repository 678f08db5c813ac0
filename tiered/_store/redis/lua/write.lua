-- One commit: see `writes.py`. KEYS[6] is its receipt, if it leaves one, and KEYS[7..] its entries,
-- unless they are on shards. ARGV[2..5]: the channel, its header, and the groups and tags to check.
-- Then its changes, and its edits.
-- Lua makes each function anew at each run, so the rarely needed ones are included where they are.
-- include clock
local meta, log, tags, channel = KEYS[1], KEYS[2], KEYS[3], ARGV[2]
local header, receipt, hash, time = ARGV[3], KEYS[6], meta, told == '' and now[1] + now[2] / 1e6
-- include request
local logged_at = now[1] .. '.' .. string.sub('00000' .. now[2], -6)

-- Returns the log's state, or an error alone. The server is checked once in a hundredth of a
-- second, which is too short for a restart or a failover.
local function state_of_log(is_broken)
  local moment = string.sub(logged_at, 1, -5)
  local got = redis.pcall('HMGET', meta, 'epoch', 'head', 'mark', 'bytes', 'span', 'room', 'due', 'held', 'checked')
  local head = not is_broken and got[9] == moment and #(got[1] or '') == 8 and #(got[3] or '') == 16 and count(got[2])
  if head then return got[1], head, got[3], tonumber(got[4]) or 0, got[5], got[6], got[7], got[8] end

  local sharded, fresh_epoch = sharded == 1, nil
  -- include server
  -- include epoch
  local sound, refusal = is_sound()
  if refusal then return refusal end
  if is_broken then redis.call('UNLINK', KEYS[2]) end
  if is_broken or not sound then
    local high, low = string.match(redis.sha1hex(ARGV[3] .. logged_at), '(........)(........)')
    fresh_epoch = struct.pack('I4I4', tonumber(high, 16), tonumber(low, 16))
    state = new_epoch(state)
  end
  redis.call('HSET', meta, 'checked', moment)
  return state.epoch, state.head, state.mark, state.bytes, state.span, state.room, state.due, state.held
end

local log_epoch, head, mark, bytes, span, room, due, held = state_of_log()
if not head then return log_epoch end

local stale = log_epoch ~= epoch or head < known
if touches == 1 then
  -- include old_nodes
  stale = stale or has_old_nodes()
end
if head > known then -- Else no floor is above what the node knows.
  for group in string.gmatch(ARGV[4], '[^\n]+') do
    stale = stale or (tonumber(redis.call('HMGET', meta, 'floor:' .. group)[1]) or 0) > known
  end
  if ARGV[5] ~= '' then
    -- include floors
    for tag in string.gmatch(ARGV[5], '[^\n]+') do
      stale = stale or floor_of(tag, meta, tags, KEYS[4], head) > known
    end
  end
end

-- The caller of an overdue change may have left, and its floor would end the values stored since.
for i = 1, overdue and changes or 0 do
  local names_at, kind, namespace = cmsgpack.unpack_limit(ARGV[5 + i], 2, 1)
  expired = expired or kind == CLEAR
  if not expired and (tonumber(redis.call('HMGET', meta, 'tagged')[1]) or 0) > known then
    expired = kind == TAG or kind == ALL_TAGS
    -- A variant's `set` has first raised the floor of its key. On shards, the key has changed already.
    for _, name in ipairs(kind == KEY and not late and select(2, cmsgpack.unpack_one(ARGV[5 + i], names_at)) or {}) do
      expired = expired or (tonumber(redis.pcall('ZSCORE', KEYS[4], '{' .. namespace .. '}' .. name)) or 0) > known
    end
  end
end

local on_shard, overtaken = false, overdue and head ~= known
-- include edit

-- By change, whether one of its edits has ended the copies. One with no edits is always logged.
local replies, ends, at = {}, {}, 6 + changes
for i = 7, #KEYS do
  local change, arguments, verb, flags, milliseconds, number, floor = struct.unpack(EDIT, ARGV[at])
  local outcome, ends_copies, entry = edit(KEYS[i], at, verb, flags, milliseconds, number, floor)
  -- include reply
  replies[i - 6], ends[change + 1], at = reply, ends[change + 1] or ends_copies or false, at + arguments
end

local logged, published = {}, true
for i = 1, expired and 0 or changes do
  if ends[i] ~= false then logged[#logged + 1] = ARGV[5 + i] end
end
if logged[1] then
  local payload = (#logged < 16 and string.char(146, 1, 144 + #logged) or struct.pack('>BBBH', 146, 1, 220, #logged))
    .. table.concat(logged)
  local position, message
  for _ = 1, 2 do
    position = string.format('%d', head + 1)
    message = 'E' .. log_epoch .. string.rep('0', 16 - #position) .. position .. mark .. id .. payload
    local added = redis.pcall('XADD', log, position .. '-0', 'e', message, 't', logged_at)
    if type(added) ~= 'table' then break end
    -- Someone else wrote to the stream, unless the fault is one that a new stream has too.
    if not string.find(added.err, 'equal or smaller') and not string.find(added.err, 'exhausted')
      and not string.find(added.err, 'WRONGTYPE') then
      return added
    end
    log_epoch, head, mark, bytes, span, room, due, held = state_of_log(true)
    if not head then return log_epoch end
  end

  room, bytes = tonumber(room) or math.huge, bytes + #message + EVENT_OVERHEAD
  if bytes > LOG_SPAN_BYTES or bytes > room / LOG_SHARE then
    redis.call('XTRIM', log, 'MINID', count(span) and span or 0)
    redis.call('HSET', meta, 'span', position)
    bytes = 0
  end
  -- Release 0.2 takes an event without `floored` for one that left no floors for its keys.
  redis.call('HSET', meta, 'head', position, 'mark', id, 'bytes', string.format('%d', bytes), 'floored', position)
  if ARGV[5] ~= '' then redis.call('HSET', meta, 'tagged', position) end
  for i = 1, #logged do
    local change = logged[i]
    -- include raise
  end
  head, mark = head + 1, id
  local forced = false
  -- include publish
end

local facts = (logged[1] and 1 or 0) + (stale and 2 or 0) + (expired and 4 or 0) + (published and 0 or 8)
local reply = struct.pack(RECEIPT, time, log_epoch, head, facts) .. table.concat(replies)
if receipt then redis.call('SET', receipt, reply, 'PX', kept) end
return reply
