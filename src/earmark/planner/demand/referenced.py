"""The objects of a cluster, other than a pod itself, that decide what the pod needs."""

from collections.abc import Mapping

from earmark.api.base import Json

Referenced = Mapping[tuple[str, str, str], Json]
"""Such objects by kind, namespace and name. The namespace of a cluster-scoped one is empty."""

NAMESPACED_KINDS = {
    "ResourceClaim": "resource.k8s.io",
    "ResourceClaimTemplate": "resource.k8s.io",
    "PersistentVolumeClaim": "",
    "LimitRange": "",
}
"""Each kind with its API group."""

CLUSTER_SCOPED_KINDS = {"PersistentVolume": "", "StorageClass": "storage.k8s.io", "Namespace": ""}
