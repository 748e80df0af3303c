"""What is wrong with each CapacityQuota in a plan: guarantees that cannot be met or will end, and limits exceeded."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from earmark.api.capacity_quota import CapacityQuota, CapacityQuotaStatus
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.reasons import ConditionReason, Problem
from earmark.planner.output.quotas import quota_statuses
from earmark.planner.plan import Plan
from earmark.planner.refusals import Reason, Refusal, first_few, plural
from earmark.planner.supply.gpus import gpus_of_slot
from earmark.planner.supply.offerings import Pool
from earmark.planner.supply.quotas import Quota
from earmark.planner.supply.reservations import drains_at, has_ended, namespaces_allowed, phase_of, stamp

GUARANTEES_MET = "GuaranteesMet"
GUARANTEES_LAST = "GuaranteesLast"
WITHIN_LIMITS = "WithinLimits"
NAMESPACES_EXCLUSIVE = "NamespacesExclusive"
LENDING_ENFORCED = "LendingEnforced"
CONDITION_TYPES = (GUARANTEES_MET, WITHIN_LIMITS, GUARANTEES_LAST, NAMESPACES_EXCLUSIVE, LENDING_ENFORCED)
NOTICES = frozenset({GUARANTEES_LAST, NAMESPACES_EXCLUSIVE, LENDING_ENFORCED})
"""The condition types that leave a quota `Ready`, because it does today all that it says."""

_NAMES_SHOWN = 3
_GUARANTEE_ELSEWHERE = "Move the guarantee to another reservation, or remove it"
_WHY_CLOSED = {
    Reason.RESERVATION_DELETED: (ConditionReason.NOT_FOUND, _GUARANTEE_ELSEWHERE),
    Reason.RESERVATION_NOT_FOUND: (ConditionReason.NOT_FOUND, "Check the CapacityReservation's id and region"),
    Reason.RESERVATION_UNUSABLE: (ConditionReason.UNUSABLE, _GUARANTEE_ELSEWHERE),
    Reason.RESERVATION_NOT_READ: (ConditionReason.UNKNOWN, "See the CapacityReservation's conditions"),
    Reason.RESERVATION_ENDED: (ConditionReason.ENDED, f"It outlives the reservation. {_GUARANTEE_ELSEWHERE}"),
    Reason.RESERVATION_DRAINING: (ConditionReason.DRAINING, f"It outlives the reservation. {_GUARANTEE_ELSEWHERE}"),
    Reason.RESERVATION_NOT_STARTED: (ConditionReason.SCHEDULED, "It applies once the reservation starts"),
}


def quota_problems(plan: Plan) -> dict[Quota, dict[str, Problem | None]]:
    """Return each quota's conditions by type, with None for one that holds. No message names another team.

    A type that says nothing about a quota, such as `WithinLimits` where there are no limits, is left out.
    """
    return {
        quota: {type: _joined(problems) for type, problems in by_type.items()}
        for quota, by_type in _problems_by_type(plan).items()
    }


def quota_warnings(plan: Plan) -> Iterator[str]:
    """Yield each problem once, with all the quotas that have it. This is the platform team's view."""
    having: dict[Problem, list[str]] = {}
    for quota, by_type in _problems_by_type(plan).items():
        for problems in by_type.values():
            for problem in problems:
                having.setdefault(problem, []).append(quota.name)
    for problem, names in having.items():
        yield f"quota{'s' * (len(names) > 1)} {', '.join(names)}: {problem.reason}: {problem.message}"
    for stored in plan.snapshot.unreadable:
        if stored.kind is CapacityQuota:
            yield f"quota {stored.name} is invalid, so its guarantees and limits are not applied"


def _problems_by_type(plan: Plan) -> dict[Quota, dict[str, list[Problem]]]:
    checks = _Checks(plan)
    return {quota: checks.of(quota, status) for quota, status in quota_statuses(plan).items()}


def _joined(problems: list[Problem]) -> Problem | None:
    """Return one problem that says them all. A wait for a start is its reason only if there is no other."""
    ordered = sorted(problems, key=lambda problem: problem.reason is ConditionReason.SCHEDULED)
    return Problem(ordered[0].reason, ". ".join(problem.message for problem in ordered)) if ordered else None


class _Checks:
    """The checks of one plan's quotas. What concerns a whole reservation is worked out once."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._supply, self._quotas = plan, plan.snapshot.supply, plan.snapshot.quotas
        self._guaranteed = {
            place: sum(owner.guaranteed[place] for owner in owners) for place, owners in self._quotas.owners.items()
        }
        self._pools = {
            place: frozenset(offering.pool for offering in self._supply.among(mask))
            for place in self._guaranteed
            if (mask := self._supply.by_reservation.get(place))
        }
        self._gpus_per_node = {place: gpus_of_slot(self._supply, place) for place in self._pools}
        self._nodes_needed: Counter[frozenset[Pool]] = Counter()
        """For the guarantees of all the reservations that exactly these pools select."""
        for place, pools in self._pools.items():
            if self._gpus_per_node[place] and not self._refusal(self._supply.aliases[place][0]):
                self._nodes_needed[pools] += self._slots_guaranteed(place)

    def of(self, quota: Quota, status: CapacityQuotaStatus) -> dict[str, list[Problem]]:
        spec, problems = quota.source.spec, dict[str, list[Problem]]()
        if stated := {guarantee.reservation: guarantee.gpus for guarantee in spec.guaranteed or () if guarantee.gpus}:
            found = [self._supply.reservations[name] for name in stated if name in self._supply.reservations]
            problems[GUARANTEES_MET] = [
                *(self._missing(name, gpus) for name, gpus in stated.items() if name not in self._supply.reservations),
                *(problem for reservation in found for problem in self._unmet(quota, reservation)),
                *_above_limit(quota, sum(stated.values())),
            ]
            problems[GUARANTEES_LAST] = [problem for reservation in found for problem in self._ending(reservation)]
            if not spec.lend:
                problems[LENDING_ENFORCED] = [problem for reservation in found for problem in self._open(reservation)]
        if quota.is_limited:
            problems[WITHIN_LIMITS] = list(_over_limits(quota, status))
        problems[NAMESPACES_EXCLUSIVE] = list(self._listed_twice(quota))
        return problems

    # Guarantees that cannot be met now

    def _missing(self, name: str, gpus: int) -> Problem:
        gives_nothing = f"so the guarantee of {plural(gpus, 'GPU')} gives nothing"
        if any(stored.kind is CapacityReservation and stored.name == name for stored in self._supply.unreadable):
            return Problem(ConditionReason.INVALID, f"CapacityReservation {name} is invalid, {gives_nothing}. Mend it")
        message = f"there is no CapacityReservation {name}, {gives_nothing}. Create it, or mend spec.guaranteed"
        return Problem(ConditionReason.NOT_FOUND, message)

    def _unmet(self, quota: Quota, reservation: CapacityReservation) -> Iterator[Problem]:
        name, place = reservation.name, reservation.place
        gives_nothing = f"so the guarantee of {plural(quota.guaranteed[place], 'GPU')} gives nothing"
        if refusal := self._refusal(reservation):
            reason, cure = _WHY_CLOSED[refusal.reason]
            yield Problem(reason, f"{refusal}, {gives_nothing} now. {cure}")
            if reason is not ConditionReason.SCHEDULED:
                return
        if reservation.deleting:
            yield Problem(ConditionReason.DELETING, f"reservation {name} is being deleted. {_GUARANTEE_ELSEWHERE}")
        allowed = namespaces_allowed(self._supply.aliases[place])
        if allowed is not None and allowed.isdisjoint(quota.source.spec.namespaces):
            message = f"the access list of reservation {name} has none of the team's namespaces, {gives_nothing}"
            yield Problem(ConditionReason.NO_ACCESS, f"{message}. Add them to its spec.access.namespaces")
        if place not in self._pools:
            message = f"no pool can use reservation {name}, {gives_nothing}"
            yield Problem(ConditionReason.UNUSABLE, f"{message}. `earmark explain reservation/{name}` says why")
        elif not self._gpus_per_node[place]:
            message = f"the machines of reservation {name} have no GPUs that Earmark knows of, {gives_nothing}"
            yield Problem(ConditionReason.UNUSABLE, f"{message}. List them in the pool's class or an InstanceType")
        elif self._plan.state.ceilings[place] == math.inf:
            message = f"reservation {name} has no status.total, so nothing shows that it has the"
            message += f" {plural(self._guaranteed[place], 'GPU')} guaranteed in it. State its size"
            yield Problem(ConditionReason.UNKNOWN, message)
        else:
            yield from self._overcommitted(reservation)

    def _overcommitted(self, reservation: CapacityReservation) -> Iterator[Problem]:
        place, total = reservation.place, reservation.status.total
        guaranteed, per_node, pools = self._guaranteed[place], self._gpus_per_node[place], self._pools[place]
        usable, most_nodes = int(self._plan.state.ceilings[place]) * per_node, sum(pool.maximum for pool in pools)
        lower = f"Lower them by {guaranteed - usable}"
        if total is not None and guaranteed > total * per_node == usable:
            but = f"exceed the {usable} that it has. {lower}"
        elif guaranteed > usable:
            of_all = "" if total is None else f" of its {total * per_node}"
            but = f"exceed the {usable}{of_all} that other machines leave free. {lower}, or stop those machines"
        elif (needed := self._nodes_needed[pools]) > most_nodes or self._slots_guaranteed(place) > most_nodes:
            own = self._slots_guaranteed(place)
            with_others = f" ({needed} with those on other reservations)" if needed > own else ""
            names = first_few(sorted(pool.name for pool in pools), _NAMES_SHOWN)
            but = f"need {plural(own, 'node')}{with_others}, and the pools that select it ({names}) may have"
            but += f" {most_nodes}. Raise maxNodeCount by {max(needed, own) - most_nodes}, or lower them"
        else:
            return
        message = f"the guarantees on reservation {reservation.name}, {plural(guaranteed, 'GPU')} in all, {but}"
        yield Problem(ConditionReason.OVERCOMMITTED, f"{message}. Until then, owners are served in the order they ask")

    def _refusal(self, reservation: CapacityReservation) -> Refusal | None:
        snapshot = self._plan.snapshot
        return phase_of(reservation, self._plan.now, snapshot.settings.drain_lead, what_if=snapshot.by_dates)[1]

    def _slots_guaranteed(self, place: str) -> int:
        return math.ceil(min(self._guaranteed[place] / self._gpus_per_node[place], self._plan.state.ceilings[place]))

    # Notices

    def _ending(self, reservation: CapacityReservation) -> Iterator[Problem]:
        """Yield when a guarantee stops. The message has no time that is counted from now, so it is written once."""
        name, status = reservation.name, reservation.status
        drains = drains_at(reservation, self._plan.snapshot.settings.drain_lead)
        if has_ended(status, self._plan.now):
            when = "has ended" + (f" at {stamp(status.end_time)}" if status.end_time else "")
        elif end := status.end_time or status.reclaim_time:
            when = f"ends at {stamp(end)}" + (f" and is drained from {stamp(drains)}" if drains else "")
        elif status.interruptible:
            when = "can be taken back by its owner at any time"
        else:
            return
        message = f"a guarantee outlives reservation {name}, which {when}"
        yield Problem(ConditionReason.RESERVATION_ENDS, f"{message}. For the time after, guarantee GPUs in another")

    def _open(self, reservation: CapacityReservation) -> Iterator[Problem]:
        """Yield a problem if the cloud would put on-demand machines, which are any team's, into the idle slots."""
        spec, status = reservation.spec, reservation.status
        if status.instance_match_criteria != "open" or spec.is_block or has_ended(status, self._plan.now):
            return
        by_zone = self._consuming_clusters.get((spec.region, status.instance_type), {})
        zones = (reservation.zone, None) if reservation.zone else by_zone
        if clusters := sorted({cluster for zone in zones for cluster in by_zone.get(zone, ())}):
            message = (
                f"matching is open on reservation {reservation.name}, so despite lend: false the cloud gives its idle"
                f" slots to other teams' on-demand machines. Set openReservations: Ignore on"
                f" {first_few(clusters, _NAMES_SHOWN)}, or make the reservation targeted"
            )
            yield Problem(ConditionReason.OPEN_MATCHING, message)

    @cached_property
    def _consuming_clusters(self) -> dict[tuple[str | None, str | None], dict[str | None, set[str]]]:
        """The clusters whose on-demand machines may land in open reservations, by region and type, and by zone."""
        found: dict[tuple[str | None, str | None], dict[str | None, set[str]]] = {}
        for offering in self._supply.among(self._supply.by_capacity_type.get("on-demand", 0)):
            if (spec := offering.pool.cluster.spec).open_reservations == "Consume":
                by_zone = found.setdefault((spec.cluster.region, offering.instance_type), {})
                by_zone.setdefault(offering.zone, set()).add(offering.cluster)
        return found

    def _listed_twice(self, quota: Quota) -> Iterator[Problem]:
        for namespace in quota.source.spec.namespaces:
            if (count := len(self._quotas.of(namespace))) > 1:
                message = f"namespace {namespace} is in {count} quotas, and is bound by the limits of them all"
                yield Problem(ConditionReason.NAMESPACE_IN_SEVERAL_QUOTAS, f"{message}. List it in one")


def _above_limit(quota: Quota, guaranteed: int) -> Iterator[Problem]:
    if guaranteed > quota.max_gpus:
        message = f"the team is guaranteed {plural(guaranteed, 'GPU')}, and limits.gpus lets it hold {quota.max_gpus}"
        cure = f"Raise limits.gpus to {guaranteed}, or lower the guarantees"
        yield Problem(ConditionReason.GUARANTEE_ABOVE_LIMIT, f"{message}. {cure}")


def _over_limits(quota: Quota, status: CapacityQuotaStatus) -> Iterator[Problem]:
    cure = "Nothing is stopped for a limit. Scale work down, or raise the limit"
    if (used := status.used or 0) > quota.max_gpus:
        message = f"the team holds {plural(used, 'GPU')}, and limits.gpus is {quota.max_gpus}"
        yield Problem(ConditionReason.OVER_LIMIT, f"{message}. {cure}")
    if quota.max_hourly_cost == math.inf:
        return
    if status.hourly_cost is None:
        message = "the team rents a node whose price is unknown, so its cost cannot be held against limits.hourlyCost"
        yield Problem(ConditionReason.UNKNOWN, f"{message}. State the price in an InstanceType")
    elif (cost := float(status.hourly_cost)) > round(quota.max_hourly_cost, 2):
        message = f"the team rents for ${cost:,.2f} an hour, and limits.hourlyCost is ${quota.max_hourly_cost:,.2f}"
        yield Problem(ConditionReason.OVER_LIMIT, f"{message}. {cure}")
