"""Thousands of offerings, merged into the few lots that the wanted replicas can tell apart."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from earmark.planner.ledger import Ledger
from earmark.planner.machines import Amounts, Machine
from earmark.planner.offerings import Offering, Pool


@dataclass(eq=False)
class Source:
    """Offerings of a lot that draw on the same limits."""

    pools: tuple[Pool, ...]
    reservation_id: str | None
    mask: int = 0


@dataclass(eq=False)
class Lot:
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


def lots_of(ledger: Ledger, masks: Iterable[int]) -> list[Lot]:
    platform, distinct = ledger.platform, sorted(set(masks))
    growable, roomy = ledger.growable, ledger.with_room(1)
    wanted = 0
    for mask in distinct:
        wanted |= mask
    # A pool below its minimum pays for some node, even one that nothing wanted can use.
    usable = (wanted | ledger.below_minimum) & (growable | roomy)
    lots = []
    for (machine, cost, capacity_type), tier in platform.by_tier.items():
        parts = [tier & usable] if tier & usable else []
        for mask in {mask & tier for mask in distinct}:
            parts = [piece for part in parts for piece in (part & mask, part & ~mask) if piece]
        lots += [Lot(machine, cost, capacity_type == "reserved", part) for part in sorted(parts)]
    offerings = {lot: list(platform.among(lot.mask & growable)) for lot in lots}
    families = _pool_families(ledger, offerings)
    for lot in lots:
        sources: dict[Hashable, Source] = {}
        for each in offerings[lot]:
            family = families[each.pool]
            key = family[0], each.reservation_id
            if key not in sources:
                sources[key] = Source(family, each.reservation_id)
            sources[key].mask |= each.bit
        lot.sources = list(sources.values())
        lot.pool_headrooms = [ledger.pool_headroom(pool) for pool in {each.pool for each in offerings[lot]}]
        lot.reservation_slots = [ledger.slots(each) for each in {each.reservation_id for each in offerings[lot]}]
        for each in platform.among(lot.mask & roomy):
            for free, nodes in ledger.group(each).rooms.items():
                lot.rooms.setdefault(free, []).append(len(nodes))
    return lots


def _pool_families(ledger: Ledger, offerings: dict[Lot, list[Offering]]) -> dict[Pool, tuple[Pool, ...]]:
    """Pools that offer the same things are interchangeable, so their limits add up."""
    menus: dict[Pool, Counter[Hashable]] = {}
    for lot, members in offerings.items():
        for each in members:
            menus.setdefault(each.pool, Counter())[lot, each.reservation_id] = 1
    families: dict[Hashable, list[Pool]] = {}
    for pool, menu in menus.items():
        owes = ledger.pool_nodes[pool] < pool.minimum
        families.setdefault((frozenset(menu), owes), []).append(pool)
    return {pool: family for family in map(tuple, families.values()) for pool in family}
