"""One attempt at placing the replicas that are wanted."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from earmark.planner.demand import Demand
from earmark.planner.ledger import Ledger
from earmark.planner.replicas import Seat


@dataclass(frozen=True, eq=False, slots=True)
class Want:
    demand: Demand
    replicas: int
    masks: tuple[int, ...]
    """The offerings that each engine may use."""
    clusters: Counter[str]
    """Where the deployment's other replicas are."""


@dataclass(frozen=True, eq=False, slots=True)
class Placed:
    want: Want
    cluster: str
    seats: tuple[Seat, ...]


class Score(NamedTuple):
    """The planner's aims in order. Lower is better."""

    unplaced: tuple[int, ...]
    """By priority, highest first."""
    cost: float
    crowding: int
    nodes: int


class Draft:
    def __init__(self, ledger: Ledger, wants: list[Want]) -> None:
        self.ledger, self.wants = ledger, wants
        self.placed: dict[Placed, None] = {}
        self.missing = {want: want.replicas for want in wants}
        self.clusters = {want: dict(want.clusters) for want in wants}

    def add(self, placed: Placed) -> None:
        """Record a replica whose seats the ledger has given."""
        self.placed[placed] = None
        self.missing[placed.want] -= 1
        counts = self.clusters[placed.want]
        counts[placed.cluster] = counts.get(placed.cluster, 0) + 1

    def withdraw(self, placed: Placed) -> None:
        del self.placed[placed]
        self.missing[placed.want] += 1
        counts = self.clusters[placed.want]
        counts[placed.cluster] -= 1
        if not counts[placed.cluster]:
            del counts[placed.cluster]
        for seat, engine in zip(placed.seats, placed.want.demand.engines, strict=True):
            self.ledger.release(seat, engine)

    def barred(self, want: Want) -> int:
        return barred(self.ledger, want.demand, self.clusters[want])

    def score(self) -> Score:
        unplaced: Counter[int] = Counter()
        for want, missing in self.missing.items():
            unplaced[want.demand.priority] += missing
        mark = self.ledger.mark()
        self.ledger.keep_minimums()
        cost, nodes = self.ledger.cost, self.ledger.pool_nodes.total()
        self.ledger.undo(mark)
        crowding = sum(count * count for counts in self.clusters.values() for count in counts.values())
        return Score(tuple(unplaced[each] for each in sorted(unplaced, reverse=True)), round(cost, 6), crowding, nodes)


def barred(ledger: Ledger, demand: Demand, clusters: dict[str, int]) -> int:
    """Offerings that the next replica must avoid, because all that remain are needed to reach `minClusters`."""
    if (
        demand.min_clusters <= len(clusters)
        or sum(clusters.values()) - len(clusters) < demand.replicas - demand.min_clusters
    ):
        return 0
    return sum(ledger.platform.by_cluster.get(name, 0) for name in clusters)
