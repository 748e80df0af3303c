"""A reservation's life on two clusters, under streamed requests of which none may fail."""

import json
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from tests import builders as b
from tests.driving import condition, eventually
from tests.fleet.traffic import traffic

pytestmark = pytest.mark.fleet

EAST = b.cluster("east", b.pool(capacityTypes=["reserved", "on-demand"]))
WEST = b.cluster("west", b.pool(capacityTypes=["reserved"]), region="us-west-2")


def tagged(name, cluster, count=2, **fields):
    zone = {"east": "us-east-1a", "west": "us-west-2a"}[cluster]
    return b.purchase(
        name, count, zone=zone, tags={"karpenter.sh/discovery": f"{cluster}/CapacityReservation"}, **fields
    )


def ended(purchase):
    return purchase | {"endsIn": "-1m"}


@pytest.fixture(scope="module", autouse=True)
def platform(fleet):
    fleet.apply(b.machine(), EAST, WEST, b.gateway(), b.namespace("team"), b.service())
    fleet.until("ig/public")
    fleet.until("ic/west", type="BackendReady")


def where(fleet):
    replicas = fleet.items("modelreplicas", "-A")
    statuses = ((each["spec"]["clusterName"], each.get("status", {}).get("capacityType")) for each in replicas)
    return Counter(statuses) if all(condition(each)["status"] == "True" for each in replicas) else None


def serve(fleet, expected, **options):
    fleet.apply(b.deployment(replicas=sum(expected.values()), **options))
    eventually(lambda: where(fleet) == expected)
    fleet.until("-n", "team", "ms/model")


def test_a_block_appears_fills_is_extended_and_ends(fleet):
    serve(fleet, {("east", "on-demand"): 2})
    with traffic(fleet):
        fleet.buy(block := tagged("block", "west", type="CapacityBlock", endsIn="3h"))
        eventually(lambda: where(fleet) == {("west", "reserved"): 2})
        eventually(lambda: not fleet.items("--context=east", "nodes", "-l", "modelplane.ai/pool"))

        dump, later = fleet.kubectl("get", "earmark", "-A", "-o", "yaml").stdout, datetime.now(UTC) + timedelta(hours=2)
        preview = json.loads(fleet.run("plan", "-f", "-", "--at", later.isoformat(), "-o", "json", input=dump).stdout)
        assert ([each["cluster"] for each in preview["replicas"]], preview["addedHourlyCost"]) == (["east"] * 2, 2)

        fleet.buy(block | {"endsIn": "65m"}, failing=[{"capacityType": "on-demand"}])
        assert "nowhere to go" in fleet.until("-n", "team", "md/model", type="CapacityAhead", status="False")["message"]
        fleet.until(f"capacityreservation/{block['id']}", type="CapacityAhead", reason="NowhereToGo")
        fleet.buy(block | {"endsIn": "9d"})
        fleet.until("-n", "team", "md/model", type="ReplicasCurrent")
        assert where(fleet) == {("west", "reserved"): 2}

        fleet.kubectl("delete", "nodegroups", "-l", "modelplane.ai/cluster=east")  # Ends the back-off.
        fleet.buy(block | {"endsIn": "65m"})
        eventually(lambda: where(fleet) == {("east", "on-demand"): 2})
        fleet.buy(ended(block))
        fleet.until(f"capacityreservation/{block['id']}", reason="Expired")


def test_a_new_image_and_a_drained_cluster(fleet):
    fleet.buy(bought := tagged("west", "west", 1))
    serve(fleet, {("west", "reserved"): 1})
    try:
        with traffic(fleet) as answers:
            fleet.apply(b.deployment(image="engine:new"))
            eventually(lambda: answers and "engine:new" in answers[-1] and where(fleet) == {("west", "reserved"): 1})
            fleet.apply(WEST | {"spec": WEST["spec"] | {"taints": [{"key": "bye", "effect": "NoExecute"}]}})
            eventually(lambda: where(fleet) == {("east", "on-demand"): 1})
    finally:
        fleet.buy(ended(bought))
        fleet.apply(WEST)


def test_a_replica_whose_edge_fails_its_probes_and_answers_requests_stays_until_it_is_replaced(fleet):
    fleet.buy(bought := tagged("probed", "west", 1))
    serve(fleet, {("west", "reserved"): 1})
    (old,) = fleet.items("modelreplicas", "-A")
    in_system = "--context=west", "-n", "modelplane-system"
    (edge,) = fleet.items(*in_system, "pods", "-l", "earmark.dev/proxy=edge")

    def report_edge(ready):
        patch = json.dumps({"status": {"conditions": [{"type": "Ready", "status": ready}]}})
        fleet.kubectl(*in_system, "patch", "pod", edge["metadata"]["name"], "--subresource=status", "-p", patch)

    with traffic(fleet) as answers:
        report_edge("False")
        try:
            fleet.until("-n", "team", f"mr/{old['metadata']['name']}", reason="WaitingForRouting")
            fleet.apply(b.deployment(image="engine:probed"))
            eventually(lambda: answers and "engine:probed" in answers[-1])
        finally:
            fleet.buy(ended(bought))
            fleet.until(f"capacityreservation/{bought['id']}", reason="Expired")
            report_edge("True")
    eventually(lambda: where(fleet) == {("east", "on-demand"): 1})


def test_a_move_waits_while_the_gateways_api_server_is_paused(fleet):
    fleet.buy(bought := tagged("roomy", "west", 2))
    serve(fleet, {("west", "reserved"): 1}, capacity="RequireReserved")
    (old,) = fleet.items("modelreplicas", "-A")
    api_server = fleet.process("kube-apiserver", "/clusters/east/")
    with traffic(fleet) as answers:
        api_server.suspend()
        try:
            fleet.apply(b.deployment(image="engine:paused", capacity="RequireReserved"))

            def why_waiting():
                return condition(fleet.get("-n", "team", "md/model"), "ReplicasCurrent")["message"]

            eventually(lambda: "InferenceGateway public cannot be given new routes" in why_waiting())
            answered = len(answers)
            eventually(lambda: len(answers) > answered + 8)
            assert "deletionTimestamp" not in fleet.get("-n", "team", "mr", old["metadata"]["name"])["metadata"]
        finally:
            api_server.resume()
        eventually(lambda: "engine:paused" in answers[-1] and where(fleet) == {("west", "reserved"): 1})
    fleet.buy(ended(bought))


def test_a_disruption_budget_holds_a_replica_until_it_goes_and_an_ended_reservation_is_repriced(fleet):
    serve(fleet, {("east", "on-demand"): 1}, image="engine:new")
    (pod,) = fleet.items("--context=east", "pods", "-A", "-l", "modelplane.ai/serving")
    on_cluster = "--context=east", "-n", pod["metadata"]["namespace"]
    fleet.kubectl(
        *on_cluster, "create", "pdb", "keep", "--min-available=1", "--selector=modelplane.ai/deployment=model"
    )
    eventually(lambda: fleet.items("modelreplicas", "-A")[0]["status"].get("disruptionBudgets") == {"keep": 0})
    fleet.buy(bought := tagged("lapsing", "east", 1))
    eventually(lambda: "PodDisruptionBudget keep allows no disruption" in fleet.run("explain", "md/model").stdout)
    assert where(fleet) == {("east", "on-demand"): 1}
    fleet.kubectl(*on_cluster, "delete", "pdb", "keep")
    eventually(lambda: where(fleet) == {("east", "reserved"): 1})

    (replica,) = fleet.items("modelreplicas", "-A")
    fleet.buy(ended(bought))
    eventually(lambda: where(fleet) == {("east", "on-demand"): 1})
    assert fleet.items("modelreplicas", "-A")[0]["metadata"]["uid"] == replica["metadata"]["uid"]
    assert not fleet.items("--context=east", "nodes", "-l", "karpenter.sh/capacity-type=reserved")
    eventually(lambda: "1 now on-demand" in fleet.run("status").stdout)


def test_failed_launches_fall_back_and_keep_node_counts_bounded(fleet):
    fleet.kubectl("-n", "team", "delete", "md", "--all")
    eventually(lambda: where(fleet) == {})
    fleet.buy(bought := tagged("flaky", "east"), failing=[{"capacityType": "reserved", "error": "ReservationFull"}])
    fleet.until(f"capacityreservation/{bought['id']}")
    fleet.apply(b.deployment(replicas=3))

    def settles_at(expected):
        # Each kind has its own bound, since a plan that grows one group and shrinks another writes them in turn.
        specs = [group["spec"] for group in fleet.items("nodegroups")]
        assert sum(spec["size"] for spec in specs if "reservation" not in spec) <= 3
        assert sum(spec["size"] for spec in specs if "reservation" in spec) <= 2
        return where(fleet) == expected

    eventually(lambda: settles_at({("east", "on-demand"): 3}))
    assert "the simulated cloud fails to launch" in fleet.run("status").stdout
    fleet.buy()
    eventually(lambda: settles_at({("east", "reserved"): 2, ("east", "on-demand"): 1}))


def test_an_access_list_holds_on_the_nodes(fleet):
    fleet.kubectl("-n", "team", "delete", "md", "--all")  # A rented replica would move onto the new reservation.
    fleet.buy(b.purchase("ours", 1, zone="us-west-2a"), b.purchase("open", 1, instanceMatchCriteria="open", of="other"))
    ours = b.reservation("ours", None, region="us-west-2", namespaces=["team"])
    fleet.apply(ours, b.reservation("open", None, namespaces=["team"]))
    fleet.apply(b.cluster("west", *WEST["spec"]["nodePools"], b.strict("ours", "ours", "small"), region="us-west-2"))
    fleet.apply(b.deployment("pinned", reservation="ours"))
    fleet.until("-n", "team", "md/pinned")
    fleet.until("ic/west", type="AccessEnforced")
    fleet.until("capacityreservation/open", type="AccessEnforced", reason="OpenMatching")
    (node,) = fleet.items("--context=west", "nodes", "-l", "modelplane.ai/pool=ours")
    assert "earmark.dev/restricted" in [each["key"] for each in node["spec"]["taints"]]

    def run(namespace, name, **placing):
        spec = {"containers": [{"name": "main", "image": "any"}], "tolerations": [{"operator": "Exists"}]} | placing
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        return fleet.kubectl("--context=west", "-n", namespace, "create", "-f", "-", input=json.dumps(pod), check=False)

    fleet.kubectl("--context=west", "create", "namespace", "team")
    assert "does not list this namespace" in run("default", "direct", nodeName=node["metadata"]["name"]).stderr
    for namespace in ("default", "team"):
        eventually(lambda: not run(namespace, "selecting", nodeSelector={"modelplane.ai/pool": "ours"}).returncode)  # noqa: B023
    eventually(lambda: fleet.get("--context=west", "-n", "team", "pod/selecting")["spec"].get("nodeName"))
    eventually(
        lambda: "does not list this" in json.dumps(fleet.get("--context=west", "-n", "default", "pod/selecting"))
    )
