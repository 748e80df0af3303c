"""Each fault: it starts, the fleet is changed under it, and it ends."""

import asyncio
import contextlib
import signal

from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_replica import ModelReplica
from earmark.api.model_service import ModelService
from earmark.api.node_group import NodeGroup
from earmark.clouds.cloud import Instance
from earmark.kube.apis import api_of, key_of
from tests import builders as b
from tests.faults.wires import CLOUD, CONTROL
from tests.faults.world import CLUSTERS, FUTURE_FIELD, LEASE_SECONDS, TENANTS, persistently


async def change(world):
    """What users do all day."""
    rng = world.rng
    namespace, name = rng.choice(sorted(TENANTS.items()))
    if rng.random() < 0.1:
        await persistently(lambda: world.client.delete(api_of(ModelDeployment), (namespace, name)))
    await world.apply(b.deployment(name, rng.randrange(4), namespace, gpus=rng.choice([2, 2, 2, 4])))


def _signal(process, number):
    with contextlib.suppress(ProcessLookupError):
        process.send_signal(number)


@contextlib.asynccontextmanager
async def _at_some_write(world, number):
    """Signals the leader just before or after one of its next writes, or at the end if too few come."""
    left, hit = [world.rng.randrange(1, 16)], []

    def count(caller):
        left[0] -= 1
        if left[0] <= 0 and not hit and caller in world.controllers:
            hit.append(world.controllers[caller])
            world.wires.frozen[caller] = int(number == signal.SIGSTOP)
            _signal(hit[0], number)

    world.wires.on_write = count
    yield hit
    left[0], world.wires.on_write = 0, None
    count(world.wires.holder)


@contextlib.asynccontextmanager
async def kill_the_leader(world):
    async with _at_some_write(world, signal.SIGKILL):
        yield


@contextlib.asynccontextmanager
async def freeze_the_leader(world):
    async with _at_some_write(world, signal.SIGSTOP) as hit:
        yield
    await asyncio.sleep(LEASE_SECONDS + 1)
    for each in hit:
        _signal(each, signal.SIGCONT)


def _kill_api_server(world, target):
    with contextlib.suppress(Exception):
        world.api_server(target).kill()


@contextlib.asynccontextmanager
async def restart_an_api_server(world):
    yield
    _kill_api_server(world, world.rng.choice([CONTROL, *CLUSTERS]))


@contextlib.asynccontextmanager
async def lose_the_control_plane(world):
    yield
    world.paused = True
    for each in list(world.controllers.values()):
        _signal(each, signal.SIGKILL)
    _kill_api_server(world, CONTROL)
    answered = world.traffic.total()
    while world.traffic.total() < answered + 20:
        await asyncio.sleep(0.1)
    world.paused = False


@contextlib.asynccontextmanager
async def _among(targets, target):
    targets.add(target)
    yield
    targets.discard(target)


@contextlib.asynccontextmanager
async def expire_watches(world):
    async with _among(world.wires.deaf, target := world.rng.choice([CONTROL, *CLUSTERS])):
        yield
        await world.wires.end_watches(target, expired=True)


@contextlib.asynccontextmanager
async def cut_off_a_cluster(world):
    async with _among(world.wires.refusing, target := world.rng.choice(CLUSTERS)):
        await world.wires.end_watches(target, expired=False)
        yield


def hang_a_cluster(world):
    return _among(world.wires.hanging, world.rng.choice(CLUSTERS))


def fail_api_calls(world):
    return _among(world.wires.flaky, world.rng.choice([CONTROL, *CLUSTERS]))


def throttle_the_cloud(world):
    return _among(world.wires.refusing, CLOUD)


def fail_cloud_calls(world):
    return _among(world.wires.flaky, CLOUD)


@contextlib.asynccontextmanager
async def run_out_of_machines(world):
    """In one of the two zones, since an offering that fails is left alone for a minute."""
    world.sold["launchFailures"] = [{"zone": "us-east-1a", "capacityType": "on-demand"}]
    yield
    world.sold["launchFailures"] = []


@contextlib.asynccontextmanager
async def kill_a_node(world):
    yield
    for group in world.rng.sample(groups := sorted(world.parsed(NodeGroup), key=lambda each: each.name), len(groups)):
        for node in group.status.nodes[:1]:
            world.killed.add(node.node_name)
            await world.cloud.remove_instance(None, group, Instance(node.node_name, node.node_name))
            return


@contextlib.asynccontextmanager
async def store_an_unreadable_object(world):
    kinds = InferenceClass, InferenceCluster, CapacityReservation, NodeGroup, ModelDeployment, ModelReplica
    kind = world.rng.choice([*kinds, ModelEndpoint, ModelService])
    key = world.rng.choice(sorted(map(key_of, world.objects(kind))))
    await persistently(lambda: world.client.patch(api_of(kind), key, {"spec": {FUTURE_FIELD: True}}))
    yield
    await persistently(lambda: world.client.patch(api_of(kind), key, {"spec": {FUTURE_FIELD: None}}))


FAULTS = {
    kill_the_leader: 3,
    freeze_the_leader: 1,
    restart_an_api_server: 1,
    lose_the_control_plane: 0.3,
    expire_watches: 3,
    cut_off_a_cluster: 2,
    hang_a_cluster: 2,
    fail_api_calls: 3,
    throttle_the_cloud: 2,
    fail_cloud_calls: 3,
    run_out_of_machines: 1,
    kill_a_node: 2,
    store_an_unreadable_object: 4,
}
"""With how often each is drawn."""
