-- Holds a request until its model serves. It runs last, so the caller's key, scope and limits have all been checked.
local UNIT_BYTES = 2 ^ 16 -- Memory is counted in these, and a request takes one besides its body.
local LONGEST_POLL_MS, RETRY_AFTER = 5000, "10"

-- Counts the request, and returns why there is no room for it, or nil.
--
-- Its service's and its namespace's memory together may not exceed what is still free. So a service alone can take a
-- third of the room and a namespace half, and each leaves some for whoever comes next.
local function admit(stats, held, hold, length)
  local units = 1 + math.floor(length / UNIT_BYTES + 0.5)
  local requests, service, namespace = "requests_" .. hold.service, "units_" .. hold.service, "units_" .. hold.namespace
  held.amounts = {[requests] = 1, [service] = units, [namespace] = units, units = units}
  local counts = renew(stats, held)
  if counts[requests] > hold.most_held then
    return string.format("%d requests are waiting for one, which is its ModelService's maxHeldRequests", hold.most_held)
  elseif counts[service] + counts[namespace] > ROOM_BYTES / UNIT_BYTES - counts.units then
    return "the requests that are waiting fill its share of the gateway's memory"
  end
end

-- Polls until the model serves, and returns its served name. Otherwise returns nil, and why the wait has ended.
local function wait(handle, held, hold, model)
  local deadline = hold.timeout_ms > 0 and handle:timestamp() + hold.timeout_ms or math.huge
  local poll = {[":method"] = "GET", [":path"] = "/", [":authority"] = hold.host, ["x-earmark-model"] = model}
  while true do
    local left = deadline - handle:timestamp()
    if left <= 0 then return nil, "none began to within its ModelService's timeouts.request" end
    local headers, name = handle:httpCall(POLL_CLUSTER, poll, nil, math.min(left, LONGEST_POLL_MS))
    local status = headers[":status"]
    if status == "200" then return name end
    if status ~= "204" and status ~= "504" then return nil, "its requests are no longer held" end
    renew(handle:stats(), held)
  end
end

function envoy_on_request(handle)
  local length = handle:body():length()
  local hold, held = handle:filterContext():get("hold"), {}
  local body = handle:streamInfo():dynamicMetadata():get("request").body
  local code, name, problem = "too_many_held_requests", nil, admit(handle:stats(), held, hold, length)
  if not problem then code, name, problem = "model_not_ready", wait(handle, held, hold, body.model) end
  stop_counting(handle:stats(), held)
  if problem then
    local message = string.format("No replica of %s is serving, and %s.", body.model, problem)
    return refuse(handle, {status = "503", code = code, retry_after = RETRY_AFTER, message = message})
  end
  local buffer = handle:body()
  splice(buffer, body.before_name, body.name_length, name)
  body.name_length = #name
  handle:streamInfo():dynamicMetadata():set("request", "body", body)
  handle:headers():replace("content-length", string.format("%d", buffer:length()))
  handle:headers():add("x-earmark-released", "true")
end
