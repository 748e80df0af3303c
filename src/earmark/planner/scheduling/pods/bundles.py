"""Pod affinity on the host. A pod is bundled with a waiting pod that it is to join, and one node is sized for both."""

import dataclasses
from collections import deque
from dataclasses import dataclass
from operator import add

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.scheduling.pods.filling import Host, Kind
from earmark.planner.scheduling.pods.places import Places
from earmark.planner.scheduling.pods.topology import Rule


@dataclass(eq=False, slots=True)
class _Bundle:
    """Pods that go to one node, in an order in which the scheduler can bind them."""

    pods: list[Pod]
    total: Kind
    """What they need together."""
    host: Host


class Bundler:
    """Turns kinds of pod into kinds of bundle, and confines other pods with such affinity to their matches' nodes."""

    def __init__(self, places: Places, *, bundles: bool) -> None:
        """Without `bundles`, a pod joins only matches that already have a node."""
        self._places, self._selectors, self._may_bundle = places, places.cluster.selectors, bundles
        self._bundles: list[_Bundle] = []
        self._with_match: dict[Rule, deque[_Bundle]] = {}

    def bundled(self, kinds: list[Kind]) -> list[Kind]:
        followers = {kind: rule for kind in kinds if (rule := self._affinity_of(kind.needs))}
        if not followers:
            return kinds
        self._with_match = {rule: deque() for rule in followers.values()}
        for kind in kinds:
            if self._may_bundle and self._is_joined(kind, followers.get(kind)):
                while kind.pods:
                    self._start(kind)
        # A pod that joins a bundle can be the match that another kind has been waiting for.
        ordered = sorted(followers.items(), key=lambda item: not item[1].is_required)
        while sum(self._place(kind, rule) for kind, rule in ordered):
            pass
        alone = [self._confined(kind, followers[kind]) if kind in followers else kind for kind in kinds if kind.pods]
        return alone + self._as_kinds()

    def _affinity_of(self, needs: PodNeeds) -> Rule | None:
        """Return a pod's required affinity on the host, or failing that the one that it prefers the most."""
        best = None
        for rule in self._selectors.of(needs).held:
            if rule.is_affinity and rule.is_on_host:
                if rule.is_required:
                    return rule
                if self._places.honours_preferences and (best is None or rule.weight > best.weight):
                    best = rule
        return best

    def _is_joined(self, kind: Kind, own: Rule | None) -> bool:
        """Return whether each of a kind's pods starts a bundle. Others' requirements outweigh its own preference."""
        rules = [rule for rule in self._selectors.of(kind.needs).matched if rule in self._with_match]
        return bool(rules) if own is None else not own.is_required and any(rule.is_required for rule in rules)

    def _place(self, kind: Kind, rule: Rule) -> int:
        """Put a kind's pods into the bundles that have a match, in turn, and return how many went in."""
        candidates, before, misses = self._with_match[rule], len(kind.pods), 0
        while kind.pods:
            if self._may_bundle and misses < len(candidates):
                candidates.rotate(-1)
                misses = 0 if self._join(candidates[-1], kind) else misses + 1
            elif self._may_be_first(kind, rule):
                self._start(kind)
                candidates.rotate(1)
                misses = len(candidates) - 1
            else:
                break
        return before - len(kind.pods)

    def _may_be_first(self, kind: Kind, rule: Rule) -> bool:
        """Return whether a pod with affinity to its own kind may go where no other is yet."""
        if rule not in self._selectors.of(kind.needs).matched:
            return False
        if rule.is_required:
            return not (self._with_match[rule] or self._places.census.counts[rule].matches)
        return self._may_bundle and not self._places.nodes_matching(rule) & self._places.nodes_with_room(kind)

    def _start(self, kind: Kind) -> None:
        self._bundles.append(bundle := _Bundle([], kind, Host()))
        self._add(bundle, kind)

    def _join(self, bundle: _Bundle, kind: Kind) -> bool:
        """Add a pod to a bundle if some node can take them all, and return whether it did."""
        total, size = bundle.total, tuple(map(add, bundle.total.size, kind.size))
        offerings, nodes = total.offerings & kind.offerings, total.nodes & kind.nodes
        if bundle.host.admits(kind, 1) <= 0 or not self._places.holds(size, offerings, nodes):
            return False
        bundle.total = dataclasses.replace(
            total,
            size=size,
            value=total.value + kind.value,
            offerings=offerings & self._places.index.holding(size),
            nodes=nodes,
            covered_by=total.covered_by + kind.covered_by,
            caps=tuple(dict.fromkeys(total.caps + kind.caps)),
        )
        self._add(bundle, kind)
        return True

    def _add(self, bundle: _Bundle, kind: Kind) -> None:
        for rule in kind.covered_by:
            if rule in self._with_match and rule not in bundle.host.counts:
                self._with_match[rule].append(bundle)
        bundle.host.add(kind.covered_by, kind.caps, 1)
        bundle.pods.append(kind.pods.pop())

    def _confined(self, kind: Kind, rule: Rule) -> Kind:
        nodes = self._places.nodes_matching(rule) & self._places.nodes_with_room(kind)
        return dataclasses.replace(kind, offerings=0, nodes=nodes) if nodes or rule.is_required else kind

    def _as_kinds(self) -> list[Kind]:
        kinds: dict[tuple[PodNeeds, ...], Kind] = {}
        for bundle in reversed(self._bundles):
            first, *others = bundle.pods
            if (members := tuple(pod.needs for pod in bundle.pods)) not in kinds:
                kinds[members] = dataclasses.replace(bundle.total, pods=[], members=members, companions={})
            kinds[members].pods.append(first)
            kinds[members].companions[first] = others
        return list(reversed(kinds.values()))
