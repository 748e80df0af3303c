"""A pod that requests `nvidia.com/gpu` is kept off the GPUs that replicas claim, which the scheduler counts apart."""

import pytest

from earmark.api import labels
from earmark.api.model_replica import ModelReplica
from earmark.controllers.planning.evictions import PlannedEvictions
from earmark.kube import apis
from tests import builders as b
from tests.controllers.machine_steps import A_DAY, evicted, group

REQUESTING = {"namespace": "batch", "extended": {labels.NVIDIA_GPU: 1}, "terminationGracePeriodSeconds": A_DAY}
REQUESTING["tolerations"] = [{"key": labels.NVIDIA_GPU, "operator": "Exists"}]
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


@pytest.fixture
async def node(world):
    """The only reserved node, which advertises the one GPU that a replica claims."""
    world.sold["reservations"] = [b.purchase(count=1)]
    batch = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "batch"}, "value": -1}
    await world.client.request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", batch)
    await world.start(b.machine(), b.cluster("east", b.strict("bought")), b.reservation(count=1), b.deployment())
    (name,) = world.machines
    allocatable = {"cpu": "8", "memory": "32Gi", "pods": "110", labels.NVIDIA_GPU: "1"}
    await world.set_status(apis.NODES, name, {"allocatable": allocatable})
    return name


async def step(world, **wait):
    world.clock.advance(**wait)
    await world.plan()
    await world.reconcile(PlannedEvictions, "east")


async def is_held(world, node):
    return labels.HELD in str((await world.get(apis.NODES, node))["spec"])


async def evict_the_first_pod(world, node):
    await world.run_pod("first", node, priorityClassName="batch", **REQUESTING)
    await step(world)
    await step(world, seconds=1)
    assert await evicted(world) == {node}
    await world.delete(apis.PODS, ("batch", "first"))


async def test_a_backfill_pod_on_a_claimed_gpu_is_evicted_and_the_node_is_held_until_no_other_can_come(world, node):
    await evict_the_first_pod(world, node)
    await step(world, minutes=6)
    assert (await is_held(world, node), group(world).spec.evictions) == (True, None)
    await step(world, minutes=1)
    assert not await is_held(world, node)


async def test_the_next_pod_waits_until_the_replica_has_drained_even_across_a_restart(world, node):
    async def is_let_on():
        return labels.HELD in str((await world.get(apis.PODS, ("batch", "next")))["spec"]) or not await is_held(
            world, node
        )

    await evict_the_first_pod(world, node)
    await world.apply(b.pod("next", priorityClassName="batch", **REQUESTING) | {"status": UNSCHEDULABLE})
    await world.restart()
    await step(world, hours=1)
    assert not await is_let_on()
    (replica,) = world.store.all(ModelReplica)
    pod = {"name": "engine", "engine": "main", "node": group(world).spec.nodes[0]}
    await world.set_status(ModelReplica, replica.key, {"pods": [pod]})
    await world.apply(b.deployment(replicas=0))
    await step(world, seconds=1)
    assert not await is_let_on()
    await world.erase(ModelReplica, replica.key)
    await step(world, seconds=1)
    assert await is_let_on()


async def test_a_pod_that_is_no_backfill_is_left_alone_and_holds_no_node(world, node):
    await world.run_pod("first", node, **REQUESTING)
    for _ in range(2):
        await step(world, seconds=1)
    assert (await evicted(world), await is_held(world, node)) == (set(), False)
