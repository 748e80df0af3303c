"""The pieces of Envoy's configuration that a gateway and an edge share."""

import hashlib
import ipaddress
from dataclasses import dataclass
from functools import cached_property
from importlib import resources

import orjson

from earmark.api.base import Json

MODEL_HEADER = "x-earmark-model"

_UNLIMITED = 1_000_000


@dataclass(frozen=True)
class Config:
    clusters: list[Json]
    routes: list[Json]
    served: list[str]
    """The models or replicas that have a backend."""
    draining: tuple[str, ...] = ()
    """The replicas that take no new request. Their clusters stay, to count those in flight."""

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(orjson.dumps([self.clusters, self.routes])).hexdigest()[:16]


def typed(type_name: str, **fields: object) -> Json:
    return {"@type": f"type.googleapis.com/envoy.{type_name}", **fields}


def http_filter(name: str, type_name: str, **fields: object) -> Json:
    config = typed(f"extensions.filters.http.{name}.v3.{type_name}", **fields)
    return {"name": f"envoy.filters.http.{name}", "typed_config": config}


def lua_filter(script: str) -> Json:
    source = resources.files(__package__).joinpath(script).read_text()
    return http_filter("lua", "Lua", default_source_code={"inline_string": source})


def duration(milliseconds: int) -> str:
    return f"{milliseconds / 1000:.3f}s"


def endpoint(host: str, port: int) -> Json:
    return {"endpoint": {"address": {"socket_address": {"address": host, "port_value": port}}}}


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def cluster(name: str, localities: list[Json], **fields: object) -> Json:
    hosts = (
        each["endpoint"]["address"]["socket_address"]["address"] for at in localities for each in at["lb_endpoints"]
    )
    # The defaults allow three retries at a time, which defeats failover, and 1,024 streams.
    limits = dict.fromkeys(("max_connections", "max_pending_requests", "max_requests", "max_retries"), _UNLIMITED)
    balancing = typed(
        "extensions.load_balancing_policies.least_request.v3.LeastRequest",
        selection_method="FULL_SCAN",
        locality_lb_config={"locality_weighted_lb_config": {}},
    )
    return typed(
        "config.cluster.v3.Cluster",
        name=name,
        type="STATIC" if all(map(_is_address, hosts)) else "STRICT_DNS",
        dns_lookup_family="V4_PREFERRED",
        connect_timeout="2s",
        circuit_breakers={"thresholds": [limits]},
        load_balancing_policy={"policies": [{"typed_extension_config": {"name": "least", "typed_config": balancing}}]},
        outlier_detection={"consecutive_5xx": 5, "base_ejection_time": "30s", "max_ejection_percent": 100},
        load_assignment={
            "cluster_name": name,
            "endpoints": localities,
            "policy": {"overprovisioning_factor": 100_000},  # A later priority gets nothing while one backend is up.
        },
        **fields,
    )


def retries(on: str, **fields: object) -> Json:
    others = typed("extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate")
    return {
        "retry_on": on,
        "num_retries": 3,
        "retry_host_predicate": [{"name": "envoy.retry_host_predicates.previous_hosts", "typed_config": others}],
        "host_selection_retry_max_attempts": 10,
        **fields,
    }


def reply(match: Json, status: int, body: str | Json) -> Json:
    """An error's text becomes the message of an OpenAI-shaped body."""
    text = body if isinstance(body, str) else orjson.dumps(body).decode()
    route: Json = {"match": match, "direct_response": {"status": status, "body": {"inline_string": text}}}
    if isinstance(body, dict):
        header = {"key": "content-type", "value": "application/json"}
        route["response_headers_to_add"] = [{"header": header, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}]
    return route


def cluster_file(config: Config) -> bytes:
    return orjson.dumps({"version_info": config.version, "resources": config.clusters})


def route_file(config: Config) -> bytes:
    host = {"name": "all", "domains": ["*"], "routes": [reply({"path": "/healthz"}, 200, "ok\n"), *config.routes]}
    routes = typed(
        "config.route.v3.RouteConfiguration",
        name="routes",
        virtual_hosts=[host],
        max_direct_response_body_size_bytes=16 * 2**20,
        # A caller's key for the gateway is no business of an engine's.
        request_headers_to_remove=["authorization", "x-api-key"],
    )
    return orjson.dumps({"version_info": config.version, "resources": [routes]})
