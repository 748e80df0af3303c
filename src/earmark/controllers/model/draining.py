"""Takes a deleted replica out of service: from the gateways first, then from its edge. Only then may its pods go."""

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
"""After this, the requests that it is still answering are cut off."""


async def drain(
    store: Store, connections: Connections, connection: Connection, replica: Stored, pods: list[Json], now: datetime
) -> bool:
    """Take the next step in draining a replica, and return whether its pods may be removed.

    `connection` is that of the replica's own cluster. The caller must have deleted the replica's ModelEndpoint.
    """
    waited = _time_since_deletion(store, replica, now)
    if accepting := [pod for pod in pods if is_ready(pod) and labels.DRAINING not in annotations_of(pod)]:
        if waited < _UNROUTE_TIME and _may_be_routed_to(store, connections, replica):
            return False
        for pod in accepting:
            await connection.patch(
                apis.PODS, apis.key_of(pod), {"metadata": {"annotations": {labels.DRAINING: "true"}}}
            )
    # An edge lists a draining replica's route until its last request there has finished.
    route = "/".join(replica.key)
    has_requests = any(route in routes_served(edge) for edge in connection.proxy_pods("edge") if is_ready(edge))
    return waited >= _DRAIN_TIME or not has_requests


def _time_since_deletion(store: Store, replica: Stored, now: datetime) -> timedelta:
    document = store.document(replica)
    deleted_at = document["metadata"].get("deletionTimestamp") if document else None
    return now - datetime.fromisoformat(deleted_at) if deleted_at else _DRAIN_TIME


def _may_be_routed_to(store: Store, connections: Connections, replica: Stored) -> bool:
    """Return whether a gateway that can be reached lists the replica, or has yet to load a table that does not."""
    for gateway in store.all(InferenceGateway):
        connection = connections.get(gateway.spec.cluster_name)
        if connection is None or (table := connection.gateway_table()) is None:
            continue
        if replica.key in table.endpoints or not connection.has_loaded_table():
            return True
    return False
