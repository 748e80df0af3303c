"""What a group's status remembers of its Nodes: the room that they had, and the pods that they did not take. No I/O.

Both records outlive the Nodes, or the planner would go on buying the same unsuitable one.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta

import orjson

from earmark.api import quantity
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup, NodeStatus, ObservedNode, UnboundPods
from earmark.controllers.nodegroup.health import Health
from earmark.controllers.nodegroup.machines import Machine
from earmark.planner.demand.cluster_pods import ClusterNode, Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.plan import Plan
from earmark.planner.settings import Settings
from earmark.planner.state.barred_nodes import digest_of, unexpected_obstacle
from earmark.planner.supply.machines import is_extended
from earmark.planner.supply.observed_nodes import combined, node_settings

_LEAST_PATIENCE = timedelta(minutes=10)
_FIRST_WAIT = timedelta(hours=1)
_LONGEST_WAIT = timedelta(days=1)
_MOST_RECORDS = 50
_OLDEST_READ, _NEWEST_READ = 10, 5

Nomination = tuple[Pod, NodeStatus]
"""A pod, and the node that it is planned onto."""
NodeReader = Callable[[str], ClusterNode | None]
"""Returns the Node of a name as it is now."""


def patience(settings: Settings) -> timedelta:
    """Return how long a pod waits for the ready node that it was planned onto."""
    return max(_LEAST_PATIENCE, settings.settling_time)


def new_until(machine: Machine, settings: Settings, now: datetime) -> datetime | None:
    """Return until when a machine that has joined counts as new. That outlasts the patience of its first pods."""
    last = machine.last
    if machine.health is Health.HEALTHY and (last.joining if last else machine.has_arrived):
        return now.replace(microsecond=0) + 2 * patience(settings)
    return last.new_until if last else None


def sample(node_names: list[str], last: ObservedNode | None) -> set[str]:
    """Choose the Nodes to read in a large group: the smallest so far, some of the oldest, and fewer of the newest."""
    smallest = (name for name in node_names if last and name == last.node_name)
    return {*smallest, *node_names[:_OLDEST_READ], *node_names[-_NEWEST_READ:]}


def observed_after(
    group: NodeGroup, cluster: InferenceCluster, of_class: InferenceClass | None, present: Mapping[str, ObservedNode]
) -> ObservedNode | None:
    """Return the group's record of its Nodes, given what each shows that is healthy and has not drifted.

    The smallest Node counts even after it has gone. While it is there, its figures may also rise.
    """
    last, pool = group.status.observed_node, cluster.pool(group.spec.pool_name)
    if pool is None or of_class is None:
        return last
    expected = orjson.dumps([group.spec.capacity, cluster.status.daemon_sets], option=orjson.OPT_SORT_KEYS)
    digests = {"settings": node_settings(pool, of_class), "expectation": hashlib.sha256(expected).hexdigest()[:16]}
    if last and last.model_dump(include=set(digests)) != digests:
        last = None
    if not present:
        return last
    seen = combined(present.values())
    smallest: str | None = min(sorted(present), key=lambda name: _size(present[name]))
    allocatable = seen.allocatable
    if last and last.node_name not in present and _size(last) < _size(seen):
        allocatable, smallest = combined([last, seen]).allocatable, last.node_name
    elif last:  # A device plugin may be restarting.
        allocatable = {name: amount for name, amount in last.allocatable.items() if is_extended(name)} | allocatable
    return seen.model_copy(update=digests | {"allocatable": allocatable, "node_name": smallest})


def _size(seen: ObservedNode) -> list[int]:
    return [quantity.millis(seen.allocatable.get(name, 0)) for name in ("memory", "cpu", "pods", "ephemeral-storage")]


def waiting_pods(plan: Plan, group: NodeGroup, read_node: NodeReader) -> dict[str, Nomination]:
    """Return the pods that the plan has put on the group's ready nodes, and that could be there by now.

    Each has a key to time it by, which changes when the pod goes from waiting for a node in use to a new one.
    """
    ready = {node.name: node for node in group.status.nodes if node.ready}
    nominated = plan.nominated.get(group.spec.cluster_name, {}) if ready else {}
    waiting = [
        (pod, node)
        for pod, name in nominated.items()
        if (node := ready.get(name)) and pod.is_urgent
        if not pod.node_name or _obstacle_on(plan, group, node, pod.needs, read_node)
    ]
    if any(pod.needs.limits for pod, _ in waiting):
        # Spread or affinity may hold a pod back until its peers' nodes are ready too.
        groups = plan.state.groups_by_cluster.get(group.spec.cluster_name, ())
        starting = [node for peer in groups for node in peer.nodes.values() if not (node.status and node.status.ready)]
        held = {pod.namespace for node in starting for pod in node.pods}
        waiting = [(pod, node) for pod, node in waiting if not (pod.needs.limits and pod.namespace in held)]
    return {f"{pod.namespace}/{pod.name}/{node.is_new(plan.now)}": (pod, node) for pod, node in waiting}


def free_to_move(
    plan: Plan, cluster: str, groups: list[NodeGroup], node_name: str, read_node: NodeReader
) -> set[tuple[str, str]]:
    """Return the pods on a Node that the plan moves to a node which is ready, and which would take them."""
    ready = {node.name: (group, node) for group in groups for node in group.status.nodes if node.ready}
    return {
        pod.key
        for pod, name in plan.nominated.get(cluster, {}).items()
        if pod.node_name == node_name and name in ready and not _obstacle_on(plan, *ready[name], pod.needs, read_node)
    }


def _obstacle_on(plan: Plan, group: NodeGroup, node: NodeStatus, needs: PodNeeds, read_node: NodeReader) -> str | None:
    """Name the taint or label that keeps such a pod off a new node, although the plan expects it to go there."""
    planned = plan.state.groups.get(group.name)
    if not (node.is_new(plan.now) and planned and planned.offering and (registered := read_node(node.node_name))):
        return None
    return unexpected_obstacle(plan.state.supply, planned.offering, registered, needs)


def unbound_after(
    plan: Plan, group: NodeGroup, overdue: Iterable[Nomination], read_node: NodeReader, now: datetime
) -> list[UnboundPods]:
    """Return the group's records, with one for each kind of pod that has waited too long. A repeat doubles the wait."""
    records = {record.digest: record for record in _unexpired(group.status.unbound_pods or (), now)}
    for pod, node in overdue:
        last, on_new_node = records.get(digest := digest_of(pod.needs)), node.is_new(now)
        if last and now < last.retry_time and (last.on_new_node or not on_new_node):
            continue
        count = last.count + 1 if last and now >= last.retry_time else 1
        records[digest] = UnboundPods(
            digest=digest,
            on_new_node=on_new_node,
            cause=_obstacle_on(plan, group, node, pod.needs, read_node),
            count=count,
            retry_time=now.replace(microsecond=0) + min(_FIRST_WAIT * 2 ** min(count - 1, 10), _LONGEST_WAIT),
        )
    return sorted(records.values(), key=lambda record: (record.retry_time, record.digest))[-_MOST_RECORDS:]


def _unexpired(records: Iterable[UnboundPods], now: datetime) -> Iterable[UnboundPods]:
    """A record is kept beyond its retry time, to count the next failure."""
    return (record for record in records if now < record.retry_time + _LONGEST_WAIT)
