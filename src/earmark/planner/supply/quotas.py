"""The CapacityQuotas, by the namespaces and the reservations that they apply to."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from earmark.api.capacity_quota import CapacityQuota, QuotaLimits
from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.deployments import Demand
from earmark.planner.supply.supply import Supply


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Quota:
    """One CapacityQuota. A limit that it does not state is infinite."""

    name: str
    source: CapacityQuota
    max_gpus: float
    max_hourly_cost: float
    guaranteed: dict[str, int]
    """GPUs, by the place of each reservation that exists."""

    @property
    def is_limited(self) -> bool:
        return min(self.max_gpus, self.max_hourly_cost) < math.inf

    def __repr__(self) -> str:
        return f"Quota({self.name})"


Team = Quota | str
"""Those who share a guarantee and borrow as one: a quota's namespaces, or one namespace that has no quota."""


def guarantee_of(team: Team, place: str) -> int:
    return team.guaranteed.get(place, 0) if isinstance(team, Quota) else 0


class Quotas:
    """Every quota of the fleet. It is false if there is none.

    A namespace that several quotas list is bound by the limits and the ceilings of them all.
    """

    def __init__(self, objects: Iterable[CapacityQuota] = (), supply: Supply | None = None) -> None:
        self.all = [_quota_of(source, supply) for source in sorted(objects, key=lambda source: source.name)]
        self.owners: dict[str, list[Quota]] = {}
        """By place: the quotas with a guarantee in it. Such a reservation is called shared."""
        self._by_namespace: dict[str, tuple[Quota, ...]] = {}
        self.with_cost_limit: dict[str, list[Quota]] = {}
        """By namespace: those of its quotas that limit its cost."""
        self._ceilings: dict[str, int] = {}
        self._capped: dict[Demand, Demand] = {}
        for quota in self.all:
            ceiling = quota.source.spec.max_priority
            for place in quota.guaranteed:
                self.owners.setdefault(place, []).append(quota)
            for namespace in quota.source.spec.namespaces:
                self._by_namespace[namespace] = (*self.of(namespace), quota)
                if quota.max_hourly_cost < math.inf:
                    self.with_cost_limit.setdefault(namespace, []).append(quota)
                if ceiling is not None:
                    self._ceilings[namespace] = min(ceiling, self._ceilings.get(namespace, ceiling))
        self.not_lending = {
            place: keeping
            for place, owners in self.owners.items()
            if (keeping := [owner for owner in owners if not owner.source.spec.lend])
        }
        """By place: those of its owners whose idle GPUs no other team may use."""

    def __bool__(self) -> bool:
        return bool(self.all)

    def of(self, namespace: str) -> tuple[Quota, ...]:
        """Return the quotas that list a namespace."""
        return self._by_namespace.get(namespace, ())

    def team_in(self, place: str, namespace: str) -> Team:
        """Return a namespace's team in one reservation: the first of its quotas, by name, with a guarantee there."""
        quotas = self._by_namespace.get(namespace)
        if not quotas:
            return namespace
        return quotas[0] if len(quotas) == 1 else next((q for q in quotas if place in q.guaranteed), quotas[0])

    def priority_of(self, pod: Pod) -> int:
        """Return an ordinary pod's priority, within its team's ceiling."""
        return min(pod.needs.priority, self._ceilings.get(pod.namespace, pod.needs.priority))

    def is_backfill(self, pod: Pod) -> bool:
        """Return whether a pod's priority is negative, so that it gives reserved GPUs up to a model that needs them."""
        return self.priority_of(pod) < 0

    def within_ceilings(self, demands: list[Demand]) -> list[Demand]:
        """Return the demands with no priority above its team's ceiling. The same demand gives the same object."""
        if not self._ceilings:
            return demands
        known, self._capped = self._capped, {}
        for demand in demands:
            if demand.priority > (ceiling := self._ceilings.get(demand.key[0], demand.priority)):
                self._capped[demand] = known.get(demand) or replace(demand, priority=ceiling)
        return [self._capped.get(demand, demand) for demand in demands]


def _quota_of(source: CapacityQuota, supply: Supply | None) -> Quota:
    limits, guaranteed = source.spec.limits or QuotaLimits(), dict[str, int]()
    for guarantee in source.spec.guaranteed or ():
        if guarantee.gpus and supply and (reservation := supply.reservations.get(guarantee.reservation)):
            guaranteed[reservation.place] = guaranteed.get(reservation.place, 0) + guarantee.gpus
    max_gpus = math.inf if limits.gpus is None else limits.gpus
    return Quota(source.name, source, max_gpus, float(limits.hourly_cost or math.inf), guaranteed)
