"""A small platform for tests of affinity, spread and preferences."""

from tests import builders as b
from tests.planner.mixed_pods import HOST, ZONE, ZONES
from tests.planner.planning import Planned

CAPACITY, TYPE = "karpenter.sh/capacity-type", "node.kubernetes.io/instance-type"
TYPES = [
    b.instance_type("c6i.large", 0.085, spotPrice="0.04", capacity={"cpu": 2, "memory": "4Gi"}),
    b.instance_type("c6i.2xlarge", 0.32, spotPrice="0.15", capacity={"cpu": 8, "memory": "16Gi"}),
]
FIRST = {"capacityTypes": ["reserved", "on-demand"], "reservationSelectorTerms": [{"tags": {"purpose": "*"}}]}
EAST = b.cluster("east", b.choosing(zones=ZONES))
RESERVED_FIRST = b.cluster("east", b.choosing(zones=ZONES, **FIRST))


def app(name, count, *wishes, cpu="250m", **options):
    return b.pods(count, name, cpu=cpu, memory="128Mi", labels={"app": name}, **b.all_of(*wishes), **options)


def with_term(wish, **fields):
    """The result of `apart` or `beside`, with other fields in its term."""
    (affinity,) = wish["affinity"].values()
    ((term,),) = affinity.values()
    term.update(fields)
    return wish


def foreign_node(name, zone=ZONES[0], tainted=False, cpu=0, **labels):
    """A Node that is not Earmark's, and that is full unless it is given CPUs."""
    metadata = {"name": name, "labels": {"modelplane.ai/cluster": "east", HOST: name, ZONE: zone} | labels}
    spec = {"taints": [{"key": "theirs", "effect": "NoSchedule"}] if tainted else []}
    status = {"allocatable": {"cpu": str(cpu), "memory": "16Gi", "pods": "20"}}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status}


def on_nodes_of(*documents):
    """The plan of a cluster whose pods run where its first plan put them."""
    planned = Planned(*documents)
    return planned.then(list(planned.bound()), started=True, save=False)


def node_names(planned, prefix):
    """The node of each pod with such a name, once the plan is carried out."""
    given = {name: pod["spec"].get("nodeName") for (kind, _, name), pod in planned.given.items() if kind == "Pod"}
    given |= {pod["name"]: pod["node"] for pod in planned.report["pods"]}
    return [node for name, node in given.items() if node and name.startswith(prefix)]


def homes(planned, prefix):
    return set(node_names(planned, prefix))


def zones_of(planned, prefix):
    zones = [planned.nodes[node]["zone"] for node in node_names(planned, prefix)]
    return {zone: zones.count(zone) for zone in zones}
