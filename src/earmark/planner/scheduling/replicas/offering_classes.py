"""Thousands of offerings, merged into the few lots that the wanted replicas can tell apart."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply.machines import Amounts, Machine
from earmark.planner.supply.offerings import Offering, Pool


@dataclass(eq=False)
class Source:
    """Offerings of a lot that draw on the same limits."""

    pools: tuple[Pool, ...]
    reservation_id: str | None
    mask: int = 0


@dataclass(eq=False)
class OfferingClass:
    """Offerings of one machine at one price, which every wanted engine may use all of or none of."""

    machine: Machine
    cost: float
    reserved: bool
    mask: int
    sources: list[Source] = field(default_factory=list)
    rooms: dict[Amounts, list[int]] = field(default_factory=dict)
    """For each amount left free on nodes that exist, how many such nodes each group has."""
    pool_headrooms: list[int] = field(default_factory=list)
    reservation_slots: list[float] = field(default_factory=list)

    def gangs(self, nodes: int) -> float:
        """How many sets of this many new nodes the lot has, each set within one group."""
        by_reservation = sum(slots // nodes if slots < math.inf else slots for slots in self.reservation_slots)
        return min(sum(headroom // nodes for headroom in self.pool_headrooms), by_reservation)


def offering_classes_of(state: FleetState, masks: Iterable[int]) -> list[OfferingClass]:
    supply, distinct = state.supply, sorted(set(masks))
    growable, roomy = state.growable, state.with_room(1)
    wanted = 0
    for mask in distinct:
        wanted |= mask
    # A pool below its minimum pays for some node, even one that nothing wanted can use.
    usable = (wanted | state.below_minimum) & (growable | roomy)
    offering_classes = []
    for (machine, cost, capacity_type), tier in supply.by_tier.items():
        parts = [tier & usable] if tier & usable else []
        for mask in {mask & tier for mask in distinct}:
            parts = [piece for part in parts for piece in (part & mask, part & ~mask) if piece]
        offering_classes += [OfferingClass(machine, cost, capacity_type == "reserved", part) for part in sorted(parts)]
    offerings = {
        offering_class: list(supply.among(offering_class.mask & growable)) for offering_class in offering_classes
    }
    families = _pool_families(state, offerings)
    for offering_class in offering_classes:
        sources: dict[Hashable, Source] = {}
        for each in offerings[offering_class]:
            family = families[each.pool]
            key = family[0], each.reservation_id
            if key not in sources:
                sources[key] = Source(family, each.reservation_id)
            sources[key].mask |= each.bit
        offering_class.sources = list(sources.values())
        offering_class.pool_headrooms = [
            state.pool_headroom(pool) for pool in {each.pool for each in offerings[offering_class]}
        ]
        offering_class.reservation_slots = [
            state.slots(each) for each in {each.reservation_id for each in offerings[offering_class]}
        ]
        for each in supply.among(offering_class.mask & roomy):
            for free, nodes in state.group(each).rooms.items():
                offering_class.rooms.setdefault(free, []).append(len(nodes))
    return offering_classes


def _pool_families(state: FleetState, offerings: dict[OfferingClass, list[Offering]]) -> dict[Pool, tuple[Pool, ...]]:
    """Pools that offer the same things are interchangeable, so their limits add up."""
    menus: dict[Pool, Counter[Hashable]] = {}
    for offering_class, members in offerings.items():
        for each in members:
            menus.setdefault(each.pool, Counter())[offering_class, each.reservation_id] = 1
    families: dict[Hashable, list[Pool]] = {}
    for pool, menu in menus.items():
        owes = state.pool_nodes[pool] < pool.minimum
        families.setdefault((frozenset(menu), owes), []).append(pool)
    return {pool: family for family in map(tuple, families.values()) for pool in family}
