"""What ordinary pods hold of each node. NodeGroups report it, so that a dump without its pods plans correctly."""

from collections import Counter
from dataclasses import dataclass, field

from earmark.planner.snapshot import Snapshot
from earmark.planner.supply.gpus import gpus_of_pod
from earmark.planner.supply.machines import PODS, claimed_devices


@dataclass
class PodTotals:
    """The sums over one node's ordinary pods, as `podGpus`, `podRequests` and `podDevices` give them."""

    gpus: Counter[str] = field(default_factory=Counter)
    requests: Counter[str] = field(default_factory=Counter)
    devices: Counter[str] = field(default_factory=Counter)


def pod_totals(snapshot: Snapshot, cluster: str) -> dict[str, PodTotals]:
    """Return the totals of each of a cluster's Nodes that runs ordinary pods, by the Node's name."""
    totals: dict[str, PodTotals] = {}
    for pod in snapshot.cluster_pods[cluster].pods if cluster in snapshot.cluster_pods else ():
        if pod.node_name:
            on_node, shape = totals.setdefault(pod.node_name, PodTotals()), pod.needs.shape
            on_node.gpus[pod.namespace] += gpus_of_pod(snapshot.supply, shape)
            on_node.requests.update(dict(shape.resources) | {PODS: 1})
            on_node.devices.update(claimed_devices(shape))
    return totals
