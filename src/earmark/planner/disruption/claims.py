"""Keeps new replicas from standing in the way of the replicas that will need a reservation later.

Most may use it meanwhile, since they can be moved aside. One marked do-not-disrupt cannot, so it goes elsewhere. One
that may have nowhere to go by then is marked as preemptible, if its priority is the lower.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping

from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import Replica
from earmark.planner.scheduling.replicas.attempt import Attempt, PendingReplicas, Placed
from earmark.planner.scheduling.replicas.greedy import place_one
from earmark.planner.scheduling.replicas.placing import place
from earmark.planner.state.deployments import Deployments, DeploymentState
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.look_ahead import Claim, LookAhead, offerings_in
from earmark.planner.state.node import Node
from earmark.planner.supply.machines import Amounts


def place_lasting_first(state: FleetState, look_ahead: LookAhead, queue: list[PendingReplicas]) -> list[Placed]:
    """Place replicas, and give the reserved room that lasts longest to those that would be the worst to lose.

    That second attempt is kept if it places as many replicas at the same cost.
    """
    mark, all_placed = state.mark(), place(state, queue)
    at_risk = (
        [pending for pending in queue if not can_rent(state, pending.demand, pending.masks)]
        if look_ahead.ending
        else []
    )
    used = offerings_in(
        state, (assignment for placed in all_placed for assignment in placed.assignments) if at_risk else ()
    )
    by_end = look_ahead.by_end(used & state.supply.reserved)
    if len(by_end) < 2 or len(queue) < 2:
        return all_placed
    best, changes = _outcome(state, queue, all_placed), state.undo(mark)
    at_risk.sort(key=lambda pending: (-pending.demand.priority, pending.demand.devices))
    for count in sorted({len(at_risk), len(at_risk) // 2, 1} - {0}, reverse=True):
        other = _lasting_first(state, queue, at_risk[:count], by_end)
        if _outcome(state, queue, other) <= best:
            return other
        state.undo(mark)
    state.redo(changes)
    return all_placed


def can_rent(state: FleetState, demand: Demand, masks: tuple[int, ...]) -> bool:
    """Return whether the pools could rent enough devices for all of a deployment, if nothing else were in them."""
    for engine, mask in zip(demand.engines, masks, strict=True):
        wanted, rentable = demand.replicas * engine.devices, mask & ~state.supply.reserved
        while wanted > 0 and rentable:
            offering = state.supply.first(rentable)
            wanted -= offering.pool.maximum * offering.machine.capacity[0]
            rentable &= ~state.supply.by_pool[offering.pool]
        if wanted > 0:
            return False
    return True


def _lasting_first(
    state: FleetState, queue: list[PendingReplicas], at_risk: list[PendingReplicas], by_end: list[int]
) -> list[Placed]:
    attempt = Attempt(state, queue)
    for pending in at_risk:
        for offerings in by_end[:-1]:
            while attempt.missing[pending] and place_one(attempt, pending, offerings):
                pass
    rest = {
        PendingReplicas(pending.demand, missing, pending.masks, Counter(attempt.clusters[pending])): pending
        for pending, missing in attempt.missing.items()
        if missing
    }
    others = (dataclasses.replace(placed, pending=rest[placed.pending]) for placed in place(state, list(rest)))
    return [*attempt.placed, *others]


def _outcome(state: FleetState, queue: list[PendingReplicas], all_placed: list[Placed]) -> tuple[object, ...]:
    """Return the unplaced replicas by priority, and then the cost."""
    attempt = Attempt(state, queue)
    for placed in all_placed:
        attempt.add(placed)
    return attempt.score()[:2]


def around_claims(
    state: FleetState, look_ahead: LookAhead, all_placed: list[Placed], queue: Mapping[PendingReplicas, DeploymentState]
) -> Iterator[Placed]:
    """Yield the placed replicas, with other room or none for each that could not be gone from claimed room in time.

    The caller adds each replica before it asks for the next, because one on an ending reservation makes a claim.
    """
    fixed = [placed for placed in all_placed if placed.pending.demand.do_not_disrupt] if look_ahead.ending else []
    yield from (placed for placed in all_placed if not (fixed and placed.pending.demand.do_not_disrupt))
    look_ahead.forget()
    for placed in sorted(fixed, key=lambda placed: look_ahead.ends_in(placed.assignments)):
        claims = look_ahead.overdrawn_by(_pods(state, placed))
        if chosen := (_elsewhere(state, queue[placed.pending], placed, claims) if claims else placed):
            yield chosen
            if chosen is not placed or offerings_in(state, placed.assignments) & look_ahead.ending:
                look_ahead.forget()


def _elsewhere(state: FleetState, deployment: DeploymentState, placed: Placed, claims: list[Claim]) -> Placed | None:
    """Find other room for a replica. It keeps its own if the claims are worth less, by priority or else by price."""
    demand, mark = deployment.demand, state.mark()
    kept_off = {state.supply.by_reservation[claim.offering.reservation_id]: claim.refusal for claim in claims}
    for assignment, engine in zip(placed.assignments, demand.engines, strict=True):
        state.release(assignment, engine)
    rents = [claim.rent for claim in claims if claim.rent is not None]
    ceiling = float("inf") if len(rents) < len(claims) else max(rents) * demand.devices - 1e-6
    pending = PendingReplicas(demand, 1, placed.pending.masks, deployment.clusters)
    if other := place_one(Attempt(state, [pending]), pending, ~sum(kept_off), ceiling):
        return Placed(placed.pending, other.cluster, other.assignments)
    if any(claim.rent is None and claim.demand.priority > demand.priority for claim in claims):
        deployment.kept_off += tuple(kept_off.items())
        return None
    state.undo(mark)
    return placed


def mark_preemptible(
    state: FleetState, look_ahead: LookAhead, deployments: Deployments, written: Mapping[Replica, DeploymentState]
) -> None:
    """Mark the new replicas that are where work of a higher priority may have to go when its reservation ends."""
    look_ahead.forget()
    if not (written and look_ahead.ending & state.occupied):
        return
    highest = max(deployment.demand.priority for deployment in deployments.values())
    for replica, deployment in written.items():
        demand = deployment.demand
        if demand.priority < highest and not (demand.do_not_disrupt or replica.started):
            offerings = offerings_in(state, replica.assignments)
            replica.preemptible = bool(offerings & look_ahead.depended_on_above(demand.priority))


def _pods(state: FleetState, placed: Placed) -> list[tuple[Node, Amounts]]:
    engines = zip(placed.assignments, placed.pending.demand.engines, strict=True)
    return [pod for assignment, engine in engines for pod in state.pods_of(assignment, engine)]
