"""Moves borrowers off guaranteed GPUs that their owner has stopped lending. None is stopped for that."""

from collections.abc import Callable

from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.candidates import Candidates
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply.quotas import Team

_Alike = dict[tuple[Team, int, object], list[Replica]]
"""Replicas by their team, their GPUs in one reservation and their kind. The newest of each is the last."""


def leave_unlent_gpus(simulator: Simulator, candidates: Candidates, move: Callable[[Replica], bool]) -> None:
    """Have the fewest borrowers leave each reservation whose idle GPUs fall short of those that are not lent."""
    state = simulator.state
    for place in state.quotas.not_lending:
        if _shortfall(state, place) <= 0:
            continue
        borrowers = _borrowers(simulator, candidates, place)
        with state.open_only(~state.supply.by_reservation.get(place, 0)):
            while simulator.budgets.has_room(Replica) and not simulator.must_stop_searching():
                if (key := _next_to_leave(state, place, borrowers)) is None:
                    break
                replica = borrowers[key].pop()
                if not ((not candidates.is_movable(replica) or move(replica)) and borrowers[key]):
                    del borrowers[key]


def _shortfall(state: FleetState, place: str) -> float:
    """Return how many of a reservation's GPUs are in use although their owners neither use nor lend them."""
    kept = state.usage.unlent()[place]
    return min(kept, kept - state.usage.idle_in(place))


def _borrowers(simulator: Simulator, candidates: Candidates, place: str) -> _Alike:
    state, found = simulator.state, _Alike()
    offerings = state.supply.among(state.supply.by_reservation.get(place, 0) & state.occupied)
    nodes = (node for offering in offerings for node in state.group(offering).nodes.values())
    movable = {replica: None for node in nodes for replica in node.replicas if candidates.is_movable(replica)}
    for replica in sorted(movable, key=lambda replica: (replica.created or simulator.calendar.now, replica.index)):
        if gpus := simulator.borrowing.held_by(replica)[place]:
            kind = candidates.kind_of_replica(replica), replica.budgets, replica.cluster
            found.setdefault((state.quotas.team_in(place, replica.namespace), gpus, kind), []).append(replica)
    return found


def _next_to_leave(state: FleetState, place: str, borrowers: _Alike) -> tuple[Team, int, object] | None:
    """Choose the smallest replica that makes up the shortfall, or else the largest, of the team that borrows most.

    One that its team's guarantee covers in part is the last choice.
    """
    if (shortfall := _shortfall(state, place)) <= 0:
        return None
    borrowed = {team: state.usage.borrowed(place, team) for team, _, _ in borrowers}

    def rank(key: tuple[Team, int, object]) -> tuple[bool, float, int, int]:
        team, gpus, _ = key
        return gpus > borrowed[team], max(0, shortfall - gpus), gpus, -borrowed[team]

    return min((key for key in borrowers if borrowed[key[0]] > 0), key=rank, default=None)
