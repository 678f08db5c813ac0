-- Makes one edit of one entry. `writes.py` says what each does, and `record.py` gives the bytes.
-- ARGV[at..]: the edit's numbers, its data, and four terms if it has any.
-- `number` is a COUNT's step, a TOUCH's new expiry, or when a DROP's call began.
-- Returns the outcome, whether the nodes' copies must end, and an entry for the client.
local function edit(name, at, verb, flags, milliseconds, number, floor)
  local data, judged, if_absent, if_live = ARGV[at + 1], flags % 2 == 1, flags % 4 >= 2, flags % 8 >= 4
  local drops = verb == DROP and not if_live
  if expired or not drops and (stale or overtaken and verb == PUT and not if_absent) then return AGAIN end

  local entry, kind, marks, since, stored_at, live
  if judged or full or drops and (late or overdue) then
    -- include judge
  end
  if judged and live == nil and not drops then return UNSURE, false, entry end
  if if_absent and live or if_live and not live then return UNMET end

  -- A shard dates each write after the call that last wrote the entry, even if that call began later.
  -- Otherwise that call would end this value when it is sent again. The shard's clock is not the log's.
  local last = 0
  if on_shard then
    local head = entry or redis.pcall('GETRANGE', name, 0, HEADER_BYTES)
    if #head >= HEADER_BYTES and string.byte(head) == 1 then
      last = math.max(struct.unpack('<d', head, 48), -struct.unpack('<d', head, 15))
    end
  end

  if verb == DROP then
    -- A DROP has no floor. In its place is the time of the value that its own call stored, if any.
    local call_began, own_value_at = number, floor
    if stored_at and late and (stored_at > call_began or stored_at == own_value_at or has_run
      or flags >= 16 and bit.band(marks, DURABLE) > 0) then
      return UNMET, true
    end
    if stored_at and overdue and stored_at > call_began then return AGAIN end
    if data ~= '' and last > call_began then
      data = string.sub(data, 1, 47) .. struct.pack('<d', last) .. string.sub(data, 56)
    end
    if data == '' or redis.pcall('SET', name, data, 'PX', string.format('%d', milliseconds)).err then
      redis.call('UNLINK', name)
    end
    if judged and live == nil then return UNSURE, true, entry end
    return live == false and UNMET or DONE, true, on_shard and if_live and entry
  elseif verb == TOUCH then
    marks = bit.bor(bit.band(marks, STORED + DURABLE), TOUCHED)
    redis.call('SETRANGE', name, 1, struct.pack('<Bc3dxd', marks, string.sub(id, -3), number, -since))
    redis.call('PEXPIRE', name, string.format('%d', milliseconds))
    return DONE, true
  elseif verb == REWRITE then
    if string.sub(entry, 1, 13) ~= ARGV[at + 5] then return UNMET end
    if data == '' then
      redis.call('UNLINK', name)
      return DONE, true
    end
    if kind == COUNTER then
      -- include tally
      if not tally then return UNMET end
      if string.byte(data, 31) == COUNTER then
        data = string.sub(data, 1, -18) .. tally
      elseif struct.unpack('<i8', tally, #tally - 8) ~= 0 then
        return UNMET -- The new value has no tally for the steps that it missed.
      end
    end
  elseif verb == COUNT and live then
    local counter, announces
    if kind == COUNTER then
      -- include tally
      -- On a shard, the node that took the first step may have died before its event.
      counter, announces = tally and string.sub(entry, 1, tally_at) .. tally, is_second_step and on_shard
    elseif bit.band(marks, COUNTABLE) > 0 and math.abs(number) < LARGEST_TOTAL then
      counter = '\1' .. string.char(STORED + DURABLE) .. string.sub(entry, 3, 22) .. string.sub(entry, 6, 13)
        .. string.char(COUNTER) .. string.sub(entry, 32) .. 'tiered:1' .. struct.pack('<i8', number) .. '\1'
      announces = true
    end
    if not counter then return UNSURE, false, entry end
    redis.call('SET', name, counter, 'KEEPTTL')
    return DONE, announces, counter
  elseif full and not stored_at then
    -- A full Redis still replaces a stored value, since neither the old one nor none would be right.
    if not judged then redis.call('UNLINK', name) end
    return FULL, not judged
  end

  redis.call('SET', name, data, 'PX', string.format('%d', milliseconds))
  if verb ~= REWRITE and (on_shard or if_absent or verb == COUNT) then
    -- A lock is dated after the delete that made room for it. Any other value has landed by `prompt`.
    since = not on_shard and time or (if_absent or verb == COUNT) and last or math.min(last, prompt)
    if -since < struct.unpack('<d', data, 15) then
      if on_shard then since = math.max(since, (struct.unpack('<d', data, 48))) + 1e-6 end
      redis.call('SETRANGE', name, 14, struct.pack('<d', -since))
    end
  end
  return DONE, true, (verb == COUNT or verb == REWRITE and string.byte(data, 31) == COUNTER) and data
end
