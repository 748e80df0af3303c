"""What each team holds in a plan in progress: GPUs, its share of rented nodes, and GPUs in each reservation."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.replicas import Assignment, Replica
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.state.node import Group, Node, Occupant
from earmark.planner.supply.gpus import (
    gpus_of_node,
    gpus_of_offering,
    gpus_of_pod,
    gpus_of_slot,
    gpus_on_machine,
    node_shares,
)
from earmark.planner.supply.machines import Machine
from earmark.planner.supply.quotas import Quota, Quotas, Team, guarantee_of
from earmark.planner.supply.supply import Supply


@dataclass(slots=True)
class Charge:
    """What some work counts for in its team's quota."""

    gpus: int = 0
    hourly_cost: float = 0
    """Its share of the rented nodes whose price is known."""
    unpriced_nodes: int = 0
    reserved: Counter[str] = field(default_factory=Counter)
    """GPUs, by place."""


class _Holding(NamedTuple):
    """What one namespace holds of one node."""

    namespace: str
    gpus: int
    hourly_cost: float
    is_unpriced: bool


class Usage:
    """The totals of every team. They follow the nodes' occupants, so an `undo` of the state takes them back too.

    A pod that is terminating does not count, and nor does work that has its replacement.
    """

    def __init__(self, supply: Supply, quotas: Quotas, groups: Mapping[str, Group], ceilings: dict[str, float]) -> None:
        self.quotas, self._supply, self._groups, self._ceilings = quotas, supply, groups, ceilings
        self.changed: set[Node] = set()
        """The nodes that the totals are behind on. `FleetState` adds to it."""
        self._totals = {quota: Charge() for quota in quotas.all}
        self._by_team = defaultdict[str, Counter[Team]](Counter)
        self._in_use: Counter[str] = Counter()
        self._unlent = {
            place: sum(owner.guaranteed[place] for owner in keeping) for place, keeping in quotas.not_lending.items()
        }
        self._sizes: dict[str, float] = {}
        self._holdings: dict[Node, list[_Holding]] = {}
        self._replaced: set[Occupant] = set()
        self._gpus_per_node: dict[Group, int] = {}
        self._gpus_per_pod: dict[tuple[Machine, EngineShape], tuple[int, ...]] = {}

    # Totals

    def total(self, quota: Quota) -> Charge:
        """Return what a quota's namespaces hold. The object is kept up to date, so copy what has to stay."""
        if self.changed:
            self._refresh()
        return self._totals[quota]

    def used_in(self, place: str) -> Counter[Team]:
        """Return each team's GPUs in a reservation. The object is kept up to date."""
        self._refresh()
        return self._by_team[place]

    def borrowed(self, place: str, team: Team) -> int:
        """Return a team's GPUs in a reservation beyond its guarantee. It is negative while some of that is unused."""
        return self.used_in(place).get(team, 0) - guarantee_of(team, place)

    def unlent(self) -> Mapping[str, int]:
        """Return, by place, the unused guarantees of the teams that do not lend. The object is kept up to date."""
        self._refresh()
        return self._unlent

    def size_of(self, place: str) -> float:
        """Return the GPUs of all the slots that Earmark may use in a reservation, which is infinite if unknown."""
        per_node = gpus_of_slot(self._supply, place)
        return self._ceilings.get(place, math.inf) * per_node if per_node else 0

    def idle_in(self, place: str) -> float:
        """Return the GPUs of a reservation that no team uses."""
        self._refresh()
        if place not in self._sizes:
            self._sizes[place] = self.size_of(place)
        return self._sizes[place] - self._in_use[place]

    def set_replaced(self, occupant: Occupant, nodes: Iterable[Node], is_replaced: bool) -> None:
        """Say whether the work on these nodes has its replacement, which then counts instead."""
        if self.quotas and is_replaced != (occupant in self._replaced):
            self._replaced ^= {occupant}
            self.changed.update(nodes)

    @contextlib.contextmanager
    def expecting(self, gpus: Mapping[str, int]) -> Iterator[None]:
        """Count some namespaces' GPUs that are promised but not placed, for the length of the block."""
        holdings = [_Holding(namespace, count, 0, is_unpriced=False) for namespace, count in gpus.items()]
        for holding in holdings:
            self._count(holding, None, 1)
        yield
        for holding in holdings:
            self._count(holding, None, -1)

    def is_counted(self, occupant: Occupant, node: Node) -> bool:
        if isinstance(occupant, Replica):
            return occupant not in self._replaced
        return not (occupant.is_terminating or (occupant in self._replaced and occupant.node_name == node.node_name))

    # Sizes

    def gpus_per_pod(self, machine: Machine, engine: EngineShape) -> tuple[int, ...]:
        """Return the GPUs of each of an engine's pods on a machine, copy by copy."""
        if (gpus := self._gpus_per_pod.get((machine, engine))) is None:
            one_copy = tuple(gpus_on_machine(self._supply, machine, pod) for pod in engine.pods)
            gpus = self._gpus_per_pod[machine, engine] = one_copy * engine.copies
        return gpus

    def gpus_per_node(self, group: Group) -> int:
        if (gpus := self._gpus_per_node.get(group)) is None:
            if group.offering:
                gpus = gpus_of_offering(self._supply, group.offering)
            else:
                spec = group.stored.spec if group.stored else None
                gpus = gpus_of_node(self._supply, group.cluster, spec.class_name, spec.instance_type) if spec else 0
            self._gpus_per_node[group] = gpus
        return gpus

    def gpus_on(self, node: Node, occupant: Occupant) -> int:
        """Return the GPUs that an occupant holds of one node."""
        if isinstance(occupant, Pod):
            return gpus_of_pod(self._supply, occupant.needs.shape)
        if len(occupant.engines) == 1 and (engine := occupant.engines[0]).is_one_pod:
            return self.gpus_per_pod(node.group.machine, engine)[0]
        total = 0
        for assignment, engine in zip(occupant.assignments, occupant.engines, strict=True):
            for name, gpus in zip(assignment.nodes, self.gpus_per_pod(node.group.machine, engine), strict=False):
                total += gpus if name == node.name else 0
        return total

    def charge_for(self, assignments: Iterable[Assignment], engines: Iterable[EngineShape]) -> Charge:
        """Return what a replica counts for in this room. One without GPUs is charged as if it were alone there."""
        charge = Charge()
        for assignment, engine in zip(assignments, engines, strict=True):
            if (group := self._groups.get(assignment.group or "")) is None:
                continue
            for name, gpus in zip(assignment.nodes, self.gpus_per_pod(group.machine, engine), strict=False):
                charge.gpus += gpus
                if (node := group.known.get(name)) is None:
                    continue
                if place := place_of(node):
                    charge.reserved[place] += gpus
                elif node.is_rented and group.is_priced:
                    charge.hourly_cost += group.cost * (gpus / max(gpus, self.gpus_per_node(group)) if gpus else 1)
                elif node.is_rented:
                    charge.unpriced_nodes += 1
        return charge

    # Keeping up

    def _refresh(self) -> None:
        while self.changed:
            node = self.changed.pop()
            before, after, place = self._holdings.get(node, ()), self._holdings_on(node), place_of(node)
            self._holdings[node] = after
            for holding in before:
                if holding not in after:
                    self._count(holding, place, -1)
            for holding in after:
                if holding not in before:
                    self._count(holding, place, 1)

    def _count(self, holding: _Holding, place: str | None, sign: int) -> None:
        gpus = sign * holding.gpus
        for quota in self.quotas.of(holding.namespace):
            total = self._totals[quota]
            total.gpus += gpus
            total.hourly_cost += sign * holding.hourly_cost
            total.unpriced_nodes += sign * holding.is_unpriced
            if place:
                total.reserved[place] += gpus
        if place:
            team, used = self.quotas.team_in(place, holding.namespace), self._by_team[place]
            if team in self.quotas.not_lending.get(place, ()):
                unused = guarantee_of(team, place) - used[team]
                self._unlent[place] += max(0, unused - gpus) - max(0, unused)
            used[team] += gpus
            self._in_use[place] += gpus

    def _holdings_on(self, node: Node) -> list[_Holding]:
        if not node.is_planned:
            return []
        held = dict(node.status.pod_gpus) if node.has_unlisted_pods and node.status else {}
        for occupant in node.occupants:
            if self.is_counted(occupant, node):
                held[occupant.namespace] = held.get(occupant.namespace, 0) + self.gpus_on(node, occupant)
        if not node.is_rented:
            return [_Holding(namespace, gpus, 0, is_unpriced=False) for namespace, gpus in held.items()]
        # Or a team could rent GPU nodes for pods that ask for none, at no charge.
        group, shares = node.group, node_shares(self.gpus_per_node(node.group) * any(held.values()), held)
        price = group.cost if group.is_priced else 0
        return [_Holding(name, held[name], price * share, not group.is_priced) for name, share in shares.items()]


def place_of(node: Node) -> str | None:
    """Return the reservation that a node was launched for and sits in, if there is one."""
    return node.reservation if node.reservation == node.group.reservation_id else None
