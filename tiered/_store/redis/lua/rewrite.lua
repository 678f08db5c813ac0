-- Replaces the entry that the node has seen with `data`, or deletes it. A counter keeps its tally.
if string.sub(entry, 1, STAMP_BYTES) ~= ARGV[at + 5] then return UNMET end
if data == '' then
  redis.call('UNLINK', name)
  return DONE, true
end
local is_counter = string.byte(data, KIND_AT + 1) == COUNTER
if kind == COUNTER then
  -- include tally
  if not tally then return UNMET end
  if is_counter then
    data = string.sub(data, 1, -18) .. tally -- In place of its own, which has one step.
  elseif struct.unpack('<i8', tally, #tally - 8) ~= 0 then
    return UNMET -- The new value has no tally for the steps that it missed.
  end
end
redis.call('SET', name, data, 'PX', string.format('%d', milliseconds))
return DONE, true, is_counter and data
