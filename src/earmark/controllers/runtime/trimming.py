"""What is cached of a workload cluster's objects. Whole, those of ten thousand replicas would take gigabytes."""

import sys
from collections.abc import Callable

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import annotations_of, condition_of, labels_of
from earmark.api.storage import CLAIM_ANNOTATIONS, DEFAULT_CLASS_ANNOTATIONS
from earmark.kube import apis
from earmark.kube.apis import Api
from earmark.planner.demand.cluster_pods import slimmed
from earmark.workloads.engines import hints_of

_METADATA = ("name", "namespace", "uid", "resourceVersion", "creationTimestamp", "deletionTimestamp")


def _only(holder: Json, *names: str) -> Json:
    """Copy the named fields that are set. Strings are interned, since thousands of objects repeat them."""
    return {
        name: sys.intern(value) if isinstance(value, str) else value
        for name in names
        if (value := holder.get(name)) is not None
    }


def _kind_and_metadata(document: Json) -> Json:
    metadata = _only(document["metadata"], *_METADATA)
    for name in ("labels", "annotations"):
        if (pairs := document["metadata"].get(name)) is not None:
            metadata[name] = _only(pairs, *pairs)
    return _only(document, "apiVersion", "kind") | {"metadata": metadata}


def _conditions(document: Json, *types: str) -> list[Json]:
    return [
        _only(condition, "type", "status", "message", "lastTransitionTime")
        for condition in document.get("status", {}).get("conditions") or ()
        if condition["type"] in types
    ]


def _is_of_a_replica(document: Json) -> bool:
    return labels.MODEL_REPLICA in labels_of(document)


def _pod(pod: Json) -> Json:
    if not _is_of_a_replica(pod):
        return slimmed(pod)
    status = _only(pod["status"], "phase", "reason", "message", "startTime")
    status["conditions"] = _conditions(pod, "PodScheduled", "Ready")
    status["containerStatuses"] = [_container(container) for container in pod["status"].get("containerStatuses") or ()]
    if init_containers := pod["status"].get("initContainerStatuses"):
        status["initContainerStatuses"] = [_container(container) for container in init_containers]
    spec = _only(pod["spec"], "nodeName", "terminationGracePeriodSeconds")
    if not spec.get("nodeName"):  # It may need another toleration.
        spec |= _only(pod["spec"], "tolerations")
    return _kind_and_metadata(pod) | {"spec": spec, "status": status}


def _container(status: Json) -> Json:
    state = _only(status["state"], "waiting") | _exit(status["state"])
    last_state = _exit(status.get("lastState") or {})
    return (
        _only(status, "name", "ready", "restartCount")
        | {"state": state}
        | ({"lastState": last_state} if last_state else {})
    )


def _exit(state: Json) -> Json:
    """Keep how a container ended, without its termination message, which is the engine's own output."""
    terminated = state.get("terminated")
    return {"terminated": _only(terminated, "exitCode", "reason", "finishedAt")} if terminated else {}


def _node(node: Json) -> Json:
    status = _only(node.get("status", {}), "allocatable") | {"conditions": _conditions(node, "Ready")}
    status["nodeInfo"] = _only(node.get("status", {}).get("nodeInfo", {}), "kubeletVersion")
    return _kind_and_metadata(node) | {"spec": _only(node["spec"], "taints", "unschedulable"), "status": status}


def _resource_slice(resource_slice: Json) -> Json:
    """Keep the number of devices in place of their list."""
    spec = _only(resource_slice["spec"], "nodeName") | {"devices": len(resource_slice["spec"].get("devices") or ())}
    return _kind_and_metadata(resource_slice) | {"spec": spec}


def _claim(claim: Json) -> Json:
    return _kind_and_metadata(claim) | ({} if _is_of_a_replica(claim) else {"spec": claim["spec"]})


def _volume_claim(claim: Json) -> Json:
    spec = _only(claim["spec"], "accessModes", "storageClassName", "volumeName")
    return _with_annotations(claim, *CLAIM_ANNOTATIONS) | {"spec": spec}


def _volume(volume: Json) -> Json:
    spec = _only(
        volume["spec"], "accessModes", "nodeAffinity", "local", "hostPath", "awsElasticBlockStore", "gcePersistentDisk"
    )
    return _with_annotations(volume) | {"spec": spec | {"csi": _only(volume["spec"].get("csi", {}), "driver")}}


def _storage_class(storage_class: Json) -> Json:
    fields = _only(storage_class, "provisioner", "volumeBindingMode", "allowedTopologies")
    return _with_annotations(storage_class, *DEFAULT_CLASS_ANNOTATIONS) | fields


def _limit_range(limit_range: Json) -> Json:
    return _with_annotations(limit_range) | _only(limit_range, "spec")


def _with_annotations(document: Json, *names: str) -> Json:
    """Keep an object's kind and metadata, with only the named annotations."""
    trimmed = _kind_and_metadata(document)
    trimmed["metadata"]["annotations"] = _only(annotations_of(document), *names)
    return trimmed


def _workload(workload: Json) -> Json:
    """Keep only the nodes that its pods prefer, under `hints`, and why it cannot make them, under `replicaFailure`."""
    trimmed = _kind_and_metadata(workload) | {"hints": hints_of(workload) if _is_of_a_replica(workload) else {}}
    if (failure := condition_of(workload, "ReplicaFailure")).get("status") == "True":
        trimmed["replicaFailure"] = failure.get("message")
    return trimmed


TRIMS: dict[Api, Callable[[Json], Json]] = {
    apis.PODS: _pod,
    apis.NODES: _node,
    apis.RESOURCE_SLICES: _resource_slice,
    apis.RESOURCE_CLAIMS: _claim,
    apis.RESOURCE_CLAIM_TEMPLATES: _claim,
    apis.DEPLOYMENTS: _workload,
    apis.STATEFUL_SETS: _workload,
    apis.LEADER_WORKER_SETS: _workload,
}
"""The function that trims each kind before it is cached. Other kinds are cached whole."""

REFERENCED_TRIMS: dict[Api, Callable[[Json], Json]] = {
    apis.VOLUME_CLAIMS: _volume_claim,
    apis.VOLUMES: _volume,
    apis.STORAGE_CLASSES: _storage_class,
    apis.LIMIT_RANGES: _limit_range,
    apis.NAMESPACES: _with_annotations,
}
"""The kinds that are cached only because anybody's pods refer to them, each with the function that trims it."""
