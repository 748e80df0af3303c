"""The fleet gateway: routes on the body's `model` to the edges of the clusters that serve it."""

from earmark.api.base import Json
from earmark.api.route_table import Backend, ModelRoute, RouteTable
from earmark.gateway import xds

_NO_SUCH_MODEL = "The model does not exist. GET /v1/models lists those that do."


def fleet_config(table: RouteTable) -> xds.Config:
    cards = [
        {"id": each.model, "object": "model", "created": each.created, "owned_by": each.model.partition("/")[0]}
        for each in table.models
    ]
    get = [{"name": ":method", "string_match": {"exact": "GET"}}]
    routes = [
        *map(_route, table.models),
        xds.reply({"prefix": "/", "headers": [{"name": xds.MODEL_HEADER, "present_match": True}]}, 404, _NO_SUCH_MODEL),
        xds.reply({"path": "/v1/models", "headers": get}, 200, {"object": "list", "data": cards}),
        *(xds.reply({"path": f"/v1/models/{card['id']}", "headers": get}, 200, card) for card in cards),
        xds.reply({"prefix": "/v1/models/", "headers": get}, 404, _NO_SUCH_MODEL),
        xds.reply({"prefix": "/"}, 404, "Unknown URL. POST to /v1/chat/completions, or GET /v1/models."),
    ]
    backed = [each for each in table.models if each.entries]
    return xds.Config(list(map(_cluster, backed)), routes, [each.model for each in backed])


def _route(model: ModelRoute) -> Json:
    match = {"prefix": "/v1/", "headers": [{"name": xds.MODEL_HEADER, "string_match": {"exact": model.model}}]}
    if not model.entries:
        return xds.reply(match, 503, f"No replica of {model.model} is serving.")
    tiers = xds.typed("extensions.retry.priority.previous_priorities.v3.PreviousPrioritiesConfig", update_frequency=2)
    retries = xds.retries(
        "connect-failure,reset,refused-stream,retriable-status-codes",
        retriable_status_codes=[429, 503],
        retry_priority={"name": "envoy.retry_priorities.previous_priorities", "typed_config": tiers},
        per_try_idle_timeout=xds.duration(model.idle_timeout_ms),
    )
    timeouts = {"timeout": xds.duration(model.request_timeout_ms), "idle_timeout": "0s"}
    return {"match": match, "route": {"cluster": model.model, "retry_policy": retries} | timeouts}


def _endpoint(backend: Backend) -> Json:
    metadata = {"filter_metadata": {"earmark": {"model": backend.model, "prefix": backend.prefix}}}
    return xds.endpoint(backend.host, backend.port) | {"metadata": metadata}


def _cluster(model: ModelRoute) -> Json:
    tiers = sorted({each.priority for each in model.entries})  # Envoy's priorities must have no gaps.
    localities = [
        {
            "locality": {"sub_zone": str(index)},
            "priority": tiers.index(entry.priority),
            "load_balancing_weight": entry.weight,
            "lb_endpoints": list(map(_endpoint, entry.backends)),
        }
        for index, entry in enumerate(model.entries)
    ]
    # Lua cannot see which backend was chosen, so its values arrive as headers.
    headers = [
        {"key": f"x-earmark-backend-{field}", "value": f"%UPSTREAM_METADATA(earmark:{field})%"}
        for field in ("model", "prefix")
    ]
    mutations = [{"append": {"header": each, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}} for each in headers]
    options = xds.typed(
        "extensions.upstreams.http.v3.HttpProtocolOptions",
        explicit_http_config={"http_protocol_options": {}},
        http_filters=[
            xds.http_filter("header_mutation", "HeaderMutation", mutations={"request_mutations": mutations}),
            xds.lua_filter("rewrite_model.lua"),
            xds.http_filter("upstream_codec", "UpstreamCodec"),
        ],
    )
    protocol = {"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": options}
    return xds.cluster(model.model, localities, typed_extension_protocol_options=protocol)
