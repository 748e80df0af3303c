"""How much work may be moving by choice at once: a share of the fleet, and each cluster's and pod's budgets."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.node_budgets import NodeBudgets
from earmark.planner.refusals import Reason
from earmark.planner.snapshot import Snapshot
from earmark.planner.state.disruption import Disruption
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.node import Node, Occupant, by_cluster

STUCK_AFTER = timedelta(minutes=30)
"""A move that has taken this long no longer holds up the others."""

Covering = tuple[tuple[str, int], ...]
"""PodDisruptionBudgets as CLUSTER/NAMESPACE/NAME, each with the disruptions that it allows now."""


class Budgets:
    """Counts the disruptions that are under way, and says whether another may start.

    The fleet's share applies to replicas and to ordinary pods separately, so that thousands of small pods do not
    let every replica move at once.
    """

    def __init__(self, snapshot: Snapshot, state: FleetState, running_pods: int, now: datetime) -> None:
        self._snapshot, self._state, self._now = snapshot, state, now
        self.nodes = NodeBudgets(state, now, to_the_end=snapshot.to_the_end)
        self._limits = {
            Replica: snapshot.settings.at_once(sum(demand.replicas for demand in snapshot.demands)),
            Pod: snapshot.settings.at_once(running_pods),
        }
        self._covering: dict[tuple[str, PodNeeds], Covering] = {}
        self.recount([])

    def recount(self, under_way: Iterable[Disruption]) -> None:
        """Forget what was counted, and count these."""
        self._moving: Counter[type] = Counter()
        self._used: Counter[str] = Counter()
        self.is_making_room = False
        """Whether room is being made for other work. Two such moves could count on the same room."""
        for disruption in under_way:
            self.add(disruption)

    def add(self, disruption: Disruption) -> None:
        """Count a disruption that is under way."""
        self._used += self._use_by(disruption)
        is_stuck = disruption.started is not None and self._now - disruption.started >= STUCK_AFTER
        if not (disruption.forced or is_stuck):
            self._moving += _size_of(disruption)
            self.is_making_room |= disruption.reason.reason in (Reason.MAKING_ROOM, Reason.FAIR_SHARE)

    def begin(self, disruption: Disruption) -> None:
        """Count a disruption that this plan starts."""
        self.add(disruption)
        if self.nodes.stated:
            self.nodes.count(self._nodes_of(disruption))

    def _nodes_of(self, disruption: Disruption) -> list[Node]:
        return [*self._state.nodes_of(disruption.replicas), *disruption.pods]

    def spare(self, kind: type[Occupant]) -> int:
        """Return how many more replicas, or pods, the fleet's share allows to move."""
        return self._limits[kind] - self._moving[kind]

    def has_room(self, kind: type[Occupant], count: int = 1) -> bool:
        """Return whether the fleet's share allows this many more replicas, or pods, to move.

        A node's occupants move together or for nothing, so while none is moving, one move may exceed the share.
        """
        return not self._moving[kind] or count <= self.spare(kind)

    def pod_budgets_allow(self, disruption: Disruption) -> bool:
        """Return whether every PodDisruptionBudget over its occupants allows it, beside what is under way."""
        used = self._used + self._use_by(disruption)
        covering = [replica.budgets for replica in disruption.replicas]
        covering += [self.covering(pod, node.group.cluster) for node, pods in disruption.pods.items() for pod in pods]
        return all(used[name] <= allowed for budgets in covering for name, allowed in budgets)

    def allows(self, disruption: Disruption) -> bool:
        """Return whether the fleet's share, its clusters' budgets and every PodDisruptionBudget allow a saving."""
        for cluster, nodes in by_cluster(self._nodes_of(disruption) if self.nodes.stated else ()).items():
            if self.nodes.refusal(cluster, "Underutilized", nodes):
                return False
        has_room = all(self.has_room(kind, count) for kind, count in _size_of(disruption).items())
        return has_room and self.pod_budgets_allow(disruption)

    def covering(self, occupant: Occupant, cluster: str) -> Covering:
        """Return the PodDisruptionBudgets over an occupant."""
        if isinstance(occupant, Replica):
            return occupant.budgets
        if (key := (cluster, occupant.needs)) not in self._covering:
            self._covering[key] = tuple(
                (f"{cluster}/{budget.namespace}/{budget.name}", budget.allowed)
                for budget in self._snapshot.cluster_pods[cluster].budgets
                if budget.covers(occupant.needs)
            )
        return self._covering[key]

    def _use_by(self, disruption: Disruption) -> Counter[str]:
        """Count what a disruption takes of each PodDisruptionBudget.

        A replica takes one only if it leaves its cluster, since the same budget counts a replacement beside it.
        A node's pods take one between them, since the eviction API lets them go no faster than the budget allows.
        """
        use: Counter[str] = Counter()
        for old, cluster in disruption.destinations.items():
            if cluster != old.cluster:
                use.update(name for name, _ in old.budgets)
        for node, pods in disruption.pods.items():
            use.update({name for pod in pods for name, _ in self.covering(pod, node.group.cluster)})
        return use


def _size_of(disruption: Disruption) -> Counter[type]:
    return +Counter[type]({Replica: len(disruption.replicas), Pod: sum(map(len, disruption.pods.values()))})
