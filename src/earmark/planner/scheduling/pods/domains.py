"""Gives pods their topology domains before they are packed, one pod at a time, as kube-scheduler would allow.

Rules on hosts are not its concern: `filling` and `bundles` keep those while nodes are filled.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.pod_topology import NodePreference
from earmark.planner.scheduling.pods.census import Domain
from earmark.planner.scheduling.pods.filling import Kind
from earmark.planner.scheduling.pods.places import Cell, Places
from earmark.planner.scheduling.pods.topology import Rule

_MOST_NEW_DOMAINS, _DEAREST_NEW_DOMAIN = 8, 10
"""A spread opens no more domains than this, and none that costs this many times the cheapest, unless it has to.

A key such as the instance type has hundreds of domains, and the scheduler counts only those that have a node.
"""
_OUTSIDE = 10**6
"""The penalty for a place where a rule cannot be met however many pods follow."""
_REQUIRED_WEIGHT = 1000

Pin = tuple[tuple[PodNeeds, ...], tuple[Domain, ...]]
"""A kind's members, and the domains that it was given."""


@dataclass
class Findings:
    """What earlier attempts to pack a batch have shown."""

    domains: dict[Rule, set[Domain]] = field(default_factory=dict)
    """The domains that a spread has to count because nodes are added there for other pods."""
    capacity: dict[Pin, int] = field(default_factory=dict)
    """How many pods of a kind found room in a cell that did not take all that it was given."""
    bundles_take_turns: bool = True
    """Equal pods in a bundle may pass a spread's skew, as other bundles' pods are expected to be bound between them."""


class _Tally:
    """One rule's counts, which include the pods that have been given a domain so far."""

    def __init__(self, rule: Rule, places: Places, findings: Findings) -> None:
        counts = places.census.counts[rule]
        self.rule, self.matches, self.holders = rule, Counter(counts.matches), Counter(counts.holders)
        self.domains = set() if rule.is_affinity else places.census.domains(rule) | findings.domains.get(rule, set())
        """Those that have a node, or are going to."""
        self.wanted: set[tuple[frozenset[Domain], bool]] = set()
        """For an affinity: the domains that some of its waiting holders can use, and whether they need many."""

    @property
    def is_unmatched(self) -> bool:
        return not any(count for domain, count in self.matches.items() if domain is not None)

    def penalty_for_match(self, domain: Domain) -> int | None:
        """Return how much a new match in a domain goes against the rule's holders, or None if they forbid it."""
        rule = self.rule
        if domain is None or rule.skew:
            return 0
        if rule.is_anti_affinity:
            return None if rule.is_required and self.holders[domain] else rule.weight * self.holders[domain]
        if self.matches[domain]:
            return -any(domain in usable for usable, _ in self.wanted)
        waiting = sum(
            domain in usable and (needs_many or not any(map(self.matches.__getitem__, usable)))
            for usable, needs_many in self.wanted
        )
        return -(rule.weight or _REQUIRED_WEIGHT) * (waiting + bool(self.holders[domain]))


class _Held(NamedTuple):
    """A rule as one of its holders sees it."""

    tally: _Tally
    position: int
    """Its position among a cell's domains."""
    matches_itself: bool
    counted: set[Domain]
    """The domains that it spreads over."""

    def penalty(self, domain: Domain, is_first: bool) -> int | None:
        """Return how much a domain goes against the holder's preference, or None if its requirement forbids it."""
        rule, matches = self.tally.rule, self.tally.matches
        if rule.is_affinity:
            is_met = domain is not None and (matches[domain] > 0 or (is_first and rule.is_required))
            return -rule.weight if is_met else None if rule.is_required else 0
        if rule.is_anti_affinity and rule.is_required:
            return None if domain is not None and matches[domain] else 0
        if domain not in self.counted:
            return None if rule.is_required else _OUTSIDE
        if rule.is_anti_affinity:
            return rule.weight * matches[domain]
        fewest = min(map(matches.__getitem__, self.counted)) if len(self.counted) >= rule.constraint.min_domains else 0
        excess = matches[domain] + self.matches_itself - fewest - rule.skew
        return 0 if excess <= 0 else None if rule.is_required else rule.weight * excess


class _Member(NamedTuple):
    """One pod of a kind's bundle, with the rules that it holds and those that match it."""

    held: list[_Held]
    matched: list[tuple[_Tally, int]]
    may_be_first: bool
    """It has required affinity to its own kind, which it meets anywhere while no other pod does."""

    def penalty(self, domains: tuple[Domain, ...]) -> int | None:
        is_first = self.may_be_first and all(
            tally.is_unmatched for tally, *_ in self.held if tally.rule.is_affinity and tally.rule.is_required
        )
        total = 0
        for held in self.held:
            if (penalty := held.penalty(domains[held.position], is_first)) is None:
                return None
            total += penalty
        for tally, position in self.matched:
            if (penalty := tally.penalty_for_match(domains[position])) is None:
                return None
            total += penalty
        return total

    def add(self, domains: tuple[Domain, ...], pods: int) -> None:
        for held in self.held:
            held.tally.holders[domains[held.position]] += pods
        for tally, position in self.matched:
            tally.matches[domains[position]] += pods


@dataclass(eq=False, slots=True)
class _Option:
    """A cell that a kind can use."""

    cell: Cell
    paid_for: int
    """An estimate of how many would fit its open nodes and free slots."""
    capacity: float
    price_rank: int
    penalty: int
    """By the kind's preferred node affinity."""
    pods: list[Pod] = field(default_factory=list)


@dataclass(eq=False)
class _Choice:
    """A kind whose pods are being given domains."""

    kind: Kind
    members: list[_Member]
    options: list[_Option]
    spreads: list[tuple[_Tally, int]]
    left: int

    def give_next(self) -> bool:
        """Give one more pod the best cell that the rules allow, and return whether there was one."""
        best, best_rank = None, None
        for option in self.options:
            if len(option.pods) < option.capacity and (penalty := self._penalty(option.cell.domains)) is not None:
                crowding = sum(tally.matches[option.cell.domains[position]] for tally, position in self.spreads)
                rank = penalty + option.penalty, len(option.pods) >= option.paid_for, crowding, option.price_rank
                if best_rank is None or rank < best_rank:
                    best, best_rank = option, rank
        if best is None:
            return False
        self.left -= 1
        best.pods.append(self.kind.pods[self.left])
        for member in self.members:
            member.add(best.cell.domains, 1)
        for tally, position in self.spreads:
            if (domain := best.cell.domains[position]) is not None:
                tally.domains.add(domain)
        return True

    def _penalty(self, domains: tuple[Domain, ...]) -> int | None:
        if len(self.members) == 1:
            return self.members[0].penalty(domains)
        penalties: list[int] = []
        for member in self.members:
            if (penalty := member.penalty(domains)) is None:
                break
            penalties.append(penalty)
            member.add(domains, 1)
        for member in self.members[: len(penalties)]:
            member.add(domains, -1)
        return sum(penalties) if len(penalties) == len(self.members) else None


class DomainChooser:
    """Splits kinds of pod by the domains that their pods are to go to."""

    def __init__(self, places: Places, findings: Findings) -> None:
        self._places, self._findings, self._selectors = places, findings, places.cluster.selectors
        self._tallies: dict[Rule, _Tally] = {}
        self._held_here: set[Rule] = set()
        self.ruled_out: list[Kind] = []
        """The pods for which the rules leave no domain."""
        self.pins: dict[Kind, tuple[Pin, int]] = {}
        """The kinds on whose placing a required rule now relies, each with its cell and its number of pods."""
        self.unchecked: set[Rule] = set()
        """The required spreads that hold only if bundles do take turns."""

    def split(self, kinds: list[Kind]) -> list[Kind]:
        """Return the kinds, each confined to the offerings and nodes that keep to the rules."""
        self._held_here = {rule for kind in kinds for needs in kind.members for rule in self._held_by(needs)}
        rules = {kind: self._rules_of(kind) for kind in kinds}
        choices = [self._choice(kind, rules[kind]) for kind in kinds if self._needs_domain(kind, rules[kind])]
        waiting = sorted(choices, key=lambda choice: (_follows_others(choice), len(choice.options)))
        while waiting:  # A pod that is refused may be allowed once others have their domains.
            left_before = sum(choice.left for choice in waiting)
            for choice in waiting:
                self._count_new_domains(choice)
                while choice.left and choice.give_next():
                    pass
            waiting = [choice for choice in waiting if choice.left]
            if sum(choice.left for choice in waiting) == left_before:
                break
        parts = [part for choice in choices for part in self._parts(choice, rules.pop(choice.kind))]
        return parts + [self._kept_out(kind, its_rules) for kind, its_rules in rules.items()]

    def _held_by(self, needs: PodNeeds) -> list[Rule]:
        return [rule for rule in self._selectors.of(needs).held if self._applies(rule)]

    def _applies(self, rule: Rule) -> bool:
        return not rule.is_on_host and (rule.is_required or self._places.honours_preferences)

    def _rules_of(self, kind: Kind) -> tuple[Rule, ...]:
        """Return the rules that a kind holds, and those of other pods that have a say in where it goes."""
        rules: dict[Rule, None] = {}
        for needs in kind.members:
            rules.update(dict.fromkeys(self._held_by(needs)))
            for rule in self._selectors.of(needs).matched:
                if rule in self._held_here or (self._applies(rule) and self._matters_to_placed_pods(rule)):
                    rules[rule] = None
        return tuple(rules)

    def _matters_to_placed_pods(self, rule: Rule) -> bool:
        if rule.skew or (rule.is_affinity and not self._places.honours_preferences):
            return False
        counts = self._places.census.counts[rule]
        return bool(counts.holders if rule.is_anti_affinity else counts.holders.keys() - counts.matches.keys())

    def _preferences(self, kind: Kind) -> tuple[NodePreference, ...]:
        members = kind.members if self._places.honours_preferences else ()
        return tuple(dict.fromkeys(preference for needs in members for preference in needs.preferred_nodes))

    def _needs_domain(self, kind: Kind, rules: tuple[Rule, ...]) -> bool:
        """Return whether to choose for a kind. One that only has to avoid some domains packs better if left free."""
        has_say = (rule in self._held_here or not (rule.is_required and rule.is_anti_affinity) for rule in rules)
        return any(has_say) or bool(self._preferences(kind))

    def _tally(self, rule: Rule) -> _Tally:
        if rule not in self._tallies:
            self._tallies[rule] = _Tally(rule, self._places, self._findings)
        return self._tallies[rule]

    def _kept_out(self, kind: Kind, rules: tuple[Rule, ...]) -> Kind:
        """Return a kind without the domains that other pods' anti-affinity keeps it out of."""
        for rule in rules:
            allowed = [
                cell for cell in self._places.cells((rule,)) if self._tally(rule).penalty_for_match(*cell.domains) == 0
            ]
            offerings, nodes = sum(cell.offerings for cell in allowed), sum(cell.nodes for cell in allowed)
            kind = dataclasses.replace(kind, offerings=kind.offerings & offerings, nodes=kind.nodes & nodes)
        return kind

    def _choice(self, kind: Kind, rules: tuple[Rule, ...]) -> _Choice:
        places, preferences = self._places, self._preferences(kind)
        options: list[_Option] = []
        offered: list[Cell] = []
        nodes, buyable = places.nodes_with_room(kind), kind.offerings & places.buyable
        for cell in places.cells(rules, preferences):
            cell = Cell(cell.domains, cell.offerings & kind.offerings, cell.nodes & nodes)
            capacity: float = self._findings.capacity.get((kind.members, cell.domains), len(kind.pods))
            if (capacity or not places.may_rent) and (offerings := cell.offerings & places.offered(kind)):
                offered.append(cell._replace(offerings=offerings))
            if cell.nodes or cell.offerings & buyable:
                paid_for, cheapest = places.paid_for(kind, cell), cell.offerings & buyable
                met = zip(preferences, cell.domains[len(rules) :], strict=True)
                penalty = -sum(preference.weight for preference, domain in met if domain is not None)
                capacity = capacity if places.may_rent and cheapest else min(capacity, paid_for)
                options.append(_Option(cell, paid_for, capacity, (cheapest & -cheapest).bit_length(), penalty))
        one_of_each = {pod.needs: pod for pod in kind.with_companions(kind.pods[:1])}
        unseen = {needs: self._member(pod, rules, offered, options) for needs, pod in one_of_each.items()}
        repeats = {needs: self._repeated(unseen[needs]) for needs in unseen if kind.members.count(needs) > 1}
        members = [unseen.pop(needs) if needs in unseen else repeats[needs] for needs in kind.members]
        spreads = [(self._tally(rule), position) for position, rule in enumerate(rules) if rule.skew]
        return _Choice(kind, members, options, spreads, len(kind.pods))

    def _member(self, pod: Pod, rules: tuple[Rule, ...], offered: list[Cell], options: list[_Option]) -> _Member:
        own, matched = self._held_by(pod.needs), self._selectors.of(pod.needs).matched
        held = []
        for rule in own:
            tally, position, counted = self._tally(rule), rules.index(rule), set[Domain]()
            if rule.is_affinity:
                rentable = [option for option in options if self._places.can_rent(option.cell)]
                usable = frozenset(option.cell.domains[position] for option in rentable or options)
                needs_many = any(other.key == rule.key and not other.is_affinity for other in own)
                if rule not in matched:
                    tally.wanted.add((usable, needs_many))
                elif rule.is_required and (home := self._places.census.domain_now(rule, pod)) in usable:
                    # An evicted pod's replacement can only join those of its kind that have yet to be evicted.
                    tally.wanted.add((frozenset([home]), False))
            elif rule.skew or rule.weight:
                counted = tally.domains | self._worth_opening(rule, position, offered)
            held.append(_Held(tally, position, rule in matched, counted))
        may_be_first = any(rule.is_affinity and rule.is_required and rule in matched for rule in own)
        matching = [(self._tally(rule), position) for position, rule in enumerate(rules) if rule in matched]
        return _Member(held, matching, may_be_first)

    def _repeated(self, member: _Member) -> _Member:
        """Return the rules for a pod whose like is in its bundle already."""
        if not self._findings.bundles_take_turns:
            return member
        spreads = {held.tally.rule for held in member.held if held.tally.rule.skew}
        self.unchecked |= {rule for rule in spreads if rule.is_required}
        return member._replace(held=[held for held in member.held if held.tally.rule not in spreads])

    def _worth_opening(self, rule: Rule, position: int, offered: list[Cell]) -> set[Domain]:
        """Return the domains, among those in which a node can be added, that a rule's pods are to be spread over."""
        by_domain: dict[Domain, int] = {}
        for cell in offered:
            if (domain := cell.domains[position]) is not None:
                by_domain[domain] = by_domain.get(domain, 0) | cell.offerings
        if by_domain.keys() <= self._tally(rule).domains:
            return set()
        costs = {domain: self._places.least_cost(offerings) for domain, offerings in by_domain.items()}
        ranked, needed = sorted(costs, key=costs.__getitem__), rule.constraint.min_domains
        ceiling = _DEAREST_NEW_DOMAIN * min(filter(None, costs.values()), default=0)
        return {*ranked[:needed], *(domain for domain in ranked[:_MOST_NEW_DOMAINS] if costs[domain] <= ceiling)}

    def _count_new_domains(self, choice: _Choice) -> None:
        """Have a kind's spreads count the domains that other kinds have been given since."""
        for member in choice.members:
            for held in member.held:
                held.counted.update(held.tally.domains)

    def _parts(self, choice: _Choice, rules: tuple[Rule, ...]) -> Iterable[Kind]:
        kind = choice.kind
        is_relied_on = any(rule.is_required and rule in self._held_here for rule in rules)
        for option in sorted((option for option in choice.options if option.pods), key=lambda used: used.pods[0].key):
            domains, offerings, nodes = option.cell
            part = dataclasses.replace(kind, pods=option.pods[::-1], offerings=offerings, nodes=nodes)
            if is_relied_on:
                self.pins[part] = (kind.members, domains), len(option.pods)
            yield part
        if choice.left:
            self.ruled_out.append(dataclasses.replace(kind, pods=kind.pods[: choice.left]))


def _follows_others(choice: _Choice) -> bool:
    return any(held.tally.rule.is_affinity and not held.matches_itself for held in choice.members[0].held)
