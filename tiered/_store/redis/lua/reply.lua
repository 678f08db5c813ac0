-- An edit's `reply`: one byte, and after an odd one the entry's length and the entry.
local reply = string.char(outcome * 4 + (ends_copies and 2 or 0) + (entry and 1 or 0))
if entry then reply = reply .. struct.pack('<I4', #entry) .. entry end
