local epoch, position, retire = ARGV[4], tonumber(ARGV[5]), ARGV[6]
local page_events, page_bytes, surveyed = ARGV[7], tonumber(ARGV[8]), ARGV[9]

-- A primary with an unknown replication id was restarted or promoted, and may lack recent writes.
local function same_primaries(lineage)
  for id in string.gmatch(replication_id() .. ' ' .. surveyed, '%x+') do
    if not string.find(lineage, id, 1, true) then return false end
  end
  return true
end

local state = current_epoch()
if state.epoch == retire or not same_primaries(state.lineage) then state = new_epoch() end

local messages, floors = {}, {}
if state.epoch == epoch and position < state.head then
  local first, last = string.format('%d', position + 1), string.format('%d', state.head)
  for _, event in ipairs(redis.call('XRANGE', log, first, last, 'COUNT', page_events)) do
    messages[#messages + 1] = event[2][2]
    page_bytes = page_bytes - #event[2][2]
    if page_bytes < 0 then break end
  end
end
if state.epoch ~= epoch or position ~= state.head then floors = redis.call('HGETALL', meta) end
local time = redis.call('TIME')
return {state.epoch, state.head, state.mark, time[1], time[2], messages, floors}
