-- Adds `number` to a live value. Only the step that makes it a counter ends the nodes' copies.
local counter, ends_copies
if kind == COUNTER then
  -- include tally
  -- On a shard, the node that took the first step may have died before its event.
  counter, ends_copies = tally and string.sub(entry, 1, tally_at) .. tally, is_second_step and on_shard
elseif bit.band(marks, COUNTABLE) > 0 and math.abs(number) < LARGEST_TOTAL then
  -- As `record.as_counter`: the stamp holds the checksum that the value has as a counter.
  counter = '\1' .. string.char(STORED + DURABLE) .. string.sub(entry, 3, DEADLINE_AT + 8)
    .. string.sub(entry, STAMP_BYTES - 7, STAMP_BYTES) .. string.char(COUNTER) .. string.sub(entry, KIND_AT + 2)
    .. 'tiered:1' .. struct.pack('<i8', number) .. '\1'
  ends_copies = true
end
if not counter then return UNSURE, false, entry end
redis.call('SET', name, counter, 'KEEPTTL')
return DONE, ends_copies, counter
