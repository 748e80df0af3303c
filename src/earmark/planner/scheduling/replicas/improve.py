"""Improves an attempt by moving the replicas that it has just placed, wherever that adds no cost."""

from earmark.planner.scheduling.replicas.attempt import Attempt, Placed
from earmark.planner.scheduling.replicas.greedy import place_one
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply.offerings import Offering


def improve(attempt: Attempt) -> None:
    """Move replicas from rented nodes to reserved ones, the dearest first, and then to less crowded clusters."""
    state, supply = attempt.state, attempt.state.supply
    failed: set[object] = set()
    for placed in sorted(attempt.placed, key=lambda placed: -_cost_per_device(state, placed)):
        if _is_rented(state, placed):
            _try_move(attempt, placed, supply.reserved, failed)
    for placed in list(attempt.placed):
        counts = attempt.clusters[placed.pending]
        if (here := counts[placed.cluster]) > 1:
            crowded = sum(supply.by_cluster.get(name, 0) for name, count in counts.items() if count >= here - 1)
            no_dearer = -1 if _is_rented(state, placed) else supply.reserved | state.below_minimum
            _try_move(attempt, placed, no_dearer & ~crowded, failed)


def _offerings_of(state: FleetState, placed: Placed) -> list[Offering]:
    groups = (state.groups[assignment.group or ""] for assignment in placed.assignments)
    return [group.offering for group in groups if group.offering]


def _cost_per_device(state: FleetState, placed: Placed) -> float:
    return max(offering.cost / offering.machine.capacity[0] for offering in _offerings_of(state, placed))


def _is_rented(state: FleetState, placed: Placed) -> bool:
    """Return whether any of its nodes is neither reserved nor part of its pool's minimum."""
    return any(
        not offering.reservation and state.pool_nodes[offering.pool] > offering.pool.minimum
        for offering in _offerings_of(state, placed)
    )


def _try_move(attempt: Attempt, placed: Placed, within: int, failed: set[object]) -> None:
    """Move a replica `within` a mask if that costs nothing. A move like one that has `failed` is not tried."""
    state, pending = attempt.state, placed.pending
    engines, groups = pending.demand.engines, tuple(assignment.group for assignment in placed.assignments)
    # A reservation that clusters share can take the replica elsewhere in the very slot that it gives up.
    own_reservations = filter(None, {state.groups[name or ""].reservation_id for name in groups})
    same_reservation = sum(state.supply.by_reservation[place] for place in own_reservations)
    with_room = state.with_room(min(engine.fewest_devices for engine in engines))
    reachable = within & (state.growable | same_reservation | with_room)
    masks = tuple(mask & reachable for mask in pending.masks)
    if not all(masks) or (engines, masks, groups) in failed:
        return
    mark, cost_before = state.mark(), _cost_with_minimums(state)
    attempt.withdraw(placed)
    freed = max(0.0, cost_before - _cost_with_minimums(state))
    if place_one(attempt, pending, within, freed + 1e-6) is None:
        state.undo(mark)
        attempt.add(placed)
        failed.add((engines, masks, groups))


def _cost_with_minimums(state: FleetState) -> float:
    """Estimate `FleetState.final_cost` without adding any node, which is quicker."""
    cost, short = state.cost, state.below_minimum & state.growable
    while short:
        cheapest = state.supply.first(short)
        cost += cheapest.cost * (cheapest.pool.minimum - state.pool_nodes[cheapest.pool])
        short &= ~state.supply.by_pool[cheapest.pool]
    return cost
