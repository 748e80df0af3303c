"""Savings respect guarantees, borrowers end with even shares, and GPUs that are no longer lent are left."""

from collections import Counter

import pytest

from earmark.planner.refusals import Reason
from earmark.planner.settings import Settings
from tests import builders as b
from tests.planner import blocks
from tests.planner.live_fleet import LiveFleet
from tests.planner.planning import Planned

DO_NOT_DISRUPT = {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}


def platform(gpus=1, reserved=8, most=40, **quota):
    """A reservation of this many GPUs, all of them guaranteed to a team that runs nothing."""
    nodes = [*b.machine(gpus=gpus, price=gpus), b.cluster("east", b.reserved_first(most=most))]
    return [*nodes, b.reservation(count=reserved // gpus), b.quota("owner", {"bought": reserved}, **quota)]


def team(name, replicas, **options):
    return b.deployment(name, replicas, namespace=name, **options)


def reserved(plan):
    """The GPUs that each namespace holds in reservations."""
    held = Counter()
    for node in plan.nodes:
        for replica in node.replicas if node.reservation else ():
            held[replica.namespace] += plan.state.usage.gpus_on(node, replica)
    return held


def one_after_another(*changes, settings=None):
    fleet = LiveFleet(settings=settings)
    for change in changes:
        fleet.apply(change).settle()
    return fleet


def moves_until_still(fleet, days=0):
    """Count the replicas that go, by team and reason. Every deployment must serve in full throughout.

    Replicas that have moved as often as one day allows may take this many more `days`.
    """
    gone, serving = Counter(), Counter(replica.deployment for replica in fleet.last.replicas if replica.ready)
    for _ in range(200):
        fleet.plan()
        plan = fleet.last
        gone.update((replica.namespace, why.reason) for replica, why in plan.removed.items())
        ready = Counter(replica.deployment for replica in plan.replicas if replica.ready)
        assert all(ready[key[1]] >= min(serving[key[1]], own.wanted) for key, own in plan.deployments.items())
        fleet.carry_out().wait(minutes=6)
        if not (plan.written or plan.removed):
            if (days := days - 1) < 0:
                break
            fleet.wait(days=1)
    fleet.wait(days=2).plan()
    assert (fleet.last.written, fleet.last.removed) == ({}, {})
    return gone


@pytest.mark.parametrize("gpus", [1, 2, 4, 8])
def test_a_late_borrower_gets_half_in_a_what_if(gpus):
    result = Planned(platform(gpus), team("early", 8)).then(team("late", 8))
    assert (reserved(result.plan), result.cost) == ({"early": 4, "late": 4}, 8)
    again = result.then()
    assert (again.plan.written, again.plan.removed) == ({}, {})


@pytest.mark.parametrize("settings", [None, Settings(budget=0.5), Settings(settling_time=Settings().settling_time * 0)])
@pytest.mark.parametrize("gpus", [1, 2, 4, 8])
def test_a_late_borrower_gets_half_live_and_then_nothing_moves(gpus, settings):
    fleet = one_after_another([platform(gpus), team("early", 8)], settings=settings)
    gone = moves_until_still(fleet.apply(team("late", 8)))
    assert (reserved(fleet.last), fleet.last.added_hourly_cost) == ({"early": 4, "late": 4}, 8)
    assert {key: count for key, count in gone.items() if key[0] == "early"} == {("early", Reason.FAIR_SHARE): 4}


@pytest.mark.parametrize(("early", "late", "shares"), [(8, 2, (6, 2)), (8, 5, (4, 4)), (12, 4, (4, 4)), (9, 9, (4, 4))])
def test_shares_even_out_on_rented_nodes_that_are_part_empty_or_mixed(early, late, shares):
    fleet = one_after_another([platform(8), team("early", early)], team("late", late))
    assert reserved(fleet.last) == {"early": shares[0], "late": shares[1]}
    assert fleet.last.added_hourly_cost == 8 * -((8 - early - late) // 8)


def test_three_teams_end_within_one_gpu_of_each_other():
    fleet = one_after_another([platform(), team("a", 8)], team("b", 8), team("c", 8))
    assert sorted(reserved(fleet.last).values()) == [2, 3, 3]


def test_a_giver_never_ends_with_less_than_the_taker():
    fleet = one_after_another([platform(8), team("early", 1, gpus=8)], team("late", 8))
    assert reserved(fleet.last) == {"early": 8}


def test_the_namespaces_of_one_quota_borrow_as_one_team():
    both = b.quota("both", namespaces=["a", "b"])
    fleet = one_after_another([platform(), both, team("a", 8)], team("b", 8), team("c", 8))
    assert reserved(fleet.last)["c"] == 4


def test_shares_are_compared_across_reservations_of_one_type():
    owner = b.quota("owner", {"bought": 4, "second": 4})
    documents = platform(reserved=4), b.reservation("second", 4), owner
    fleet = one_after_another([documents, team("a", 4)], team("b", 4))
    assert not moves_until_still(fleet.apply(team("a", 8), team("b", 8)))


def test_a_reservation_without_a_guarantee_stays_with_the_first_to_come():
    fleet = one_after_another([platform()[:-1], b.quota("late"), team("early", 8)], team("late", 8))
    assert reserved(fleet.last) == {"early": 8}


@pytest.mark.parametrize(
    "early",
    [
        team("early", 8, capacity="RequireReserved"),
        [team("early", 8), b.quota("early", limits={"hourlyCost": "0"})],
        [team("early", 8), b.quota("early", {"bought": 8})],
        b.with_pod(team("early", 8), **DO_NOT_DISRUPT),
    ],
)
def test_nothing_is_given_by_a_team_that_cannot_move_or_is_guaranteed_its_room(early):
    fleet = one_after_another([platform(), early])
    assert not moves_until_still(fleet.apply(team("late", 8)))


def test_a_giver_rents_only_up_to_its_limit_and_another_gives_the_rest():
    limited = b.quota("a", limits={"hourlyCost": "1"})
    fleet = one_after_another([platform(reserved=12), limited, team("a", 6), team("b", 6)], team("c", 8))
    assert (reserved(fleet.last)["a"], sorted(reserved(fleet.last).values())) == (5, [3, 4, 5])


def cheap_and_dear():
    """Work that asks for little memory can rent at a quarter of the price."""
    return b.machine("tiny", price=0.25, memory="8Gi"), b.cluster("east", b.reserved_first(most=40), b.pool("tiny"))


def test_fairness_never_adds_to_the_cost():
    fleet = one_after_another([platform(), cheap_and_dear(), team("dear", 8, memory="20Gi")])
    assert not moves_until_still(fleet.apply(team("cheap", 8)))
    assert fleet.last.added_hourly_cost == 2


@pytest.mark.parametrize("live", [False, True])
def test_gpus_that_fall_idle_go_to_those_that_have_borrowed_least(live):
    before = Planned(platform(reserved=12), team("owner", 9), team("a", 12), live=live).then(started=True)
    before = before.then(team("b", 8), team("c", 8), save=False).then(started=True, save=False)
    after = before.then(team("owner", 0), save=False)
    steps = list(after.until_quiet())[1:]
    assert sorted(reserved(steps[-1].plan).values()) == [4, 4, 4]
    assert {why.reason for step in steps for why in step.plan.removed.values()} == {Reason.CHEAPER_ELSEWHERE}


def test_a_saving_takes_only_what_a_team_borrows():
    cheap = b.quota("owner", {"bought": 5}), team("owner", 8)
    fleet = one_after_another([platform(), cheap_and_dear(), cheap])
    gone = moves_until_still(fleet.apply(team("dear", 8, memory="20Gi")))
    assert reserved(fleet.last) == {"owner": 5, "dear": 3}
    assert gone == {("owner", Reason.MAKING_ROOM): 3, ("dear", Reason.CHEAPER_ELSEWHERE): 3}


@pytest.mark.parametrize("dear", ["first-by-name", "the-last-by-name"])
def test_a_teams_dear_work_takes_its_guarantee_from_its_cheap_work(dear):
    fleet = one_after_another([platform(reserved=4), cheap_and_dear(), team("owner", 4)])
    fleet.apply(team("other", 2, memory="20Gi"), b.deployment(dear, 3, "owner", memory="20Gi"))
    gone = moves_until_still(fleet)
    assert (reserved(fleet.last), fleet.last.added_hourly_cost) == ({"owner": 4}, 2.75)
    assert gone.total() == 6


def test_borrowers_even_out_beside_gpus_that_are_not_lent():
    kept = b.quota("owner", {"bought": 4}, lend=False)
    fleet = one_after_another([platform(reserved=12), kept, team("early", 8)], team("late", 8))
    assert reserved(fleet.last) == {"early": 4, "late": 4}


def test_the_fewest_borrowers_leave_gpus_that_are_no_longer_lent():
    fleet = one_after_another([platform(8), team("small", 4), team("large", 1, gpus=4)])
    gone = moves_until_still(fleet.apply(b.quota("owner", {"bought": 4}, lend=False)))
    assert gone[("large", Reason.NOT_LENT)] == 1 == sum(n for key, n in gone.items() if key[1] is Reason.NOT_LENT)
    assert reserved(fleet.last).total() == 4


def test_those_that_borrow_most_leave_first_in_a_what_if():
    before = Planned(platform(), team("a", 6), team("b", 2))
    after = before.then(b.quota("owner", {"bought": 4}, lend=False))
    assert (reserved(after.plan), len(after.plan.removed)) == ({"a": 2, "b": 2}, 4)


@pytest.mark.parametrize(
    "borrower", [team("a", 8, capacity="RequireReserved"), b.with_pod(team("a", 8), **DO_NOT_DISRUPT)]
)
def test_a_borrower_that_cannot_move_stays_on_gpus_that_are_no_longer_lent(borrower):
    fleet = one_after_another([platform(), borrower])
    assert not moves_until_still(fleet.apply(platform(lend=False)[-1]))


def test_a_giver_does_not_take_back_what_it_frees_beside_gpus_that_are_not_lent():
    kept, fixed = b.quota("owner", {"bought": 2}, lend=False), team("fixed", 8, capacity="RequireReserved")
    fleet = one_after_another([platform(reserved=14), kept, fixed], team("early", 8), settings=Settings(budget=0.5))
    assert moves_until_still(fleet.apply(team("late", 5))).total() == 4
    assert reserved(fleet.last) == {"fixed": 8, "early": 2, "late": 2}


def test_nothing_returns_to_a_guarantee_while_its_team_is_making_room_there():
    fleet = one_after_another(
        [platform(reserved=4), cheap_and_dear(), team("owner", 3)], team("other", 1, memory="20Gi")
    )
    fleet.apply(b.quota("owner", {"bought": 3}), b.deployment("dear", 1, "owner", memory="20Gi")).plan(save=False)
    fleet.carry_out().wait(minutes=6).plan()
    assert [new.move.reason for new in fleet.last.written] == ["MakingRoom"]
    fleet.wait(minutes=1).plan()
    assert not fleet.last.written


def test_a_replica_that_cannot_rent_gets_the_rest_of_a_guarantee_before_rented_work_returns():
    documents = platform(4, reserved=4)[:-1], b.quota("owner", {"bought": 3}), team("owner", 6)
    waiting = b.deployment("large", 2, "owner", gpus=2, capacity="RequireReserved")
    fleet = one_after_another(documents, waiting)
    assert (moves_until_still(fleet), fleet.last.unplaced) == ({}, {})


def test_new_replicas_share_several_reservations_as_one():
    others = [b.reservation(name, 3) for name in ("second", "third", "fourth")]
    owner = b.quota("owner", dict.fromkeys(("bought", "second", "third", "fourth"), 3))
    result = Planned(platform(reserved=3), others, owner, team("a", 12), team("b", 12), live=True)
    assert reserved(result.plan) == {"a": 6, "b": 6}


@pytest.mark.parametrize(("owner", "home"), [("other", "ending"), ("team", "lasting")])
def test_a_replica_moves_early_to_its_next_block_unless_that_is_guaranteed_to_the_waiting_team(owner, home):
    ending, lasting = blocks.block("ending", -1, 48), blocks.block("lasting", -1, 400)
    before = Planned(blocks.MACHINES, blocks.EAST, ending, blocks.BIG)
    size = before.plan.deployments["team", "big"].demand.devices
    waiting = b.deployment("waiting", size // 8, "other", gpus=8, memory="80Gi", priority=1000)
    quota = b.quota(owner, {"lasting" if owner == "other" else "ending": size})
    result = before.then(lasting, waiting, quota)
    assert (result.where("reservation", "big"), result.unplaced) == ({home: 1}, {})
    assert not result.then().plan.written
