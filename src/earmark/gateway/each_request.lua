-- Runs after locate.lua. Names the request's model for the router, and reads token usage from the reply as it passes.
function envoy_on_request(handle)
  local headers = handle:headers()
  if headers:get(":method") ~= "POST" then return end
  local buffer = handle:body()
  local body = buffer and buffer:getBytes(0, buffer:length()) or ""
  local first, last = locate(body)
  if not first then
    handle:respond({[":status"] = "400"}, last)
    return
  end
  local model = last - first < 2000 and unescaped(sub(body, first + 1, last - 1)) or ""
  -- Its name on every backend, "" if that depends on the backend, or nil if there is no such model.
  local served = handle:filterContext():get(model)
  if served and served ~= "" and (served ~= model or #model ~= last - first - 1) then
    buffer:setBytes(renamed(body, first, last, served))
  end
  -- Reading the body made the earlier headers invalid.
  handle:headers():add("x-earmark-model", served and model or "unknown")
end

local COUNTS = {prompt = "input", input = "input", completion = "output", output = "output"}
local OVERLAP = 64

function envoy_on_response(handle)
  local tail, usage = "", nil
  for chunk in handle:bodyChunks() do
    local text = tail .. chunk:getBytes(0, chunk:length())
    local at = find(text, '_tokens"', 1, true)
    local changed = false
    while at do
      -- Inside a string the quotes would be escaped, so what a model says cannot match.
      local kind, count = text:match('"(%l+)_tokens"%s*:%s*(%d+)%D', math.max(1, at - 11))
      if COUNTS[kind] and #count < 10 then
        usage = usage or {input = 0, output = 0}
        changed = changed or usage[COUNTS[kind]] ~= tonumber(count)
        usage[COUNTS[kind]] = tonumber(count)
      end
      at = find(text, '_tokens"', at + 8, true)
    end
    if changed then
      local saved = handle:streamInfo():dynamicMetadata()
      saved:set("usage", "input", usage.input)
      saved:set("usage", "output", usage.output)
    end
    tail = sub(text, -OVERLAP)
  end
end
