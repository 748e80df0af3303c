"""What the quotas allow a team: how much more it may hold, and which of its work no other team may displace."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from earmark.planner.refusals import Reason, Refusal, plural
from earmark.planner.state.node import Node, Occupant
from earmark.planner.state.usage import Charge, Usage, place_of
from earmark.planner.supply.filters import Refused
from earmark.planner.supply.quotas import Quota, Team, guarantee_of
from earmark.planner.supply.supply import Supply

_SLACK = 1e-6


class QuotaRules:
    """The checks that work passes before a plan adds it. Their refusals name no other team."""

    def __init__(self, supply: Supply, usage: Usage) -> None:
        self._supply, self._usage, self._quotas = supply, usage, usage.quotas
        self._at_start: dict[Quota, tuple[int, float]] = {}

    def start(self) -> None:
        """Note what each team holds before the plan changes anything."""
        totals = ((quota, self._usage.total(quota)) for quota in self._quotas.all)
        self._at_start = {quota: (total.gpus, total.hourly_cost) for quota, total in totals}

    def hourly_cost_at_start(self, quota: Quota) -> float:
        return self._at_start[quota][1]

    def binds(self, namespace: str) -> bool:
        """Return whether `refusal` could refuse this namespace anything."""
        return bool(self._quotas.not_lending) or any(quota.is_limited for quota in self._quotas.of(namespace))

    def refusal(self, namespace: str, added: Charge, replaced: Charge | None = None) -> tuple[int, Refusal] | None:
        """Return why a team may not have more work, with the offerings that this rules out. None if it may.

        The totals must not count that work yet. Work that takes the place of other work gives what that is charged as
        `replaced`, or an empty charge if the totals no longer count it. It may keep a team as far over a limit as the
        plan found it.
        """
        credit = replaced or Charge()
        for quota in self._quotas.of(namespace):
            total, (gpus, cost) = self._usage.total(quota), self._at_start[quota] if replaced else (0, 0)
            if added.gpus and (needed := total.gpus + added.gpus - credit.gpus) > max(quota.max_gpus, gpus):
                return -1, gpu_limit_refusal(quota, total.gpus, needed)
            if quota.max_hourly_cost == math.inf:
                continue
            if added.unpriced_nodes:
                return self._unpriced(), _price_unknown(quota)
            hourly = total.hourly_cost + added.hourly_cost - credit.hourly_cost
            if added.hourly_cost and hourly > max(quota.max_hourly_cost, cost) + _SLACK:
                return ~self._supply.reserved, _cost_limit_refusal(quota, total.hourly_cost, hourly)
        for place, more in added.reserved.items():
            if more > credit.reserved[place] + self.open_to(namespace, place):
                return self._supply.by_reservation[place], self._not_lent(place)
        return None

    def open_to(self, namespace: str, place: str) -> float:
        """Return how many more GPUs a team may use in a reservation, given those that other teams do not lend."""
        if place not in self._quotas.not_lending or not (kept := self._usage.unlent()[place]):
            return math.inf
        usage, team = self._usage, self._quotas.team_in(place, namespace)
        unused = max(0, -usage.borrowed(place, team))
        kept -= unused if team in self._quotas.not_lending[place] else 0
        return max(unused, usage.idle_in(place) - kept) if kept else math.inf

    def closed_to(self, namespace: str, gpus: int) -> Refused:
        """Yield the offerings where a team may not have work of this many GPUs now, whatever room they have."""
        for place, kept in self._usage.unlent().items():
            if kept and gpus > self.open_to(namespace, place):
                yield self._supply.by_reservation.get(place, 0), self._not_lent(place)
        for quota in self._quotas.of(namespace):
            if quota.max_hourly_cost == 0:
                yield self._rented(), Refusal(Reason.QUOTA_COST_LIMIT, f"quota {quota.name} has limits.hourlyCost 0")
            elif quota.max_hourly_cost < math.inf and (unpriced := self._unpriced()):
                yield unpriced, _price_unknown(quota)

    def is_within_guarantee(self, occupant: Occupant, node: Node) -> bool:
        """Return whether an occupant is in a reservation where its team uses no more than it is guaranteed."""
        if (place := place_of(node)) is None or place not in self._quotas.owners:
            return False
        team = self._quotas.team_in(place, occupant.namespace)
        has_gpus = guarantee_of(team, place) and self._usage.gpus_on(node, occupant)
        return bool(has_gpus) and self._usage.borrowed(place, team) <= 0

    def entitled_to_return(
        self, removed: Mapping[Occupant, Counter[str]], for_namespaces: Iterable[str], *, are_removed: bool = True
    ) -> dict[Occupant, str]:
        """Return the work that another team's guarantee covers, each with the reservation that it must stay in.

        The `removed` work has been taken off its nodes, and comes with the GPUs that it had in each place. A guarantee
        does not protect a team's work from the team itself. Work that is only to be removed still counts in the totals.
        """
        entitled, returned, namespaces = dict[Occupant, str](), Counter[tuple[str, Team]](), set(for_namespaces)
        for occupant, held in () if are_removed else removed.items():
            for place, gpus in held.items():
                returned[place, self._quotas.team_in(place, occupant.namespace)] -= gpus
        for occupant, held in sorted(removed.items(), key=lambda item: -item[1].total()):
            for place, gpus in held.items():
                team = self._quotas.team_in(place, occupant.namespace)
                is_own = all(self._quotas.team_in(place, namespace) == team for namespace in namespaces)
                if gpus and not is_own and self._usage.borrowed(place, team) + returned[place, team] + gpus <= 0:
                    returned[place, team] += gpus
                    entitled[occupant] = place
        return entitled

    def reserved_gpus(self, occupant: Occupant, nodes: Sequence[Node]) -> Counter[str]:
        """Return the GPUs that an occupant of these nodes holds in each shared reservation."""
        held: Counter[str] = Counter()
        for node in nodes:
            if (place := place_of(node)) and place in self._quotas.owners and self._usage.is_counted(occupant, node):
                held[place] += self._usage.gpus_on(node, occupant)
        return held

    def unused_guarantees(self, namespace: str) -> Iterator[tuple[str, Quota, int]]:
        """Yield each place in which a namespace's team uses less than its guarantee, with the quota and the GPUs."""
        for quota in self._quotas.of(namespace):
            for place in quota.guaranteed:
                is_its_team = self._quotas.team_in(place, namespace) is quota
                if is_its_team and (unused := -self._usage.borrowed(place, quota)) > 0:
                    yield place, quota, unused

    def could_free(self, place: str, gpus: int) -> bool:
        """Return whether an owner might get this many GPUs. It cannot if other owners' guarantees have used them up."""
        used = self._usage.used_in(place)
        return gpus <= self._usage.idle_in(place) or any(used[team] > guarantee_of(team, place) for team in used)

    def _rented(self) -> int:
        return self._supply.everything & ~self._supply.costing_at_most(0)

    def _unpriced(self) -> int:
        return self._supply.unpriced & ~self._supply.reserved

    def _not_lent(self, place: str) -> Refusal:
        name = self._supply.aliases[place][0].name
        return Refusal(Reason.NOT_LENT, f"the idle GPUs of {name} are another team's; ask for a guarantee or a loan")


def gpu_limit_refusal(quota: Quota, used: int, needed: int) -> Refusal:
    """Describe a limit on GPUs that a team would exceed, by holding as many as it has `needed`."""
    holds = f"quota {quota.name} allows {plural(int(quota.max_gpus), 'GPU')} and the team holds {used}"
    return Refusal(Reason.QUOTA_GPU_LIMIT, f"{holds}; raise limits.gpus to {needed}, or scale other work down")


def _cost_limit_refusal(quota: Quota, used: float, needed: float) -> Refusal:
    holds = f"quota {quota.name} allows ${quota.max_hourly_cost:,.2f} an hour and the team rents for ${abs(used):,.2f}"
    cure = f"raise limits.hourlyCost to {math.ceil(needed * 100 - _SLACK) / 100:.2f} for one more"
    return Refusal(Reason.QUOTA_COST_LIMIT, f"{holds}; {cure}, or scale other work down")


def _price_unknown(quota: Quota) -> Refusal:
    detail = f"quota {quota.name} has limits.hourlyCost; an InstanceType can state the price"
    return Refusal(Reason.QUOTA_PRICE_UNKNOWN, detail)
