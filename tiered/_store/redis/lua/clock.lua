-- Some services keep TIME or INFO from scripts. The answer is then HIDDEN, and the client brings
-- them in ARGV[1]: the time, and what it has just seen of INFO, if it has looked.
local told = ARGV[1]
local now = told == '' and redis.pcall('TIME') or {string.match(told, '^(%d+) (%d+)')}
if not now[2] then return {err = HIDDEN} end

-- The time in the units of positions.
local function clock()
  return now[1] * POSITIONS_A_SECOND + math.floor(now[2] / (1e6 / POSITIONS_A_SECOND))
end

local function count(text)
  return text and #text < 16 and string.find(text, '^%d+$') and tonumber(text)
end
