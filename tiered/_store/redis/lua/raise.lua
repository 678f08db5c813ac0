-- Raises the floors that a change asks for, within their share of Redis's memory.
local KEY, TAG, CLEAR, NOTICE = 0, 1, 2, 5

-- Forgets some old floors of the group that has the most, judging by a sample. If none stands out,
-- the oldest go. Returns that group, and by group the highest floor that is forgotten.
local function trim(floors, size, group_of)
  local stride, counts, first, largest = math.ceil(size / SAMPLES), {}, {}, nil
  for rank = 1, size, stride do
    local group = group_of(redis.call('ZRANGE', floors, rank, rank)[1])
    counts[group], first[group] = (counts[group] or 0) + 1, first[group] or rank
    if counts[group] > (counts[largest] or FEWEST_TO_STAND_OUT - 1) then largest = group end
  end
  local middle, horizons = first[largest] or 1, {}
  local near = redis.call('ZRANGE', floors, math.max(middle - stride + 1, 1), middle + stride - 1, 'WITHSCORES')
  for i = 1, #near, 2 do
    local group = group_of(near[i])
    if group == (largest or group) then
      horizons[group] = tonumber(near[i + 1])
      redis.call('ZREM', floors, near[i])
    end
  end
  return largest, horizons
end

local function raise_field(field, position, only_if_there)
  local old = tonumber(redis.call('HMGET', meta, field)[1])
  if old and old < position or not (old or only_if_there) then
    redis.call('HSET', meta, field, string.format('%d', position))
  end
end

local function raise_tags(names, position, most)
  for name in string.gmatch(names, '[^\n]+') do redis.call('ZADD', tags, position, name) end
  while redis.call('ZCARD', tags) - 1 > most do
    local general, highest = general_horizon(meta), 0
    local largest, horizons = trim(tags, redis.call('ZCARD', tags) - 1, group_of_tag)
    for _, horizon in pairs(horizons) do highest = math.max(highest, horizon) end
    if largest then raise_field('floor:H' .. largest, highest) else general = math.max(general, highest) end
    raise_field('horizon', highest)
    redis.call('HSET', meta, 'general', redis.call('HMGET', meta, 'horizon')[1] .. string.format(' %d', general))
  end
end

local function raise_inputs(namespace, names, position, most)
  local inputs, group = KEYS[4], '{' .. namespace .. '}'
  open_input_floors(inputs, state.head)
  redis.call('ZADD', inputs, position, group)
  for name in string.gmatch(names, '[^\n]+') do redis.call('ZADD', inputs, position, group .. name) end
  while redis.call('ZCARD', inputs) - 1 > most do
    local _, horizons = trim(inputs, redis.call('ZCARD', inputs) - 1, group_of_input)
    for each, horizon in pairs(horizons) do raise_field('follow:' .. each, horizon, true) end
  end
end

-- As `events.note_clear` does. `late` is 1 for a delayed clear, and 2 if it spares durable values.
local function raise_group(kind, namespace, position, late, began)
  if kind == CLEAR and late > 0 then
    local time = (late == 1 and 'floor:A' or 'floor:S') .. namespace
    local got = redis.call('HMGET', meta, 'floor:2' .. namespace, 'floor:L' .. namespace, time)
    if (count(got[1]) or 0) > (count(got[2]) or 0) then redis.call('HSET', meta, 'floor:P' .. namespace, got[1]) end
    redis.call('HSET', meta, 'floor:L' .. namespace, position, time,
      string.format('%d', math.max(count(got[3]) or 0, began)))
  end
  redis.call('HSET', meta, 'floor:' .. kind .. namespace, position)
end

