"""The DRA drivers that publish a cloud cluster's devices, as Helm releases."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.inference_class import NVIDIA, InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.providers import PROVIDERS

NAMESPACE = "earmark-drivers"
EFA = "efa.networking.k8s.aws"


class Chart(NamedTuple):
    name: str
    version: str | None = None
    repository: str | None = None


CHARTS = {
    NVIDIA: Chart("oci://registry.k8s.io/dra-driver-nvidia/charts/dra-driver-nvidia-gpu", "0.4.0"),
    EFA: Chart("aws-dranet", "1.0.0", "https://aws.github.io/eks-charts"),
}
"""By the DeviceClass that each makes."""


@dataclass(frozen=True)
class Release:
    name: str
    device_class: str
    chart: Chart
    values: Json
    namespace: str = NAMESPACE


def _nvidia_values(source: str) -> Json:
    # On our nodes only, so that an adopted cluster's own GPUs are not offered twice.
    ours = [{"key": key, "operator": "Exists"} for key in (labels.NODE_GROUP, labels.NVIDIA_PRESENT)]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": ours}]}}
    return {
        "gpuResourcesEnabledOverride": True,
        "nvidiaDriverRoot": PROVIDERS[source].nvidia_driver_root if source in PROVIDERS else "/",
        "resources": {"computeDomains": {"enabled": False}},
        "kubeletPlugin": {"affinity": {"nodeAffinity": required}, "tolerations": [{"operator": "Exists"}]},
    }


def releases(source: str, charts: Mapping[str, Chart]) -> list[Release]:
    ours = {"nodeSelector": {labels.FABRIC: "EFA"}, "tolerations": [{"operator": "Exists"}]}
    return [
        Release("earmark-nvidia", NVIDIA, charts[NVIDIA], _nvidia_values(source)),
        Release("earmark-efa", EFA, charts[EFA], ours),
    ]


def device_classes_needed(cluster: InferenceCluster, classes: Iterable[InferenceClass]) -> set[str]:
    nvidia = any(each.driver == NVIDIA and each.claim == "DRA" for found in classes for each in found.spec.devices)
    efa = any(each.fabric and each.fabric.type == "EFA" for each in cluster.pools)
    return {name for name, needed in ((NVIDIA, nvidia), (EFA, efa)) if needed}


def namespace_and_quota() -> list[Json]:
    """GKE admits a driver's critical-priority pods only where a quota covers them."""
    marks = {labels.MANAGED: "true", "pod-security.kubernetes.io/enforce": "privileged"}
    critical = {
        "scopeName": "PriorityClass",
        "operator": "In",
        "values": ["system-node-critical", "system-cluster-critical"],
    }
    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": marks}},
        {
            "apiVersion": "v1",
            "kind": "ResourceQuota",
            "metadata": {"name": "critical-pods", "namespace": NAMESPACE},
            "spec": {"hard": {"pods": "20000"}, "scopeSelector": {"matchExpressions": [critical]}},
        },
    ]
