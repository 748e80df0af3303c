"""Drains a cluster that is being deleted, or that has lost its last pool.

The planner evicts a pod only once it has another of Earmark's nodes for it, and here there will never be one.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Condition, Json
from earmark.api.core import is_deleting, labels_of
from earmark.api.engines import Toleration
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup
from earmark.api.reasons import ConditionReason, Problem
from earmark.controllers.nodegroup import nodes
from earmark.controllers.nodegroup.survey import groups_of, protections
from earmark.controllers.runtime.conditions import unmet
from earmark.controllers.runtime.connections import Connection
from earmark.controllers.runtime.in_use import is_being_emptied
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import key_of
from earmark.kube.errors import KubeError
from earmark.matching.requirements import selects
from earmark.planner.demand.cluster_pods import budget_of, tolerates_cordon
from earmark.planner.refusals import first_few, plural

_MOST_NODES_NAMED = 3

_STOPPING = "stopping"
_REFUSED = "a PodDisruptionBudget allows no eviction. Scale the workload down, or relax or delete its budget"
_ORPHANED = "the ModelReplica is gone, but the model may still serve. Delete the workload"
_RETURNED = "made again there after an eviction. Remove the toleration of the cordon"


class Remaining(NamedTuple):
    """A pod that is still on a drained Node."""

    node_name: str
    why: str


async def drain_for_deletion(store: Store, connection: Connection, cluster: InferenceCluster) -> Problem | None:
    """Take the next step in emptying the Nodes that go with a cluster. Return what that waits for, if anything."""
    is_deleted_whole, now = not cluster.adopts, store.clock.now()
    listed, _ = await connection.client.list(apis.NODES)
    going = await _cordon(
        connection, [node for node in listed if is_deleted_whole or _is_ours(store, cluster, node)], now
    )
    pods, _ = await connection.client.list(apis.PODS)  # After the cordon, so that none is missed.
    # Add-ons have nowhere to go in a cluster that is deleted whole, so their budgets would hold it for ever.
    work = [pod for pod in pods if not is_deleted_whole or _is_a_teams(pod)]
    remaining = await _evict(store, connection, going, work, since=cluster.metadata.deletion_timestamp)
    if remaining := [pod for pod in remaining if pod.why != _RETURNED]:
        return Problem(ConditionReason.IN_USE, f"Deletion waits for {_described(remaining)}")
    may_bind = any(nodes.is_workload(pod) and not pod["spec"].get("nodeName") for pod in work)
    if may_bind and not all(nodes.takes_no_pods(node, now) for node in going.values()):
        return Problem(ConditionReason.DELETING, "its nodes have just been cordoned")
    return None


async def drain_removed_pools(store: Store, connection: Connection, cluster: InferenceCluster) -> Condition | None:
    """Return `NodesDrained` while a pool that the spec has dropped has machines. With no pool left, drain them."""
    dropped = [
        group
        for group in groups_of(store, cluster.name)
        if group.status.nodes and cluster.pool(group.spec.pool_name) is None
    ]
    if not dropped:
        return None
    pools = ", ".join(sorted({group.spec.pool_name for group in dropped}))
    machines = [node.node_name for group in dropped for node in group.status.nodes]
    detail = "Each goes once its work has moved, which needs room in another pool and the consent of its budgets."
    if is_being_emptied(store, cluster):
        registered = filter(None, (connection.get(apis.NODES, ("", name)) for name in machines))
        try:
            going = await _cordon(connection, registered, store.clock.now())
            pods = [pod for name in going for pod in await nodes.live_pods(connection, name)]
            remaining = await _evict(store, connection, going, pods)
            detail = f"The drain waits for {_described(remaining)}" if remaining else "They are empty."
        except KubeError as error:
            detail = f"The drain failed: {error}"
    message = f"Pool {pools} was removed, and still has {plural(len(machines), 'machine')}. {detail}"
    return unmet("NodesDrained", ConditionReason.DRAINING, message)


async def undo_cordons(store: Store, connection: Connection) -> None:
    """Uncordon what a deletion cordoned before it was called off. Each NodeGroup sees to its own Nodes."""
    for node in connection.all(apis.NODES):
        patch = nodes.cordon_patch(node, store.clock.now(), cordoned=False)
        if patch and _group_of(store, node) is None:
            await connection.patch(apis.NODES, key_of(node), patch)


def _group_of(store: Store, node: Json) -> NodeGroup | None:
    return store.get(NodeGroup, labels_of(node).get(labels.NODE_GROUP, ""))


def _is_ours(store: Store, cluster: InferenceCluster, node: Json) -> bool:
    """Return whether Earmark launched a Node, and not for another InferenceCluster that adopts the same cluster."""
    group = _group_of(store, node)
    return group.spec.cluster_name == cluster.name if group else labels.NODE_GROUP in labels_of(node)


def _is_a_teams(pod: Json) -> bool:
    """Return whether a pod is someone's work, and not an add-on or one of Earmark's own proxies and downloads."""
    marks = labels_of(pod)
    is_earmarks_own = labels.MANAGED in marks and labels.MODEL_REPLICA not in marks
    return not (is_earmarks_own or re.match(labels.SYSTEM_NAMESPACES, pod["metadata"]["namespace"]))


async def _cordon(connection: Connection, targets: Iterable[Json], now: datetime) -> dict[str, Json]:
    """Cordon Nodes, and return those that still exist, by name."""
    cordoned = {}
    for node in targets:
        if current := await nodes.cordon(connection.client, node, now):
            cordoned[current["metadata"]["name"]] = current
    return cordoned


async def _evict(
    store: Store, connection: Connection, going: dict[str, Json], pods: list[Json], since: datetime | None = None
) -> list[Remaining]:
    """Evict those of the pods that are on these Nodes and may be evicted. Return all that the Nodes still run.

    `since` stands in for the time of a cordon that is somebody else's.
    """
    now, remaining, evictable = store.clock.now(), [], defaultdict(set)
    for pod in pods:
        node = going.get(name := pod["spec"].get("nodeName", ""))
        if node is None or not nodes.blocks_termination(pod, now):
            continue
        if why := _why_not_evicted(store, connection, node, pod, since):
            remaining.append(Remaining(name, why))
        else:
            evictable[name].add(key_of(pod))
    for name, keys in evictable.items():
        await nodes.empty(connection, name, keys.__contains__, now)
        asked = (pod for pod in await nodes.live_pods(connection, name) if key_of(pod) in keys)
        remaining += [Remaining(name, _STOPPING if is_deleting(pod) else _REFUSED) for pod in asked]
    return remaining


def _why_not_evicted(store: Store, connection: Connection, node: Json, pod: Json, since: datetime | None) -> str | None:
    if is_deleting(pod):
        return _STOPPING
    if labels.MODEL_REPLICA in labels_of(pod):
        return _ORPHANED
    if protection := next(protections(store, node, [pod], store.clock.now()), None):
        return f"the node stays, since {protection}. Stop the work there yourself"
    if _has_returned(node, pod, since) and not _has_a_budget(connection, pod):
        return _RETURNED
    return None


def _has_returned(node: Json, pod: Json, since: datetime | None) -> bool:
    """Return whether a pod was put on a Node in spite of its cordon, as its successor would be too."""
    cordoned_at = nodes.cordoned_at(node) or since
    is_newer = cordoned_at is not None and datetime.fromisoformat(pod["metadata"]["creationTimestamp"]) > cordoned_at
    tolerations = (Toleration.model_construct(**fields) for fields in pod["spec"].get("tolerations") or ())
    return is_newer and tolerates_cordon(tolerations)


def _has_a_budget(connection: Connection, pod: Json) -> bool:
    budgets = map(budget_of, connection.all(apis.DISRUPTION_BUDGETS))
    return any(budget.namespace == key_of(pod)[0] and selects(budget.selector, labels_of(pod)) for budget in budgets)


def _described(remaining: list[Remaining]) -> str:
    """Count the pods by cause. None is named: whoever may read a cluster may not be allowed into its namespaces."""
    by_cause = defaultdict(list)
    for pod in remaining:
        by_cause[pod.why].append(pod.node_name)
    parts = []
    for why, node_names in sorted(by_cause.items()):
        named = first_few(sorted(set(node_names)), _MOST_NODES_NAMED)
        parts.append(f"{plural(len(node_names), 'pod')} on {named}: {why}.")
    return " It waits for ".join(parts)
