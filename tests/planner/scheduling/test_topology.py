"""Spread and anti-affinity over any key, pod affinity, and preferences, for pods that wait."""

from collections import Counter

import pytest

from tests import builders as b
from tests import referenced
from tests.planner.live_fleet import LiveFleet, daemon_set
from tests.planner.mixed_pods import HOST, ZONE, ZONES
from tests.planner.planning import Planned
from tests.planner.topologies import (
    CAPACITY,
    EAST,
    RESERVED_FIRST,
    TYPE,
    TYPES,
    app,
    foreign_node,
    homes,
    on_nodes_of,
    with_term,
    zones_of,
)

A, B, C = ZONES
RACKS = b.cluster(
    "east",
    b.choosing("left", zones=[A, B], labels={"rack": "left", "line": "main"}),
    b.choosing("right", zones=[A, B], labels={"rack": "right", "line": "main"}),
    b.choosing("far", zones=[C], labels={"rack": "far"}),
    b.choosing("loose", zones=[C]),
)
SPOT_TOO = b.cluster("east", b.choosing(zones=ZONES, capacityTypes=["spot", "on-demand"]))
ON_MAIN_LINE = {"nodeSelector": {"line": "main"}}


@pytest.mark.parametrize(
    ("cluster", "wishes", "field", "expected"),
    [
        (RACKS, [b.spread("web", "rack")], "pool", {"left": 2, "right": 2, "far": 2}),
        (RACKS, [b.spread("web", "rack", minDomains=2), ON_MAIN_LINE], "pool", {"left": 3, "right": 3}),
        (RACKS, [b.spread("web", "rack", minDomains=3), ON_MAIN_LINE], "pool", {"left": 1, "right": 1}),
        (RACKS, [b.apart("web", "rack")], "pool", {"loose": 6}),
        (RACKS, [b.apart("web", "rack"), ON_MAIN_LINE], "pool", {"left": 1, "right": 1}),
        (SPOT_TOO, [b.spread("web", CAPACITY)], "capacityType", {"spot": 3, "on-demand": 3}),
        (EAST, [b.spread("web", TYPE)], "instanceType", {"c6i.large": 3, "c6i.2xlarge": 3}),
        (EAST, [b.apart("web", "topology.kubernetes.io/region")], "cluster", {"east": 1}),
    ],
)
def test_pods_are_spread_or_kept_apart_over_any_key(cluster, wishes, field, expected):
    assert Planned(TYPES, cluster, app("web", 6, *wishes)).hosts(field) == expected


def test_several_keys_hold_at_once():
    wishes = b.spread("web"), b.spread("web", CAPACITY), b.apart("web")
    planned = Planned(TYPES, SPOT_TOO, app("web", 6, *wishes))
    assert (planned.hosts("zone"), len(planned.nodes)) == (dict.fromkeys(ZONES, 2), 6)
    assert planned.hosts("capacityType") == {"spot": 3, "on-demand": 3}


def test_a_spread_over_instance_types_opens_only_a_few_cheap_ones():
    types = [b.sized(f"c6i.{size}x", 2 * size, 4 * size, size / 10) for size in range(1, 40)]
    planned = Planned(types, EAST, app("web", 24, b.spread("web", TYPE)))
    assert planned.hosts("instanceType") == {f"c6i.{size}x": 3 for size in range(1, 9)}


def test_a_small_reservation_does_not_hold_back_a_spread_over_capacity_types():
    pods = app("web", 10, b.spread("web", CAPACITY), cpu=1)
    planned = Planned(TYPES, RESERVED_FIRST, b.reservation("bought", 1, "c6i.large"), pods)
    assert (planned.unplaced, planned.hosts("capacityType")) == ({}, {"on-demand": 10})


def test_a_zone_that_can_get_no_node_is_no_domain():
    planned = Planned(TYPES, b.cluster("east", b.choosing(most=2, zones=ZONES)), app("web", 12, b.spread("web"), cpu=1))
    assert sorted(planned.hosts("zone").values()) == [6, 6]


def test_a_spread_over_hosts_doubles_up_once_no_host_can_be_added():
    planned = Planned(TYPES, b.cluster("east", b.choosing(most=2)), app("web", 5, b.spread("web", HOST)))
    assert sorted(planned.hosts("name").values()) == [2, 3]


@pytest.mark.parametrize(
    ("fields", "node", "placed"),
    [
        ({}, foreign_node("other", line="main", rack="theirs"), 2),
        ({}, foreign_node("other", line="main"), 6),
        ({}, foreign_node("other", rack="theirs"), 6),
        ({"nodeAffinityPolicy": "Ignore"}, foreign_node("other", rack="theirs"), 2),
        ({}, foreign_node("other", tainted=True, line="main", rack="theirs"), 2),
        ({"nodeTaintsPolicy": "Honor"}, foreign_node("other", tainted=True, line="main", rack="theirs"), 6),
    ],
)
def test_the_domain_of_another_autoscalers_node_counts_if_the_policies_include_it(fields, node, placed):
    planned = Planned(TYPES, RACKS, node, app("web", 6, b.spread("web", "rack", **fields), ON_MAIN_LINE))
    assert planned.hosts("cluster") == {"east": placed}
    assert all("ruled out by anti-affinity or spread (over rack)" in reason for reason in planned.reasons.values())


@pytest.mark.parametrize("priority", [0, -5, 5])
def test_a_node_that_the_plan_adds_for_other_pods_is_a_domain_too(priority):
    tainted = b.choosing("batch", zones=[B], taints=[{"key": "batch", "effect": "NoSchedule"}])
    job = b.pod("job", tolerations=[{"operator": "Exists"}], nodeSelector={ZONE: B}, priority=priority)
    fleet = TYPES, b.cluster("east", b.choosing(zones=[A]), tainted), job
    assert zones_of(Planned(fleet, app("web", 3, b.spread("web"))), "web") == {A: 1}
    assert zones_of(Planned(fleet, app("web", 3, b.spread("web", nodeTaintsPolicy="Honor"))), "web") == {A: 3}


@pytest.mark.parametrize(
    ("fields", "change", "expected"),
    [
        ({}, {}, {B: 2, C: 1}),
        ({}, {"deletionTimestamp": b.stamp()}, {A: 1, B: 1, C: 1}),
        ({"matchLabelKeys": ["revision"]}, {}, {A: 1, B: 1, C: 1}),
    ],
)
def test_a_spread_counts_neither_terminating_pods_nor_other_revisions(fields, change, expected):
    old = b.pods(2, "old", labels={"app": "web", "revision": "1"}, nodeName="other")
    new = b.pods(3, "new", labels={"app": "web", "revision": "2"}, **b.spread("web", **fields))
    old = [pod | {"metadata": pod["metadata"] | change} for pod in old]
    assert Planned(TYPES, EAST, foreign_node("other", A), old, new).hosts("zone") == expected


def test_pods_whose_volumes_pin_them_to_zones_take_turns():
    zones = [A, A, A, A, B, B, C, C]
    claims = [referenced.bound_claim(f"data-{index}", {ZONE: [zone]}) for index, zone in enumerate(zones)]
    wishes = (b.spread("db") | referenced.mounting(f"data-{index}") for index in range(len(zones)))
    pods = [b.pod(f"db-{index}", labels={"app": "db"}, **wish) for index, wish in enumerate(wishes)]
    assert Planned(TYPES, EAST, claims, pods).hosts("zone") == {A: 3, B: 2, C: 2}


def test_pods_join_running_pods_on_anybodys_nodes():
    database = foreign_node("other", C), app("db", 1, {"nodeName": "other"})
    assert Planned(TYPES, EAST, database, app("web", 3, b.beside("db", ZONE))).hosts("zone") == {C: 3}
    before = Planned(TYPES, EAST, app("db", 1, cpu=1))
    joined = before.then(list(before.bound()), app("web", 3, b.beside("db"), cpu="500m"), started=True, save=False)
    assert (joined.nodes, joined.hosts("name")) == (before.nodes, dict.fromkeys(before.nodes, 2))
    assert "no new node would help" in joined.reasons["web-2"]


@pytest.mark.parametrize("priority", [0, 5, -5])
def test_a_node_is_sized_for_a_pod_and_those_that_must_join_it(priority):
    caches = app("cache", 3, b.apart("cache"), cpu="1500m")
    servers = app("web", 3, b.apart("web"), b.beside("cache"), {"priority": priority}, cpu=1)
    planned = Planned(TYPES, EAST, caches, servers, app("tail", 3, b.beside("web")))
    assert homes(planned, "cache") == homes(planned, "web") == homes(planned, "tail") == set(planned.nodes)
    assert (planned.unplaced, planned.types) == ({}, {"c6i.2xlarge": 3})


def test_pods_that_share_hosts_take_turns_at_a_spread():
    servers = app("web", 6, b.beside("cache"), b.spread("web"), cpu=1)
    assert zones_of(Planned(TYPES, EAST, app("cache", 3, cpu=2), servers), "web") == dict.fromkeys(ZONES, 2)
    two_caches = Planned(TYPES, EAST, foreign_node("other", C), app("cache", 2, {"nodeSelector": {ZONE: A}}), servers)
    assert zones_of(two_caches, "web") == {A: 1}


def test_a_required_pod_goes_where_those_that_require_it_can_follow():
    servers = app("web", 2, b.beside("db", ZONE), {"nodeSelector": {ZONE: C}})
    fleet = TYPES, RESERVED_FIRST, b.reservation("bought", 1, "c6i.large")
    assert Planned(fleet, app("db", 1), servers).hosts("zone") == {C: 3}
    spread = Planned(TYPES, EAST, app("db", 3), app("web", 6, b.beside("db", ZONE), b.spread("web")))
    assert spread.hosts("zone") == dict.fromkeys(ZONES, 3)


def test_the_first_pod_with_affinity_to_its_own_kind_decides_for_the_rest():
    in_zone = Planned(TYPES, EAST, app("job", 5, b.beside("job", ZONE), b.apart("job")))
    assert (list(in_zone.hosts("zone").values()), len(in_zone.nodes)) == ([5], 5)
    on_host = Planned(TYPES, EAST, app("job", 10, b.beside("job"), cpu=1))
    assert (list(on_host.hosts("name").values()), len(on_host.unplaced)) == ([8], 2)


def test_one_pod_must_match_every_affinity_term():
    gold = with_term(b.beside("db", ZONE), labelSelector={"matchLabels": {"tier": "gold"}})
    server = app("web", 1, b.beside("db", ZONE), gold)
    assert list(Planned(TYPES, EAST, server, app("db", 1), b.pod("gold", labels={"tier": "gold"})).unplaced) == [
        "web-0"
    ]
    assert Planned(TYPES, EAST, server, b.pod("both", labels={"app": "db", "tier": "gold"})).unplaced == {}


def test_a_pod_that_requires_a_daemon_gets_a_node_that_runs_it():
    agent = daemon_set(cpu="10m")
    agent["metadata"]["namespace"], agent["spec"]["template"]["metadata"] = "team", {"labels": {"app": "agent"}}
    agent["spec"]["template"]["spec"]["nodeSelector"] = {"rack": "right"}
    assert Planned(TYPES, RACKS, agent, app("web", 2, b.beside("agent"))).hosts("pool") == {"right": 2}
    stuck = Planned(TYPES, RACKS, agent, app("web", 1, b.beside("agent"), {"nodeSelector": {"rack": "far"}}))
    assert "the DaemonSet that it requires does not run there" in stuck.reasons["web-0"]


@pytest.mark.parametrize(
    ("selector", "namespace_labels", "nodes"),
    [
        ({"stage": "live"}, {"stage": "live"}, 2),
        ({"stage": "live"}, {"stage": "test"}, 1),
        ({"kubernetes.io/metadata.name": "data"}, None, 2),
        ({"kubernetes.io/metadata.name": "else"}, None, 1),
    ],
)
def test_a_namespace_selector_reads_the_namespaces_labels(selector, namespace_labels, nodes):
    server = app("web", 1, with_term(b.apart("db"), namespaceSelector={"matchLabels": selector}))
    namespace = b.namespace("data") | {"metadata": {"name": "data", "labels": namespace_labels}}
    planned = Planned(TYPES, EAST, server, app("db", 1, namespace="data"), [namespace] if namespace_labels else [])
    assert (planned.unplaced, len(planned.nodes)) == ({}, nodes)


@pytest.mark.parametrize(
    ("wish", "reason"),
    [
        (b.spread("web", "rack"), "no label for the topology key (rack; a pool's labels can add it)"),
        (b.beside("absent", ZONE), "pod affinity not met (no pod that it requires runs or has a node"),
        (
            with_term(b.beside("db"), namespaceSelector={"matchLabels": {"stage": "live"}}),
            "Unsupported: the planner cannot model a namespaceSelector without the Namespaces' labels",
        ),
        (
            with_term(b.beside("db"), labelSelector={"matchLabels": {"statefulset.kubernetes.io/pod-name": "db-0"}}),
            "Unsupported: the planner cannot model affinity or spread that selects pods by statefulset",
        ),
    ],
)
def test_a_pod_that_gets_no_node_is_told_which_rule_is_the_cause(wish, reason):
    assert reason in Planned(TYPES, EAST, app("db", 1), app("web", 1, wish)).reasons["web-0"]


def in_zone(zone, weight=100):
    return b.preferably(b.on_nodes([(ZONE, "In", [zone])]), weight)


def test_preferences_are_honoured_when_nodes_are_rented():
    assert Planned(TYPES, EAST, app("web", 3, b.preferably(b.spread("web")))).hosts("zone") == dict.fromkeys(ZONES, 1)
    assert len(Planned(TYPES, EAST, app("web", 3, b.preferably(b.apart("web")))).nodes) == 3
    assert Planned(TYPES, EAST, app("web", 3, in_zone(B, 10), in_zone(C, 20))).hosts("zone") == {C: 3}
    database = app("db", 1, {"nodeSelector": {ZONE: B}}, cpu=2)
    assert Planned(TYPES, EAST, database, app("web", 9, b.preferably(b.beside("db", ZONE)))).hosts("zone") == {B: 10}
    assert len(Planned(TYPES, EAST, database, app("web", 2, b.preferably(b.beside("db")))).nodes) == 1


@pytest.mark.parametrize(
    "wish",
    [b.spread("web"), b.spread("web", "rack"), b.apart("web"), b.beside("absent"), b.on_nodes([("a", "In", ["b"])])],
)
def test_a_preference_is_relaxed_rather_than_leave_a_pod_pending(wish):
    planned = Planned(TYPES, b.cluster("east", b.choosing(most=1)), app("web", 3, b.preferably(wish)))
    assert (planned.unplaced, len(planned.nodes)) == ({}, 1)


def test_the_next_preference_is_tried_once_the_first_has_no_room():
    pools = b.choosing("first", 1, zones=[C]), b.choosing("second", zones=[A, B])
    pods = app("web", 3, in_zone(C, 50), in_zone(B, 10), cpu=8)
    assert Planned(TYPES, b.cluster("east", *pools), pods).hosts("zone") == {C: 1, B: 2}


@pytest.mark.parametrize("wish", [in_zone(C), b.preferably(b.spread("web")), b.preferably(b.apart("web"))])
def test_nothing_is_rented_for_a_preference_while_there_is_room_that_is_paid_for(wish):
    reserved = Planned(TYPES, RESERVED_FIRST, b.reservation("bought", 1, "c6i.large"), app("web", 3, wish))
    assert (reserved.unplaced, reserved.cost) == ({}, 0)
    before = on_nodes_of(TYPES, EAST, app("db", 1))
    assert before.then(app("web", 3, wish), started=True).nodes == before.nodes


def test_starting_nodes_are_kept_until_the_scheduler_binds_a_peer_elsewhere():
    fleet = LiveFleet(TYPES, EAST, app("web", 3, b.spread("web")), app("api", 4, b.beside("web", ZONE), in_zone(B)))
    first = fleet.plan()
    assert fleet.plan()["pods"] == first["pods"]
    nodes = {pod["name"]: pod["node"] for pod in first["pods"]}
    fleet.objects["Pod", "web-0"]["spec"]["nodeName"] = nodes["web-1"]
    later = {pod["name"]: pod["node"] for pod in fleet.plan()["pods"]}
    assert Counter([nodes["web-1"], later["web-1"], later["web-2"]]) == Counter(nodes[f"web-{n}"] for n in range(3))
