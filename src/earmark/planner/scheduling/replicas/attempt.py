"""One attempt at placing the replicas that are wanted."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import Assignment
from earmark.planner.state.fleet_state import FleetState


@dataclass(frozen=True, eq=False, slots=True)
class PendingReplicas:
    demand: Demand
    replicas: int
    masks: tuple[int, ...]
    """The offerings that each engine may use."""
    clusters: Counter[str]
    """Where the deployment's other replicas are."""


@dataclass(frozen=True, eq=False, slots=True)
class Placed:
    pending: PendingReplicas
    cluster: str
    assignments: tuple[Assignment, ...]


class Score(NamedTuple):
    """The planner's aims in order. Lower is better."""

    unplaced: tuple[int, ...]
    """By priority, highest first."""
    cost: float
    crowding: int
    nodes: int


class Attempt:
    def __init__(self, state: FleetState, all_pending: list[PendingReplicas]) -> None:
        self.state, self.all_pending = state, all_pending
        self.placed: dict[Placed, None] = {}
        self.missing = {pending: pending.replicas for pending in all_pending}
        self.clusters = {pending: dict(pending.clusters) for pending in all_pending}

    def add(self, placed: Placed) -> None:
        """Record a replica whose seats the ledger has given."""
        self.placed[placed] = None
        self.missing[placed.pending] -= 1
        counts = self.clusters[placed.pending]
        counts[placed.cluster] = counts.get(placed.cluster, 0) + 1

    def withdraw(self, placed: Placed) -> None:
        del self.placed[placed]
        self.missing[placed.pending] += 1
        counts = self.clusters[placed.pending]
        counts[placed.cluster] -= 1
        if not counts[placed.cluster]:
            del counts[placed.cluster]
        for assignment, engine in zip(placed.assignments, placed.pending.demand.engines, strict=True):
            self.state.release(assignment, engine)

    def barred(self, pending: PendingReplicas) -> int:
        return barred(self.state, pending.demand, self.clusters[pending])

    def score(self) -> Score:
        unplaced: Counter[int] = Counter()
        for pending, missing in self.missing.items():
            unplaced[pending.demand.priority] += missing
        mark = self.state.mark()
        self.state.keep_minimums()
        cost, nodes = self.state.cost, self.state.pool_nodes.total()
        self.state.undo(mark)
        crowding = sum(count * count for counts in self.clusters.values() for count in counts.values())
        return Score(tuple(unplaced[each] for each in sorted(unplaced, reverse=True)), round(cost, 6), crowding, nodes)


def barred(state: FleetState, demand: Demand, clusters: dict[str, int]) -> int:
    """Offerings that the next replica must avoid, because all that remain are needed to reach `minClusters`."""
    if (
        demand.min_clusters <= len(clusters)
        or sum(clusters.values()) - len(clusters) < demand.replicas - demand.min_clusters
    ):
        return 0
    return sum(state.supply.by_cluster.get(name, 0) for name in clusters)
