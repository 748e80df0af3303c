"""A machine that nothing needs goes only after cordon and eviction, and so do the machines of a deleted cluster."""

from unittest import mock

import pytest

from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup
from earmark.clouds.cloud import CloudError
from earmark.controllers.cluster.clusters import Clusters
from earmark.controllers.nodegroup import nodes
from earmark.kube import apis
from earmark.kube.client import Client
from earmark.kube.errors import ApiError, UnreachableError
from tests import builders as b
from tests.controllers.machine_steps import (
    A_DAY,
    SMALL,
    cordoned,
    entry,
    evicted,
    finish_pods,
    group,
    lose_kubelets,
    outlast_the_cordon,
    outlast_the_repair_time,
    pods_on,
    remove_a_replica,
    says,
    start,
)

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


@pytest.mark.parametrize("binds_late", [False, True])
async def test_an_empty_machine_waits_for_a_binding_that_was_decided_before_its_cordon(world, binds_late):
    """The scheduler works from a cache, and the API server accepts a binding to a cordoned Node."""
    await start(world, 2)
    spare = await remove_a_replica(world, 1)
    await finish_pods(world, spare)
    for seconds in (0, 4):
        await world.reconcile_groups(seconds=seconds)
    assert (spare in world.machines, await cordoned(world)) == (True, {spare})
    if binds_late:
        await world.run_pod("late", spare)
    await world.restart()
    await world.reconcile_groups(seconds=2)
    assert (spare in world.machines) == binds_late


@pytest.mark.parametrize("cordoned_by", ["earmark", "the first release", "kubectl"])
async def test_a_cordoned_machine_that_is_needed_again_is_kept(world, cordoned_by):
    machines = await start(world, 2)
    if cordoned_by == "kubectl":
        await world.patch(apis.NODES, machines[0], {"spec": {"unschedulable": True}})
    spare = await remove_a_replica(world, 1)
    await world.reconcile_groups()
    await world.reconcile_groups(hours=1)
    if cordoned_by == "the first release":
        listed = [node.dump() for node in group(world).status.nodes]
        listed[-1] |= {"unreadySince": world.clock.stamp(hours=-1)}
        del listed[-1]["drainingSince"]
        await world.set_status(NodeGroup, group(world).key, {"nodes": listed})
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


async def test_an_eviction_spares_a_newer_pod_of_the_same_name(world):
    """A StatefulSet's pod can come back on another node between the list and the eviction."""
    await world.start(b.sized("small", 4, 8), b.cluster("east", b.choosing(minNodeCount=2)))
    old, new = sorted(world.machines)
    key = await world.run_pod("web-0", old, terminationGracePeriodSeconds=A_DAY)
    listed = await pods_on(world, old)
    await world.delete(apis.PODS, key)
    await world.run_pod("web-0", new, terminationGracePeriodSeconds=A_DAY)
    with mock.patch.object(nodes, "live_pods", return_value=listed):
        await nodes.empty(world.connection, old, lambda _: True)
    assert (len(await pods_on(world, new)), await evicted(world)) == (1, set())


@pytest.mark.parametrize("unseen", ["pod", "uncordon", "silence"])
async def test_the_api_server_has_the_last_word_over_a_stale_cache(world, unseen):
    await start(world, 2)
    spare = await remove_a_replica(world, 1)
    await outlast_the_cordon(world)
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
    assert spare in world.machines  # One that was uncordoned waits again.
    await world.reconcile_groups(seconds=5)
    assert (spare in world.machines) == (unseen != "uncordon")


async def test_a_termination_that_fails_is_tried_again(world, monkeypatch):
    async def throttled(*_):
        raise CloudError("Throttled", "slow down")

    await start(world, 2)
    spare = await remove_a_replica(world, 1)
    await finish_pods(world, spare)
    with monkeypatch.context() as patch:
        patch.setattr(world.cloud, "remove_instance", throttled)
        await outlast_the_cordon(world)
    assert (says(world, "Ready"), entry(world, spare).ready) == ("Throttled", False)
    await world.reconcile_groups()
    assert spare not in world.machines


async def test_a_node_that_cannot_be_uncordoned_is_not_ready_and_holds_up_no_other(world):
    first, second = await start(world, 2)
    await world.apply(b.deployment(replicas=0))
    await world.plan()
    await outlast_the_cordon(world)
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


@pytest.mark.parametrize("registers", [True, False])
async def test_a_machine_that_is_given_up_before_it_joins_goes_once_it_can_be_cordoned(world, registers):
    """A Node that registered while its machine shut down would be given pods."""
    await launch_without_joining(world, 2)
    spare = await remove_a_replica(world, 1)
    for minutes in (0, 9):
        await world.reconcile_groups(minutes=minutes)
    assert spare in world.machines
    if registers:
        await world.apply(apis.NODES.new(("", spare)))
    await world.reconcile_groups(minutes=0 if registers else 1)
    assert (spare in world.machines, await cordoned(world)) == (False, {spare} if registers else set())


# Whole clusters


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
