"""The InferenceCluster kind."""

from typing import Annotated, Literal, get_args

from pydantic import Field, StringConstraints

from earmark.api.base import (
    Column,
    DnsLabel,
    Keyed,
    LabelValue,
    Model,
    Name,
    Names,
    Observed,
    Port,
    Region,
    Resource,
    Spec,
    Status,
)
from earmark.api.capacity_reservation import GkeProject
from earmark.api.disruption import DisruptionOptions
from earmark.api.inference_class import Device
from earmark.api.instance_type import InstanceTypeSpec
from earmark.api.node_pool import NodePool, Tags, Taints, tag_rule
from earmark.api.providers import PROVIDERS
from earmark.api.provisioning import OtherAutoscalersStatus, PendingPodsList, PodProvisioning
from earmark.api.proxy import ProxyOptions
from earmark.api.rules import Rule, block_rules, immutable, key_syntax, label_rules

Source = Literal["Existing", "GKE", "EKS", "AKS", "Nebius", "Vultr", "Civo", "CoreWeave"]
Version = Annotated[str, StringConstraints(min_length=1, max_length=32)]
CloudName = Annotated[str, StringConstraints(max_length=100, pattern=r"^[A-Za-z0-9][-A-Za-z0-9_]*$")]
FilestoreTier = Literal["standard", "zonal", "premium", "enterprise"]

DEFAULT_CREDENTIALS = "default"
MAX_CATALOGUE = 1000

_ADOPT = "Adopt this cluster and make none. Earmark manages its own node groups there, and never deletes the cluster."
_UPGRADE = "Raising it upgrades a cluster that Earmark made. Only the minor version counts."


class KubeconfigRef(Model):
    """The key of a Secret that holds a kubeconfig."""

    name: Name
    key: Name = "kubeconfig"


class IdentityRef(Model):
    """The key of a Secret with a cloud identity for the cluster. It is admitted, but not built."""

    name: Name
    key: Name = "private_key"
    type: Literal["GoogleApplicationCredentials", "AWSWebIdentityCredentials", "NebiusServiceAccountCredentials"] = (
        "GoogleApplicationCredentials"
    )


class CacheStorage(Model):
    """Where ModelCaches are stored on the cluster."""

    storage_class_name: Name | None = Field(None, description="A ReadWriteMany class for ModelCaches.")


class Credentials(Model):
    """The credentials for the cluster's cloud."""

    type: Literal["ClusterProviderConfig", "ProviderConfig"] = "ClusterProviderConfig"
    name: Name = Field(
        DEFAULT_CREDENTIALS, description="A Secret in modelplane-system. Without one, default is the SDK's own chain."
    )


class ExistingCluster(Model):
    """A cluster that is reached through a kubeconfig, and whose nodes Earmark does not launch."""

    secret_ref: KubeconfigRef = Field(description="A Secret in modelplane-system.")
    identity_secret_ref: IdentityRef | None = None
    credentials: Credentials | None = Field(None, description="For a kubeconfig with the exec plugin of EKS or GKE.")
    cache: CacheStorage | None = None


class CloudCluster(Model):
    """The base of each provider's description of a cluster."""

    credentials: Credentials | None = None


class GkeCluster(CloudCluster):
    """A cluster on GKE."""

    rules = (
        Rule("!has(self.zone) || has(self.name)", "only for a cluster that is adopted by name", "zone"),
        Rule("!has(self.zone) || self.zone.startsWith(self.region + '-')", "must be in the region", "zone"),
        Rule(
            "!has(self.filestoreTier) || !(has(self.name) || has(self.cache) && has(self.cache.storageClassName))",
            "only for the storage class that Earmark makes, so not with name or cache.storageClassName",
            "filestoreTier",
        ),
        *map(immutable, ("region", "name", "zone", "project")),
        tag_rule("tags"),
    )

    region: Region
    kubernetes_version: Version = Field("1.35", description=_UPGRADE)
    name: CloudName | None = Field(None, description=_ADOPT)
    cache: CacheStorage | None = None
    zone: Region | None = Field(None, description="Where an adopted zonal cluster is.")
    project: GkeProject | None = Field(None, description="Defaults to the project of the credentials.")
    filestore_tier: FilestoreTier | None = Field(
        None, description="For new ModelCaches. Defaults to zonal, or to the tier that the cluster already uses."
    )
    node_service_account: Annotated[Name, StringConstraints(pattern=r"^[^@\s]+@[^@\s]+$")] | None = Field(
        None, description="The email of the nodes' account. On an adopted cluster it defaults to that of its own pools."
    )
    tags: Tags | None = Field(None, description="Labels for the cluster and the machines that Earmark makes.")


class EksCluster(CloudCluster):
    """A cluster on EKS."""

    rules = (
        Rule("!has(self.subnetIds) || has(self.name)", "only for a cluster that is adopted by name", "subnetIds"),
        *map(immutable, ("region", "name")),
        tag_rule("tags"),
    )

    region: Region
    kubernetes_version: Version = Field("1.36", description=_UPGRADE)
    name: CloudName | None = Field(None, description=_ADOPT)
    cache: CacheStorage | None = None
    subnet_ids: list[CloudName] | None = Field(
        None, min_length=1, max_length=32, description="For the nodes of an adopted cluster. Defaults to its own."
    )
    security_group_ids: list[Annotated[str, StringConstraints(pattern=r"^sg-[0-9a-f]{8,17}$")]] | None = Field(
        None, min_length=1, max_length=4, description="For Earmark's nodes, besides the cluster's own security group."
    )
    node_role_arn: (
        Annotated[str, StringConstraints(max_length=2048, pattern=r"^arn:aws[-a-z]*:iam::[0-9]{12}:role/\S+$")] | None
    ) = Field(None, description="The IAM role of Earmark's nodes. Without it, Earmark makes one.")
    tags: Tags | None = Field(None, description="For the resources that Earmark makes.")


class AksCluster(CloudCluster):
    """A cluster on AKS. It is admitted, but not built."""

    location: Region
    kubernetes_version: Version = "1.34"


class NebiusCluster(CloudCluster):
    """A cluster on Nebius. It is admitted, but not built."""

    kubernetes_version: Version = "1.34"


class VultrCluster(CloudCluster):
    """A cluster on Vultr. It is admitted, but not built."""

    region: Region
    kubernetes_version: Version = "v1.36.2+1"


class CivoCluster(CloudCluster):
    """A cluster on Civo. It is admitted, but not built."""

    region: Region
    kubernetes_version: Version | None = None


class CoreWeaveCluster(CloudCluster):
    """A cluster on CoreWeave. It is admitted, but not built."""

    zone: Region
    kubernetes_version: Annotated[Version, StringConstraints(pattern=r"^v?[0-9]+\.[0-9]+$")] | None = None


class ClusterSource(Model):
    """Where the cluster comes from."""

    rules = (
        *block_rules("source", get_args(Source)),
        Rule(
            "!(oldSelf.source in ['EKS', 'GKE']) || self.source == oldSelf.source",
            "cannot be changed, which would leave the cloud's cluster running; add another InferenceCluster",
            "source",
        ),
    )

    source: Source
    existing: ExistingCluster | None = None
    gke: GkeCluster | None = None
    eks: EksCluster | None = None
    aks: AksCluster | None = None
    nebius: NebiusCluster | None = None
    vultr: VultrCluster | None = None
    civo: CivoCluster | None = None
    coreweave: CoreWeaveCluster | None = None

    @property
    def cloud(self) -> GkeCluster | EksCluster | None:
        """The block that `source` names, if Earmark has a driver for that cloud."""
        if self.source == "GKE":
            return self.gke
        return self.eks if self.source == "EKS" else None

    @property
    def region(self) -> str | None:
        return self.cloud.region if self.cloud else None

    @property
    def credentials(self) -> str:
        """The name of the Secret with the cloud's credentials."""
        block = self.existing if self.source == "Existing" else self.cloud
        return block.credentials.name if block and block.credentials else DEFAULT_CREDENTIALS


class PlacementMetadata(Model):
    """The metadata that is given to what is placed on the cluster."""

    rules = label_rules("labels")

    labels: dict[str, LabelValue] = Field({}, max_length=16, description="Copied to replicas and endpoints here.")


class ClusterPlacement(Model):
    """Settings for what is placed on the cluster."""

    metadata: PlacementMetadata = Field(default_factory=PlacementMetadata)


class ServiceAccountGrant(Model):
    """A service account that pod templates may name, and the namespaces that may name it."""

    name: Name
    namespaces: Annotated[list[DnsLabel], Field(min_length=1, max_length=256), Keyed()]


class Scraper(Model):
    """Pods that may connect to every engine on the cluster, such as Prometheus."""

    rules = (key_syntax("podLabels"),)

    namespace: DnsLabel = Field(description="On the workload cluster.")
    pod_labels: dict[str, LabelValue] | None = Field(
        None, min_length=1, max_length=16, description="Defaults to every pod of the namespace."
    )
    ports: list[Port] | None = Field(
        None, min_length=1, max_length=16, description="TCP ports. Defaults to each model's serving port."
    )


class NetworkPolicyOptions(Model):
    """Which pods may connect to engines, besides the edges and each replica's own pods."""

    enabled: bool | None = Field(None, description="With false, Earmark makes no NetworkPolicy. Defaults to true.")
    scrapers: list[Scraper] | None = Field(None, max_length=16)


def _only_on(sources: list[str], pool_test: str, what: str) -> Rule:
    """Return a rule that only clusters from these sources have a pool `p` that passes the CEL test."""
    rule = f"self.cluster.source in {sources} || !has(self.nodePools) || !self.nodePools.exists(p, {pool_test})"
    return Rule(rule, f"{what} is for {' and '.join(sources)} clusters only", "nodePools")


class InferenceClusterSpec(Spec):
    """Where the cluster comes from, and which nodes it may have."""

    rules = (
        immutable("stack"),
        _only_on(["GKE", "EKS"], "has(p.reservationRef)", "reservationRef"),
        _only_on(["EKS"], "has(p.capacityBlock)", "capacityBlock"),
        _only_on(["EKS"], "has(p.userData)", "userData"),
        *(
            _only_on(["GKE", "EKS"], f"has(p.{field})", field)
            for field in ("startupTaints", "expireAfter", "diskSizeGb", "image", "kubelet", "tags")
        ),
        _only_on(["GKE", "EKS"], "has(p.capacityTypes) && 'reserved' in p.capacityTypes", "reserved capacity"),
        _only_on(["EKS"], "has(p.fabric) && p.fabric.type == 'EFA'", "fabric type EFA"),
        _only_on(["Nebius", "AKS"], "has(p.fabric) && p.fabric.type == 'InfiniBand'", "fabric type InfiniBand"),
        Rule(
            "self.cluster.source != 'Nebius' || !has(self.nodePools) || self.nodePools.all(p,"
            " !has(p.fabric) || p.fabric.type != 'InfiniBand' || has(p.fabric.infiniband))",
            "fabric.infiniband is required with type InfiniBand on Nebius",
            "nodePools",
        ),
    )

    cluster: ClusterSource
    stack: Literal["Standard", "Dynamo"] = "Standard"
    placement: ClusterPlacement = Field(default_factory=ClusterPlacement)
    taints: Taints = Field([], description="NoSchedule keeps new replicas away; NoExecute also moves existing ones.")
    node_pools: Annotated[list[NodePool], Field(min_length=1, max_length=32), Keyed("name")] | None = None
    open_reservations: Literal["Consume", "Ignore"] = Field(
        "Consume", description="Whether plain on-demand nodes may land in open reservations."
    )
    pods: PodProvisioning | None = None
    edge: ProxyOptions | None = None
    service_accounts: Annotated[list[ServiceAccountGrant], Field(max_length=256), Keyed("name")] | None = Field(
        None, description="The only service accounts that engine pods may name here."
    )
    network_policy: NetworkPolicyOptions | None = None
    disruption: DisruptionOptions | None = None
    deletion_protection: bool | None = Field(None, description="While true, deleting this object removes nothing.")


class EdgeStatus(Observed):
    """Where gateways reach the cluster's edge."""

    address: str | None = None


class CacheStatus(Observed):
    """The storage that ModelCaches use on the cluster."""

    storage_class_name: str | None = None


class PoolStatus(Observed):
    """The observed state of one node pool."""

    name: str
    nodes: int = Field(0, description="The most nodes that the pool may have.")
    observed_nodes: int = 0
    devices: list[Device] = Field([], max_length=16)
    reason: str | None = Field(None, description="Set when something about the pool needs attention.")
    message: str | None = None


class VersionRequest(Observed):
    """The `kubernetesVersion` that Earmark last saw in the spec, and what it made of the change to it."""

    version: str
    upgrading: bool | None = Field(None, description="A change was accepted, and the upgrade is not finished.")
    refused: bool | None = Field(None, description="The change to this version was not accepted.")


class InferenceClusterStatus(Status):
    """The observed state of the cluster and its pools."""

    gateway: EdgeStatus | None = None
    cache: CacheStatus | None = None
    schedulable_pools: list[PoolStatus] = Field([], max_length=32)
    simulated: bool | None = Field(None, description="The cloud and machines behind this cluster are simulated.")
    cloud_name: str | None = Field(None, description="Its name in the cloud, once the cloud has been reached.")
    kubernetes_version: str | None = Field(None, description="The minor version that its control plane runs.")
    version_request: VersionRequest | None = None
    catalogue: dict[str, InstanceTypeSpec] = Field(
        {}, max_length=MAX_CATALOGUE, description="What the cloud says of the instance types that the pools use."
    )
    serves_dra: bool | None = Field(None, description="False if it lacks the DRA API, and so can run no model.")
    zone_ids: dict[str, str] | None = Field(None, description="On EKS: the id of each zone, by its name.")
    node_labels: dict[str, str] | None = Field(
        None, description="On GKE: the labels that its settings put on Nodes. A value is empty where they differ."
    )
    daemon_sets: dict[str, str] = Field(
        {},
        description="What each DaemonSet's pod needs of a node, as JSON, so that a dump plans as the controller does.",
    )
    other_autoscalers: OtherAutoscalersStatus | None = None
    pending_pods: PendingPodsList | None = None


class InferenceCluster(Resource):
    """A Kubernetes cluster that runs models, and its node pools."""

    names = Names(
        "inferenceclusters",
        short="ic",
        name_is_label_value=True,
        columns=(
            Column("Source", ".spec.cluster.source"),
            Column("Simulated", ".status.simulated", "boolean"),
            Column("Edge", ".status.gateway.address", wide=True),
        ),
    )

    spec: InferenceClusterSpec
    status: InferenceClusterStatus = Field(default_factory=InferenceClusterStatus)

    @property
    def deleting(self) -> bool:
        """Whether its deletion is going ahead. While `deletionProtection` holds that up, it works as before."""
        return super().deleting and not self.spec.deletion_protection

    @property
    def is_deletion_held(self) -> bool:
        """Whether it has been deleted, and `deletionProtection` keeps that from having any effect."""
        return super().deleting and bool(self.spec.deletion_protection)

    @property
    def pools(self) -> list[NodePool]:
        return self.spec.node_pools or []

    def pool(self, name: str) -> NodePool | None:
        return next((pool for pool in self.pools if pool.name == name), None)

    @property
    def adopts(self) -> str | None:
        """The name of the cloud's cluster, if Earmark is not to make one."""
        return self.spec.cluster.cloud.name if self.spec.cluster.cloud else None

    @property
    def own_storage_class(self) -> str | None:
        """The storage class that the spec names for ModelCaches, if it names one."""
        block = self.spec.cluster.cloud or self.spec.cluster.existing
        return block.cache.storage_class_name if block and block.cache else None

    @property
    def filestore_tier(self) -> FilestoreTier | None:
        """The tier that the spec names for ModelCaches, if it names one."""
        block = self.spec.cluster.cloud
        return block.filestore_tier if isinstance(block, GkeCluster) else None

    @property
    def has_cache_storage(self) -> bool:
        """Whether it can hold a ModelCache. A cluster that Earmark made gets storage when one first needs it."""
        return bool(self.own_storage_class or (self.spec.cluster.cloud and not self.adopts))

    @property
    def restricts_engines(self) -> bool:
        """Whether its replicas get NetworkPolicies."""
        return self.spec.network_policy is None or self.spec.network_policy.enabled is not False

    @property
    def unsupported(self) -> str | None:
        """A message that says what the spec asks for that is not built, and what to do instead, or None."""
        if (source := self.spec.cluster.source) not in ("Existing", *PROVIDERS):
            return f"{source} clusters are not built; create the cluster yourself and add it with source Existing"
        if self.spec.stack == "Dynamo":
            return "the Dynamo stack is not built; add the cluster with stack Standard"
        return None

    def why_account_is_refused(self, namespace: str, account: str) -> str | None:
        """Return why a namespace's pods may not name a service account here, or None if they may."""
        if any(grant.name == account and namespace in grant.namespaces for grant in self.spec.service_accounts or ()):
            return None
        return f"spec.serviceAccounts of cluster {self.name} does not list {account} for namespace {namespace}"

    def is_ready(self, *, assumed: bool = False) -> bool:
        """Return whether the cluster itself is up, or `assumed` if no condition says.

        One bad pool makes the `Ready` condition false, and leaves this true.
        """
        found = self.status.condition("ClusterReady") or self.status.condition("Ready")
        return found.holds if found else assumed
