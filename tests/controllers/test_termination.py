"""A machine that runs pods goes only after cordon, replacement and eviction, and a shared fault removes none."""

import asyncio
from datetime import timedelta

import pytest

from earmark.accounting.observed import waiting
from earmark.api import labels
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.clouds.cloud import CloudError, Instance
from earmark.controllers.cluster.clusters import Clusters
from earmark.controllers.model.replicas import Replicas
from earmark.controllers.nodegroup.node_groups import NodeGroups
from earmark.kube import apis
from earmark.kube.client import Client
from earmark.kube.errors import ApiError, UnreachableError
from earmark.planner.settings import Settings
from tests import builders as b

SMALL = b.machine(), b.cluster("east", b.pool())
A_DAY = 86400
"""A grace period that no test outlasts, since the API server stamps a deletion by the real clock."""


async def start(world, replicas, *documents):
    """Return the names of the machines, each of which runs one replica."""
    await world.start(documents or SMALL, b.deployment(replicas=replicas), grace=A_DAY)
    return sorted(world.machines)


async def outlast_the_repair_time(world):
    for minutes in (0, 21):
        await world.reconcile_groups(minutes=minutes)


async def lose_devices(world, *names):
    for name in names:
        await world.delete(apis.RESOURCE_SLICES, name)


async def pods_on(world, name):
    return await world.items(apis.PODS, fieldSelector=f"spec.nodeName={name}")


async def finish_pods(world, *names):
    for name in names:
        for pod in await pods_on(world, name):
            await world.delete(apis.PODS, apis.key_of(pod))


async def lose_kubelets(world, *names):
    """As the node lifecycle controller does: the Node is Unknown, and its pods are deleted but never confirmed gone."""
    for name in names:
        await world.set_status(apis.NODES, name, world.ready("Unknown"))
        for pod in await pods_on(world, name):
            await world.delete(apis.PODS, apis.key_of(pod), grace=30)


async def lose_nodes(world, *names):
    """As in a backup from before they joined."""
    await finish_pods(world, *names)
    for name in names:
        await world.delete(apis.NODES, name)


async def cordoned(world):
    return {node["metadata"]["name"] for node in await world.items(apis.NODES) if node["spec"].get("unschedulable")}


async def evicted(world):
    return {pod["spec"]["nodeName"] for pod in await world.items(apis.PODS) if "deletionTimestamp" in pod["metadata"]}


def group(world):
    (only,) = world.store.all(NodeGroup)
    return only


def entry(world, name):
    return next(node for node in group(world).status.nodes if node.node_name == name)


def says(world, type="NodesHealthy"):
    found = group(world).status.condition(type)
    return found and found.reason


async def protect_with_a_budget(world, namespace):
    budget = apis.DISRUPTION_BUDGETS.new((namespace, "all"), spec={"selector": {}, "maxUnavailable": 0})
    await world.apply(budget | {"status": {"observedGeneration": 1, "disruptionsAllowed": 0, "expectedPods": 1}})


async def remove_a_replica(world, replicas):
    """Scale down by one, and return the machine that the plan gives up. Its pod is still there."""
    await world.apply(b.deployment(replicas=replicas))
    await world.plan()
    (name,) = (node.node_name for node in group(world).status.nodes if node.name not in group(world).spec.nodes)
    return name


# Draining


async def test_a_machine_that_the_plan_gives_up_is_cordoned_and_goes_once_it_is_empty(world):
    machines = await start(world, 2)
    spare = await remove_a_replica(world, 1)
    began = world.clock.now()
    await outlast_the_repair_time(world)
    assert (world.machines, await cordoned(world), await evicted(world)) == (set(machines), {spare}, set())
    assert (entry(world, spare).draining_since, entry(world, spare).unready_since) == (began, None)
    assert (says(world, "NodesDrained"), says(world)) == ("DrainBlocked", None)
    await finish_pods(world, spare)
    await world.reconcile_groups()
    assert world.machines == set(machines) - {spare}


@pytest.mark.parametrize("cordoned_by", ["earmark", "the first release", "kubectl"])
async def test_a_cordoned_machine_that_is_needed_again_is_kept(world, cordoned_by):
    machines = await start(world, 2)
    if cordoned_by == "kubectl":
        await world.patch(apis.NODES, machines[0], {"spec": {"unschedulable": True}})
    spare = await remove_a_replica(world, 1)
    await world.reconcile_groups()
    await world.reconcile_groups(hours=1)
    if cordoned_by == "the first release":
        nodes = [node.dump() for node in group(world).status.nodes]
        nodes[-1] |= {"unreadySince": world.clock.stamp(hours=-1)}
        del nodes[-1]["drainingSince"]
        await world.set_status(NodeGroup, group(world).key, {"nodes": nodes})
        await world.restart()
    await world.apply(b.deployment(replicas=3))
    await world.plan()
    await world.reconcile_groups()
    await world.join(*world.machines - set(machines))
    await outlast_the_repair_time(world)
    assert (len(world.machines), world.machines > set(machines)) == (3, True)
    assert await cordoned(world) == ({machines[0]} if cordoned_by == "kubectl" else set())
    assert (entry(world, spare).ready, entry(world, spare).draining_since) == (True, None)


@pytest.mark.parametrize("is_cut_off", [False, True], ids=["healthy", "in a shared fault"])
async def test_an_ordinary_pod_is_evicted_only_once_its_next_node_is_ready(world, is_cut_off):
    await world.start(b.sized("small", 4, 8), b.cluster("east", b.choosing("a", minNodeCount=1)))
    (old,) = world.machines
    await world.run_pod("web", old, terminationGracePeriodSeconds=A_DAY)
    await world.apply(cluster := b.cluster("east", b.choosing("b")))
    await world.mark_ready(cluster, "east")
    for _ in range(2):
        await world.plan()
        await world.reconcile_groups()
    assert (await cordoned(world), await evicted(world)) == ({old}, set())
    await world.join(*world.machines - {old})
    if is_cut_off:
        await world.add_node("another-tools")
        for name in (old, "another-tools"):
            await world.set_status(apis.NODES, name, world.ready("Unknown"))
    for _ in range(2):
        await world.reconcile_groups()
    assert (await evicted(world), old in world.machines) == (set() if is_cut_off else {old}, True)


@pytest.mark.parametrize("unseen", ["pod", "uncordon", "silence"])
async def test_the_api_server_has_the_last_word_over_a_stale_cache(world, unseen):
    await start(world, 2)
    spare = await remove_a_replica(world, 1)
    await world.reconcile_groups()
    await finish_pods(world, spare)
    await world.sync()
    world.stale = {apis.PODS, apis.NODES}
    if unseen == "pod":
        await world.run_pod("late", spare)
    elif unseen == "uncordon":
        await world.patch(apis.NODES, spare, {"spec": {"unschedulable": False}})
    else:
        await lose_kubelets(world, spare)
    await world.reconcile_groups()
    assert spare in world.machines
    world.stale = set()
    await world.reconcile_groups()
    assert (spare in world.machines) == (unseen != "uncordon")


async def test_a_termination_that_fails_is_tried_again(world, monkeypatch):
    async def throttled(*_):
        raise CloudError("Throttled", "slow down")

    await start(world, 2)
    spare = await remove_a_replica(world, 1)
    await finish_pods(world, spare)
    with monkeypatch.context() as patch:
        patch.setattr(world.cloud, "remove_instance", throttled)
        await world.reconcile_groups()
    assert (says(world, "Ready"), entry(world, spare).ready) == ("Throttled", False)
    await world.reconcile_groups()
    assert spare not in world.machines


async def test_a_node_that_cannot_be_uncordoned_is_not_ready_and_holds_up_no_other(world):
    first, second = await start(world, 2)
    await world.apply(b.deployment(replicas=0))
    await world.plan()
    await world.reconcile_groups()
    await finish_pods(world, second)
    await world.apply(b.deployment(replicas=1))
    await world.plan()
    await world.patch(NodeGroup, group(world).key, {"spec": {"nodes": ["a-new-name"]}})
    world.fails = lambda method, path: path.endswith(f"/nodes/{first}")
    with pytest.raises(ApiError):
        await world.reconcile_groups()
    assert (world.machines, entry(world, first).name, entry(world, first).ready) == ({first}, "a-new-name", False)


# Machines that never join


async def launch_without_joining(world, replicas):
    await world.apply(SMALL, b.deployment(replicas=replicas))
    await world.mark_ready(SMALL[1], "east")
    await world.plan()
    await world.reconcile_groups()


async def test_machines_that_never_join_are_all_a_failed_launch(world):
    await launch_without_joining(world, 3)
    for minutes in (0, 19):
        await world.reconcile_groups(minutes=minutes)
    assert (len(world.machines), says(world)) == (3, None)
    await world.reconcile_groups(minutes=2)
    assert (world.machines, says(world, "Ready")) == (set(), "NodeNotReady")


async def test_machines_that_ran_pods_without_ever_having_devices_are_not_a_failed_launch(world):
    await launch_without_joining(world, 2)
    for name in (machines := sorted(world.machines)):
        await world.add_node(name)
        await world.run_pod(f"web-{name}", name)
    await lose_kubelets(world, *machines)
    await world.reconcile_groups()
    await world.patch(NodeGroup, group(world).key, {"spec": {"size": 0, "nodes": []}})
    await world.reconcile_groups(minutes=21)
    assert (world.machines, says(world)) == (set(machines), "SharedFault")


async def test_a_machine_that_is_given_up_before_it_joins_goes_at_once(world):
    await launch_without_joining(world, 2)
    await remove_a_replica(world, 1)
    await world.reconcile_groups()
    assert len(world.machines) == 1


# Repair


async def begin_a_repair(world):
    """Return the machines, of which the first has lost its devices, and its replacement, which has not joined."""
    machines = await start(world, 2)
    await lose_devices(world, machines[0])
    await outlast_the_repair_time(world)
    (replacement,) = world.machines - set(machines)
    return machines, replacement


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
    await world.reconcile_groups()
    assert (await evicted(world), len(world.machines)) == ({sick}, 3)
    assert (entry(world, replacement).name, entry(world, sick).name) == (planned, sick)
    assert not (await world.plan()).removed

    await finish_pods(world, sick)
    await world.reconcile_groups()
    assert (world.machines, says(world), says(world, "Ready")) == ({well, replacement}, None, "Available")


async def test_a_repair_is_called_off_when_the_machine_recovers(world):
    machines, _ = await begin_a_repair(world)
    await world.publish_devices(machines[0])
    await world.reconcile_groups()
    assert (world.machines, await cordoned(world), says(world)) == (set(machines), set(), None)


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
    await world.reconcile_groups()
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


# Shared faults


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
    await world.reconcile_groups()
    assert (world.machines, says(world, "Ready")) == (set(machines), "Deleting")
    await finish_pods(world, *machines)
    await world.reconcile_groups()
    assert (world.machines, await world.get(NodeGroup, key)) == (set(), None)


# A control plane that is restored from a backup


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


async def test_the_repair_time_is_a_setting(world):
    await world.restart(Settings(repair_time=timedelta(minutes=3)))
    dead, _ = await start(world, 2)
    await lose_kubelets(world, dead)
    for minutes in (0, 4):
        await world.reconcile_groups(minutes=minutes)
    assert dead not in world.machines


# Whole clusters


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


@pytest.mark.parametrize("is_reachable", [True, False])
async def test_deleting_a_cluster_waits_for_the_pods_on_its_machines(world, monkeypatch, is_reachable):
    async def unanswered(_):
        raise UnreachableError("no answer")

    await world.start(b.sized("small", 4, 8), b.cluster("east", b.choosing(minNodeCount=1)))
    (machine,) = world.machines
    await world.run_pod("agent", machine, namespace="gke-agents")
    pod = await world.run_pod("web", machine)
    await world.reconcile_groups()
    await world.reconcile(Clusters, "east")
    await world.delete(InferenceCluster, "east")
    with monkeypatch.context() as patch:
        if not is_reachable:
            patch.setattr(Client, "ping", unanswered)
        await world.reconcile(Clusters, "east")
    waits = await world.condition(InferenceCluster, "east", "Deleting")
    assert (world.machines, waits["reason"]) == ({machine}, "InUse")
    await world.delete(apis.PODS, pod)
    await world.reconcile(Clusters, "east")
    assert (world.machines, await world.get(InferenceCluster, "east")) == (set(), None)
