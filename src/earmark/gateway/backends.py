"""A model's backends as one Envoy cluster: weights, priorities, health, and what each attempt must rewrite."""

from collections.abc import Mapping
from dataclasses import dataclass

import orjson

from earmark.api.base import Json
from earmark.api.route_table import Backend, Entry, Identity, join_address, replica_host
from earmark.gateway import tls, xds
from earmark.gateway.edge_routes import HEALTH_PATH

# Not a full scan: a dead backend has the fewest requests, so every retry would choose it again.
_LEAST_REQUEST = xds.typed(
    "extensions.load_balancing_policies.least_request.v3.LeastRequest",
    choice_count=3,
    locality_lb_config={"locality_weighted_lb_config": {}},
)
_HEALTH_CHECK = {
    "http_health_check": {"path": HEALTH_PATH},
    "timeout": "2s",
    "interval": "3s",
    "no_traffic_interval": "1s",
    "no_traffic_healthy_interval": "30s",
    "unhealthy_interval": "1s",
    "unhealthy_threshold": 2,
    "healthy_threshold": 1,
}


@dataclass(frozen=True)
class Reach:
    identity: Identity | None
    addresses: Mapping[str, list[str]]
    """What each outside host resolves to, and may be sent to. Envoy resolves none, so none can change its answer."""
    trust_file: str


def one_name(entries: list[Entry]) -> str | None:
    """The model's name on every backend, if they are all replicas that share one. All attempts are then alike."""
    names = {None if each.outside else each.model for entry in entries for each in entry.backends}
    return names.pop() if len(names) == 1 else None


def _socket_name(backend: Backend) -> str:
    return "edge" if not backend.outside else f"tls {backend.host}" if backend.outside.tls else "plain"


def _endpoints(namespace: str, backend: Backend, reach: Reach) -> list[Json]:
    facts = {"name": backend.name, "model": orjson.dumps(backend.model).decode()[1:-1], "kind": "edge", "prefix": "/v1"}
    if outside := backend.outside:
        facts |= {"kind": outside.api_schema, "prefix": outside.prefix} | ({"key": outside.key} if outside.key else {})
        host = join_address(backend.host, 80 if outside.tls and backend.port == 443 else backend.port)
        check: Json = {"disable_active_health_check": True}
    else:
        host = replica_host(namespace, backend.name)
        check = {"hostname": host}
    metadata = {"earmark": facts, "envoy.transport_socket_match": {"socket": _socket_name(backend)}}
    return [
        {
            "endpoint": {"address": xds.address(each, backend.port), "hostname": host, "health_check_config": check},
            "metadata": {"filter_metadata": metadata},
        }
        for each in (reach.addresses[backend.host] if outside else [backend.host])
    ]


def _sockets(backends: list[Backend], reach: Reach) -> list[Json]:
    """Only edges are shown the gateway's certificate."""
    contexts = {}
    for each in backends:
        if each.outside and each.outside.tls:
            contexts[_socket_name(each)] = tls.to_outside(each.host, reach.trust_file)
        elif not each.outside and reach.identity:
            contexts[_socket_name(each)] = tls.to_edges(reach.identity)
    return [
        {"name": name, "match": {"socket": name}, "transport_socket": tls.socket(e)} for name, e in contexts.items()
    ]


def _for_each_attempt() -> Json:
    # Credentials go here and not in Lua, whose errors let a request through as it is.
    removed = [{"remove": each} for each in ("authorization", "x-api-key", "x-earmark-backend-key")]
    # Lua cannot see which backend was chosen, so its values arrive as headers.
    headers = (
        {"key": f"x-earmark-backend-{each}", "value": f"%UPSTREAM_METADATA(earmark:{each})%"}
        for each in ("model", "prefix", "kind", "key")
    )
    added = [{"append": {"header": each, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}} for each in headers]
    options = xds.typed(
        "extensions.upstreams.http.v3.HttpProtocolOptions",
        explicit_http_config={"http_protocol_options": {}},
        http_filters=[
            xds.http_filter("header_mutation", "HeaderMutation", mutations={"request_mutations": removed + added}),
            xds.lua_filter("locate.lua", "each_attempt.lua"),
            xds.http_filter("upstream_codec", "UpstreamCodec"),
        ],
    )
    return {"typed_extension_protocol_options": {"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": options}}


def cluster(name: str, entries: list[Entry], reach: Reach, *, rewrites: bool) -> Json:
    tiers = sorted({each.priority for each in entries})  # Envoy's priorities must have no gaps.
    localities = [
        {
            "locality": {"sub_zone": str(index)},
            "priority": tiers.index(entry.priority),
            "load_balancing_weight": entry.weight,
            "lb_endpoints": [
                each for backend in entry.backends for each in _endpoints(name.partition("/")[0], backend, reach)
            ],
        }
        for index, entry in enumerate(entries)
    ]
    backends = [each for entry in entries for each in entry.backends]
    return xds.cluster(
        name,
        localities,
        _LEAST_REQUEST,
        transport_socket_matches=_sockets(backends, reach),
        health_checks=[] if all(each.outside for each in backends) else [_HEALTH_CHECK],
        **(_for_each_attempt() if rewrites else {}),
    )
