"""What a pod asks of the pods around it, in affinity, anti-affinity and spread, and which nodes it prefers."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from earmark.api import labels
from earmark.api.engines import Toleration
from earmark.api.pod import PodFacts
from earmark.api.pod_affinity import PodTerm, Spread
from earmark.matching.requirements import Need, meets_all, needs_of
from earmark.planner.demand.constraints import ANY_NODE, NodeSelectorTerms

if TYPE_CHECKING:
    from earmark.planner.demand.pod_needs import PodNeeds

Namespaces = Mapping[str, Mapping[str, str]]
"""The labels of each Namespace that has been read."""

PER_POD_LABELS = (
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/job-completion-index",
)
"""No two pods share these, so a digest that kept them would make every pod a kind of its own."""

_SPREAD_WEIGHT = 100
"""A ScheduleAnyway constraint has no weight, and counts as much as the heaviest term that has one."""


class PodSelector(NamedTuple):
    """A set of pods, given by their namespaces and labels."""

    namespaces: tuple[str, ...] | None
    """None means all."""
    selector: tuple[Need, ...]
    namespace_selector: tuple[Need, ...] = ()
    """Namespaces that meet these are included as well."""
    also: tuple["PodSelector", ...] = ()
    """A pod must be in these sets too."""

    def covers(self, needs: "PodNeeds", namespaces: Namespaces | None = None) -> bool | None:
        """Return whether such a pod is in the set, or None if that depends on a Namespace that has not been read."""
        if not meets_all(needs.labels, self.selector):
            return False
        answers = [self._includes(needs.constraints.namespace, namespaces or {})]
        answers += [other.covers(needs, namespaces) for other in self.also]
        return False if False in answers else None if None in answers else True

    def _includes(self, namespace: str, namespaces: Namespaces) -> bool | None:
        if self.namespaces is None or namespace in self.namespaces:
            return True
        if not self.namespace_selector:
            return False
        if namespace not in namespaces and any(key != labels.NAMESPACE_NAME for key, _, _ in self.namespace_selector):
            return None
        return meets_all({**namespaces.get(namespace, {}), labels.NAMESPACE_NAME: namespace}, self.namespace_selector)


_NO_PODS = PodSelector((), ())


class TopologyConstraint(NamedTuple):
    """An affinity or anti-affinity term, a spread constraint, or a host port, which is anti-affinity on the host.

    A domain is the set of nodes that have one value of the label `key`.
    """

    selector: PodSelector
    key: str
    skew: int | None = None
    """Only a spread has one."""
    min_domains: int = 1
    every_zone_counts: bool = False
    """The spread counts even the nodes that its `node_terms` rule out."""
    is_affinity: bool = False
    weight: int = 0
    """How strongly it is preferred. A required constraint has none."""
    node_terms: NodeSelectorTerms = ANY_NODE
    """The node selector and required node affinity of a spread's pod."""
    node_keys: tuple[str, ...] = ()
    """The keys of all the pod's spreads that are as strict as this one. A node that lacks any is not counted."""
    tolerations: tuple[Toleration, ...] | None = None
    """If a spread has these, it counts only the nodes whose taints they tolerate."""

    @property
    def counted_nodes(self) -> NodeSelectorTerms:
        """What a node's labels must meet for it to be in a domain."""
        keys = tuple((key, "Exists", ()) for key in self.node_keys)
        return tuple((*term, *keys) for term in (ANY_NODE if self.every_zone_counts else self.node_terms))


class NodePreference(NamedTuple):
    """A term of preferred node affinity."""

    weight: int
    needs: tuple[Need, ...]


def node_preferences(pod: PodFacts) -> tuple[NodePreference, ...]:
    """Return the terms of a pod's preferred node affinity. One that names a node by `matchFields` is left out."""
    return tuple(
        NodePreference(term.weight, needs_of(term.preference.match_expressions))
        for term in pod.spec.affinity.node_affinity.preferred
        if term.preference.match_expressions and not term.preference.match_fields
    )


def topology_constraints(
    pod: PodFacts, node_terms: NodeSelectorTerms, tolerations: tuple[Toleration, ...]
) -> Iterator[TopologyConstraint]:
    """Yield a pod's constraints. Its own node terms and tolerations decide which nodes its spreads count."""
    affinity = pod.spec.affinity
    for term in affinity.pod_anti_affinity.required:
        if term.label_selector is not None:
            yield TopologyConstraint(_pod_selector(pod, term), term.topology_key)
    if required := affinity.pod_affinity.required:
        # kube-scheduler counts only the pods that match every term.
        first, *others = dict.fromkeys(_pod_selector(pod, term) for term in required)
        for key in dict.fromkeys(term.topology_key for term in required):
            yield TopologyConstraint(first._replace(also=tuple(others)), key, is_affinity=True)
    for spread in pod.spec.topology_spread_constraints:
        yield _spread_constraint(pod, spread, node_terms, tolerations)
    for terms, is_affinity in ((affinity.pod_anti_affinity, False), (affinity.pod_affinity, True)):
        for weighted in terms.preferred:
            term = weighted.pod_affinity_term
            if term.label_selector is not None and not _per_pod_label(term):
                selector = _pod_selector(pod, term)
                yield TopologyConstraint(selector, term.topology_key, is_affinity=is_affinity, weight=weighted.weight)


def _spread_constraint(
    pod: PodFacts, spread: Spread, node_terms: NodeSelectorTerms, tolerations: tuple[Toleration, ...]
) -> TopologyConstraint:
    selector = _pod_selector(pod, spread)
    alike = (
        other for other in pod.spec.topology_spread_constraints if other.when_unsatisfiable == spread.when_unsatisfiable
    )
    return TopologyConstraint(
        selector if selector.selector else _NO_PODS,  # In a spread, an empty selector counts no pod.
        spread.topology_key,
        spread.max_skew,
        spread.min_domains,
        every_zone_counts=spread.node_affinity_policy == "Ignore",
        weight=_SPREAD_WEIGHT if spread.when_unsatisfiable == "ScheduleAnyway" else 0,
        node_terms=node_terms,
        node_keys=tuple(sorted({other.topology_key for other in alike})),
        tolerations=tolerations if spread.node_taints_policy == "Honor" else None,
    )


def _pod_selector(pod: PodFacts, term: PodTerm) -> PodSelector:
    if term.label_selector is None:
        return _NO_PODS
    own_labels = pod.metadata.labels
    needs = needs_of(term.label_selector.match_expressions, term.label_selector.match_labels)
    for operator, keys in (("In", term.match_label_keys), ("NotIn", term.mismatch_label_keys)):
        needs += tuple((key, operator, (own_labels[key],)) for key in keys if key in own_labels)
    needs = tuple(sorted(set(needs)))
    if term.namespace_selector is None:
        return PodSelector(tuple(term.namespaces or [pod.metadata.namespace]), needs)
    of_namespace = needs_of(term.namespace_selector.match_expressions, term.namespace_selector.match_labels)
    return PodSelector(tuple(term.namespaces) if of_namespace else None, needs, of_namespace)


def _per_pod_label(term: PodTerm) -> str | None:
    """Return a label that the term reads although digests leave it out."""
    keys = [*term.match_label_keys, *term.mismatch_label_keys]
    if selector := term.label_selector:
        keys += [*selector.match_labels, *(expression.key for expression in selector.match_expressions)]
    return next((key for key in keys if key in PER_POD_LABELS), None)


def unmodelled_topology(pod: PodFacts) -> Iterator[str]:
    """Yield each of the pod's required constraints that the planner does not model."""
    affinity, spreads = pod.spec.affinity, pod.spec.topology_spread_constraints
    required = (spread for spread in spreads if spread.when_unsatisfiable == "DoNotSchedule")
    for term in (*affinity.pod_affinity.required, *affinity.pod_anti_affinity.required, *required):
        if label := _per_pod_label(term):
            yield f"affinity or spread that selects pods by {label}"
