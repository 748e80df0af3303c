"""The fleet gateway: checks the caller's key, and routes on the body's `model`."""

from collections import Counter
from collections.abc import Mapping

from earmark.api.base import Json
from earmark.api.route_table import ApiSchema, Backend, Entry, ModelRoute, RouteTable
from earmark.gateway import backends, tls, xds
from earmark.gateway.backends import Reach

_NO_SUCH_MODEL = "The model does not exist. GET /v1/models lists those that do."
_PATHS: dict[ApiSchema, str] = {"OpenAI": "/v1/", "Anthropic": "/anthropic/v1/"}
_KEYS, _LUA = "envoy.filters.http.api_key_auth", "envoy.filters.http.lua"
_MOST_RETRIES = 16


def fleet_config(
    table: RouteTable, addresses: Mapping[str, list[str]] | None = None, trust_file: str = ""
) -> xds.Config:
    """An outside backend with no address is left out."""
    reach = Reach(table.identity, addresses or {}, trust_file)
    clusters: dict[str, Json] = {}
    routes, served, names = [], dict[str, str](), {}
    for model in table.models:
        by_schema = {schema: _speaking(model.entries, schema, reach) for schema in _PATHS}
        names[model.model] = backends.one_name(model.entries) or ""
        for schema, entries in by_schema.items():
            name = model.model if entries == by_schema["OpenAI"] else f"{model.model}/anthropic"
            routes.append(_route(model, schema, entries, name, speaks_other=any(by_schema.values())))
            if entries and name not in clusters:
                clusters[name] = backends.cluster(name, entries, reach, rewrites=not names[model.model])
                served.setdefault(model.model, name)
    routes += _listing(table.models)
    if table.certificates == []:
        routes = [xds.reply({"prefix": "/"}, 503, "The gateway has no certificate.")]
    context = xds.typed("extensions.filters.http.lua.v3.LuaPerRoute", filter_context=names)
    host = xds.any_host(
        xds.HEALTHY | {"typed_per_filter_config": {_KEYS: xds.OFF, _LUA: xds.OFF}},
        *routes,
        typed_per_filter_config={_LUA: context} | _keys(table.callers),
    )
    configuration = xds.route_configuration(
        host,
        internal_only_headers=[xds.MODEL_HEADER, xds.CALLER_HEADER],
        # A caller's key is no business of a backend's, and usage cannot be read from a compressed reply.
        request_headers_to_remove=["authorization", "x-api-key", "accept-encoding", xds.MODEL_HEADER],
    )
    if not table.certificates:
        return xds.Config(list(clusters.values()), configuration, served)
    redirect = {"match": {"prefix": "/"}, "redirect": {"https_redirect": True}}
    return xds.Config(list(clusters.values()), configuration, served, tls.for_callers(table.certificates), redirect)


def _keys(callers: dict[str, str] | None) -> Json:
    if callers is None:
        return {_KEYS: xds.OFF}
    credentials = [{"key": key, "client": name} for key, name in sorted(callers.items())]
    passing = {"header": xds.CALLER_HEADER, "hide_credentials": True}
    given = xds.typed(
        "extensions.filters.http.api_key_auth.v3.ApiKeyAuthPerRoute", credentials=credentials, forwarding=passing
    )
    return {_KEYS: given} if credentials else {}


def _speaking(entries: list[Entry], schema: ApiSchema, reach: Reach) -> list[Entry]:
    """A replica is sent both kinds of request, and answers those that its engine knows."""

    def speaks(backend: Backend) -> bool:
        return not backend.outside or (backend.outside.api_schema == schema and bool(reach.addresses.get(backend.host)))

    if not any(each.outside for entry in entries for each in entry.backends):
        return entries
    kept = (each.model_copy(update={"backends": list(filter(speaks, each.backends))}) for each in entries)
    return [each for each in kept if each.backends]


def _listing(models: list[ModelRoute]) -> list[Json]:
    cards = [
        {"id": each.model, "object": "model", "created": each.created, "owned_by": each.model.partition("/")[0]}
        for each in models
    ]
    get = [{"name": ":method", "string_match": {"exact": "GET"}}]
    posted = [{"name": xds.MODEL_HEADER, "present_match": True}]
    return [
        *(xds.reply({"prefix": each, "headers": posted}, 404, _NO_SUCH_MODEL) for each in _PATHS.values()),
        xds.reply({"path": "/v1/models", "headers": get}, 200, {"object": "list", "data": cards}),
        *(xds.reply({"path": f"/v1/models/{card['id']}", "headers": get}, 200, card) for card in cards),
        xds.reply({"prefix": "/v1/models/", "headers": get}, 404, _NO_SUCH_MODEL),
        xds.reply({"prefix": "/"}, 404, "Unknown URL. POST to /v1/chat/completions, or GET /v1/models."),
    ]


def _route(model: ModelRoute, schema: ApiSchema, entries: list[Entry], cluster: str, *, speaks_other: bool) -> Json:
    match = {"prefix": _PATHS[schema], "headers": [{"name": xds.MODEL_HEADER, "string_match": {"exact": model.model}}]}
    if not entries:
        wrong_api = 400, f"No backend of {model.model} speaks the {schema} API, and the gateway does not translate."
        status, text = wrong_api if speaks_other else (503, f"No replica of {model.model} is serving.")
        return xds.reply(match, status, text) | {"name": model.model}
    # Enough to get past every replica of a cluster that has died.
    by_edge = Counter((each.host, each.port) for entry in entries for each in entry.backends)
    times = min(max(3, *by_edge.values()), _MOST_RETRIES) if len(by_edge) > 1 else 3
    retries = xds.retries(
        "connect-failure,reset,refused-stream,retriable-status-codes",
        times,
        retriable_status_codes=[429, 503],
        retry_back_off={"base_interval": "0.025s", "max_interval": "0.1s"},
        per_try_idle_timeout=xds.duration(model.idle_timeout_ms),
    )
    if len({each.priority for each in entries}) > 1:
        tiers = xds.typed(
            "extensions.retry.priority.previous_priorities.v3.PreviousPrioritiesConfig", update_frequency=2
        )
        retries["retry_priority"] = {"name": "envoy.retry_priorities.previous_priorities", "typed_config": tiers}
    route = {"cluster": cluster, "retry_policy": retries, "auto_host_rewrite": True}
    route |= {"timeout": xds.duration(model.request_timeout_ms), "idle_timeout": "0s"}
    return {
        "name": model.model,
        "match": match,
        "route": route | ({} if schema == "OpenAI" else {"prefix_rewrite": "/v1/"}),
    }
