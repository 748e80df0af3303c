"""What a pod asks of the pods around it: affinity, anti-affinity and spread."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from earmark.api import labels
from earmark.api.pod import PodFacts
from earmark.api.pod_affinity import PodTerm
from earmark.matching.requirements import Need, meets_all, needs_of

if TYPE_CHECKING:
    from earmark.planner.demand.pod_needs import PodNeeds


class PodSelector(NamedTuple):
    """A set of pods, given by their namespaces and labels."""

    namespaces: tuple[str, ...] | None
    """None means all."""
    selector: tuple[Need, ...]

    def covers(self, needs: "PodNeeds") -> bool:
        is_in_scope = not self.namespaces or needs.constraints.namespace in self.namespaces
        return is_in_scope and meets_all(needs.labels, self.selector)


class TopologyConstraint(NamedTuple):
    """A required anti-affinity term, a spread constraint or a host port, which all limit pods within a host or zone."""

    selector: PodSelector
    key: str
    """The hostname's label, or the zone's."""
    skew: int | None = None
    """None for anti-affinity."""
    min_domains: int = 1
    every_zone_counts: bool = False
    """Zones that the pod's own node affinity rules out still count towards the skew."""


def topology_constraints(pod: PodFacts) -> Iterator[TopologyConstraint]:
    for term in pod.spec.affinity.pod_anti_affinity.required:
        if term.label_selector is not None:
            yield TopologyConstraint(_pod_selector(pod, term), term.topology_key)
    for spread in pod.spec.topology_spread_constraints:
        if spread.when_unsatisfiable == "DoNotSchedule" and spread.label_selector is not None:
            selector, every_zone_counts = _pod_selector(pod, spread), spread.node_affinity_policy == "Ignore"
            yield TopologyConstraint(
                selector, spread.topology_key, spread.max_skew, spread.min_domains, every_zone_counts
            )


def _pod_selector(pod: PodFacts, term: PodTerm) -> PodSelector:
    assert term.label_selector
    own_labels = pod.metadata.labels
    needs = needs_of(term.label_selector.match_expressions, term.label_selector.match_labels)
    for operator, keys in (("In", term.match_label_keys), ("NotIn", term.mismatch_label_keys)):
        needs += tuple((key, operator, (own_labels[key],)) for key in keys if key in own_labels)
    namespaces = tuple(term.namespaces or [pod.metadata.namespace])
    return PodSelector(namespaces if term.namespace_selector is None else None, tuple(sorted(set(needs))))


def unmodelled_topology(pod: PodFacts) -> Iterator[str]:
    """Yield each of the pod's constraints that the planner does not model."""
    affinity = pod.spec.affinity
    if affinity.pod_affinity.required:
        yield "required pod affinity"
    for term in affinity.pod_anti_affinity.required:
        if (namespaces := term.namespace_selector) and (namespaces.match_labels or namespaces.match_expressions):
            yield "a namespaceSelector that is not empty"
    for constraint in topology_constraints(pod):
        if constraint.key not in (labels.HOSTNAME, labels.ZONE):
            yield f"topology key {constraint.key}"
