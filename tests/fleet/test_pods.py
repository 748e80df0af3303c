"""Ordinary pods on the real scheduler."""

import json
from collections import Counter

import pytest

from tests import builders as b
from tests.driving import as_list, eventually
from tests.planner import mixed_pods

pytestmark = pytest.mark.fleet

EAST = "--context=east"
TAGGED = {"tags": {"purpose": "pods"}}
RESERVATION_ID, CAPACITY_TYPE = "karpenter.k8s.aws/capacity-reservation-id", "karpenter.sh/capacity-type"


@pytest.fixture(scope="module", autouse=True)
def platform(fleet):
    fleet.apply(mixed_pods.TYPES, mixed_pods.CLUSTER)
    fleet.until("ic/east")
    fleet.until("ic/east", type="RuntimePolicyEnforced")
    create(fleet, b.namespace("team"), b.namespace("other"))
    eventually(lambda: len(fleet.items(EAST, "serviceaccounts", "-A", "--field-selector=metadata.name=default")) >= 7)


@pytest.fixture(autouse=True)
def nothing_afterwards(fleet):
    yield
    for namespace in ("team", "other"):
        fleet.kubectl(EAST, "-n", namespace, "delete", "deployments,pods", "--all", "--wait=false")
    fleet.buy(*(each | {"endsIn": "-1m"} for each in fleet.bought))
    eventually(lambda: not nodes(fleet))
    eventually(lambda: all(each["status"]["state"] == "Expired" for each in fleet.items("capacityreservations")))


def create(fleet, *documents):
    fleet.kubectl(EAST, "apply", "-f", "-", input=as_list(*documents))


def buy(fleet, name, count=1, **fields):
    fleet.buy(b.purchase(name, count, "c5.large", **TAGGED | fields))
    fleet.until(f"capacityreservation/{b.reservation_id(name)}")


def nodes(fleet):
    return {each["metadata"]["name"]: each for each in fleet.items(EAST, "nodes", "-l", "karpenter.sh/nodepool")}


def hosts(fleet, label, namespace="team"):
    """Of each pod: a label of its node, or Pending."""
    pods, marks = (
        fleet.items(EAST, "pods", "-n", namespace),
        {n: e["metadata"]["labels"] for n, e in nodes(fleet).items()},
    )
    return {e["metadata"]["name"]: marks.get(e["spec"].get("nodeName"), {label: "Pending"}).get(label) for e in pods}


def told(fleet, name, namespace="team"):
    events = fleet.items(EAST, "events", "-n", namespace, f"--field-selector=involvedObject.name={name},source=earmark")
    return " ".join(each["message"] for each in events)


def test_a_pod_waits_for_a_device_until_one_overlay_adds_it(fleet):
    create(
        fleet,
        b.pod("sound", extended={"example.com/snd": 1}),
        b.pod("racked", **b.apart("a", "rack") | b.spread("a", "rack")),
    )
    eventually(lambda: "resource not offered (example.com/snd" in told(fleet, "sound"))
    eventually(lambda: "no label for the topology key (rack" in told(fleet, "racked"))
    assert nodes(fleet) == {}
    fleet.apply(b.overlay("sound", capacity={"example.com/snd": 1000}))
    eventually(lambda: hosts(fleet, "node.kubernetes.io/instance-type") == {"sound": "c5.large", "racked": "Pending"})
    assert fleet.until("nodeoverlay/sound", type="ValidationSucceeded")["message"] == "It matches 4 instance types."
    fleet.apply(b.overlay("fuse", capacity={"example.com/fuse": 1000}))  # Reaches the node that already runs.
    create(fleet, b.pod("fused", "10m", extended={"example.com/fuse": 1}))
    eventually(lambda: hosts(fleet, "node.kubernetes.io/instance-type")["fused"] == "c5.large")
    fleet.until("nodeoverlay/fuse")
    fleet.apply(b.overlay("also-sound", capacity={"example.com/snd": 1}))
    fleet.until("nodeoverlay/also-sound", reason="Conflict")
    fleet.kubectl("delete", "nodeoverlays", "--all")


def test_a_promise_that_a_node_breaks_stops_further_launches(fleet):
    fleet.buy(missing=["example.com/ghost"])
    fleet.apply(b.overlay("ghost", capacity={"example.com/ghost": 1}))
    create(fleet, b.pod("haunted", extended={"example.com/ghost": 1}))
    assert "example.com/ghost" in fleet.until("nodeoverlay/ghost", reason="NotAdvertised")["message"]
    eventually(lambda: "never had it" in told(fleet, "haunted") and not nodes(fleet))
    assert sum(each["spec"]["size"] for each in fleet.items("nodegroups")) == 0
    fleet.kubectl("delete", "nodeoverlays", "--all")


def test_the_runtime_policy_and_a_pin(fleet):
    buy(fleet, "block", 3, type="CapacityBlock", endsIn="2d")
    buy(fleet, "first")
    buy(fleet, "second")
    create(fleet, b.pod("pinned", 2, nodeSelector={RESERVATION_ID: b.reservation_id("second")}))
    create(fleet, b.pod("on-block", "100m", nodeSelector={RESERVATION_ID: b.reservation_id("block")}))
    eventually(lambda: "Pending" not in hosts(fleet, RESERVATION_ID).values())
    careful = {"annotations": {"earmark.dev/runtime-policy": "require-on-demand"}}
    own_terms = b.on_nodes([("kubernetes.io/arch", "In", ["amd64"])], [("tier", "In", ["none"])])
    create(fleet, b.pod("careful", "100m", **careful), b.pod("choosy", "100m", **careful, **own_terms))
    expected = {"pinned": "second", "on-block": "block", "careful": "first", "choosy": "first"}
    eventually(lambda: hosts(fleet, RESERVATION_ID) == {pod: b.reservation_id(each) for pod, each in expected.items()})

    affinity = fleet.get(EAST, "-n", "team", "pod/choosy")["spec"]["affinity"]
    terms = affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert [len(each["matchExpressions"]) for each in terms] == [4, 4]
    assert {"key": CAPACITY_TYPE, "operator": "In", "values": ["on-demand", "reserved"]} in terms[1]["matchExpressions"]
    again = json.dumps(b.pod("again", affinity=affinity, **careful))
    twice = fleet.kubectl(EAST, "create", "--dry-run=server", "-o", "json", "-f", "-", input=again).stdout
    assert json.loads(twice)["spec"]["affinity"] == affinity


def test_a_scale_up_spills_to_on_demand_and_shrinks_back(fleet):
    buy(fleet, "spilling", 2)
    pod = b.pod(labels={"app": "web"})
    spec = {"replicas": 12, "selector": {"matchLabels": {"app": "web"}}}
    spec["template"] = {"metadata": {"labels": {"app": "web"}}, "spec": pod["spec"]}
    create(
        fleet,
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web", "namespace": "team"}, "spec": spec},
    )
    eventually(lambda: Counter(hosts(fleet, CAPACITY_TYPE).values()) == {"reserved": 4, "on-demand": 8})
    for name, kind in hosts(fleet, CAPACITY_TYPE).items():  # So that those which remain are on the wrong nodes.
        cost = f"controller.kubernetes.io/pod-deletion-cost={int(kind == 'on-demand')}"
        fleet.kubectl(EAST, "-n", "team", "annotate", "pod", name, cost)
    fleet.kubectl(EAST, "-n", "team", "scale", "deployment/web", "--replicas=3")
    eventually(lambda: Counter(hosts(fleet, CAPACITY_TYPE).values()) == {"reserved": 3} and len(nodes(fleet)) == 2)


def test_a_restricted_reservation_takes_only_its_own_namespace(fleet):
    fleet.apply(b.reservation("ours", None, namespaces=["team"]))
    fleet.buy(b.purchase("ours", 2, "c5.large", **TAGGED))
    fleet.until("capacityreservation/ours")
    create(fleet, b.pod("welcome", "100m"))
    eventually(lambda: hosts(fleet, CAPACITY_TYPE) == {"welcome": "reserved"})
    pin = {"nodeSelector": {RESERVATION_ID: b.reservation_id("ours")}}
    create(fleet, b.pod("plain", "100m", namespace="other"), b.pod("pushy", "100m", namespace="other", **pin))
    eventually(lambda: "no access to the reservation" in told(fleet, "pushy", "other"))
    eventually(lambda: hosts(fleet, CAPACITY_TYPE, "other") == {"plain": "on-demand", "pushy": "Pending"})
