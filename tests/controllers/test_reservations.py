"""A reservation's status follows what its cloud says, and what the cloud cannot say changes nothing."""

import asyncio

import pytest

from earmark.api import labels
from earmark.api.capacity_reservation import CapacityReservation
from earmark.clouds.cloud import CloudError
from earmark.controllers.capacity.reservations import Reservations
from earmark.controllers.planning.forecast import Forecast
from tests import builders as b
from tests.controllers.steps import reason


async def read(world, **wait):
    """Reconcile after a wait, and return the reservation's state and the reason of its Ready condition."""
    world.clock.advance(**wait)
    await world.reconcile(Reservations, "bought")
    if (stored := await world.get(CapacityReservation, "bought")) is None:
        return None
    return stored["status"]["state"], await reason(world, CapacityReservation, "bought")


async def test_a_block_from_before_its_start_until_the_cloud_forgets_it(world):
    times = {"startTime": world.clock.stamp(hours=1), "endTime": world.clock.stamp(hours=5)}
    world.sold["reservations"] = [b.purchase(type="CapacityBlock", **times)]
    await world.apply(b.reservation(count=None, block=True))
    assert await read(world) == ("Scheduled", "Scheduled")
    status = (await world.get(CapacityReservation, "bought"))["status"]
    assert (status["total"], status["available"]) == (2, 0)
    assert await read(world, hours=1) == ("Active", "Active")
    # The cloud takes its nodes 40 minutes before the end, and work leaves 30 minutes before that.
    assert await read(world, hours=2, minutes=49) == ("Active", "Active")
    assert await read(world, minutes=1) == ("Active", "Draining")
    assert await read(world, minutes=70) == ("Expired", "Expired")
    world.sold["reservations"] = []
    assert await read(world) == ("Expired", "Ended")


async def test_one_that_vanishes_has_not_ended_until_its_time(world):
    world.sold["reservations"] = [b.purchase(endTime=world.clock.stamp(hours=5))]
    await world.apply(b.reservation(count=None))
    await read(world)
    world.sold["reservations"] = []
    assert await read(world) == ("NotFound", "NotFound")
    status = (await world.get(CapacityReservation, "bought"))["status"]
    assert (status["total"], status.get("available")) == (2, None)
    assert await read(world, hours=5) == ("Expired", "Ended")


async def test_a_cloud_that_fails_leaves_the_last_facts(world, monkeypatch):
    async def throttled(*_):
        raise CloudError("Throttled", "slow down")

    world.sold["reservations"] = [b.purchase(tags={"purpose": "inference"})]
    await world.apply(
        b.reservation(count=None) | {"metadata": {"name": "bought", "labels": {labels.DISCOVERED: "true"}}}
    )
    await read(world)
    with monkeypatch.context() as outage:
        outage.setattr(world.cloud, "read_reservation", throttled)
        assert await read(world, days=30) == ("Unknown", "Throttled")
    status = (await world.get(CapacityReservation, "bought"))["status"]
    assert (status["total"], status["tags"]) == (2, {"purpose": "inference"})
    assert await read(world) == ("Active", "Active")


@pytest.mark.parametrize(("is_discovered", "is_used"), [(True, False), (True, True), (False, False)])
async def test_only_a_discovered_and_unused_object_goes_with_its_reservation(world, is_discovered, is_used):
    marks = {labels.DISCOVERED: "true"} if is_discovered else {}
    await world.apply(b.reservation(count=None) | {"metadata": {"name": "bought", "labels": marks}})
    if is_used:
        await world.apply(b.cluster("east", b.strict("bought")))
    await read(world)
    await read(world)
    stored = await world.get(CapacityReservation, "bought")
    if is_discovered and not is_used:
        assert stored is None
    else:
        assert "deletionTimestamp" not in stored["metadata"]


async def test_it_warns_of_replicas_with_nowhere_to_go_until_they_have_somewhere(world):
    world.sold["reservations"] = [b.purchase(type="CapacityBlock", endTime=world.clock.stamp(days=2))]
    await world.apply(b.reservation(count=None, block=True))
    await read(world)
    await world.start(b.machine(), b.cluster("east", b.strict("bought")), b.deployment())

    async def warning():
        await world.plan()
        await world.reconcile(Forecast)
        await read(world)
        return await reason(world, CapacityReservation, "bought", "CapacityAhead")

    assert await warning() == "NowhereToGo"
    await world.start(b.cluster("east", b.strict("bought"), b.pool("rented", "small")))
    assert await warning() is None


async def test_the_forecast_pauses_for_a_plan_that_a_team_waits_for(world):
    world.sold["reservations"] = [b.purchase(type="CapacityBlock", endTime=world.clock.stamp(days=2))]
    await world.apply(b.reservation(count=None, block=True))
    await read(world)
    await world.start(b.machine(), b.cluster("east", b.strict("bought")), b.deployment())
    await world.plan()
    pauses = []

    class UrgentPlan(asyncio.Event):
        async def wait(self):
            pauses.append(list(world.context.latest_stranded.value))
            self.set()

    forecast = world.controller(Forecast)
    forecast.may_work = UrgentPlan()
    await world.reconcile(Forecast)
    assert (pauses, len(world.context.latest_stranded.value)) == ([[]], 1)
