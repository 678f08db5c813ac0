-- Adds `number` to the counter `entry`, whose tally follows its first `tally_at` bytes. The new
-- `tally` is nil if the old one is damaged or the total would be too large.
local tally_at, tally, is_second_step = #entry - 1 - 16 * string.byte(entry, -1)
if tally_at >= HEADER_BYTES and tally_at < #entry - 1 then
  local last, total = struct.unpack('<c8i8', entry, #entry - 16)
  if math.abs(total + number) < LARGEST_TOTAL then
    is_second_step = last == 'tiered:1'
    tally = string.sub(entry, tally_at + 1, (is_second_step or last == 'tiered:n') and -18 or -2)
    tally = string.sub(tally .. 'tiered:n' .. struct.pack('<i8', total + number), -16 * 32)
    tally = tally .. string.char(#tally / 16)
  end
end
