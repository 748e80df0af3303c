"""A machine with a fault of its own is cordoned, replaced, emptied and terminated, within the disruption budget."""

import asyncio
from datetime import timedelta

import pytest

from earmark.api import labels
from earmark.api.model_deployment import ModelDeployment
from earmark.api.node_group import NodeGroup
from earmark.clouds.cloud import Instance
from earmark.controllers.nodegroup.node_groups import NodeGroups
from earmark.kube import apis
from earmark.planner.settings import Settings
from tests import builders as b
from tests.controllers.machine_steps import (
    begin_a_repair,
    cordoned,
    entry,
    evicted,
    finish_pods,
    group,
    lose_devices,
    lose_kubelets,
    outlast_the_cordon,
    outlast_the_repair_time,
    protect_with_a_budget,
    remove_a_replica,
    says,
    start,
)


async def test_a_busy_machine_is_cordoned_then_replaced_then_evicted_then_terminated(world):
    sick, well = await start(world, 2)
    planned = entry(world, sick).name
    await lose_devices(world, sick)
    for minutes in (0, 19):
        await world.reconcile_groups(minutes=minutes)
    assert (len(world.machines), await cordoned(world), says(world)) == (2, set(), None)

    for minutes in (2, 0):
        await world.reconcile_groups(minutes=minutes)
    (replacement,) = world.machines - {sick, well}
    assert (await cordoned(world), await evicted(world), says(world)) == ({sick}, set(), "Repairing")
    assert (entry(world, sick).name, (await world.plan()).removed) == (planned, {})

    await world.restart()  # The status is all that a new leader needs to carry on.
    await world.join(replacement)
    await outlast_the_cordon(world)
    assert (await evicted(world), len(world.machines)) == ({sick}, 3)
    assert (entry(world, replacement).name, entry(world, sick).name) == (planned, sick)
    assert not (await world.plan()).removed

    await finish_pods(world, sick)
    await world.reconcile_groups()
    assert (world.machines, says(world), says(world, "Ready")) == ({well, replacement}, None, "Available")


async def test_a_repair_is_called_off_when_the_machine_recovers(world):
    machines, replacement = await begin_a_repair(world)
    await world.publish_devices(machines[0])
    await world.apply(apis.NODES.new(("", replacement)))
    await world.reconcile_groups()
    assert (world.machines, await cordoned(world), says(world)) == (set(machines), {replacement}, None)


async def test_do_not_disrupt_keeps_a_dead_machine_even_once_it_has_been_replaced(world):
    (sick, _), replacement = await begin_a_repair(world)
    await world.join(replacement)
    await world.reconcile_groups()
    await world.patch(apis.NODES, sick, {"metadata": {"annotations": {"earmark.dev/do-not-disrupt": "true"}}})
    await finish_pods(world, sick)
    await lose_kubelets(world, sick)
    await outlast_the_repair_time(world)
    assert (sick in world.machines, says(world)) == (True, "RepairBlocked")


async def test_a_disruption_budget_holds_the_eviction_and_a_late_recovery_calls_it_off(world):
    machines, replacement = await begin_a_repair(world)
    await protect_with_a_budget(world, labels.workload_namespace("team"))
    await world.join(replacement)
    await outlast_the_repair_time(world)
    assert (len(world.machines), await evicted(world), says(world, "NodesDrained")) == (3, set(), "DrainBlocked")
    await world.publish_devices(machines[0])
    await outlast_the_cordon(world)
    assert (world.machines, machines[0] in await cordoned(world)) == (set(machines), False)


@pytest.mark.parametrize("setback", ["the replacement fails", "the fault spreads", "do-not-disrupt"])
async def test_evictions_stop_when_their_grounds_are_gone(world, setback):
    (sick, well), replacement = await begin_a_repair(world)
    await protect_with_a_budget(world, namespace := labels.workload_namespace("team"))
    await world.join(replacement)
    await world.reconcile_groups()
    await world.delete(apis.DISRUPTION_BUDGETS, (namespace, "all"))
    if setback == "the replacement fails":
        await world.delete(apis.NODES, replacement)
        await world.cloud.remove_instance(None, group(world), Instance(replacement, replacement))
    elif setback == "the fault spreads":
        await lose_devices(world, well)
    else:
        await world.patch(apis.NODES, sick, {"metadata": {"annotations": {"earmark.dev/do-not-disrupt": "true"}}})
    await world.reconcile_groups()
    assert await evicted(world) == set()


async def test_a_replacement_that_never_joins_costs_the_old_machine_nothing(world):
    machines, _ = await begin_a_repair(world)
    await outlast_the_repair_time(world)
    assert (world.machines, await evicted(world), (await world.plan()).removed) == (set(machines), set(), {})


def reserved(world, count):
    world.sold["reservations"] = [b.purchase(count=count)]
    return b.machine(), b.reservation(count=count), b.cluster("east", b.strict("bought"))


async def test_in_a_full_reservation_a_busy_machine_stays_and_the_condition_says_why(world):
    machines = await start(world, 2, reserved(world, 2))
    await lose_devices(world, machines[0])
    await outlast_the_repair_time(world)
    assert (world.machines, await evicted(world), (await world.plan()).removed) == (set(machines), set(), {})
    assert says(world) == "RepairBlocked"
    assert "no free slot" in group(world).status.condition("NodesHealthy").message


async def test_a_dead_machine_in_a_full_reservation_frees_its_slot(world):
    dead, well = await start(world, 2, reserved(world, 2))
    await lose_kubelets(world, dead)
    for minutes in (0, 19):
        await world.reconcile_groups(minutes=minutes)
    assert world.machines == {dead, well}
    for minutes in (2, 0):
        await world.reconcile_groups(minutes=minutes)
    assert (len(world.machines), dead in world.machines, await cordoned(world)) == (2, False, {dead})


async def test_a_silent_machine_that_the_plan_gives_up_is_not_taken_for_empty_at_once(world):
    await start(world, 2)
    spare = await remove_a_replica(world, 1)
    await lose_kubelets(world, spare)
    await world.reconcile_groups(minutes=6)
    assert spare in world.machines
    await world.reconcile_groups(minutes=21)
    assert spare not in world.machines


async def test_an_unhealthy_machine_that_is_leaving_is_not_given_a_new_node(world):
    await start(world, 2)
    spare = await remove_a_replica(world, 1)
    await lose_devices(world, spare)
    await world.reconcile_groups()
    await world.apply(b.deployment(replicas=2))
    await world.plan()
    await world.reconcile_groups()
    assert (len(world.machines), entry(world, spare).name, await cordoned(world)) == (3, spare, {spare})


@pytest.mark.parametrize("protected", ["node", "pod", "deployment", "pod without a controller"])
async def test_what_must_not_be_disrupted_is_not_repaired(world, protected):
    machines = await start(world, 2)
    annotations = {"earmark.dev/do-not-disrupt": "true"}
    if protected == "node":
        await world.patch(apis.NODES, machines[0], {"metadata": {"annotations": annotations}})
    elif protected == "deployment":
        await world.patch(ModelDeployment, ("team", "model"), {"metadata": {"annotations": annotations}})
    elif protected == "pod":
        await world.run_pod("job", machines[0], annotations=annotations)
    else:
        await world.run_pod("job", machines[0], owned=False)
    await lose_devices(world, machines[0])
    await outlast_the_repair_time(world)
    assert (world.machines, await cordoned(world), says(world)) == (set(machines), set(), "RepairBlocked")


@pytest.mark.parametrize(("budget", "at_once"), [(0, 1), (0.1, 1), (0.2, 2)])
async def test_repairs_in_groups_that_are_reconciled_together_keep_to_the_budget(world, budget, at_once):
    await world.restart(Settings(budget=budget))
    await start(world, 10, b.machine(), b.cluster("east", b.pool("a", "small", 5), b.pool("b", "small", 5)))
    groups = world.store.all(NodeGroup)
    sick = {each.status.nodes[0].node_name for each in groups}
    await lose_kubelets(world, *sick)
    await world.reconcile_groups()
    world.clock.advance(minutes=21)
    await asyncio.gather(*(world.reconcile(NodeGroups, each.key) for each in groups))
    await world.reconcile_groups(minutes=1)
    assert len(sick - world.machines) == at_once

    registered = {node["metadata"]["name"] for node in await world.items(apis.NODES)}
    await world.join(*world.machines - registered)
    for _ in range(2):
        await world.reconcile_groups()
    assert not sick & world.machines


async def test_the_repair_time_is_a_setting(world):
    await world.restart(Settings(repair_time=timedelta(minutes=3)))
    dead, _ = await start(world, 2)
    await lose_kubelets(world, dead)
    for minutes in (0, 4):
        await world.reconcile_groups(minutes=minutes)
    assert dead not in world.machines
