-- Makes one edit of one entry. `writes.py` says what each does, and `record.py` gives the bytes.
local DROP, PUT, COUNT, TOUCH, REWRITE = 0, 1, 2, 3, 4
local DONE, UNMET, UNSURE, AGAIN, FULL = 0, 1, 2, 3, 4
local STORED, DURABLE, COUNTABLE, TOUCHED = 1, 2, 4, 8
local HEADER, COUNTER, PEEK = 67, 5, 1024

-- A key of another type counts as empty.
local function read(name, last)
  local entry = redis.pcall('GETRANGE', name, 0, last)
  if type(entry) == 'string' then return entry end
  return string.find(entry.err, 'WRONGTYPE') and '' or redis.call('GETRANGE', name, 0, last)
end

-- The start of the entry, and its header if it holds a value.
local function peek(name)
  local entry = read(name, PEEK - 1)
  if #entry < HEADER or string.byte(entry) ~= 1 then return entry end
  local marks, touched, lease, kind, epoch, position, born, expires, tags =
    struct.unpack('<xBxxxdxdxxxxxxxxBc8I8ddI4', entry)
  if kind % 2 == 0 then return entry end
  if lease >= 0 then marks, lease = 0, -born end
  if kind >= COUNTER then marks = bit.bor(marks, STORED + DURABLE) end
  return entry, {
    marks = marks, kind = kind, epoch = epoch, position = position, tags_end = HEADER + tags,
    since = -lease, stored_at = marks % 2 == 1 and -lease, expires = marks >= TOUCHED and touched or expires,
  }
end

local function whole(name, entry)
  return #entry < PEEK and entry or read(name, -1)
end

-- Whether the entry is a live value that meets the terms, or nil if only the client can tell.
local function judge(call, name, entry, old, at, floor, seen_live)
  local tags, version, only, seen = ARGV[at], ARGV[at + 1], ARGV[at + 2], ARGV[at + 3]
  if not old or old.expires <= call.now then return false end
  if only ~= '' and string.sub(whole(name, entry), old.tags_end + 1) ~= only then return false end
  if call.stale then return nil end
  if string.sub(entry, 1, 13) == seen then return seen_live end
  if old.epoch ~= call.epoch or old.position < floor or old.tags_end + 9 > PEEK
    or string.sub(entry, HEADER + 1, old.tags_end) ~= tags then
    return nil
  end
  local start = string.sub(entry, old.tags_end + 1, old.tags_end + 9)
  return (string.byte(start) == 0 and start or '') == version
end

local function put(call, name, data, milliseconds, replaced)
  redis.call('SET', name, data, 'PX', milliseconds)
  -- A lock is newer than the delete that let it in, even if its call began first.
  -- A shard's clock is not the log's, but there the delete has left a fence with its time.
  local since = replaced and (call.on_log_clock and call.time
    or #replaced == HEADER and string.byte(replaced, 31) == 0 and struct.unpack('<d', replaced, 48) + 1e-6)
  if since and -since < struct.unpack('<d', data, 15) then
    redis.call('SETRANGE', name, 14, struct.pack('<d', -since))
  end
end

-- Returns the new tally and whether this is the counter's second step, or nil past the limit.
local function stepped(tally, step)
  local id, total = struct.unpack('<c8i8', tally, #tally - 16)
  if math.abs(total + step) >= LARGEST_TOTAL then return end
  local steps = string.sub(tally, 1, (id == 'tiered:1' or id == 'tiered:n') and -18 or -2)
  steps = string.sub(steps .. 'tiered:n' .. struct.pack('<i8', total + step), -16 * 32)
  return steps .. string.char(#steps / 16), id == 'tiered:1'
end

local function counted(call, name, entry, old, step)
  if old.kind == COUNTER then
    local start = #entry - 1 - 16 * string.byte(entry, -1)
    if start < HEADER or start == #entry - 1 then return end
    local tally, is_second = stepped(string.sub(entry, start + 1), step)
    -- On a shard, the node that took the first step may have died before its event.
    return tally and string.sub(entry, 1, start) .. tally, is_second and call.on_shard
  elseif bit.band(old.marks, COUNTABLE) > 0 and math.abs(step) < LARGEST_TOTAL then
    return '\1' .. string.char(STORED + DURABLE) .. string.sub(entry, 3, 22) .. string.sub(entry, 6, 13)
      .. string.char(COUNTER) .. string.sub(entry, 32) .. 'tiered:1' .. struct.pack('<i8', step) .. '\1', true
  end
end

-- ARGV[at..]: the edit's numbers, its data, and four terms if it has any. Returns the index of its
-- change, the next edit's place, the outcome, whether copies must end, and an entry for the client.
local function edit(call, name, at)
  local verb, change, flags, milliseconds, number, floor = struct.unpack('<BHBI8dd', ARGV[at])
  local data, judged, if_absent, if_live = ARGV[at + 1], flags % 2 == 1, flags % 4 >= 2, flags % 8 >= 4
  local after = at + (judged and 6 or 2)
  local drops = verb == DROP and not if_live
  if call.expired or not drops and (call.stale or call.overtaken and verb == PUT and not if_absent) then
    return change, after, AGAIN
  end
  milliseconds = string.format('%d', milliseconds)

  local entry, old, live
  if judged or call.full or drops and (call.late or call.overdue) then entry, old = peek(name) end
  if judged then live = judge(call, name, entry, old, at + 2, floor, flags >= 8) end
  if judged and live == nil and not drops then return change, after, UNSURE, false, whole(name, entry) end
  if if_absent and live or if_live and not live then return change, after, UNMET end

  if verb == DROP then
    -- `number` is when its call began, and `floor` of a late one dates its own value.
    local stored_at = old and old.stored_at
    if call.late and stored_at and (stored_at > number or stored_at == floor or call.applied
      or flags >= 16 and bit.band(old.marks, DURABLE) > 0) then
      return change, after, UNMET, true
    end
    if call.overdue and stored_at and stored_at > number then return change, after, AGAIN end
    local found = judged and live == nil and whole(name, entry)
    if data == '' or redis.pcall('SET', name, data, 'PX', milliseconds).err then redis.call('UNLINK', name) end
    return change, after, found and UNSURE or live == false and UNMET or DONE, true, found
  elseif verb == TOUCH then
    local marks = bit.bor(bit.band(old.marks, STORED + DURABLE), TOUCHED)
    local patch = struct.pack('<Bc3dxd', marks, string.sub(call.id, -3), number, -old.since)
    redis.call('SETRANGE', name, 1, patch)
    redis.call('PEXPIRE', name, milliseconds)
    return change, after, DONE, true
  elseif verb == REWRITE then
    if string.sub(entry, 1, 13) ~= ARGV[at + 5] then return change, after, UNMET end
    if data == '' then
      redis.call('UNLINK', name)
      return change, after, DONE, true
    end
    if old.kind == COUNTER then
      entry = whole(name, entry)
      local tally = stepped(string.sub(entry, -1 - 16 * string.byte(entry, -1)), number)
      if not tally then return change, after, UNMET end
      if string.byte(data, 31) == COUNTER then
        data = string.sub(data, 1, -18) .. tally
      elseif struct.unpack('<i8', tally, #tally - 8) ~= 0 then
        return change, after, UNMET  -- The new value has no tally for the steps that it missed.
      end
    end
    put(call, name, data, milliseconds)
    return change, after, DONE, true, string.byte(data, 31) == COUNTER and data
  elseif verb == COUNT and live then
    entry = whole(name, entry)
    local counter, announces = counted(call, name, entry, old, number)
    if not counter then return change, after, UNSURE, false, entry end
    redis.call('SET', name, counter, 'KEEPTTL')
    return change, after, DONE, announces, counter
  end

  -- A full Redis still replaces a stored value, since neither the old one nor none would be right.
  if call.full and not (old and old.stored_at) then
    if not judged then redis.call('UNLINK', name) end
    return change, after, FULL, not judged
  end
  put(call, name, data, milliseconds, (if_absent or verb == COUNT) and entry)
  return change, after, DONE, true, verb == COUNT and data
end

