-- Counts held requests, in gauges because nothing else is shared among Envoy's workers.
--
-- No Lua runs when a caller hangs up, so a count is made anew for each second: as a held request polls, it adds itself
-- to the counts of this second and the next. A gauge holds its second in the high bits, and is reused when that is past.
local GAUGES, SECONDS, HIGH = 3, 3 * 2 ^ 22, 2 ^ 28

-- Adds an amount, which may be negative, to one second's count. Returns the new count.
local function add_to_count(stats, name, second, amount)
  local gauge, zero = stats:gauge(name .. "_" .. second % GAUGES), second % SECONDS * HIGH
  local count = gauge:value() - zero
  if count < 0 or count >= HIGH then gauge:set(zero) count = 0 end
  if amount >= 0 then gauge:add(amount) else gauge:sub(math.min(-amount, count)) end
  return gauge:value() - zero
end

-- Counts a request, whose `amounts` are by the count's name, up to the next second. Returns this second's counts if
-- they did not have it yet.
local function renew(stats, held)
  local now, counts = os.time(), {}
  for second = math.max(now, (held.counted_until or 0) + 1), now + 1 do
    for name, amount in pairs(held.amounts) do
      local count = add_to_count(stats, name, second, amount)
      if second == now then counts[name] = count end
    end
  end
  held.counted_until = now + 1
  return counts
end

local function stop_counting(stats, held)
  for second = os.time(), held.counted_until do
    for name, amount in pairs(held.amounts) do add_to_count(stats, name, second, -amount) end
  end
end
