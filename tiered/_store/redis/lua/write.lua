-- One commit: see `writes.py`. KEYS[5] is its receipt and KEYS[6..] its entries, unless they are on
-- shards. ARGV[5..7]: its header, and the groups and tags to check. Then each change, as its bytes
-- and what it does to the floors, and each edit.
local call, answer = begin(ARGV[5], KEYS[5], told == '' and now[1] + now[2] / 1e6, meta)
if not call then return answer end
local sound, refusal = is_sound(false)
if refusal then return refusal end
if not sound then state = new_epoch(state) end
call.on_log_clock, call.overtaken = true, call.overdue and state.head ~= call.known
call.stale = state.epoch ~= call.epoch or state.head < call.known or call.touches and has_old_nodes()

local changes, namespaces = {}, {}
for i = 1, call.changes do
  local kind, always, judged, late, began, namespace, at = struct.unpack('<BBBBds', ARGV[7 + 2 * i])
  if kind == KEY and not namespaces[namespace] then
    namespaces[namespace] = redis.call('HMGET', meta, 'follow:{' .. namespace .. '}', 'floor:2' .. namespace)
  end
  if judged == 1 and (tonumber(namespaces[namespace][2]) or 0) > call.known then call.stale = true end
  changes[i] = {kind, always == 1 and not call.expired, late, began, namespace, at}
end
if ARGV[6] ~= '' then
  for group in string.gmatch(ARGV[6], '[^\n]+') do
    if (tonumber(redis.call('HMGET', meta, 'floor:' .. group)[1]) or 0) > call.known then call.stale = true end
  end
  for tag in string.gmatch(ARGV[7], '[^\n]+') do
    if floor_of(tag, meta, tags, KEYS[4], state.head) > call.known then call.stale = true end
  end
end

local reply, outcomes, at = {0, '', '', 0, 0}, {}, 8 + 2 * call.changes
for i = 6, #KEYS do
  local change, after, outcome, ends_copies, entry = edit(call, KEYS[i], at)
  if ends_copies then changes[change + 1][2] = true end
  note(reply, outcomes, outcome, ends_copies, entry)
  at = after
end

local parts = {}
for i = 1, call.changes do
  if changes[i][2] then parts[#parts + 1] = ARGV[6 + 2 * i] end
end
local published = true
if #parts > 0 then
  local payload = (#parts < 16 and '\146\1' .. string.char(144 + #parts) or '\146\1\220' .. struct.pack('>H', #parts))
    .. table.concat(parts)
  local position, message, added
  for _ = 1, 2 do
    position = string.format('%d', state.head + 1)
    message = 'E' .. state.epoch .. string.rep('0', 16 - #position) .. position .. state.mark .. call.id .. payload
    added = redis.pcall('XADD', log, position .. '-0', 'e', message, 't', time)
    if type(added) ~= 'table' then break end
    -- Someone else wrote to the stream, unless the fault is one that a new stream has too.
    if not string.find(added.err, 'equal or smaller') and not string.find(added.err, 'exhausted')
      and not string.find(added.err, 'WRONGTYPE') then
      return added
    end
    identify()
    redis.call('UNLINK', log)
    state = new_epoch(state)
  end

  local bytes = state.bytes + #message + EVENT_OVERHEAD
  if bytes > math.min(LOG_SPAN_BYTES, state.room / LOG_SHARE) then
    redis.call('XTRIM', log, 'MINID', state.span)
    redis.call('HSET', meta, 'span', position)
    bytes = 0
  end
  -- Release 0.2 takes an event without `floored` for one that left no floors for its keys.
  redis.call('HSET', meta, 'head', position, 'mark', call.id, 'bytes', string.format('%d', bytes),
    'floored', position, 'checked', moment)

  local most = math.min(MAX_TAG_FLOORS, math.floor(state.room / FLOORS_SHARE))
  for i = 1, call.changes do
    local kind, is_logged, late, began, namespace, names_at = unpack(changes[i])
    if not is_logged then -- Nothing to raise.
    elseif kind == KEY then
      if namespaces[namespace][1] then raise_inputs(namespace, string.sub(ARGV[7 + 2 * i], names_at), position, most) end
    elseif kind == TAG then
      raise_tags(string.sub(ARGV[7 + 2 * i], names_at), position, most)
    elseif kind ~= NOTICE then
      raise_group(kind, namespace, position, late, began)
    end
  end
  state.head = state.head + 1
  published = publish(state.head, call.id, message)
end

reply[3], reply[4] = state.epoch, state.head
reply[5] = (#parts > 0 and 1 or 0) + (call.stale and 2 or 0) + (call.expired and 4 or 0) + (published and 0 or 8)
return finish(call, reply, outcomes)
