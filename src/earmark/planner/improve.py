"""Moves among the replicas just placed that add no cost: off rented nodes, and apart from each other."""

from earmark.planner.draft import Draft, Placed
from earmark.planner.greedy import place_one
from earmark.planner.ledger import Ledger


def improve(draft: Draft) -> None:
    ledger, platform = draft.ledger, draft.ledger.platform
    reserved = platform.by_capacity_type.get("reserved", 0)
    failed: set[object] = set()
    for placed in sorted(draft.placed, key=lambda each: -_dearest(ledger, each)):
        if _is_rented(ledger, placed):
            _try_move(draft, placed, reserved, failed)
    for placed in list(draft.placed):
        counts = draft.clusters[placed.want]
        if (here := counts[placed.cluster]) > 1:
            crowded = sum(platform.by_cluster.get(name, 0) for name, count in counts.items() if count >= here - 1)
            paid_for = -1 if _is_rented(ledger, placed) else reserved | ledger.below_minimum
            _try_move(draft, placed, paid_for & ~crowded, failed)


def _dearest(ledger: Ledger, placed: Placed) -> float:
    offerings = (ledger.groups[seat.group or ""].offering for seat in placed.seats)
    return max(each.cost / each.machine.capacity[0] for each in offerings if each)


def _is_rented(ledger: Ledger, placed: Placed) -> bool:
    offerings = (ledger.groups[seat.group or ""].offering for seat in placed.seats)
    return any(each and not each.reservation and ledger.pool_nodes[each.pool] > each.pool.minimum for each in offerings)


def _try_move(draft: Draft, placed: Placed, within: int, failed: set[object]) -> None:
    ledger, want = draft.ledger, placed.want
    # A reservation that clusters share can take the replica elsewhere in the very slot that it gives up.
    own = sum(
        ledger.platform.by_reservation[reservation_id]
        for reservation_id in {ledger.groups[seat.group or ""].reservation_id for seat in placed.seats}
        if reservation_id
    )
    engines = want.demand.engines
    reachable = within & (ledger.growable | own | ledger.with_room(min(each.fewest_devices for each in engines)))
    attempt = engines, tuple(mask & reachable for mask in want.masks), tuple(seat.group for seat in placed.seats)
    if not all(attempt[1]) or attempt in failed:
        return
    mark, before = ledger.mark(), _settled_cost(ledger)
    draft.withdraw(placed)
    moved = place_one(draft, want, within, max(0.0, before - _settled_cost(ledger)) + 1e-6)
    if moved is None:
        ledger.undo(mark)
        draft.add(placed)
        failed.add(attempt)


def _settled_cost(ledger: Ledger) -> float:
    """With the nodes that pools below their minimum will add."""
    cost, owing = ledger.cost, ledger.below_minimum & ledger.growable
    while owing:
        cheapest = ledger.platform.first(owing)
        cost += cheapest.cost * (cheapest.pool.minimum - ledger.pool_nodes[cheapest.pool])
        owing &= ~ledger.platform.by_pool[cheapest.pool]
    return cost
