"""A cluster's edge: sends `/<namespace>/<replica>/...` to that replica's ready pods."""

from collections.abc import Iterable

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import annotations_of, is_ready, labels_of
from earmark.gateway import xds


def edge_config(pods: Iterable[Json]) -> xds.Config:
    backends: dict[str, list[tuple[str, int]]] = {}
    draining: set[str] = set()
    for pod in filter(is_ready, pods):
        namespace, notes = labels_of(pod).get(labels.NAMESPACE, ""), annotations_of(pod)
        port, address = notes.get(labels.HOST_PORT) or notes.get(labels.PORT, ""), pod["status"].get("podIP")
        # A pod elsewhere on the cluster must not get a team's requests by wearing its labels.
        if address and _is_port(port) and pod["metadata"]["namespace"] == labels.workload_namespace(namespace):
            backends.setdefault(path := f"{namespace}/{labels_of(pod)[labels.SERVING]}", []).append(
                (address, int(port))
            )
            draining |= {path} if labels.DRAINING in notes else set()
    clusters, routes = [], []
    for path, addresses in sorted(backends.items()):
        endpoints = [xds.endpoint(*each) for each in sorted(addresses)]
        clusters.append(xds.cluster(path, [{"locality": {}, "load_balancing_weight": 1, "lb_endpoints": endpoints}]))
        route = {
            "cluster": path,
            "prefix_rewrite": "/",
            "timeout": "0s",  # The gateway keeps the service's timeouts.
            "idle_timeout": "0s",
            "retry_policy": xds.retries("connect-failure,reset-before-request"),
        }
        routes += [] if path in draining else [{"match": {"prefix": f"/{path}/"}, "route": route}]
    # A 503 has the gateway try another replica.
    routes.append(xds.reply({"prefix": "/"}, 503, "The replica is not serving."))
    return xds.Config(clusters, routes, sorted(backends.keys() - draining), tuple(sorted(draining)))


def _is_port(text: str) -> bool:
    return text.isdecimal() and len(text) <= 5 and 0 < int(text) < 65536
