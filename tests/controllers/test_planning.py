"""Planning waits a little for what has not been read, and describes only the input that it planned."""

import asyncio
import gc
import weakref

from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup
from earmark.controllers.capacity.reservations import Reservations
from earmark.controllers.planning import observer
from earmark.controllers.planning.observer import Observer
from earmark.kube import apis
from tests import builders as b
from tests.driving import threads_ended

FLEET = b.machine(), b.cluster("east", b.reserved_first()), b.deployment()


async def store(world, *documents):
    await world.apply(*documents)
    await world.mark_ready(InferenceCluster, "east")


async def capacity_types(world, **wait):
    world.clock.advance(**wait)
    await world.plan()
    return [group["spec"]["capacityType"] for group in await world.items(NodeGroup)]


async def test_a_new_reservation_is_read_before_a_node_is_rented(world):
    world.sold["reservations"] = [b.purchase(tags={"purpose": "inference"})]
    await store(world, FLEET, b.reservation(count=None))
    assert await capacity_types(world) == []
    await world.reconcile(Reservations, "bought")
    assert await capacity_types(world) == ["reserved"]


async def test_a_reservation_that_is_not_read_holds_up_the_fleet_for_ten_seconds(world):
    await store(world, FLEET)
    world.clock.advance(hours=1)
    await world.apply(b.reservation(count=None))
    assert await capacity_types(world) == []
    assert await capacity_types(world, seconds=9) == []
    assert await capacity_types(world, seconds=1) == ["on-demand"]


async def test_a_new_leader_waits_ten_seconds_for_a_running_cluster(world):
    await store(world, FLEET)
    world.connection.reachable = False
    world.clock.advance(seconds=9)
    assert await world.plan() is None
    world.clock.advance(seconds=1)
    assert await world.plan() is not None


async def test_pods_are_remembered_while_a_cluster_is_unreachable_and_read_anew_on_a_new_connection(world):
    async def pods_seen():
        return [pod.key for pod in (await world.plan()).snapshot.cluster_pods["east"].pods]

    await store(world, b.machine(), b.cluster("east", b.pool()), b.pod(cpu=1000))
    assert await pods_seen() == [("team", "pod")]
    world.clock.advance(minutes=1)
    await world.context.connections.close("east")
    assert await pods_seen() == [("team", "pod")]
    await world.delete(apis.PODS, ("team", "pod"))
    world.connection = await world.context.connections.open("east", world.config)
    world.connection.reachable = True
    for informer in world.connection.informers.values():
        informer.synced.set()
    for informer in world.connection.referenced.informers.values():
        await informer.refresh()
    assert await pods_seen() == []


async def test_an_observer_warns_of_a_cluster_that_was_read_only_during_its_plan(world, monkeypatch):
    loop, plan = asyncio.get_running_loop(), observer.plan

    def plan_while_the_cluster_is_read(*arguments):
        asyncio.run_coroutine_threadsafe(world.reconcile(Observer, ("InferenceCluster", "east")), loop).result()
        return plan(*arguments)

    async def warns():
        await world.reconcile(Observer)
        return any("has not been read yet" in warning for warning in world.context.latest_preview.value["warnings"])

    await store(world, FLEET)
    monkeypatch.setattr(observer, "plan", plan_while_the_cluster_is_read)
    assert await warns()
    assert not await warns()
    assert world.writes == []


async def test_a_plan_that_nobody_holds_is_freed_without_the_garbage_collector(world):
    await store(world, FLEET)
    gc.disable()
    try:
        group = weakref.ref((await world.plan()).groups[0])
        assert group().nodes
        await world.plan()
        await threads_ended()
        assert group() is None
    finally:
        gc.enable()
