"""Ordinary pods under their teams' limits, guarantees and ceilings."""

import pytest

from earmark.api.reasons import ConditionReason
from earmark.planner.settings import Settings
from tests import builders as b
from tests.planner.live_fleet import LiveFleet, gpu_pods
from tests.planner.planning import Planned
from tests.planner.team_pods import BIG_ONLY, BOTH, MACHINES, held, jobs, refusals, slots

CPU_ONLY = b.sized("little", 2, 8, price=0.1), b.sized("large", 16, 64, price=0.8), b.cluster("east", b.choosing())
WEST = {"modelplane.ai/cluster": "west"}


def limited(name="team", **limits):
    return b.quota(name, limits=limits)


def planned(*documents):
    result = Planned(*documents)
    assert result.errors == []
    return result.plan


def steady(fleet):
    """Plan twice with nothing carried out, and return the second plan, which must be the same as the first."""
    first = fleet.plan()
    again = fleet.plan()
    assert (again["nodes"], again["pods"]) == (first["nodes"], first["pods"])
    return fleet.last


# Limits


@pytest.mark.parametrize("pods", [jobs(5, 2), gpu_pods(5, 2, "team")], ids=["resource", "claim"])
def test_a_gpu_limit_refuses_the_pods_beyond_it_and_says_what_would_help(pods):
    plan = planned(BIG_ONLY, slots(), limited(gpus=7), pods, jobs(1, team="other"))
    ((reason, message),) = refusals(plan)
    assert (held(plan), reason) == ({"team": 3, "other": 1}, ConditionReason.QUOTA_LIMIT_REACHED)
    assert "quota team allows 7 GPUs and the team holds 6; raise limits.gpus to 8" in message
    assert "other" not in message.replace("other work", "")


def test_a_limit_goes_to_the_highest_priority_and_what_is_left_to_pods_that_fit():
    pods = jobs(4, 1, name="low"), jobs(2, 4, name="high", priority=5), jobs(1, 16, name="huge", priority=9)
    assert held(planned(BOTH, limited(gpus=6), pods)) == {"high": 1, "low": 2}


def test_a_limit_goes_by_priority_across_clusters():
    west = b.cluster("west", b.pool("small"))
    pods = jobs(2, name="low"), jobs(2, name="high", priority=5, labels=WEST)
    assert held(planned(BOTH, west, limited(gpus=3), pods)) == {"high": 2, "low": 1}


def test_replicas_and_all_of_a_quotas_namespaces_count_against_its_limit():
    quota = b.quota(namespaces=["team", "lab"], limits={"gpus": 5})
    plan = planned(BOTH, quota, b.deployment(replicas=2), jobs(2), jobs(2, team="lab"), b.pods(1, "cpu"))
    assert held(plan)["team"] + held(plan)["lab"] == 3


def test_reserved_room_is_still_used_at_the_cost_limit():
    plan = planned(BOTH, slots(), limited(hourlyCost="2.5"), jobs(12))
    ((_, message),) = refusals(plan)
    assert (held(plan, reserved=True), plan.added_hourly_cost) == ({"team": 8}, 2)
    assert "allows $2.50 an hour and the team rents for $2.00; raise limits.hourlyCost to 3.00" in message


def test_a_team_that_may_not_rent_gets_the_reservation_before_one_that_may():
    plan = planned(BOTH, slots(), limited(hourlyCost="0"), jobs(9), jobs(1, 8, "other"))
    assert (held(plan, reserved=True), held(plan, reserved=False)) == ({"team": 8}, {"other": 1})


def test_pods_without_gpus_are_charged_for_their_nodes():
    plan = planned(CPU_ONLY, limited(hourlyCost="0.35"), b.pods(20, "team", cpu="900m"))
    assert (held(plan), plan.added_hourly_cost) == ({"team": 6}, pytest.approx(0.3))


def test_a_dearer_node_is_not_rented_to_make_a_teams_share_smaller():
    plan = planned(BOTH, b.instance_type("small", 1.5), limited(hourlyCost="1.2"), jobs(1))
    assert (held(plan), plan.added_hourly_cost) == ({}, 0)


def test_an_unknown_price_is_refused_under_a_cost_limit():
    plan = planned(b.inference_class(), b.cluster("east", b.pool()), limited(hourlyCost="100"), jobs(1))
    ((_, message),) = refusals(plan)
    assert (plan.nodes, "an InstanceType can state the price" in message) == ([], True)


def test_a_spread_is_kept_among_the_pods_that_a_limit_allows():
    cluster = b.cluster("east", b.pool("small", zones=[f"us-east-1{zone}" for zone in "abc"]))
    for limits in ({"gpus": 4}, {"hourlyCost": "4"}):
        result = Planned(MACHINES, cluster, limited(**limits), jobs(9, labels={"app": "a"}, **b.spread("a")))
        zones = result.hosts("zone")
        assert (zones.total(), max(zones.values()) - min(zones.values()) <= 1) == (4, True)


def test_a_node_that_is_starting_is_given_up_when_the_limit_is_lowered_and_one_that_runs_is_not():
    fleet = LiveFleet(BOTH, limited(gpus=3), jobs(5))
    assert len(steady(fleet).nodes) == 3
    assert len(steady(fleet.apply(limited(gpus=2))).nodes) == 2
    assert len(steady(fleet.carry_out().apply(limited(gpus=0))).nodes) == 2


def test_a_teams_spare_replicas_take_none_of_its_limit_from_its_pods():
    spares = b.autoscaled(least=1, most=8, needs=1)
    fleet = LiveFleet(BOTH, slots(), limited(gpus=8), spares)
    fleet.settle()
    assert len(fleet.last.spares) == 7
    assert held(steady(fleet.apply(jobs(3)))) == {"team": 3}


# Guarantees


def test_gpus_that_are_not_lent_stay_idle():
    owner = b.quota("owner", {"bought": 6}, lend=False)
    plan = planned(BIG_ONLY, slots(), owner, jobs(4, rents=False), jobs(1, team="owner"))
    ((_, message),) = refusals(plan)
    assert held(plan) == {"team": 2, "owner": 1}
    assert "guaranteed and not lent" in message
    assert "owner" not in message


def test_a_ceiling_lowers_a_pods_priority():
    pods = jobs(1, 8, "greedy", rents=False, priority=1000), jobs(1, 8, rents=False, priority=10)
    assert held(planned(BIG_ONLY, slots(), pods)) == {"greedy": 1}
    assert held(planned(BIG_ONLY, slots(), pods, b.quota("greedy", maxPriority=5))) == {"team": 1}


def test_an_owner_gets_its_guarantee_before_pods_of_any_priority_and_no_more():
    pods = jobs(8, team="owner"), jobs(8, rents=False, priority=100)
    plan = planned(BOTH, slots(), b.quota("owner", {"bought": 3}), pods)
    assert held(plan, reserved=True) == {"owner": 3, "team": 5}


def test_an_owner_takes_the_starting_node_that_was_meant_for_a_borrower():
    fleet = LiveFleet(BIG_ONLY, slots(), b.quota("owner", {"bought": 8}), jobs(1, 8))
    fleet.plan()
    assert held(steady(fleet.apply(jobs(1, 8, "owner"))), reserved=True) == {"owner": 1}


def test_an_owners_guarantee_does_not_spend_its_limit_on_a_lower_priority():
    quota = b.quota(guaranteed={"bought": 2}, limits={"gpus": 2})
    rented = jobs(2, name="high", priority=5, nodeSelector={"karpenter.sh/capacity-type": "on-demand"})
    assert held(planned(BOTH, slots(), quota, rented, jobs(2, name="low"))) == {"high": 2}


@pytest.mark.parametrize("rents", [True, False])
def test_idle_gpus_are_shared_evenly_among_equals(rents):
    pods = jobs(30, 1, "a", rents=rents), jobs(30, 2, "b", rents=rents), jobs(4, 1, "c", rents=rents)
    plan = planned(BOTH, slots(3), b.quota("owner", {"bought": 24}), pods)
    assert held(plan, reserved=True) == {"a": 10, "b": 5, "c": 4}


def test_priority_and_then_what_a_team_has_borrowed_decide_who_borrows():
    fleet = LiveFleet(BIG_ONLY, slots(2), b.quota("owner", {"bought": 16}), jobs(6, 1, "a", "early", rents=False))
    fleet.settle()
    fleet.apply(jobs(9, 1, "a", rents=False), jobs(9, 1, "b", rents=False), jobs(2, 1, "c", rents=False, priority=1))
    assert held(steady(fleet)) == {"early": 6, "c": 2, "a": 1, "b": 7}


def test_fairness_adds_no_cost():
    plan = planned(BOTH, slots(), b.quota("owner", {"bought": 8}), jobs(1, 1, "a"), jobs(2, 4, "b"))
    assert plan.added_hourly_cost == 1


# Moves


@pytest.mark.parametrize("limits", [{"gpus": 2}, {"hourlyCost": "2"}, {"gpus": 1, "hourlyCost": "1"}])
def test_a_team_at_or_over_its_limit_still_moves_into_a_reservation(limits):
    fleet = LiveFleet(BOTH, jobs(2))
    fleet.settle()
    assert fleet.apply(limited(**limits), slots()).settle()["addedHourlyCost"] == 0


def test_teams_that_can_afford_a_node_only_together_move_together():
    pods = [b.pods(1, team, cpu="900m", namespace=team) for team in "ab"]
    fleet = LiveFleet(CPU_ONLY, pods, settings=Settings(min_saving=0))
    fleet.settle()
    fleet.apply(limited("a", hourlyCost="0.05"), limited("b", hourlyCost="0.05"), b.sized("new", 2, 8, price=0.06))
    assert fleet.settle()["addedHourlyCost"] == 0.06


def test_a_limit_does_not_keep_a_node_whose_pool_is_gone():
    fleet = LiveFleet(MACHINES, b.cluster("east", b.pool("small")), limited(gpus=1, hourlyCost="1"), jobs(1))
    fleet.settle()
    fleet.apply(b.machine("dear", 1, price=3), b.cluster("east", b.pool("dear")))
    assert fleet.settle()["addedHourlyCost"] == 3


def test_a_pod_that_may_not_rent_does_not_keep_its_neighbours_on_a_reservation_that_ends():
    ending = slots(block=True, endTime=b.stamp(hours=3))
    fleet = LiveFleet(BOTH, ending, limited(hourlyCost="0"), jobs(1), jobs(1, team="other"))
    assert fleet.settle()["addedHourlyCost"] == 0
    plan = steady(fleet.wait(minutes=125))
    ((_, message),) = refusals(plan)
    assert (held(plan, reserved=False), held(plan, reserved=True)) == ({"other": 1}, {})
    assert message.startswith("Its node has to go.")
    assert "raise limits.hourlyCost to 1.00" in message


def test_a_pod_that_is_left_on_such_a_node_still_counts():
    fleet = LiveFleet(BOTH, slots(block=True, endTime=b.stamp(hours=3)), jobs(1, 4), jobs(1, team="other"))
    fleet.settle()
    fleet.wait(minutes=125).apply(limited(gpus=4, hourlyCost="2"), jobs(1, name="new"))
    assert held(steady(fleet)) == {"other": 1}


@pytest.mark.parametrize(
    ("quota", "reserved"), [(b.quota("owner", {"bought": 1}), "owner"), (b.quota("owner"), "team")]
)
@pytest.mark.parametrize("rents", [True, False])
def test_a_slot_is_not_vacated_for_another_team_if_a_guarantee_covers_its_pods(quota, reserved, rents):
    fleet = LiveFleet(BOTH, slots(), quota, jobs(1, team="owner"))
    fleet.settle()
    fleet.apply(jobs(1, 8, rents=rents)).settle()
    assert held(fleet.last, reserved=True) == {reserved: 1}


def test_a_slot_is_vacated_for_the_owners_own_dearer_pod():
    fleet = LiveFleet(BOTH, slots(), b.quota(guaranteed={"bought": 8}), jobs(1, name="small"))
    fleet.settle()
    assert fleet.apply(jobs(1, 8)).settle()["addedHourlyCost"] == 1


@pytest.mark.parametrize("holder", [b.deployment(namespace="other"), jobs(1, team="other")], ids=["replica", "pod"])
@pytest.mark.parametrize(
    ("quota", "cost"),
    [(limited(gpus=8), 1), (limited(gpus=7), 0), (b.quota("owner", {"bought": 4}, lend=False), 0)],
    ids=["allowed", "over its limit", "not lent"],
)
def test_nothing_is_displaced_for_a_pod_that_its_quota_refuses(holder, quota, cost):
    fleet = LiveFleet(BOTH, slots(), quota, holder)
    fleet.settle()
    assert fleet.apply(jobs(1, 8, rents=False)).settle()["addedHourlyCost"] == cost
