"""A NodeGroup's machines are launched, and reported as they join."""

from earmark.api.node_group import NodeGroup
from tests import builders as b

SMALL = b.machine(), b.cluster("east", b.pool())


async def test_each_planned_node_gets_a_machine_and_at_rest_nothing_is_written(world):
    await world.start(SMALL, b.deployment(replicas=2))
    (group,) = world.store.all(NodeGroup)
    assert {node.node_name for node in group.status.nodes if node.ready} == world.machines
    assert [node.name for node in group.status.nodes] == group.spec.nodes
    assert (len(world.machines), group.status.holds("Ready")) == (2, True)
    world.writes.clear()
    await world.reconcile_groups(hours=1)
    await world.plan()
    assert world.writes == []


async def test_a_launch_that_fails_is_not_tried_again_until_its_time(world):
    world.sold["launchFailures"] = [{"error": "NoCapacity"}]
    await world.apply(SMALL, b.deployment())
    await world.mark_ready(SMALL[1], "east")
    await world.plan()
    await world.reconcile_groups()
    (group,) = world.store.all(NodeGroup)
    assert (await world.condition(NodeGroup, group.key))["reason"] == "NoCapacity"
    world.sold["launchFailures"] = []
    await world.reconcile_groups(seconds=59)
    assert world.machines == set()
    await world.reconcile_groups(seconds=2)
    assert len(world.machines) == 1
