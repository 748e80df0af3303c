"""Placing one replica at a time, each in the best spot that is left."""

from collections.abc import Iterable, Sequence
from operator import add
from typing import NamedTuple

from earmark.planner.demand.replicas import Assignment
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.scheduling.replicas.attempt import Attempt, PendingReplicas, Placed
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply.offerings import Offering


class Quote(NamedTuple):
    """What taking a spot would mean. Lower is better."""

    cost: float
    rented: int
    """Of two spots that add nothing, the one that does not keep a rented node alive is better."""
    crowding: int
    nodes_opened: int
    devices_left: int


def quote(state: FleetState, offering: Offering, engine: EngineShape, crowding: int) -> Quote | None:
    group, pool = state.group(offering), offering.pool
    capacity, needs = group.machine.capacity, group.machine.needs(engine)
    if engine.is_one_pod:
        node = group.tightest(needs[0])
        if node is None and not offering.bit & state.growable:
            return None
        free = group.free[node] if node else capacity
        added, opened, left = int(node is None), int(free == capacity), free[0] - needs[0][0]
    else:
        mark, before, idle = state.mark(), len(group.free), len(group.rooms.get(capacity, ()))
        if (assignment := state.assign(offering, engine)) is None:
            return None
        added, left = len(group.free) - before, sum(group.free[node][0] for node in set(assignment.nodes))
        opened = added + idle - len(group.rooms.get(capacity, ()))
        state.undo(mark)
    cost, owed = added * offering.cost, pool.minimum - state.pool_nodes[pool]
    if added and owed > 0:  # The pool would pay for its cheapest node anyway.
        cheapest = state.supply.first(state.supply.by_pool[pool] & state.growable)
        cost -= min(added, owed) * cheapest.cost
    return Quote(round(cost, 6), int(not offering.reservation and added > owed), crowding, opened, left)


def _best_offering(
    state: FleetState, engine: EngineShape, mask: int, clusters: dict[str, int], ceiling: float
) -> tuple[Quote, Offering] | None:
    supply = state.supply
    best: tuple[Quote, Offering] | None = None

    def consider(offering: Offering) -> Quote | None:
        nonlocal best, ceiling
        found = quote(state, offering, engine, clusters.get(offering.cluster, 0))
        if found and found.cost <= ceiling and (best is None or found < best[0]):
            best, ceiling = (found, offering), found.cost
        return found

    paid_for = mask & (state.with_room(engine.fewest_devices) | (state.below_minimum & state.growable))
    for offering in supply.among(paid_for):
        consider(offering)
    fresh = mask & state.growable & ~paid_for
    while fresh and (offering := supply.first(fresh)).cost <= ceiling:
        tier = fresh & supply.by_tier[offering.tier]
        offering = supply.first(tier & (state.occupied | state.warm) or tier)  # The quota on groups is tight.
        fresh ^= offering.bit
        if found := consider(offering):  # The rest of its tier can only do better on a less crowded cluster.
            fresh &= ~(tier & supply.by_cluster[offering.cluster] if found.crowding else tier)
    return best


def assign_best(
    state: FleetState,
    engines: Sequence[EngineShape],
    masks: Sequence[int],
    clusters: dict[str, int],
    ceiling: float = float("inf"),
) -> tuple[Quote, str, tuple[Assignment, ...]] | None:
    """Seat a replica in the best spot that adds no more than the ceiling."""
    if len(engines) > 1:
        trials = []
        for name, within in state.supply.by_cluster.items():
            if all(mask & within for mask in masks):
                mark = state.mark()
                if found := _seat_in_turn(state, engines, [mask & within for mask in masks], clusters, ceiling):
                    trials.append((found[0], name))
                    ceiling = min(ceiling, found[0].cost)
                state.undo(mark)
        within = state.supply.by_cluster[min(trials)[1]] if trials else 0
        masks = [mask & within for mask in masks]
    return _seat_in_turn(state, engines, masks, clusters, ceiling)


def _seat_in_turn(
    state: FleetState, engines: Sequence[EngineShape], masks: Sequence[int], clusters: dict[str, int], ceiling: float
) -> tuple[Quote, str, tuple[Assignment, ...]] | None:
    mark, total, assignments, cluster = state.mark(), Quote(0, 0, 0, 0, 0), {}, ""
    for index in sorted(range(len(engines)), key=lambda each: (masks[each].bit_count(), -engines[each].devices)):
        found = _best_offering(state, engines[index], masks[index], clusters, ceiling - total.cost + 1e-9)
        if found is None or (assignment := state.assign(found[1], engines[index])) is None:
            state.undo(mark)
            return None
        total, assignments[index], cluster = Quote(*map(add, total, found[0])), assignment, found[1].cluster
    return total, cluster, tuple(assignments[index] for index in range(len(engines)))


def place_one(
    attempt: Attempt, pending: PendingReplicas, within: int = -1, ceiling: float = float("inf")
) -> Placed | None:
    within &= ~attempt.barred(pending)
    masks = [mask & within for mask in pending.masks]
    found = assign_best(attempt.state, pending.demand.engines, masks, attempt.clusters[pending], ceiling)
    if found is None:
        return None
    attempt.add(placed := Placed(pending, found[1], found[2]))
    return placed


def hardest_first(all_pending: Iterable[PendingReplicas]) -> list[PendingReplicas]:
    def rank(pending: PendingReplicas) -> tuple[object, ...]:
        engines = pending.demand.engines
        choices = min(mask.bit_count() for mask in pending.masks)
        return -pending.demand.priority, -max(each.most_devices for each in engines), choices, pending.demand.key

    return sorted(all_pending, key=rank)


def fill(attempt: Attempt) -> None:
    """Place whatever still fits."""
    hopeless = set()
    for pending in hardest_first(pending for pending, missing in attempt.missing.items() if missing):
        while (
            attempt.missing[pending]
            and (shape := (pending.demand.engines, pending.masks, attempt.barred(pending))) not in hopeless
        ):
            if not place_one(attempt, pending):
                hopeless.add(shape)
