"""A stand-in for Karpenter, which acts in a cluster of the local fleet by Karpenter's own rules of what is its own.

It launches a node for each unschedulable pod that its NodePool could hold, whoever else may do so. It removes the
empty nodes that have a NodeClaim. It shares no code with Earmark.
"""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from tests.driving import as_list, eventually

NODE_LABELS = {
    "karpenter.sh/nodepool": "default",
    "karpenter.k8s.aws/ec2nodeclass": "default",
    "karpenter.sh/capacity-type": "on-demand",
    "kubernetes.io/os": "linux",
}
_CAPACITY = {"cpu": "2", "memory": "4Gi", "pods": "10"}
_LAUNCH_SECONDS = 3
"""Long enough for another autoscaler to see the pod pending too."""
_RENEW_SECONDS = 10


def _crd(kind):
    plural = f"{kind.lower()}s"
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
    spec = {
        "group": "karpenter.sh",
        "scope": "Cluster",
        "names": {"kind": kind, "plural": plural},
        "versions": [version],
    }
    return _object("apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{plural}.karpenter.sh", spec=spec)


def _object(api_version, kind, name, metadata=None, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name} | (metadata or {})} | fields


def _passes(test):
    value = NODE_LABELS.get(test["key"])
    is_listed = value in test.get("values", ())
    return {"In": is_listed, "NotIn": not is_listed, "Exists": bool(value), "DoesNotExist": not value}[test["operator"]]


def _wants_a_node(pod):
    spec, conditions = pod["spec"], pod["status"].get("conditions", ())
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", [{}])
    return (
        any(condition.get("reason") == "Unschedulable" for condition in conditions)
        and spec.get("nodeSelector", {}).items() <= NODE_LABELS.items()
        and any(all(map(_passes, term.get("matchExpressions", ()))) for term in terms)
    )


class Karpenter:
    def __init__(self, fleet, cluster):
        self._fleet, self._context = fleet, f"--context={cluster}"
        self.launched_for = {}
        """By NodeClaim: the pod for which it was made, as NAMESPACE/NAME."""
        self.removed = set()
        self.lost = set()
        """Its Nodes that somebody else deleted or cordoned."""
        self.other_nodes = set()
        """Every Node of another tool that it has seen."""
        self._launched_at, self._registered, self._renewed_at = {}, set(), 0

    def _kubectl(self, *args, **options):
        return self._fleet.kubectl(self._context, *args, **options)

    def _apply(self, *documents):
        self._kubectl("apply", "-f", "-", input=as_list(*documents))

    @contextlib.contextmanager
    def running(self):
        self._apply(_crd("NodePool"), _crd("NodeClaim"))
        node_pool = as_list(_object("karpenter.sh/v1", "NodePool", "default"))
        eventually(lambda: not self._kubectl("apply", "-f", "-", input=node_pool, check=False).returncode)
        stopped = threading.Event()

        def run():
            while not stopped.wait(0.3):
                self._reconcile()

        with ThreadPoolExecutor(1) as thread:
            outcome = thread.submit(run)
            try:
                yield self
            finally:
                stopped.set()
                outcome.result()

    def _reconcile(self):
        nodes = {node["metadata"]["name"]: node for node in self._fleet.items(self._context, "nodes")}
        pods = {
            f"{pod['metadata']['namespace']}/{pod['metadata']['name']}": pod
            for pod in self._fleet.items(self._context, "pods", "-A")
        }
        self.other_nodes |= nodes.keys() - self.launched_for.keys()
        self.lost |= {
            name for name in self._registered if name not in nodes or nodes[name]["spec"].get("unschedulable")
        }
        pending = {key for key, pod in pods.items() if _wants_a_node(pod)}
        for key in sorted(pending - set(self.launched_for.values())):
            self._launch(key)
        for name, since in list(self._launched_at.items()):
            if time.monotonic() - since >= _LAUNCH_SECONDS:
                self._register(name)
        for name in list(self._registered) if not pending else ():
            if not any(pod["spec"].get("nodeName") == name for pod in pods.values()):
                self._remove(name)
        self._renew_leases()

    def _launch(self, pod_key):
        name = f"default-{len(self.launched_for)}"
        self.launched_for[name], self._launched_at[name] = pod_key, time.monotonic()
        self._apply(_object("karpenter.sh/v1", "NodeClaim", name))

    def _register(self, name):
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now, "lastTransitionTime": now}
        status = {"capacity": _CAPACITY, "allocatable": _CAPACITY, "conditions": [ready]}
        self._apply(_object("v1", "Node", name, {"labels": NODE_LABELS}, status=status))
        del self._launched_at[name]
        self._registered.add(name)

    def _remove(self, name):
        self._registered.remove(name)
        self.removed.add(name)
        self._kubectl("delete", f"node/{name}", f"nodeclaim/{name}")

    def _renew_leases(self):
        if self._registered and time.monotonic() - self._renewed_at >= _RENEW_SECONDS:
            self._renewed_at, spec = time.monotonic(), {"renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"}
            in_namespace = {"namespace": "kube-node-lease"}
            self._apply(
                *(
                    _object("coordination.k8s.io/v1", "Lease", name, in_namespace, spec=spec)
                    for name in self._registered
                )
            )
