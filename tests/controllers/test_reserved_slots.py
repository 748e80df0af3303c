"""A node that is planned into a reserved slot waits for the machine that still holds it."""

import pytest

from earmark.api.node_group import NodeGroup
from earmark.controllers.capacity.reservations import Reservations
from earmark.kube import apis
from tests import builders as b
from tests.controllers.machine_steps import A_DAY, cordoned, evicted, finish_pods, outlast_the_cordon

TYPES = b.sized("little", 2, 8, price=0.1), b.sized("large", 16, 64, price=0.8)
SELECTING = {"capacityTypes": ["reserved", "on-demand"], "reservationSelectorTerms": [{"name": "bought"}]}
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


def groups(world):
    """By pool and capacity type."""
    return {(group.spec.pool_name, group.spec.capacity_type): group for group in world.store.all(NodeGroup)}


async def step(world, **after):
    await world.reconcile(Reservations, "bought")
    await world.plan()
    await world.reconcile_groups(**after)


async def begin_to_vacate(world, **big):
    """Have a small pod hold the only slot, and plan a big one. Return the reserved machine and the rented one."""
    world.sold["reservations"] = [b.purchase(count=1, of="large")]
    taint = {"key": "other", "effect": "NoSchedule"}
    pools = b.choosing("any", **SELECTING), b.choosing("other", labels={"pool": "other"}, taints=[taint], **SELECTING)
    pending = b.pod("first", cpu="1500m") | {"status": UNSCHEDULABLE}
    await world.start(TYPES, b.cluster("east", *pools), b.reservation(count=1, of="large"), pending)
    (reserved,) = world.machines
    await world.patch(apis.NODES, reserved, {"spec": {"taints": None}})
    await world.set_status(apis.NODES, reserved, {"allocatable": {"cpu": "16", "memory": "64Gi", "pods": "110"}})
    await world.delete(apis.PODS, ("team", "first"))
    await world.run_pod("small", reserved, cpu="1500m", terminationGracePeriodSeconds=A_DAY)
    await step(world, minutes=10)
    await world.apply(b.pod("big", cpu=15, **big) | {"status": UNSCHEDULABLE})
    await step(world)
    (rented,) = world.machines - {reserved}
    assert (await cordoned(world), await evicted(world)) == ({reserved}, set())
    await world.join(rented)
    await step(world)
    await step(world)
    assert await evicted(world) == {reserved}
    return reserved, rented


async def test_a_machine_takes_the_new_node_only_once_its_pods_have_had_time_to_be_bound_elsewhere(world):
    reserved, rented = await begin_to_vacate(world)
    await step(world, minutes=1)
    assert await cordoned(world) == {reserved}
    await finish_pods(world, reserved)
    await step(world)
    await world.run_pod("small-again", rented, cpu="1500m")
    await step(world, seconds=9)
    assert await cordoned(world) == {reserved}
    await step(world, seconds=1)
    group = groups(world)["any", "reserved"]
    assert (await cordoned(world), world.machines) == (set(), {reserved, rented})
    assert (group.status.ready, group.status.launch_failure) == (1, None)


@pytest.mark.parametrize("slot_comes_back", [True, False])
async def test_a_node_of_another_group_waits_while_the_old_machine_shuts_down(world, slot_comes_back):
    elsewhere = {"nodeSelector": {"pool": "other"}, "tolerations": [{"key": "other", "operator": "Exists"}]}
    reserved, rented = await begin_to_vacate(world, **elsewhere)
    await finish_pods(world, reserved)
    await world.run_pod("small-again", rented, cpu="1500m")
    world.sold["reservations"][0]["usedByOthers"] = 1  # As a cloud shows the slot of a machine that is shutting down.
    await outlast_the_cordon(world)
    for _ in range(3):
        await step(world, minutes=2)
    waiting = groups(world)["other", "reserved"]
    assert (world.machines, waiting.spec.size, waiting.status.launch_failure) == ({rented}, 1, None)

    world.sold["reservations"][0]["usedByOthers"] = int(not slot_comes_back)
    world.clock.advance(minutes=0 if slot_comes_back else 10)
    await step(world)
    launched = {key for key, group in groups(world).items() if group.status.nodes}
    assert launched == {("any", "on-demand"), ("other", "reserved" if slot_comes_back else "on-demand")}
