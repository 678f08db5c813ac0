-- Stores `data`: a PUT's value, or a new counter.
-- A full Redis still replaces a stored value, since neither the old one nor none would be right.
if full and not stored_at then
  if not has_terms then redis.call('UNLINK', name) end
  return FULL, not has_terms
end
redis.call('SET', name, data, 'PX', string.format('%d', milliseconds))

-- A lock or a counter is dated after the delete that made room for it. On a shard, any other value
-- is dated after the one that it replaces too, but it has landed by `prompt`.
local is_new = if_absent or verb == COUNT
if on_shard or is_new then
  local date = not on_shard and time or is_new and last_written or math.min(last_written, prompt)
  if date > -struct.unpack('<d', data, DEADLINE_AT + 1) then
    if on_shard then date = math.max(date, (struct.unpack('<d', data, BORN_AT + 1))) + 1e-6 end
    redis.call('SETRANGE', name, DEADLINE_AT, struct.pack('<d', -date))
  end
end
return DONE, true, verb == COUNT and data
