"""Anti-affinity and spread. Pods are dealt to zones before packing, and kept apart on hosts during it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from earmark.api import labels
from earmark.planner.demand.pod_needs import PodNeeds, PodSelector, TopologyConstraint


class SelectorIndex:
    """Numbers the topics that some limit is about."""

    def __init__(self, everyone: Iterable[PodNeeds], waiting: Iterable[PodNeeds]) -> None:
        """Of a pod that stays put, only its anti-affinity still matters."""
        limits = [limit for each in everyone for limit in each.limits if limit.skew is None]
        limits += [limit for each in waiting for limit in each.limits]
        self._numbers = {each: number for number, each in enumerate(dict.fromkeys((e.selector, e.key) for e in limits))}
        self._covering: dict[object, dict[str, tuple[int, ...]]] = {}
        self._known: dict[PodNeeds, dict[str, tuple[int, ...]]] = {}
        self._caps: dict[PodNeeds, tuple[tuple[int, int], ...]] = {}
        self.keys = {key for _, key in self._numbers}

    def number(self, selector: PodSelector, key: str) -> int | None:
        return self._numbers.get((selector, key))

    def covering(self, needs: PodNeeds, key: str) -> tuple[int, ...]:
        """The topics that the pod counts towards."""
        if (found := self._known.get(needs)) is None:
            if (marks := (needs.rules.namespace, *needs.labels.items())) not in self._covering:
                matched = [(key, number) for (selector, key), number in self._numbers.items() if selector.covers(needs)]
                self._covering[marks] = {each: tuple(n for k, n in matched if k == each) for each in self.keys}
            found = self._known[needs] = self._covering[marks]
        return found.get(key, ())

    def host_caps(self, needs: PodNeeds) -> tuple[tuple[int, int], ...]:
        """The most pods of each topic that its node may hold, itself included. A new, empty node is always possible."""
        if needs not in self._caps:
            own = self.covering(needs, labels.HOSTNAME)
            numbered = ((self.number(e.selector, e.key), e.skew) for e in needs.limits if e.key == labels.HOSTNAME)
            self._caps[needs] = tuple(
                (n, int(n in own) if skew is None else skew) for n, skew in numbered if n is not None
            )
        return self._caps[needs]


class Zones:
    def __init__(self, selectors: SelectorIndex, present: Iterable[tuple[str, PodNeeds, int]]) -> None:
        self._selectors = selectors
        self._counts: Counter[tuple[int | None, str]] = Counter()
        self._shunned: set[tuple[int | None, str]] = set()
        for zone, needs, count in present:
            self._add(zone, needs, count)

    def _limits(self, needs: PodNeeds) -> list[tuple[int | None, TopologyConstraint]]:
        return [
            (self._selectors.number(each.selector, each.key), each) for each in needs.limits if each.key == labels.ZONE
        ]

    def _add(self, zone: str, needs: PodNeeds, count: int = 1) -> None:
        for number in self._selectors.covering(needs, labels.ZONE):
            self._counts[number, zone] += count
        self._shunned.update((number, zone) for number, limit in self._limits(needs) if limit.skew is None)

    def shunning(self, needs: PodNeeds) -> set[str]:
        """The zones that other pods' anti-affinity keeps it out of."""
        own = self._selectors.covering(needs, labels.ZONE)
        return {zone for number, zone in self._shunned if number in own}

    def deal(
        self,
        needs: PodNeeds,
        usable: list[str],
        domains: Callable[[TopologyConstraint], set[str]],
        paid_for: Counter[str],
    ) -> Iterator[str]:
        """A zone for one pod after another, for as long as the limits allow. Room that is paid for is used first."""
        own = self._selectors.covering(needs, labels.ZONE)
        limits = [(number, limit, domains(limit) | set(usable)) for number, limit in self._limits(needs)]

        def allows(number: int | None, limit: TopologyConstraint, counted: set[str], zone: str) -> bool:
            if limit.skew is None:
                return not self._counts[number, zone]
            least = min(self._counts[number, each] for each in counted) if len(counted) >= limit.min_domains else 0
            return self._counts[number, zone] + (number in own) - least <= limit.skew

        while True:
            shunned = self.shunning(needs) if self._shunned else ()
            options = [zone for zone in usable if zone not in shunned and all(allows(*each, zone) for each in limits)]
            if not options:
                return
            zone = min(options, key=lambda each: (paid_for[each] <= 0, self._counts[limits[0][0], each]))
            paid_for[zone] -= 1
            self._add(zone, needs)
            yield zone
