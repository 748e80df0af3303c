"""Usage totals grow with the clock, are written only when a rate changes, and outlive the controller."""

import pytest

from earmark.accounting import usage
from earmark.api.node_group import NodeGroup
from earmark.controllers.reporting.accounting import Accounting
from earmark.errors import EarmarkError
from earmark.kube import apis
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


async def test_totals_that_cannot_be_read_are_not_overwritten(world):
    await world.start(RENTED)
    later_format = {"usage.json": '{"formatVersion": 99}'}
    await world.apply(apis.CONFIG_MAPS.new(usage.KEY, data=later_format))
    with pytest.raises(EarmarkError, match="later version"):
        await world.reconcile(Accounting, usage.KEY)
    assert (await world.get(apis.CONFIG_MAPS, usage.KEY))["data"] == later_format
