"""An independent check of a plan against its manifests. It shares no code with the planner."""

import re
from collections import Counter, defaultdict

from tests.builders import stamp


def faults(planned):
    by_kind = defaultdict(dict)
    for (kind, _, name), document in planned.given.items():
        by_kind[kind][name] = document
    pools = {
        (name, pool["name"]): pool for name, c in by_kind["InferenceCluster"].items() for pool in c["spec"]["nodePools"]
    }
    yield from _node_faults(planned, by_kind, pools)
    used = defaultdict(Counter)
    for replica in planned.report["replicas"]:
        yield from _replica_faults(planned, by_kind, pools, replica, used)
    for name, amounts in used.items():
        of = planned.nodes[name]["instanceType"]
        capacity = by_kind["InstanceType"].get(of, {"spec": {}})["spec"].get("capacity", {})
        if amounts["gpus"] > by_kind["InferenceClass"][of]["spec"]["devices"][0]["count"] or amounts[
            "cpu"
        ] > capacity.get("cpu", 1e9):
            yield f"{name} is overcommitted"
    for name, node in planned.nodes.items():
        pool = pools[node["cluster"], node["pool"]]
        peers = sum(
            (each["cluster"], each["pool"]) == (node["cluster"], node["pool"]) for each in planned.nodes.values()
        )
        if name not in used and peers > _bounds(pool)[0]:
            yield f"{name} is idle above the pool's minimum"
    for name, deployment in by_kind["ModelDeployment"].items():
        wanted, clusters = deployment["spec"]["replicas"], planned.where("cluster", name)
        # One that must move and has nowhere to go serves on, and its replacement counts as unplaced.
        stuck = len(planned.plan.deployments[deployment["metadata"]["namespace"], name].leaving)
        if clusters.total() - stuck + planned.unplaced.get(name, 0) != wanted:
            yield f"{name} has the wrong number of replicas"
        spread = deployment["spec"]["template"]["spec"]["placement"].get("minClusters", 1)
        if name not in planned.unplaced and len(clusters) < min(spread, wanted):
            yield f"{name} is on too few clusters"


def _bounds(pool):
    return (pool.get("minNodeCount", 0), pool["maxNodeCount"]) if "maxNodeCount" in pool else (pool["nodeCount"],) * 2


def _node_faults(planned, by_kind, pools):
    nodes = planned.report["nodes"]
    if len(planned.nodes) != len(nodes):
        yield "node names repeat"
    sizes = Counter((each["cluster"], each["pool"]) for each in nodes)
    for key, pool in pools.items():
        types = pool.get("capacityTypes", ["reserved" if "reservationRef" in pool else "on-demand"])
        if sizes[key] > _bounds(pool)[1] or (sizes[key] < _bounds(pool)[0] and types != ["reserved"]):
            yield f"{key} is out of bounds"
        if any(each["capacityType"] not in types for each in nodes if (each["cluster"], each["pool"]) == key):
            yield f"{key} has a node of the wrong capacity type"
    for node in (each for each in nodes if each["reservation"]):
        reservation, pool = by_kind["CapacityReservation"][node["reservation"]], pools[node["cluster"], node["pool"]]
        status, region = (
            reservation["status"],
            by_kind["InferenceCluster"][node["cluster"]]["spec"]["cluster"]["eks"]["region"],
        )
        if sum(each["reservation"] == node["reservation"] for each in nodes) > status["available"]:
            yield f"{node['reservation']} is overdrawn"
        if (status["state"], status["instanceType"], status["zone"]) != ("Active", node["instanceType"], f"{region}a"):
            yield f"{node['name']} does not match its reservation"
        if reservation["spec"]["eks"]["type"] == "CapacityBlock" and status.get("endTime", "9") <= stamp(minutes=70):
            yield f"{node['name']} is in a drain window"
        if pool.get("reservationRef", {}).get("name") not in (None, node["reservation"]):
            yield f"{node['name']} is not on its pool's reservation"


def _replica_faults(planned, by_kind, pools, replica, used):
    template = by_kind["ModelDeployment"][replica["deployment"]]["spec"]["template"]["spec"]
    cluster, homes = (
        by_kind["InferenceCluster"][replica["cluster"]],
        [planned.nodes[each["node"]] for each in replica["pods"]],
    )
    if (
        not template.get("clusterSelector", {}).get("matchLabels", {}).items()
        <= cluster["metadata"].get("labels", {}).items()
    ):
        yield f"{replica['name']} is on a cluster that it does not select"
    for node in homes:
        tainted = cluster["spec"].get("taints") or pools[node["cluster"], node["pool"]].get("taints")
        if node["cluster"] != replica["cluster"] or (tainted and not template.get("tolerations")):
            yield f"{replica['name']} is on the wrong cluster, or a tainted one"
        if not _may_use(
            replica["namespace"], template["placement"], node, by_kind["CapacityReservation"].get(node["reservation"])
        ):
            yield f"{replica['name']} is on capacity that it may not use"
    for engine in template["engines"]:
        members = [each for each in engine["members"] for _ in range(each.get("worker", {}).get("nodes", 1))]
        own, homes = homes[: len(members) * engine["copies"]], homes[len(members) * engine["copies"] :]
        if len(own) != len(members) * engine["copies"] or len({each["nodeGroup"] for each in own}) != 1:
            yield f"an engine of {replica['name']} is incomplete or split"
        taken = set()
        for position, (member, node) in enumerate(zip(members * engine["copies"], own, strict=True)):
            if "nodeSelector" not in member:
                continue
            if (copy_on_node := (position // len(members), node["name"])) in taken:
                yield f"a gang of {replica['name']} shares a node"
            taken.add(copy_on_node)
            (request,) = member["nodeSelector"]["devices"]
            memory = by_kind["InferenceClass"][node["instanceType"]]["spec"]["devices"][0]["capacity"]["memory"][
                "value"
            ]
            if int(memory[:-2]) < int(re.search(r'"(\d+)Gi"', request["selectors"][0]["cel"])[1]):
                yield f"{replica['name']} is on the wrong GPU"
            cpu = member["template"]["spec"]["containers"][0].get("resources", {}).get("requests", {}).get("cpu", 0)
            used[node["name"]].update(gpus=request["count"], cpu=cpu)


def _may_use(namespace, placement, node, reservation):
    if placement.get("reservation") not in (None, node["reservation"]):
        return False
    if reservation is None:
        return placement.get("capacity") != "RequireReserved" and (placement.get("capacity"), node["capacityType"]) != (
            "RequireOnDemand",
            "spot",
        )
    if placement.get("capacity") == "RequireOnDemand" and reservation["spec"]["eks"]["type"] == "CapacityBlock":
        return False
    return namespace in reservation["spec"].get("access", {}).get("namespaces", [namespace])
