"""Taking a deleted replica out of service: gateways first, then edges, and only then its pods."""

from datetime import UTC, datetime, timedelta

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import annotations_of, is_ready, routes_served
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import Stored
from earmark.api.route_table import TABLE_KEY, proxy_name
from earmark.controllers.connections import Connection
from earmark.controllers.context import Context
from earmark.kube import apis
from earmark.workloads.routes import prefix_of

_UNROUTE_TIME = timedelta(seconds=30)
"""After this, a gateway that still sends it requests gets a 503 from the edge, and tries another replica."""
_DRAIN_TIME = timedelta(minutes=10)


def _still_routes(connection: Connection | None, replica: Stored) -> bool:
    table = connection and connection.get(apis.CONFIG_MAPS, (labels.SYSTEM_NAMESPACE, proxy_name("gateway")))
    if not (connection and table):
        return False
    loaded = {
        annotations_of(each).get(labels.TABLE_LOADED) for each in connection.proxy_pods("gateway") if is_ready(each)
    }
    listed = f'"{prefix_of(replica)}"' in table.get("data", {}).get(TABLE_KEY, "")
    return listed or bool(loaded - {annotations_of(table).get(labels.DIGEST)})


async def drain(context: Context, connection: Connection, replica: Stored, pods: list[Json]) -> bool:
    """Returns whether no request is left on it. Its endpoint must be gone."""
    document = context.store.document(replica) or {"metadata": {}}
    since = document["metadata"].get("deletionTimestamp")
    waited = datetime.now(UTC) - datetime.fromisoformat(since) if since else _DRAIN_TIME
    if taking := [each for each in pods if is_ready(each) and labels.DRAINING not in annotations_of(each)]:
        hosts = (context.connections.get(each.spec.cluster_name) for each in context.store.all(InferenceGateway))
        if waited < _UNROUTE_TIME and any(_still_routes(each, replica) for each in hosts):
            return False
        for pod in taking:
            patch = {"metadata": {"annotations": {labels.DRAINING: "true"}}}
            connection.informers[apis.PODS].remember(await connection.client.patch(apis.PODS, apis.key_of(pod), patch))
    edges = filter(is_ready, connection.proxy_pods("edge"))
    return waited >= _DRAIN_TIME or not any("/".join(replica.key) in routes_served(each) for each in edges)
