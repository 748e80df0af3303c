"""Placing one replica at a time, each in the best spot that is left."""

from collections.abc import Iterable, Sequence
from operator import add
from typing import NamedTuple

from earmark.planner.draft import Draft, Placed, Want
from earmark.planner.ledger import Ledger
from earmark.planner.offerings import Offering
from earmark.planner.replicas import Seat
from earmark.planner.shapes import EngineShape


class Quote(NamedTuple):
    """What taking a spot would mean. Lower is better."""

    cost: float
    rented: int
    """Of two spots that add nothing, the one that does not keep a rented node alive is better."""
    crowding: int
    nodes_opened: int
    devices_left: int


def quote(ledger: Ledger, offering: Offering, engine: EngineShape, crowding: int) -> Quote | None:
    group, pool = ledger.group(offering), offering.pool
    capacity, needs = group.machine.capacity, group.machine.needs(engine)
    if engine.is_one_pod:
        node = group.tightest(needs[0])
        if node is None and not offering.bit & ledger.growable:
            return None
        free = group.free[node] if node else capacity
        added, opened, left = int(node is None), int(free == capacity), free[0] - needs[0][0]
    else:
        mark, before, idle = ledger.mark(), len(group.free), len(group.rooms.get(capacity, ()))
        if (seat := ledger.seat(offering, engine)) is None:
            return None
        added, left = len(group.free) - before, sum(group.free[node][0] for node in set(seat.nodes))
        opened = added + idle - len(group.rooms.get(capacity, ()))
        ledger.undo(mark)
    cost, owed = added * offering.cost, pool.minimum - ledger.pool_nodes[pool]
    if added and owed > 0:  # The pool would pay for its cheapest node anyway.
        cheapest = ledger.platform.first(ledger.platform.by_pool[pool] & ledger.growable)
        cost -= min(added, owed) * cheapest.cost
    return Quote(round(cost, 6), int(not offering.reservation and added > owed), crowding, opened, left)


def _best_offering(
    ledger: Ledger, engine: EngineShape, mask: int, clusters: dict[str, int], ceiling: float
) -> tuple[Quote, Offering] | None:
    platform = ledger.platform
    best: tuple[Quote, Offering] | None = None

    def consider(offering: Offering) -> Quote | None:
        nonlocal best, ceiling
        found = quote(ledger, offering, engine, clusters.get(offering.cluster, 0))
        if found and found.cost <= ceiling and (best is None or found < best[0]):
            best, ceiling = (found, offering), found.cost
        return found

    paid_for = mask & (ledger.with_room(engine.fewest_devices) | (ledger.below_minimum & ledger.growable))
    for offering in platform.among(paid_for):
        consider(offering)
    fresh = mask & ledger.growable & ~paid_for
    while fresh and (offering := platform.first(fresh)).cost <= ceiling:
        tier = fresh & platform.by_tier[offering.tier]
        offering = platform.first(tier & (ledger.occupied | ledger.warm) or tier)  # The quota on groups is tight.
        fresh ^= offering.bit
        if found := consider(offering):  # The rest of its tier can only do better on a less crowded cluster.
            fresh &= ~(tier & platform.by_cluster[offering.cluster] if found.crowding else tier)
    return best


def seat_best(
    ledger: Ledger,
    engines: Sequence[EngineShape],
    masks: Sequence[int],
    clusters: dict[str, int],
    ceiling: float = float("inf"),
) -> tuple[Quote, str, tuple[Seat, ...]] | None:
    """Seat a replica in the best spot that adds no more than the ceiling."""
    if len(engines) > 1:
        trials = []
        for name, within in ledger.platform.by_cluster.items():
            if all(mask & within for mask in masks):
                mark = ledger.mark()
                if found := _seat_in_turn(ledger, engines, [mask & within for mask in masks], clusters, ceiling):
                    trials.append((found[0], name))
                    ceiling = min(ceiling, found[0].cost)
                ledger.undo(mark)
        within = ledger.platform.by_cluster[min(trials)[1]] if trials else 0
        masks = [mask & within for mask in masks]
    return _seat_in_turn(ledger, engines, masks, clusters, ceiling)


def _seat_in_turn(
    ledger: Ledger, engines: Sequence[EngineShape], masks: Sequence[int], clusters: dict[str, int], ceiling: float
) -> tuple[Quote, str, tuple[Seat, ...]] | None:
    mark, total, seats, cluster = ledger.mark(), Quote(0, 0, 0, 0, 0), {}, ""
    for index in sorted(range(len(engines)), key=lambda each: (masks[each].bit_count(), -engines[each].devices)):
        found = _best_offering(ledger, engines[index], masks[index], clusters, ceiling - total.cost + 1e-9)
        if found is None or (seat := ledger.seat(found[1], engines[index])) is None:
            ledger.undo(mark)
            return None
        total, seats[index], cluster = Quote(*map(add, total, found[0])), seat, found[1].cluster
    return total, cluster, tuple(seats[index] for index in range(len(engines)))


def place_one(draft: Draft, want: Want, within: int = -1, ceiling: float = float("inf")) -> Placed | None:
    within &= ~draft.barred(want)
    masks = [mask & within for mask in want.masks]
    found = seat_best(draft.ledger, want.demand.engines, masks, draft.clusters[want], ceiling)
    if found is None:
        return None
    draft.add(placed := Placed(want, found[1], found[2]))
    return placed


def hardest_first(wants: Iterable[Want]) -> list[Want]:
    def rank(want: Want) -> tuple[object, ...]:
        engines = want.demand.engines
        choices = min(mask.bit_count() for mask in want.masks)
        return -want.demand.priority, -max(each.most_devices for each in engines), choices, want.demand.key

    return sorted(wants, key=rank)


def fill(draft: Draft) -> None:
    """Place whatever still fits."""
    hopeless = set()
    for want in hardest_first(want for want, missing in draft.missing.items() if missing):
        while draft.missing[want] and (shape := (want.demand.engines, want.masks, draft.barred(want))) not in hopeless:
            if not place_one(draft, want):
                hopeless.add(shape)
