"""The way back onto reservations, repacking, and what holds a move back."""

from datetime import timedelta

import pytest

from earmark.planner.output.report import report
from earmark.planner.plan import plan
from earmark.planner.settings import Settings
from tests import builders as b
from tests.planner.planning import Planned

SMALL, BIG = b.machine("small", 1, price=1), b.machine("big", 8, price=6)
EAST, WEST = b.cluster("east", b.reserved_first(most=50)), b.cluster("west", b.pool(most=50), region="us-west-2")
LATER = b.NOW + timedelta(minutes=6)


def running(*documents, **options):
    return Planned(*documents, live=True, **options).then(started=True)


def with_status(planned, **fields):
    return [each | {"status": each["status"] | fields} for each in planned.state() if each["kind"] == "ModelReplica"]


def test_work_moves_onto_a_new_reservation_in_another_cluster_and_serves_throughout():
    moving = running(SMALL, WEST, b.deployment()).then(EAST, b.reservation(), now=LATER)
    assert (moving.where("cluster"), moving.plan.removed) == ({"west": 1, "east": 1}, {})
    assert "cheaper elsewhere" in moving.warnings
    assert moving.then(now=LATER).seats == moving.seats
    done = moving.then(started=True, now=LATER)
    assert (done.where("reservation"), done.cost) == ({"bought": 1}, 0)


def test_a_freed_slot_is_filled():
    before = running(SMALL, EAST, b.reservation(), b.deployment("a", 2)).then(b.deployment("b")).then(started=True)
    *_, after = before.then(b.deployment("a", 1)).until_quiet()
    assert (before.cost, after.cost) == (1, 0)


def test_a_pool_at_its_maximum_still_moves_onto_its_reservation():
    before = running(SMALL, b.cluster("east", b.reserved_first(most=None, nodeCount=2)), b.deployment(replicas=2))
    steps = list(before.then(b.reservation()).until_quiet())
    assert (max(len(each.nodes) for each in steps), len(steps[-1].nodes), steps[-1].cost) == (3, 2, 0)


def test_a_what_if_shows_a_future_reservation_filling():
    before = Planned(
        SMALL, EAST, b.reservation(state="Scheduled", available=0, startTime=b.stamp(days=2)), b.deployment()
    )
    after = before.then(now=b.NOW + timedelta(days=3))
    assert (before.cost, after.cost, [each["reason"] for each in after.report["removed"]]) == (
        1,
        0,
        ["cheaper elsewhere"],
    )


def test_half_empty_nodes_are_repacked_and_a_node_being_emptied_takes_no_more():
    before = running(BIG, b.cluster("east", b.pool("big")), b.deployment("a", 6)).then(b.deployment("b", 4))
    moving = before.then(started=True).then(b.deployment("a", 3)).then(now=LATER)
    assert (len(moving.plan.written), moving.cost) == (2, 12)
    (emptied,) = {old.assignments[0].nodes[0] for old in moving.plan.deployments["team", "b"].leaving}
    crowded = moving.then(b.deployment("c", 2), now=LATER)
    assert emptied not in {each.assignments[0].nodes[0] for each in crowded.plan.written}
    assert moving.then(started=True, now=LATER).cost == 6


def test_many_small_nodes_become_one_cheaper_large_one():
    before = running(SMALL, BIG, b.cluster("east", b.pool()), b.deployment(replicas=9))
    steps = list(before.then(b.cluster("east", b.pool(), b.pool("big"))).until_quiet())
    assert (steps[-1].cost, sum(len(each.plan.written) for each in steps)) == (7, 8)


def test_cheap_work_gives_up_a_reservation_to_dear_work():
    large = b.machine("large", 8, price=55, memory="80Gi")
    east = b.cluster("east", b.reserved_first("large"), b.pool())
    before = running(SMALL, large, east, b.reservation(count=1, of="large"), b.deployment("cheap"))
    steps = list(before.then(b.deployment("dear", gpus=8, memory="80Gi")).until_quiet())
    assert (steps[0].cost, steps[-1].cost, sum(len(each.plan.removed) for each in steps)) == (55, 1, 2)
    assert any("making room" in each.warnings for each in steps)


def test_room_is_made_for_one_replica_at_a_time_however_large_the_budget():
    large = b.machine("large", 8, price=55, memory="80Gi")
    east = b.cluster("east", b.reserved_first("large"), b.pool(most=50))
    cheap = b.deployment("cheap", 16)
    before = running(SMALL, large, east, b.reservation(count=2, of="large"), cheap, settings=Settings(budget=1))
    steps = list(before.then(b.deployment("dear", 2, gpus=8, memory="80Gi")).until_quiet())
    assert max(step.where("capacityType", "cheap").total() for step in steps) == 16 + 8
    assert steps[-1].where("reservation", "dear") == {"bought": 2}


def test_room_that_was_made_is_filled_even_by_a_plan_that_seeks_no_savings():
    large = b.machine("large", 8, price=55, memory="80Gi")
    east = b.cluster("east", b.reserved_first("large"), b.pool())
    before = running(SMALL, large, east, b.reservation(count=1, of="large"), b.deployment("cheap"))
    steps = before.then(b.deployment("dear", gpus=8, memory="80Gi")).until_quiet()
    making_room = next(each for each in steps if "making room" in each.warnings)
    rest = list(making_room.until_quiet(save=False))
    assert (rest[-1].cost, rest[-1].where("reservation", "dear")) == (1, {"bought": 1})
    assert all(any(node["reservation"] for node in each.nodes.values()) for each in rest)


def test_a_plan_that_is_given_up_at_any_step_leaves_the_next_one_the_same():
    due = running(SMALL, EAST, b.deployment(replicas=3)).then(b.reservation(count=2), now=LATER, started=True)
    steps = []
    plan(due.plan.snapshot, LATER, between_steps=lambda: steps.append(None))
    assert len(steps) > 3
    assert due.plan.written
    for count in range(len(steps)):
        with pytest.raises(StopIteration):
            plan(due.plan.snapshot, LATER, between_steps=iter(range(count)).__next__)
        assert report(plan(due.plan.snapshot, LATER)) == due.report


def crowded_out(live):
    """Small replicas hold the only node that the large one fits, and a reservation that suits them has since come."""
    large = b.machine("large", 8, price=55, memory="80Gi")
    east = b.cluster("east", b.pool("large", most=1), b.reserved_first())
    alone = b.cluster("east", b.pool("large", most=1))
    small = b.deployment("small", 6), b.deployment("tied", memory="80Gi")
    before = Planned(SMALL, large, alone, small, live=live).then(started=True)
    return before, [east, b.deployment("large", gpus=4, memory="80Gi")]


@pytest.mark.parametrize("live", [True, False])
def test_work_steps_onto_an_idle_reservation_to_let_in_work_that_fits_nowhere_else(live):
    before, changes = crowded_out(live)
    steps = list(before.then(changes, b.reservation(count=5)).until_quiet())
    assert (steps[-1].unplaced, steps[-1].cost, steps[-1].where("reservation", "small")["bought"]) == ({}, 55, 3)
    assert not live or min(sum(each.ready for each in step.plan.replicas) for step in steps) == 7


@pytest.mark.parametrize(("slots", "cost"), [(0, 58), (2, 56)])
def test_placing_work_that_waits_comes_before_cost(slots, cost):
    before, changes = crowded_out(live=True)
    *_, after = before.then(changes, b.reservation(count=slots)).until_quiet()
    assert (after.unplaced, after.cost) == ({}, cost)


@pytest.mark.parametrize("most", [1, 2])
def test_nothing_is_moved_in_vain_for_work_that_waits(most):
    before, changes = crowded_out(live=True)
    too_little = b.cluster("east", b.pool("large", most=1), b.pool(most=most))
    *_, after = before.then(changes, too_little).until_quiet()
    assert (after.unplaced, after.seats) == ({"large": 1}, before.seats)


def test_a_deployment_that_lacks_replicas_still_moves_onto_a_reservation():
    short = running(SMALL, b.cluster("east", b.reserved_first(most=1)), b.deployment(replicas=2))
    *_, after = short.then(b.reservation(count=1)).until_quiet()
    assert (after.cost, after.unplaced, len(after.seats)) == (0, {"model": 1}, 1)


def test_nothing_moves_before_it_has_settled():
    before = running(SMALL, EAST, b.deployment())
    assert before.then(b.reservation(), now=b.NOW + timedelta(minutes=4)).plan.written == {}


@pytest.mark.parametrize(("budget", "moves"), [(0, 0), (0.01, 1), (0.1, 3), (1, 30)])
def test_the_budget_limits_moves_under_way(budget, moves):
    before = running(SMALL, EAST, b.deployment(replicas=30), settings=Settings(budget=budget))
    moving = before.then(b.reservation(count=30), now=LATER)
    assert (len(moving.plan.written), moving.then(now=LATER).plan.written) == (moves, {})


@pytest.mark.parametrize(("price", "moves"), [("0.97", 0), ("0.9", 1)])
def test_a_small_saving_is_not_worth_a_move(price, moves):
    cheaper = b.machine("cheaper", 1, price), b.cluster("east", b.pool(), b.pool("cheaper"))
    assert len(running(SMALL, EAST, b.deployment()).then(cheaper, now=LATER).plan.written) == moves


def test_nothing_moves_from_an_unknown_price_to_a_known_one():
    before = running(b.inference_class("unpriced"), b.cluster("east", b.pool("unpriced")), b.deployment())
    both = b.cluster("east", b.pool("unpriced"), b.reserved_first())
    assert before.then(SMALL, both, now=LATER).plan.written == {}
    assert len(before.then(SMALL, both, b.reservation(), now=LATER).plan.written) == 1


def test_nothing_moves_onto_a_block_that_it_would_soon_leave():
    block = b.reservation(block=True, endTime=b.stamp(minutes=95))
    assert running(SMALL, EAST, b.deployment()).then(block, now=LATER).plan.written == {}


@pytest.mark.parametrize("key", ["earmark.dev/do-not-disrupt", "karpenter.sh/do-not-disrupt"])
def test_do_not_disrupt_holds_a_replica_and_calls_its_move_off(key):
    before, marked = running(SMALL, EAST, b.deployment()), b.deployment()
    marked["metadata"]["annotations"] = {key: "true"}
    assert before.then(marked, b.reservation(), now=LATER).seats == before.seats
    assert before.then(with_status(before, doNotDisrupt=True), b.reservation(), now=LATER).seats == before.seats
    assert before.then(b.reservation(), now=LATER).then(marked, now=LATER).seats == before.seats


@pytest.mark.parametrize(("start", "allowed", "moves"), [(WEST, 0, 0), (WEST, 2, 2), (EAST, 0, 0), (EAST, 1, 4)])
def test_a_pod_disruption_budget_limits_what_leaves_its_cluster(start, allowed, moves):
    before = running(SMALL, start, b.deployment(replicas=4), settings=Settings(budget=1))
    moving = before.then(
        with_status(before, disruptionBudgets={"pdb": allowed}), EAST, b.reservation(count=4), now=LATER
    )
    assert (len(moving.plan.written), moving.then(now=LATER).plan.written) == (moves, {})


def test_a_rented_node_that_landed_in_an_open_reservation_is_not_replaced():
    before = running(SMALL, EAST, b.deployment())
    group = before.given["NodeGroup", None, before.plan.groups[0].name]
    group["status"]["nodes"][0]["reservationID"] = b.reservation_id("bought")
    after = before.then(group, b.reservation(available=1, used=1), now=LATER)
    assert (after.seats, after.cost, after.report["reservations"][0]["used"]) == (before.seats, 0, 1)
