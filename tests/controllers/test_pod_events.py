"""A pod that gets no node has one event, which is written again before it expires."""

from earmark.controllers.planning.pods import Pods
from earmark.kube import apis
from tests import builders as b

POOL = b.sized(), b.cluster("east", b.choosing())
UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
TOO_LARGE = b.pod(cpu=1000) | {"status": {"conditions": [UNSCHEDULABLE]}}


async def events(world, **wait):
    world.clock.advance(**wait)
    await world.plan()
    await world.reconcile(Pods, "east")
    return [(event["reason"], event["lastTimestamp"]) for event in await world.items(apis.EVENTS, namespace="team")]


async def test_the_event_is_repeated_each_half_hour_while_the_pod_waits(world):
    await world.start(POOL, TOO_LARGE)
    first = world.clock.stamp()
    assert await events(world) == [("NoNode", first)]
    assert await events(world, minutes=29) == [("NoNode", first)]
    assert await events(world, minutes=2) == [("NoNode", second := world.clock.stamp())]
    await world.delete(apis.PODS, ("team", "pod"))
    assert await events(world, hours=1) == [("NoNode", second)]


async def test_a_new_cause_is_reported_at_once(world):
    await world.start(POOL, TOO_LARGE)
    await events(world)
    await world.start(b.cluster("east", b.choosing(taints=[{"key": "closed", "effect": "NoSchedule"}])))
    assert await events(world, seconds=1) == [("NoNode", world.clock.stamp())]
