"""A deleted replica leaves the gateways, then its edge, and only then loses its pods."""

from datetime import datetime

import pytest

from earmark.api import labels
from earmark.api.core import annotations_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.model.replicas import Replicas
from earmark.controllers.routing.gateways import Gateways
from earmark.kube import apis
from earmark.workloads.pre_stop import DEFAULT_GRACE_SECONDS
from tests import builders as b
from tests.controllers.steps import WORKLOAD_NAMESPACE, place, reason, run_proxy, serve_one_replica


@pytest.fixture
async def serving(world):
    """The keys of a replica that a gateway routes to, and of its pod."""
    replica, pod = await serve_one_replica(world)
    await world.apply(b.gateway(), b.service())
    await world.reconcile(Gateways, "public")
    await world.set_status(InferenceGateway, "public", {"address": "192.0.2.2"})
    await load_table(world)
    assert replica in world.connection.gateway_table().endpoints
    return replica, pod


async def load_table(world, annotations=None):
    digest = annotations_of(world.connection.table_secret("gateway"))[labels.DIGEST]
    await run_proxy(world, "gateway", {labels.TABLE_LOADED: digest} | (annotations or {}))


async def delete(world, replica):
    """Delete the replica, and set the clock to the time that the API server gave that."""
    await world.delete(ModelReplica, replica)
    deleted_at = datetime.fromisoformat((await world.get(ModelReplica, replica))["metadata"]["deletionTimestamp"])
    world.clock.advance(seconds=(deleted_at - world.clock.now()).total_seconds())


async def stage_after(world, replica, pod, **wait):
    world.clock.advance(**wait)
    await world.reconcile(Replicas, replica)
    if not await world.items(apis.DEPLOYMENTS, namespace=WORKLOAD_NAMESPACE):
        return "removed"
    return "draining" if labels.DRAINING in annotations_of(await world.get(apis.PODS, pod)) else "accepting"


async def test_each_step_waits_for_the_one_before(world, serving):
    replica, pod = serving
    await delete(world, replica)
    assert await stage_after(world, *serving) == "accepting"
    assert await world.get(ModelEndpoint, replica) is None
    await world.reconcile(Gateways, "public")
    assert await stage_after(world, *serving) == "accepting"  # The gateway's pod has not loaded the new table.
    await load_table(world)
    assert await stage_after(world, *serving) == "draining"
    await run_proxy(world, "edge", {labels.ROUTES_SERVED: ""})
    assert await stage_after(world, *serving) == "removed"
    await world.reconcile(Replicas, replica)
    assert await world.get(ModelReplica, replica)  # Its pod still holds its devices.
    await world.delete(apis.PODS, pod)
    await world.reconcile(Replicas, replica)
    assert await world.get(ModelReplica, replica) is None


async def test_a_gateway_is_waited_for_without_limit_and_requests_then_get_ten_minutes(world, serving):
    await delete(world, serving[0])
    assert await stage_after(world, *serving, days=1) == "accepting"
    waiting = await world.condition(ModelReplica, serving[0])
    assert (waiting["reason"], "InferenceGateway public has not loaded" in waiting["message"]) == (
        "WaitingForGateway",
        True,
    )
    await world.reconcile(Gateways, "public")
    await load_table(world)
    assert await stage_after(world, *serving) == "draining"
    assert await stage_after(world, *serving, minutes=9, seconds=59) == "draining"
    assert await stage_after(world, *serving, seconds=1) == "removed"


@pytest.mark.parametrize(("grace", "given"), [(DEFAULT_GRACE_SECONDS, 35), (900, None)])
async def test_a_drained_pod_loses_the_long_grace_period_unless_the_team_chose_it(world, grace, given):
    (key,) = await place(world, b.machine(), b.cluster("east", b.pool()), b.deployment())
    await world.reconcile(Replicas, key)
    pod = await world.run_replica(
        world.store.get(ModelReplica, key), *world.machines, terminationGracePeriodSeconds=grace
    )
    await delete(world, key)
    assert await stage_after(world, key, pod) == "removed"
    assert (await world.get(apis.PODS, pod))["metadata"].get("deletionGracePeriodSeconds") == given


@pytest.mark.parametrize(("deadline", "seconds"), [(0, 30), (300, 300)])
async def test_nothing_is_waited_for_beyond_the_deadline_of_an_eviction(world, serving, deadline, seconds):
    replica, pod = serving
    await delete(world, replica)
    (group,) = world.store.all(NodeGroup)
    entry = {"kind": "ModelReplica", "namespace": replica[0], "name": replica[1], "node": group.spec.nodes[0]}
    entry |= {"reason": "Reclaimed", "deadline": world.clock.stamp(seconds=deadline)}
    await world.patch(NodeGroup, group.key, {"spec": {"evictions": [entry]}})
    assert await stage_after(world, *serving, seconds=seconds - 1) == "accepting"
    assert await stage_after(world, *serving, seconds=1) == "removed"
    assert (await world.get(apis.PODS, pod))["metadata"]["deletionGracePeriodSeconds"] == 30


async def add_unreachable_gateway(world, **spec):
    await world.apply(b.gateway("far", "west", **spec) | {"status": {"address": "192.0.2.3"}})


async def test_a_gateway_that_cannot_be_reached_is_waited_for_until_it_is_deleted(world, serving):
    await add_unreachable_gateway(world)
    await delete(world, serving[0])
    await stage_after(world, *serving)
    await world.reconcile(Gateways, "public")
    await load_table(world)
    assert await stage_after(world, *serving, days=1) == "accepting"
    assert "cluster west cannot be reached" in (await world.condition(ModelReplica, serving[0]))["message"]
    await world.delete(InferenceGateway, "far")
    assert await stage_after(world, *serving) == "draining"


async def test_a_gateway_that_does_not_offer_the_model_is_not_waited_for(world, serving):
    await add_unreachable_gateway(world, serviceSelector={"matchLabels": {"tier": "other"}})
    await delete(world, serving[0])
    await stage_after(world, *serving)
    await world.reconcile(Gateways, "public")
    await load_table(world)
    assert await stage_after(world, *serving) == "draining"


@pytest.mark.parametrize("how", ["deleted", "scaled to zero"])
async def test_a_model_that_is_not_wanted_waits_thirty_seconds_for_a_gateway(world, serving, how):
    if how == "deleted":
        await world.erase(ModelDeployment, ("team", "model"))
    else:
        await world.apply(b.deployment(replicas=0))
    await delete(world, serving[0])
    assert await stage_after(world, *serving, seconds=29) == "accepting"
    assert await stage_after(world, *serving, seconds=1) == "draining"


@pytest.mark.parametrize(("spare", "stage"), [(None, "accepting"), ("true", "draining")])
async def test_an_autoscaled_models_last_replica_serves_until_gateways_hold_unless_it_is_a_spare(
    world, serving, spare, stage
):
    await world.apply(b.autoscaled())
    await world.patch(ModelReplica, serving[0], {"metadata": {"annotations": {labels.SPARE: spare}}})
    await delete(world, serving[0])
    assert await stage_after(world, *serving, seconds=30) == stage


async def test_the_wait_for_a_gateway_ends_five_minutes_before_a_reservation_takes_the_node(world, serving):
    await world.apply(b.reservation(reclaimTime=world.clock.stamp(hours=1)))
    await world.set_status(ModelReplica, serving[0], {"reservation": "bought"})
    await delete(world, serving[0])
    assert await stage_after(world, *serving, minutes=53) == "accepting"
    assert await stage_after(world, *serving, minutes=2) == "draining"


async def test_an_edge_that_is_stopping_still_holds_the_pods_for_its_requests(world, serving):
    await world.delete(ModelDeployment, ("team", "model"))
    await world.delete(apis.PODS, (labels.SYSTEM_NAMESPACE, "edge"), grace=300)
    await delete(world, serving[0])
    assert await stage_after(world, *serving, minutes=1) == "draining"


async def test_a_replica_is_routed_once_every_gateway_has_loaded_it_and_then_stays_so(world):
    await world.apply(b.gateway(), b.service())
    await world.reconcile(Gateways, "public")
    await world.set_status(InferenceGateway, "public", {"address": "192.0.2.2"})
    await load_table(world)
    replica, _ = await serve_one_replica(world)

    async def routed():
        await world.reconcile(Replicas, replica)
        return await reason(world, ModelReplica, replica, "ModelRouted")

    assert await routed() == "WaitingForGateway"
    await world.reconcile(Gateways, "public")
    await world.set_status(InferenceGateway, "public", {"address": "192.0.2.2"})
    assert await routed() == "WaitingForGateway"
    await load_table(world, {labels.EDGES_UNREACHED: "192.0.2.1:443"})
    assert await routed() == "WaitingForGateway"
    waiting = await world.condition(ModelReplica, replica, "ModelRouted")
    assert "no answer from the edge of cluster east" in waiting["message"]
    await load_table(world, {labels.EDGES_UNREACHED: "192.0.2.9:443"})
    assert await routed() == "Routed"
    await add_unreachable_gateway(world)
    assert await routed() == "Routed"


async def test_an_unreachable_cluster_keeps_the_endpoint_and_holds_the_deletion(world):
    replica, _ = await serve_one_replica(world)
    world.connection.reachable = False
    await world.reconcile(Replicas, replica)
    assert await world.get(ModelEndpoint, replica)
    await delete(world, replica)
    world.clock.advance(days=1)
    await world.reconcile(Replicas, replica)
    assert await reason(world, ModelReplica, replica) == "WaitingForCluster"
    world.connection.reachable = True
    await world.reconcile(Replicas, replica)
    assert await reason(world, ModelReplica, replica) == "Deleting"


async def test_deleting_an_unreachable_cluster_gives_up_its_replicas(world):
    replica, _ = await serve_one_replica(world)
    await world.patch(InferenceCluster, "east", {"metadata": {"finalizers": [labels.FINALIZER]}})
    await world.delete(InferenceCluster, "east")
    await delete(world, replica)
    world.connection.reachable = False
    await world.reconcile(Replicas, replica)
    assert await world.get(ModelReplica, replica)  # The cluster's status does not say yet that it is lost.
    await world.set_status(InferenceCluster, "east", world.ready("False"))
    await world.reconcile(Replicas, replica)
    assert await world.get(ModelReplica, replica) is None
