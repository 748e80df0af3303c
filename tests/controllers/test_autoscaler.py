"""The autoscaler follows the gateways' reports, never scales down on missing data, and writes seldom."""

import itertools
import random

import pytest

from earmark.api import labels
from earmark.api.gateway_load import LOADS, LoadReport, ServiceLoad
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.model_service import ModelService
from earmark.api.route_table import encoded
from earmark.controllers.model.deployments import Deployments
from earmark.controllers.planning.plans import Planning
from earmark.controllers.reporting.metrics import metrics
from earmark.controllers.scaling.autoscaler import Autoscaler
from earmark.controllers.scaling.loads import Loads
from earmark.kube import apis
from earmark.kube.errors import ApiError
from tests import builders as b
from tests.controllers.steps import place

KEY = "team", "model"
_SEQUENCE = itertools.count()


def autoscaled(**options):
    return b.autoscaled(**{"target": 10, "autoscaling": {"scaleDownAfter": "1m", "spare": "None"}} | options)


async def start(world, *documents, gpus=1):
    """Bring up a gateway with the pod `one`, which has no load, and a service for the deployment."""
    config_map = apis.CONFIG_MAPS.new(LOADS)
    config_map["metadata"]["labels"] = {labels.MANAGED: "true"}
    gateway = b.gateway() | {"status": {"address": "192.0.2.1"}}
    world.controller(Loads), world.controller(Autoscaler)
    await place(
        world, b.machine(gpus=gpus), b.cluster("east", b.pool(most=20)), gateway, b.service(), config_map, *documents
    )
    await gateway_pod(world, "one")
    await world.reconcile(Loads)
    await report(world)


async def gateway_pod(world, name):
    options = {"namespace": labels.SYSTEM_NAMESPACE, "labels": {labels.PROXY: "gateway"}}
    return await world.run_pod(name, "system-node", owned=False, **options)


async def report(world, in_flight=0, waiting=0, pod="one", answered_by="model"):
    load = {"team/model": ServiceLoad(in_flight={answered_by: in_flight}, waiting=waiting)}
    written = LoadReport(sequence=next(_SEQUENCE), services=load if in_flight or waiting else {})
    await world.patch(apis.CONFIG_MAPS, LOADS, {"binaryData": {pod: encoded(written)}})


async def decide(world):
    """Run both controllers, and return the stored count and reason."""
    await world.reconcile(Loads)
    await world.reconcile(Autoscaler, KEY)
    decided = world.store.get(ModelDeployment, KEY).status.autoscaling
    return decided and (decided.replicas, decided.reason)


async def after(world, minutes, in_flight=0):
    """Let time pass while the pod `one` renews its report, unless `in_flight` is None."""
    for _ in range(round(2 * minutes)):
        world.clock.advance(seconds=30)
        if in_flight is not None:
            await report(world, in_flight)
        decided = await decide(world)
    return decided


async def condition(world, type="Autoscaling"):
    await world.plan()
    await world.reconcile(Deployments, KEY)
    return await world.condition(ModelDeployment, KEY, type)


async def events(world):
    return sorted(
        (event["reason"], event["message"].split(".")[0]) for event in await world.items(apis.EVENTS, namespace="team")
    )


def gauge(world, name="requests_in_flight"):
    (family,) = (one for one in metrics(world.context, (), leads=True) if one.name == f"earmark_deployment_{name}")
    return {sample.labels["deployment"]: sample.value for sample in family.samples}


async def test_a_waiting_request_wakes_it_and_it_returns_to_zero(world):
    await start(world, autoscaled())
    assert (await decide(world))[0] == 0
    ready = await condition(world, "Ready")
    assert (ready["status"], ready["reason"]) == ("True", "ScaledToZero")
    await report(world, waiting=1)
    assert (await decide(world))[0] == 1
    assert (await condition(world))["message"].startswith("Scaled from 0 to 1 at ")
    assert len(await world.items(ModelReplica)) == 1
    assert (await after(world, 0.5))[0] == 1
    assert (await after(world, 2))[0] == 0
    assert await events(world) == [("ScaledDown", "Scaled from 1 to 0"), ("ScaledUp", "Scaled from 0 to 1")]


async def lose_cluster(world):
    world.connection.reachable = False


async def add_silent_pod(world):
    await gateway_pod(world, "silent")


async def drain_silent_pod(world):
    await world.delete(apis.PODS, await gateway_pod(world, "silent"), grace=3600)


async def let_a_report_go_stale(world):
    await gateway_pod(world, "silent")
    await report(world, pod="silent")


async def spoil_a_report(world):
    await gateway_pod(world, "silent")
    await world.patch(apis.CONFIG_MAPS, LOADS, {"binaryData": {"silent": "AAAA"}})


async def lose_every_pod(world):
    await world.delete(apis.PODS, (labels.SYSTEM_NAMESPACE, "one"))


async def spoil_the_service(world):
    informer = world.store.informers[ModelService]
    trim = informer.trim
    informer.trim = lambda document: trim(document | {"spec": {"fromTheFuture": True}})
    await informer.refresh()


@pytest.mark.parametrize(
    "fault",
    [
        lose_cluster,
        add_silent_pod,
        drain_silent_pod,
        let_a_report_go_stale,
        spoil_a_report,
        lose_every_pod,
        spoil_the_service,
    ],
)
async def test_missing_data_drops_no_replica_and_is_reported(world, fault):
    await start(world, autoscaled(needs=3))
    await fault(world)
    await after(world, 0.5, in_flight=25)
    assert await after(world, 4) == (3, "LoadUnknown")
    assert gauge(world) == {}
    assert (await condition(world))["status"] == "False"


async def test_an_incomplete_load_can_raise_the_count_and_a_pod_that_has_gone_does_not_count(world):
    await start(world, autoscaled(needs=1))
    silent = await gateway_pod(world, "silent")
    await report(world, 900, pod="gone")
    raised, why = await after(world, 0.5, in_flight=25)
    assert (3 <= raised < 10, why) == (True, "LoadUnknown")
    await world.delete(apis.PODS, silent)
    await after(world, 0.5, in_flight=25)
    assert (gauge(world), (await condition(world))["status"]) == ({"model": 25}, "True")


async def test_a_new_leader_drops_no_replica_on_an_old_report_and_writes_nothing(world):
    await start(world, autoscaled(needs=3))
    await after(world, 2, in_flight=25)
    await report(world, 0)
    await world.restart()
    await world.plan()
    world.writes.clear()
    assert (await decide(world))[0] == 3
    assert gauge(world) == {}
    assert (await after(world, 2, in_flight=25))[0] == 3
    assert world.writes == []


async def test_time_in_which_the_controller_read_nothing_is_not_time_without_load(world):
    await start(world, autoscaled(needs=3))
    await decide(world)
    world.clock.advance(hours=1)
    await world.reconcile(Autoscaler, KEY)
    await report(world)
    assert (await decide(world))[0] == 3


@pytest.mark.parametrize(("kind", "key"), [(ModelService, KEY), (InferenceGateway, "public")])
async def test_with_nothing_that_leads_to_it_it_goes_to_its_minimum_but_not_at_once(world, kind, key):
    await start(world, autoscaled(least=1, needs=3))
    await after(world, 2, in_flight=25)
    await world.delete(kind, key)
    assert await after(world, 2.5) == (3, "NotRouted")
    assert await after(world, 2) == (1, "NotRouted")


async def test_a_gateway_that_can_never_start_holds_no_count(world):
    await start(world, autoscaled(needs=3), b.gateway("mistyped", cluster="eats"))
    assert (await after(world, 3))[0] == 0


async def test_a_steady_noisy_load_causes_no_write(world):
    await start(world, autoscaled() | {"status": {"autoscaling": {"replicas": 4, "reason": "Load"}}})
    noise = random.Random(1)
    world.writes.clear()
    for _ in range(40):
        await after(world, 0.5, in_flight=noise.uniform(33, 37))
    assert world.writes == []


async def test_a_change_of_bounds_takes_effect_at_once_and_the_maximum_is_reported(world):
    await start(world, autoscaled(most=2))
    assert await after(world, 0.5, in_flight=45) == (2, "MaxReplicas")
    assert (await condition(world))["status"] == "False"
    assert (gauge(world, "needed_replicas"), gauge(world, "autoscaling_limited")) == ({"model": 2}, {"model": 1})
    await world.apply(autoscaled(least=15, most=20))
    assert (await decide(world))[0] == 15
    assert (await condition(world))["status"] == "True"


async def test_autoscaling_begins_at_the_running_count_and_leaves_no_status_behind(world):
    await start(world, b.deployment(replicas=3))
    await report(world, 7)
    assert (await decide(world), gauge(world)) == (None, {"model": 7})
    await world.apply(autoscaled())
    await world.plan()
    assert (await decide(world))[0] == 3
    await world.set_status(ModelDeployment, KEY, {"autoscaling": None})
    await world.plan()
    assert (await decide(world))[0] == 3
    await world.apply(b.deployment(replicas=2))
    assert (await decide(world), await condition(world), await events(world)) == (None, None, [])


async def test_without_autoscaling_a_pod_need_not_report_or_renew(world):
    await start(world, b.deployment())
    await gateway_pod(world, "idle")
    await report(world, 4)
    await after(world, 2, in_flight=None)
    assert gauge(world) == {"model": 4}
    await world.delete(apis.CONFIG_MAPS, LOADS)
    await decide(world)
    assert gauge(world) == {}


async def test_a_first_priority_at_zero_wakes_while_an_outside_backend_answers(world):
    await start(world, autoscaled(needs=0))
    own, outside = (
        b.service()["spec"]["endpoints"][0],
        {"priority": 1, "selector": {"matchLabels": {"tier": "outside"}}},
    )
    endpoint = b.manifest("ModelEndpoint", "outside", {"origin": "https://192.0.2.2"}, "team")
    endpoint["metadata"]["labels"] = {"tier": "outside"}
    await world.apply(endpoint | {"status": world.ready()}, b.service(endpoints=[own | {"priority": 2}, outside]))
    await report(world, 25, answered_by="")
    assert (await decide(world))[0] == 0
    await world.apply(b.service(endpoints=[own, outside]))
    assert (await decide(world))[0] == 3


async def test_a_fallback_wakes_when_the_first_priority_has_no_room(world):
    await start(world, autoscaled(needs=0), autoscaled(name="first", needs=0, gpus=64))
    own, first = (b.service(name)["spec"]["endpoints"][0] for name in ("model", "first"))
    await world.apply(b.service(endpoints=[first, own | {"priority": 1}]))
    await report(world, waiting=1)
    assert (await decide(world))[0] == 0
    await world.reconcile(Autoscaler, ("team", "first"))
    await world.plan()
    assert (await decide(world))[0] == 1


async def test_a_spare_that_is_starting_or_overdue_leaves_the_deployment_ready(world):
    await start(world, autoscaled(least=1, most=2, needs=1, autoscaling={"spare": "PaidFor"}), gpus=8)
    await world.plan()
    needed, spare = sorted(world.store.all(ModelReplica), key=lambda replica: replica.is_spare)
    (ready,) = world.ready()["conditions"]
    await world.set_status(ModelReplica, needed.key, {"conditions": [ready, ready | {"type": "ModelServing"}]})
    world.clock.advance(hours=2)
    await condition(world)
    status = (await world.get(ModelDeployment, KEY))["status"]
    assert (spare.is_spare, status["replicas"]) == (True, {"total": 2, "ready": 1, "spare": 1})
    assert [found["type"] for found in status["conditions"] if found["status"] != "True"] == []
    assert gauge(world, "spare_replicas") == {"model": 1}


async def test_scaling_it_by_hand_is_said_to_be_ignored(world):
    await start(world, autoscaled(least=1))
    await decide(world)
    await world.patch(ModelDeployment, KEY, {"spec": {"replicas": 5}})
    assert (await decide(world))[0] == 1
    assert "spec.replicas (5) is ignored" in (await condition(world))["message"]
    assert [reason for reason, _ in await events(world)] == ["ReplicasIgnored"]


async def test_a_failed_write_is_made_again_and_a_refused_event_holds_nothing_up(world):
    await start(world, autoscaled(needs=0))
    await report(world, waiting=1)
    world.fails = lambda *_: True
    with pytest.raises(ApiError):
        await decide(world)
    world.fails = lambda _, path: "/events/" in path
    assert (await decide(world))[0] == 1


async def test_a_rise_is_planned_at_once_a_fall_soon_and_a_message_not_at_all(world, monkeypatch):
    await start(world, autoscaled(needs=2))
    await world.plan()
    planning, wanted = world.controller(Planning), []
    monkeypatch.setattr(planning, "_want_plan", lambda is_urgent: wanted.append(is_urgent))
    for change in {"message": "Other words.", "history": "x"}, {"replicas": 1}, {"replicas": 2}:
        await world.set_status(ModelDeployment, KEY, {"autoscaling": change})
        await world.sync()
    assert wanted == [False, True]
