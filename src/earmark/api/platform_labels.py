"""The labels that the kubelet, EKS, GKE and their CSI drivers put on a node by themselves."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from earmark.api import labels
from earmark.api.expected_labels import ExpectedLabels, Unknown
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_pool import CapacityType, NodePool

EKS_IMAGE = "eks.amazonaws.com/nodegroup-image"
EKS_CAPACITY_TYPE = "eks.amazonaws.com/capacityType"
EKS_TEMPLATE = "eks.amazonaws.com/sourceLaunchTemplateId"
EKS_CLUSTER = "k8s.io/cloud-provider-aws"
GKE = "cloud.google.com/"

CSI_ZONES = {labels.EKS_NODE_GROUP: "topology.ebs.csi.aws.com/zone", labels.GKE_NODE_POOL: "topology.gke.io/zone"}
"""The key under which each cloud's disk driver repeats a node's zone, by a label that only that cloud's nodes have."""

DEPRECATED_KEYS = {
    labels.ARCH: "beta.kubernetes.io/arch",
    labels.OS: "beta.kubernetes.io/os",
    labels.INSTANCE_TYPE: "beta.kubernetes.io/instance-type",
    labels.REGION: "failure-domain.beta.kubernetes.io/region",
    labels.ZONE: "failure-domain.beta.kubernetes.io/zone",
}
"""The older spelling of each of these labels, which nodes still carry."""
ZONE_KEYS = frozenset((labels.ZONE, labels.ZONE_ID, DEPRECATED_KEYS[labels.ZONE], *CSI_ZONES.values()))
"""The labels that say which zone a node is in."""

_PREFIXES = ("eks.amazonaws.com/", GKE)
_NEW_NAME = Unknown("the cloud chooses it at the launch", prefix=None)
_GROUP_NAME = Unknown(f"it changes with the pool's settings; select {labels.NODE_POOL}", prefix="earmark-")
_CLOUDS_CHOICE = Unknown("the cloud chooses it at the launch; select another label")
_FROM_NODES = Unknown("it is read from the cluster's Nodes, if they agree; plan from a dump of the cluster")
_ADD_ON = _FROM_NODES._replace(exists=False)
_ACROSS_GKE = {
    f"{GKE}gke-logging-variant": _FROM_NODES,
    f"{GKE}gke-stack-type": _FROM_NODES,
    f"{GKE}private-node": _FROM_NODES,
    f"{GKE}gke-netd-ready": _ADD_ON,
    "addon.gke.io/node-local-dns-ds-ready": _ADD_ON,
    "iam.gke.io/gke-metadata-server-enabled": _ADD_ON,
    "node.kubernetes.io/masq-agent-ds-ready": _ADD_ON,
}
"""The labels that follow from a GKE cluster's own settings, which a new node pool inherits."""

_KEYS = {labels.HOSTNAME, *DEPRECATED_KEYS.values(), *ZONE_KEYS, EKS_CLUSTER, *_ACROSS_GKE}


class NodeLaunch(NamedTuple):
    """What the platform's labels follow from."""

    cluster: InferenceCluster
    pool: NodePool | None
    type_labels: Mapping[str, str]
    of_class: InferenceClass | None
    zone: str | None
    capacity_type: CapacityType
    is_block: bool = False


def is_from_platform(key: str) -> bool:
    """Return whether a label is one that `platform_labels` knows, and that the catalogue does not."""
    return key in _KEYS or (key.startswith(_PREFIXES) and key != labels.GKE_ACCELERATOR)


def eks_capacity_type(capacity_type: CapacityType, *, is_block: bool) -> str:
    """Return a capacity type as EKS spells it. A node in an ordinary reservation is `ON_DEMAND` there."""
    return "SPOT" if capacity_type == "spot" else "CAPACITY_BLOCK" if is_block else "ON_DEMAND"


def cluster_wide_labels(nodes: Iterable[Mapping[str, str]]) -> dict[str, str] | None:
    """Return a cluster's `status.nodeLabels` from its Nodes' labels, or None if it has no Node of GKE's.

    A label on which the Nodes disagree has an empty value.
    """
    managed = [node for node in nodes if labels.GKE_NODE_POOL in node]
    values = {key: {node[key] for node in managed if key in node} for key in _ACROSS_GKE}
    return {key: seen.pop() if len(seen) == 1 else "" for key, seen in values.items() if seen} if managed else None


def platform_labels(launch: NodeLaunch) -> ExpectedLabels:
    """Return the labels that a node gets without Earmark asking for them."""
    source = launch.cluster.spec.cluster
    stable = {labels.REGION: source.region, labels.ZONE: launch.zone}
    known = {
        old: value for key, old in DEPRECATED_KEYS.items() if (value := stable.get(key, launch.type_labels.get(key)))
    }
    unknown = {labels.HOSTNAME: _NEW_NAME}
    if source.cloud is None:
        return ExpectedLabels(known, unknown)
    on_cloud = _on_eks(launch) if source.source == "EKS" else _on_gke(launch)
    for key, label in on_cloud.items():
        if isinstance(label, Unknown):
            unknown[key] = label
        elif label:
            known[key] = label
    if not launch.zone:
        unknown[labels.ZONE] = unknown[DEPRECATED_KEYS[labels.ZONE]] = _any_zone(source.region)
    return ExpectedLabels(known, unknown)


@lru_cache(maxsize=256)
def _any_zone(region: str | None) -> Unknown:
    return Unknown("list the pool's zones", prefix=region or "")


def _on_eks(launch: NodeLaunch) -> dict[str, str | Unknown | None]:
    image = (launch.pool and launch.pool.image) or ""
    is_own_image = image.startswith("ami-")  # Earmark's user data then stands in for EKS's.
    no_id = "list the pool's zones" if not launch.zone else "give what `earmark catalog` saves for the account"
    return {
        labels.EKS_NODE_GROUP: _GROUP_NAME,
        EKS_CLUSTER: _CLOUDS_CHOICE,
        EKS_CAPACITY_TYPE: eks_capacity_type(launch.capacity_type, is_block=launch.is_block),
        EKS_IMAGE: image if is_own_image else _CLOUDS_CHOICE,
        EKS_TEMPLATE: None if is_own_image else _NEW_NAME,
        "eks.amazonaws.com/sourceLaunchTemplateVersion": None if is_own_image else "1",
        CSI_ZONES[labels.EKS_NODE_GROUP]: launch.zone or _any_zone(launch.cluster.spec.cluster.region),
        labels.ZONE_ID: launch.type_labels.get(labels.ZONE_ID) or Unknown(no_id),
    }


def _on_gke(launch: NodeLaunch) -> dict[str, str | Unknown | None]:
    pool, facts, is_spot = launch.pool, launch.type_labels, launch.capacity_type == "spot"
    provisioning = launch.of_class.spec.provisioning if launch.of_class else None
    machine = provisioning.gke if provisioning else None
    is_ubuntu = ((pool and pool.image) or "").upper().startswith("UBUNTU")
    max_pods, mebibytes = (
        pool and pool.kubelet and pool.kubelet.max_pods,
        facts.get(f"{labels.INSTANCE_FACT}memory", ""),
    )
    on_node: dict[str, str | Unknown | None] = {
        labels.GKE_NODE_POOL: _GROUP_NAME,
        CSI_ZONES[labels.GKE_NODE_POOL]: launch.zone or _any_zone(launch.cluster.spec.cluster.region),
        f"{GKE}machine-family": facts.get(f"{labels.INSTANCE_FACT}family"),
        f"{GKE}gke-provisioning": "spot" if is_spot else "standard",
        f"{GKE}gke-spot": "true" if is_spot else None,
        f"{GKE}gke-os-distribution": "ubuntu" if is_ubuntu else "cos",
        f"{GKE}gke-container-runtime": "containerd",
        f"{GKE}gke-boot-disk": _CLOUDS_CHOICE,
        f"{GKE}gke-max-pods-per-node": str(max_pods) if max_pods else Unknown("set the pool's kubelet.maxPods"),
        f"{GKE}gke-cpu-scaling-level": facts.get(f"{labels.INSTANCE_FACT}cpu") or _CLOUDS_CHOICE,
        f"{GKE}gke-memory-gb-scaling-level": str(int(mebibytes) // 1000) if mebibytes.isdecimal() else _CLOUDS_CHOICE,
    }
    seen = launch.cluster.status.node_labels
    for key, label in _ACROSS_GKE.items():
        is_absent = seen is not None and key not in seen and not label.exists
        on_node[key] = None if is_absent else (seen or {}).get(key) or label
    if launch.capacity_type == "reserved":  # Only a reservation that has to be named gives this.
        on_node[f"{GKE}reservation-name"] = Unknown(f"select {labels.RESERVATION_ID}", exists=False)
    if (
        accelerator := machine.accelerator.type
        if machine and machine.accelerator
        else facts.get(labels.GKE_ACCELERATOR)
    ):
        driver = "DEFAULT" if is_ubuntu else (machine and machine.gpu_driver_version) or "LATEST"
        on_node[labels.GKE_ACCELERATOR], on_node[f"{GKE}gke-gpu"] = accelerator, "true"
        on_node[f"{GKE}gke-gpu-driver-version"] = driver.lower()
    return on_node
