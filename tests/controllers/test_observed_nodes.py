"""A NodeGroup remembers what its Nodes really offered, and which pods they did not take."""

from earmark.api.node_group import NodeGroup
from earmark.kube import apis
from tests import builders as b

TYPES = b.sized("small", 2, 8, 0.1), b.sized("large", 4, 16, 0.3)
UNSCHEDULABLE = {"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}}
TAINTS = {"spec": {"taints": [{"key": "example.com/unlicensed", "effect": "NoSchedule"}]}}


async def step(world, **wait):
    """Let the controllers act, and return the types of the machines that there are."""
    await world.reconcile_groups(**wait)
    await world.plan()
    await world.reconcile_groups()
    await world.reconcile_groups(seconds=6)
    return sorted(template.instance_type for template in world.templates.values())


async def launch_for(world, pod, types=TYPES):
    await world.start(types, b.cluster("east", b.choosing()))
    await world.apply(pod | UNSCHEDULABLE)
    assert await step(world) == ["small"]
    return next(iter(world.templates.items()))


async def test_a_node_that_a_static_pod_leaves_too_small_is_replaced_and_remembered(world):
    name, template = await launch_for(world, b.pod(memory="7Gi"))
    static = b.pod("proxy", cpu="100m", memory="600Mi", nodeName=name)
    static["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": "1"}]
    await world.apply(static)
    await world.add_node(name, template.labels, template.capacity | {"memory": "7600Mi"})
    await world.plan()
    assert await step(world) == ["large"]
    await world.delete(apis.NODES, name)
    await world.restart()
    assert await step(world, minutes=5) == ["large"]

    await world.start(b.cluster("east", b.choosing(diskSizeGb=200)))
    small = [group for group in await world.items(NodeGroup) if group["spec"]["instanceType"] == "small"]
    assert ["observedNode" in group["status"] for group in small] == [False]


async def test_a_pod_that_a_tainted_node_never_takes_is_told_why_and_the_node_goes(world):
    name, _ = await launch_for(world, b.pod(), types=TYPES[0])
    await world.join(name)
    await world.patch(apis.NODES, name, TAINTS)
    for minutes in (0, 1, 7):
        assert (await step(world, minutes=minutes), world.machines) == (["small"], {name})
    assert await step(world, minutes=4) == []
    await world.restart()
    assert await step(world, minutes=30) == []
    (problem,) = (await world.plan()).unschedulable["east"].values()
    assert "taint not tolerated (example.com/unlicensed:NoSchedule)" in problem.message


async def test_no_pod_is_evicted_for_a_new_node_that_would_not_take_it(world):
    await world.start(TYPES[1], b.cluster("east", b.choosing()), b.pod() | UNSCHEDULABLE)
    await world.delete(apis.PODS, ("team", "pod"))
    key = await world.run_pod("web", *(old := world.machines))
    await world.apply(TYPES[0])
    assert await step(world, minutes=10) == ["large", "small"]
    (new,) = world.machines - old
    await world.join(new)
    await world.patch(apis.NODES, new, TAINTS)
    await step(world)
    await step(world, minutes=1)
    assert "deletionTimestamp" not in (await world.get(apis.PODS, key))["metadata"]
    await step(world, minutes=11)
    assert await step(world, minutes=1) == ["large"]
    assert not (await world.get(apis.NODES, *old))["spec"].get("unschedulable")
