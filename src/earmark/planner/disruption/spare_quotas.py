"""What the quotas allow spare replicas. A spare counts towards its team's GPUs, and adds nothing to its cost."""

from collections.abc import Iterable

from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.admission import Admission, Arrival
from earmark.planner.refusals import Refusal
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.load_replicas import count_replacements
from earmark.planner.state.usage import Charge


class SpareAdmission(Admission):
    """The quotas' answers for spares, and for spares that become needed replicas."""

    def refusal(self, arrival: Arrival) -> tuple[int, Refusal] | None:
        return self._refusal_without_cost(arrival.as_replica())

    def against_return(self, spare: Replica) -> Refusal | None:
        """Return why a spare that has been taken off its nodes may not go back."""
        found = self._refusal_without_cost(spare)
        return found[1] if found else None

    def _refusal_without_cost(self, spare: Replica) -> tuple[int, Refusal] | None:
        if not self._rules.binds(spare.namespace):
            return None
        charge = self._usage.charge_for(spare.assignments, spare.engines)
        return self._rules.refusal(spare.namespace, Charge(charge.gpus, reserved=charge.reserved))

    def is_at_gpu_limit(self, namespace: str, gpus: int) -> bool:
        """Return whether a team has no quota for this many more GPUs."""
        return any(self._usage.total(quota).gpus + gpus > quota.max_gpus for quota in self._state.quotas.of(namespace))

    def guaranteed_to(self, namespace: str, gpus: int) -> int:
        """Return the offerings in which a team's guarantee would cover this many more GPUs."""
        places = (place for place, _, unused in self._rules.unused_guarantees(namespace) if 0 < gpus <= unused)
        return sum(self._supply.by_reservation.get(place, 0) for place in places)

    def stop_counting(self, spares: Iterable[Replica]) -> None:
        """Leave spares out of their teams' totals, and out of how far over a limit the plan has found each team."""
        for spare in spares:
            self._usage.set_replaced(spare, self._nodes(spare), True)
        self._rules.start()

    def promote(self, spare: Replica, *, is_additional: bool) -> bool:
        """Count a spare as a needed replica, with its cost, if the quotas allow that. Returns whether they do.

        One that is not `additional` will take another replica's place, so its team's GPUs do not grow.
        """
        if self._rules.binds(spare.namespace):
            charge = self._usage.charge_for(spare.assignments, spare.engines)
            charge.gpus *= is_additional
            if self._rules.refusal(spare.namespace, charge):
                return False
        self.count(spare)
        return True

    def count(self, spare: Replica) -> None:
        self._usage.set_replaced(spare, self._nodes(spare), False)

    def count_rest(self, deployment: DeploymentState, spares: Iterable[Replica]) -> None:
        """End `stop_counting` for one deployment, whose other spares have been removed or are left alone."""
        for spare in spares:
            self.count(spare)
        count_replacements(self._state, deployment)
