"""A big model moves from one Capacity Block to the next, which other work uses for as long as it safely can."""

from datetime import timedelta

import pytest

from earmark.planner.disruption.search_limit import SearchLimit
from earmark.planner.output.explain import explain_deployment, explain_reservation
from earmark.planner.plan import plan
from earmark.planner.settings import Settings
from tests import builders as b
from tests.planner.blocks import (
    BIG,
    EAST,
    MACHINES,
    NEXT_WEEK,
    SMALL,
    THIS_WEEK,
    WINDOW,
    Timeline,
    block,
    large_pool,
    marked,
    started_in,
)
from tests.planner.live_fleet import LiveFleet, gpu_pods
from tests.planner.planning import Planned

WAITING = b.deployment("waiting", gpus=8, memory="80Gi")
"""It fits only the blocks, and has a lower priority than the big model."""
STARTED = block("next-week", -1, 200)


def test_the_small_model_uses_the_next_block_and_is_gone_before_the_big_one_needs_it():
    played = Timeline(MACHINES, EAST, THIS_WEEK, NEXT_WEEK, BIG, SMALL)
    assert played.homes("big") == ["this-week", "next-week"]
    assert played.homes("small") == [None, "next-week", None]
    assert played.minutes_short == {}
    assert played.first_on("big", "next-week") == WINDOW
    # The small model is rented until it serves on the block, and again from half an hour before the window.
    assert played.cost == pytest.approx((24 + 10 / 60) + (72 - (48 - 100 / 60)))


def test_nothing_is_moved_aside_where_the_next_block_has_room_for_both():
    played = Timeline(MACHINES, EAST, THIS_WEEK, block("next-week", 24, 200, count=2), BIG, SMALL)
    assert (played.homes("small"), played.minutes_short) == ([None, "next-week"], {})


def test_a_pool_of_one_node_goes_from_block_to_block():
    east = b.cluster("east", large_pool(most=1), b.pool())
    assert Timeline(MACHINES, east, THIS_WEEK, NEXT_WEEK, BIG, SMALL).minutes_short == {}


def test_a_replica_that_could_rent_still_takes_the_block_from_cheaper_work():
    east = b.cluster("east", b.reserved_first("large"), b.pool())
    played = Timeline(MACHINES, east, THIS_WEEK, NEXT_WEEK, BIG, SMALL)
    assert (played.homes("big"), played.highest_hourly_cost) == (["this-week", "next-week"], 1)


@pytest.mark.parametrize("budget", [0, 0.1])
def test_displacing_for_replicas_that_must_move_waits_for_no_budget(budget):
    big, small = b.deployment("big", 6, gpus=8, memory="80Gi"), b.deployment("small", 48)
    blocks = block("this-week", -1, 48, count=6), block("next-week", -1, 200, count=6)
    east = b.cluster("east", large_pool(most=12), b.pool(most=48))
    played = Timeline(MACHINES, east, blocks, big, small, settings=Settings(budget=budget))
    assert (played.minutes_short, played.at_end("big")) == ({}, {"next-week": 6})


@pytest.mark.parametrize(
    "engines",
    [
        [b.engine(pods=2, gpus=8, memory="80Gi")],
        [b.engine(copies=4, gpus=4, memory="80Gi")],
        [b.engine("prefill", gpus=8, memory="80Gi"), b.engine("decode", gpus=8, memory="80Gi")],
    ],
    ids=["gang", "copies", "two engines"],
)
def test_room_is_made_for_every_pod_of_a_replica(engines):
    blocks = block("this-week", -1, 48, count=2), block("next-week", 24, 200, count=2)
    played = Timeline(MACHINES, EAST, blocks, b.deployment("big", engines=engines), b.deployment("small", 10))
    assert (played.minutes_short, played.at_end("big")) == ({}, {"next-week": 1})
    assert played.homes("small") == [None, "next-week", None]


def test_a_slot_that_another_cluster_holds_is_freed():
    east, west = b.cluster("east", large_pool(), labels={"at": "east"}), EAST | {"metadata": {"name": "west"}}
    west["metadata"]["labels"] = {"at": "west"}
    big, small = b.deployment("big", gpus=8, memory="80Gi", on={"at": "east"}), b.deployment("small", on={"at": "west"})
    played = Timeline(MACHINES, east, west, THIS_WEEK, NEXT_WEEK, big, small)
    assert (played.minutes_short, played.homes("small")) == ({}, [None, "next-week", None])


def test_displaced_work_displaces_other_work_in_turn():
    medium = b.machine("medium", 1, price=9, memory="40Gi"), b.reservation("spare", 1, "medium")
    east = b.cluster("east", large_pool(), b.strict("spare", "medium"), b.pool())
    middle = b.deployment("middle", memory="40Gi")
    running = Planned(MACHINES, medium, east, THIS_WEEK, BIG, SMALL).then(STARTED, middle)
    played = Timeline.of(running)
    assert (played.homes("middle"), played.homes("small")) == (["next-week", "spare"], ["spare", None])
    assert played.minutes_short == {}


def test_a_gap_is_bridged_on_a_reservation_that_other_work_gives_up_meanwhile():
    spare, later = b.reservation("spare", 1, "large"), block("next-week", 60, 200)
    running = Planned(MACHINES, EAST, THIS_WEEK, BIG).then(spare, later, SMALL)
    played = Timeline.of(running)
    assert (played.homes("big")[:2], played.minutes_short) == (["this-week", "spare"], {})
    assert (played.homes("small"), played.entries[-1]["addedHourlyCost"]) == (["spare", None, "next-week"], 0)


def test_work_with_nowhere_else_borrows_the_block_until_more_important_work_needs_it():
    played = Timeline(MACHINES, EAST, THIS_WEEK, NEXT_WEEK, BIG, WAITING)
    assert (played.homes("waiting"), played.homes("big")) == (["next-week"], ["this-week", "next-week"])
    assert (played.at_end("waiting"), played.minutes_short.keys()) == ({}, {"waiting"})


def test_a_borrower_is_told_beforehand_and_its_mark_is_stored():
    borrowing = Planned(MACHINES, EAST, THIS_WEEK, BIG).then(STARTED, WAITING)
    marks = [replica["metadata"]["annotations"].get("earmark.dev/preemptible") for replica in borrowing.state()[-2:]]
    assert marks == [None, "true"]
    assert "team/waiting: 1 replica must leave reservation next-week from 2027-01-17 10:50 UTC, when work" in (
        borrowing.warnings
    )
    assert "team/big" not in borrowing.warnings
    assert [removed["reason"][:9] for removed in borrowing.then(now=WINDOW).report["removed"]].count("preempted") == 1


def test_a_model_that_runs_gets_the_next_block_before_one_that_waits_with_the_same_priority():
    waiting = b.deployment("waiting", gpus=8, memory="80Gi", priority=1000)
    running = Planned(MACHINES, EAST, THIS_WEEK, NEXT_WEEK, BIG).then(waiting)
    played = Timeline.of(running)
    assert (played.homes("waiting"), played.first_on("big", "next-week")) == (["this-week"], b.NOW + timedelta(days=1))
    assert played.minutes_short.keys() == {"waiting"}
    assert [warning.partition(":")[0] for warning in running.report["warnings"]] == ["team/waiting"]


def test_all_the_cheap_work_in_the_way_leaves_together_whatever_the_budget():
    east = b.cluster("east", b.reserved_first("large"), b.pool())
    played = Timeline(MACHINES, east, THIS_WEEK, NEXT_WEEK, BIG, b.deployment("small", 8))
    assert (played.homes("big"), played.highest_hourly_cost) == (["this-week", "next-week"], 8)


def test_new_replicas_that_cannot_rent_get_the_block_that_lasts_by_priority():
    for names in (("a", "b"), ("b", "a")):
        blocks = block(names[0], -1, 48), block(names[1], -1, 200)
        assert Planned(MACHINES, EAST, blocks, BIG, WAITING).where("reservation", "big") == {names[1]: 1}


def test_a_less_important_replica_does_not_split_the_node_that_must_be_cleared():
    blocks = block("this-week", -1, 48, count=2), block("next-week", 24, 200)
    east = b.cluster("east", large_pool(), b.pool(), b.pool("medium"))
    medium = b.machine("medium", 4, price=9, memory="40Gi"), b.deployment("medium", gpus=4)
    running = Planned(MACHINES, east, blocks, BIG, medium).then(STARTED, b.deployment("small", 4, capacity="Any"))
    assert Timeline.of(running.then(b.deployment("small", 7))).minutes_short == {}


@pytest.mark.parametrize("priority", [0, 1001])
def test_work_that_was_there_first_or_is_more_important_is_never_stopped(priority):
    other = b.deployment("waiting", gpus=8, memory="80Gi", priority=priority)
    if priority:
        running = Planned(MACHINES, EAST, THIS_WEEK, BIG).then(STARTED, other)
    else:
        running = Planned(MACHINES, EAST, STARTED, other).then(THIS_WEEK, BIG)
    assert "team/big: 1 replica must leave reservation this-week" in running.warnings
    assert Timeline.of(running).minutes_short.keys() == {"big"}


@pytest.mark.parametrize("can_rent", [False, True])
def test_work_that_may_not_be_disrupted_stays_off_the_room_that_is_needed(can_rent):
    east = b.cluster("east", b.reserved_first("large"), b.pool()) if can_rent else EAST
    planned = Planned(MACHINES, east, THIS_WEEK, BIG).then(STARTED, marked(SMALL))
    assert planned.where("reservation", "small") == {None: 1}
    (replica,) = explain_deployment(planned.plan, planned.plan.deployments["team", "small"])["replicas"]
    assert "kept for replicas that must move (8 devices of next-week from 2027-01-17 10:50" in str(replica["notOn"])
    roomy = Planned(MACHINES, east, THIS_WEEK, BIG).then(block("next-week", -1, 200, count=2), marked(SMALL))
    assert roomy.where("reservation", "small") == {"next-week": 1}


def test_such_work_waits_if_it_has_nowhere_else_and_matters_less():
    planned = Planned(MACHINES, EAST, THIS_WEEK, marked(BIG)).then(STARTED, marked(WAITING))
    assert "reservation kept for replicas that must move" in planned.reasons["waiting"]
    assert "big" not in planned.reasons["waiting"], "it may be another namespace's"


def test_running_work_that_may_not_be_disrupted_is_not_displaced_and_the_loss_is_announced():
    running = Planned(MACHINES, EAST, THIS_WEEK, BIG).then(STARTED, SMALL).then(marked(SMALL))
    assert "team/big: 1 replica must leave reservation this-week" in running.warnings
    assert Timeline.of(running).homes("small") == ["next-week"]


def test_explain_says_what_a_reservation_is_kept_for():
    planned = Planned(MACHINES, EAST, THIS_WEEK, NEXT_WEEK, BIG, SMALL)
    explained = explain_reservation(planned.plan, planned.plan.snapshot.supply.reservations["next-week"])
    kept_for = {"namespace": "team", "deployment": "big", "replicas": 1, "leaves": "this-week"}
    assert explained["keptFor"] == [kept_for | {"from": "2027-01-17T10:50:00Z"}]
    assert "being kept for replicas that will have to move, which need 8 devices" in explained["summary"]


def test_a_model_that_starts_slowly_leaves_earlier_and_alone():
    slow, quick = started_in(b.deployment("slow", gpus=8, memory="80Gi"), 40), b.deployment("quick", gpus=8)
    east = b.cluster("east", large_pool(most=2))
    played = Timeline(MACHINES, east, block("this-week", -1, 48, count=2), block("next-week", 24, 200, 2), slow, quick)
    assert played.first_on("slow", "next-week") == WINDOW - timedelta(minutes=50)
    assert (played.first_on("quick", "next-week"), played.minutes_short) == (WINDOW, {})


def live(*documents):
    fleet = LiveFleet(MACHINES, EAST, THIS_WEEK, BIG)
    fleet.settle()
    fleet.apply(STARTED, documents).settle()
    return fleet


def reservations(report, listed=None):
    """Of the running pods, or of the pods that are listed."""
    nodes = {node["name"]: node["reservation"] for node in report["nodes"]}
    return [nodes[entry["node"]] for entry in listed or report["runningPods"]]


def test_the_node_that_was_cleared_is_kept_running_and_free_by_every_plan():
    fleet = live(SMALL, b.deployment("other", 0))
    (node,) = (node.name for node in fleet.last.nodes if node.reservation == b.reservation_id("next-week"))
    fleet.now = WINDOW - timedelta(minutes=29)
    fleet.plan()
    for save in (False, True, False, True):
        report = fleet.carry_out().wait(minutes=6).plan(save)
        assert node in {node["name"] for node in report["nodes"]}
        assert not fleet.last.written
    report = fleet.wait(minutes=6).plan(save=False)
    assert [replica["pods"][0]["node"] for replica in report["replicas"] if replica["new"]] == [node]


@pytest.mark.parametrize(("minutes_before", "moves"), [(29, 0), (0, 1)])
def test_a_search_that_is_out_of_time_makes_room_only_for_what_has_to_move_now(minutes_before, moves):
    fleet = live(SMALL)
    fleet.plan()
    result = plan(fleet.last.snapshot, WINDOW - timedelta(minutes=minutes_before), limit=SearchLimit(lambda: True))
    assert len(result.written) == moves


def test_an_extension_lets_the_displaced_work_come_back():
    fleet = live(SMALL)
    fleet.now = WINDOW - timedelta(minutes=29)
    fleet.plan()
    assert fleet.carry_out().plan()["addedHourlyCost"] == 1
    assert fleet.apply(block("this-week", -1, 400)).wait(minutes=6).settle()["addedHourlyCost"] == 0


def test_ordinary_pods_are_moved_aside_too():
    fleet = live(gpu_pods(2, 1))
    assert reservations(fleet.plan()) == ["next-week"]
    fleet.now = WINDOW - timedelta(minutes=29)
    assert reservations(fleet.settle()) == [None, None]
    fleet.now = WINDOW
    report = fleet.settle()
    assert (report["unplaced"], reservations(report, report["replicas"][0]["pods"])) == ([], ["next-week"])


def test_a_pod_that_cannot_be_evicted_is_kept_off_the_room_that_is_needed():
    fleet = live(gpu_pods(1, 1, annotations={"earmark.dev/do-not-disrupt": "true"}))
    assert reservations(fleet.plan()) == [None]


def test_a_pod_that_fits_only_the_blocks_gets_the_ending_one_or_waits_for_more_important_work():
    assert reservations(live(gpu_pods(1, 8)).plan()) == ["this-week"]
    (waiting,) = live(gpu_pods(1, 8), marked(BIG)).plan()["unplaced"]
    assert "reservation kept for replicas that must move" in waiting["reason"]


def owned(documents):
    return [one | {"metadata": one["metadata"] | {"ownerReferences": [{"kind": "Job"}]}} for one in documents]


@pytest.mark.parametrize("in_the_way", [SMALL, owned(gpu_pods(1, 1, "small"))], ids=["a replica", "a pod"])
@pytest.mark.parametrize("by_resource", [False, True])
def test_room_is_made_for_an_ordinary_pod_that_cannot_be_rented(in_the_way, by_resource):
    machines = b.machine("small", 1), b.machine("large", 8, 55, "80Gi", capacity={"nvidia.com/gpu": 8})
    large = [b.pod("large", extended={"nvidia.com/gpu": 8})] if by_resource else gpu_pods(1, 8, "large")
    played = Timeline(machines, EAST, THIS_WEEK, NEXT_WEEK, owned(large), in_the_way)
    assert [entry["unplaced"] for entry in played.entries if entry["unplaced"]] == []
    assert min(entry["addedHourlyCost"] for entry in played.entries) == 0, "the small one used the block meanwhile"
    assert {node["reservation"] for node in played.entries[-1]["nodes"]} == {"next-week", None}


def test_a_borrower_is_not_stopped_for_a_new_deployment():
    borrowing = Planned(MACHINES, EAST, THIS_WEEK, BIG).then(STARTED, WAITING)
    assert borrowing.then(b.deployment("new", gpus=8, memory="80Gi", priority=9999)).unplaced == {"new": 1}


def test_after_a_gap_the_next_block_goes_to_the_pod_that_waits_before_work_that_is_rented():
    played = Timeline(MACHINES, EAST, THIS_WEEK, block("next-week", 60, 200), owned(gpu_pods(1, 8)), SMALL)
    assert (played.homes("small"), played.entries[-1]["unplaced"]) == ([None], [])


def test_pods_that_are_drained_for_a_replica_leave_its_full_pool():
    pools = b.reserved_first(most=2), b.pool("dear", most=9)
    fleet = LiveFleet(
        b.machine(), b.machine("dear", price=3, memory="8Gi"), b.cluster("east", *pools), b.reservation(count=1)
    )
    fleet.apply(gpu_pods(2, 1)).settle()
    result = fleet.apply(b.deployment(memory="20Gi", pods=2)).settle()
    assert (result["unplaced"], result["addedHourlyCost"]) == ([], 8)
