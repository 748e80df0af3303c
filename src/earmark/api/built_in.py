"""The parts of Kubernetes' own Node and PodDisruptionBudget that the planner reads, for checking those in files."""

from typing import Literal

from pydantic import Field

from earmark.api.base import Count, CountOrShare
from earmark.api.part import Part
from earmark.api.pod import Millis
from earmark.api.pod_affinity import LabelSelector


class Metadata(Part):
    """The labels and annotations of any object."""

    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Labelled(Part):
    """Any object."""

    metadata: Metadata


class NodeTaint(Part):
    """A taint on a Node."""

    key: str
    value: str = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]


class NodeSpec(Part):
    """What keeps pods off a Node."""

    taints: list[NodeTaint] = []
    unschedulable: bool = False


class NodeStatus(Part):
    """What a Node offers to pods."""

    allocatable: Millis = {}
    capacity: Millis = {}


class NodeFacts(Labelled):
    """A Node."""

    spec: NodeSpec = Field(default_factory=NodeSpec)
    status: NodeStatus = Field(default_factory=NodeStatus)


class BudgetSpec(Part):
    """The pods that a PodDisruptionBudget covers, and how many of them must stay."""

    selector: LabelSelector | None = None
    min_available: CountOrShare | None = None
    max_unavailable: CountOrShare | None = None


class BudgetStatus(Part):
    """What a PodDisruptionBudget allows now."""

    disruptions_allowed: Count | None = None


class BudgetFacts(Labelled):
    """A PodDisruptionBudget."""

    spec: BudgetSpec
    status: BudgetStatus = Field(default_factory=BudgetStatus)
