-- Reads the entry, and if it holds a value sets `kind`, `marks`, `since` and `stored_at`. For an
-- edit with terms, `live` is whether the value meets them, or nil if only the client can tell.
-- Then, and for a counter, `entry` is whole. Of one that is being dropped, the start is enough.
entry = redis.pcall('GETRANGE', name, 0, LAST_PEEKED)
if type(entry) ~= 'string' then -- A key of another type counts as empty.
  entry = string.find(entry.err, 'WRONGTYPE') and '' or redis.call('GETRANGE', name, 0, LAST_PEEKED)
end
if has_terms then live = false end
if #entry >= HEADER_BYTES and string.byte(entry) == 1 and string.byte(entry, KIND_AT + 1) % 2 == 1 then
  local touched, lease, its_epoch, position, born, expires, tags_bytes
  marks, touched, lease, kind, its_epoch, position, born, expires, tags_bytes =
    struct.unpack('<xBxxxdxdxxxxxxxxBc8I8ddI4', entry)
  if lease >= 0 then marks, lease = 0, -born end
  if kind >= COUNTER then marks = bit.bor(marks, STORED + DURABLE) end
  since, stored_at = -lease, marks % 2 == 1 and -lease

  if has_terms then
    local known_tags, version, only, seen = ARGV[at + 2], ARGV[at + 3], ARGV[at + 4], ARGV[at + 5]
    local tags_end = HEADER_BYTES + tags_bytes
    if (marks >= TOUCHED and touched or expires) <= node_time then
      live = false
    elseif stale then
      live = nil
    elseif seen ~= '' and string.sub(entry, 1, STAMP_BYTES) == seen then
      live = flags >= 8
    elseif its_epoch ~= epoch or position < floor or tags_end + 8 > LAST_PEEKED then
      live = nil
    else
      live = (string.byte(entry, tags_end + 1) == 0 and string.sub(entry, tags_end + 1, tags_end + 9) or '') == version
      local its_tags = tags_bytes > 0 and string.sub(entry, HEADER_BYTES + 1, tags_end) or known_tags
      if its_tags ~= known_tags then
        -- A shard has no floors, and only a node can judge inputs and contexts.
        if on_shard or string.find(its_tags, '}') or string.find(its_tags, '^%%@') then
          live = nil
        else
          -- include floors
          local highest = tonumber(redis.call('HMGET', meta, 'floor:' .. ALL_TAGS)[1]) or 0
          for tag in string.gmatch(its_tags, '[^\n]+') do highest = math.max(highest, floor_of(tag, meta, tags)) end
          -- A late change may have spared a stored value.
          if live and position < highest then
            if stored_at then live = nil else live = false end
          end
        end
      end
    end
    if drops and live == nil then
      entry = redis.call('GETRANGE', name, 0, tags_end + LONGEST_VERSION - 1)
    elseif not drops and #entry > LAST_PEEKED and (live == nil or only ~= '' or verb == COUNT or kind == COUNTER) then
      entry = redis.call('GETRANGE', name, 0, -1)
    end
    if only ~= '' and string.sub(entry, tags_end + 1) ~= only then live = false end
  end
end
