"""Anti-affinity and spread. Pods are given zones before packing, and kept apart on hosts during it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from earmark.api import labels
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.pod_topology import PodSelector, TopologyConstraint


class SelectorIndex:
    """Numbers each pod selector that a topology constraint uses, once for each topology key that it is used with."""

    def __init__(self, everyone: Iterable[PodNeeds], waiting: Iterable[PodNeeds]) -> None:
        """All constraints of the `waiting` pods count. Of a pod that stays put, only its anti-affinity does."""
        limits = [limit for needs in everyone for limit in needs.limits if limit.skew is None]
        limits += [limit for needs in waiting for limit in needs.limits]
        distinct = dict.fromkeys((limit.selector, limit.key) for limit in limits)
        self._numbers = {pair: number for number, pair in enumerate(distinct)}
        self._by_labels: dict[object, dict[str, tuple[int, ...]]] = {}
        self._by_needs: dict[PodNeeds, dict[str, tuple[int, ...]]] = {}
        self._caps: dict[PodNeeds, tuple[tuple[int, int], ...]] = {}
        self.keys = {key for _, key in self._numbers}

    def number(self, selector: PodSelector, key: str) -> int | None:
        return self._numbers.get((selector, key))

    def covering(self, needs: PodNeeds, key: str) -> tuple[int, ...]:
        """Return the numbers of the selectors that match such a pod, among those used with this topology key."""
        if (by_key := self._by_needs.get(needs)) is None:
            if (identity := (needs.constraints.namespace, *needs.labels.items())) not in self._by_labels:
                self._by_labels[identity] = self._match(needs)
            by_key = self._by_needs[needs] = self._by_labels[identity]
        return by_key.get(key, ())

    def _match(self, needs: PodNeeds) -> dict[str, tuple[int, ...]]:
        by_key: dict[str, tuple[int, ...]] = {}
        for (selector, key), number in self._numbers.items():
            if selector.covers(needs):
                by_key[key] = (*by_key.get(key, ()), number)
        return by_key

    def host_caps(self, needs: PodNeeds) -> tuple[tuple[int, int], ...]:
        """Return the most pods of each selector that such a pod's node may hold, the pod itself included.

        A new, empty node is always possible, so a spread over hosts allows as many as its skew.
        """
        if needs not in self._caps:
            own = self.covering(needs, labels.HOSTNAME)
            self._caps[needs] = tuple(
                (number, int(number in own) if limit.skew is None else limit.skew)
                for limit in needs.limits
                if limit.key == labels.HOSTNAME and (number := self.number(limit.selector, limit.key)) is not None
            )
        return self._caps[needs]


class Zones:
    """Counts each selector's pods by zone, and chooses zones for more pods within their constraints."""

    def __init__(self, selectors: SelectorIndex, present: Iterable[tuple[str, PodNeeds, int]]) -> None:
        self._selectors = selectors
        self._counts: Counter[tuple[int | None, str]] = Counter()
        self._excluded: set[tuple[int | None, str]] = set()
        """A selector and a zone, where a pod in that zone has anti-affinity to the selector's pods."""
        for zone, needs, count in present:
            self._add(zone, needs, count)

    def _zone_limits(self, needs: PodNeeds) -> list[tuple[int | None, TopologyConstraint]]:
        zonal = (limit for limit in needs.limits if limit.key == labels.ZONE)
        return [(self._selectors.number(limit.selector, limit.key), limit) for limit in zonal]

    def _add(self, zone: str, needs: PodNeeds, count: int = 1) -> None:
        for number in self._selectors.covering(needs, labels.ZONE):
            self._counts[number, zone] += count
        self._excluded.update((number, zone) for number, limit in self._zone_limits(needs) if limit.skew is None)

    def excluded(self, needs: PodNeeds) -> set[str]:
        """Return the zones that other pods' anti-affinity keeps such a pod out of."""
        own = self._selectors.covering(needs, labels.ZONE)
        return {zone for number, zone in self._excluded if number in own}

    def choose(
        self,
        needs: PodNeeds,
        usable: list[str],
        domains: Callable[[TopologyConstraint], set[str]],
        paid_for: Counter[str],
    ) -> Iterator[str]:
        """Yield a zone for one such pod after another, for as long as its constraints allow.

        `domains` gives the zones that count towards a constraint's skew. Room that is `paid_for` is used first.
        """
        own = self._selectors.covering(needs, labels.ZONE)
        limits = [(number, limit, domains(limit) | set(usable)) for number, limit in self._zone_limits(needs)]

        def allows(number: int | None, limit: TopologyConstraint, counted: set[str], zone: str) -> bool:
            if limit.skew is None:
                return not self._counts[number, zone]
            least = min(self._counts[number, other] for other in counted) if len(counted) >= limit.min_domains else 0
            return self._counts[number, zone] + (number in own) - least <= limit.skew

        while True:
            excluded = self.excluded(needs) if self._excluded else ()
            options = [zone for zone in usable if zone not in excluded and all(allows(*rule, zone) for rule in limits)]
            if not options:
                return
            chosen = min(options, key=lambda zone: (paid_for[zone] <= 0, self._counts[limits[0][0], zone]))
            paid_for[chosen] -= 1
            self._add(chosen, needs)
            yield chosen
