-- Keeps the floors of tags and of inputs within their share of Redis's memory.
-- include floors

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
      redis.pcall('HDEL', KEYS[5], near[i])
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

local function trim_tags(most)
  while redis.call('ZCARD', tags) - 1 > most do
    local general, highest = general_horizon(meta), 0
    local largest, horizons = trim(tags, redis.call('ZCARD', tags) - 1, group_of_tag)
    for _, horizon in pairs(horizons) do highest = math.max(highest, horizon) end
    if largest then raise_field('floor:H' .. largest, highest) else general = math.max(general, highest) end
    raise_field('horizon', highest)
    redis.call('HSET', meta, 'general', redis.call('HMGET', meta, 'horizon')[1] .. string.format(' %d', general))
  end
end

local function trim_inputs(inputs, most)
  while redis.call('ZCARD', inputs) - 1 > most do
    local _, horizons = trim(inputs, redis.call('ZCARD', inputs) - 1, group_of_input)
    for each, horizon in pairs(horizons) do raise_field('follow:' .. each, horizon, true) end
  end
end
