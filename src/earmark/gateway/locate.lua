-- Finds the top-level "model" of a JSON body without parsing it, so that the body reaches the engine byte for byte.
local find, byte, sub = string.find, string.byte, string.sub
local QUOTE, BACKSLASH, OPEN_OBJECT, OPEN_LIST = 34, 92, 123, 91
local NOT_JSON = "The request body must be a JSON object."

local function closing_quote(body, at)
  while true do
    at = find(body, '"', at + 1, true)
    if not at then return nil end
    local before = at - 1
    while byte(body, before) == BACKSLASH do before = before - 1 end
    if (at - 1 - before) % 2 == 0 then return at end
  end
end

local function unescaped(text)
  if not find(text, "\\", 1, true) then return text end
  text = text:gsub("\\u00([2-7]%x)", function(hex) return string.char(tonumber(hex, 16)) end)
  return (text:gsub("\\/", "/"))
end

-- Returns the positions of the value's two quotes, or nil and what is wrong.
local function locate(body)
  local at = body:match("^%s*(){")
  local depth, first, last = 0, nil, nil
  while at do
    local char = byte(body, at)
    if char == QUOTE then
      local stop = closing_quote(body, at)
      if not stop then break end
      local value = depth == 1 and stop - at <= 31 and body:match("^%s*:%s*()", stop + 1)
      if value and unescaped(sub(body, at + 1, stop - 1)) == "model" then
        if first then return nil, "The request names model more than once." end
        if byte(body, value) ~= QUOTE then return nil, "model must be a string." end
        first, last = value, closing_quote(body, value)
        if not last then break end
        stop = last
      end
      at = stop
    elseif char == OPEN_OBJECT or char == OPEN_LIST then
      depth = depth + 1
    else
      depth = depth - 1
      if depth == 0 then
        if find(body, "%S", at + 1) then break end
        return first, last or "You must provide a model parameter."
      end
    end
    at = find(body, '[{}%[%]"]', at + 1)
  end
  return nil, NOT_JSON
end

local function renamed(body, first, last, model)
  return sub(body, 1, first) .. model .. sub(body, last)
end
