"""The parts of Kubernetes' own PersistentVolumeClaim, PersistentVolume and StorageClass that place a pod."""

from typing import Literal

from pydantic import Field

from earmark.api.base import Json, Time
from earmark.api.part import Part
from earmark.api.pod_affinity import NodeTerms

CLASS_ANNOTATION = "volume.beta.kubernetes.io/storage-class"
"""The older way to name a claim's StorageClass, which wins over the field."""
SELECTED_NODE = "volume.kubernetes.io/selected-node"
"""The scheduler has chosen this Node, and the claim's volume is being made for it."""
CLAIM_ANNOTATIONS = CLASS_ANNOTATION, SELECTED_NODE
DEFAULT_CLASS_ANNOTATIONS = (
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
)
EBS_DRIVER, PERSISTENT_DISK_DRIVER = "ebs.csi.aws.com", "pd.csi.storage.gke.io"
_IN_TREE_PROVISIONERS = {"kubernetes.io/aws-ebs": EBS_DRIVER, "kubernetes.io/gce-pd": PERSISTENT_DISK_DRIVER}


class StorageMetadata(Part):
    """The metadata of any of the three kinds."""

    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    creation_timestamp: Time | None = None
    deletion_timestamp: Time | None = None


class VolumeClaimSpec(Part):
    """What a claim asks for, and the volume that it has."""

    access_modes: list[str] = []
    storage_class_name: str | None = None
    """None means the default class, and the empty string no class."""
    volume_name: str = ""


class PersistentVolumeClaim(Part):
    """A claim, or the template of an ephemeral volume's."""

    metadata: StorageMetadata = Field(default_factory=StorageMetadata)
    spec: VolumeClaimSpec = Field(default_factory=VolumeClaimSpec)

    @property
    def class_name(self) -> str | None:
        return self.metadata.annotations.get(CLASS_ANNOTATION, self.spec.storage_class_name)


class VolumeAffinity(Part):
    """The nodes from which a volume can be reached."""

    required: NodeTerms | None = None


class CsiSource(Part):
    """A volume of a CSI driver."""

    driver: str = ""


class InTreeDisks(Part):
    """The older ways to name a cloud's disk, in a PersistentVolume or in a pod. A CSI driver now attaches both."""

    aws_elastic_block_store: Json | None = None
    gce_persistent_disk: Json | None = None

    @property
    def in_tree_driver(self) -> str | None:
        if self.aws_elastic_block_store is not None:
            return EBS_DRIVER
        return None if self.gce_persistent_disk is None else PERSISTENT_DISK_DRIVER


class VolumeSpec(InTreeDisks):
    """Where a volume is, and how many nodes can attach it."""

    access_modes: list[str] = []
    node_affinity: VolumeAffinity = Field(default_factory=VolumeAffinity)
    csi: CsiSource = Field(default_factory=CsiSource)
    local: Json | None = None
    host_path: Json | None = None


class PersistentVolume(Part):
    """A volume that exists."""

    metadata: StorageMetadata = Field(default_factory=StorageMetadata)
    spec: VolumeSpec = Field(default_factory=VolumeSpec)


class TopologyValues(Part):
    """The values that one label of a node may have."""

    key: str
    values: list[str] = []


class AllowedTopology(Part):
    """One place in which a StorageClass can make volumes."""

    match_label_expressions: list[TopologyValues] = []


class StorageClass(Part):
    """When and where volumes are made."""

    metadata: StorageMetadata = Field(default_factory=StorageMetadata)
    provisioner: str = ""
    volume_binding_mode: Literal["Immediate", "WaitForFirstConsumer"] = "Immediate"
    allowed_topologies: list[AllowedTopology] = []

    @property
    def driver(self) -> str:
        return _IN_TREE_PROVISIONERS.get(self.provisioner, self.provisioner)

    @property
    def is_default(self) -> bool:
        return "true" in map(self.metadata.annotations.get, DEFAULT_CLASS_ANNOTATIONS)


class ClaimSource(Part):
    """The claim that a pod mounts."""

    claim_name: str = Field(min_length=1)


class EphemeralSource(Part):
    """A claim that is made for one pod, and deleted with it."""

    volume_claim_template: PersistentVolumeClaim


class PodVolume(InTreeDisks):
    """One of a pod's volumes, if it is of a kind that bears on where the pod runs."""

    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: EphemeralSource | None = None


class PodVolumes(Part):
    """The volumes in a pod's spec."""

    volumes: list[PodVolume] = []


class PodWithVolumes(Part):
    """A pod, reduced to its volumes."""

    spec: PodVolumes
