"""The pod that keeps an evicted pod's successors off a held node, when they tolerate its taint as they do every taint.

The scheduler honours the anti-affinity of any pod that is bound, so this one does its job even if it never starts.
"""

import orjson

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import labels_of
from earmark.kube import apis
from earmark.planner.demand.pod_topology import PER_POD_LABELS

_IMAGE = "registry.k8s.io/pause:3.10"


def tolerates_any_hold(pod: Json) -> bool:
    return any(
        toleration.get("operator") == "Exists"
        and toleration.get("key", "") in ("", labels.HELD)
        and toleration.get("effect", "") in ("", "NoSchedule")
        for toleration in pod["spec"].get("tolerations") or ()
    )


def hold_pod(node: Json, evicted: Json) -> Json:
    """Return the pod that repels from a Node the pods that have the evicted one's namespace and labels."""
    shared = {key: value for key, value in labels_of(evicted).items() if key not in PER_POD_LABELS}
    term = {
        "topologyKey": labels.HOSTNAME,
        "namespaces": [evicted["metadata"]["namespace"]],
        "labelSelector": {"matchLabels": shared},
    }
    owner = {"apiVersion": "v1", "kind": "Node", "name": node["metadata"]["name"], "uid": node["metadata"]["uid"]}
    name = labels.derived_name("hold", orjson.dumps([owner, term], option=orjson.OPT_SORT_KEYS).decode(), digits=16)
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    spec = {
        "nodeName": owner["name"],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
        "tolerations": [{"operator": "Exists"}],
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 0,
        "securityContext": {"runAsNonRoot": True, "runAsUser": 65535, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{"name": "pause", "image": _IMAGE, "securityContext": confined}],
    }
    pod = apis.PODS.new((labels.SYSTEM_NAMESPACE, name), spec=spec)
    # A pod that its Node owns holds up no drain, and goes with that Node.
    pod["metadata"] |= {"labels": {labels.HELD: "true"}, "ownerReferences": [owner]}
    return pod


def is_hold_pod(pod: Json) -> bool:
    return labels.HELD in labels_of(pod) and pod["metadata"]["namespace"] == labels.SYSTEM_NAMESPACE
