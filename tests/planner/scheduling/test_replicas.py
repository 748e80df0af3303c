"""From an empty fleet: the hard rules, then the aims in their order."""

import pytest

from tests import builders as b
from tests.planner.planning import Planned

SMALL, BIG = b.machine("small", 1, price=1), b.machine("big", 8, price=6, memory="80Gi")
EAST = b.cluster("east", b.reserved_first())


def test_reserved_comes_first_and_the_rest_falls_back():
    planned = Planned(SMALL, EAST, b.reservation(count=2), b.deployment(replicas=3))
    assert (planned.where("capacityType"), planned.cost) == ({"reserved": 2, "on-demand": 1}, 1)


def test_a_strict_pool_waits():
    planned = Planned(SMALL, b.cluster("east", b.strict("bought")), b.reservation(count=2), b.deployment(replicas=3))
    assert planned.where("capacityType") == {"reserved": 2}
    assert planned.reasons["model"] == (
        "No room for 1 replica (1 device) in 1 offering: 1 reservation full (bought has 0 of 2 nodes free, 1 short)."
    )


def test_slots_that_others_hold_are_not_ours():
    planned = Planned(SMALL, EAST, b.reservation(count=5, available=1, used=0), b.deployment(replicas=3))
    assert planned.where("capacityType") == {"reserved": 1, "on-demand": 2}


def test_a_reservation_counts_once_for_all_clusters_and_all_its_names():
    alias = b.reservation(count=3)
    alias["metadata"]["name"] = "alias"
    clusters = [
        b.cluster(name, b.reserved_first(terms=[{"name": term}])) for name, term in (("a", "bought"), ("b", "alias"))
    ]
    planned = Planned(SMALL, clusters, b.reservation(count=3), alias, b.deployment(replicas=8))
    assert planned.where("capacityType") == {"reserved": 3, "on-demand": 5}


@pytest.mark.parametrize(
    ("options", "usable"),
    [
        ({"state": "Scheduled", "startTime": b.stamp(days=1)}, False),
        ({"state": "Scheduled", "startTime": b.stamp(days=-1), "available": 0}, True),
        ({"state": "Expired"}, False),
        ({"state": "NotFound"}, False),
        ({"endTime": b.stamp(minutes=-1)}, False),
        ({"endTime": b.stamp(minutes=5)}, True),
        ({"block": True, "endTime": b.stamp(minutes=70)}, False),
        ({"block": True, "endTime": b.stamp(minutes=71)}, True),
        ({"reclaimTime": b.stamp(minutes=30)}, False),
        ({"namespaces": ["team"]}, True),
        ({"namespaces": ["other"]}, False),
        ({"namespaces": []}, False),
        ({"region": "eu-west-1"}, False),
        ({"of": "big"}, False),
        ({"tags": {}}, False),
    ],
    ids=str,
)
def test_when_a_reservation_can_be_used(options, usable):
    planned = Planned(SMALL, EAST, b.reservation(**options), b.deployment())
    assert planned.where("capacityType") == {"reserved" if usable else "on-demand": 1}


@pytest.mark.parametrize(
    ("terms", "selected"),
    [
        ([{"name": "bought"}], True),
        ([{"id": b.reservation_id("bought")}], True),
        ([{"ownerID": "1", "instanceMatchCriteria": "open"}], True),
        ([{"ownerID": "1", "tags": {"purpose": "training"}}], False),
        ([{"ownerID": "2"}, {"tags": {"purpose": "*"}}], True),
        (None, True),
    ],
    ids=str,
)
def test_selector_terms(terms, selected):
    tags = {"purpose": "inference", "karpenter.sh/discovery": "east/CapacityReservation"}
    pool = b.pool(capacityTypes=["reserved", "on-demand"], **({"reservationSelectorTerms": terms} if terms else {}))
    bought = b.reservation(tags=tags, ownerID="1", instanceMatchCriteria="open")
    assert Planned(SMALL, b.cluster("east", pool), bought, b.deployment()).cost == (0 if selected else 1)


def test_capacity_block_still_works():
    older = b.cluster("east", b.pool(capacityBlock={"capacityReservationId": b.reservation_id("bought")}))
    assert Planned(SMALL, older, b.reservation(count=1, block=True), b.deployment(replicas=2)).unplaced == {"model": 1}
    planned = Planned(SMALL, older, b.deployment())
    assert planned.where("capacityType") == {"reserved": 1}
    assert "older spelling" in planned.warnings


def test_a_reservation_of_another_cloud_is_refused_with_both_named():
    google = b.manifest(
        "CapacityReservation", "bought", {"provider": "GKE", "gke": {"zone": "us-central1-a", "name": "r"}}
    )
    planned = Planned(SMALL, b.cluster("east", b.strict("bought")), google, b.deployment())
    assert "reservation bought is on GKE, but the cluster is on EKS" in planned.reasons["model"]
    assert planned.plan.groups == []


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        ({}, {"block": 1, "steady": 1, None: 1}),
        ({"capacity": "RequireOnDemand"}, {"steady": 1, None: 2}),
        ({"capacity": "RequireReserved"}, {"block": 1, "steady": 1}),
        ({"reservation": "steady"}, {"steady": 1}),
        ({"reservation": "absent"}, {}),
    ],
    ids=str,
)
def test_capacity_policies_and_pins(placement, expected):
    bought = b.reservation("block", 1, block=True), b.reservation("steady", 1)
    assert Planned(SMALL, EAST, bought, b.deployment(replicas=3, **placement)).where("reservation") == expected


def test_spot_is_cheaper_but_not_for_those_that_must_not_be_interrupted():
    east = b.cluster("east", b.pool(capacityTypes=["on-demand", "spot"]))
    steady = b.deployment("steady", capacity="RequireOnDemand")
    planned = Planned(b.machine(spotPrice="0.25"), east, b.deployment(), steady)
    assert (planned.where("capacityType", "model"), planned.cost) == ({"spot": 1}, 1.25)


def test_selectors_and_taints():
    taint = {"key": "team", "value": "a", "effect": "NoSchedule"}
    clusters = b.cluster("a", b.pool(), taints=[taint], labels={"x": "1"}), b.cluster("b", b.pool(taints=[taint]))
    tolerant = b.deployment("tolerant", 2, on={"x": "1"}, spec={"tolerations": [{"key": "team", "value": "a"}]})
    planned = Planned(SMALL, clusters, tolerant, b.deployment())
    assert planned.where("cluster") == {"a": 2}
    assert (
        "2 taint not tolerated (team:NoSchedule on cluster a; team:NoSchedule on pool b/small)"
        in planned.reasons["model"]
    )


@pytest.mark.parametrize(("replicas", "cost"), [(5, 5), (7, 6), (9, 7), (15, 12)])
def test_the_cheapest_mix_of_machines(replicas, cost):
    east = b.cluster("east", b.pool("small", most=20), b.pool("big"))
    assert Planned(SMALL, BIG, east, b.deployment(replicas=replicas)).cost == cost


def test_a_reservation_goes_to_the_work_that_would_cost_most_elsewhere():
    east = b.cluster("east", b.pool("small"), b.reserved_first("big"))
    planned = Planned(
        SMALL,
        BIG,
        east,
        b.reservation(count=1, of="big"),
        b.deployment("a", gpus=1),
        b.deployment("z", 8, memory="80Gi"),
    )
    assert (planned.where("capacityType", "z"), planned.cost) == ({"reserved": 8}, 1)


def test_a_pools_minimum_is_already_paid_for():
    east = b.cluster("east", b.pool("small"), b.pool("big", minNodeCount=1))
    planned = Planned(SMALL, BIG, east, b.deployment(replicas=2))
    assert (planned.where("pool"), planned.cost) == ({"big": 2}, 6)


def test_a_fixed_pool_keeps_its_size_on_the_reservation_first():
    planned = Planned(SMALL, b.cluster("east", b.reserved_first(most=None, nodeCount=3)), b.reservation(count=2))
    assert (len(planned.nodes), planned.cost) == (3, 1)


def test_an_unknown_price_is_usable_ranks_last_and_warns():
    east = b.cluster("east", b.pool("big", most=1), b.pool("unpriced"))
    planned = Planned(BIG, b.inference_class("unpriced"), east, b.deployment(replicas=9))
    assert planned.where("pool") == {"big": 8, "unpriced": 1}
    assert "unpriced has no on-demand price" in planned.warnings


def test_priority_wins_what_is_scarce_whatever_the_sizes():
    wanted = b.deployment("many", 8), b.deployment("urgent", gpus=8, priority=1)
    assert Planned(BIG, b.cluster("east", b.pool("big", most=1)), wanted).unplaced == {"many": 8}


def test_a_flexible_urgent_replica_leaves_room_for_a_picky_one():
    clusters = b.cluster("a", b.reserved_first(most=1), labels={"x": "1"}), b.cluster("b", b.pool(most=1))
    planned = Planned(
        SMALL, clusters, b.reservation(), b.deployment("urgent", priority=9), b.deployment("picky", on={"x": "1"})
    )
    assert planned.unplaced == {}


def test_spread_is_free_or_not_at_all():
    equal = [b.cluster(name, b.pool()) for name in "abc"]
    assert Planned(SMALL, equal, b.deployment(replicas=6)).where("cluster") == {"a": 2, "b": 2, "c": 2}
    assert Planned(SMALL, equal, EAST, b.reservation(count=6), b.deployment(replicas=6)).where("cluster") == {"east": 6}
    assert len(Planned(BIG, [b.cluster(name, b.pool("big")) for name in "ab"], b.deployment(replicas=8)).nodes) == 1


def test_min_clusters_outranks_cost():
    fleet = SMALL, EAST, b.reservation(count=6), b.deployment(replicas=4, minClusters=2)
    assert Planned(fleet, b.cluster("west", b.pool())).where("cluster") == {"east": 3, "west": 1}
    alone = Planned(fleet)
    assert alone.unplaced == {"model": 1}
    assert "minClusters is 2" in alone.reasons["model"]


def test_whole_nodes_stay_free():
    fleet = BIG, b.cluster("east", b.strict("bought", "big")), b.reservation(count=4, of="big")
    assert len(Planned(fleet, [b.deployment(f"m{n}", 2) for n in range(4)]).nodes) == 1


def test_sizes_that_do_not_divide_a_node():
    planned = Planned(
        BIG, b.cluster("east", b.pool("big")), b.deployment("three", 4, gpus=3), b.deployment("five", 4, gpus=5)
    )
    assert len(planned.nodes) == 4


def test_a_gang_sits_in_one_group_or_not_at_all():
    bought = [b.reservation(name, 1, of="big") for name in ("one", "two")]
    planned = Planned(BIG, b.cluster("east", b.reserved_first("big")), bought, b.deployment(gpus=8, pods=2))
    assert [each["capacityType"] for each in planned.nodes.values()] == ["on-demand"] * 2
    cramped = Planned(BIG, b.cluster("east", b.pool("big", most=3)), b.deployment(gpus=8, pods=4))
    assert not cramped.nodes
    assert "east/big has maxNodeCount 3, 1 node short" in cramped.reasons["model"]


def test_a_leader_that_claims_nothing_needs_no_node():
    gang = {"name": "main", "members": [b.member(gpus=0, role="Leader"), b.member(gpus=8, role="Worker")]}
    planned = Planned(BIG, b.cluster("east", b.pool("big")), b.deployment(engines=[gang]))
    assert (len(planned.nodes), len(planned.report["replicas"][0]["pods"])) == (1, 2)


def test_engines_share_a_cluster_and_choose_their_own_pools():
    clusters = b.cluster("both", b.pool("small"), b.pool("big")), b.cluster("cheap", b.reserved_first())
    engines = [b.engine("wide", gpus=8), b.engine("narrow", copies=2)]
    planned = Planned(SMALL, BIG, clusters, b.reservation(), b.deployment(engines=engines))
    pods = planned.report["replicas"][0]["pods"]
    assert [(planned.nodes[each["node"]]["cluster"], planned.nodes[each["node"]]["pool"]) for each in pods] == [
        ("both", "big"),
        ("both", "small"),
        ("both", "small"),
    ]


def test_several_requests_and_synthetic_devices():
    nic = b.device("nic", 2, driver="nic.example")
    fabric = {"name": "fabric", "driver": "fabric.example", "claim": "Synthetic"}
    requests = [
        b.request(),
        *(b.request(name=each, cel=f'device.driver == "{each}.example"') for each in ("nic", "fabric")),
    ]
    of_class = b.inference_class("big", 8, devices=[b.device(count=8), nic, fabric])
    planned = Planned(of_class, b.cluster("east", b.pool("big")), b.deployment(replicas=4, requests=requests))
    assert len(planned.nodes) == 2
    claims = planned.state()[-1]["spec"]["engines"][0]["members"][0]["deviceRequests"]
    assert [each["deviceClassName"] for each in claims] == ["gpu.nvidia.com", "nic.example"]


def test_cpu_and_memory_constrain_only_when_stated():
    east, wanted = b.cluster("east", b.pool("big")), b.deployment(replicas=8, resources={"cpu": "12", "memory": "1Ti"})
    assert len(Planned(BIG, east, wanted).nodes) == 1
    assert len(Planned(b.machine("big", 8, capacity={"cpu": 48}), east, wanted).nodes) == 2
    reason = Planned(b.machine("big", 8, capacity={"memory": "768Gi"}), east, wanted).reasons["model"]
    assert "a pod needs 1Ti memory, class big has 768Gi: 256Gi short" in reason


def test_the_node_group_quota_keeps_a_group_for_the_overflow():
    bought = [b.reservation(f"r{n}", 1) for n in range(40)]
    planned = Planned(SMALL, b.cluster("east", b.reserved_first(most=100)), bought, b.deployment(replicas=50))
    assert len(planned.plan.groups) == 29
    assert (planned.unplaced, planned.cost) == ({}, 22)


def test_the_node_group_quota_is_spent_on_the_largest_reservations():
    bought = [b.reservation(f"r{n:02}", 1 if n < 30 else 5) for n in range(35)]
    east = b.cluster(
        "east", b.pool(most=100, capacityTypes=["reserved"], reservationSelectorTerms=[{"tags": {"purpose": "*"}}])
    )
    planned = Planned(SMALL, east, bought, b.deployment(replicas=55))
    assert planned.unplaced == {"model": 55 - 25 - 24}
    assert "node group quota reached" in planned.reasons["model"]


@pytest.mark.parametrize(
    ("cel", "words"),
    [
        ("device.driver ==", "selectors[0].cel: line 1"),
        ("device.driver > 3", "selectors[0].cel"),
        ("device.driver", "not true or false"),
        ('device.capacity["gpu.nvidia.com"].memry.compareTo(quantity("1Gi")) >= 0', "memry"),
        (
            "".join(f"cel.bind(v{n + 1}, v{n} + v{n}, " for n in range(24)).replace("v0", "'aaaaaaaa'")
            + "v24 == ''"
            + ")" * 24,
            "cel",
        ),
        ("[1,2,3,4,5,6,7,8,9].all(a, " * 8 + "true" + ")" * 8, "selector"),
    ],
)
def test_a_bad_selector_fails_its_deployment_alone(cel, words):
    planned = Planned(SMALL, EAST, b.deployment("bad", cel=cel), b.deployment("good"))
    assert planned.unplaced == {"bad": 1}
    assert planned.plan.unplaced["team", "bad"].reason == "InvalidNodeSelector"
    assert words in planned.reasons["bad"]


def test_a_reason_never_names_another_namespace():
    bought = b.reservation(count=1, namespaces=["secretive"]), b.reservation("open", 1)
    east = b.cluster("east", b.strict("bought"), b.strict("open", "other", "small"))
    planned = Planned(SMALL, east, bought, b.deployment("hidden", 2, "secretive", priority=1), b.deployment())
    assert "bought does not list namespace team" in planned.reasons["model"]
    assert "secretive" not in planned.reasons["model"]
    assert "hidden" not in planned.reasons["model"]
