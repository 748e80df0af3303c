"""A control plane that is restored from a backup keeps the machines that it has forgotten."""

from earmark.api.inference_cluster import InferenceCluster
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.cluster.clusters import Clusters
from earmark.controllers.model.replicas import Replicas
from earmark.kube import apis
from tests import builders as b
from tests.controllers.machine_steps import (
    cordoned,
    evicted,
    finish_pods,
    group,
    lose_kubelets,
    lose_nodes,
    outlast_the_repair_time,
    says,
    start,
)


async def forget(world, *kinds):
    for kind in kinds:
        for document in await world.items(kind):
            await world.erase(kind, apis.key_of(document))


async def settle(world):
    for minutes in (0, 0, 21, 0):
        await world.plan()
        await world.reconcile_groups(minutes=minutes)


async def test_a_node_group_that_is_lost_is_made_again_around_its_machines(world):
    machines = await start(world, 2)
    await forget(world, NodeGroup)
    await settle(world)
    assert (world.machines, await cordoned(world), says(world, "Ready")) == (set(machines), set(), "Available")


async def test_machines_whose_replicas_are_lost_stay_until_the_replicas_come_back(world):
    machines = await start(world, 2)
    await forget(world, ModelDeployment, ModelReplica)
    await world.patch(NodeGroup, group(world).key, {"spec": {"size": 0, "nodes": []}})
    await world.set_status(NodeGroup, group(world).key, {"nodes": []})
    await settle(world)
    assert (world.machines, await evicted(world), says(world, "NodesDrained")) == (set(machines), set(), "DrainBlocked")

    await world.apply(b.deployment(replicas=2))
    world.fails = lambda method, path: "modelreplicas" in path  # The nodes are asked for before the replicas exist.
    await world.plan()
    await world.reconcile_groups()
    assert len(world.machines) == 4
    world.fails = lambda method, path: False
    await settle(world)
    assert (world.machines, await cordoned(world), says(world, "Ready")) == (set(machines), set(), "Available")


async def test_machines_that_neither_a_restored_status_nor_a_restored_cluster_knows_are_kept(world):
    machines = await start(world, 2)
    await forget(world, ModelDeployment, ModelReplica)
    await world.patch(NodeGroup, group(world).key, {"spec": {"size": 0, "nodes": []}})
    await world.set_status(NodeGroup, group(world).key, {"nodes": []})
    await lose_nodes(world, *machines)
    await settle(world)
    assert (world.machines, says(world)) == (set(machines), "SharedFault")


async def test_silent_machines_that_a_restored_status_lacks_are_not_taken_for_new_ones(world):
    machines = await start(world, 2)
    await lose_kubelets(world, *machines)
    await finish_pods(world, *machines)
    await world.set_status(NodeGroup, group(world).key, {"nodes": []})
    await world.reconcile_groups()
    await world.join(*world.machines - set(machines))
    await outlast_the_repair_time(world)
    assert (world.machines > set(machines), says(world)) == (True, "SharedFault")


async def test_a_cluster_says_which_machines_and_workloads_the_control_plane_has_lost(world):
    async def report():
        await world.reconcile(Clusters, "east")
        return await world.condition(InferenceCluster, "east", "ResourcesTracked")

    await start(world, 1)
    (replica,) = world.store.all(ModelReplica)
    await world.reconcile(Replicas, replica.key)
    name = group(world).name
    assert await report() is None
    await forget(world, ModelDeployment, ModelReplica, NodeGroup)
    assert (await report())["message"].endswith(f"the machines of node group {name}; the workloads of 1 replica")
