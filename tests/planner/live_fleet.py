"""A running fleet without a cluster: it plans as the controller does, and plays the other controllers' part."""

import itertools
from datetime import timedelta

from earmark.api.kinds import KINDS, parse
from earmark.planner.demand.cluster_pods import ClusterNode, ClusterPods, budget_of, daemon_of, pod_of
from earmark.planner.demand.daemons import daemon_record
from earmark.planner.output import manifests
from earmark.planner.output.pod_totals import pod_totals
from earmark.planner.output.report import report
from earmark.planner.plan import plan
from earmark.planner.snapshot import Snapshots
from tests import builders as b

_KINDS = {kind.__name__: kind for kind in KINDS}
_MARKS = ("outdated", "notice", "cordoned")


def claim_template(gpus, driver="gpu.nvidia.com", namespace="team"):
    request = {"name": "gpu", "exactly": {"deviceClassName": driver, "count": gpus}}
    metadata = {"name": f"gpus-{gpus}", "namespace": namespace}
    spec = {"spec": {"devices": {"requests": [request]}}}
    return {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": metadata, "spec": spec}


def gpu_pods(count, gpus, name="pod", driver="gpu.nvidia.com", **options):
    """Ordinary pods that claim GPUs, with the template of their claim."""
    claims = [{"name": "gpus", "resourceClaimTemplateName": f"gpus-{gpus}"}]
    tolerations = [{"key": key, "operator": "Exists"} for key in ("nvidia.com/gpu", "amd.com/gpu")]
    pods = b.pods(count, name, resourceClaims=claims, tolerations=tolerations, **options)
    return [claim_template(gpus, driver, options.get("namespace", "team")), *pods]


def daemon_set(name="agent", **requests):
    spec = {
        "containers": [{"name": "agent", "resources": {"requests": requests}}],
        "tolerations": [{"operator": "Exists"}],
    }
    metadata = {"name": name, "namespace": "kube-system"}
    return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": {"template": {"spec": spec}}}


class LiveFleet:
    """All ordinary pods are in the cluster `east`. Nothing launches, starts or is evicted until `carry_out`."""

    def __init__(self, *documents, settings=None):
        self.now, self.settings, self.objects, self.last = b.NOW, settings, {}, None
        self.marked_nodes = set()
        self.apply(*documents)

    def apply(self, *documents):
        for document in b.flattened(documents):
            key = document["kind"], document["metadata"]["name"]
            if document["kind"] == "ResourceClaimTemplate":
                key = document["kind"], f"{document['metadata']['namespace']}/{key[1]}"
            if document["kind"] == "InferenceCluster":
                document = document | {"status": self._ready()}
            if document["kind"] == "Pod":
                waiting = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
                metadata = {"ownerReferences": [{"kind": "ReplicaSet"}]} | document["metadata"]
                document = {"status": {"conditions": [waiting]}} | document | {"metadata": metadata}
            self.objects[key] = self.objects.get(key, {}) | document
        return self

    def all(self, kind):
        return [document for (its_kind, _), document in self.objects.items() if its_kind == kind]

    def wait(self, **duration):
        self.now += timedelta(**duration)
        return self

    @property
    def machines(self):
        """The status of each launched node, by name."""
        return {node["name"]: node for group in self.all("NodeGroup") for node in group["status"]["nodes"]}

    def mark(self, *names, **fields):
        """Add fields to the statuses of some machines, or of all. They last for as long as each machine does."""
        for name in names or self.machines:
            self.machines[name].update(fields)
        return self

    def plan(self, save=True):
        """Plan and write the plan, as the controller does. Returns the plan's report."""
        stored = [parse(_KINDS[kind], document) for (kind, _), document in self.objects.items() if kind in _KINDS]
        daemons = tuple(("east", daemon_of(document)) for document in self.all("DaemonSet"))
        snapshot = Snapshots(what_if=False, settings=self.settings).take(stored, {"east": self._pods()}, daemons)
        result = self.last = plan(snapshot, self.now, save=save)
        for replica in result.removed:
            del self.objects["ModelReplica", replica.name]
        for replica in result.written:
            self.apply(document := manifests.model_replica(result, replica))
            document["metadata"]["creationTimestamp"] = self.now.isoformat()
        for replica in set(result.replicas) - result.written.keys():
            self.apply(manifests.with_spare_mark(result, replica, self.objects["ModelReplica", replica.name]))
        self.apply(
            [manifests.node_group(group) for group in result.state.groups.values() if group.stored or group.nodes]
        )
        self._report_nodes(launch=False)
        return report(result)

    def carry_out(self):
        """Launch every node, start every replica, and bind or evict each pod that has a new node."""
        planned = {node.name for node in self.last.nodes}
        for pod, node in self.last.nominated.get("east", {}).items():
            if pod.node_name not in planned:  # Only a node that was given up is drained.
                document = self.objects["Pod", pod.name]
                scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": self.now.isoformat()}
                document |= {"spec": document["spec"] | {"nodeName": node}, "status": {"conditions": [scheduled]}}
        for pod in self.last.evicted.get("east", {}):
            self._make_again(pod, self.last.nominated["east"].get(pod))
        for replica in self.all("ModelReplica"):
            replica.setdefault("status", self._ready())
        self._report_nodes(launch=True)
        return self

    def _make_again(self, pod, node):
        """Play the pod's controller, and the scheduler if the pod has a next node."""
        document = self.objects["Pod", pod.name]
        scheduled = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        if node:
            scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": self.now.isoformat()}
        document |= {"spec": document["spec"] | {"nodeName": node}, "status": {"conditions": [scheduled]}}

    def launch(self):
        """Launch every node, and bind no pod."""
        self._report_nodes(launch=True)
        return self

    def settle(self, save=True):
        """Plan and carry out until nothing changes. Returns the last report."""
        for _ in range(60):
            before, result = repr(self.objects), self.plan(save)
            if repr(self.carry_out().wait(minutes=6).objects) == before and not result["pods"]:
                return result
        raise AssertionError("it never settles")

    def dump(self):
        """What `kubectl get earmark` would print."""
        records = {
            document["metadata"]["name"]: daemon_record(daemon_of(document)) for document in self.all("DaemonSet")
        }
        self.objects["InferenceCluster", "east"]["status"]["daemonSets"] = records
        return [document for (kind, _), document in self.objects.items() if kind in _KINDS]

    def emptying(self):
        """The nodes that the last plan is taking replicas or pods off."""
        leaving = itertools.chain(*(deployment.leaving for deployment in self.last.deployments.values()))
        with_replicas = {node.name for node in self.last.state.nodes_of(leaving)}
        return with_replicas | {pod.node_name for pod in self.last.nominated.get("east", {}) if pod.node_name}

    def _ready(self):
        return {"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": self.now.isoformat()}]}

    def _pods(self):
        templates = self.all("ResourceClaimTemplate")
        claims = {
            (claim["kind"], claim["metadata"]["namespace"], claim["metadata"]["name"]): claim for claim in templates
        }
        nodes = {"system": ClusterNode({}, (), {}, False, False)}
        nodes |= dict.fromkeys(self.marked_nodes, ClusterNode({}, (), {}, False, do_not_disrupt=True))
        nominated = self.last.nominated.get("east", {}) if self.last else {}
        return ClusterPods(
            [pod_of(document, claims, what_if=False) for document in self.all("Pod")],
            nodes,
            [budget_of(document) for document in self.all("PodDisruptionBudget")],
            {pod.key: node for pod, node in nominated.items()},
        )

    def _report_nodes(self, launch):
        """A machine that the plan gave up stays, cordoned, for as long as it runs pods."""
        self.last.snapshot.cluster_pods["east"].pods[:] = self._pods().pods
        totals = pod_totals(self.last.snapshot, "east")
        for group in self.all("NodeGroup"):
            before = {node["name"]: node for node in group.get("status", {}).get("nodes", [])}
            planned, reservation = group["spec"]["nodes"], group["spec"].get("reservation")
            nodes = []
            for name in dict.fromkeys([*(planned if launch else ()), *before]):
                node = {"name": name, "nodeName": name, "ready": name in planned}
                node |= {field: value for field, value in before.get(name, {}).items() if field in _MARKS}
                node |= {"reservationID": reservation["id"]} if reservation else {}
                if held := totals.get(name):
                    node |= {"hasPods": True, "podGpus": dict(held.gpus)}
                    node |= {"podRequests": dict(held.requests), "podDevices": dict(held.devices)}
                if name not in planned:
                    node["drainingSince"] = before[name].get("drainingSince", self.now.isoformat())
                if name in planned or held:
                    nodes.append(node)
            group["status"] = self._ready() | group.get("status", {}) | {"nodes": nodes}
        for reservation in self.all("CapacityReservation"):
            identity, status = reservation["spec"]["eks"]["id"], reservation["status"]
            machines = (node for group in self.all("NodeGroup") for node in group["status"]["nodes"])
            used = sum(node.get("reservationID") == identity for node in machines)
            reservation["status"] = status | {"used": used, "available": max(0, status["total"] - used)}
