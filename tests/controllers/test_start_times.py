"""A replica records how long it took to start, and its deployment keeps the latest of those times."""

from datetime import datetime, timedelta

import pytest

from earmark.api import labels
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import parse
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.controllers.model.deployments import Deployments
from earmark.controllers.model.replicas import Replicas
from earmark.kube import apis
from earmark.kube.errors import ApiError
from tests import builders as b
from tests.controllers.steps import make_pod, place, pod_status, reason, run_proxy

KEY = "team", "model"


async def place_one(world):
    """Return the key of a replica that has just been created, by the test's clock too."""
    (replica,) = await place(world, b.machine(), b.cluster("east", b.pool()), b.deployment())
    await world.set_status(InferenceCluster, "east", {"gateway": {"address": "192.0.2.1:443"}})
    await run_proxy(world, "edge", {labels.ROUTES_SERVED: "/".join(replica)})
    created = datetime.fromisoformat((await world.get(ModelReplica, replica))["metadata"]["creationTimestamp"])
    world.clock.advance(seconds=(created - world.clock.now()).total_seconds())
    return replica


async def start_loading(world, replica):
    """Make the replica's workload and a pod that is not ready, and return the pod's key."""
    await world.reconcile(Replicas, replica)
    (workload,) = await world.items(apis.DEPLOYMENTS)
    return await make_pod(world, workload, *world.machines, status=pod_status(ready=False))


async def watch(world, replica, minutes):
    for _ in range(minutes):
        world.clock.advance(minutes=1)
        await world.reconcile(Replicas, replica)


async def become_ready(world, replica, pod, **container):
    """Make the pod ready, and return the replica's `status.start`."""
    await world.set_status(apis.PODS, pod, pod_status(**container))
    await world.reconcile(Replicas, replica)
    assert await reason(world, ModelReplica, replica) == "Available"
    return (await world.get(ModelReplica, replica))["status"].get("start")


async def test_a_start_is_recorded_once(world):
    replica = await place_one(world)
    pod = await start_loading(world, replica)
    await watch(world, replica, minutes=7)
    start = {"readyAt": world.clock.stamp(), "seconds": 420}
    assert await become_ready(world, replica, pod) == start

    await world.set_status(apis.PODS, pod, pod_status(ready=False))
    await watch(world, replica, minutes=2)
    assert await become_ready(world, replica, pod) == start
    await world.restart()
    assert await become_ready(world, replica, pod) == start


async def test_a_failed_write_does_not_lengthen_the_start(world):
    replica = await place_one(world)
    pod = await start_loading(world, replica)
    await watch(world, replica, minutes=1)
    world.fails = lambda method, path: path.endswith("/status")
    with pytest.raises(ApiError):
        await become_ready(world, replica, pod)
    world.fails = lambda method, path: False
    await watch(world, replica, minutes=1)
    assert (await become_ready(world, replica, pod))["seconds"] == 60


@pytest.mark.parametrize("trouble", ["restart", "outage", "unreachable cluster", "image", "unseen crash"])
async def test_a_start_that_was_held_up_or_not_watched_is_not_recorded(world, trouble):
    replica = await place_one(world)
    pod = await start_loading(world, replica)
    await watch(world, replica, minutes=1)
    match trouble:
        case "restart":
            await world.restart()
        case "outage":
            world.clock.advance(minutes=20)
        case "unreachable cluster":
            world.connection.reachable = False
        case "image":
            await world.set_status(apis.PODS, pod, pod_status(ready=False, waiting="ImagePullBackOff"))
    await watch(world, replica, minutes=1)
    world.connection.reachable = True
    assert await become_ready(world, replica, pod, restarts=int(trouble == "unseen crash")) is None


async def test_a_replica_that_was_created_before_an_outage_records_nothing(world):
    replica = await place_one(world)
    world.clock.advance(minutes=20)
    assert await become_ready(world, replica, await start_loading(world, replica)) is None


async def test_a_serving_replica_whose_status_has_no_start_gains_none(world):
    replica = await place_one(world)
    pod = await start_loading(world, replica)
    await become_ready(world, replica, pod)
    await world.set_status(ModelReplica, replica, None)
    await world.restart()
    assert await become_ready(world, replica, pod) is None


async def start_time(world):
    await world.reconcile(Deployments, KEY)
    return parse(ModelDeployment, await world.get(ModelDeployment, KEY)).status.start_time


async def test_a_deployment_keeps_the_last_five_starts_after_their_replicas_have_gone(world):
    replicas = await place(world, b.machine(), b.cluster("east", b.pool(most=6)), b.deployment(replicas=6))
    assert await start_time(world) is None
    longest = []
    for replica, minutes in zip(replicas, (90, 4, 12, 5, 3, 6), strict=True):
        world.clock.advance(minutes=1)
        start = {"readyAt": world.clock.stamp(), "seconds": minutes * 60}
        await world.set_status(ModelReplica, replica, {"start": start})
        longest.append(await start_time(world))
    assert longest == [*[timedelta(hours=1)] * 5, timedelta(minutes=12)]

    world.writes.clear()
    await start_time(world)
    assert world.writes == []

    await world.apply(b.deployment(replicas=0))
    await world.plan()
    assert await start_time(world) == timedelta(minutes=12)
    starts = (await world.get(ModelDeployment, KEY))["status"]["starts"]
    assert [start["replica"] for start in starts] == [name for _, name in replicas[1:]]
