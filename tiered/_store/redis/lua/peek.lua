-- For each of KEYS, the entry as far as its tags and version. A key of another type counts as empty.
local VERSION_BYTES, USUAL = 9, 128
local found, last = {}, tostring(USUAL - 1) -- Redis is slow to format a number, at each call.
for index, name in ipairs(KEYS) do
  local entry = redis.pcall('GETRANGE', name, '0', last)
  if type(entry) ~= 'string' then
    entry = string.find(entry.err, 'WRONGTYPE') and '' or redis.call('GETRANGE', name, 0, 0)
  elseif #entry == USUAL then
    local needed = HEADER_BYTES + struct.unpack('<I4', entry, HEADER_BYTES - 3) + VERSION_BYTES
    if needed > USUAL then entry = redis.call('GETRANGE', name, 0, needed - 1) end
  end
  found[index] = entry
end
return found
