"""One attempt at placing the replicas that are pending."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import Assignment
from earmark.planner.state.fleet_state import FleetState


@dataclass(frozen=True, eq=False, slots=True)
class PendingReplicas:
    """A number of replicas of one deployment that need nodes."""

    demand: Demand
    replicas: int
    masks: tuple[int, ...]
    """The offerings that each engine may use."""
    clusters: Counter[str]
    """Where the deployment's other replicas are."""

    @property
    def is_one_pod(self) -> bool:
        return len(self.masks) == 1 and self.demand.engines[0].is_one_pod


@dataclass(frozen=True, eq=False, slots=True)
class Placed:
    """Room that has been taken for one pending replica."""

    pending: PendingReplicas
    cluster: str
    assignments: tuple[Assignment, ...]


class Score(NamedTuple):
    """The planner's aims in order. Lower is better."""

    unplaced: tuple[int, ...]
    """By priority, highest first."""
    cost: float
    crowding: int
    """The sum of the squares of each deployment's replicas on each cluster, which is least when they are spread."""
    nodes: int


class Attempt:
    """Keeps track of which pending replicas have been placed so far, and on which clusters."""

    def __init__(self, state: FleetState, queue: list[PendingReplicas]) -> None:
        self.state = state
        self.placed: dict[Placed, None] = {}
        self.missing = {pending: pending.replicas for pending in queue}
        self.clusters = {pending: dict(pending.clusters) for pending in queue}

    def copy(self) -> "Attempt":
        """Return an attempt that has placed the same, for trying out changes. The state is shared."""
        other = Attempt(self.state, [])
        other.placed, other.missing = self.placed.copy(), self.missing.copy()
        other.clusters = {pending: counts.copy() for pending, counts in self.clusters.items()}
        return other

    def add(self, placed: Placed) -> None:
        """Record a replica for which the state has taken room."""
        self.placed[placed] = None
        self.missing[placed.pending] -= 1
        counts = self.clusters[placed.pending]
        counts[placed.cluster] = counts.get(placed.cluster, 0) + 1

    def withdraw(self, placed: Placed) -> None:
        """Make a placed replica pending again, and release its room."""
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
        by_priority = tuple(unplaced[priority] for priority in sorted(unplaced, reverse=True))
        return Score(by_priority, round(cost, 6), crowding, nodes)


def barred(state: FleetState, demand: Demand, clusters: dict[str, int]) -> int:
    """Return the offerings that the next replica must avoid, because all that remain must go to new clusters."""
    if demand.min_clusters <= len(clusters):
        return 0
    sharing_a_cluster = sum(clusters.values()) - len(clusters)
    if sharing_a_cluster < demand.replicas - demand.min_clusters:
        return 0
    return sum(state.supply.by_cluster.get(name, 0) for name in clusters)
