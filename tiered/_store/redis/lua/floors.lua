-- The floors of tags, and apart from them those of keys that are inputs, so that a flood of one sort
-- ends no entry of the other. Each set has the member '', whose score is the horizon of the inputs.
local function open_input_floors(inputs, head)
  if not tonumber(redis.pcall('ZSCORE', inputs, '')) then
    redis.call('UNLINK', inputs)
    redis.call('ZADD', inputs, string.format('%d', head), '')
  end
end

local function group_of_input(tag)
  return string.match(tag, '^{.*}') or ''
end

-- As `floors.group_of_tag`.
local function group_of_tag(tag)
  return string.match(tag, '^sql:[^:]*') or string.match(tag, '^[^:,]*[:,]') or ''
end

-- Release 0.2 knows only `horizon`, the highest floor of a tag that is forgotten. While `general`
-- begins with that same number, it ends with the highest one that no group's own horizon covers.
local function general_horizon(meta)
  local got = redis.call('HMGET', meta, 'horizon', 'general')
  local horizon, general = string.match(got[2] or '', '^(%d+) (%d+)$')
  if horizon == got[1] then return tonumber(general) end
  return math.max(tonumber(got[1]) or 0, tonumber(general) or 0)
end

local function floor_of(tag, meta, tags, inputs, head)
  local group = string.match(tag, '^{.*}')
  if group and tag ~= '{}' then
    local horizon = tonumber(redis.pcall('ZSCORE', inputs, ''))
    local since = horizon and tonumber(redis.call('HMGET', meta, 'follow:' .. group)[1])
    return since and math.min(math.max(redis.call('ZSCORE', inputs, tag) or horizon, since), head) or head
  end
  if group then
    local horizon = tonumber(redis.call('HMGET', meta, 'horizon')[1]) or 0
    return math.max(horizon, redis.call('ZRANGE', tags, -1, -1, 'WITHSCORES')[2])
  end
  return tonumber(redis.call('ZSCORE', tags, tag))
    or math.max(general_horizon(meta), tonumber(redis.call('HMGET', meta, 'floor:H' .. group_of_tag(tag))[1]) or 0)
end

-- The fields of `floors.Floor`. What a late change has left in `late` counts until the floor moves.
local function whole_floor(tag, meta, tags, inputs, late, head)
  local position, kept = floor_of(tag, meta, tags, inputs, head), redis.pcall('HMGET', late, tag)[1] or ''
  local floor = #kept == 32 and {struct.unpack('<dddd', kept)} or {}
  return floor[1] == position and {unpack(floor, 1, 4)} or {position, position, 0, 0}
end
