"""The labels and taints with which a simulated machine registers. Values that a cloud would choose are made up."""

import re

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup
from earmark.api.node_marks import GKE_GPU_TAINT
from earmark.api.platform_labels import (
    EKS_IMAGE,
    EKS_TEMPLATE,
    GKE,
    NodeLaunch,
    platform_labels,
)
from earmark.clouds.ownership import owned_name
from earmark.workloads.nodes import node_labels, node_taints

_USUAL_VALUES = {
    EKS_IMAGE: "ami-simulated",
    EKS_TEMPLATE: "lt-simulated",
    f"{GKE}gke-boot-disk": "pd-balanced",
    f"{GKE}gke-logging-variant": "DEFAULT",
    f"{GKE}gke-max-pods-per-node": "110",
    f"{GKE}gke-stack-type": "IPV4",
    f"{GKE}private-node": "false",
}


def registered_labels(
    cluster: InferenceCluster, group: NodeGroup, of_class: InferenceClass, zone: str, *, is_block: bool
) -> dict[str, str]:
    """Return the labels of a group's machines in a zone, but for the host name."""
    spec, region = group.spec, cluster.spec.cluster.region or ""
    place = {labels.REGION: region, labels.ZONE: zone, labels.INSTANCE_TYPE: spec.instance_type or ""}
    of_type = {labels.OS: "linux", labels.ARCH: "amd64"} | spec.type_labels | place
    launch = NodeLaunch(cluster, cluster.pool(spec.pool_name), of_type, of_class, zone, spec.capacity_type, is_block)
    platform = platform_labels(launch)
    values = _USUAL_VALUES | {
        labels.EKS_NODE_GROUP: owned_name(cluster, group.cloud_key),
        labels.GKE_NODE_POOL: owned_name(cluster, group.cloud_key, limit=39),
        labels.ZONE_ID: _zone_id(region, zone),
    }
    present = (key for key, label in platform.unknown.items() if label.exists and key != labels.HOSTNAME)
    made_up = {key: values.get(key, "simulated") for key in present}
    return of_type | node_labels(group, of_class, block=is_block) | place | made_up | platform


def registered_taints(group: NodeGroup, of_class: InferenceClass) -> list[Json]:
    """Return the taints of a group's machines, with the one that GKE puts on GPUs which no class describes."""
    taints = node_taints(group, of_class)
    has_gpu_taint = any((taint["key"], taint["effect"]) == (labels.NVIDIA_GPU, "NoSchedule") for taint in taints)
    is_tainted_by_gke = labels.GKE_ACCELERATOR in group.spec.type_labels and not of_class.spec.devices
    return [*taints, GKE_GPU_TAINT.dump()] if is_tainted_by_gke and not has_gpu_taint else taints


def _zone_id(region: str, zone: str) -> str:
    """Make up the id of an EC2 zone, such as `use1-az2` for `us-east-1b`."""
    area, _, rest = region.partition("-")
    initials = re.sub(r"(north|south|east|west|central|gov)-?", lambda word: word[1][0], rest)
    return f"{area}{initials}-az{(ord(zone[-1]) - ord('a')) % 26 + 1}"
