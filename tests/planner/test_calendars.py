"""The calendar benchmark: its exact solve on cases worked out by hand, its checks, and the planner on a few seeds."""

import pytest

from benchmarks import calendar_exact
from benchmarks.calendar_fleets import DAY, WEEK, Calendar, Cluster, Machine, Model, Pool, Reservation
from benchmarks.calendar_timelines import Timeline
from benchmarks.calendars import compare
from tests import builders as b

EAST = Cluster("east", "EKS", "us-east-1")
H100 = Pool(EAST, "h100", Machine("h100", 8, 80, 60), 16, can_rent=False)
RENTED = Pool(EAST, "a100", Machine("a100", 8, 80, 30), 1, can_rent=True)
L4 = Pool(EAST, "l4", Machine("l4", 1, 24, 6), 1, can_rent=True)
BIG, SMALL = Model("big", 1, 1, 8, 70, 1000, None, False), Model("small", 1, 1, 1, 20, 0, None, False)
FIRST = Reservation("first", H100, 1, -DAY, 2 * DAY, is_block=True)
DRAIN = 2 * DAY - 70


def second(start):
    return Reservation("second", H100, 1, start, 4 * WEEK, is_block=True)


@pytest.mark.parametrize(
    ("pools", "start", "models", "stranded", "cost"),
    [
        # It serves until 60 minutes before the end, and again from 10 minutes after it.
        ([H100], 2 * DAY, [BIG], (70,), 0),
        # It rents from the drain window until it serves on the second block.
        ([H100, RENTED], 2 * DAY, [BIG], (0,), 80 / 60 * 30),
        # The small one is on the second block from 10 minutes after its start until 10 before the window.
        ([H100, L4], DAY, [BIG, SMALL], (0, 0), (DAY + 10 + WEEK - (DRAIN - 10)) / 60 * 6),
        # With nowhere to go, it is stopped as the window opens.
        ([H100], DAY, [BIG, SMALL], (0, DAY + WEEK - DRAIN), 0),
    ],
    ids=["a gap", "a bridge", "moved aside", "stopped"],
)
def test_the_exact_solve(pools, start, models, stranded, cost):
    schedule = calendar_exact.solve(Calendar(pools, [FIRST, second(start)], models))
    assert (schedule.stranded, schedule.cost) == (stranded, pytest.approx(cost))


def entry(minute, *replicas):
    """Each replica is a model, the reservation whose one node it is on, and whether it is new."""
    node = {"cluster": "east", "pool": "h100", "instanceType": "h100"}
    places = {reservation.name for _, reservation, _ in replicas}
    return {
        "at": b.stamp(minutes=minute),
        "nodes": [node | {"name": name, "nodeGroup": name, "reservation": name} for name in places],
        "replicas": [
            {"name": f"{model.name}-{home.name}", "deployment": model.name, "cluster": "east", "new": is_new}
            | {"pods": [{"node": home.name}]}
            for model, home, is_new in replicas
        ],
        "unplaced": [{"name": model.name, "count": 1} for model in {BIG, SMALL} - {model for model, _, _ in replicas}],
        "addedHourlyCost": 0,
    }


SECOND = second(DAY)
BEFORE = [entry(0, (BIG, FIRST, True)), entry(DAY, (BIG, FIRST, False), (SMALL, SECOND, True))]


def judged(*entries):
    report = {"timeline": [*BEFORE, *entries], "totalAddedCost": 0, "errors": []}
    return Timeline(Calendar([H100], [FIRST, SECOND], [BIG, SMALL]), report)


def handover(minute, *others):
    return entry(minute, (BIG, FIRST, False), (BIG, SECOND, True), *others), entry(minute + 10, (BIG, SECOND, False))


def test_a_timeline_is_measured_as_the_exact_solve_is():
    timeline = judged(*handover(DRAIN))
    assert (timeline.stranded, list(timeline.broken_rules())) == ((0, DAY + WEEK - DRAIN), [])


@pytest.mark.parametrize(
    ("entries", "fault"),
    [
        (handover(DRAIN - 10), "small was stopped"),
        (handover(DRAIN, (SMALL, SECOND, False)), "overcommitted"),
        ([], "outside its term"),
        ([entry(DRAIN, (BIG, SECOND, True), (SMALL, FIRST, True))], "after it closed"),
    ],
)
def test_a_broken_rule_is_found(entries, fault):
    assert any(fault in found for _, found in judged(*entries).broken_rules())


@pytest.mark.parametrize("seed", [0, 3, 7, 10])
def test_the_planner_breaks_no_rule_in_a_contended_week(seed):
    assert compare(seed).faults == []


@pytest.mark.parametrize("seed", [1, 4, 5, 6, 9, 12, 33, 92])
def test_the_planner_still_meets_the_targets_on_these_calendars(seed):
    comparison = compare(seed)
    assert (comparison.faults, comparison.strands_more, comparison.costs_more) == ([], False, False), str(comparison)
