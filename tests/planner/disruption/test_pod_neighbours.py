"""A move that saves money keeps the affinity, the spread and the preferences that are met now."""

from datetime import timedelta

import pytest

from tests import builders as b
from tests.planner.live_fleet import LiveFleet
from tests.planner.mixed_pods import HOST, ZONE, ZONES
from tests.planner.topologies import (
    EAST,
    RESERVED_FIRST,
    TYPES,
    app,
    foreign_node,
    homes,
    on_nodes_of,
    with_term,
    zones_of,
)

A, B, C = ZONES
SMALL, LARGE = TYPES


def in_zone(zone):
    return {"nodeSelector": {ZONE: zone}}


def wishing(planned, name, wish):
    """The running pods of an app, with this wish in place of those that put them where they are."""
    pods = (pod for (kind, _, pod_name), pod in planned.given.items() if kind == "Pod" and pod_name.startswith(name))
    return [pod | {"spec": {key: pod["spec"][key] for key in ("containers", "nodeName")} | wish} for pod in pods]


@pytest.mark.parametrize(
    ("wish", "nodes"),
    [
        ({}, 1),
        (b.preferably(b.spread("web")), 3),
        (b.preferably(b.spread("web", skew=3)), 1),
        (b.preferably(b.spread("web", HOST)), 3),
        (b.preferably(b.apart("web")), 3),
        (b.preferably(b.apart("web", ZONE)), 3),
        (b.preferably(b.apart("absent")), 1),
    ],
)
def test_nodes_are_merged_only_as_far_as_preferences_allow(wish, nodes):
    before = on_nodes_of(TYPES, EAST, app("web", 3, b.spread("web")))
    assert len(before.then(wishing(before, "web", wish), started=True).nodes) == nodes


def test_nodes_shrink_within_a_preferred_spread():
    before = on_nodes_of(LARGE, EAST, app("web", 3, b.preferably(b.spread("web"))))
    after = before.then(SMALL, started=True)
    assert (after.types, zones_of(after, "web")) == ({"c6i.large": 3}, dict.fromkeys(ZONES, 1))


def test_a_preference_that_is_not_met_holds_nothing_back():
    before = on_nodes_of(LARGE, EAST, app("web", 3))
    after = before.then(SMALL, wishing(before, "web", b.preferably(b.apart("web"))), started=True)
    assert after.types == {"c6i.large": 1}


@pytest.mark.parametrize(("preferred", "zones"), [(C, {C: 1}), (B, {A: 1})])
def test_a_pod_stays_in_the_zone_that_it_prefers(preferred, zones):
    before = on_nodes_of(TYPES, EAST, app("web", 1, in_zone(C)), app("db", 1, in_zone(A)))
    wish = b.preferably(b.on_nodes([(ZONE, "In", [preferred])]))
    assert zones_of(before.then(wishing(before, "web", wish), started=True), "web") == zones


@pytest.mark.parametrize(
    "wish",
    [
        b.beside("db", ZONE),
        b.preferably(b.beside("db", ZONE)),
        with_term(b.beside("db", ZONE), namespaceSelector={"matchLabels": {"not": "read"}}),
        with_term(b.beside("db", ZONE), labelSelector={"matchLabels": {"statefulset.kubernetes.io/pod-name": "db-0"}}),
    ],
)
def test_a_pod_is_not_taken_from_those_that_want_it(wish):
    before = on_nodes_of(TYPES, EAST, app("db", 1, in_zone(C)), app("other", 1, in_zone(A)))
    free, server = wishing(before, "db", {}), (foreign_node("theirs", C), app("web", 1, wish, {"nodeName": "theirs"}))
    assert zones_of(before.then(free, started=True), "db") == {A: 1}
    assert zones_of(before.then(free, server, started=True), "db") == {C: 1}


def test_pods_that_must_share_a_host_move_together_unless_the_scheduler_could_part_them():
    before = on_nodes_of(LARGE, EAST, app("db", 1), app("web", 2, b.beside("db")))
    moved = before.then(SMALL, started=True)
    assert (moved.types, homes(moved, "db")) == ({"c6i.large": 1}, homes(moved, "web"))
    assert before.then(SMALL, foreign_node("roomy", cpu="300m"), started=True).nodes == before.nodes


def test_pods_with_affinity_to_their_own_kind_stay_in_their_domain():
    before = on_nodes_of(LARGE, RESERVED_FIRST, app("job", 2, in_zone(C)))
    jobs = wishing(before, "job", b.beside("job", ZONE))
    after = before.then(SMALL, jobs, b.reservation("bought", 1, "c6i.large"), started=True)
    assert (after.types, zones_of(after, "job")) == ({"c6i.large": 1}, {C: 2})


def test_a_preference_keeps_no_pod_on_a_reservation_that_is_ending():
    block = b.reservation("bought", 1, "c6i.large", block=True, endTime=b.stamp(days=1))
    on_reserved = b.preferably(b.on_nodes([("karpenter.sh/capacity-type", "In", ["reserved"])]))
    before = on_nodes_of(TYPES, RESERVED_FIRST, block, app("web", 2, on_reserved))
    assert before.then(started=True, now=b.NOW + timedelta(hours=23)).hosts("capacityType") == {"on-demand": 2}


def test_nodes_that_were_rented_for_a_preference_stay():
    fleet = LiveFleet(TYPES, EAST, app("web", 4, b.preferably(b.apart("web")), b.preferably(b.spread("web"))))
    first = fleet.plan()["nodes"]
    assert (len(first), fleet.settle()["nodes"]) == (4, first)
