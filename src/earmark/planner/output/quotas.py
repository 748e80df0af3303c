"""Each team's GPUs in a plan, as its CapacityQuota's status reports them."""

from collections import Counter

from earmark.api.capacity_quota import CapacityQuotaStatus, ReservationUsage
from earmark.planner.plan import Plan
from earmark.planner.state.usage import Charge
from earmark.planner.supply.quotas import Quota, Team, guarantee_of


def quota_statuses(plan: Plan) -> dict[Quota, CapacityQuotaStatus]:
    """Return each quota's figures, without conditions. Spare replicas neither use a guarantee nor borrow."""
    quotas, usage, aliases = plan.snapshot.quotas, plan.state.usage, plan.snapshot.supply.aliases
    if not quotas:
        return {}
    spares = {quota: Charge() for quota in quotas.all}
    used = {place: usage.used_in(place).copy() for place in aliases}
    for replica in plan.spares:
        charge = usage.charge_for(replica.assignments, replica.engines)
        for place, gpus in charge.reserved.items():
            used[place][quotas.team_in(place, replica.namespace)] -= gpus
        for quota in quotas.of(replica.namespace):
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
                name=aliases[place][0].name,
                guaranteed=guarantee_of(quota, place),
                used=reserved[place],
                borrowed=max(0, used[place][quota] - guarantee_of(quota, place)),
                lent=lent.get(place, Counter())[quota],
            )
            for place in sorted(quota.guaranteed.keys() | reserved.keys(), key=lambda place: aliases[place][0].name)
        ]
        statuses[quota] = CapacityQuotaStatus(
            guaranteed=sum(row.guaranteed for row in rows),
            used=total.gpus - spare.gpus,
            borrowed=sum(row.borrowed for row in rows),
            lent=sum(row.lent for row in rows),
            rented=total.gpus - spare.gpus - reserved.total(),
            spare=spare.gpus,
            hourly_cost=None if total.unpriced_nodes else f"{max(0.0, total.hourly_cost - spare.hourly_cost):.2f}",
            reservations=rows,
        )
    return statuses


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
