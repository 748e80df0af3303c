"""Stops a team's own lesser work where only the team's limits keep a more important replica out."""

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.evictor import Evictor
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.disruption.victims import LowerPriority
from earmark.planner.refusals import Reason
from earmark.planner.scheduling.replicas.attempt import barred
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.node import Node, Occupant

_Victim = tuple[Occupant, Node]


def make_room_within_limits(simulator: Simulator, evictor: Evictor, *, backfill_only: bool) -> bool:
    """Evict backfill pods for any model, or stop work of a lower priority for one that preempts.

    Returns whether any work went.
    """
    limited = (each for each in simulator.deployments.values() if _is_limited(each)) if simulator.state.quotas else ()
    changed = False
    for deployment in sorted(limited, key=lambda each: -each.demand.priority):
        if backfill_only or deployment.demand.preempts:
            changed |= _Search(simulator, evictor, deployment, backfill_only=backfill_only).run()
    return changed


def _is_limited(deployment: DeploymentState) -> bool:
    is_refused = any(refusal.reason is Reason.QUOTA_COST_LIMIT for _, refusal in deployment.refused)
    return not deployment.demand.problem and bool(deployment.over_limit or (is_refused and deployment.to_place > 0))


class _Search:
    """The search for one deployment."""

    def __init__(
        self, simulator: Simulator, evictor: Evictor, deployment: DeploymentState, *, backfill_only: bool
    ) -> None:
        self._simulator, self._state, self._evictor, self._deployment = simulator, simulator.state, evictor, deployment
        self._victims = LowerPriority(simulator, evictor.deadlines, deployment.demand.priority)
        self._victims.reason = "Backfill" if backfill_only else "Preempted"
        self._backfill_only = backfill_only

    def run(self) -> bool:
        deployment, rollout, candidates, changed = self._deployment, self._simulator.rollout, self._candidates(), False
        while _is_limited(deployment) and candidates and (chosen := self._fewest(candidates)):
            changed, candidates = True, [victim for victim in candidates if victim not in chosen]
            are_gone = [self._remove(*victim) for victim in chosen]
            if all(are_gone) and rollout.add_greedily(deployment, rollout.masks(deployment), 1):
                deployment.over_limit = max(0, deployment.over_limit - 1)
            rollout.divide_limits()
            if not (all(are_gone) or deployment.over_limit):
                break
        return changed

    def _candidates(self) -> list[_Victim]:
        """Return the team's lesser work that counts against its limits, the least important first."""
        state, quotas, victims = self._state, self._state.quotas, self._victims
        own, found = set(quotas.of(self._deployment.demand.key[0])), dict[Occupant, Node]()
        with_pods = (node for scheduler in self._simulator.schedulers.values() for node in scheduler.nodes.with_pods())
        for node in with_pods if self._backfill_only else state.nodes():
            for one in node.pods if self._backfill_only else node.occupants:
                is_teammate = not own.isdisjoint(quotas.of(one.namespace)) and state.usage.is_counted(one, node)
                is_eligible = is_teammate and (not self._backfill_only or self._is_backfill(one))
                if (
                    is_eligible
                    and victims.may_take(one, node)
                    and victims.may_stop(one)
                    and state.usage.gpus_on(node, one)
                ):
                    found.setdefault(one, node)
        ranked = sorted(found.items(), key=lambda victim: victims.reluctance(*victim)[1:])
        return [victim for victim in ranked if not self._is_another_teams_by_right(*victim)]

    def _is_backfill(self, occupant: Occupant) -> bool:
        return isinstance(occupant, Pod) and self._state.quotas.is_backfill(occupant)

    def _is_another_teams_by_right(self, occupant: Occupant, node: Node) -> bool:
        """A quota that only sets limits can span teams that have guarantees of their own."""
        rules = self._state.quota_rules
        held = {occupant: rules.reserved_gpus(occupant, [node])}
        return bool(rules.entitled_to_return(held, [self._deployment.demand.key[0]], are_removed=False))

    def _fewest(self, candidates: list[_Victim]) -> list[_Victim]:
        """Return the first candidates without which one more replica is allowed and fits, less those not needed."""
        enough = next((count for count in _doubling(len(candidates)) if self._is_enough(candidates[:count])), 0)
        chosen = candidates[:enough]
        for victim in chosen[::-1]:
            if self._is_enough(others := [other for other in chosen if other is not victim]):
                chosen = others
        return chosen

    def _is_enough(self, chosen: list[_Victim]) -> bool:
        state, deployment, rollout, mark = self._state, self._deployment, self._simulator.rollout, self._state.mark()
        for occupant, node in chosen:
            if isinstance(occupant, Pod):
                state.remove_pods(node, [occupant])
            else:
                state.remove_replica(occupant)
        demand, clusters = deployment.demand, deployment.clusters
        masks = [mask & ~barred(state, demand, clusters) for mask in rollout.masks(deployment)]
        # The replicas that the limit allows already, and that have yet to be placed, need their share of it too.
        waiting = max(0, deployment.missing) if deployment.over_limit else 0
        with state.usage.expecting({demand.key[0]: waiting * rollout.gpus_of(deployment)}):
            spot, _ = rollout.admission.assign(demand, masks, clusters)
        state.undo(mark)
        return spot is not None

    def _remove(self, occupant: Occupant, node: Node) -> bool:
        """Stop or evict a victim, and return whether its room is free at once."""
        if isinstance(occupant, Replica):
            self._evictor.stop(occupant, self._victims.reason)
        elif self._simulator.to_the_end or not occupant.node_name:
            self._evictor.evict_in_the_plan(occupant, node, self._victims.reason)
        else:
            self._evictor.notify(self._victims, occupant, node, may_move=False)
            return False
        return True


def _doubling(most: int) -> list[int]:
    return [min(most, 1 << power) for power in range((most - 1).bit_length() + 1)]
