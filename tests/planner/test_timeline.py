"""Plans played forward, the price of a move, and the warnings about what is ahead."""

import itertools
import json
from collections import Counter
from datetime import datetime, timedelta

import pytest

from earmark import sdk
from earmark.errors import BadInputError
from tests import builders as b
from tests.driving import as_list, earmark
from tests.planner.blocks import BIG, EAST, MACHINES, NEXT_WEEK, SMALL, THIS_WEEK, Timeline, block, started_in
from tests.planner.live_fleet import LiveFleet, gpu_pods
from tests.planner.planning import Planned

FLEET = as_list(MACHINES, EAST, THIS_WEEK, NEXT_WEEK, BIG, SMALL)


def run(*words, **options):
    return earmark("plan", "-f", "-", "--at", b.stamp(), *words, input=FLEET, **options)


def test_until_adds_a_timeline_whose_entries_add_up_to_the_total():
    report = json.loads(run("--until", b.stamp(days=3), "-o", "json").stdout)
    entries = report["timeline"]
    assert all(list(entry) == ["at", "cause", "nodes", "replicas", "unplaced", "addedHourlyCost"] for entry in entries)
    assert (entries[0]["at"], entries[0]["nodes"], entries[0]["replicas"]) == (
        b.stamp(),
        report["nodes"],
        report["replicas"],
    )
    times = [datetime.fromisoformat(time) for time in (*(entry["at"] for entry in entries), b.stamp(days=3))]
    hours = [(end - start) / timedelta(hours=1) for start, end in itertools.pairwise(times)]
    assert min(hours) > 0
    costs = (entry["addedHourlyCost"] * length for entry, length in zip(entries, hours, strict=True))
    assert report["totalAddedCost"] == pytest.approx(sum(costs))
    assert "timeline" not in json.loads(run("-o", "json").stdout)


def test_the_table_says_what_changes_and_why():
    lines = [" ".join(line.split()) for line in run("--until", b.stamp(days=3)).stdout.splitlines()]
    assert (
        "2027-01-17 10:50 $1.00 the drain window of this-week opens team/big: +1 on east/large, reserved (next-week)"
        in lines
    )
    assert lines[-1] == "Added cost from 2027-01-15 12:00 UTC to 2027-01-18 12:00 UTC: $49.83."


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--until", "soon"], "--until: 'soon' is not a time"),
        (["--at", "9999-12-31T23:55", "--until", "9999-12-31T23:56"], "--at: '9999-12-31T23:55' is not a time"),
        (["--until", b.stamp(seconds=-1)], "is outside the range from the time of the plan"),
        (["--until", b.stamp(days=367)], "to 366 days after it"),
        (["--until", b.stamp(days=1), "-o", "manifests"], "manifests hold one moment"),
    ],
)
def test_a_wrong_until_is_refused(words, message):
    refused = run(*words, check=False)
    assert (refused.returncode, message in refused.stderr) == (2, True)


def test_the_python_api_plays_forward_too():
    documents = json.loads(FLEET)["items"]
    assert sdk.plan(*documents, at=b.NOW, until=b.NOW + timedelta(hours=2))["totalAddedCost"] == 2
    with pytest.raises(BadInputError, match="until"):
        sdk.plan(*documents, at=b.NOW, until=b.NOW - timedelta(hours=2))


@pytest.mark.parametrize(("percent", "minutes_rented"), [(0, 4 * 120), (10, 4 * 60 + 100), (100, 4 * 70)])
def test_the_disruption_budget_paces_the_moves(percent, minutes_rented):
    fleet = list(b.flattened([MACHINES, EAST, block("next-week", 1, 200), b.deployment(replicas=4)]))
    report = sdk.plan(fleet, at=b.NOW, until=b.stamp(hours=2), disruption_budget=percent)
    assert report["totalAddedCost"] == pytest.approx(minutes_rented / 60)


def test_slots_that_others_hold_stay_theirs_however_long_it_plays():
    shared = b.reservation(count=4, available=2)
    played = Timeline(MACHINES, b.cluster("east", b.reserved_first()), shared, NEXT_WEEK, b.deployment(replicas=4))
    assert (len(played.entries), played.cost) == (1, 2 * 72)


def test_nodes_outlive_an_on_demand_reservation_at_their_price():
    ending = b.reservation(count=1, endTime=b.stamp(hours=70))
    played = Timeline(MACHINES, b.cluster("east", b.reserved_first()), ending, SMALL)
    assert (played.cost, played.entries[-1]["cause"]) == (2, "reservation bought ends")


def test_pods_with_nowhere_to_go_are_pending_once_the_cloud_takes_their_node_and_return_with_the_next():
    played = Timeline(MACHINES, EAST, THIS_WEEK, block("next-week", 60, 200), gpu_pods(1, 8))
    assert [(len(entry["nodes"]), len(entry["unplaced"])) for entry in played.entries] == [(1, 0), (0, 1), (1, 0)]


@pytest.mark.parametrize(("minutes", "down"), [(None, 170), (3, 163)])
def test_a_gap_that_cannot_be_bridged_is_announced_with_its_length_and_cure(minutes, down):
    big = b.deployment("big", 2, gpus=8, memory="80Gi")
    fleet = MACHINES, EAST, block("this-week", -1, 48, 2), block("next-week", 50, 300, 2)
    fleet += (started_in(big, minutes) if minutes else big,)
    (warning,) = Planned(fleet).report["warnings"]
    assert warning.startswith("team/big: 2 replicas must leave reservation this-week from 2027-01-17 10:50 UTC, and")
    assert "They would be down from 2027-01-17 11:20 UTC to 2027-01-17 14:" in warning
    assert f"which is {down} minutes. To avoid that, extend this-week by at least {down} minutes" in warning
    assert Timeline(fleet).minutes_short == {"big": 2 * down}
    assert Planned(fleet, block("this-week", -1, 48 + down / 60, 2)).warnings == ""


def test_only_some_replicas_may_get_the_next_block():
    big = b.deployment("big", 3, gpus=8, memory="80Gi")
    warnings = Planned(MACHINES, EAST, block("this-week", -1, 48, 3), block("next-week", 50, 300), big).report[
        "warnings"
    ]
    found = {(warning.split()[1], "no reservation that is known" in warning) for warning in warnings}
    assert found == {("1", False), ("2", True)}


def test_the_end_of_the_block_that_a_replica_moves_to_is_foreseen():
    (warning,) = Planned(MACHINES, EAST, THIS_WEEK, block("next-week", 24, 100), BIG, SMALL).report["warnings"]
    assert warning.startswith("team/big: 1 replica must leave reservation next-week from 2027-01-19 14:50 UTC")


@pytest.mark.parametrize(("start_minutes", "moves_after"), [(3, 12), (15, 60)])
def test_a_move_between_rented_nodes_waits_until_it_would_pay_for_its_start(start_minutes, moves_after):
    fleet = LiveFleet(MACHINES, b.cluster("east", b.pool()), started_in(SMALL, start_minutes))
    fleet.plan()
    fleet.carry_out().apply(b.machine("cheaper", 1, "0.8"), b.cluster("east", b.pool(), b.pool("cheaper")))
    fleet.wait(minutes=moves_after - 1).plan()
    assert not fleet.last.written
    assert abs(fleet.last.pays_back_at - (b.NOW + timedelta(minutes=moves_after))) < timedelta(seconds=1)
    fleet.wait(minutes=1, seconds=1).plan()
    assert len(fleet.last.written) == 1


def test_no_replica_moves_by_choice_more_than_twice_in_a_day():
    fleet, moves, pools = LiveFleet(MACHINES, b.cluster("east", b.pool()), started_in(SMALL, 1)), Counter(), [b.pool()]
    fleet.settle()
    for hour in range(30):
        pools.append(b.pool(f"type-{hour}"))
        fleet.apply(b.machine(f"type-{hour}", 1, f"{0.95 - 0.03 * hour:.2f}"), b.cluster("east", *pools))
        fleet.now = b.NOW + timedelta(hours=hour + 1)
        fleet.plan()
        moves[hour] += len(fleet.last.written)
        fleet.carry_out().plan()
    hours = sorted(+moves)
    assert len(hours) == 4
    assert all(third - first >= 24 for first, third in zip(hours, hours[2:], strict=False))


@pytest.mark.parametrize(("record", "moves"), [("yesterday,,", 1), ("9999-12-31T23:00:00Z," * 2 + "9999-12-31", 0)])
def test_a_spoilt_record_of_moves_harms_only_its_replica(record, moves):
    running = Planned(MACHINES, b.cluster("east", b.reserved_first()), SMALL, live=True).then(started=True)
    replica = running.state()[-1]
    replica["metadata"]["annotations"]["earmark.dev/moved-at"] = record
    assert len(running.then(replica, b.reservation(), now=b.NOW + timedelta(hours=1)).plan.written) == moves
