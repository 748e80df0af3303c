"""The parts of Kubernetes' own Deployment, ReplicaSet, StatefulSet and Job that say which pods it wants."""

from pydantic import Field

from earmark.api.base import Count, Json
from earmark.api.built_in import Labelled, Metadata
from earmark.api.part import Part
from earmark.api.pod import Millis, PodToleration
from earmark.api.pod_affinity import LabelSelector

WORKLOAD_KINDS = {"StatefulSet": "apps", "Deployment": "apps", "ReplicaSet": "apps", "Job": "batch"}
"""Each kind with its API group."""

POD_CLASS_KINDS = {"PriorityClass": "scheduling.k8s.io", "RuntimeClass": "node.k8s.io"}
"""The kinds from which admission fills in a pod's spec."""


class Template(Part):
    """A template for pods. Its spec is checked when it is digested."""

    metadata: Metadata = Field(default_factory=Metadata)
    spec: Json


class ClaimMetadata(Metadata):
    """The metadata of a StatefulSet's template for claims."""

    name: str


class ClaimTemplate(Part):
    """A template from which each pod of a StatefulSet gets a PersistentVolumeClaim."""

    metadata: ClaimMetadata
    spec: Json = {}


class Ordinals(Part):
    """How a StatefulSet numbers its pods."""

    start: Count = 0


class WorkloadSpec(Part):
    """The fields of all four kinds."""

    template: Template
    selector: LabelSelector | None = None
    replicas: Count = 1
    ordinals: Ordinals = Field(default_factory=Ordinals)
    volume_claim_templates: list[ClaimTemplate] = Field([], max_length=64)
    parallelism: Count = 1
    completions: Count | None = None
    suspend: bool = False


class WorkloadCondition(Part):
    """One aspect of a workload's state."""

    type: str
    status: str | bool


class WorkloadStatus(Part):
    """How far a workload has got."""

    replicas: Count = 0
    active: Count = 0
    succeeded: Count = 0
    conditions: list[WorkloadCondition] = []


class WorkloadFacts(Labelled):
    """A Deployment, a ReplicaSet, a StatefulSet or a Job."""

    spec: WorkloadSpec
    status: WorkloadStatus = Field(default_factory=WorkloadStatus)


class PriorityClass(Part):
    """A priority that pods can name."""

    value: int
    global_default: bool = False


class Overhead(Part):
    """What a runtime takes for each pod."""

    pod_fixed: Millis = {}


class RuntimeScheduling(Part):
    """The nodes that have a runtime."""

    node_selector: dict[str, str] = {}
    tolerations: list[PodToleration] = []


class RuntimeClass(Part):
    """A container runtime that pods can name."""

    overhead: Overhead = Field(default_factory=Overhead)
    scheduling: RuntimeScheduling = Field(default_factory=RuntimeScheduling)
