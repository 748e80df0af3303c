"""What keeps a class, reservation or cluster from being deleted."""

from collections.abc import Iterator

import orjson

from earmark.api import labels
from earmark.api.base import Condition, condition
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import Stored, Unreadable
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.runtime.store import Store
from earmark.planner.refusals import plural

_NAMED = 5


def _mentions(store: Store, *names: str) -> Iterator[str]:
    """An object that does not parse may be a user, so any mention counts."""
    for each in store.everything(InferenceCluster, NodeGroup):
        if isinstance(each, Unreadable) and any(orjson.dumps(name) in orjson.dumps(each.document) for name in names):
            yield f"{each.kind.__name__} {each.name}"


def class_users(store: Store, name: str) -> list[str]:
    pools = [f"pool {c.name}/{p.name}" for c in store.all(InferenceCluster) for p in c.pools if p.class_name == name]
    groups = [f"NodeGroup {each.name}" for each in store.all(NodeGroup) if each.spec.class_name == name]
    return [*(pools or groups), *_mentions(store, name)]


def reservation_users(store: Store, stored: Stored) -> list[str]:
    identity = stored.spec.id if isinstance(stored, CapacityReservation) else stored.name
    users = [
        f"pool {cluster.name}/{pool.name}"
        for cluster in store.all(InferenceCluster)
        for pool in cluster.pools
        if (pool.reservation_ref and pool.reservation_ref.name == stored.name)
        or (pool.capacity_block and pool.capacity_block.capacity_reservation_id == identity)
    ]
    for group in store.all(NodeGroup):
        if (
            (pointer := group.spec.reservation)
            and pointer.name == stored.name
            and (group.spec.size or group.status.nodes)
        ):
            users.append(f"NodeGroup {group.name}")
    return [*users, *_mentions(store, stored.name, identity)]


def cluster_users(store: Store, name: str) -> list[str]:
    users = [f"InferenceGateway {each.name}" for each in store.all(InferenceGateway) if each.spec.cluster_name == name]
    # Counted and not named: whoever may read a cluster may not be allowed into those namespaces.
    if replicas := len(store.labelled(ModelReplica, labels.CLUSTER, name)):
        users.append(f"{plural(replicas, 'ModelReplica')} (kubectl get modelreplicas -A -l {labels.CLUSTER}={name})")
    return users


def deletion_blocked(users: list[str]) -> Condition:
    more = f", and {len(users) - _NAMED} more" if len(users) > _NAMED else ""
    message = f"Deletion waits until it is no longer used by {', '.join(sorted(users)[:_NAMED])}{more}."
    return condition("Deleting", True, "InUse", message)
