"""The statuses record what a dump of Earmark's kinds would otherwise lack, so it plans as the controller does."""

from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.instance_type import InstanceType
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.cluster.clusters import Clusters
from earmark.planner.output.report import report
from tests import builders as b
from tests.planner.live_fleet import daemon_set
from tests.planner.planning import Planned

DUMPED = InferenceClass, InstanceType, InferenceCluster, NodeGroup, ModelDeployment, ModelReplica


async def test_a_dump_knows_what_pods_and_daemon_sets_hold(world):
    """Of the node's 16 CPUs, a replica has 2, a pod 4 and a DaemonSet 2. Only all three together leave too few."""
    machine = b.machine("big", 8, capacity={"cpu": 16})
    await world.start(machine, b.cluster("east", b.pool("big")), b.deployment(resources={"cpu": 2}))
    agent = daemon_set(cpu=2)
    agent["metadata"]["namespace"], marks = "team", {"app": "agent"}
    agent["spec"]["template"]["spec"]["containers"][0]["image"] = "any"
    agent["spec"]["template"]["metadata"], agent["spec"]["selector"] = {"labels": marks}, {"matchLabels": marks}
    await world.apply(agent)
    await world.run_pod("web", *world.machines, cpu=4)
    await world.plan()
    await world.reconcile_groups()
    await world.reconcile(Clusters, "east")
    dump = [document for kind in DUMPED for document in await world.items(kind)]

    await world.apply(change := b.deployment("second", resources={"cpu": 9}))
    live, from_dump = report(await world.plan()), Planned(dump, change)
    assert (from_dump.errors, len(live["nodes"])) == ([], 2)
    assert (from_dump.report["nodes"], from_dump.report["replicas"]) == (live["nodes"], live["replicas"])
