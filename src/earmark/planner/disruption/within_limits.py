"""Stops a team's own lesser work where only the team's limits keep a more important replica out."""

from earmark.api.reasons import ConditionReason, Problem
from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.disruption.evictor import Evictor
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.disruption.victims import Backfill, LowerPriority, Victims
from earmark.planner.refusals import Reason
from earmark.planner.scheduling.replicas.attempt import barred
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.node import Node, Occupant
from earmark.planner.supply.quotas import Quota

_Victim = tuple[Occupant, Node]
_KEPT_FOR_A_MODEL = Problem(
    ConditionReason.QUOTA_LIMIT_REACHED,
    "What is left of its quota's limits is kept for a model of a higher priority. Raise the limits to run both.",
)


def make_room_within_limits(simulator: Simulator, evictor: Evictor, *, backfill_only: bool) -> bool:
    """Evict backfill pods for any model, or stop work of a lower priority for one that preempts.

    Returns whether any work went.
    """
    deployments = (each for each in simulator.deployments.values() if _is_limited(each))
    if not (limited := [each for each in deployments if backfill_only or each.demand.preempts]):
        return False
    state, changed, by_quota = simulator.state, False, dict[Quota, dict[Occupant, Node]]()
    for node in state.nodes():
        for occupant in node.pods if backfill_only else node.occupants:
            for quota in state.quotas.of(occupant.namespace):
                by_quota.setdefault(quota, {}).setdefault(occupant, node)
    for deployment in sorted(limited, key=lambda each: -each.demand.priority):
        quotas = state.quotas.of(deployment.demand.key[0])
        teammates = {one: node for quota in quotas for one, node in by_quota.get(quota, {}).items()}
        victims = (Backfill if backfill_only else LowerPriority)(
            simulator, evictor.deadlines, deployment.demand.priority
        )
        changed |= _Search(simulator, evictor, deployment, victims).run(teammates)
    return changed


def _is_limited(deployment: DeploymentState) -> bool:
    is_refused = any(refusal.reason is Reason.QUOTA_COST_LIMIT for _, refusal in deployment.refused)
    return not deployment.demand.problem and bool(deployment.over_limit or (is_refused and deployment.to_place > 0))


class _Search:
    """The search for one deployment."""

    def __init__(self, simulator: Simulator, evictor: Evictor, deployment: DeploymentState, victims: Victims) -> None:
        self._simulator, self._state, self._evictor, self._deployment = simulator, simulator.state, evictor, deployment
        self._victims = victims
        self._evicted: list[_Victim] = []
        """Pods that count until they terminate, so that an eviction which is called off exceeds no limit."""
        self._promised = 0
        """The replicas that will be allowed once those have gone."""

    def run(self, teammates: dict[Occupant, Node]) -> bool:
        """Remove the least important of the team's work for one replica after another. Returns whether any went."""
        deployment, rollout, changed = self._deployment, self._simulator.rollout, False
        candidates = [victim for victim in teammates.items() if self._may_remove(*victim)]
        is_chosen = self._evictor.is_chosen
        candidates.sort(key=lambda one: (not is_chosen(*one), self._victims.reluctance(*one)[1:]))
        while self._lacking() > self._promised and candidates and (chosen := self._fewest(candidates)) is not None:
            candidates = [victim for victim in candidates if victim not in chosen]
            self._evicted += [victim for victim in chosen if not self._remove(*victim)]
            if self._evicted:
                self._promised += 1
                continue
            if not chosen:
                break
            changed = True
            if rollout.add_greedily(deployment, rollout.masks(deployment), 1):
                deployment.over_limit = max(0, deployment.over_limit - 1)
            rollout.divide_limits()
        if self._evicted:
            self._hold_back_lesser_pods()
        return changed

    def _hold_back_lesser_pods(self) -> None:
        """Keep the team's pending GPU pods from what is left of its limits, or more would have to be evicted."""
        quotas, demand = self._state.quotas, self._deployment.demand
        limited = {quota for quota in quotas.of(demand.key[0]) if quota.is_limited}
        for scheduler in self._simulator.schedulers.values():
            for pod in scheduler.waiting:
                is_teammate = pod.is_urgent and not limited.isdisjoint(quotas.of(pod.namespace))
                is_lesser = quotas.priority_of(pod) < demand.priority and scheduler.nodes.gpus_of(pod.needs)
                if is_teammate and is_lesser and (demand.preempts or quotas.is_backfill(pod)):
                    scheduler.defer(pod, _KEPT_FOR_A_MODEL)

    def _lacking(self) -> int:
        deployment = self._deployment
        return (deployment.over_limit or deployment.to_place) if _is_limited(deployment) else 0

    def _may_remove(self, occupant: Occupant, node: Node) -> bool:
        usage, rules, victims = self._state.usage, self._state.quota_rules, self._victims
        is_counted = occupant in node.occupants and usage.is_counted(occupant, node)
        if not (is_counted and victims.may_take(occupant, node) and victims.may_stop(occupant)):
            return False
        # A quota that only sets limits can span teams that have guarantees of their own.
        held = {occupant: rules.reserved_gpus(occupant, [node])}
        return not (rules.entitled_to_return(held, [self._deployment.demand.key[0]], are_removed=False))

    def _fewest(self, candidates: list[_Victim]) -> list[_Victim] | None:
        """Return the first candidates without which one more replica is allowed and fits, less those not needed."""
        enough = next((count for count in _doubling(len(candidates)) if self._is_enough(candidates[:count])), 0)
        if not enough:
            return None
        chosen = candidates[:enough]
        for victim in chosen[::-1]:
            if self._is_enough(others := [other for other in chosen if other is not victim]):
                chosen = others
        return chosen

    def _is_enough(self, chosen: list[_Victim]) -> bool:
        state, deployment, rollout, mark = self._state, self._deployment, self._simulator.rollout, self._state.mark()
        for occupant, node in (*self._evicted, *chosen):
            if isinstance(occupant, Pod):
                state.remove_pods(node, [occupant])
            else:
                state.remove_replica(occupant)
        demand, clusters = deployment.demand, deployment.clusters
        masks = [mask & ~barred(state, demand, clusters) for mask in rollout.masks(deployment)]
        # The replicas that the limit allows already, and that have yet to be placed, need their share of it too.
        waiting = self._promised + (max(0, deployment.missing) if deployment.over_limit else 0)
        with state.usage.expecting({demand.key[0]: waiting * rollout.gpus_of(deployment)}):
            spot, _ = rollout.admission.assign(demand, masks, clusters)
        state.undo(mark)
        return spot is not None

    def _remove(self, occupant: Occupant, node: Node) -> bool:
        """Stop or evict a victim, and return whether its room is free at once."""
        if isinstance(occupant, Pod):
            return self._evictor.evict(self._victims, occupant, node)
        self._evictor.stop(occupant, self._victims.reason)
        return True


def _doubling(most: int) -> list[int]:
    return [min(most, 1 << power) for power in range((most - 1).bit_length() + 1)]
