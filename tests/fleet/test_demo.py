"""The demo, the official client against it, and the local fleet's own life."""

import json
import re
import signal
import socket
import ssl
import urllib.error
import urllib.request
from datetime import UTC, datetime

import openai
import psutil
import pytest

from earmark.processes import free_port
from tests.driving import condition, eventually

pytestmark = pytest.mark.fleet

QUESTION = {
    "model": "demo/smollm2",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 20,
}


@pytest.fixture(scope="module")
def demo(fleet):
    return fleet.run("demo").stdout


def status(fleet):
    return json.loads(fleet.run("status", "-o", "json").stdout)


@pytest.fixture
def client(fleet, demo):
    with openai.OpenAI(base_url=status(fleet)["gateways"][0]["url"], api_key="unused", max_retries=0) as client:
        yield client


def test_demo_shows_the_answer_the_split_and_how_to_stop(demo):
    assert "Paris" in demo
    assert "2 reserved, 1 on-demand" in demo
    assert "simulated" in demo
    assert demo.rstrip().endswith("earmark down")


def test_status(fleet, demo):
    data = status(fleet)
    assert [(each["used"], each["total"]) for each in data["reservations"]] == [(2, 2)]
    assert {each["capacityType"]: each["ready"] for each in data["nodeGroups"]} == {"reserved": 2, "on-demand": 1}
    assert (data["simulated"], data["waiting"]) == (True, [])


def test_the_real_scheduler_allocated_each_gpu(fleet, demo):
    claims = fleet.items("--context=demo", "resourceclaims", "-A")
    pools = {each["status"]["allocation"]["devices"]["results"][0]["pool"] for each in claims}
    assert len(pools) == 3


def test_openai_client_plain(client):
    answer = client.chat.completions.create(**QUESTION)
    assert "Paris" in answer.choices[0].message.content
    assert answer.usage.completion_tokens > 0


def test_openai_client_streamed(client):
    chunks = client.chat.completions.create(**QUESTION, stream=True)
    pieces = [each.choices[0].delta.content or "" for each in chunks if each.choices]
    assert len(pieces) > 3
    assert "Paris" in "".join(pieces)


def test_openai_client_lists_models_and_reads_errors(client):
    assert [each.id for each in client.models.list()] == ["demo/smollm2"]
    with pytest.raises(openai.NotFoundError) as refusal:
        client.chat.completions.create(**QUESTION | {"model": "demo/absent"})
    assert refusal.value.code == "model_not_found"


def test_explain_says_why_one_replica_is_rented(fleet, demo):
    explained = json.loads(fleet.run("explain", "md/smollm2", "-o", "json").stdout)
    (rented,) = (each for each in explained["replicas"] if each["notOn"])
    assert rented["notOn"][0]["reason"] == "reservation full (l4-reservation has 0 of 2 nodes free, 1 short)"


def test_a_dump_of_the_fleet_plans_to_itself(fleet, demo):
    dump = fleet.kubectl("get", "earmark", "-A", "-o", "yaml").stdout
    plan = json.loads(fleet.run("plan", "-f", "-", "-o", "json", input=dump).stdout)
    assert [each["new"] for each in plan["replicas"]] == [False] * 3
    assert (plan["removed"], plan["warnings"], plan["addedHourlyCost"]) == ([], [], 0.8536)


def test_everything_listens_on_loopback_and_asks_who_is_calling(fleet, demo):
    family = [fleet.supervisor(), *fleet.supervisor().children(recursive=True)]
    listening = [each.laddr for process in family for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.ip for each in listening} == {"127.0.0.1"}
    unverified = ssl._create_unverified_context()
    server = fleet.kubectl("config", "view", "--minify", "-o", "jsonpath={.clusters[0].cluster.server}").stdout
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{server}/api/v1/secrets", context=unverified)
    etcd = int((fleet.home / "fleet/etcd/client.port").read_text())
    with socket.create_connection(("127.0.0.1", etcd)) as plain, pytest.raises((ssl.SSLError, ConnectionError)):
        unverified.wrap_socket(plain).recv(1)


def test_scaling_down_gives_up_the_rented_node(fleet, demo):
    fleet.kubectl("-n", "demo", "scale", "md/smollm2", "--replicas=2")
    eventually(lambda: len(fleet.items("--context=demo", "nodes", "-l", "modelplane.ai/pool")) == 2)
    assert status(fleet)["models"][0]["capacityTypes"] == {"reserved": 2}


def placements(fleet):
    return {each["metadata"]["uid"]: each["spec"] for each in fleet.items("modelreplicas,nodegroups", "-A")}


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", ["down", "SIGKILL"])
def test_no_orphan_is_left_and_state_survives(fleet, client, how):
    before, family = placements(fleet), fleet.supervisor().children(recursive=True)
    assert sum("llama-server" in each.name() for each in family) >= 2
    if how == "down":
        fleet.run("down")
    else:
        fleet.supervisor().send_signal(signal.SIGKILL)
    eventually(lambda: all(map(is_gone, family)))
    free_port(client.base_url.port)  # Claims the gateway's port, so that no other test takes it meanwhile.
    assert "not running" in fleet.run("status", check=False).stderr

    restarted_at = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    fleet.run("up")
    for served in fleet.items("inferencegateways,modelservices", "-A"):
        ready = condition(served)
        assert ready["status"] != "True" or ready["lastTransitionTime"] >= restarted_at
    eventually(lambda: not status(fleet)["waiting"], pause=2)
    assert placements(fleet) == before
    assert "Paris" in client.chat.completions.create(**QUESTION).choices[0].message.content


def test_the_autoscaling_demo_and_the_plain_one_run_after_each_other(fleet, demo):
    assert "demo --autoscale" in demo
    steps = (
        "0 needed, 0 serving",
        "The gateway holds it",
        "Paris",
        "3 needed, 3 serving; placed: 2 reserved, 1 on-demand",
        "2 needed, 2 serving; placed: 2 reserved\n",
        "0 needed, 0 serving",
        " requests, 0 failed.",
    )
    printed = fleet.run("demo", "--autoscale").stdout
    assert re.search(".*".join(map(re.escape, steps)), printed, re.DOTALL), printed
    again = fleet.run("demo").stdout
    assert "Paris" in again
    assert "2 reserved, 1 on-demand" in again
