"""What is kept of a workload cluster's objects. Whole, those of ten thousand replicas would take gigabytes."""

import sys
from collections.abc import Callable

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import labels_of
from earmark.kube import apis
from earmark.kube.apis import Api
from earmark.planner.demand.cluster_pods import slimmed
from earmark.workloads.engines import hints_of

_METADATA = ("name", "namespace", "uid", "resourceVersion", "creationTimestamp", "deletionTimestamp")


def _only(holder: Json, *names: str) -> Json:
    return {
        name: sys.intern(each) if isinstance(each, str) else each
        for name in names
        if (each := holder.get(name)) is not None
    }


def _head(document: Json) -> Json:
    given = document["metadata"]
    marks = {name: _only(given[name], *given[name]) for name in ("labels", "annotations") if name in given}
    return _only(document, "apiVersion", "kind") | {"metadata": _only(given, *_METADATA) | marks}


def _conditions(document: Json, *types: str) -> list[Json]:
    found = (each for each in document.get("status", {}).get("conditions") or () if each["type"] in types)
    return [_only(each, "type", "status", "message", "lastTransitionTime") for each in found]


def _pod(pod: Json) -> Json:
    if labels.MODEL_REPLICA not in labels_of(pod):
        return slimmed(pod)
    containers = [
        _only(each, "name", "restartCount") | {"state": _only(each["state"], "waiting", "terminated")}
        for each in pod["status"].get("containerStatuses") or ()
    ]
    status = _only(pod["status"], "phase") | {"conditions": _conditions(pod, "PodScheduled", "Ready")}
    return _head(pod) | {"spec": _only(pod["spec"], "nodeName"), "status": status | {"containerStatuses": containers}}


def _node(node: Json) -> Json:
    status = _only(node.get("status", {}), "allocatable") | {"conditions": _conditions(node, "Ready")}
    return _head(node) | {"spec": _only(node["spec"], "taints", "unschedulable"), "status": status}


def _slice(document: Json) -> Json:
    return _head(document) | {
        "spec": _only(document["spec"], "nodeName") | {"devices": len(document["spec"].get("devices") or ())}
    }


def _claim(claim: Json) -> Json:
    return _head(claim) | ({} if labels.MODEL_REPLICA in labels_of(claim) else {"spec": claim["spec"]})


def _runner(document: Json) -> Json:
    return _head(document) | {"hints": hints_of(document) if labels.MODEL_REPLICA in labels_of(document) else {}}


TRIMS: dict[Api, Callable[[Json], Json]] = {
    apis.PODS: _pod,
    apis.NODES: _node,
    apis.RESOURCE_SLICES: _slice,
    apis.RESOURCE_CLAIMS: _claim,
    apis.RESOURCE_CLAIM_TEMPLATES: _claim,
    apis.DEPLOYMENTS: _runner,
    apis.STATEFUL_SETS: _runner,
    apis.LEADER_WORKER_SETS: _runner,
}
