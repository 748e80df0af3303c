"""Whether a machine is unhealthy, for how long Earmark has seen that, and whether the fault is its own. No I/O."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import is_ready, labels_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup

_SHARED_ABOVE = 0.2
"""When several nodes are unhealthy, and more than this share of those like them, the machines are not the cause."""


class Health(Enum):
    """The state of a machine's Node. Being cordoned is not ill health. Each value completes a sentence about it."""

    HEALTHY = "is healthy"
    NO_DEVICES = "publishes no devices"
    TAINTED = "still has a startup taint"
    NOT_READY = "is not Ready"
    ABSENT = "is not a registered Node"

    @property
    def kubelet_answers(self) -> bool:
        """Whether the API server's list of its pods can be believed. A silent kubelet may be running anything."""
        return self in (Health.HEALTHY, Health.NO_DEVICES, Health.TAINTED)


@dataclass(frozen=True)
class ClusterNodes:
    """A cluster's Nodes by name, and the names of those that publish devices."""

    nodes: Mapping[str, Json]
    with_devices: frozenset[str]
    cluster: InferenceCluster | None = None
    """Its pools name the startup taints."""
    serves_dra: bool = True
    """Without that API, no node can publish devices, and none is at fault for it."""

    def health(self, node_name: str, *, needs_devices: bool) -> Health:
        node = self.nodes.get(node_name)
        if node is None:
            return Health.ABSENT
        # A new node is tainted not-ready for a moment after it is Ready, and a pod made then would go to another node.
        is_tainted = any(taint["key"] == "node.kubernetes.io/not-ready" for taint in node["spec"].get("taints") or ())
        if is_tainted or not is_ready(node):
            return Health.NOT_READY
        return Health.NO_DEVICES if needs_devices and node_name not in self.with_devices else Health.HEALTHY

    def health_in(self, group: NodeGroup, node_name: str) -> Health:
        health = self.health(node_name, needs_devices=bool(group.spec.class_name) and self.serves_dra)
        return Health.TAINTED if health.kubelet_answers and self._is_still_tainted(group, node_name) else health

    def _is_still_tainted(self, group: NodeGroup, node_name: str) -> bool:
        """Return whether a machine that has not joined yet has one of its pool's startup taints."""
        pool = self.cluster.pool(group.spec.pool_name) if self.cluster else None
        if not (pool and pool.startup_taints):
            return False
        present = {(taint["key"], taint["effect"]) for taint in self.nodes[node_name]["spec"].get("taints") or ()}
        if not any((taint.key, taint.effect) in present for taint in pool.startup_taints):
            return False
        return all(node.joining for node in group.status.nodes if node.node_name == node_name)

    def zone(self, node_name: str) -> str | None:
        return labels_of(self.nodes[node_name]).get(labels.ZONE) if node_name in self.nodes else None


@dataclass(frozen=True)
class Member:
    """One node of a cluster, with everything that it has in common with others."""

    node_name: str
    health: Health
    zone: str | None
    group: str | None = None
    """None for a Node that Earmark did not launch, which can still show that a fault is shared."""
    drivers: frozenset[str] = frozenset()
    """The DRA drivers that should publish its devices."""
    is_joining: bool = False
    """It is still starting, so it says nothing about the others."""


def members_of(
    cluster: ClusterNodes, groups: Iterable[NodeGroup], drivers_by_class: Mapping[str, frozenset[str]]
) -> Iterator[Member]:
    """Yield the machines that a cluster's NodeGroups list, even those whose Node is missing, and its other Nodes."""
    listed: set[str] = set()
    for group in groups:
        drivers = drivers_by_class.get(group.spec.class_name or "", frozenset())
        for node in group.status.nodes:
            listed.add(node.node_name)
            health = cluster.health_in(group, node.node_name)
            fell_silent_under_pods = bool(node.has_pods) and not health.kubelet_answers
            is_joining = bool(node.joining) and not fell_silent_under_pods and health is not Health.HEALTHY
            zone = cluster.zone(node.node_name) or group.spec.zone
            yield Member(node.node_name, health, zone, group.name, drivers, is_joining)
    for name, document in cluster.nodes.items():
        # A cordoned Node that no group lists is usually what remains of a terminated machine.
        if name not in listed and not document["spec"].get("unschedulable"):
            yield Member(name, cluster.health(name, needs_devices=False), cluster.zone(name))


def shared_faults(members: Iterable[Member]) -> dict[str, str]:
    """Return the unhealthy nodes whose fault may not be their own, each with a description of what is shared.

    A fault is shared if it affects several nodes, and more than a fifth, of the cluster, a zone, a node group or the
    users of one DRA driver. So is a fault of a cluster's only node, or of a driver's only user, because no healthy
    node shows that the API server or the driver works.
    """
    scopes: defaultdict[tuple[str, bool], list[Member]] = defaultdict(list)
    for member in members:
        scopes["in the cluster", True].append(member)
        if member.drivers and member.health.kubelet_answers:
            scopes[f"that use DRA driver {', '.join(sorted(member.drivers))}", True].append(member)
        if member.zone:
            scopes[f"in zone {member.zone}", False].append(member)
        if member.group:
            scopes[f"in node group {member.group}", False].append(member)
    shared: dict[str, str] = {}
    for (scope, needs_a_healthy_node), peers in scopes.items():
        unhealthy = [member for member in peers if member.health is not Health.HEALTHY]
        total = sum(not member.is_joining for member in peers)
        failed = sum(not member.is_joining for member in unhealthy)
        are_many = failed > 1 and failed > total * _SHARED_ABOVE
        if are_many or (needs_a_healthy_node and 0 < failed == total):
            for member in unhealthy:
                shared.setdefault(member.node_name, f"{failed} of {total} nodes {scope} are unhealthy")
    return shared


@dataclass(frozen=True)
class Diagnosis:
    """What is known about a group's unhealthy machines, by the names of their Nodes."""

    shared: Mapping[str, str] = field(default_factory=dict)
    """Those whose fault is shared, each with a description of it."""
    overdue: frozenset[str] = frozenset()
    """Those whose fault is their own, and has been seen for the whole repair time, and launches that have stalled."""


class FaultTimer:
    """Measures how long each of a group's machines has been seen with a fault of its own.

    It is kept in memory on purpose. A stored time would count the hours in which no controller was looking.
    """

    def __init__(self) -> None:
        self._contact: Hashable = None
        self._since: dict[str, datetime] = {}

    def observe(self, faulty: Iterable[str], contact: Hashable, now: datetime, limit: timedelta) -> frozenset[str]:
        """Record which Nodes are faulty now, and return those that have been for longer than the limit.

        `contact` changes whenever sight of the cluster was lost, and every measurement then starts again.
        """
        before = self._since if contact == self._contact else {}
        self._contact, self._since = contact, {name: before.get(name, now) for name in faulty}
        return frozenset(name for name, since in self._since.items() if now - since > limit)

    def reset(self, node_names: Iterable[str]) -> None:
        """Forget the faults of these Nodes, so that each gets the whole time from when it is next observed."""
        for name in node_names:
            self._since.pop(name, None)
