"""A pod's affinities and spread constraints, as Kubernetes defines them."""

from typing import Literal

from pydantic import Field

from earmark.api.base import Positive
from earmark.api.part import Part


class Expression(Part):
    """A test of one label or field."""

    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: list[str] = []


class LabelSelector(Part):
    """A selector of pods or namespaces by their labels."""

    match_labels: dict[str, str] = {}
    match_expressions: list[Expression] = []


class NodeTerm(Part):
    """One term of a node affinity. A node matches it by passing all of its tests."""

    match_expressions: list[Expression] = []
    match_fields: list[Expression] = []


class NodeTerms(Part):
    """The terms of a node affinity, of which a node must match one."""

    node_selector_terms: list[NodeTerm] = []


class WeightedNodeTerm(Part):
    """Nodes that a pod prefers, and how strongly."""

    weight: Positive = 1
    preference: NodeTerm = Field(default_factory=NodeTerm)


class NodeAffinity(Part):
    """The nodes that a pod requires, and those that it prefers."""

    required: NodeTerms | None = Field(None, alias="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: list[WeightedNodeTerm] = Field([], alias="preferredDuringSchedulingIgnoredDuringExecution")


class PodTerm(Part):
    """A selector of other pods, and the node label that defines being near them."""

    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: list[str] = []
    namespace_selector: LabelSelector | None = None
    match_label_keys: list[str] = []
    mismatch_label_keys: list[str] = []


class WeightedPodTerm(Part):
    """Pods that a pod prefers to be near or away from, and how strongly."""

    weight: Positive = 1
    pod_affinity_term: PodTerm


class PodAffinity(Part):
    """A pod's affinity or anti-affinity to other pods."""

    required: list[PodTerm] = Field([], alias="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: list[WeightedPodTerm] = Field([], alias="preferredDuringSchedulingIgnoredDuringExecution")


class Affinity(Part):
    """A pod's affinities to nodes and to other pods."""

    node_affinity: NodeAffinity = Field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = Field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = Field(default_factory=PodAffinity)


class Spread(PodTerm):
    """A topology spread constraint."""

    max_skew: Positive
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"] = "DoNotSchedule"
    min_domains: Positive = 1
    node_affinity_policy: Literal["Honor", "Ignore"] = "Honor"
    node_taints_policy: Literal["Honor", "Ignore"] = "Ignore"
