"""Pods of a negative priority get the reserved GPUs that models leave idle, and nothing makes way for them."""

import pytest

from tests import builders as b
from tests.planner.live_fleet import LiveFleet
from tests.planner.planning import Planned
from tests.planner.team_pods import BOTH, MACHINES, backfill, held, jobs, refusals, slots


def settled(*documents):
    fleet = LiveFleet(*documents)
    fleet.settle()
    return fleet


@pytest.mark.parametrize("quotas", [[], b.quota(guaranteed={"bought": 16})], ids=["no quota", "lent"])
def test_backfill_fills_idle_gpus_never_rents_and_says_what_it_waits_for(quotas):
    result = Planned(BOTH, slots(2), quotas, b.deployment(replicas=5), backfill(20))
    ((_, message),) = refusals(result.plan)
    assert (held(result.plan), result.cost, len(result.plan.replicas)) == ({"batch": 11}, 0, 5)
    assert message.startswith("It is backfill, so it waits for reserved GPUs to fall idle.")
    assert "reservation full (bought has 0 of 2 nodes free" in message


def test_backfill_without_the_node_selector_rents_for_the_rest():
    assert Planned(BOTH, slots(), backfill(10, rents=True)).cost == 2


def test_a_ceiling_below_zero_makes_all_of_a_teams_pods_backfill():
    fleet = LiveFleet(BOTH, slots(), b.quota("batch", maxPriority=-1), jobs(8, team="batch", rents=False))
    fleet.plan()
    assert fleet.apply(b.deployment(replicas=3)).plan()["addedHourlyCost"] == 0
    assert held(fleet.last) == {"batch": 5}


def test_a_node_that_starts_for_backfill_is_kept_until_a_model_wants_it():
    fleet = LiveFleet(BOTH, slots(2), backfill(12))
    first = fleet.plan()
    again = fleet.launch().plan()
    assert ([node["name"] for node in again["nodes"]], again["pods"]) == (
        [node["name"] for node in first["nodes"]],
        first["pods"],
    )
    assert fleet.apply(b.deployment(gpus=8)).plan()["addedHourlyCost"] == 0
    assert (held(fleet.last), len(fleet.last.replicas)) == ({"batch": 8}, 1)


def test_a_rented_replica_gets_a_new_slot_before_backfill_that_waits():
    fleet = settled(BOTH, b.deployment(gpus=8), backfill(3))
    assert fleet.apply(slots()).settle()["addedHourlyCost"] == 0
    assert (held(fleet.last), fleet.last.evicted) == ({}, {})


@pytest.mark.parametrize(
    ("needs", "pods", "spares"), [(1, backfill(5), 10), (0, backfill(2, 8), 0), (1, backfill(1, 8), 7)]
)
def test_backfill_outranks_spares_even_on_a_node_that_only_they_hold(needs, pods, spares):
    fleet = settled(BOTH, slots(2), b.autoscaled(most=16, needs=needs))
    assert len(fleet.last.replicas) == 16
    nodes = {node.name for node in fleet.last.nodes}
    fleet.apply(pods).plan(save=False)
    assert (held(fleet.last), len(fleet.last.spares)) == ({"batch": len(pods)}, spares)
    assert ({node.name for node in fleet.last.nodes}, fleet.settle()["addedHourlyCost"]) == (nodes, 0)
    assert (held(fleet.last), len(fleet.last.spares)) == ({"batch": len(pods)}, spares)


@pytest.mark.parametrize("holder", [b.deployment(), jobs(1)], ids=["replica", "pod"])
@pytest.mark.parametrize(("rents", "cost"), [(False, 0), (True, 8)])
def test_no_work_is_moved_out_of_a_slot_for_backfill(holder, rents, cost):
    fleet = settled(BOTH, slots(), holder)
    assert fleet.apply(backfill(1, 8, rents=rents)).settle()["addedHourlyCost"] == cost
    assert "batch" not in held(fleet.last, reserved=True)


def test_no_replica_is_moved_aside_for_backfill_whose_reservation_ends():
    fleet = settled(BOTH, slots(), b.deployment(), backfill(1, 8))
    fleet.apply(slots(name="block", block=True, endTime=b.stamp(hours=4))).settle()
    assert held(fleet.last) == {"batch": 1}
    fleet.now = b.NOW
    assert fleet.wait(minutes=190).plan()["addedHourlyCost"] == 0
    assert not fleet.emptying()


def test_backfill_does_not_keep_other_pods_on_a_reservation_that_ends():
    fleet = settled(BOTH, slots(block=True, endTime=b.stamp(hours=3)), backfill(1), jobs(1))
    fleet.now = b.NOW
    fleet.wait(minutes=125).plan()
    assert held(fleet.last, reserved=False) == {"team": 1}


def test_pending_backfill_does_not_take_the_limit_that_is_being_freed_for_a_model():
    fleet = settled(BOTH, b.quota(limits={"gpus": 8}), backfill(4, team="team", rents=True))
    fleet.apply(b.deployment(gpus=8), backfill(4, team="team", name="more", rents=True)).plan()
    assert "more" not in held(fleet.last)
    fleet.carry_out().settle()
    assert (len(fleet.last.replicas), held(fleet.last)) == (1, {})


def test_a_pod_that_has_to_move_gets_a_free_slot_before_backfill():
    fleet = settled(BOTH, slots(name="block", block=True, endTime=b.stamp(hours=3)), jobs(1, 8))
    fleet.now = b.NOW
    fleet.wait(minutes=125).apply(slots(), backfill(1, 8)).plan()
    assert held(fleet.last, reserved=True) == {"team": 1}


def test_backfill_uses_a_reservation_that_is_kept_for_replicas_and_gives_it_up_in_time():
    cluster = b.cluster("east", b.reserved_first("big"))
    ending = slots(name="block", block=True, endTime=b.stamp(hours=30))
    fleet = settled(MACHINES, cluster, ending, b.deployment(gpus=8, capacity="RequireReserved"))
    fleet.apply(slots(), backfill(2)).settle()
    assert held(fleet.last) == {"batch": 2}
    fleet.now = b.NOW
    fleet.wait(hours=28)
    for _ in range(15):
        fleet.plan()
        assert any(replica.ready for replica in fleet.last.replicas)
        fleet.carry_out().wait(minutes=6)
    assert [node.reservation for node in fleet.last.nodes if node.replicas] == [b.reservation_id("bought")]
