"""A fault that many nodes share, a stale cache and a partial list from the cloud each remove no machine."""

import pytest

from earmark.accounting.observed import waiting
from earmark.api.node_group import NodeGroup
from earmark.clouds.cloud import Instance
from earmark.kube import apis
from tests import builders as b
from tests.controllers.machine_steps import (
    begin_a_repair,
    cordoned,
    entry,
    finish_pods,
    group,
    lose_devices,
    lose_kubelets,
    lose_nodes,
    outlast_the_cordon,
    outlast_the_repair_time,
    says,
    start,
)


@pytest.mark.parametrize(
    ("fault", "replicas"),
    [(None, 4), (lose_devices, 4), (lose_devices, 1), (lose_kubelets, 2), (lose_nodes, 2)],
    ids=lambda value: getattr(value, "__name__", None),
)
async def test_a_fault_that_every_node_shares_removes_none(world, fault, replicas):
    machines = await start(world, replicas)
    await world.add_node("system")
    if fault:
        await fault(world, *machines)
    for minutes in (0, 10, 11, 600):
        await world.reconcile_groups(minutes=minutes)
    assert (world.machines, await cordoned(world)) == (set(machines), set())
    shown = [row["reason"] for row in waiting([group(world)])]
    assert shown == (["WaitingForNodes", "SharedFault"] if fault else [])


async def test_silent_machines_that_the_plan_gives_up_stay_while_their_fault_is_shared(world):
    machines = await start(world, 2)
    await lose_kubelets(world, *machines)
    await world.apply(b.deployment(replicas=0))
    await world.plan()
    await outlast_the_repair_time(world)
    assert (world.machines, says(world)) == (set(machines), "SharedFault")


async def test_a_fault_that_spreads_calls_off_the_repair_that_it_started(world):
    machines, _ = await begin_a_repair(world)
    await lose_kubelets(world, machines[1])
    await outlast_the_repair_time(world)
    assert (world.machines, await cordoned(world), says(world)) == (set(machines), set(), "SharedFault")


async def test_the_last_node_to_recover_gets_the_whole_repair_time(world):
    straggler, first = await start(world, 2)
    await lose_kubelets(world, straggler, first)
    await outlast_the_repair_time(world)
    await world.set_status(apis.NODES, first, world.ready())
    for minutes in (30, 19):
        await world.reconcile_groups(minutes=minutes)
    assert straggler in world.machines
    await world.reconcile_groups(minutes=2)
    assert straggler not in world.machines


@pytest.mark.parametrize("blindness", ["unreachable", "lost watch", "control plane away", "new leader"])
async def test_time_in_which_the_cluster_was_out_of_sight_is_not_evidence(world, blindness):
    dead, _ = await start(world, 2)
    await lose_kubelets(world, dead)
    await world.reconcile_groups()
    if blindness == "unreachable":
        world.connection.reachable = False
        await world.reconcile_groups()
        assert says(world, "Ready") == "WaitingForCluster"
        world.connection.reachable = True
    elif blindness == "lost watch":
        world.connection.informers[apis.NODES].interruptions += 1
    elif blindness == "control plane away":
        world.store.informers[NodeGroup].interruptions += 1
    else:
        await world.restart()
    await world.reconcile_groups(hours=1)
    assert dead in world.machines
    await world.reconcile_groups(minutes=21)
    assert dead not in world.machines


@pytest.mark.parametrize("unseen", ["recovery", "spread"])
async def test_a_repair_is_confirmed_against_the_api_server(world, unseen):
    dead, other = await start(world, 2)
    await lose_kubelets(world, dead)
    await world.reconcile_groups()
    await world.patch(apis.NODES, dead, {"spec": {"unschedulable": True}})  # So that no write refreshes the cache.
    await world.sync()
    world.stale = {apis.NODES}
    await world.set_status(
        apis.NODES, *((dead, world.ready()) if unseen == "recovery" else (other, world.ready("False")))
    )
    await world.reconcile_groups(minutes=21)
    assert dead in world.machines


def list_nothing(world, patch):
    async def nothing(*_):
        return []

    patch.setattr(world.cloud, "instances", nothing)


async def test_machines_that_the_cloud_fails_to_list_keep_their_nodes(world, monkeypatch):
    machines = await start(world, 2)
    before = group(world).status.nodes
    with monkeypatch.context() as patch:
        list_nothing(world, patch)
        await outlast_the_repair_time(world)
        assert (group(world).status.nodes, says(world)) == (before, "MachinesNotListed")
    await world.reconcile_groups()
    assert (world.machines, group(world).status.nodes, says(world)) == (set(machines), before, None)


async def test_no_repair_starts_while_the_clouds_list_is_partial(world, monkeypatch):
    async def only_the_dead(*_):
        return [Instance(dead, dead)]

    dead, _ = machines = await start(world, 2)
    await lose_kubelets(world, dead)
    monkeypatch.setattr(world.cloud, "instances", only_the_dead)
    await outlast_the_repair_time(world)
    assert (world.machines, await cordoned(world)) == (set(machines), set())


async def test_a_machine_that_the_cloud_took_is_replaced_while_its_node_still_looks_ready(world):
    taken, _ = await start(world, 2)
    planned = entry(world, taken).name
    await world.cloud.remove_instance(None, group(world), Instance(taken, taken))
    for _ in range(3):
        await world.reconcile_groups()
    assert {node.node_name for node in group(world).status.nodes} == world.machines
    assert (len(world.machines), planned in {node.name for node in group(world).status.nodes}) == (2, True)


async def test_a_group_is_not_deleted_from_the_cloud_while_an_unlisted_machine_runs_a_pod(world, monkeypatch):
    machines = await start(world, 1)
    key = group(world).key
    await world.patch(NodeGroup, key, {"spec": {"size": 0, "nodes": []}})
    await world.set_status(NodeGroup, key, {"nodes": []})
    await world.delete(NodeGroup, key)
    list_nothing(world, monkeypatch)
    await outlast_the_cordon(world)
    assert (world.machines, says(world, "Ready")) == (set(machines), "Deleting")
    await finish_pods(world, *machines)
    await world.reconcile_groups()
    assert (world.machines, await world.get(NodeGroup, key)) == (set(), None)
