"""A pod's affinities and spread constraints, as Kubernetes defines them."""

from functools import cache
from typing import Literal

from pydantic import Field

from earmark.api.base import Positive
from earmark.api.part import Part

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class Expression(Part):
    """A test of one label or field."""

    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: list[str] = Field(default_factory=list)


class LabelSelector(Part):
    """A selector of pods or namespaces by their labels."""

    match_labels: dict[str, str] = Field(default_factory=dict)
    match_expressions: list[Expression] = Field(default_factory=list)


class NodeTerm(Part):
    """One term of a node affinity. A node matches it by passing all of its tests."""

    match_expressions: list[Expression] = Field(default_factory=list)
    match_fields: list[Expression] = Field(default_factory=list)


class NodeTerms(Part):
    """The terms of a node affinity, of which a node must match one."""

    node_selector_terms: list[NodeTerm] = Field(default_factory=list)


class WeightedNodeTerm(Part):
    """Nodes that a pod prefers, and how strongly."""

    weight: Positive = 1
    preference: NodeTerm = Field(default_factory=NodeTerm)


class NodeAffinity(Part):
    """The nodes that a pod requires, and those that it prefers."""

    required: NodeTerms | None = Field(None, alias=_REQUIRED)
    preferred: list[WeightedNodeTerm] = Field(default_factory=list, alias=_PREFERRED)


class PodTerm(Part):
    """A selector of other pods, and the node label that defines being near them."""

    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: list[str] = Field(default_factory=list)
    namespace_selector: LabelSelector | None = None
    match_label_keys: list[str] = Field(default_factory=list)
    mismatch_label_keys: list[str] = Field(default_factory=list)


class WeightedPodTerm(Part):
    """Pods that a pod prefers to be near or away from, and how strongly."""

    weight: Positive = 1
    pod_affinity_term: PodTerm


class PodAffinity(Part):
    """A pod's affinity or anti-affinity to other pods."""

    required: list[PodTerm] = Field(default_factory=list, alias=_REQUIRED)
    preferred: list[WeightedPodTerm] = Field(default_factory=list, alias=_PREFERRED)


class Affinity(Part):
    """A pod's affinities to nodes and to other pods. Most pods lack most, so one empty instance of each is shared."""

    node_affinity: NodeAffinity = Field(default_factory=cache(NodeAffinity))
    pod_affinity: PodAffinity = Field(default_factory=cache(PodAffinity))
    pod_anti_affinity: PodAffinity = Field(default_factory=cache(PodAffinity))


class Spread(PodTerm):
    """A topology spread constraint."""

    max_skew: Positive
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"] = "DoNotSchedule"
    min_domains: Positive = 1
    node_affinity_policy: Literal["Honor", "Ignore"] = "Honor"
    node_taints_policy: Literal["Honor", "Ignore"] = "Ignore"
