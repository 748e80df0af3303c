"""The affinity, anti-affinity and spread rules of one cluster, and which kinds of pod each of them matches."""

from collections.abc import Collection, Mapping
from functools import reduce
from operator import and_
from typing import NamedTuple

from earmark.api import labels
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.pod_topology import PER_POD_LABELS, Namespaces, TopologyConstraint


class Rule:
    """A constraint that some pods state alike. They are its holders, and the pods it selects are its matches."""

    def __init__(self, constraint: TopologyConstraint) -> None:
        self.constraint, self.key, self.weight = constraint, constraint.key, constraint.weight
        self.skew = constraint.skew or 0
        """Zero unless it is a spread."""
        self.is_affinity = constraint.is_affinity
        self.is_anti_affinity = not (self.is_affinity or self.skew)
        self.is_required = not self.weight
        self.is_on_host = self.key == labels.HOSTNAME
        self.is_required_wide_spread = bool(self.skew) and self.is_required and not self.is_on_host
        self.is_zonal = self.key.endswith(("/zone", "/zone-id"))
        self.counted_nodes = constraint.counted_nodes
        known = tuple(need for need in constraint.selector.selector if need[0] not in PER_POD_LABELS)
        self.selector = constraint.selector._replace(selector=known) if self.is_affinity else constraint.selector
        """The pods that may match. It is wider than the constraint's if an affinity names single pods."""

    def matches(self, needs: PodNeeds, namespaces: Namespaces) -> bool | None:
        """Return whether it selects such a pod, or None if that is not known."""
        answer = self.selector.covers(needs, namespaces)
        return None if answer and self.selector != self.constraint.selector else answer


class PodRules(NamedTuple):
    """The rules that concern one kind of pod."""

    held: tuple[Rule, ...]
    matched: tuple[Rule, ...]
    undecided: tuple[Rule, ...]
    """Whether these match depends on a Namespace that has not been read, or on a label that digests leave out."""


class SelectorIndex:
    """Finds the rules that a kind of pod holds, and those that match it."""

    def __init__(self, everyone: Collection[PodNeeds], namespaces: Namespaces, daemons: Mapping[PodNeeds, int]) -> None:
        """Each of the `daemons` comes with the offerings whose nodes run it."""
        self._namespaces = namespaces
        rules: dict[TopologyConstraint, Rule] = {}
        self._held = {
            needs: tuple(
                dict.fromkeys(rules.get(limit) or rules.setdefault(limit, Rule(limit)) for limit in needs.limits)
            )
            for needs in sorted((needs for needs in everyone if needs.limits), key=lambda needs: needs.order)
        }
        self.rules = list(rules.values())
        self._by_label: dict[tuple[str, str] | None, list[Rule]] = {}
        """Each rule under the labels of which a match must have one, or under None."""
        for rule in self.rules:
            listed = next((need for need in rule.selector.selector if need[1] == "In"), None)
            for label in {(listed[0], value) for value in listed[2]} if listed else (None,):
                self._by_label.setdefault(label, []).append(rule)
        self._by_labels: dict[object, tuple[tuple[Rule, ...], tuple[Rule, ...]]] = {}
        self._by_needs: dict[PodNeeds, PodRules] = {}
        self._beside_daemons: dict[Rule, int] = {}
        """Each affinity that only daemons match, with their offerings. It is met on those nodes, and not counted."""
        for daemon, offerings in daemons.items():
            for rule in self._matches_of(daemon)[0]:
                if rule.is_affinity:
                    self._beside_daemons[rule] = self._beside_daemons.get(rule, 0) | offerings
        for needs in everyone if self._beside_daemons else ():
            for rule in self._matches_of(needs)[0]:
                self._beside_daemons.pop(rule, None)

    def of(self, needs: PodNeeds) -> PodRules:
        if (found := self._by_needs.get(needs)) is None:
            held = tuple(rule for rule in self._held.get(needs, ()) if rule not in self._beside_daemons)
            found = self._by_needs[needs] = PodRules(held, *self._matches_of(needs))
        return found

    def with_required_daemons(self, needs: PodNeeds) -> int:
        """Return the offerings whose nodes run the daemons that such a pod requires, or -1 if it requires none."""
        required = (rule for rule in self._held.get(needs, ()) if rule.is_required)
        return reduce(and_, (self._beside_daemons.get(rule, -1) for rule in required), -1)

    def _matches_of(self, needs: PodNeeds) -> tuple[tuple[Rule, ...], tuple[Rule, ...]]:
        if (identity := (needs.constraints.namespace, *needs.labels.items())) not in self._by_labels:
            self._by_labels[identity] = self._match(needs)
        return self._by_labels[identity]

    def _match(self, needs: PodNeeds) -> tuple[tuple[Rule, ...], tuple[Rule, ...]]:
        """Return the rules that match, and the undecided. Of those, required anti-affinity is taken to match."""
        candidates = (rule for label in (None, *needs.labels.items()) for rule in self._by_label.get(label, ()))
        answers = [(rule, rule.matches(needs, self._namespaces)) for rule in candidates]
        undecided = tuple(rule for rule, answer in answers if answer is None)
        matched = [rule for rule, answer in answers if answer]
        return (*matched, *(rule for rule in undecided if rule.is_required and rule.is_anti_affinity)), undecided

    def has_preferences(self, needs: PodNeeds) -> bool:
        """Return whether some places are better for such a pod than others, by its own wish or another pod's."""
        held, matched, _ = self.of(needs)
        is_wanted = any(rule.is_affinity or (rule.is_anti_affinity and rule.weight) for rule in matched)
        return is_wanted or bool(needs.preferred_nodes) or any(rule.weight for rule in held)
