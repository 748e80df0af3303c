"""What would place work that waits. Each change is tried in a plan of its own, so only those that work are named."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

from pydantic import BaseModel

from earmark.api.capacity_quota import CapacityQuota, Guarantee
from earmark.api.kinds import parse
from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.deployments import Demand
from earmark.planner.output.quotas import needed_gpus, quota_statuses
from earmark.planner.plan import Plan, plan
from earmark.planner.refusals import plural
from earmark.planner.supply import hard_rules
from earmark.planner.supply.gpus import gpus_of_pod
from earmark.planner.supply.quotas import Quota, Quotas, guarantee_of

M = TypeVar("M", bound=BaseModel)

_RESERVATIONS_TRIED = 3


def cures_for_deployment(result: Plan, demand: Demand) -> list[str]:
    """Return a sentence for each change of a quota or a policy that would place more of a deployment's replicas."""
    if demand.problem or demand.key not in result.unplaced:
        return []

    def waiting(tried: Plan) -> int:
        return tried.unplaced[demand.key].replicas if demand.key in tried.unplaced else 0

    supply, usage, gpus = result.snapshot.supply, result.state.usage, dict[str, int]()
    for engine in demand.engines if result.snapshot.quotas else ():
        allowed = supply.reserved & hard_rules.allowed(supply, demand.constraints, engine)
        for place, machine in {one.reservation_id: one.machine for one in supply.among(allowed)}.items():
            gpus[place or ""] = gpus.get(place or "", 0) + sum(usage.gpus_per_pod(machine, engine))
    trials = _Trials(result, demand.key[0], waiting, "replica")
    return [*trials.higher_limits(), *trials.guarantees(gpus), *trials.preemption(demand)]


def cures_for_pod(result: Plan, cluster: str, pod: Pod) -> list[str]:
    """Return the same for an ordinary pod that gets no node."""

    def waiting(tried: Plan) -> int:
        return any(other.key == pod.key for other in tried.unschedulable.get(cluster, ()))

    if not (result.snapshot.quotas and waiting(result)):
        return []
    supply = result.snapshot.supply
    places = (
        offering.reservation_id or "" for offering in supply.among(supply.reserved & supply.by_cluster.get(cluster, 0))
    )
    trials = _Trials(result, pod.namespace, waiting, "pod")
    return [*trials.higher_limits(), *trials.guarantees(dict.fromkeys(places, gpus_of_pod(supply, pod.needs.shape)))]


class _Trials:
    """Plans of one fleet with one change each. All are planned to the end, so a wait for a move does not count."""

    def __init__(self, result: Plan, namespace: str, waiting: Callable[[Plan], int], noun: str) -> None:
        self._result, self._namespace, self._waiting, self._noun = result, namespace, waiting, noun
        self._snapshot, self._quotas = result.snapshot, result.snapshot.quotas

    @cached_property
    def _without_change(self) -> int:
        return self._waiting(self._result if self._snapshot.to_the_end else self._plan())

    def higher_limits(self) -> Iterator[str]:
        limited = [quota for quota in self._quotas.of(self._namespace) if quota.is_limited]
        if not (limited and self._without_change):
            return
        unlimited = self._with_quotas([_changed(quota.source, "spec.limits", None) for quota in limited])
        if not (at_best := self._outcome(unlimited)):
            return
        held = {quota.name: (quota, status) for quota, status in quota_statuses(unlimited).items()}
        raises, raised = [], []
        for quota in limited:
            source, (without_limits, status) = quota.source, held[quota.name]
            if (status.used or 0) > quota.max_gpus:
                raises.append(f"limits.gpus of quota {quota.name} to {status.used}")
                source = _changed(source, "spec.limits.gpus", status.used)
            if status.hourly_cost is not None and float(status.hourly_cost) > quota.max_hourly_cost:
                cents = math.ceil(round(unlimited.state.usage.total(without_limits).hourly_cost * 100, 4))
                raises.append(f"limits.hourlyCost of quota {quota.name} to {cents / 100:.2f}")
                source = _changed(source, "spec.limits.hourly_cost", f"{cents / 100:.2f}")
            raised.append(source)
        # Under a limit the team's work is placed in another order, so these amounts need a trial too.
        if raises and (outcome := self._outcome(self._with_quotas(raised))):
            yield f"Raising {' and '.join(raises)} {outcome}. That allows for the team's other work too."
        else:
            yield f"Removing the limits of quota {' and '.join(quota.name for quota in limited)} {at_best}."

    def guarantees(self, gpus_by_place: dict[str, int]) -> Iterator[str]:
        """Try the reservations with the most GPUs that nobody is guaranteed, given the GPUs of one replica in each."""
        if not (any(gpus_by_place.values()) and self._without_change):
            return
        used, amounts = needed_gpus(self._result), dict[str, tuple[int, int]]()
        for place, gpus in gpus_by_place.items():
            team, size = self._quotas.team_in(place, self._namespace), self._result.state.usage.size_of(place)
            others = sum(owner.guaranteed[place] for owner in self._quotas.owners.get(place, ()) if owner is not team)
            if gpus and size < math.inf:
                more = min(self._without_change, int(size - others - used[place][team]) // gpus)
                if more > 0 and (amount := used[place][team] + more * gpus) > guarantee_of(team, place):
                    amounts[place] = more, amount
        for place in sorted(amounts, key=lambda place: (-amounts[place][0], place))[:_RESERVATIONS_TRIED]:
            name, amount = self._snapshot.supply.aliases[place][0].name, amounts[place][1]
            if outcome := self._outcome(self._with_quotas([self._guaranteeing(place, amount)])):
                yield f"A guarantee of {plural(amount, 'GPU')} on reservation {name} {outcome}."

    def preemption(self, demand: Demand) -> Iterator[str]:
        pods = (pod for cluster in self._snapshot.cluster_pods.values() for pod in cluster.pods if pod.node_name)
        priorities = chain((other.priority for other in self._snapshot.demands), map(self._quotas.priority_of, pods))
        if demand.preempts or min(priorities) >= demand.priority or not self._without_change:
            return
        source = _changed(demand.source, "spec.template.spec.placement.preemption_policy", "PreemptLowerPriority")
        demands = [
            dataclasses.replace(other, source=source) if other.key == demand.key else other
            for other in self._snapshot.demands
        ]
        if outcome := self._outcome(self._plan(demands=demands)):
            yield f"placement.preemptionPolicy: PreemptLowerPriority {outcome}, by stopping work of a lower priority."

    def _guaranteeing(self, place: str, gpus: int) -> CapacityQuota:
        """Return the team's quota with this guarantee. A namespace without a quota gets one."""
        team, aliases = self._quotas.team_in(place, self._namespace), self._snapshot.supply.aliases[place]
        if isinstance(team, Quota):
            source = team.source
        else:
            head = {"apiVersion": CapacityQuota.names.api_version, "kind": "CapacityQuota"}
            source = parse(
                CapacityQuota, head | {"metadata": {"name": f"{team}.tried"}, "spec": {"namespaces": [team]}}
            )
        names = {alias.name for alias in aliases}
        kept = [guarantee for guarantee in source.spec.guaranteed or () if guarantee.reservation not in names]
        return _changed(source, "spec.guaranteed", [*kept, Guarantee(reservation=aliases[0].name, gpus=gpus)])

    def _with_quotas(self, changed: list[CapacityQuota]) -> Plan:
        objects = {quota.name: quota.source for quota in self._quotas.all} | {quota.name: quota for quota in changed}
        return self._plan(quotas=Quotas(objects.values(), self._snapshot.supply))

    def _plan(self, **changes: Any) -> Plan:
        return plan(dataclasses.replace(self._snapshot, to_the_end=True, **changes), self._result.now, save=False)

    def _outcome(self, tried: Plan) -> str | None:
        if (placed := self._without_change - self._waiting(tried)) <= 0:
            return None
        return "would place the pod" if self._noun == "pod" else f"would place {plural(placed, 'more replica')}"


def _changed(model: M, path: str, value: object) -> M:
    """Return a copy of a model in which the field at a dotted path has this value."""
    field, _, rest = path.partition(".")
    return model.model_copy(update={field: _changed(getattr(model, field), rest, value) if rest else value})
