-- Makes one edit of one entry. `writes.py` says what each does, and `record.py` gives the bytes.
-- ARGV[at..]: the edit's numbers, its data, and four terms if it has any.
-- `number` is a COUNT's step, a TOUCH's new expiry, or when a DROP's call began.
-- Returns the outcome, whether the nodes' copies must end, and an entry for the client.
local function edit(name, at, verb, flags, milliseconds, number, floor)
  local data, has_terms, if_absent, if_live = ARGV[at + 1], flags % 2 == 1, flags % 4 >= 2, flags % 8 >= 4
  local drops = verb == DROP and not if_live
  if expired then return AGAIN end
  -- An unconditional drop needs no floors, and looks for a newer value itself.
  if not drops and (stale or overtaken and verb == PUT and not if_absent) then return AGAIN end

  local entry, kind, marks, since, stored_at, live
  if has_terms or full or drops and (late or overdue) then
    -- include judge
  end
  if has_terms and live == nil and not drops then return UNSURE, false, entry end
  if if_absent and live or if_live and not live then return UNMET end

  -- A shard dates each write after the call that last wrote the entry, even if that call began later.
  -- Otherwise that call would end this value when it is sent again. The shard's clock is not the log's.
  local last_written = 0
  if on_shard then
    local head = entry or redis.pcall('GETRANGE', name, 0, HEADER_BYTES)
    if #head >= HEADER_BYTES and string.byte(head) == 1 then
      last_written = math.max(struct.unpack('<d', head, BORN_AT + 1), -struct.unpack('<d', head, DEADLINE_AT + 1))
    end
  end

  if verb == DROP then
    -- include drop
  elseif verb == TOUCH then
    marks = bit.bor(bit.band(marks, STORED + DURABLE), TOUCHED)
    redis.call('SETRANGE', name, 1, struct.pack('<Bc3dxd', marks, string.sub(id, -3), number, -since))
    redis.call('PEXPIRE', name, string.format('%d', milliseconds))
    return DONE, true
  elseif verb == REWRITE then
    -- include rewrite
  elseif verb == COUNT and live then
    -- include count
  end
  -- include put
end
