"""What an estimate counts, what it saves, and all that it must not claim."""

import pytest

from tests import builders as b
from tests.audit.accounts import aws, gce_reservation, odcr, vm
from tests.savings import dumps as d
from tests.savings.dumps import CAPACITY_TYPE, catalogue, costs, estimated, gpu_node, node, node_pool, reserved

POOL, TYPES = node_pool(), catalogue()
KEEP = {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}


def kept(report):
    return {entry["node"]: entry["reason"] for entry in report["kept"]}


def whats(report):
    return [step["what"] for step in report["steps"]]


def mentions(report, *words):
    return any(all(word in note for word in words) for note in report["unread"])


def test_a_cluster_with_nothing_to_save_and_nothing_unread():
    report = estimated(POOL, TYPES, node("a", 7), aws([], []))
    assert (report["currentHourlyCost"], report["plannedHourlyCost"]) == (0.4, 0.4)
    assert (report["steps"], report["kept"], report["unread"]) == ([], [], [])


def test_each_kind_of_step():
    report = estimated(POOL, TYPES, node("empty"), node("large", 3, of="m5.4xlarge"), gpu_node("gpu"), reserved())
    assert [(step["what"], step["hourlySaving"], step["nodes"]) for step in report["steps"]] == [
        ("Remove 1 empty node: 1 m5.2xlarge", 0.4, ["empty"]),
        ("Move the pods of 1 m5.4xlarge, 1 p5.48xlarge into 1 slot of reservation cr-1", 55.8, ["gpu", "large"]),
    ]
    assert whats(estimated(POOL, TYPES, node("a", 3, of="m5.4xlarge"))) == [
        "Repack the pods of 1 m5.4xlarge onto 1 m5.xlarge"
    ]
    assert whats(estimated(POOL, TYPES, node("a", 5), node("b", 2))) == [
        "Remove 1 m5.2xlarge, whose pods fit on other nodes"
    ]


def test_more_moves_than_one_plan_makes():
    nodes = [node(f"n{index}", 2) for index in range(120)]
    assert costs(POOL, catalogue("m5.2xlarge"), nodes) == (48, 12)


# Reservations


def test_a_reservation_counts_alike_on_both_sides():
    assert costs(POOL, TYPES, gpu_node("a"), reserved(free=3, total=3)) == (220, 165)


@pytest.mark.parametrize(
    ("labels", "instances"),
    [
        ({}, [d.instance("a", "cr-1"), d.instance("b")]),
        ({CAPACITY_TYPE: "reserved", "karpenter.k8s.aws/capacity-reservation-id": "cr-1"}, []),
        ({CAPACITY_TYPE: "reserved"}, []),
    ],
)
def test_a_node_in_a_reservation_is_charged_once(labels, instances):
    report = estimated(POOL, TYPES, gpu_node("a", labels=labels), gpu_node("b"), reserved(1, 2, instances))
    assert (report["currentHourlyCost"], report["plannedHourlyCost"]) == (165, 110)
    assert report["steps"][0]["nodes"] == ["b"]


def test_slots_that_others_hold_are_neither_counted_nor_filled():
    nodes = [gpu_node(name) for name in "abc"]
    assert costs(POOL, TYPES, nodes, reserved(1, 4, map(d.instance, "abc"))) == (220, 165)


def test_the_slot_of_a_node_that_its_pool_would_not_launch_stays_taken():
    changed = node_pool("changed", requirements=[("karpenter.k8s.aws/instance-family", "In", ["m5"])])
    inside = gpu_node("a", pool="changed", labels={CAPACITY_TYPE: "reserved"})
    assert costs(POOL, changed, TYPES, inside, gpu_node("b"), reserved(0)) == (110, 110)


def test_without_its_instance_a_node_may_hold_an_open_slot():
    report = estimated(POOL, TYPES, gpu_node("a"), reserved(1, 2, InstanceMatchCriteria="open"))
    assert (report["currentHourlyCost"], report["plannedHourlyCost"]) == (110, 110)
    assert mentions(report, "No instance is listed for a")


def test_an_empty_node_in_a_reservation_saves_nothing_and_takes_work():
    empty = node("a", of="p5.48xlarge", labels={CAPACITY_TYPE: "reserved"})
    assert costs(POOL, TYPES, empty, reserved(0)) == (55, 55)
    assert costs(POOL, TYPES, empty, gpu_node("b"), reserved(0)) == (110, 55)


def test_cheap_work_gives_up_its_slot():
    cheap = node("a", 1, of="p5.48xlarge", labels={CAPACITY_TYPE: "reserved"})
    assert costs(POOL, TYPES, cheap, gpu_node("b", pod={"cpu": 192}), reserved(0)) == (110, 55.1)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"InstancePlatform": "Windows"}, "platform"),
        ({"Tenancy": "dedicated"}, "tenancy"),
        ({"OutpostArn": "arn:aws:outposts:us-east-1:1:outpost/op-1"}, "Outpost"),
        ({"Interruptible": True}, "take it back"),
        ({"State": "odd"}, "state"),
        ({"AvailabilityZone": "eu-west-1a"}, "region"),
    ],
)
def test_a_reservation_that_no_node_could_use(fields, why):
    report = estimated(POOL, TYPES, gpu_node("a"), reserved(**fields))
    assert report["steps"] == []
    assert mentions(report, "cr-1", why)


def test_a_reservation_by_its_dates():
    assert costs(POOL, TYPES, gpu_node("a"), reserved(EndDate=b.stamp(hours=-1))) == (55, 55)
    assert costs(POOL, TYPES, gpu_node("a"), reserved(EndDate=b.stamp(minutes=10))) == (110, 110)
    assert costs(POOL, TYPES, gpu_node("a"), reserved(State="scheduled", StartDate=b.stamp(days=1))) == (55, 55)
    (step,) = estimated(POOL, TYPES, gpu_node("a"), reserved(EndDate=b.stamp(days=2)))["steps"]
    assert ", until " in step["what"]


def test_a_step_says_what_keeps_karpenter_out_of_the_reservation():
    def requires(pool, terms=()):
        spec = {"capacityReservationSelectorTerms": list(terms)}
        node_class = d.built_in("karpenter.k8s.aws/v1", "EC2NodeClass", "default", spec=spec)
        return " ".join(estimated(pool, node_class, TYPES, gpu_node("a"), reserved())["steps"][0]["requires"])

    assert requires(node_pool(capacity=["on-demand"])).startswith("Allow capacity type reserved in NodePool default")
    assert requires(POOL).startswith("Select it in the EC2NodeClass")
    assert requires(POOL, [{"id": "cr-1"}]) == ""


@pytest.mark.parametrize(
    ("pool", "pod"),
    [
        (node_pool(requirements=[(d.ZONE, "In", ["us-east-1b"])]), {}),
        (POOL, {"nodeSelector": {d.ZONE: "us-east-1b"}}),
        (POOL, {"nodeSelector": {CAPACITY_TYPE: "on-demand"}}),
    ],
)
def test_rules_that_keep_work_out_of_a_reservation(pool, pod):
    assert costs(POOL, TYPES, gpu_node("a", zone="us-east-1b"), reserved()) == (110, 55)
    assert costs(pool, TYPES, gpu_node("a", zone="us-east-1b", pod=pod), reserved()) == (110, 110)


# The user's own rules


def test_nothing_moves_to_spot():
    pool, types = node_pool(capacity=["spot", "on-demand"]), catalogue(spotPrice="0.01")
    spot = node("spot", 1, labels={CAPACITY_TYPE: "spot"}, metadata=KEEP)
    assert costs(pool, types, node("a", 7), spot) == (0.41, 0.41)


def test_nothing_moves_to_another_architecture():
    graviton = b.instance_type("m7g.2xlarge", 0.1, capacity=d.holds("m5.2xlarge"))
    assert costs(POOL, TYPES, graviton, node("a", 7)) == (0.4, 0.4)


def test_nothing_moves_to_a_gpu_that_may_be_smaller():
    memory = "karpenter.k8s.aws/instance-gpu-memory"
    one_gpu = gpu_node("a", pod={"gpus": 1}, labels={memory: "81920"})
    assert costs(POOL, TYPES, one_gpu) == (55, 55)
    for size, planned in (("24576", 55), ("81920", 1.2)):
        types = catalogue("p5.48xlarge"), catalogue("g5.2xlarge", labels={memory: size})
        assert costs(POOL, *types, one_gpu) == (55, planned)


def test_requirements_and_taints():
    only_large = node_pool(requirements=[("karpenter.k8s.aws/instance-cpu", "Gt", ["4"])])
    tainted = node_pool("tainted", taints=[{"key": "batch", "effect": "NoSchedule"}])
    assert costs(only_large, tainted, TYPES, node("a", 1, of="m5.4xlarge")) == (0.8, 0.4)


def test_a_requirement_that_is_not_modelled_allows_no_other_type():
    pool = node_pool(requirements=[("karpenter.k8s.aws/instance-novelty", "In", ["x"])])
    report = estimated(pool, TYPES, node("a", 1))
    assert report["steps"] == []
    assert mentions(report, "NodePool/default", "requirements[1]")


@pytest.mark.parametrize(("limits", "planned"), [({"cpu": "191"}, 110), ({"cpu": "192"}, 55), ({"nodes": "0"}, 110)])
def test_limits(limits, planned):
    rented = node_pool(requirements=[(d.ZONE, "In", ["us-east-1b"])])
    pools = rented, node_pool("other", limits=limits)
    assert costs(*pools, TYPES, gpu_node("a", zone="us-east-1b"), reserved()) == (110, planned)


def test_a_full_pool_may_swap_a_node():
    assert costs(node_pool(limits={d.GPU: "8"}), TYPES, gpu_node("a"), reserved()) == (110, 55)


def test_pods_select_a_node_pool_by_its_own_name():
    name = "a.name.that.no.pool.of.earmark.could.ever.have"
    selecting = {"cpu": 1, "nodeSelector": {"karpenter.sh/nodepool": name}}
    assert costs(node_pool(name), TYPES, node("a", selecting, pool=name)) == (0.4, 0.1)


def test_pods_select_a_label_that_only_karpenter_may_set():
    label, pool = {"node-restriction.kubernetes.io/team": "web"}, node_pool()
    pool["spec"]["template"]["metadata"] = {"labels": label}
    assert costs(pool, TYPES, node("a", {"nodeSelector": label}, labels=label)) == (0.4, 0.1)


def test_eks_auto_mode_runs_no_daemon_pods():
    auto = d.bare_node("a", labels={"eks.amazonaws.com/compute-type": "auto"}, status={"images": [{}]})
    assert costs(POOL, TYPES, auto, d.pod("web-1", "a")) == (0.4, 0.1)


def test_an_invalid_node_has_no_price():
    for amount in ("plenty", "1e99"):
        report = estimated(POOL, TYPES, node("a", 7), node("b", status={"allocatable": {"cpu": amount}}))
        assert (report["currentHourlyCost"], report["unpricedNodes"]) == (0.4, 1)
        assert mentions(report, "Node b: status.allocatable.cpu")


def test_anti_affinity():
    apart = {"cpu": 1} | b.apart("web")
    assert costs(POOL, TYPES, node("a", apart), node("b", apart)) == (0.8, 0.2)


@pytest.mark.parametrize("selector", [{}, {"example.com/set-by-an-operator": "true"}])
def test_daemons_take_their_share_without_their_daemon_set(selector):
    daemon = d.agent("a", 2, "logs", nodeSelector=selector)
    assert costs(POOL, TYPES, node("a", 1, labels=selector), daemon) == (0.4, 0.2)


def test_a_node_that_advertises_no_gpu_gets_no_gpu_pod():
    without = {"allocatable": d.holds("p5.48xlarge") | {d.GPU: "0"}}
    assert costs(POOL, TYPES, gpu_node("a"), node("b", of="p5.48xlarge", status=without, metadata=KEEP)) == (110, 110)


def test_a_type_holds_what_its_nodes_do():
    small = node("b", 1, of="m5.large", status={"allocatable": d.holds("m5.large") | {"cpu": "1900m"}}, metadata=KEEP)
    assert costs(POOL, TYPES, node("a", 2), small) == (0.5, 0.3)


def test_more_node_groups_than_eks_allows():
    pools = [node_pool(f"p{index}") for index in range(31)]
    pinned = [node(f"n{index}", 8, pool=f"p{index}", metadata=KEEP) for index in range(31)]
    assert whats(estimated(pools, TYPES, pinned, gpu_node("a", pool="p0"), reserved()))[0].endswith("cr-1")


# Nodes that keep their cost


@pytest.mark.parametrize(
    ("objects", "reason", "why"),
    [
        (node("a", {"metadata": KEEP}), "DoNotDisrupt", "team/web-a-0"),
        (node("a", metadata=KEEP), "DoNotDisrupt", "do-not-disrupt"),
        (
            node("a", metadata={"annotations": {"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true"}}),
            "DoNotDisrupt",
            "scale-down-disabled",
        ),
        (node("a", {"owner": None}), "NotEvictable", "no owner"),
        ([node("a", 1), d.budget(0)], "DisruptionBudget", "PodDisruptionBudget web"),
        ([node("a", 1), d.budget("many")], "Invalid", "status.disruptionsAllowed"),
        ([node("a", 1), node_pool(disruption={"budgets": [{"nodes": "0"}]})], "DisruptionBudget", "budget of 0"),
        ([node("a"), node_pool(disruption={"consolidateAfter": "Never"})], "DisruptionBudget", "Never"),
        ([node("a"), node_pool(replicas=1)], "DoNotDisrupt", "fixed size"),
        (node("a", 1, pool=None), "NotInAPool", "not Karpenter's"),
        (node("a", 1, pool="gone"), "Unsupported", "NodePool gone"),
        (node("a", ready="False"), "NotReady", "not ready"),
        (node("a", labels={"karpenter.sh/registered": "true"}), "NotReady", "not ready"),
        (node("a", 1, unschedulable=True), "NotReady", "cordoned"),
        (node("a", 1, labels={"kubernetes.io/os": "windows"}), "Unsupported", "windows"),
        (node("a", {"schedulerName": "volcano"}), "Unsupported", "volcano"),
        (node("a", {"volumes": [{"persistentVolumeClaim": {"claimName": "absent"}}]}), "Unsupported", "team/web-a-0"),
        (node("a", {"nodeSelector": {"by": "hand"}}, labels={"by": "hand"}), "Unsupported", "no new node would suit"),
        ([node("a"), d.pod("web-1", None)], "Invalid", "spec.nodeName"),
        (node("a", {"cpu": "lots"}), "Invalid", "Pod team/web-a-0: spec.containers[0].resources.requests.cpu"),
        ([d.bare_node("a")], "PodsUnknown", "no Pod is in the input"),
        ([d.bare_node("a", status={"images": [{}]}), d.pod("web-1", "a")], "PodsUnknown", "-A"),
        (node("a", status={"images": [{}]}), "PodsUnknown", "only the Pods of kube-system"),
    ],
)
def test_a_node_keeps_its_cost(objects, reason, why):
    report = estimated(POOL, TYPES, objects)
    assert (report["currentHourlyCost"], report["plannedHourlyCost"]) == (0.4, 0.4)
    assert kept(report) == {"a": reason}
    assert why in report["kept"][0]["why"]
    assert mentions(report, "a: ", why) == (reason in ("Unsupported", "Invalid", "PodsUnknown"))


def test_a_budget_of_one_lets_nodes_go_in_turn():
    assert costs(POOL, TYPES, gpu_node("a"), gpu_node("b"), d.budget(1), reserved(2, 2)) == (220, 110)


def test_do_not_disrupt_for_a_while():
    def planned(duration):
        pod = d.pod("web-1", "a", metadata={"annotations": {"karpenter.sh/do-not-disrupt": duration}})
        pod["status"]["startTime"] = b.stamp(hours=-2)
        return costs(POOL, TYPES, node("a"), pod)[1]

    assert (planned("1h"), planned("3h")) == (0.1, 0.4)


def test_no_pod_moves_onto_a_node_whose_pods_are_unknown():
    assert costs(POOL, catalogue("m5.2xlarge"), node("a", 1), node("b", {"cpu": "lots"})) == (0.8, 0.8)


def test_pending_and_finished_pods_change_nothing():
    others = d.pod("web-waits", None, 100, phase="Pending"), d.pod("job-done", "a", 7, owner=None, phase="Succeeded")
    report = estimated(POOL, TYPES, node("a", 1), *others)
    assert (report["currentHourlyCost"], report["plannedHourlyCost"], report["pendingPods"]) == (0.4, 0.1, 1)


def test_what_was_skipped_is_said():
    service, claim = d.built_in("v1", "Service", "web", "team"), d.built_in("karpenter.sh/v1", "NodeClaim", "starting")
    report = estimated(POOL, TYPES, node("a", 7), service, claim, d.pod("web-1", "ghost"))
    for words in (["Service", "team/web"], ["NodeClaim starting"], ["ghost"], ["No list of reservations"]):
        assert mentions(report, *words)


# Prices


def test_an_unknown_price_is_not_zero():
    report = estimated(POOL, TYPES, node("a", 7), node("odd", of="z9.huge"))
    assert (report["currentHourlyCost"], report["unpricedNodes"], report["steps"]) == (0.4, 1, [])
    assert report["kept"][0]["hourlyCost"] is None
    assert mentions(report, "odd", "z9.huge", "--price")
    assert costs(POOL, node("a", 1)) == (None, None)


def test_a_spot_node_does_not_get_the_on_demand_price():
    report = estimated(node_pool(capacity=["spot"]), TYPES, node("a", labels={CAPACITY_TYPE: "spot"}))
    assert report["currentHourlyCost"] is None
    assert mentions(report, "spot price")


def test_a_type_of_unknown_price_or_size_is_never_rented():
    unpriced = b.manifest("InstanceType", "m5.large", {"capacity": d.holds("m5.large")}, group="earmark.dev")
    assert costs(POOL, unpriced, node("a", 1), prices={"m5.2xlarge": 0.4, "m5.xlarge": 0.2}) == (0.4, 0.4)


def test_prices_alone_and_the_nodes_say_what_a_type_holds():
    prices = {"m5.2xlarge": 0.4, "m5.large": 0.1, "p5.48xlarge": 55}
    assert costs(POOL, node("a", 2), node("b", 2, of="m5.large", metadata=KEEP), prices=prices) == (0.5, 0.2)
    assert costs(POOL, gpu_node("a"), reserved(), prices=prices) == (110, 55)
    assert mentions(estimated(POOL, node("a", 1), reserved(), prices=prices), "cr-1", "size of p5.48xlarge")


def test_an_overlay_prices_both_sides():
    spec = {"requirements": [], "priceAdjustment": "-50%"}
    report = estimated(POOL, TYPES, d.built_in("karpenter.sh/v1alpha1", "NodeOverlay", "half", spec=spec), node("a", 1))
    assert (report["currentHourlyCost"], report["plannedHourlyCost"], report["overlays"]) == (0.2, 0.05, ["half"])


# Without Karpenter


def test_node_groups_keep_to_their_family_and_taints():
    def grouped(name, group, *pods, **options):
        labels = {
            "eks.amazonaws.com/nodegroup": group,
            CAPACITY_TYPE: None,
            "eks.amazonaws.com/capacityType": "ON_DEMAND",
        }
        return node(name, *pods, pool=None, labels=labels, **options)

    other_family = b.instance_type("t3.large", 0.01, capacity=d.holds("m5.large"))
    tainted = grouped("b", "batch", taints=[{"key": "batch", "effect": "NoSchedule"}], metadata=KEEP)
    selecting = {"nodeSelector": {"eks.amazonaws.com/nodegroup": "web"}}
    for pod in (1, selecting):
        assert costs(TYPES, other_family, grouped("a", "web", pod), tainted) == (0.8, 0.5)


def test_gke():
    def gke_node(name):
        labels = {"cloud.google.com/gke-nodepool": "l4", "cloud.google.com/gke-accelerator": "nvidia-l4"}
        return node(
            name,
            {"gpus": 1, "nodeSelector": {"cloud.google.com/gke-accelerator": "nvidia-l4"}},
            of="g2-standard-8",
            pool=None,
            zone="us-central1-a",
            labels=labels | {CAPACITY_TYPE: None},
            providerID=f"gce://ours/us-central1-a/{name}",
            taints=[{"key": d.GPU, "value": "present", "effect": "NoSchedule"}],
            status={"allocatable": d.holds("g5.2xlarge")},
        )

    account = gce_reservation(), vm("a", inside="l4"), vm("b", "NO_RESERVATION")
    report = estimated(gke_node("a"), gke_node("b"), *account, prices={"g2-standard-8": 1})
    assert (report["currentHourlyCost"], report["plannedHourlyCost"]) == (3, 2)
    assert whats(report) == ["Move the pods of 1 g2-standard-8 into 1 slot of reservation l4"]


def test_two_reservations_are_two_steps():
    small = odcr("cr-2", 1, 1, InstanceType="g5.2xlarge")
    nodes = gpu_node("a"), gpu_node("b", of="g5.2xlarge", pod={"gpus": 1})
    report = estimated(POOL, TYPES, *nodes, aws([odcr("cr-1", 1, 1), small], []))
    assert [step["hourlySaving"] for step in report["steps"]] == [55, 1.2]


@pytest.mark.parametrize(("daemons", "planned"), [([], 0.4), ([d.agent("b")], 0.8)])
def test_a_node_without_pods_is_empty_unless_it_lacks_the_daemons_that_others_run(daemons, planned):
    full = d.bare_node("b"), d.pod("web-1", "b", cpu=7, owner=None)
    report = estimated(POOL, TYPES, d.bare_node("a"), *full, daemons)
    assert (report["currentHourlyCost"], report["plannedHourlyCost"]) == (0.8, planned)
    assert mentions(report, "a: ", "none of its Pods") == bool(daemons)
