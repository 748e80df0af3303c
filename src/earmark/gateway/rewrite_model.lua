-- Runs for each attempt: gives the request the model name and path of the backend that was chosen.
function envoy_on_request(handle)
  local buffer = handle:body()
  local headers = handle:headers()
  local saved = handle:streamInfo():dynamicMetadata():get("earmark")
  local model, prefix = headers:get("x-earmark-backend-model"), headers:get("x-earmark-backend-prefix")
  local body = buffer:getBytes(0, buffer:length())
  -- Measured from the end, so it is right whether or not an earlier attempt has already changed this buffer.
  local tail = #body - (saved.length - saved.last)
  buffer:setBytes(body:sub(1, saved.first) .. model .. body:sub(tail))
  headers:replace(":path", prefix .. saved.path)
  headers:remove("x-earmark-backend-model")
  headers:remove("x-earmark-backend-prefix")
  headers:remove("x-earmark-model")
end
