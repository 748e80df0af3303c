"""Nodes for ordinary pods."""

from collections import Counter, defaultdict
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from earmark.api import quantity
from tests import builders as b
from tests.planner import mixed_pods
from tests.planner.mixed_pods import HOST, ZONE, ZONES
from tests.planner.planning import Planned

TYPES = b.sized("c5.large", 2, 4, 0.085), b.sized("c5.xlarge", 4, 8, 0.16), b.sized("r5.large", 2, 16, 0.126)
EAST = b.cluster("east", b.choosing(zones=ZONES))
FIRST = {"capacityTypes": ["reserved", "on-demand"], "reservationSelectorTerms": [{"tags": {"purpose": "*"}}]}
RESERVED_FIRST = b.cluster("east", b.choosing(zones=ZONES, **FIRST))
ON_DEMAND_ONLY = {"earmark.dev/runtime-policy": "require-on-demand"}


def bought(name="bought", count=1, **options):
    return b.reservation(name, count, "c5.large", **options)


def container(cpu, **fields):
    return {"name": "helper", "resources": {"requests": {"cpu": cpu}}} | fields


@pytest.mark.parametrize(
    ("pods", "types"),
    [
        (b.pods(2), {"c5.large": 1}),
        (b.pods(3), {"c5.xlarge": 1}),
        (b.pods(6), {"c5.xlarge": 1, "c5.large": 1}),
        (b.pod(memory="10Gi"), {"r5.large": 1}),
        (b.pod(cpu=0.5, initContainers=[container(2)]), {"c5.large": 1}),
        (b.pod(initContainers=[container("1500m", restartPolicy="Always")]), {"c5.xlarge": 1}),
        (b.pod(cpu=0, initContainers=[container(1, restartPolicy="Always"), container("1500m")]), {"c5.xlarge": 1}),
        (b.pod(cpu=0, initContainers=[container("1500m"), container(1, restartPolicy="Always")]), {"c5.large": 1}),
        (b.pod(cpu=2, overhead={"cpu": "100m"}), {"c5.xlarge": 1}),
        (b.pod(nodeSelector={"karpenter.k8s.aws/instance-family": "r5"}), {"r5.large": 1}),
        (
            b.pod(**b.on_nodes([("absent", "In", ["x"])], [("karpenter.k8s.aws/instance-cpu", "Gt", ["2"])])),
            {"c5.xlarge": 1},
        ),
        (b.pods(3, cpu="100m", labels={"app": "a"}, **b.apart("a")), {"c5.large": 3}),
        ([b.pod("a", "100m", labels={"app": "a"}), b.pod("b", "100m", **b.apart("a"))], {"c5.large": 2}),
        (b.pods(4, cpu="100m", labels={"app": "a"}, **b.spread("a", HOST, 2)), {"c5.large": 2}),
        (b.pods(2, containers=[{"ports": [{"containerPort": 1, "hostPort": 80}]}]), {"c5.large": 2}),
    ],
)
def test_the_cheapest_nodes_that_fit(pods, types):
    planned = Planned(TYPES, EAST, pods)
    assert (planned.errors, planned.unplaced, planned.types) == ([], {}, types)


def test_daemon_sets_take_their_share_of_the_nodes_that_they_select():
    def daemon(**spec):
        template = {"spec": {"containers": [container("100m")]} | spec}
        return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "d"}, "spec": {"template": template}}

    assert Planned(TYPES, EAST, b.pod(cpu=2), daemon()).types == {"c5.xlarge": 1}
    only_c5 = daemon(nodeSelector={"karpenter.k8s.aws/instance-family": "c5"})
    assert Planned(TYPES, EAST, b.pod(cpu=2), only_c5).types == {"r5.large": 1}


def test_zones():
    spread = Planned(TYPES, EAST, b.pods(12, labels={"app": "a"}, **b.spread("a")))
    assert (spread.hosts("zone"), spread.types) == (dict.fromkeys(ZONES, 4), {"c5.xlarge": 3})
    apart = Planned(TYPES, EAST, b.pods(4, labels={"app": "a"}, **b.apart("a", ZONE)))
    assert apart.hosts("zone") == dict.fromkeys(ZONES, 1)
    assert "zone ruled out by anti-affinity or spread" in apart.reasons["pod-3"]
    assert (
        "the pool lists no zones"
        in Planned(TYPES, b.cluster("east", b.choosing()), b.pod(**b.spread("a"))).reasons["pod"]
    )


@pytest.mark.parametrize(
    ("pod", "reason"),
    [
        (b.pod(cpu=5), "9 node too small (it needs 5 cpu, they have up to 4: 1 short)"),
        (b.pod(extended={"example.com/fuse": 1}), "resource not offered (example.com/fuse"),
        (b.pod(nodeSelector={"disk": "ssd"}), "node selector not matched (disk In ssd)"),
        (b.pod(resourceClaims=[{"name": "c", "resourceClaimTemplateName": "absent"}]), "does not exist"),
        (b.pod(annotations={"earmark.dev/runtime-policy": "require-ondemand"}), "the only policy is require-on-demand"),
    ],
)
def test_a_pod_that_gets_no_node_is_told_why(pod, reason):
    planned = Planned(TYPES, EAST, pod)
    assert (planned.nodes, reason in planned.reasons["pod"]) == ({}, True), planned.reasons


def test_an_invalid_pod_is_named_with_its_field_and_the_rest_are_planned():
    planned = Planned(TYPES, EAST, b.pod("bad", cpu="lots"), b.pod())
    (error,) = planned.errors
    assert ("Pod team/bad: spec.containers[0].resources.requests.cpu" in error, len(planned.nodes)) == (True, 1)


def test_reserved_slots_go_first_and_to_the_pods_that_have_no_other_choice():
    pinned = b.pod("pinned", 2, nodeSelector={"karpenter.k8s.aws/capacity-reservation-id": b.reservation_id("second")})
    planned = Planned(TYPES, RESERVED_FIRST, bought(), bought("second"), b.pods(3, cpu=2), pinned)
    assert (planned.hosts("reservation", "pinned"), planned.hosts("reservation", "pod")) == (
        {"second": 1},
        {"bought": 1, None: 2},
    )


@pytest.mark.parametrize("reclaimed", [{"block": True}, {"reclaimTime": b.stamp(days=9)}])
def test_the_runtime_policy_keeps_a_pod_off_what_can_be_taken_away(reclaimed):
    cluster = b.cluster("east", b.choosing(**FIRST | {"capacityTypes": ["reserved", "spot", "on-demand"]}))
    cheap = b.instance_type("c5.large", 1, spotPrice="0.1", capacity={"cpu": 2})
    careful = b.pods(2, "careful", cpu=2, annotations=ON_DEMAND_ONLY)
    planned = Planned(cheap, cluster, bought("a-block", 3, **reclaimed), bought(), careful, b.pod(cpu=2))
    assert planned.hosts("reservation", "careful") == {"bought": 1, None: 1}
    assert (planned.hosts("capacityType")["on-demand"], planned.hosts("reservation", "pod")) == (1, {"a-block": 1})


def test_a_restricted_reservation_is_for_its_namespaces():
    planned = Planned(
        TYPES, RESERVED_FIRST, bought(count=5, namespaces=["team"]), b.pod(), b.pod("other", namespace="other")
    )
    assert (planned.hosts("reservation", "pod"), planned.hosts("reservation", "other")) == ({"bought": 1}, {None: 1})


def test_pods_and_replicas_share_nodes_devices_and_reservations():
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com", "count": 4}}
    template = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate"}
    template |= {
        "metadata": {"name": "gpus", "namespace": "team"},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }
    claiming = {"resourceClaims": [{"name": "c", "resourceClaimTemplateName": "gpus"}]}
    tolerant = claiming | {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}
    fleet = b.machine("big", 8), b.cluster("east", b.reserved_first("big")), b.reservation(count=1, of="big"), template
    planned = Planned(fleet, b.deployment(gpus=4), b.pods(2, **tolerant), b.pod("intolerant", **claiming))
    assert (planned.hosts("capacityType"), len(planned.nodes)) == ({"reserved": 1, "on-demand": 1}, 2)
    assert "taint not tolerated (nvidia.com/gpu:NoSchedule)" in planned.reasons["intolerant"]
    later = planned.then(list(planned.bound()), b.deployment("second", gpus=8), save=False)
    assert len(later.nodes) == 3, "pods that Earmark did not place hold their devices"


def test_a_model_uses_the_types_of_a_requirements_pool_that_a_class_describes():
    assert Planned(TYPES, b.machine("g6.xlarge"), EAST, b.deployment()).types == {"g6.xlarge": 1}


def test_a_tight_pool_takes_large_nodes_and_high_priority_first():
    dear = b.sized("c5.4xlarge", 16, 32, 5)
    assert Planned(TYPES, dear, b.cluster("east", b.choosing(most=1)), b.pods(10)).types == {"c5.4xlarge": 1}
    planned = Planned(TYPES, b.cluster("east", b.choosing(most=1)), b.pod("low", 4), b.pod("high", 3, priority=1))
    assert "pool full" in planned.reasons["low"]


def test_node_groups_stay_within_the_quota_and_every_pod_is_placed():
    types = [b.sized(f"c5.{size}x", size, 4 * size, size / 10) for size in range(2, 60)]
    planned = Planned(
        types, EAST, [b.pod(f"p{size}", size, labels={"app": "a"}, **b.apart("a")) for size in range(2, 60)][::-1]
    )
    assert (planned.unplaced, len({each["nodeGroup"] for each in planned.nodes.values()}) <= 29) == ({}, True)


def running(*documents):
    planned = Planned(*documents)
    return planned.then(list(planned.bound()), started=True)


def test_nodes_that_are_starting_are_kept_and_empty_ones_go():
    asked = Planned(TYPES, EAST, b.pods(9))
    assert asked.then().nodes == asked.nodes
    assert asked.then(without=["Pod"]).nodes == {}


def test_underused_nodes_are_merged_unless_a_pod_cannot_be_evicted():
    before = running(TYPES, EAST, b.pods(8))
    on_node = {each["spec"]["nodeName"]: each for key, each in before.given.items() if key[0] == "Pod"}.values()
    assert before.then(list(on_node), without=["Pod"]).types == {"c5.large": 1}
    for change in ({"ownerReferences": []}, {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}):
        held = [each | {"metadata": each["metadata"] | change} for each in on_node]
        assert before.then(held, without=["Pod"]).nodes == before.nodes


def test_pods_move_onto_a_new_reservation_and_leave_a_block_before_it_ends():
    before = running(TYPES, RESERVED_FIRST, b.pods(2))
    moved = before.then(block := bought(block=True, endTime=b.stamp(days=1)))
    assert (moved.hosts("reservation"), moved.cost) == ({"bought": 2}, 0)
    on_block = moved.then(list(moved.bound()), started=True)
    assert on_block.then(now=b.NOW + timedelta(hours=23)).hosts("capacityType") == {"on-demand": 2}
    stuck = on_block.then(
        block, b.cluster("east", b.choosing(**FIRST | {"capacityTypes": ["reserved"]})), now=b.NOW + timedelta(hours=23)
    )
    assert stuck.nodes.keys() == on_block.nodes.keys()


def test_a_dump_without_its_pods_keeps_the_nodes_that_run_them():
    before = running(TYPES, EAST, b.pod())
    (group,) = (each for key, each in before.given.items() if key[0] == "NodeGroup")
    group["status"]["nodes"][0]["hasPods"] = True
    assert before.then(group, without=["Pod"]).nodes == before.nodes
    assert before.then(group, without=["Pod", "InstanceType"]).nodes.keys() == before.nodes.keys()


def faults(planned):
    """An independent check of what can be checked without the scheduler."""
    has = {each["metadata"]["name"]: each["spec"]["capacity"] for each in mixed_pods.TYPES}
    on_node, zones = defaultdict(list), defaultdict(Counter)
    for each in planned.report["pods"]:
        on_node[each["node"]].append(pod := planned.given["Pod", "team", each["name"]])
        zones[pod["metadata"]["labels"]["app"]][planned.nodes[each["node"]]["zone"]] += 1
    for node, pods in on_node.items():
        used, apps = Counter(pods=len(pods)), Counter(each["metadata"]["labels"]["app"] for each in pods)
        for spec, app in ((each["spec"], each["metadata"]["labels"]["app"]) for each in pods):
            resources = spec["containers"][0]["resources"]
            used.update({k: quantity.parse(v) for k, v in (resources["requests"] | resources["limits"]).items()})
            for term in (
                spec.get("affinity", {})
                .get("podAntiAffinity", {})
                .get("requiredDuringSchedulingIgnoredDuringExecution", [])
            ):
                target = term["labelSelector"]["matchLabels"]["app"]
                if (apps[target] if term["topologyKey"] == HOST else max(zones[target].values())) > (target == app):
                    yield f"{app} is beside {target}"
            for term in spec.get("topologySpreadConstraints", []):
                counts = [0, apps[app]] if term["topologyKey"] == HOST else [zones[app][each] for each in ZONES]
                if max(counts) - min(counts) > term["maxSkew"]:
                    yield f"{app} is skewed"
        if any(
            amount > quantity.parse(has[planned.nodes[node]["instanceType"]].get(name, 0))
            for name, amount in used.items()
        ):
            yield f"{node} is overcommitted"
    if on_node.keys() != planned.nodes.keys() or sum(bool(each["reservation"]) for each in planned.nodes.values()) > 2:
        yield "a node is idle, or the reservation overdrawn"


@given(st.randoms())
@settings(max_examples=80)
def test_a_plan_is_valid_blind_to_input_order_and_comes_to_rest(rng):
    fleet = [*mixed_pods.TYPES, mixed_pods.CLUSTER, bought(count=2), *mixed_pods.some_pods(rng, rng.randint(1, 12))]
    planned = Planned(fleet)
    assert (planned.errors, list(faults(planned))) == ([], [])
    assert Planned(rng.sample(fleet, len(fleet))).report == planned.report
    for _ in range(4):
        before, planned = planned, planned.then(list(planned.bound()), started=True)
        assert planned.cost <= before.cost + 1e-9
    assert (planned.report["pods"], planned.nodes) == ([], before.nodes)
