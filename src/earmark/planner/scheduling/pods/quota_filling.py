"""Fills a node with as many pods as the quotas allow, and has teams take turns in a shared reservation."""

import copy
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence

from earmark.planner.scheduling.pods.allowance import Allowance, Terms
from earmark.planner.scheduling.pods.filling import Filler, Host, Kind, Load
from earmark.planner.supply.offerings import Offering
from earmark.planner.supply.quotas import Team, guarantee_of

_SLACK = 1e-6


class QuotaFiller:
    """Takes the place of `Filler.fill` for pods that quotas apply to."""

    def __init__(self, filler: Filler, allowance: Allowance) -> None:
        self.filler, self.allowance, self._state = filler, allowance, allowance.cluster.state
        self.added = {kind: allowance.added_by(kind.with_companions(kind.pods[:1])) for kind in filler.kinds}
        """What one pod or bundle of each kind adds."""
        by_added: dict[object, int] = {}
        for kind, added in self.added.items():
            key = frozenset(added.items())
            by_added[key] = by_added.get(key, 0) | kind.bit
        self.alike = {kind: by_added[frozenset(added.items())] for kind, added in self.added.items()}
        """For each kind: those that the quotas cannot tell from it."""
        self._with_gpus = sum(kind.bit for kind, added in self.added.items() if added.total())
        self._refused: dict[Terms, int] = {}
        """The kinds of which not even one pod is allowed. A team's total only grows while a batch is placed."""
        self._over_gpu_limit = 0
        self._tiers: dict[str, list[_Tier]] = {}

    def offerings(self, kind: Kind) -> int:
        """Return the offerings of which a new node may be added for a pod of this kind."""
        return self.allowance.offerings(self.added[kind])

    def allows(self, offering: Offering, load: Load) -> bool:
        """Return whether a load may have a new node."""
        added: Counter[str] = Counter()
        for kind, count in load.kinds:
            added.update({namespace: count * gpus for namespace, gpus in self.added[kind].items()})
        return bool(added) and self.allowance.allows(self.allowance.terms_of(offering), added, added)

    def takes_turns(self, place: str | None) -> bool:
        """Return whether the next load in a reservation depends on what each team has borrowed by then."""
        if place is None or place not in self._state.quotas.owners or self.allowance.only_guaranteed:
            return False
        return any(len(tier.by_team) > 1 for tier in self._tiers_in(place))

    def fill(self, room: Sequence[int], kinds: int, host: Host, terms: Terms) -> Load:
        """Return the pods that a room takes. Teams take turns, unless that would leave dearer pods to be rented for."""
        kinds &= self.filler.remaining & ~(self._over_gpu_limit | self._refused.get(terms._replace(borrowable=0), 0))
        draft = _Draft(self, room, kinds, host, terms)
        if not (terms.place and self.takes_turns(terms.place)):
            return draft.in_order(-1).load
        dearest_first = None
        for tier in self._tiers_in(terms.place):
            if tier.can_rent and not dearest_first and draft.fitting(tier.kinds & self._with_gpus):
                dearest_first = draft.copy().in_order(-1)
            self._in_turns(draft, tier, terms.place)
            draft.in_order(tier.kinds)
        if dearest_first and self._saved_by(dearest_first) > self._saved_by(draft) + _SLACK:
            return dearest_first.load
        return draft.load

    def refuse(self, kind: Kind, terms: Terms) -> None:
        """Remember a kind that a node did not take, if it would not be allowed there even alone."""
        added = self.added[kind]
        if any(gpus > self.allowance.within_gpu_limit(namespace) for namespace, gpus in added.items() if gpus):
            self._over_gpu_limit |= self.alike[kind]
        elif not self.allowance.allows(terms, added, added):
            key = terms._replace(borrowable=0)
            self._refused[key] = self._refused.get(key, 0) | self.alike[kind]

    def _saved_by(self, draft: "_Draft") -> float:
        return sum(count * kind.value for kind, count in draft.counts.items() if kind.bit & self._with_gpus)

    def _in_turns(self, draft: "_Draft", tier: "_Tier", place: str) -> None:
        """Add one pod after another, each time for the team that has borrowed least."""
        if not (fitting := draft.fitting(tier.kinds & self._with_gpus)):
            return
        used = self._state.usage.used_in(place).copy()
        for namespace, gpus in draft.added.items():
            used[self._state.quotas.team_in(place, namespace)] += gpus
        queue = [
            (used.get(team, 0) - guarantee_of(team, place), position, kinds)
            for position, (team, kinds) in enumerate(tier.by_team.items())
            if kinds & fitting
        ]
        heapq.heapify(queue)
        while queue and draft.fitting(tier.kinds & self._with_gpus):
            borrowed, position, kinds = heapq.heappop(queue)
            if kinds := draft.fitting(kinds):
                kind = self.filler.first(kinds)
                heapq.heappush(queue, (borrowed + draft.add(kind, 1) * self.added[kind].total(), position, kinds))

    def _tiers_in(self, place: str) -> list["_Tier"]:
        """Group the kinds by their claim to a reservation: first those with the fewest other places to go."""
        if place not in self._tiers:
            state, tiers = self._state, dict[tuple[bool, int], _Tier]()
            by_reservation = state.supply.by_reservation
            idle = [by_reservation[other] for other in state.supply.aliases if state.usage.idle_in(other) > 0]
            rentable = state.growable & ~state.supply.reserved
            for kind in self.filler.kinds:
                rank = bool(kind.offerings & rentable), sum(bool(kind.offerings & mask) for mask in idle)
                tier = tiers.setdefault(rank, _Tier(can_rent=rank[0]))
                tier.kinds |= kind.bit
                if kind.bit & self._with_gpus:
                    team = state.quotas.team_in(place, kind.needs.constraints.namespace)
                    tier.by_team[team] = tier.by_team.get(team, 0) | kind.bit
            self._tiers[place] = [tiers[rank] for rank in sorted(tiers)]
        return self._tiers[place]


class _Tier:
    """Kinds of pod with an equal claim to a reservation."""

    def __init__(self, *, can_rent: bool) -> None:
        self.can_rent, self.kinds = can_rent, 0
        self.by_team: dict[Team, int] = {}
        """Those of them that ask for GPUs."""


class _Draft:
    """One node's load while it is being chosen."""

    def __init__(self, quotas: QuotaFiller, room: Sequence[int], kinds: int, host: Host, terms: Terms) -> None:
        self._quotas, self._filler, self._host, self._terms = quotas, quotas.filler, host, terms
        self._room, self._left = room, list(room)
        self._kinds = kinds & ~self._filler.blocked(host, {*host.counts, *host.caps})
        """Those of which it may yet take more."""
        self.added: dict[str, int] = {}
        self.counts: Counter[Kind] = Counter()

    @property
    def load(self) -> Load:
        offerings = -1
        for kind in self.counts:
            offerings &= kind.offerings
        size = [had - free for had, free in zip(self._room, self._left, strict=True)]
        value = sum(count * kind.value for kind, count in self.counts.items())
        return Load(list(self.counts.items()), size, value, offerings)

    def copy(self) -> "_Draft":
        other = copy.copy(self)
        other.counts, other._host = self.counts.copy(), Host(dict(self._host.counts), dict(self._host.caps))
        return other

    def fitting(self, kinds: int) -> int:
        return self._filler.fitting(kinds & self._kinds, self._left)

    def in_order(self, kinds: int) -> "_Draft":
        """Add as many pods of each of these kinds in turn as may be added."""
        while kinds := self.fitting(kinds):
            kind = self._filler.first(kinds)
            self.add(kind, len(kind.pods))
            kinds ^= kind.bit
        return self

    def add(self, kind: Kind, most: int) -> int:
        """Add up to so many pods of a kind that fits, and return how many."""
        fit = (free // need for free, need in zip(self._left, kind.size, strict=True) if need)
        wanted = self._host.admits(kind, min(most, len(kind.pods) - self.counts[kind], *fit))
        if wanted <= 0:
            self._kinds &= ~kind.bit
            return 0
        count, added = next(self._allowed(kind, wanted), (0, self.added))
        if count < wanted:
            self._kinds &= ~self._quotas.alike[kind]
        if not count:
            self._quotas.refuse(kind, self._terms)
            return 0
        self.counts[kind] += count
        self.added = added
        self._left = [free - count * need for free, need in zip(self._left, kind.size, strict=True)]
        if kind.covered_by or kind.caps:
            self._host.add(kind.covered_by, kind.caps, count)
            self._kinds &= ~self._filler.blocked(self._host, (*kind.covered_by, *(rule for rule, _ in kind.caps)))
        return count

    def _allowed(self, kind: Kind, most: int) -> Iterator[tuple[int, dict[str, int]]]:
        """Yield each number of more pods that the quotas allow, the highest first, with what the load then adds."""
        one = self._quotas.added[kind]
        for count in range(most, 0, -1) if one.total() else (most,):
            added = self.added | {name: self.added.get(name, 0) + count * gpus for name, gpus in one.items()}
            if self._quotas.allowance.allows(self._terms, added, one):
                yield count, added
