-- Deletes the entry, or leaves the fence in `data` in its place.
-- A DROP has no floor. In its place is the time of the value that its own call stored, if any.
local call_began, own_value_at, spares_durable = number, floor, flags >= 16
if stored_at then
  local is_newer = stored_at > call_began
  local is_spared = is_newer or has_run or stored_at == own_value_at
    or spares_durable and bit.band(marks, DURABLE) > 0
  if late and is_spared then return UNMET, true end
  if overdue and is_newer then return AGAIN end
end
if data ~= '' and last_written > call_began then
  data = string.sub(data, 1, BORN_AT) .. struct.pack('<d', last_written) .. string.sub(data, BORN_AT + 9)
end
if data == '' or redis.pcall('SET', name, data, 'PX', string.format('%d', milliseconds)).err then
  redis.call('UNLINK', name)
end
if has_terms and live == nil then return UNSURE, true, entry end
return live == false and UNMET or DONE, true, on_shard and if_live and entry
