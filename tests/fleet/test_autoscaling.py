"""Replicas that follow the load at a real Envoy, on a reservation of two nodes with one GPU each."""

import json
import random
import re
import time
from collections import Counter

import aiohttp
import openai
import pytest

from earmark import processes
from earmark.api import labels
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.model_service import ModelService
from earmark.local.weights import DEMO_REPOSITORY
from tests import builders as b
from tests.driving import as_list, becomes, condition, eventually, until
from tests.faults.world import World
from tests.fleet.traffic import client_of, traffic

pytestmark = pytest.mark.fleet

EAST, TEAM = "--context=east", ("-n", "team")
QUICK = {"scaleDownAfter": "5s"}
NO_SPARES = QUICK | {"spare": "None"}
QUESTION = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 20,
}


def real_model():
    env = {"HF_REPO": DEMO_REPOSITORY, "ALIAS": "$(MODELPLANE_SERVED_MODEL_NAME)", "CTX_SIZE": "2048"}
    deployment = b.autoscaled(
        "real", most=3, target=2, autoscaling=NO_SPARES, image="ghcr.io/ggml-org/llama.cpp:server"
    )
    return b.with_pod(deployment, {"env": [{"name": f"LLAMA_ARG_{name}", "value": text} for name, text in env.items()]})


def plain_answer(client, model):
    answer = client.chat.completions.create(model=model, **QUESTION).choices[0].message.content
    assert "Paris" in answer
    return answer


def streamed_answer(client, model):
    chunks = client.chat.completions.create(model=model, stream=True, **QUESTION)
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
    answer = "".join(choice.delta.content or "" for choice in choices)
    assert "Paris" in answer
    assert choices[-1].finish_reason
    return answer


@pytest.fixture(scope="module", autouse=True)
def platform(fleet):
    fleet.buy(b.purchase(tags={"purpose": "inference"}))
    machine = b.inference_class(), b.sized("small", 8, 32, price=1)
    cluster = b.cluster("east", b.reserved_first(zones=["us-east-1a"]))
    fleet.apply(machine, b.reservation(count=None), cluster, b.gateway(), b.namespace("team"), b.namespace("other"))
    fleet.until("ig/public")


@pytest.fixture
def client(fleet):
    with client_of(fleet) as client:
        yield client


def replicas(fleet, namespace="team"):
    """Return each replica's capacity type by its uid, or `spare`. One that is starting or going has None."""

    def kind(replica):
        metadata = replica["metadata"]
        if "deletionTimestamp" in metadata or condition(replica)["status"] != "True":
            return None
        return "spare" if labels.SPARE in metadata.get("annotations", {}) else replica["status"]["capacityType"]

    return {replica["metadata"]["uid"]: kind(replica) for replica in fleet.items("modelreplicas", "-n", namespace)}


def serving(fleet, namespace="team", **expected):
    """Wait until the namespace has these replicas and no others, and return them."""
    counts = {kind.replace("_", "-"): count for kind, count in expected.items()}
    becomes(lambda: dict(Counter(replicas(fleet, namespace).values())), counts)
    return replicas(fleet, namespace)


def needed(fleet, name):
    return fleet.get(*TEAM, f"md/{name}").get("status", {}).get("autoscaling", {}).get("replicas")


def rentals(fleet):
    """Return how often the controller has asked for on-demand nodes. The log shows even those that went again."""
    return len(re.findall(r"node group sized name=\S+-on-demand-\S+ size=[1-9]", fleet.log()))


def printed(fleet, command):
    return json.loads(fleet.run(command, "-o", "json").stdout)


def test_a_request_to_a_model_at_zero_is_answered(fleet, client):
    fleet.apply(real_model(), b.service("real"))
    fleet.until(*TEAM, "ms/real")
    eventually(lambda: not printed(fleet, "status")["waiting"], pause=1)
    assert (replicas(fleet), fleet.items("nodegroups")) == ({}, [])
    plain_answer(client, "team/real")


def test_no_request_fails_as_the_load_rises_and_falls_and_the_rented_node_goes_first(fleet, client):
    with traffic(fleet, "team/real", 3, streamed_answer):
        with traffic(fleet, "team/real", 3, plain_answer):
            at_the_peak = serving(fleet, reserved=2, on_demand=1)
            assert rentals(fleet)
            fleet.apply(real_model())
            assert (needed(fleet, "real"), replicas(fleet)) == (3, at_the_peak)
        assert serving(fleet, reserved=2).items() < at_the_peak.items()
        eventually(lambda: len(fleet.items(EAST, "nodes", "-l", labels.POOL)) == 2)

    eventually(lambda: needed(fleet, "real") == 0, pause=0.02)
    streamed_answer(client, "team/real")  # It arrives just as the last replica goes.
    fleet.kubectl(*TEAM, "delete", "md/real", "ms/real")


def test_a_request_that_is_held_past_its_timeout_gets_503_and_a_time_to_retry(fleet, client):
    too_large = b.autoscaled("huge", autoscaling=NO_SPARES, memory="1Ti")
    fleet.apply(too_large, b.service("huge", timeouts={"request": "2s"}))
    fleet.until(*TEAM, "ms/huge")
    sent_at = time.monotonic()
    with pytest.raises(openai.InternalServerError) as refusal:
        client.chat.completions.create(model="team/huge", **QUESTION)
    assert refusal.value.status_code == 503
    assert int(refusal.value.response.headers["retry-after"]) > 0
    assert time.monotonic() - sent_at > 1, "it was not held"
    fleet.kubectl(*TEAM, "delete", "md/huge", "ms/huge")


@pytest.fixture
def with_a_spare(fleet):
    """Requests go to a model that needs one replica and has one spare. No node is rented meanwhile."""
    fleet.apply(b.autoscaled(least=1, most=3, autoscaling=QUICK), b.service())
    serving(fleet, reserved=1, spare=1)
    fleet.until(*TEAM, "ms/model")
    before = rentals(fleet)
    with traffic(fleet):
        yield
    assert rentals(fleet) == before


def test_a_spare_is_counted_apart(fleet, with_a_spare):
    def slots():
        (reservation,) = printed(fleet, "status")["reservations"]
        return reservation["used"], reservation["spare"]

    becomes(slots, (1, 1))
    eventually(lambda: printed(fleet, "report")["spareCost"] > 0)


def test_a_spare_gives_way_to_another_teams_deployment(fleet, with_a_spare):
    fleet.apply(b.deployment(namespace="other"))
    serving(fleet, "other", reserved=1)
    serving(fleet, reserved=1)
    fleet.kubectl("-n", "other", "delete", "md/model")


def test_a_spare_gives_its_slot_to_another_cluster(fleet, with_a_spare):
    fleet.apply(b.cluster("second", b.reserved_first(zones=["us-east-1a"]), labels={"team": "other"}))
    fleet.until("ic/second", type="BackendReady")
    fleet.apply(b.deployment(namespace="other", on={"team": "other"}))
    serving(fleet, "other", reserved=1)
    serving(fleet, reserved=1)
    fleet.kubectl("-n", "other", "delete", "md/model")
    fleet.kubectl("delete", "ic/second")  # The spare may have come back there, and must not hold this up.


def test_a_spare_gives_way_to_a_pending_gpu_pod(fleet, with_a_spare):
    devices = {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}]}
    template = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate"}
    template |= {"metadata": {"name": "gpu", "namespace": "default"}, "spec": {"spec": {"devices": devices}}}
    pod = b.pod(namespace="default", resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "gpu"}])
    pod["spec"]["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists"}]
    fleet.kubectl(EAST, "apply", "-f", "-", input=as_list(template, pod))
    node = eventually(lambda: fleet.get(EAST, "-n", "default", "pod/pod")["spec"].get("nodeName"))
    serving(fleet, reserved=1)
    engines = fleet.items(EAST, "pods", "-n", labels.workload_namespace("team"))
    assert node not in {pod["spec"]["nodeName"] for pod in engines}


async def test_a_restart_of_the_controller_drops_no_replica_with_load_or_without(binaries, tmp_path):
    """The local fleet's controller cannot stop without its gateway, so this runs `earmark controller` itself."""
    statuses = Counter()

    async def call(url):
        request = {"model": "team/model", "messages": [], "stream": True, "min_tokens": 100}
        while True:
            async with aiohttp.request("POST", f"{url}/chat/completions", json=request) as response:
                statuses[response.status, (await response.read()).endswith(b"[DONE]\n\n")] += 1

    async with World(random.Random(0), tmp_path).running(binaries) as world:

        async def ready(kind):
            return [found for found in world.objects(kind) if condition(found)["status"] == "True"]

        def uids():
            return {replica.uid: replica.deleting for replica in world.parsed(ModelReplica)}

        deployment = b.autoscaled(most=2, target=2, autoscaling={"scaleDownAfter": "1h", "spare": "None"})
        await world.apply(b.machine(gpus=2), b.cluster("east", b.pool()), b.gateway())
        await world.apply(b.namespace("team"), deployment, b.service())
        async with world.controller() as (_, first):
            await until(lambda: ready(ModelService), bool)
            (gateway,) = await until(lambda: ready(InferenceGateway), bool)
            async with processes.background(*(call(gateway["status"]["endpoints"]["openAI"]) for _ in range(4))):
                await until(lambda: ready(ModelReplica), lambda found: len(found) == 2)
                before = uids()
                await processes.stop(first)
                async with world.controller():
                    # Only the new controller can decide on a third replica, which shows that it reads the load.
                    deployment["spec"]["autoscaling"] |= {"maxReplicas": 3, "targetConcurrency": 1}
                    await world.apply(deployment)
                    await until(lambda: ready(ModelReplica), lambda found: len(found) == 3)
                    assert uids().items() > before.items()
        assert statuses.keys() == {(200, True)}

        async def decision_after_an_edit():
            """An edit that a running controller sees has it write its decision, even if the count is the same."""
            deployment["spec"]["autoscaling"]["targetConcurrency"] += 1
            await world.apply(deployment)
            return world.parsed(ModelDeployment)[0].status.autoscaling

        before, stored = uids(), await decision_after_an_edit()
        async with world.controller():
            decided = await until(decision_after_an_edit, lambda found: found != stored, pause=1)
            assert (decided.replicas, uids()) == (3, before)
