"""Fills one node from many kinds of pod. Sets of kinds are bit masks, so a step costs little however many there are."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import sub
from typing import NamedTuple

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.scheduling.pods.topology import Rule
from earmark.planner.supply.machines import Size

Caps = tuple[tuple[Rule, int], ...]
"""The most matches of each rule that some pods allow on their host."""


@dataclass(eq=False, slots=True)
class Kind:
    """Equal pods, or equal bundles of pods that share a node, which are bound for the same topology domains."""

    needs: PodNeeds
    pods: list[Pod]
    """The first pod of each bundle."""
    size: Size
    value: float
    """The least that one such pod costs to run."""
    offerings: int
    nodes: int
    """The existing nodes that they may use, as a mask."""
    covered_by: tuple[Rule, ...]
    """The rules on hosts that match them, each once for every pod of a bundle that it matches."""
    caps: Caps
    bit: int = 0
    members: tuple[PodNeeds, ...] = ()
    """What each pod of a bundle needs."""
    companions: dict[Pod, list[Pod]] = field(default_factory=dict)
    """The other pods of each bundle, under its first."""

    @property
    def most_on_host(self) -> int:
        """How many of them their own rules let one node hold."""
        return Host().admits(self, len(self.pods))

    def with_companions(self, pods: list[Pod]) -> list[Pod]:
        return [pod for first in pods for pod in (first, *self.companions[first])] if self.companions else pods


class Load(NamedTuple):
    """The pods that one node could take, as a count of each kind."""

    kinds: list[tuple[Kind, int]]
    size: list[int]
    value: float
    offerings: int
    """Those that all of its pods may use."""


@dataclass
class Host:
    """The number of each rule's matches on a node, and the most that the pods there allow."""

    counts: dict[Rule, int] = field(default_factory=dict)
    caps: dict[Rule, int] = field(default_factory=dict)

    def add(self, covered_by: Iterable[Rule], caps: Iterable[tuple[Rule, int]], pods: int) -> None:
        for rule in covered_by:
            self.counts[rule] = self.counts.get(rule, 0) + pods
        for rule, most in caps:
            self.caps[rule] = min(most, self.caps.get(rule, most))

    def admits(self, kind: Kind, pods: int) -> int:
        """Return how many of these pods can join, by their own caps and by those of the pods present."""
        for rule, most in kind.caps:
            left, matches = most - self.counts.get(rule, 0), kind.covered_by.count(rule)
            pods = min(pods, left // matches) if matches else pods * (left >= 0)
        for rule in kind.covered_by:
            if rule in self.caps:
                pods = min(pods, (self.caps[rule] - self.counts.get(rule, 0)) // kind.covered_by.count(rule))
        return pods


class Filler:
    """Holds the pods that have no node yet, and chooses which of them a given room takes."""

    def __init__(self, kinds: list[Kind]) -> None:
        """The kinds are in the order in which they are to be taken."""
        self.kinds = kinds
        self._covered: dict[Rule, int] = {}
        """For each rule: the kinds that it matches."""
        self._barred_at: dict[Rule, dict[int, int]] = {}
        """For each rule: the kinds that cannot join once it has so many pods on the node."""
        for position, kind in enumerate(kinds):
            kind.bit = 1 << position
            for rule in kind.covered_by:
                self._covered[rule] = self._covered.get(rule, 0) | kind.bit
            for rule, most in kind.caps:
                barred, count = self._barred_at.setdefault(rule, {}), most + (rule not in kind.covered_by)
                barred[count] = barred.get(count, 0) | kind.bit
        self.remaining = (1 << len(kinds)) - 1
        """The kinds that still have pods."""
        self._thresholds = [self._thresholds_of(index) for index in range(len(kinds[0].size) if kinds else 0)]

    def _thresholds_of(self, index: int) -> tuple[list[int], list[int]]:
        """Return each amount that is wanted in one dimension, and the kinds that want less."""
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
        """Return those of the kinds of which one pod fits the room, which may give only the first few dimensions."""
        for (sizes, masks), free in zip(self._thresholds, room, strict=False):
            kinds &= masks[bisect_right(sizes, free)]
        return kinds

    def blocked(self, host: Host, rules: Iterable[Rule]) -> int:
        """Return the kinds that these rules keep off the host."""
        blocked = 0
        for rule in rules:
            count = host.counts.get(rule, 0)
            if count >= host.caps.get(rule, count + 1):
                blocked |= self._covered.get(rule, 0)
            for least, kinds in self._barred_at.get(rule, {}).items():
                blocked |= kinds if count >= least else 0
        return blocked

    def fill(self, room: Sequence[int], kinds: int, host: Host) -> Load:
        """Return as many pods of each of these kinds in turn as fit. It changes the host, but takes no pod yet."""
        left, chosen, value, offerings = list(room), [], 0.0, -1
        kinds &= self.remaining
        if host.counts or host.caps:
            kinds &= ~self.blocked(host, {*host.counts, *host.caps})
        while kinds := self.fitting(kinds, left):
            kind = self.first(kinds)
            kinds ^= kind.bit
            count = len(kind.pods)
            for free, need in zip(left, kind.size, strict=True) if count > 1 else ():
                if need and free < count * need:
                    count = free // need
            if kind.covered_by or kind.caps:
                if (count := host.admits(kind, count)) <= 0:
                    continue
                host.add(kind.covered_by, kind.caps, count)
                kinds &= ~self.blocked(host, (*kind.covered_by, *(rule for rule, _ in kind.caps)))
            left = [free - count * need for free, need in zip(left, kind.size, strict=True)]
            chosen.append((kind, count))
            value, offerings = value + count * kind.value, offerings & kind.offerings
        return Load(chosen, list(map(sub, room, left)), value, offerings)

    def take(self, load: Load) -> list[Pod]:
        """Remove a load's pods from their kinds, and return them."""
        pods: list[Pod] = []
        for kind, count in load.kinds:
            pods += kind.with_companions(kind.pods[-count:])
            del kind.pods[-count:]
            if not kind.pods:
                self.remaining &= ~kind.bit
        return pods
