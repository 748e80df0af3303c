"""Taking a deleted replica out of service: gateways first, then edges, and only then its pods."""

from datetime import datetime, timedelta

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import annotations_of, is_ready, routes_served
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import Stored
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.store import Store
from earmark.kube import apis

_UNROUTE_TIME = timedelta(seconds=30)
"""After this, a gateway that still sends it requests gets a 503 from the edge, and tries another replica."""
_DRAIN_TIME = timedelta(minutes=10)


def _still_routes(connection: Connection | None, replica: Stored) -> bool:
    if connection is None or (table := connection.gateway_table()) is None:
        return False
    return replica.key in table.endpoints or not connection.has_loaded_table()


async def drain(
    store: Store, connections: Connections, connection: Connection, replica: Stored, pods: list[Json], now: datetime
) -> bool:
    """Returns whether no request is left on it. Its endpoint must be gone."""
    document = store.document(replica) or {"metadata": {}}
    since = document["metadata"].get("deletionTimestamp")
    waited = now - datetime.fromisoformat(since) if since else _DRAIN_TIME
    if taking := [each for each in pods if is_ready(each) and labels.DRAINING not in annotations_of(each)]:
        hosts = (connections.get(each.spec.cluster_name) for each in store.all(InferenceGateway))
        if waited < _UNROUTE_TIME and any(_still_routes(each, replica) for each in hosts):
            return False
        for pod in taking:
            patch = {"metadata": {"annotations": {labels.DRAINING: "true"}}}
            connection.informers[apis.PODS].remember(await connection.client.patch(apis.PODS, apis.key_of(pod), patch))
    edges = filter(is_ready, connection.proxy_pods("edge"))
    return waited >= _DRAIN_TIME or not any("/".join(replica.key) in routes_served(each) for each in edges)
