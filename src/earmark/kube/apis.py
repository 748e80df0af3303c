"""Where each kind is served."""

from dataclasses import dataclass
from urllib.parse import quote

from earmark.api.base import Json, Resource

Key = tuple[str, str]
"""Namespace and name. The namespace of a cluster-scoped object is empty."""


@dataclass(frozen=True)
class Api:
    """One kind of object, and the path at which the API server serves it."""

    api_version: str
    kind: str
    plural: str

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        root = f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"
        steps = [*(("namespaces", namespace) if namespace else ()), self.plural, name, subresource]
        return "/".join([root, *(quote(step, safe="") for step in steps if step)])

    def new(self, key: Key, **body: object) -> Json:
        """Return a manifest of this kind, with the given top-level fields."""
        namespace, name = key
        metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
        return {"apiVersion": self.api_version, "kind": self.kind, "metadata": metadata, **body}


def api_of(kind: type[Resource]) -> Api:
    return Api(kind.names.api_version, kind.__name__, kind.names.plural)


def api_for(document: Json) -> Api:
    """Return where a manifest is served. The plural is derived from its kind."""
    kind = document["kind"].lower()
    if kind.endswith("s"):
        plural = f"{kind}es"
    elif kind.endswith("cy"):
        plural = f"{kind[:-1]}ies"
    else:
        plural = f"{kind}s"
    return Api(document["apiVersion"], document["kind"], plural)


def key_of(document: Json) -> Key:
    return document["metadata"].get("namespace", ""), document["metadata"]["name"]


CONFIG_MAPS = Api("v1", "ConfigMap", "configmaps")
CRDS = Api("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
DAEMON_SETS = Api("apps/v1", "DaemonSet", "daemonsets")
DEPLOYMENTS = Api("apps/v1", "Deployment", "deployments")
DEVICE_CLASSES = Api("resource.k8s.io/v1", "DeviceClass", "deviceclasses")
DISRUPTION_BUDGETS = Api("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
EVENTS = Api("v1", "Event", "events")
EVICTIONS = Api("policy/v1", "Eviction", "evictions")
JOBS = Api("batch/v1", "Job", "jobs")
LEADER_WORKER_SETS = Api("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "leaderworkersets")
LEASES = Api("coordination.k8s.io/v1", "Lease", "leases")
LIMIT_RANGES = Api("v1", "LimitRange", "limitranges")
NAMESPACES = Api("v1", "Namespace", "namespaces")
NETWORK_POLICIES = Api("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
NODES = Api("v1", "Node", "nodes")
PODS = Api("v1", "Pod", "pods")
RESOURCE_CLAIMS = Api("resource.k8s.io/v1", "ResourceClaim", "resourceclaims")
RESOURCE_CLAIM_TEMPLATES = Api("resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates")
RESOURCE_SLICES = Api("resource.k8s.io/v1", "ResourceSlice", "resourceslices")
SECRETS = Api("v1", "Secret", "secrets")
SERVICE_ACCOUNTS = Api("v1", "ServiceAccount", "serviceaccounts")
SERVICES = Api("v1", "Service", "services")
STATEFUL_SETS = Api("apps/v1", "StatefulSet", "statefulsets")
STORAGE_CLASSES = Api("storage.k8s.io/v1", "StorageClass", "storageclasses")
VOLUME_CLAIMS = Api("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
VOLUMES = Api("v1", "PersistentVolume", "persistentvolumes")
