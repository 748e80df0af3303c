"""Keeps backfill pods off the GPUs that replicas claim. No I/O.

The scheduler counts claims and extended resources apart. To it, a pod that requests `nvidia.com/gpu` fits a node whose
GPUs are all claimed, if a device plugin advertises them too.
"""

from collections.abc import Container
from datetime import datetime, timedelta

from earmark.api.base import Json
from earmark.api.capacity_quota import DEFAULT_RECLAIM_TIME
from earmark.api.node_group import Eviction
from earmark.controllers.planning.draining_replicas import draining_by_node
from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.plan import Plan
from earmark.planner.state.node import Group, Node
from earmark.planner.state.usage import place_of
from earmark.planner.supply.machines import is_gpu_resource

_NEXT_POD_TIME = timedelta(minutes=7)
"""A Job waits for up to six minutes before it replaces a pod that has failed."""


def list_pods_on_claimed_gpus(plan: Plan) -> None:
    """Add entries to a plan that is not written yet, for the backfill pods that a node has no GPUs for."""
    for group in plan.groups:
        stored = (group.stored.spec.evictions or ()) if group.stored else ()
        deadlines = {(entry.namespace, entry.name): entry.deadline for entry in stored if entry.kind == "Pod"}
        listed = {(entry.namespace, entry.name) for entry in group.evictions if entry.kind == "Pod"}
        for node in group.nodes.values() if group.reservation_id and not group.frozen else ():
            for pod in _excess(plan, node, deadlines) if node.pods and node.replicas and place_of(node) else ():
                if pod.key not in listed:
                    deadline = deadlines.get(pod.key, (plan.now + DEFAULT_RECLAIM_TIME).replace(microsecond=0))
                    fields: Json = {"namespace": pod.namespace, "name": pod.name, "node": node.name}
                    fields["is_due"] = not pod.do_not_disrupt or None
                    group.evictions.append(Eviction(kind="Pod", reason="Backfill", deadline=deadline, **fields))


def _excess(plan: Plan, node: Node, listed: Container[tuple[str, str]]) -> list[Pod]:
    """Return the backfill pods that must go for a node to hold no more GPUs than it has, the newest first."""
    quotas, usage = plan.snapshot.quotas, plan.state.usage
    replicas = [one for one in dict.fromkeys(node.replicas) if one not in plan.spares]
    pods = [pod for pod in node.pods if pod.node_name == node.node_name]
    gpus = usage.gpus_per_node(node.group)
    short = sum(usage.gpus_on(node, one) for one in replicas) + sum(usage.gpus_on(node, pod) for pod in pods) - gpus
    deployments = filter(None, (plan.deployments.get(replica.deployment_key) for replica in replicas))
    if short <= 0 or not gpus or (priority := max((one.demand.priority for one in deployments), default=None)) is None:
        return []

    def rank(pod: Pod) -> tuple[bool, bool, float]:
        is_going = pod.is_terminating or pod.key in listed
        return not is_going, pod.do_not_disrupt, -(pod.bound_since or plan.now).timestamp()

    excess = []
    for pod in sorted(pods, key=rank):
        gives_way = quotas.priority_of(pod) < min(0, priority) and usage.gpus_on(node, pod)
        if short > 0 and gives_way and not plan.state.quota_rules.is_within_guarantee(pod, node):
            excess.append(pod)
            short -= usage.gpus_on(node, pod)
    return excess


def has_pods_to_keep_off(plan: Plan, group: Group) -> bool:
    """Return whether a reserved group runs a pod that requests GPUs as a resource, and is backfill or being evicted."""
    listed = {(entry.namespace, entry.name) for entry in group.evictions if entry.kind == "Pod"}
    pods = (pod for node in group.nodes.values() for pod in node.pods) if group.reservation_id else ()
    return any((pod.key in listed or plan.snapshot.quotas.is_backfill(pod)) and _requests_gpus(pod) for pod in pods)


def _requests_gpus(pod: Pod) -> bool:
    return any(amount and is_gpu_resource(name) for name, amount in pod.needs.shape.resources)


class ClaimedNodes:
    """Follows which of one cluster's nodes must be held for as long as such pods come and go in their group."""

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._seen_at: dict[str, datetime] = {}
        """By node group: when it last had such a pod, or one that requests GPUs was last pending after that."""
        self._plan: Plan | None = None
        self._draining: set[Node] = set()
        self._names: dict[str, list[str]] = {}
        """By node group: its Nodes that run replicas and advertise GPUs."""

    def to_hold(self, plan: Plan, held_before: Container[str], now: datetime) -> set[str]:
        """Return those Nodes. `held_before` are the ones that an earlier leader held."""
        if plan is not self._plan:
            self._observe(plan, held_before if self._plan is None else (), now)
        self._seen_at = {group: time for group, time in self._seen_at.items() if now - time < _NEXT_POD_TIME}
        return {name for group in self._seen_at for name in self._names.get(group, ())}

    def must_wait(self, pod: Pod, node: Node) -> bool:
        """Return whether the scheduler could give a pod the GPUs that a draining replica still has on a node."""
        return node in self._draining and _requests_gpus(pod)

    def _observe(self, plan: Plan, held_before: Container[str], now: datetime) -> None:
        self._plan, self._draining, self._names = plan, set(draining_by_node(plan)), {}
        pods = plan.snapshot.cluster_pods.get(self._cluster)
        is_one_pending = pods is not None and any(not pod.node_name and _requests_gpus(pod) for pod in pods.pods)
        for group in plan.groups:
            if group.cluster == self._cluster and group.reservation_id:
                claimed = (node for node in group.nodes.values() if node.replicas or node in self._draining)
                names = self._names[group.name] = [node.node_name for node in claimed if _advertises_gpus(node)]
                was_held = group.name in self._seen_at or any(name in held_before for name in names)
                if (was_held and is_one_pending) or has_pods_to_keep_off(plan, group):
                    self._seen_at[group.name] = now


def _advertises_gpus(node: Node) -> bool:
    advertised = node.registered.allocatable if node.registered else {}
    return any(amount and is_gpu_resource(name) for name, amount in advertised.items())
