-- The start of a write: whether Redis is full, whether the request is in time, and whether it has
-- run before. Returns the call, or nil and what to answer at once.
local function begin(header, receipt, time, hash)
  local id, epoch, known, now, prompt, deadline, kept, late, changes, touches =
    struct.unpack('<c16c8ddddI4BHB', header)
  local call = {
    id = id, epoch = epoch, known = known, now = now, late = late == 1, changes = changes,
    touches = touches == 1, kept = string.format('%d', kept), time = time,
  }
  local first = receipt and not call.late and redis.pcall('SET', receipt, '', 'NX', 'PX', call.kept)
  if not first or first.err then
    if first and not string.find(first.err, 'OOM') then return nil, first end
    -- Redis lets a script that has begun to write go on when memory is full, so begin with a write
    -- that needs none. A replica refuses it.
    local begun = hash and redis.pcall('HDEL', hash, '')
    if type(begun) == 'table' and not string.find(begun.err, 'WRONGTYPE') then return nil, begun end
    call.full = first
    local earlier = receipt and redis.call('MGET', receipt)[1] or ''
    if earlier ~= '' and not call.late then return nil, cmsgpack.unpack(earlier) end
    -- A late write is given the receipt of its first attempt, which may have ended the entry.
    call.applied = earlier ~= '' and string.byte(cmsgpack.unpack(earlier)[2]) % 4 >= 2
  end
  call.receipt = not call.late and receipt
  if not time and call.receipt then
    -- Where scripts have no TIME, an expiry at a known time tells it.
    local ahead = math.floor(deadline + 86400) * 1000
    redis.call('SET', receipt, '', 'PXAT', string.format('%d', ahead))
    call.time = (ahead - redis.call('PTTL', receipt)) / 1000
    redis.call('PEXPIRE', receipt, call.kept)
  end
  call.time = call.time or 0
  call.overdue, call.expired = call.time > prompt, call.time > deadline
  return call
end

-- An outcome as one byte, and its entry after the reply's other fields.
local function note(reply, outcomes, outcome, ends_copies, entry)
  outcomes[#outcomes + 1] = string.char(outcome * 4 + (ends_copies and 2 or 0) + (entry and 1 or 0))
  if entry then reply[#reply + 1] = entry end
end

local function finish(call, reply, outcomes)
  reply[1], reply[2] = math.floor(call.time * 1e6), table.concat(outcomes)
  if call.receipt then redis.call('SET', call.receipt, cmsgpack.pack(reply), 'PX', call.kept) end
  return reply
end

