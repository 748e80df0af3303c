"""What the quotas mean for one team and its work. Nothing here names another team's quota, namespace or work."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from earmark.api.base import Json
from earmark.api.capacity_quota import CapacityQuotaStatus
from earmark.api.reasons import ConditionReason, Problem
from earmark.planner.demand.deployments import Demand
from earmark.planner.output.evictions import GAVE_WAY, pending_evictions
from earmark.planner.output.quota_problems import quota_problems
from earmark.planner.output.quotas import needed_gpus, priority_cap, quota_row, quota_statuses
from earmark.planner.output.report import unplaced
from earmark.planner.plan import Plan
from earmark.planner.refusals import Reason, Refusal, plural
from earmark.planner.state.node import Node
from earmark.planner.state.usage import place_of
from earmark.planner.supply.quotas import Quota, Team, guarantee_of
from earmark.planner.supply.reservations import stamp


class TeamView:
    """One namespace's quotas in a plan, and its team's share of each reservation."""

    def __init__(self, plan: Plan, namespace: str) -> None:
        self._plan, self._namespace, self._quotas = plan, namespace, plan.snapshot.quotas

    @cached_property
    def _used(self) -> Mapping[str, Counter[Team]]:
        return needed_gpus(self._plan)

    def describe(self, priority: int | None) -> tuple[Json, list[str]]:
        """Return the quotas and the ceiling that apply to work which asks for this priority, as data and sentences."""
        if not self._quotas:
            return {}, []
        own = self._quotas.of(self._namespace)
        cap = None if priority is None else priority_cap(self._quotas, self._namespace, priority)
        statuses, problems = _figures(self._plan), quota_problems(self._plan)
        lines = [] if own else [f"Namespace {self._namespace} is in no quota, so it has no guarantee and no limit."]
        for quota in own:
            lines.append(f"Quota {quota.name}: {_holdings(quota, statuses[quota])}")
            lines += _details(statuses[quota], problems[quota].values())
        if cap:
            lines.append(
                f"Its priority of {priority} counts as {cap['countsAs']}, the maxPriority of quota {cap['quota']}."
            )
        return {"quotas": [quota_row(quota.source, statuses[quota]) for quota in own], "cappedPriority": cap}, lines

    def share_of(self, nodes: Iterable[Node]) -> Json | None:
        """Say whether GPUs on these nodes are guaranteed or borrowed. None if none is in a shared reservation.

        A guarantee covers an amount and no particular replica. So above it, any of the team's work may have to move.
        """
        places = sorted({place for node in nodes if (place := place_of(node)) and place in self._quotas.owners})
        shares = [self._share_in(place) for place in places]
        return max(shares, key=lambda share: share["borrowed"], default=None)

    def _share_in(self, place: str) -> Json:
        team = self._quotas.team_in(place, self._namespace)
        guaranteed, used = guarantee_of(team, place), self._used[place][team]
        if borrowed := max(0, used - guaranteed):
            state, message = "Borrowed", "borrowed: it gives way when a team with a guarantee there needs the GPUs"
        else:
            state, message = "Guaranteed", f"within its team's guarantee of {plural(guaranteed, 'GPU')}"
        if borrowed and guaranteed:
            state = "PartlyBorrowed"
            message = (
                f"partly borrowed: {borrowed} of its team's {used} GPUs there can be taken back, from any of its work"
            )
        name = self._plan.snapshot.supply.aliases[place][0].name
        return {"reservation": name, "state": state, "borrowed": borrowed, "message": message}


def is_from_control_plane(plan: Plan) -> bool:
    """Return whether a plan is of a running fleet, and was made without the ordinary pods that its controller sees."""
    return not (plan.snapshot.to_the_end or plan.snapshot.cluster_pods)


def reported_wait(plan: Plan, demand: Demand) -> str | None:
    """Return the controller's word that a deployment waits for GPUs. A plan without the pods there would rent."""
    conditions = demand.source.status.conditions if is_from_control_plane(plan) else ()
    current = (condition for condition in conditions if condition.observed_generation == demand.source.generation)
    return next((one.message for one in current if one.reason == ConditionReason.WAITING_FOR_GPUS), None)


def giving_way(plan: Plan, demand: Demand) -> Iterator[str]:
    """Yield what a deployment loses to other work in this plan."""
    lost = (why for old, why in plan.removed.items() if old.deployment_key == demand.key and why.reason in GAVE_WAY)
    for why, count in Counter(lost).items():
        yield f"It gives up the GPUs of {plural(count, 'running replica')}: {why}."


def being_freed(plan: Plan, namespace: str, place: str, gpus: int) -> Refusal | None:
    """Return by when borrowers will have left a reservation where a team's guarantee covers this many more GPUs."""
    guarantees = plan.state.quota_rules.unused_guarantees(namespace)
    if not any(there == place and unused >= gpus > 0 for there, _, unused in guarantees):
        return None
    evictions = (eviction for group in plan.groups if group.reservation_id == place for eviction in group.evictions)
    latest = max((eviction.deadline for eviction in evictions if eviction.reason == "Reclaimed"), default=None)
    return Refusal(Reason.BEING_FREED, f"by {stamp(latest)} at the latest") if latest else None


def explain_quota(plan: Plan, quota: Quota) -> Json:
    """Say what a team holds, what is wrong with its quota, and which of its work waits or has to leave."""
    status, namespaces = _figures(plan)[quota], set(quota.source.spec.namespaces)
    waiting = [entry for entry in unplaced(plan) if entry["namespace"] in namespaces]
    leaving = [entry for entry in pending_evictions(plan) if entry["namespace"] in namespaces]
    return {
        "summary": _holdings(quota, status),
        "details": list(_details(status, quota_problems(plan)[quota].values())),
        "quota": quota_row(quota.source, status),
        "waiting": waiting,
        "pendingEvictions": leaving,
    }


def guarantees_on(plan: Plan, place: str) -> Iterator[str]:
    """Yield a line for each owner of a reservation. This alone names them all, and is for the platform team."""
    owners = plan.snapshot.quotas.owners.get(place, ())
    used = needed_gpus(plan)[place] if owners else Counter()
    for owner in owners:
        lends = "" if owner.source.spec.lend else ", and does not lend the rest"
        yield f"quota {owner.name} is guaranteed {plural(owner.guaranteed[place], 'GPU')} and uses {used[owner]}{lends}"


def _figures(plan: Plan) -> dict[Quota, CapacityQuotaStatus]:
    """Return each quota's figures. Those that a controller has written are better than a plan's that lacks the pods."""
    written = (quota for quota in plan.snapshot.quotas.all if quota.source.status.used is not None)
    return quota_statuses(plan) | {quota: quota.source.status for quota in written if is_from_control_plane(plan)}


def _holdings(quota: Quota, status: CapacityQuotaStatus) -> str:
    gpus = "" if quota.max_gpus == math.inf else f" of the {quota.max_gpus} allowed"
    cost = "an unknown amount" if status.hourly_cost is None else f"${float(status.hourly_cost):,.2f}"
    limit = "" if quota.max_hourly_cost == math.inf else f" of the ${quota.max_hourly_cost:,.2f} allowed"
    return f"The team holds {plural(status.used or 0, 'GPU')}{gpus}, and rents for {cost} an hour{limit}."


def _details(status: CapacityQuotaStatus, problems: Iterable[Problem | None]) -> Iterator[str]:
    for row in status.reservations or ():
        shared = f"borrows {row.borrowed} and lends {row.lent}"
        yield f"In {row.name} it is guaranteed {plural(row.guaranteed, 'GPU')}, uses {row.used}, {shared}."
    yield from (f"{problem.reason}: {problem.message}." for problem in problems if problem)
