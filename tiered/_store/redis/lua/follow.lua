-- A heartbeat, or another read of the log.
-- include when_full
-- include clock
local meta, log, tags = KEYS[1], KEYS[2], KEYS[3]
local channel, fresh_epoch, sharded = ARGV[2], ARGV[3], ARGV[4] == '1'
-- include server
-- include epoch
-- include floors
-- include old_nodes

local epoch, position, retire = ARGV[5], tonumber(ARGV[6]), ARGV[7]
local surveyed, known_base, role = ARGV[8], tonumber(ARGV[9]), ARGV[10]
local sound, refusal = is_sound()
if refusal then return refusal end

-- Ignore a list of shards from before this server became a primary: it would end the epoch twice.
if not string.find(surveyed, replication_id, 1, true) then surveyed = '' end

local function has_the_same_shards()
  if surveyed ~= '' and redis.call('HMGET', meta, 'unsurveyed')[1] then
    state.lineage = replication_id .. surveyed
    redis.call('HSET', meta, 'lineage', state.lineage)
    redis.call('HDEL', meta, 'unsurveyed')
  end
  for id in string.gmatch(surveyed, '%x+') do
    if not string.find(state.lineage, id, 1, true) then return false end
  end
  return true
end

if not sound or state.epoch == retire or not has_the_same_shards() then
  state = new_epoch(state, position, surveyed)
end

-- While its slot moves, a Cluster refuses a script that names a missing key beside present ones.
if role == 'beat' then
  open_input_floors(KEYS[4], state.head)
  if sharded and not redis.pcall('HMGET', KEYS[5], '')[1] then
    redis.call('UNLINK', KEYS[5])
    redis.call('HSET', KEYS[5], '', '')
  end
end

local function read_era()
  local got = redis.call('HMGET', meta, 'start', 'base', 'root', 'prior', 'withheld', 'alive',
    'run', 'shown')
  return {
    start = count(got[1]) or 0, base = count(got[2]) or 0, root = got[3] or '',
    prior = got[4] or '', withheld = count(got[5]) or 0, alive = got[6], run = got[7],
    shown = got[8] or '',
  }
end

local era, floors = read_era(), {}
if state.epoch ~= epoch or era.base < known_base then floors = redis.call('HGETALL', meta) end

-- Forget the older half of what namespaces have left here. Entries from before the last forgotten
-- clear no longer count, which takes a new epoch for every release to see.
local function prune()
  local named, base = {}, era.base
  for i = 1, #floors, 2 do
    if string.find(floors[i], ':', 1, true) then
      named[#named + 1] = {floors[i], count(floors[i + 1]) or state.head}
    end
  end
  if #named <= MAX_GROUP_FLOORS then return end
  table.sort(named, function(a, b) return a[2] < b[2] end)
  local root = era.start == 0 and state.epoch or era.root
  state = new_epoch(state, position, string.sub(state.lineage, #replication_id + 1))
  for i = 1, #named - math.floor(MAX_GROUP_FLOORS / 2) do
    if string.find(named[i][1], '^floor:') then base = math.max(base, named[i][2]) end
    redis.call('HDEL', meta, named[i][1])
  end
  redis.call('HSET', meta, 'base', string.format('%d', base), 'root', root)
  redis.call('HSET', meta, 'intact', string.format('%d', base))
  era, floors = read_era(), redis.call('HGETALL', meta)
end
if role == 'beat' and #floors > 2 * MAX_GROUP_FLOORS then prune() end

local published = true
if state.held then
  local head, mark, due, held, forced, message = state.head, state.mark, state.due, state.held, role == 'flush'
  -- include publish
end
-- `alive` reaches replicas and snapshots too. A node whose last contact is older is no witness.
local first_this_second = role == 'beat' and era.alive ~= now[1]
if first_this_second then redis.call('HSET', meta, 'alive', now[1], 'run', era.run or run_id()) end
if first_this_second or epoch == '' then
  local room = tonumber(string.match(info('memory') or '', '\nmaxmemory:(%d+)')) or 0
  if room > 0 then redis.call('HSET', meta, 'room', string.format('%d', room)) else redis.call('HDEL', meta, 'room') end
end
if era.shown ~= '' and string.byte(era.shown) ~= 48 then redis.call('HSET', meta, 'old', now[1]) end
if role == 'beat' and published then
  redis.call('HSET', meta, 'shown', string.format('0%d %d ', clock(), state.head) .. state.mark)
end

-- ARGV[11..]: the ages of events that the node would check again on the shards.
local turns = {}
for i = 11, #ARGV do
  local looked = redis.call('HMGET', meta, 'rechecked' .. ARGV[i])[1]
  if looked ~= now[1] then
    redis.call('HSET', meta, 'rechecked' .. ARGV[i], now[1])
    turns[#turns + 1] = {tonumber(ARGV[i]), count(looked) or 0}
  end
end

local last = state.epoch == epoch and state.head
  or string.sub(era.prior, 2, 9) == epoch and tonumber(string.match(era.prior, '^%d+', 26)) or 0
local messages, room = {}, PAGE_BYTES
if position < last then
  local from, to = string.format('%d', position + 1), string.format('%d', last)
  for _, event in ipairs(redis.call('XRANGE', log, from, to, 'COUNT', PAGE_EVENTS)) do
    messages[#messages + 1] = event[2][2]
    room = room - #event[2][2]
    if room < 0 then break end
  end
end
return {state.epoch, state.head, state.mark, now[1], now[2], messages, floors, replication_id,
  era.start, era.base, era.root, era.prior, era.withheld, era.shown,
  first_this_second and 1 or 0, has_old_nodes() and 1 or 0, turns}
