"""Takes a deleted replica out of service: from the gateways first, then from its edge. Only then may its pods go."""

from datetime import datetime, timedelta

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.core import annotations_of, is_deleting, is_finished, is_ready, routes_served
from earmark.api.kinds import Stored
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.model_service import ModelService
from earmark.api.node_group import NodeGroup
from earmark.controllers.model.gateway_routes import why_still_routed
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.deadlines import delete_promptly, ends_promptly
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.planner.supply.reservations import is_ending
from earmark.workloads.pre_stop import DEFAULT_GRACE_SECONDS, DRAINED_GRACE_SECONDS

UNROUTE_TIME = timedelta(seconds=30)
"""How long gateways usually need at most. A replica that no model needs any more waits for them no longer."""
_DRAIN_TIME = timedelta(minutes=10)
"""How long after its edge has been told that the requests which it is still answering are cut off."""


def why_kept_serving(
    store: Store,
    connections: Connections,
    replica: Stored,
    pods: list[Json],
    services: list[ModelService],
    now: datetime,
) -> str | None:
    """Say which gateway a deleted replica goes on taking requests for, or return None if it may be drained.

    That gateway may know of no other replica, so the wait has no end, unless the model or the reservation has, or
    other work may be waiting for its room, because it is a spare or is past the deadline of its eviction.
    """
    if not _accepting(pods) or _is_on_ending_reservation(store, replica, now) or is_past_deadline(store, replica, now):
        return None
    deployment = store.stored(ModelDeployment, (replica.namespace, replica.labels.get(labels.DEPLOYMENT, "")))
    # An autoscaled model is still on offer at zero, and a gateway holds its requests only once it has the new routes.
    is_turned_off = (
        isinstance(deployment, ModelDeployment) and not deployment.spec.autoscaling and deployment.spec.replicas == 0
    )
    is_spare = isinstance(replica, ModelReplica) and replica.is_spare
    is_unneeded = deployment is None or deployment.deleting or is_turned_off or is_spare
    if is_unneeded and time_since_deletion(store, replica, now) >= UNROUTE_TIME:
        return None
    return why_still_routed(store, connections, replica, services)


async def drain(store: Store, connection: Connection, replica: Stored, pods: list[Json], now: datetime) -> bool:
    """Have the edge send the replica no new request, and return whether its pods may be removed.

    `connection` is that of the replica's own cluster.
    """
    accepting = _accepting(pods)
    for pod in accepting:
        patch = {"metadata": {"annotations": {labels.DRAINING: now.isoformat()}}}
        await connection.patch(apis.PODS, apis.key_of(pod), patch)
    # An edge lists a draining replica's route until its last request there has finished, even as it stops itself.
    edges = (pod for pod in connection.proxy_pods("edge") if (is_ready(pod) or is_deleting(pod)))
    route = "/".join(replica.key)
    if not any(route in routes_served(edge) for edge in edges if not is_finished(edge)):
        return True
    started = min(filter(None, map(_draining_since, pods)), default=now if accepting else None)
    return (now - started if started else time_since_deletion(store, replica, now)) >= _DRAIN_TIME


async def delete_drained(connection: Connection, pods: list[Json]) -> None:
    """Delete pods that have no request left, without the long grace period that Earmark gave them for their requests.

    An engine that ignores SIGTERM, as one under `sh -c` does, would otherwise hold its devices for all of it.
    """
    for pod in pods:
        if not is_deleting(pod) and pod["spec"].get("terminationGracePeriodSeconds") == DEFAULT_GRACE_SECONDS:
            key, uid = apis.key_of(pod), pod["metadata"]["uid"]
            await connection.client.delete(apis.PODS, key, uid, gracePeriodSeconds=DRAINED_GRACE_SECONDS)


def is_past_deadline(store: Store, replica: Stored, now: datetime) -> bool:
    """Return whether other work waits for a deleted replica's GPUs, and may be kept waiting no longer.

    Even one that was deleted only at its deadline has the time that gateways usually need to stop sending it requests.
    """
    if not isinstance(replica, ModelReplica) or time_since_deletion(store, replica, now) < UNROUTE_TIME:
        return False
    groups = (store.get(NodeGroup, engine.members[0].node_group_name or "") for engine in replica.spec.engines)
    entries = (entry for group in groups if group for entry in group.spec.evictions or ())
    own = (entry for entry in entries if (entry.kind, entry.namespace, entry.name) == ("ModelReplica", *replica.key))
    return any(entry.deadline <= now for entry in own)


async def delete_overdue(connection: Connection, pods: list[Json], now: datetime) -> None:
    """Delete the pods of a replica that is past its deadline, whatever grace period they were given."""
    for pod in pods:
        if not ends_promptly(pod, now):
            await delete_promptly(connection.client, pod)


def time_since_deletion(store: Store, replica: Stored, now: datetime) -> timedelta:
    """Return how long ago the replica was deleted. One that has gone altogether is past every wait."""
    document = store.document(replica)
    deleted_at = document["metadata"].get("deletionTimestamp") if document else None
    return now - datetime.fromisoformat(deleted_at) if deleted_at else timedelta.max


def _accepting(pods: list[Json]) -> list[Json]:
    return [pod for pod in pods if is_ready(pod) and labels.DRAINING not in annotations_of(pod)]


def _draining_since(pod: Json) -> datetime | None:
    try:
        return datetime.fromisoformat(annotations_of(pod).get(labels.DRAINING, "")).astimezone()
    except ValueError:  # Release 0.1 wrote "true".
        return None


def _is_on_ending_reservation(store: Store, replica: Stored, now: datetime) -> bool:
    names = (replica.status.reservation or "").split(",") if isinstance(replica, ModelReplica) else []
    reservations = (store.get(CapacityReservation, name) for name in names)
    return any(reservation and is_ending(reservation, now) for reservation in reservations)
