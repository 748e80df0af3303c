"""Each team's GPUs in a plan, as its CapacityQuota's status reports them."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from earmark.api.base import Json
from earmark.api.capacity_quota import CapacityQuota, CapacityQuotaStatus, QuotaLimits, ReservationUsage
from earmark.planner.plan import Plan
from earmark.planner.state.usage import Charge
from earmark.planner.supply.quotas import Quota, Quotas, Team, guarantee_of


def needed_gpus(plan: Plan) -> defaultdict[str, Counter[Team]]:
    """Return each team's GPUs in each reservation, by place and without those of spare replicas."""
    quotas, usage = plan.snapshot.quotas, plan.state.usage
    used = defaultdict(Counter, {place: usage.used_in(place).copy() for place in plan.snapshot.supply.aliases})
    for replica in plan.spares:
        for place, gpus in usage.charge_for(replica.assignments, replica.engines).reserved.items():
            used[place][quotas.team_in(place, replica.namespace)] -= gpus
    return used


def quota_statuses(plan: Plan) -> dict[Quota, CapacityQuotaStatus]:
    """Return each quota's figures, without conditions. Spare replicas neither use a guarantee nor borrow."""
    quotas, usage, aliases = plan.snapshot.quotas, plan.state.usage, plan.snapshot.supply.aliases
    if not quotas:
        return {}
    used, spares = needed_gpus(plan), {quota: Charge() for quota in quotas.all}
    for replica in plan.spares:
        for quota in quotas.of(replica.namespace):
            charge = usage.charge_for(replica.assignments, replica.engines)
            spares[quota].gpus += charge.gpus
            spares[quota].hourly_cost += charge.hourly_cost
            spares[quota].reserved += charge.reserved
    lent = {place: _lent(place, owners, used[place], usage.size_of(place)) for place, owners in quotas.owners.items()}
    statuses = {}
    for quota in quotas.all:
        total, spare = usage.total(quota), spares[quota]
        reserved = total.reserved - spare.reserved
        rows = [
            ReservationUsage(
                name=aliases[place][0].name if place in aliases else place,
                guaranteed=guarantee_of(quota, place),
                used=reserved[place],
                borrowed=max(0, used[place][quota] - guarantee_of(quota, place)),
                lent=lent.get(place, Counter())[quota],
            )
            for place in quota.guaranteed.keys() | reserved.keys()
        ]
        statuses[quota] = CapacityQuotaStatus(
            guaranteed=sum(row.guaranteed for row in rows),
            used=total.gpus - spare.gpus,
            borrowed=sum(row.borrowed for row in rows),
            lent=sum(row.lent for row in rows),
            rented=total.gpus - spare.gpus - reserved.total(),
            spare=spare.gpus,
            hourly_cost=None if total.unpriced_nodes else f"{max(0.0, total.hourly_cost - spare.hourly_cost):.2f}",
            reservations=sorted(rows, key=lambda row: row.name),
        )
    return statuses


def quota_row(quota: CapacityQuota, status: CapacityQuotaStatus) -> Json:
    """Describe a quota and its figures for `plan`, `status` and the dashboard. None is unknown, or no limit."""
    spec, limits = quota.spec, quota.spec.limits or QuotaLimits()
    return {
        "name": quota.name,
        "namespaces": list(spec.namespaces),
        "guaranteed": status.guaranteed,
        "used": status.used,
        "borrowed": status.borrowed,
        "lent": status.lent,
        "rented": status.rented,
        "spare": status.spare,
        "hourlyCost": status.hourly_cost and float(status.hourly_cost),
        "limits": {"gpus": limits.gpus, "hourlyCost": limits.hourly_cost and float(limits.hourly_cost)},
        "lend": spec.lend,
        "maxPriority": spec.max_priority,
        "reservations": [reservation.model_dump() for reservation in status.reservations or ()],
    }


def quota_rows(plan: Plan) -> list[Json]:
    return [quota_row(quota.source, status) for quota, status in quota_statuses(plan).items()]


def capped_priorities(plan: Plan) -> Iterator[Json]:
    """Yield the deployments and the ordinary pods that ask for a priority above their team's ceiling."""
    if not (quotas := plan.snapshot.quotas):
        return
    asked = [
        ("ModelDeployment", *key, deployment.demand.source.spec.template.spec.placement.priority)
        for key, deployment in plan.deployments.items()
    ]
    for cluster in plan.snapshot.cluster_pods.values():
        asked += (("Pod", *pod.key, pod.needs.priority) for pod in cluster.pods if quotas.of(pod.namespace))
    for kind, namespace, name, priority in sorted(asked):
        if cap := priority_cap(quotas, namespace, priority):
            yield {"kind": kind, "namespace": namespace, "name": name} | cap


def priority_cap(quotas: Quotas, namespace: str, priority: int) -> Json | None:
    """Return what a priority counts as in a namespace and by which quota, or None if it counts in full."""
    ceilings = ((quota.source.spec.max_priority, quota.name) for quota in quotas.of(namespace))
    lowest = min((pair for pair in ceilings if pair[0] is not None and pair[0] < priority), default=None)
    return {"priority": priority, "countsAs": lowest[0], "quota": lowest[1]} if lowest else None


def _lent(place: str, owners: list[Quota], used: Counter[Team], size: float) -> Counter[Quota]:
    """Divide the borrowed GPUs among the owners in proportion to their idle ones.

    Borrowers count as using first what nobody is guaranteed, and last what is not to be lent.
    """
    borrowed = sum(max(0, gpus - guarantee_of(team, place)) for team, gpus in used.items())
    left = int(max(0, borrowed - max(0, size - sum(owner.guaranteed[place] for owner in owners))))
    lent: Counter[Quota] = Counter()
    for lends in (True, False):
        idle = {o: max(0, o.guaranteed[place] - used[o]) for o in owners if o.source.spec.lend is lends}
        all_idle = sum(idle.values())
        for owner, gpus in idle.items():
            lent[owner] = min(gpus, round(left * gpus / all_idle)) if gpus else 0
            left, all_idle = left - lent[owner], all_idle - gpus
    return lent
