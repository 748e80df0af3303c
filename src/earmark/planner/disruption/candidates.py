"""What runs on each node, what may be moved by choice, and quick estimates of which moves are worth a trial."""

import math
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import cached_property
from operator import add
from typing import NamedTuple

from earmark.planner.demand.replicas import Replica
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.settings import Settings
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.group import Group
from earmark.planner.state.moves import nodes_of
from earmark.planner.supply import hard_rules
from earmark.planner.supply.machines import holds
from earmark.planner.supply.offerings import Offering
from earmark.planner.supply.reservations import drains_at

_SHORTEST_STAY = timedelta(minutes=30)
"""Nothing is moved by choice onto a reservation that it would have to leave sooner."""
_OFFERINGS_TRIED = 3


class Candidate(NamedTuple):
    """A rented node that could be emptied."""

    node: str
    replicas: list[Replica]
    cost: float
    """Of all the nodes that their going would empty."""
    waste: float
    """How much more that is than their devices cost at the best price on offer."""


class _Kind:
    """Replicas that fit the same places at the same price."""

    def __init__(self, engines: tuple[EngineShape, ...], masks: tuple[int, ...], rent: float) -> None:
        self.engines, self.masks, self.rent = engines, masks, rent
        self.devices = sum(each.devices for each in engines)


def why_held(deployment: DeploymentState, replica: Replica) -> str | None:
    """What a user has done to keep it from being moved by choice."""
    blocking = next((name for name, allowed in replica.budgets if allowed < 1), None)
    if deployment.demand.do_not_disrupt or replica.do_not_disrupt:
        return "it is marked do-not-disrupt"
    return f"PodDisruptionBudget {blocking.rpartition('/')[2]} allows no disruption" if blocking else None


class Candidates:
    def __init__(
        self,
        state: FleetState,
        deployments: list[DeploymentState],
        orphans: list[Replica],
        lodged: set[str],
        settings: Settings,
        now: datetime,
    ) -> None:
        """The lodged nodes run ordinary pods, so moving their replicas would not empty them."""
        self._state, supply, self.deployments, self._lodged = state, state.supply, deployments, lodged
        self._reserved = supply.by_capacity_type.get("reserved", 0)
        self._lasting = state.open
        for each in supply.reservations.values():
            if (drains := drains_at(each, settings.drain_lead)) and drains < now + _SHORTEST_STAY:
                self._lasting &= ~supply.by_reservation.get(each.place, 0)
        self.groups = {node: group for group in state.groups.values() for node in group.free}
        self.movable: dict[Replica, DeploymentState] = {}
        self._occupants: dict[str, list[Replica]] = {}
        self._kinds: dict[object, _Kind] = {}
        self._kind: dict[DeploymentState, _Kind] = {}
        self._ranked: list[Candidate] | None = None
        self._evictions: dict[Offering, list[tuple[float, str]]] = {}
        self.replicas = sum(each.demand.replicas for each in deployments)
        settled = now - settings.settling_time
        for deployment in deployments:
            heirs = deployment.replacements.values()
            at_rest = not (deployment.missing or deployment.outdated or deployment.demand.problem)
            at_rest &= supply.what_if or all(each.ready or each in heirs for each in deployment.staying)
            for replica in deployment.kept:
                self.arrive(replica)
            for replica in deployment.staying if at_rest else ():
                is_settled = supply.what_if or (replica.ready and (replica.ready_since or settled) <= settled)
                if is_settled and replica.readable and replica not in heirs and not why_held(deployment, replica):
                    self.movable[replica] = deployment
        for replica in orphans:
            self.arrive(replica)
        for node, group in self.groups.items():
            if group.frozen or node in group.doors:
                self.pin(self._occupants.get(node, ()))
        self.pin([each for each in self.movable if not each.assignments or not self.groups.keys() >= nodes_of([each])])

    def arrive(self, replica: Replica) -> None:
        for assignment in replica.assignments:
            for node in assignment.nodes:
                if replica not in (here := self._occupants.setdefault(node, [])):
                    here.append(replica)

    def depart(self, replica: Replica) -> None:
        for node in nodes_of([replica]):
            self._occupants[node].remove(replica)

    def pin(self, replicas: Iterable[Replica]) -> None:
        for each in replicas:
            self.movable.pop(each, None)

    def is_movable(self, replica: Replica) -> bool:
        return replica in self.movable

    def masks(self, deployment: DeploymentState) -> tuple[int, ...]:
        return self._kind_for(deployment).masks

    def _kind_for(self, deployment: DeploymentState) -> _Kind:
        if (kind := self._kind.get(deployment)) is None:
            supply, engines = self._state.supply, deployment.demand.engines
            masks = tuple(hard_rules.allowed(supply, deployment.demand.policy, e) & self._lasting for e in engines)
            key = engines, masks, deployment if deployment.demand.min_clusters > 1 else None
            if key not in self._kinds:
                self._kinds[key] = _Kind(engines, masks, sum(map(self._rent, engines, masks)))
            kind = self._kind[deployment] = self._kinds[key]
        return kind

    def _rent(self, engine: EngineShape, mask: int) -> float:
        """For its share of the node that gives the most for the money."""
        tiers = (tier for tier, within in self._state.supply.by_tier.items() if within & mask & ~self._reserved)
        return min(
            (cost * machine.total(engine)[0] / machine.capacity[0] for machine, cost, _ in tiers), default=math.inf
        )

    def _kind_of(self, replica: Replica) -> _Kind:
        return self._kind_for(self.movable[replica])

    def kind_of(self, candidate: Candidate) -> object:
        """Equal for vacancies of which all or none can be emptied."""
        return (
            self.groups[candidate.node],
            candidate.cost,
            *sorted(id(self._kind_of(each)) for each in candidate.replicas),
        )

    def emptied_by(self, replicas: list[Replica]) -> list[str]:
        """The rented nodes."""
        nodes = (node for node in sorted(nodes_of(replicas) - self._lodged) if self.groups[node].is_rented(node))
        return [node for node in nodes if all(each in replicas for each in self._occupants[node])]

    def ranked(self) -> Iterator[Candidate]:
        """The dearest for its devices first. One that has changed since the round began is left out."""
        if self._ranked is None:
            found = (self._candidate(node) for node, group in self.groups.items() if group.is_rented(node))
            self._ranked = sorted(filter(None, found), key=self._rank)
        for each in self._ranked:
            if self._occupants[each.node] == each.replicas and all(map(self.is_movable, each.replicas)):
                yield each

    def _rank(self, candidate: Candidate) -> tuple[float, int, str]:
        devices = sum(self._kind_of(each).devices for each in candidate.replicas)
        return -candidate.cost / max(1, devices), len(candidate.replicas), candidate.node

    def _candidate(self, node: str) -> Candidate | None:
        replicas = self._occupants.get(node)
        if not replicas or node in self._lodged or not all(map(self.is_movable, replicas)):
            return None
        replicas.sort(key=lambda each: (each.namespace, each.name))
        alone = all(len(each.assignments) == len(each.assignments[0].nodes) == 1 for each in replicas)
        cost = sum(self.groups[each].cost for each in ([node] if alone else self.emptied_by(replicas)))
        return Candidate(node, replicas.copy(), cost, cost - sum(self._kind_of(each).rent for each in replicas))

    def could_be_free(self, candidate: Candidate) -> bool:
        """Whether something that is paid for might take any of its replicas."""
        state, offering = self._state, self.groups[candidate.node].offering
        paid_for = state.growable & (self._reserved | state.below_minimum)
        if offering and not state.pool_headroom(offering.pool):  # It will have room once the node is leaving.
            paid_for |= self._reserved & state.supply.by_pool[offering.pool]
        return any(
            mask & (paid_for | state.with_room(engine.fewest_devices))
            for kind in map(self._kind_of, candidate.replicas)
            for engine, mask in zip(kind.engines, kind.masks, strict=True)
        )

    def blockers_of(self, candidate: Candidate) -> Iterator[list[Replica]]:
        """Sets of replicas on reserved nodes whose going might let the vacancy's own in, for less than it costs."""
        kinds = list(map(self._kind_of, candidate.replicas))
        if any(len(each.engines) > 1 for each in kinds):
            return
        allowed, options = self._reserved & self._state.occupied, []
        for kind in kinds:
            allowed &= kind.masks[0]
        worth = (candidate.cost - 1e-6) / max(1, sum(each.devices for each in kinds))
        cheap = sum(mask for price, mask in self._reserved_by_price.items() if price < worth)
        for offering in self._state.supply.among(allowed & (cheap | self._state.with_room(1))):
            nodes = [node for _, node in self._cheapest_to_clear(offering)]
            found = self._clear(self._state.group(offering), nodes, kinds, math.inf)
            if found and (price := sum(map(self._price_to_move, found))) < candidate.cost - 1e-6:
                options.append((price, len(found), offering.bit, found))
        yield from (found for *_, found in sorted(options)[:_OFFERINGS_TRIED])

    def waiting(self) -> Iterator[DeploymentState]:
        """Deployments of one engine that lack a replica, by priority."""
        short = (each for each in self.deployments if each.missing > 0 and not each.demand.problem)
        yield from sorted((e for e in short if len(e.demand.engines) == 1), key=lambda each: -each.demand.priority)

    def in_the_way_of(self, deployment: DeploymentState) -> Iterator[list[Replica]]:
        """Sets of replicas that might move for nothing, and whose going might let one more of the deployment's in."""
        kind, options = self._kind_for(deployment), []
        for offering in self._state.supply.among(kind.masks[0] & self._state.occupied):
            nodes = [node for price, node in self._cheapest_to_clear(offering) if not price]
            if found := self._clear(self._state.group(offering), nodes, [kind], 0):
                options.append((len(found), offering.bit, found))
        yield from (found for *_, found in sorted(options)[:_OFFERINGS_TRIED])

    def _price_to_move(self, replica: Replica) -> float:
        """At best. A part-filled node may be where it already is."""
        kind, state = self._kind_of(replica), self._state
        group, node = self.groups[replica.assignments[0].nodes[0]], replica.assignments[0].nodes[0]
        only_here = (
            group.offering and group.rooms.keys() == {group.free[node]} and len(group.rooms[group.free[node]]) == 1
        )
        room = state.with_room(kind.engines[0].fewest_devices) & ~(
            group.offering.bit if only_here and group.offering else 0
        )
        return 0 if kind.masks[0] & (room | (state.growable & self._reserved)) else kind.rent

    @cached_property
    def _reserved_by_price(self) -> dict[float, int]:
        """Offerings, by the least that a device of theirs costs to free."""
        masks: dict[float, int] = {}
        for offering in self._state.supply.among(self._reserved & self._state.occupied):
            for price, _ in self._cheapest_to_clear(offering)[:1]:
                masks[price] = masks.get(price, 0) | offering.bit
        return masks

    def _cheapest_to_clear(self, offering: Offering) -> list[tuple[float, str]]:
        """Its nodes, by the least that a device of theirs costs to free."""
        if offering not in self._evictions:
            nodes = []
            for node, free in self._state.group(offering).free.items():
                movable = [each for each in self._occupants.get(node, ()) if each in self.movable]
                if prices := [self._price_to_move(each) / max(1, self._kind_of(each).devices) for each in movable]:
                    nodes.append((min(prices), -free[0], node))
            self._evictions[offering] = [(price, node) for price, _, node in sorted(nodes)]
        return self._evictions[offering]

    def _clear(self, group: Group, nodes: list[str], kinds: list[_Kind], ceiling: float) -> list[Replica] | None:
        """Takes replicas off the nodes in turn, the cheapest first and none above the ceiling, until every pod fits."""
        machine, blockers = group.machine, list[Replica]()
        pods = sorted(need for each in kinds for need in machine.needs(each.engines[0]) * each.engines[0].copies)
        for node in (each for each in nodes if each in group.free and each not in group.doors):
            free, taken = group.free[node], list[Replica]()
            movable = [each for each in self._occupants[node] if each in self.movable and each not in blockers]
            movable = [each for each in movable if self._price_to_move(each) <= ceiling]
            movable.sort(key=lambda r: (self._price_to_move(r) / max(1, self._kind_of(r).devices), r.namespace, r.name))
            while pods and (holds(free, pods[-1]) or movable):
                if holds(free, pods[-1]):
                    free = tuple(have - need for have, need in zip(free, pods.pop(), strict=True))
                    blockers, taken = blockers + taken, []
                    continue
                taken.append(replica := movable.pop(0))
                for assignment, engine in zip(replica.assignments, replica.engines, strict=True):
                    for on, need in zip(assignment.nodes, machine.needs(engine) * engine.copies, strict=False):
                        free = tuple(map(add, free, need)) if on == node else free
            if not pods:
                return blockers
        return None
