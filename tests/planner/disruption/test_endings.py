"""Launches that fail, and reservations that end."""

from datetime import timedelta

import pytest

from tests import builders as b
from tests.planner.planning import Planned

SMALL = b.machine("small", 1, price=1)
EAST, STRICT = b.cluster("east", b.reserved_first()), b.cluster("east", b.strict("bought"))


def running(*documents):
    return Planned(*documents, live=True).then(started=True)


def failed(planned, launched=0):
    group = planned.state()[0]
    nodes = [
        {"name": each, "nodeName": each, "reservationID": b.reservation_id("bought")} for each in group["spec"]["nodes"]
    ]
    failure = {"reason": "ReservationFull", "message": "no slot", "retryTime": b.stamp(minutes=10)}
    return group | {"status": {"nodes": nodes[:launched], "launchFailure": failure}}


def test_a_failed_launch_is_withdrawn_falls_back_at_once_and_is_tried_again_later():
    asked = Planned(SMALL, EAST, b.reservation(count=3), b.deployment(replicas=3), live=True)
    after = asked.then(failed(asked, launched=1))
    assert (after.where("capacityType"), len(after.nodes)) == ({"reserved": 1, "on-demand": 2}, 3)
    *_, later = after.until_quiet()
    assert later.cost == 0


def test_a_strict_pool_waits_and_says_for_what():
    asked = Planned(SMALL, STRICT, b.reservation(), b.deployment(), live=True)
    after = asked.then(failed(asked))
    assert (after.nodes, len(after.plan.groups)) == ({}, 1), "the empty group is what remembers the failure"
    assert "launch failed (east/small bought: no slot; next try 2027-01-15 12:10 UTC)" in after.reasons["model"]


@pytest.mark.parametrize("cluster", [EAST, STRICT])
def test_nodes_outlive_an_on_demand_reservation_at_the_on_demand_price(cluster):
    before = running(SMALL, cluster, b.reservation(), b.deployment(replicas=2))
    *_, after = before.then(b.reservation(state="Expired", available=0)).until_quiet()
    assert (after.seats, after.where("capacityType"), after.cost) == (before.seats, {"on-demand": 2}, 2)
    assert ("ReservationLost" in after.warnings) == (cluster is STRICT)
    assert len(after.then(b.deployment(replicas=1)).nodes) == 1


def test_work_leaves_an_ended_reservation_for_another():
    before = running(
        SMALL, EAST, b.reservation(), b.deployment("any"), b.deployment("picky", capacity="RequireReserved")
    )
    ended = before.then(b.reservation(state="Expired", available=0), b.reservation("next"))
    assert [each.deployment for each in ended.plan.written] == ["picky"]
    *_, after = ended.until_quiet()
    assert after.where("reservation") == {"next": 2}


def test_an_extension_calls_the_move_off():
    block, spare = b.reservation(block=True, endTime=b.stamp(hours=2)), b.cluster("west", b.pool())
    before = running(SMALL, EAST, spare, block, b.deployment(replicas=2))
    moving = before.then(b.reservation("other"), now=b.NOW + timedelta(hours=1))
    assert len(moving.seats) == 4
    assert moving.then(b.reservation(block=True, endTime=b.stamp(days=9))).seats == before.seats


def test_a_reclaimed_node_is_not_launched_again():
    before = running(SMALL, STRICT, b.reservation(block=True, endTime=b.stamp(hours=2)), b.deployment())
    emptied = before.state()[0] | {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
    assert before.then(emptied, now=b.NOW + timedelta(minutes=90)).nodes == {}


@pytest.mark.parametrize(
    ("days", "others", "warned"),
    [
        (3, [], True),
        (9, [], False),
        (3, [b.cluster("west", b.pool())], False),
        (3, [b.cluster("west", b.pool(most=1))], True),
        (
            3,
            [b.cluster("west", b.strict("next")), b.reservation("next", state="Scheduled", startTime=b.stamp(days=2))],
            False,
        ),
    ],
)
@pytest.mark.parametrize("live", [False, True])
def test_an_end_with_nowhere_to_go_is_known_days_ahead(days, others, warned, live):
    block = b.reservation(block=True, endTime=b.stamp(days=days))
    warnings = Planned(SMALL, STRICT, block, others, b.deployment(replicas=2), live=live).warnings
    assert ("must leave reservation bought from 2027-01-18 10:50 UTC, and would have nowhere" in warnings) == warned


def test_a_google_reservation_spelt_with_and_without_its_project_is_counted_once():
    def named(name, **project):
        spec = {"provider": "GKE", "gke": {"zone": "us-central1-a", "name": "bought"} | project}
        status = {"state": "Active", "total": 2, "available": 2, "ownerID": "our-project"}
        cluster = b.cluster(name, b.strict(name), source="GKE", region="us-central1")
        return cluster, b.manifest("CapacityReservation", name, spec) | {"status": status}

    planned = Planned(
        b.inference_class(provider="GKE"), named("a"), named("b", project="our-project"), b.deployment(replicas=3)
    )
    assert (len(planned.nodes), planned.unplaced) == (2, {"model": 1})
