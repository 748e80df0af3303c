"""A cluster's edge: sends the gateways' requests to the ready pods of the replica that their Host header names."""

from collections.abc import Iterable

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import annotations_of, is_ready, labels_of
from earmark.api.route_table import Identity, replica_host
from earmark.gateway import tls, xds

HEALTH_PATH = "/replica-is-serving"

_PREFIX_HEADER = "x-earmark-prefix"
# A pod that has a quarter more requests than the average passes a prefix on.
_BY_PREFIX = xds.typed(
    "extensions.load_balancing_policies.maglev.v3.Maglev",
    table_size=251,
    consistent_hashing_lb_config={"hash_balance_factor": 125},
)


def edge_config(pods: Iterable[Json], identity: Identity) -> xds.Config:
    backends: dict[tuple[str, str], list[tuple[str, int]]] = {}
    draining: set[tuple[str, str]] = set()
    for pod in filter(is_ready, pods):
        namespace, notes = labels_of(pod).get(labels.NAMESPACE, ""), annotations_of(pod)
        port, address = notes.get(labels.HOST_PORT) or notes.get(labels.PORT, ""), pod["status"].get("podIP")
        # A pod elsewhere on the cluster must not get a team's requests by wearing its labels.
        if address and _is_port(port) and pod["metadata"]["namespace"] == labels.workload_namespace(namespace):
            backends.setdefault(key := (namespace, labels_of(pod)[labels.SERVING]), []).append((address, int(port)))
            draining |= {key} if labels.DRAINING in notes else set()
    clusters, hosts = [], []
    for key, addresses in sorted(backends.items()):
        endpoints = [{"endpoint": {"address": xds.address(*each)}} for each in sorted(addresses)]
        clusters.append(xds.cluster("/".join(key), [{"lb_endpoints": endpoints}], _BY_PREFIX))
        hosts += [] if key in draining else [_host(key, has_choice=len(addresses) > 1)]
    # A 503 has the gateway try another replica.
    absent = xds.any_host(xds.reply({"prefix": "/"}, 503, "The replica is not serving."))
    serving, leaving = (
        {"/".join(key): "/".join(key) for key in sorted(each)} for each in (backends.keys() - draining, draining)
    )
    return xds.Config(
        clusters,
        xds.route_configuration(*hosts, absent),
        serving,
        tls.for_gateways(identity),
        xds.reply({"prefix": "/"}, 403, "An edge answers only its fleet's gateways."),
        leaving,
    )


def _host(key: tuple[str, str], *, has_choice: bool) -> Json:
    route = {
        "cluster": "/".join(key),
        "timeout": "0s",  # The gateway keeps the service's timeouts.
        "idle_timeout": "0s",
        "retry_policy": xds.retries("connect-failure,reset-before-request"),
        "hash_policy": [{"header": {"header_name": _PREFIX_HEADER}}],
    }
    return {
        "name": replica_host(*key),
        "domains": [replica_host(*key)],
        "routes": [xds.reply({"path": HEALTH_PATH}, 200, "ok\n"), {"match": {"prefix": "/"}, "route": route}],
        "typed_per_filter_config": {} if has_choice else {"envoy.filters.http.lua": xds.OFF},
    }


def _is_port(text: str) -> bool:
    return text.isdecimal() and len(text) <= 5 and 0 < int(text) < 65536
