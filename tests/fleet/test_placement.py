"""Plans hold on the real scheduler, across two clusters, and pods outlive the control plane."""

import base64
import json
from collections import Counter

import openai
import pytest

from tests import builders as b
from tests.driving import condition, eventually
from tests.reading import ClusterReader, parse_query

pytestmark = pytest.mark.fleet

EAST = b.cluster("east", b.pool("big", most=2), labels={"site": "east"})
CPU_DEVICE = {"name": "cpu", "driver": "dra.cpu", "deviceClassName": "dra.cpu", "capacity": {"cpu": {"value": "6"}}}


@pytest.fixture(scope="module", autouse=True)
def platform(fleet):
    fleet.apply(b.machine("big", gpus=8), EAST, b.gateway(), b.namespace("team"))
    fleet.until("ig/public")


@pytest.fixture(autouse=True)
def no_models_afterwards(fleet):
    yield
    fleet.kubectl("-n", "team", "delete", "md,ms", "--all")
    eventually(lambda: not fleet.items("modelreplicas", "-A"))


def engine_pods(fleet, cluster="east"):
    return fleet.items(f"--context={cluster}", "pods", "-A", "-l", "modelplane.ai/serving")


def ask(fleet, model="team/model"):
    url = fleet.get("ig/public")["status"]["endpoints"]["openAI"]
    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        try:
            return client.chat.completions.create(model=model, messages=[]).choices[0].message.content
        except openai.InternalServerError:
            return ""


def serve(fleet, deployment):
    fleet.apply(deployment, b.service())
    fleet.until("-n", "team", "md/model")
    fleet.until("-n", "team", "ms/model", type="RoutingReady")


@pytest.mark.parametrize("both_nodes_up_first", [False, True])
def test_eight_small_replicas_and_then_a_whole_node_fit_two_nodes(fleet, both_nodes_up_first):
    if both_nodes_up_first:
        fleet.apply(b.cluster("east", b.pool("big", most=None, nodeCount=2), labels={"site": "east"}))
        eventually(lambda: [each.get("status", {}).get("ready") for each in fleet.items("nodegroups")] == [2])
    fleet.apply(b.deployment("small", 8, resources={"cpu": 4}))
    fleet.until("-n", "team", "md/small")
    fleet.apply(b.deployment("large", gpus=8))
    fleet.until("-n", "team", "md/large")
    assert sorted(Counter(each["spec"]["nodeName"] for each in engine_pods(fleet)).values()) == [1, 8]
    fleet.apply(EAST)


def test_a_crashed_pod_comes_back_while_the_control_plane_is_down(fleet):
    serve(fleet, b.deployment())
    assert "simulated" in ask(fleet)
    url = fleet.get("ig/public")["status"]["endpoints"]["openAI"]
    (old,) = engine_pods(fleet)
    control_plane = fleet.process("kube-apiserver", "/control-plane/")
    control_plane.suspend()
    try:
        fleet.process("stand_in").kill()
        eventually(lambda: engine_pods(fleet)[0]["status"]["containerStatuses"][0]["restartCount"] == 1)
        fleet.kubectl("--context=east", "-n", old["metadata"]["namespace"], "delete", "pod", old["metadata"]["name"])
        with openai.OpenAI(base_url=url, api_key="unused", max_retries=12) as client:
            assert (
                "simulated"
                in client.chat.completions.create(model="team/model", messages=[]).choices[0].message.content
            )
    finally:
        control_plane.resume()


def test_a_new_image_rolls_out_beside_the_old_one(fleet):
    serve(fleet, b.deployment(image="engine:old"))
    fleet.apply(b.deployment(image="engine:new"))
    answers = []
    eventually(lambda: answers.append(ask(fleet)) or (len(engine_pods(fleet)) == 1 and "engine:new" in answers[-1]))
    assert all(answers)


def test_a_replica_whose_node_dies_gets_another(fleet):
    serve(fleet, b.deployment())
    (pod,) = engine_pods(fleet)
    fleet.kubectl("--context=east", "delete", "node", pod["spec"]["nodeName"])
    eventually(lambda: fleet.get("--context=east", "node", pod["spec"]["nodeName"]) and ask(fleet))


def test_pods_share_a_cpu_device(fleet):
    cores = b.manifest(
        "InferenceClass",
        "cores",
        {"devices": [CPU_DEVICE], "provisioning": {"provider": "EKS", "eks": {"instanceType": "c"}}},
    )
    fleet.apply(cores, b.cluster("east", b.pool("big", most=2), b.pool("cores"), labels={"site": "east"}))
    serve(fleet, b.deployment(replicas=3, cel='device.driver == "dra.cpu"', resources={"cpu": 3}))
    assert sorted(Counter(each["spec"]["nodeName"] for each in engine_pods(fleet)).values()) == [1, 2]


def test_a_drained_cluster_hands_over_before_it_empties(fleet):
    fleet.apply(b.cluster("west", b.pool("big"), region="us-west-2"))
    serve(fleet, b.deployment(on={"site": "east"}))
    fleet.until("ic/west")
    drained = b.cluster(
        "east", b.pool("big", most=2), labels={"site": "east"}, taints=[{"key": "bye", "effect": "NoExecute"}]
    )
    fleet.apply(drained)
    assert "bye:NoExecute" in fleet.until("-n", "team", "md/model", type="ReplicasCurrent", reason="Moving")["message"]
    assert len(engine_pods(fleet)) == 1, "with nowhere to go, it serves on"

    fleet.apply(b.deployment())
    answers = []
    eventually(lambda: answers.append(ask(fleet)) or not engine_pods(fleet))
    assert all(answers)
    assert len(engine_pods(fleet, "west")) == 1
    fleet.apply(EAST)


def test_an_existing_cluster_by_kubeconfig(fleet, other_cluster):
    existing = b.cluster(
        "mine", b.pool("gpus", of="owned", most=None, nodeCount=2), source="Existing", labels={"site": "mine"}
    )
    fleet.apply(b.inference_class("owned", provider=None), existing)
    assert "does not exist" in fleet.until("ic/mine", reason="InvalidKubeconfig")["message"]
    data = {"kubeconfig": base64.b64encode(other_cluster.read_bytes()).decode()}
    secret = b.namespace("mine") | {"kind": "Secret", "data": data}
    fleet.kubectl("-n", "modelplane-system", "apply", "-f", "-", input=json.dumps(secret))

    serve(fleet, b.deployment(replicas=2, on={"site": "mine"}))
    assert "simulated" in ask(fleet)
    pods = ClusterReader(other_cluster.parent).get(parse_query("pods", "-A", "-l", "modelplane.ai/serving"))["items"]
    assert sorted(each["spec"]["nodeName"] for each in pods) == ["mine-0", "mine-1"]

    broken = secret | {"data": {"kubeconfig": base64.b64encode(b"token: hunter2: [").decode()}}
    fleet.kubectl("-n", "modelplane-system", "apply", "-f", "-", input=json.dumps(broken))
    fleet.until("ic/mine", reason="InvalidKubeconfig")
    eventually(lambda: condition(fleet.get("-n", "team", "md/model"))["status"] == "False")
    assert "simulated" in ask(fleet), "a cluster that only the control plane has lost keeps its traffic"
    assert [each["spec"]["clusterName"] for each in fleet.items("modelreplicas", "-A")] == ["mine"] * 2
    assert "hunter2" not in fleet.log() + json.dumps(fleet.get("ic/mine"))
    fleet.kubectl("-n", "modelplane-system", "apply", "-f", "-", input=json.dumps(secret))
