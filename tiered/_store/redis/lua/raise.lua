-- Raises to `position` the floors that `change` asks for. `events.py` gives its fields.
local names_at, kind, namespace = cmsgpack.unpack_limit(change, 2, 1)
if kind == TAG or kind == KEY and redis.call('HMGET', meta, 'follow:{' .. namespace .. '}')[1] then
  local floors, group, members = tags, '', {}
  if kind == KEY then
    -- include floors
    floors, group = KEYS[4], '{' .. namespace .. '}'
    members = {position, group}
    open_input_floors(floors, head)
  end
  for _, name in ipairs((select(2, cmsgpack.unpack_one(change, names_at)))) do
    if name ~= '' then members[#members + 1], members[#members + 2] = position, group .. name end
  end
  for i = 1, #members, 2000 do redis.call('ZADD', floors, unpack(members, i, math.min(i + 1999, #members))) end
  local most = math.min(MAX_TAG_FLOORS, math.floor(room / FLOORS_SHARE))
  if redis.call('ZCARD', floors) - 1 > most then
    -- include trim
    if kind == TAG then trim_tags(most) else trim_inputs(floors, most) end
  end
elseif kind ~= KEY and kind ~= NOTICE then
  -- As `events.note_clear` does. cmsgpack cannot read `again`, which is binary, nor past the end.
  local again_at = kind == CLEAR and cmsgpack.unpack_one(change, names_at) or -1
  local cause_at = again_at > 0 and again_at + 2 + string.byte(change, again_at + 2) or #change
  local _, cause, _, latest, is_late = cmsgpack.unpack_limit(change .. '\192', 4, cause_at)
  if is_late then
    local began = ((cause == OVERFLOW or cause == REPEAT) and 'floor:S' or 'floor:A') .. namespace
    local got = redis.call('HMGET', meta, 'floor:2' .. namespace, 'floor:L' .. namespace, began)
    if (count(got[1]) or 0) > (count(got[2]) or 0) then redis.call('HSET', meta, 'floor:P' .. namespace, got[1]) end
    redis.call('HSET', meta, 'floor:L' .. namespace, position, began,
      string.format('%d', math.max(count(got[3]) or 0, math.ceil(latest * POSITIONS_A_SECOND))))
  end
  redis.call('HSET', meta, 'floor:' .. kind .. namespace, position)
end
