"""Counts each rule's pods by topology domain, on Earmark's nodes and on everybody else's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from earmark.api import labels
from earmark.api.node_pool import Taint
from earmark.matching.requirements import meets_all
from earmark.matching.taints import first_untolerated
from earmark.planner.demand.cluster_pods import CORDON, ClusterNode, Pod
from earmark.planner.scheduling.pods.topology import Rule, SelectorIndex
from earmark.planner.state.barred_nodes import registered_traits
from earmark.planner.state.node import Node
from earmark.planner.supply.filters import NodeTraits

Domain = str | None
"""A value of a rule's topology key, or for a rule on hosts a node's name. None stands for nodes that are in none."""


@dataclass(slots=True)
class Counts:
    """One rule's pods in each domain. A domain that has none is absent."""

    matches: Counter[Domain] = field(default_factory=Counter)
    holders: Counter[Domain] = field(default_factory=Counter)
    both: Counter[Domain] = field(default_factory=Counter)
    """The holders that are matches too."""

    def conflicts(self, domain: Domain) -> int:
        """Return how many pairs of a holder and another pod that it matches share a domain."""
        return self.holders[domain] * self.matches[domain] - self.both[domain]


class _Profile:
    """All nodes that have the same taints, and the same values of the labels that rules read."""

    def __init__(self, traits: NodeTraits) -> None:
        self.traits = traits
        self.nodes: set[str] = set()
        """Those that exist, or will."""
        self._domains: dict[Rule, Domain] = {}

    def domain(self, rule: Rule) -> Domain:
        if rule not in self._domains:
            node_labels, tolerations = self.traits.labels, rule.constraint.tolerations
            is_selected = any(meets_all(node_labels, term) for term in rule.counted_nodes)
            is_tolerated = tolerations is None or not first_untolerated(self.traits.taints, tolerations)
            self._domains[rule] = node_labels.get(rule.key) if is_selected and is_tolerated else None
        return self._domains[rule]


@dataclass(slots=True)
class _Counted:
    """One node, as it was when its pods were last counted."""

    name: str
    profile: _Profile
    pods: tuple[Pod, ...] = ()
    exists: bool = False


class Census:
    """Where each rule's pods are. `refresh` follows the plan's changes, undone ones too, by recounting those nodes."""

    def __init__(self, selectors: SelectorIndex, others: Mapping[str, ClusterNode], on_others: Iterable[Pod]) -> None:
        """`others` are the Nodes that are not Earmark's, and `on_others` the pods that are on none of its nodes."""
        self._selectors = selectors
        terms = (term for rule in selectors.rules for term in rule.counted_nodes)
        keys = {rule.key for rule in selectors.rules} | {key for term in terms for key, _, _ in term}
        self._keys = sorted(keys - {labels.HOSTNAME})
        self._reads_taints = any(rule.constraint.tolerations is not None for rule in selectors.rules)
        self._profiles: dict[object, _Profile] = {}
        self._ours: dict[Node, _Counted] = {}
        self.counts: dict[Rule, Counts] = defaultdict(Counts)
        by_node: dict[str, list[Pod]] = {name: [] for name in others}
        for pod in on_others:
            by_node.setdefault(pod.node_name or "", []).append(pod)
        for name, pods in by_node.items():
            node = others.get(name)
            profile = self._profile(NodeTraits(node.labels, _taints_of(node)) if node else NodeTraits({}, ()))
            self._recount(_Counted(name, profile), tuple(pods), exists=node is not None)

    def refresh(self, nodes: Iterable[Node]) -> None:
        """Bring the counts up to date with all of Earmark's nodes in the cluster, planned or given up.

        A node that is drained by choice is still a domain when its pods are scheduled again, since it goes only after
        them. One that has to go is not, or nothing could ever replace the last node of a domain that is ending.
        """
        for node in nodes:
            exists = (node.status is not None or node.name in node.group.nodes) and not node.must_go
            if (counted := self._ours.get(node)) is None:
                counted = self._ours[node] = _Counted(node.name, self._profile(traits_of(node)))
            if node.pods is not counted.pods or exists != counted.exists:
                self._recount(counted, node.pods, exists=exists)

    def domain_of(self, rule: Rule, node: Node) -> Domain:
        return _domain(rule, self._ours[node])

    def domain_now(self, rule: Rule, pod: Pod) -> Domain:
        """Return the domain in which a pod that is to leave one of Earmark's nodes still runs."""
        homes = (node for node in self._ours if node.node_name == pod.node_name) if pod.node_name else ()
        return next((self.domain_of(rule, node) for node in homes), None)

    def kinds_of_node(self) -> set[object]:
        """Return a token for each set of labels and taints that some node has. A new domain needs a new one."""
        return {profile for profile in self._profiles.values() if profile.nodes}

    def allows_skew(self, rule: Rule, domain: Domain) -> bool:
        """Return whether a domain's matches are within a spread's skew."""
        return domain is not None and self.counts[rule].matches[domain] - self.fewest(rule) <= rule.skew

    def domains(self, rule: Rule) -> set[Domain]:
        """Return the domains that have a node."""
        profiles = [
            profile for profile in self._profiles.values() if profile.nodes and profile.domain(rule) is not None
        ]
        if rule.is_on_host:
            return {name for profile in profiles for name in profile.nodes}
        return {profile.domain(rule) for profile in profiles}

    def fewest(self, rule: Rule, also: Iterable[Domain] = ()) -> int:
        """Return the global minimum of a spread, as kube-scheduler would find it if nodes were added only in `also`."""
        domains = self.domains(rule).union(also)
        if len(domains) < rule.constraint.min_domains:
            return 0
        return min(map(self.counts[rule].matches.__getitem__, domains))

    def excess_skew(self, rule: Rule, also: Iterable[Domain] = ()) -> int:
        """Return how many matches of a spread are beyond what their domains may hold. A host may always be added."""
        most = rule.skew + (0 if rule.is_on_host else self.fewest(rule, also))
        return sum(max(0, count - most) for domain, count in self.counts[rule].matches.items() if domain is not None)

    def _profile(self, traits: NodeTraits) -> _Profile:
        identity = *map(traits.labels.get, self._keys), traits.taints if self._reads_taints else ()
        if identity not in self._profiles:
            self._profiles[identity] = _Profile(traits._replace(labels={labels.HOSTNAME: "", **traits.labels}))
        return self._profiles[identity]

    def _recount(self, node: _Counted, pods: tuple[Pod, ...], *, exists: bool) -> None:
        (node.profile.nodes.add if exists else node.profile.nodes.discard)(node.name)
        for sign, some in ((-1, node.pods), (1, pods)):
            for pod in some:
                held, matched, _ = self._selectors.of(pod.needs)
                for rule in matched:
                    if is_counted(rule, pod.is_terminating):
                        _add(self.counts[rule].matches, _domain(rule, node), sign)
                for rule in held:
                    if is_counted(rule, pod.is_terminating):
                        _add(self.counts[rule].holders, domain := _domain(rule, node), sign)
                        if rule in matched:
                            _add(self.counts[rule].both, domain, sign)
        node.pods, node.exists = pods, exists


def is_counted(rule: Rule, is_terminating: bool) -> bool:
    """Return whether a rule counts a pod. One that is terminating keeps others away, but is nothing to rely on."""
    return not is_terminating or (rule.is_anti_affinity and rule.is_required)


def traits_of(node: Node) -> NodeTraits:
    """Return the labels and taints that one of Earmark's nodes has, or will have."""
    group, registered = node.group, node.registered
    if group.offering:
        promised = NodeTraits(group.offering.labels, group.offering.taints)
    else:
        zone = group.stored.spec.zone if group.stored else None
        promised = NodeTraits({labels.ZONE: zone} if zone else {}, ())
    if group.lapsed:
        kept = {key: value for key, value in promised.labels.items() if key not in labels.OF_RESERVATION}
        promised = promised._replace(labels=kept | {labels.CAPACITY_TYPE: "on-demand"})
    if registered is None:
        return promised
    if group.offering is None:
        return NodeTraits({**promised.labels, **registered.labels}, _taints_of(registered))
    return registered_traits(group.offering, registered._replace(taints=_taints_of(registered)))


def _taints_of(node: ClusterNode) -> tuple[Taint, ...]:
    return (*node.taints, CORDON) if node.is_cordoned else node.taints


def _domain(rule: Rule, node: _Counted) -> Domain:
    domain = node.profile.domain(rule)
    return node.name if rule.is_on_host and domain is not None else domain


def _add(counts: Counter[Domain], domain: Domain, amount: int) -> None:
    if total := counts.get(domain, 0) + amount:
        counts[domain] = total
    else:
        counts.pop(domain)
