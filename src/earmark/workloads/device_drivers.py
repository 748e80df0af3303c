"""The DRA drivers that publish a cloud cluster's devices, as Helm releases."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.inference_class import NVIDIA, InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.providers import PROVIDERS

NAMESPACE = labels.DRIVERS_NAMESPACE
EFA = "efa.networking.k8s.aws"


class Chart(NamedTuple):
    """A Helm chart, by its OCI reference or by its name in a repository."""

    name: str
    version: str | None = None
    repository: str | None = None


CHARTS = {
    NVIDIA: Chart("oci://registry.k8s.io/dra-driver-nvidia/charts/dra-driver-nvidia-gpu", "0.4.0"),
    EFA: Chart("aws-dranet", "1.0.0", "https://aws.github.io/eks-charts"),
}
"""The chart of each driver, by the DeviceClass that it creates."""


@dataclass(frozen=True)
class Release:
    """A Helm release of one DRA driver, and the DeviceClass that shows it to be installed."""

    name: str
    device_class: str
    chart: Chart
    values: Json
    namespace: str = NAMESPACE


def _nvidia_values(source: str) -> Json:
    # On our nodes only, so that an adopted cluster's own GPUs are not offered twice.
    our_nodes = [{"key": key, "operator": "Exists"} for key in (labels.NODE_GROUP, labels.NVIDIA_PRESENT)]
    our_nodes.append({"key": labels.DEVICE_PLUGIN, "operator": "DoesNotExist"})
    required = {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": our_nodes}]}
    }
    return {
        "gpuResourcesEnabledOverride": True,
        "nvidiaDriverRoot": PROVIDERS[source].nvidia_driver_root if source in PROVIDERS else "/",
        "resources": {"computeDomains": {"enabled": False}},
        "kubeletPlugin": {"affinity": {"nodeAffinity": required}, "tolerations": [{"operator": "Exists"}]},
    }


def releases(source: str, charts: Mapping[str, Chart]) -> list[Release]:
    """Return the release of every driver, with its values for a cluster from this source."""
    efa_values = {"nodeSelector": {labels.FABRIC: "EFA"}, "tolerations": [{"operator": "Exists"}]}
    return [
        Release("earmark-nvidia", NVIDIA, charts[NVIDIA], _nvidia_values(source)),
        Release("earmark-efa", EFA, charts[EFA], efa_values),
    ]


def device_classes_needed(cluster: InferenceCluster, classes: Iterable[InferenceClass]) -> set[str]:
    """Return the DeviceClasses whose drivers the cluster needs, given the classes of its pools."""
    needed = set()
    devices = (device for inference_class in classes for device in inference_class.spec.devices)
    if any(device.driver == NVIDIA and device.claim == "DRA" for device in devices):
        needed.add(NVIDIA)
    if any(pool.fabric and pool.fabric.type == "EFA" for pool in cluster.pools):
        needed.add(EFA)
    return needed


def namespace_and_quota() -> list[Json]:
    """Return the drivers' Namespace and its ResourceQuota.

    GKE admits a driver's critical-priority pods only where a quota covers them.
    """
    namespace_labels = {labels.MANAGED: "true", "pod-security.kubernetes.io/enforce": "privileged"}
    critical = {
        "scopeName": "PriorityClass",
        "operator": "In",
        "values": ["system-node-critical", "system-cluster-critical"],
    }
    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": namespace_labels}},
        {
            "apiVersion": "v1",
            "kind": "ResourceQuota",
            "metadata": {"name": "critical-pods", "namespace": NAMESPACE},
            "spec": {"hard": {"pods": "20000"}, "scopeSelector": {"matchExpressions": [critical]}},
        },
    ]
