"""A live fleet whose Nodes need not be what the plan expected, with a scheduler that binds only what fits them."""

from collections import Counter

from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import parse
from earmark.api.node_group import NodeGroup
from earmark.controllers.nodegroup import observations
from earmark.controllers.nodegroup.health import FaultTimer
from earmark.matching.requirements import meets_all
from earmark.matching.taints import first_untolerated
from earmark.planner.demand.cluster_pods import node_of
from earmark.planner.settings import Settings
from earmark.planner.supply.observed_nodes import observation_of
from earmark.workloads.nodes import plain_class
from tests.planner.live_fleet import LiveFleet

_PATIENCE = observations.patience(Settings())


class RealNodes(LiveFleet):
    """Set the attributes to say how each Node differs from its NodeGroup's spec."""

    def __init__(self, *documents):
        self.allocatable = {}
        """By instance type."""
        self.taints, self.lost_labels, self.daemon_requests = [], (), {}
        self.turns_down = lambda node: False
        """Stands for a rule of the scheduler that the planner knows nothing of."""
        self.launched = []
        """The type of each machine that there has ever been."""
        self._joined, self._timers = {}, {}
        super().__init__(*documents)

    def run(self, minutes):
        for _ in range(minutes // 2):
            self.report = self.plan()
            self.carry_out().wait(minutes=2)
        return self

    @property
    def types(self):
        return sorted(
            group["spec"]["instanceType"] for group in self.all("NodeGroup") for _ in group["status"]["nodes"]
        )

    @property
    def pending(self):
        return [pod["metadata"]["name"] for pod in self.all("Pod") if "nodeName" not in pod["spec"]]

    def carry_out(self):
        """Launch every node. A pod is bound, or moved, only to a Node that was there before and that takes it."""
        nominated, nodes = self.last.nominated.get("east", {}), self._nodes()
        taken = {pod: name for pod, name in nominated.items() if name in nodes and self._takes(nodes[name], pod)}
        self.last.nominated["east"] = taken
        super().carry_out()
        self.last.nominated["east"] = nominated
        self._observe(bound=taken)
        return self

    def _takes(self, node, pod):
        constraints, room = pod.needs.constraints, Counter(node.allocatable) - Counter(self.daemon_requests)
        return (
            all(amount <= room[name] for name, amount in pod.needs.shape.resources)
            and any(meets_all(node.labels, term) for term in constraints.terms)
            and not (first_untolerated(node.taints, constraints.tolerations) or self.turns_down(node))
        )

    def _nodes(self):
        nodes = {}
        for group in self.all("NodeGroup"):
            spec = group["spec"]
            marks = {key: value for key, value in spec["labels"].items() if key not in self.lost_labels}
            status = {"allocatable": spec["capacity"] | self.allocatable.get(spec["instanceType"], {})}
            document = {"metadata": {"labels": spec["typeLabels"] | marks}, "spec": {"taints": self.taints}}
            nodes |= {node["name"]: node_of(document | {"status": status}) for node in group["status"]["nodes"]}
        return nodes

    def _pods(self):
        cluster_pods = super()._pods()
        if all("status" in group for group in self.all("NodeGroup")):
            cluster_pods.nodes |= self._nodes()
        return cluster_pods

    def _report_nodes(self, launch):
        super()._report_nodes(launch)
        self._joined = {name: joined for name, joined in self._joined.items() if name in self.machines}
        for group in self.all("NodeGroup"):
            for node in group["status"]["nodes"]:
                if node["name"] not in self._joined:
                    self._joined[node["name"]] = self.now
                    self.launched.append(group["spec"]["instanceType"])
                if not node.get("hasPods"):
                    node["newUntil"] = (self._joined[node["name"]] + 2 * _PATIENCE).isoformat()

    def _observe(self, bound):
        """Play the part of the node group controller."""
        cluster, nodes = parse(InferenceCluster, self.objects["InferenceCluster", "east"]), self._nodes()
        for document in self.all("NodeGroup"):
            group = parse(NodeGroup, document)
            present = {node.name: observation_of(nodes[node.name], self.daemon_requests) for node in group.status.nodes}
            seen = observations.observed_after(group, cluster, plain_class(group, "EKS"), present)
            nominations = observations.waiting_pods(self.last, group, nodes.get)
            waiting = {key: (pod, node) for key, (pod, node) in nominations.items() if pod not in bound}
            late = self._timers.setdefault(group.name, FaultTimer()).observe(waiting, None, self.now, _PATIENCE)
            unbound = observations.unbound_after(self.last, group, map(waiting.get, late), nodes.get, self.now)
            document["status"] |= {"observedNode": seen and seen.dump(), "unboundPods": [it.dump() for it in unbound]}
