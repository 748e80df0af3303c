"""Moves among the replicas just placed that add no cost: off rented nodes, and apart from each other."""

from earmark.planner.scheduling.replicas.attempt import Attempt, Placed
from earmark.planner.scheduling.replicas.greedy import place_one
from earmark.planner.state.fleet_state import FleetState


def improve(attempt: Attempt) -> None:
    state, supply = attempt.state, attempt.state.supply
    reserved = supply.by_capacity_type.get("reserved", 0)
    failed: set[object] = set()
    for placed in sorted(attempt.placed, key=lambda each: -_dearest(state, each)):
        if _is_rented(state, placed):
            _try_move(attempt, placed, reserved, failed)
    for placed in list(attempt.placed):
        counts = attempt.clusters[placed.pending]
        if (here := counts[placed.cluster]) > 1:
            crowded = sum(supply.by_cluster.get(name, 0) for name, count in counts.items() if count >= here - 1)
            paid_for = -1 if _is_rented(state, placed) else reserved | state.below_minimum
            _try_move(attempt, placed, paid_for & ~crowded, failed)


def _dearest(state: FleetState, placed: Placed) -> float:
    offerings = (state.groups[assignment.group or ""].offering for assignment in placed.assignments)
    return max(each.cost / each.machine.capacity[0] for each in offerings if each)


def _is_rented(state: FleetState, placed: Placed) -> bool:
    offerings = (state.groups[assignment.group or ""].offering for assignment in placed.assignments)
    return any(each and not each.reservation and state.pool_nodes[each.pool] > each.pool.minimum for each in offerings)


def _try_move(attempt: Attempt, placed: Placed, within: int, failed: set[object]) -> None:
    state, pending = attempt.state, placed.pending
    # A reservation that clusters share can take the replica elsewhere in the very slot that it gives up.
    own = sum(
        state.supply.by_reservation[reservation_id]
        for reservation_id in {state.groups[assignment.group or ""].reservation_id for assignment in placed.assignments}
        if reservation_id
    )
    engines = pending.demand.engines
    reachable = within & (state.growable | own | state.with_room(min(each.fewest_devices for each in engines)))
    trial = (
        engines,
        tuple(mask & reachable for mask in pending.masks),
        tuple(assignment.group for assignment in placed.assignments),
    )
    if not all(trial[1]) or trial in failed:
        return
    mark, before = state.mark(), _settled_cost(state)
    attempt.withdraw(placed)
    moved = place_one(attempt, pending, within, max(0.0, before - _settled_cost(state)) + 1e-6)
    if moved is None:
        state.undo(mark)
        attempt.add(placed)
        failed.add(trial)


def _settled_cost(state: FleetState) -> float:
    """With the nodes that pools below their minimum will add."""
    cost, owing = state.cost, state.below_minimum & state.growable
    while owing:
        cheapest = state.supply.first(owing)
        cost += cheapest.cost * (cheapest.pool.minimum - state.pool_nodes[cheapest.pool])
        owing &= ~state.supply.by_pool[cheapest.pool]
    return cost
