"""Usage totals grow with the clock, are written only when a rate changes, and outlive the controller."""

import pytest

from earmark.accounting import usage
from earmark.accounting.observed import waiting
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.capacity.reservations import Reservations
from earmark.controllers.reporting.accounting import Accounting
from earmark.errors import EarmarkError
from earmark.kube import apis
from earmark.planner.output.report import report
from tests import builders as b

RENTED = b.machine(price=2), b.cluster("east", b.pool()), b.deployment(replicas=3)


async def totals(world, **wait):
    world.clock.advance(**wait)
    await world.reconcile(Accounting, usage.KEY)
    return usage.totals_of(usage.usage_in(await world.get(apis.CONFIG_MAPS, usage.KEY)), world.clock.now())


async def test_rented_nodes_are_counted_while_they_exist_and_across_a_restart(world):
    await world.start(RENTED)
    await totals(world)
    world.writes.clear()
    assert (await totals(world, hours=2))["onDemandCost"] == 12
    assert world.writes == []

    await world.restart()
    world.clock.advance(hours=1)
    await world.plan()
    assert (await totals(world))["onDemandCost"] == 18

    (group,) = world.store.all(NodeGroup)
    await world.erase(NodeGroup, group.key)
    await totals(world)
    assert (await totals(world, hours=5))["onDemandCost"] == 18


async def test_an_idle_reservation_is_counted_until_it_ends(world):
    reservation = b.reservation(count=2, endTime=world.clock.stamp(hours=3))
    await world.start(b.machine(price=2), reservation, b.cluster("east", b.strict("bought")))
    await totals(world)
    assert (await totals(world, hours=1))["idleCost"] == 4
    assert (await totals(world, hours=10))["idleCost"] == 12


async def test_spare_slots_are_not_used_in_a_status_the_totals_or_a_plan_even_after_a_restart(world):
    async def slots():
        await world.reconcile(Reservations, "bought")
        status = (await world.get(CapacityReservation, "bought"))["status"]
        return status["used"], status.get("spare"), status["available"]

    world.sold["reservations"] = [b.purchase(count=4)]
    platform = b.machine(price=2), b.reservation(count=4), b.cluster("east", b.strict("bought"))
    await world.start(platform, b.autoscaled(least=1, most=3))
    for replica in world.store.all(ModelReplica):
        (node,) = replica.spec.engines[0].members[0].nodes
        bound = {"name": "engine", "engine": "main", "node": node, "devices": {"gpu.nvidia.com": 1}}
        await world.store.patch(replica, {"status": {"pods": [bound]}}, "status")
    assert await slots() == (3, None, 1)
    await totals(world)
    assert await slots() == (1, 2, 1)
    (hour,) = (await totals(world, hours=1))["reservations"]
    assert [hour[f"{use}NodeHours"] for use in ("used", "spare", "idle")] == [1, 2, 1]
    assert (hour["idleCost"], hour["spareCost"]) == (6, 4)

    await world.restart()
    assert await slots() == (1, 2, 1)
    plan = await world.plan()
    (planned,) = report(plan)["reservations"]
    assert [planned[count] for count in ("used", "spare", "idle", "slots")] == [1, 2, 1, 4]
    assert not plan.removed


async def test_a_replica_that_drains_is_not_said_to_wait_for_a_controller(world):
    await world.start(RENTED)
    replica = world.store.all(ModelReplica)[0]
    await world.store.add_finalizer(replica)
    await world.store.delete(replica)
    await world.sync()
    assert [row["reason"] for row in waiting(world.store.all(ModelReplica))] == ["Deleting"]


async def test_totals_that_cannot_be_read_are_not_overwritten(world):
    await world.start(RENTED)
    later_format = {"usage.json": '{"formatVersion": 99}'}
    await world.apply(apis.CONFIG_MAPS.new(usage.KEY, data=later_format))
    with pytest.raises(EarmarkError, match="later version"):
        await world.reconcile(Accounting, usage.KEY)
    assert (await world.get(apis.CONFIG_MAPS, usage.KEY))["data"] == later_format
