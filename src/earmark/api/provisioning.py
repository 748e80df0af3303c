"""Which of a cluster's ordinary pods Earmark provides nodes for, and what it reports of those that are pending."""

from typing import Annotated, Literal

from pydantic import Field

from earmark.api import labels
from earmark.api.base import LabelValue, Model, Observed
from earmark.api.node_pool import TaintKey
from earmark.api.rules import Rule, key_syntax

KEPT_APART, PINNED = "PodsKeptApart", "SelectedPodsPinned"
"""The type of a cluster's condition, and its reason while admission makes the selected pods require a pool."""

NODE_CHOICE_LABELS = (labels.NODE_POOL, labels.EKS_NODE_GROUP, labels.GKE_NODE_POOL, labels.HOSTNAME)
"""A pod that tests one of these has chosen its nodes, which may be another autoscaler's, and is never pinned."""

SELECTED_TAINT = "earmark.dev/selected"
"""The key of a taint that pinned pods tolerate. On a pool, it keeps the other autoscaler's pods off Earmark's nodes."""

MAX_PENDING_ENTRIES = 16
MAX_PENDING_NAMES = 5


class SelectorRequirement(Model):
    """A test of one label of a pod or a namespace."""

    rules = (
        Rule(
            "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
            "In and NotIn need at least one value, and Exists and DoesNotExist take none",
            "values",
        ),
    )

    key: TaintKey
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[LabelValue] = Field([], max_length=256)


class ObjectSelector(Model):
    """A Kubernetes label selector. An empty one selects everything."""

    rules = (key_syntax("matchLabels"),)

    match_labels: dict[str, LabelValue] = Field({}, max_length=16)
    match_expressions: list[SelectorRequirement] = Field([], max_length=16)


class PodProvisioning(Model):
    """Which ordinary pods Earmark provides nodes for."""

    rules = (
        Rule(
            "!has(self.provision) || self.provision != 'Selected'"
            " || has(self.namespaceSelector) || has(self.podSelector)",
            "Selected needs a namespaceSelector or a podSelector",
            "provision",
        ),
        Rule(
            "has(self.provision) || !(has(self.namespaceSelector) || has(self.podSelector))",
            "set it to Selected for the selectors to count",
            "provision",
        ),
    )

    provision: Literal["All", "Selected", "None"] | None = Field(
        None,
        description="Defaults to All, or beside another node autoscaler to the pods that require one of the pools.",
    )
    namespace_selector: ObjectSelector | None = Field(None, description="For Selected. Defaults to every namespace.")
    pod_selector: ObjectSelector | None = Field(None, description="For Selected. Defaults to every pod.")


class OtherAutoscalersStatus(Observed):
    """The other node autoscalers that run in the cluster."""

    names: list[str] = Field([], max_length=8)
    shared_pool_names: list[str] = Field([], max_length=32, description="Pools with the name of a Karpenter NodePool.")


class PendingPods(Observed):
    """The ordinary pods that are pending for one reason."""

    reason: str
    message: str
    count: int
    names: list[str] = Field([], max_length=MAX_PENDING_NAMES, description="The first few, as NAMESPACE/NAME.")


PendingPodsList = Annotated[list[PendingPods], Field(max_length=MAX_PENDING_ENTRIES)]
