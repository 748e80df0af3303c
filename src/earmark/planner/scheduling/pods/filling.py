"""Fills one node from many kinds of pod. Sets of kinds are bit masks, so a step costs little however many there are."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.supply.machines import Size


@dataclass(eq=False, slots=True)
class Kind:
    """Equal pods that are bound for the same zones."""

    needs: PodNeeds
    pods: list[Pod]
    size: Size
    value: float
    offerings: int
    nodes: int
    covered_by: tuple[int, ...]
    caps: tuple[tuple[int, int], ...]
    bit: int = 0


class Load(NamedTuple):
    kinds: list[tuple[Kind, int]]
    size: list[int]
    value: float
    offerings: int
    """Those that all of its pods may use."""


@dataclass
class Host:
    """The pods of each topic on a node, and the most that those present allow."""

    counts: dict[int, int] = field(default_factory=dict)
    caps: dict[int, int] = field(default_factory=dict)

    def add(self, covered_by: Iterable[int], caps: Iterable[tuple[int, int]], pods: int) -> None:
        for selector in covered_by:
            self.counts[selector] = self.counts.get(selector, 0) + pods
        for selector, most in caps:
            self.caps[selector] = min(most, self.caps.get(selector, most))

    def admits(self, kind: Kind, pods: int) -> int:
        for selector, most in kind.caps:
            left = most - self.counts.get(selector, 0)
            pods = min(pods, left) if selector in kind.covered_by else pods * (left >= 0)
        for selector in kind.covered_by:
            if selector in self.caps:
                pods = min(pods, self.caps[selector] - self.counts.get(selector, 0))
        return pods


class Filler:
    def __init__(self, kinds: list[Kind]) -> None:
        """In the order in which they are to be taken."""
        self.kinds = kinds
        self._covered: dict[int, int] = {}
        self._barred_at: dict[int, dict[int, int]] = {}
        """For each topic: the kinds that cannot join once it has so many pods on the node."""
        for position, kind in enumerate(kinds):
            kind.bit = 1 << position
            for selector in kind.covered_by:
                self._covered[selector] = self._covered.get(selector, 0) | kind.bit
            for selector, most in kind.caps:
                barred, count = self._barred_at.setdefault(selector, {}), most + (selector not in kind.covered_by)
                barred[count] = barred.get(count, 0) | kind.bit
        self.alive = (1 << len(kinds)) - 1
        self._steps = [self._thresholds(index) for index in range(len(kinds[0].size) if kinds else 0)]

    def _thresholds(self, index: int) -> tuple[list[int], list[int]]:
        """Each amount that is wanted, and the kinds that want less."""
        by_size: dict[int, int] = {}
        for kind in self.kinds:
            by_size[kind.size[index]] = by_size.get(kind.size[index], 0) | kind.bit
        masks = [0]
        for size in sorted(by_size):
            masks.append(masks[-1] | by_size[size])
        return sorted(by_size), masks

    def first(self, kinds: int) -> Kind:
        return self.kinds[(kinds & -kinds).bit_length() - 1]

    def fitting(self, kinds: int, room: Sequence[int]) -> int:
        for (sizes, masks), free in zip(self._steps, room, strict=False):
            kinds &= masks[bisect_right(sizes, free)]
        return kinds

    def _blocked(self, host: Host, selectors: Iterable[int]) -> int:
        blocked = 0
        for selector in selectors:
            count = host.counts.get(selector, 0)
            if count >= host.caps.get(selector, count + 1):
                blocked |= self._covered.get(selector, 0)
            for least, kinds in self._barred_at.get(selector, {}).items():
                blocked |= kinds if count >= least else 0
        return blocked

    def fill(self, room: Sequence[int], kinds: int, host: Host) -> Load:
        """Takes no pod from its kind. The host is changed."""
        left, taken, value, offerings = list(room), [], 0.0, -1
        kinds &= self.alive & ~self._blocked(host, {*host.counts, *host.caps})
        while kinds := self.fitting(kinds, left):
            kind = self.first(kinds)
            kinds ^= kind.bit
            count = min(len(kind.pods), *[free // need for free, need in zip(left, kind.size, strict=True) if need])
            if kind.covered_by or kind.caps:
                if (count := host.admits(kind, count)) <= 0:
                    continue
                host.add(kind.covered_by, kind.caps, count)
                kinds &= ~self._blocked(host, (*kind.covered_by, *(selector for selector, _ in kind.caps)))
            left = [free - count * need for free, need in zip(left, kind.size, strict=True)]
            taken.append((kind, count))
            value, offerings = value + count * kind.value, offerings & kind.offerings
        return Load(taken, [had - free for had, free in zip(room, left, strict=True)], value, offerings)

    def take(self, load: Load) -> list[Pod]:
        pods: list[Pod] = []
        for kind, count in load.kinds:
            pods += kind.pods[-count:]
            del kind.pods[-count:]
            self.alive &= ~kind.bit if not kind.pods else -1
        return pods
