"""Moves replicas to their next reservation early, when waiting work of the same priority would take it for good.

Nothing is stopped for an equal priority. So the replicas that run get the room that lasts, and the waiting ones get
the ending reservation once that is free. A new replica keeps the room that its own team is guaranteed.
"""

import math

from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.claims import can_rent
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.state.look_ahead import Claim, offerings_in


def move_early(simulator: Simulator) -> bool:
    """Withdraw new replicas from claimed room, and start the claimants there. Returns whether any move started."""
    state, rollout = simulator.state, simulator.rollout
    if not (simulator.settings.budget and rollout.written and rollout.look_ahead.ending & state.occupied):
        return False
    newcomers: dict[str, list[Replica]] = {}
    for deployment in dict.fromkeys(rollout.written.values()):
        if not (
            deployment.leaving or deployment.outdated or can_rent(state, deployment.demand, rollout.masks(deployment))
        ):
            for replica in filter(rollout.is_new, deployment.staying):
                place = state.groups[replica.assignments[0].group or ""].reservation_id
                newcomers.setdefault(place or "", []).append(replica)
    rollout.look_ahead.forget()
    moved = [place for place, replicas in newcomers.items() if _move_claimants(simulator, place, replicas)]
    return bool(moved)


def _move_claimants(simulator: Simulator, place: str, newcomers: list[Replica]) -> bool:
    """Start moving one reservation's claimants there in place of its newcomers, or change nothing and return False."""
    state, rollout = simulator.state, simulator.rollout
    claims = [claim for claim in rollout.look_ahead.claims_on(place) if claim.rent is None]
    withdrawn: list[Replica] = []
    for new in newcomers:
        swaps = (claim.demand.key[0] for claim in claims if _could_swap(simulator, new, claim))
        if (namespaces := set(swaps)) and _may_make_way(simulator, new, withdrawn, namespaces):
            withdrawn.append(new)
    if not withdrawn or rollout.look_ahead.has_free_room(place):
        return False
    mark, has_started = state.mark(), False
    for new in withdrawn:
        state.remove_replica(new)
    priorities = {simulator.deployments[new.deployment_key].demand.priority for new in withdrawn}
    with state.open_only(state.supply.by_reservation[place]):
        for claim in sorted(claims, key=lambda claim: (-claim.demand.priority, claim.demand.devices)):
            for old in _claimants(simulator, claim) if claim.demand.priority in priorities else ():
                before = state.mark()
                trial = simulator.simulate([old], [], reason="MakingRoom", ceiling=math.inf)
                if trial and simulator.budgets.pod_budgets_allow(trial.disruption):
                    simulator.start(trial)
                    rollout.reconsider(simulator.deployments[old.deployment_key])
                    has_started = True
                else:
                    state.undo(before)
    if not has_started:
        state.undo(mark)
        return False
    for new in withdrawn:
        rollout.record_removal(simulator.deployments[new.deployment_key], new)
        rollout.reconsider(simulator.deployments[new.deployment_key])
    return True


def _may_make_way(simulator: Simulator, replica: Replica, others: list[Replica], namespaces: set[str]) -> bool:
    """Return whether no guarantee covers a replica, or those that it would make way for are all of its own team."""
    quotas_of = simulator.state.quotas.of
    is_own = all(quotas_of(namespace) == quotas_of(replica.namespace) for namespace in namespaces)
    return is_own or simulator.borrowing.may_make_way(replica, others)


def _could_swap(simulator: Simulator, new: Replica, claim: Claim) -> bool:
    """Return whether a new replica is as important as a claim of another deployment, and fits where that is now."""
    deployment = simulator.deployments[new.deployment_key]
    is_equal = deployment.demand.priority == claim.demand.priority and deployment.demand.key != claim.demand.key
    return is_equal and all(mask & _ending(simulator, claim) for mask in simulator.masks(deployment))


def _ending(simulator: Simulator, claim: Claim) -> int:
    supply = simulator.state.supply
    return supply.by_reservation[supply.reservations[claim.leaves].place]


def _claimants(simulator: Simulator, claim: Claim) -> list[Replica]:
    """Return the replicas behind a claim that ran before this plan, and may move by choice."""
    state, deployment = simulator.state, simulator.deployments[claim.demand.key]
    found = [
        replica
        for replica in deployment.staying
        if offerings_in(state, replica.assignments) & _ending(simulator, claim)
        and not simulator.rollout.is_new(replica)
        if not any(simulator.blockers.blocker(replica, node) for node in state.nodes_of([replica]))
    ]
    return [] if deployment.demand.problem else found[: claim.replicas]
