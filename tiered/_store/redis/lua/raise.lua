-- Raises to `position` the floors that `change` asks for, as `floors.py` does.
local names_at, kind, namespace = cmsgpack.unpack_limit(change, 2, 1)
-- Its last four fields have fixed sizes. The last of all is `late`, and 195 is true.
local began, is_sparing
if string.byte(change, -1) == 195 then
  local cause, latest = struct.unpack('>bxxxxxxxxxxd', change, #change - 19)
  began, is_sparing = math.ceil(latest * POSITIONS_A_SECOND), cause == OVERFLOW or cause == REPEAT
end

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
  if began then
    -- include floors
    for i = kind == KEY and 4 or 2, #members, 2 do
      local floor = whole_floor(members[i], meta, tags, KEYS[4], KEYS[5], head + 1)
      local field = is_sparing and 4 or 3
      floor[1], floor[field] = head + 1, math.max(floor[field], began)
      redis.pcall('HSET', KEYS[5], members[i], struct.pack('<dddd', unpack(floor)))
    end
  end
  for i = 1, #members, 2000 do redis.call('ZADD', floors, unpack(members, i, math.min(i + 1999, #members))) end
  local most = math.min(MAX_TAG_FLOORS, math.floor(room / FLOORS_SHARE))
  if redis.call('ZCARD', floors) - 1 > most then
    -- include trim
    if kind == TAG then trim_tags(most) else trim_inputs(floors, most) end
  end
elseif kind ~= KEY and kind ~= NOTICE then
  local group = 'floor:' .. kind .. namespace
  if began and kind ~= CLEAR_ABSENT then
    local time = (is_sparing and 'floor:S' or 'floor:A') .. namespace
    local got = redis.call('HMGET', meta, group, 'floor:L' .. namespace, time)
    if (count(got[1]) or 0) > (count(got[2]) or 0) then redis.call('HSET', meta, 'floor:P' .. namespace, got[1]) end
    redis.call('HSET', meta, 'floor:L' .. namespace, position, time,
      string.format('%d', math.max(count(got[3]) or 0, began)))
  end
  redis.call('HSET', meta, group, position)
end
