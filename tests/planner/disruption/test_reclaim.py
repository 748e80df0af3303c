"""Taking back lent GPUs, evicting backfill, and preemption by priority."""

from collections import Counter
from datetime import timedelta

import pytest

from earmark.planner.refusals import Reason
from earmark.planner.timeline import play
from tests import builders as b
from tests.planner.live_fleet import LiveFleet, gpu_pods
from tests.planner.planning import Planned
from tests.planner.test_quota_placing import fleet, model

NEVER_RENT = {"nodeSelector": {"karpenter.sh/capacity-type": "reserved"}}
PREEMPTS = {"preemptionPolicy": "PreemptLowerPriority"}


def marked(deployment):
    return deployment | {"metadata": deployment["metadata"] | {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}}


def running(*documents, **options):
    live = LiveFleet(*documents, **options)
    live.settle()
    return live


def where(result):
    """Replicas, counted by deployment and capacity type."""
    nodes = {node["name"]: node["capacityType"] for node in result["nodes"]}
    return Counter((each["deployment"], nodes[each["pods"][0]["node"]]) for each in result["replicas"])


def serving(live, namespace):
    return sum(each["metadata"]["namespace"] == namespace and "status" in each for each in live.all("ModelReplica"))


def evictions(live):
    return [eviction for group in live.last.groups for eviction in group.evictions]


def test_the_borrower_moves_first_and_the_owner_waits_for_it():
    live = running(fleet(4), b.quota("owner", {"bought": 4}), model("owner", 1), model("guest", 3))
    result = live.apply(model("owner", 3)).plan(save=False)
    assert where(result) == {("owner", "reserved"): 1, ("guest", "reserved"): 3, ("guest", "on-demand"): 2}
    assert not result["removed"]
    assert "GPUs being freed for it (by " in result["unplaced"][0]["reason"]
    assert "guest" not in result["unplaced"][0]["reason"]
    assert where(live.wait(minutes=1).plan()) == where(result)
    result = live.carry_out().plan(save=False)
    assert where(result) == {("owner", "reserved"): 3, ("guest", "reserved"): 1, ("guest", "on-demand"): 2}
    assert (serving(live, "guest"), evictions(live)) == (3, [])
    assert where(live.settle()) == where(result)


def test_a_what_if_shows_where_taking_back_ends():
    planned = Planned(fleet(4), b.quota("owner", {"bought": 4}), model("guest", 4)).then(model("owner", 3))
    assert where(planned.report) == {("owner", "reserved"): 3, ("guest", "reserved"): 1, ("guest", "on-demand"): 3}
    assert {why.reason for why in planned.plan.removed.values()} == {Reason.RECLAIMED}


def test_an_owner_takes_no_more_than_its_guarantee():
    live = running(fleet(4), b.quota("owner", {"bought": 2}), b.quota("guest", {"bought": 2}), model("guest", 4))
    found = where(live.apply(model("owner", 4)).settle())
    assert (found["owner", "reserved"], found["guest", "reserved"]) == (2, 2)


def test_a_borrower_that_can_move_goes_before_one_that_would_be_stopped():
    guests = model("a", 1, capacity="RequireReserved", priority=-5), model("b", 1, priority=5)
    live = running(fleet(2), b.quota("owner", {"bought": 2}), guests)
    assert where(live.apply(model("owner", 1)).settle()) == {
        ("owner", "reserved"): 1,
        ("a", "reserved"): 1,
        ("b", "on-demand"): 1,
    }


def test_a_borrower_that_fits_nowhere_is_stopped_at_once_whatever_its_priority():
    guest = model("guest", 2, capacity="RequireReserved", priority=1000, **PREEMPTS)
    live = running(fleet(2), b.quota("owner", {"bought": 2}), guest)
    result = live.apply(model("owner", 1)).plan(save=False)
    assert where(result) == {("owner", "reserved"): 1, ("guest", "reserved"): 1}
    assert where(live.settle()) == where(result)


def test_the_team_that_borrows_most_gives_back_first():
    live = running(fleet(1, gpus=8), b.quota("owner", {"bought": 8}), model("a", 2), model("z", 6))
    found = where(live.apply(model("owner", 4)).settle())
    assert (found["a", "reserved"], found["z", "reserved"]) == (2, 2)


@pytest.mark.parametrize(("needed", "moved"), [(1, {"small": 1}), (4, {"large": 1})])
def test_the_fewest_and_cheapest_victims_are_chosen(needed, moved):
    guests = model("guest", 4, "small"), model("guest", 1, "large", gpus=4)
    live = running(fleet(1, gpus=8), b.quota("owner", {"bought": 8}), guests)
    result = live.apply(model("owner", needed)).plan()
    assert {name: count for (name, kind), count in where(result).items() if kind == "on-demand"} == moved


def test_a_gang_gets_whole_nodes_back():
    live = running(fleet(3, gpus=8), b.quota("owner", {"bought": 16}), model("guest", 20))
    result = live.apply(model("owner", 1, gpus=8, pods=2, capacity="RequireReserved")).settle()
    assert where(result) == {("owner", "reserved"): 1, ("guest", "reserved"): 8, ("guest", "on-demand"): 12}


def test_a_borrower_whose_replacement_never_serves_is_stopped_at_the_deadline():
    live = running(fleet(1), b.quota("owner", {"bought": 1}, reclaimWithin="10m"), model("guest", 1))
    live.apply(model("owner", 1)).plan()
    deadline = live.now + timedelta(minutes=10)
    assert not live.launch().wait(minutes=9).plan()["removed"]
    assert ([eviction.deadline for eviction in evictions(live)], live.last.evictions_due_at) == ([deadline], deadline)
    assert where(live.wait(minutes=1).plan()) == {("owner", "reserved"): 1, ("guest", "on-demand"): 1}


def test_the_deadline_is_dropped_when_the_owner_no_longer_asks():
    live = running(fleet(1), b.quota("owner", {"bought": 1}), marked(model("guest", 1)))
    live.apply(model("owner", 1, capacity="RequireReserved")).plan()
    assert evictions(live)
    result = live.apply(model("owner", 0)).wait(hours=1).plan()
    assert (where(result), evictions(live)) == ({("guest", "reserved"): 1}, [])


def test_a_marked_borrower_moves_late_while_the_owner_rents_and_neither_goes_down():
    live = running(fleet(1), b.quota("owner", {"bought": 1}), marked(model("guest", 1)))
    live.apply(model("owner", 1))
    asked_at, moved_at = live.now, None
    while live.now < asked_at + timedelta(minutes=30):
        result = live.plan()
        moved_at = moved_at or (live.now if where(result)["guest", "on-demand"] else None)
        live.carry_out().wait(minutes=2)
        assert min(serving(live, "owner"), serving(live, "guest")) >= 1
    assert moved_at == asked_at + timedelta(minutes=10)
    assert where(result) == {("owner", "reserved"): 1, ("guest", "on-demand"): 1}


def test_a_marked_borrower_that_fits_nowhere_runs_until_the_deadline():
    guest = marked(model("guest", 1, capacity="RequireReserved"))
    live = running(fleet(1), b.quota("owner", {"bought": 1}), guest)
    live.apply(model("owner", 1, capacity="RequireReserved")).plan()
    steps = [step for _, step in play(live.last.snapshot, live.now, live.now + timedelta(hours=2)) if step.removed]
    assert [step.plan.now - live.now for step in steps] == [timedelta(minutes=30)]
    assert [replica.namespace for replica in steps[0].plan.replicas] == ["owner"]


def test_an_unmarked_borrower_goes_before_a_marked_one():
    live = running(fleet(2), b.quota("owner", {"bought": 2}), marked(model("a", 1)), model("b", 1))
    assert where(live.apply(model("owner", 1)).plan())["b", "on-demand"] == 1


def test_a_borrower_cannot_hide_behind_a_rollout_that_never_ends():
    live = running(fleet(1), b.quota("owner", {"bought": 1}), model("guest", 1))
    live.apply(model("guest", 1, image="broken")).plan()
    live.launch().apply(model("owner", 1, capacity="RequireReserved")).plan()
    assert where(live.launch().wait(minutes=30).plan())["owner", "reserved"] == 1


def test_an_owner_that_rents_gets_its_gpus_when_its_quota_is_made():
    live = running(fleet(2), model("guest", 2))
    live.apply(model("owner", 2)).settle()
    live.apply(b.quota("owner", {"bought": 2}))
    for _ in range(4):
        result = live.plan()
        assert min(serving(live, "owner"), serving(live, "guest")) >= 2
        live.carry_out()
    assert where(result) == {("owner", "reserved"): 2, ("guest", "on-demand"): 2}


def test_an_owner_that_cannot_rent_takes_gpus_back_for_a_rollout():
    owner = {"capacity": "RequireReserved"}
    live = running(fleet(2), b.quota("owner", {"bought": 2}), model("owner", 1, **owner), model("guest", 1))
    live.apply(model("owner", 1, image="engine:2", **owner))
    for _ in range(4):
        live.plan()
        assert serving(live, "owner") >= 1
        live.carry_out()
    assert not live.last.deployments["owner", "owner"].outdated


def test_another_owner_is_moved_only_within_the_reservation_to_free_a_whole_node():
    quotas = b.quota("a", {"bought": 8}), b.quota("owner", {"bought": 8})
    live = running(fleet(2, gpus=8), quotas, model("a", 1, "first", gpus=4), model("guest", 1, gpus=4))
    live.apply(model("a", 1, "second", gpus=4)).settle()
    live.apply(model("guest", 0)).settle()
    result = live.apply(model("owner", 1, gpus=8)).settle()
    assert where(result) == {(name, "reserved"): 1 for name in ("first", "second", "owner")}


def test_owners_of_an_overcommitted_reservation_do_not_displace_each_other():
    live = running(fleet(2), b.quota("a", {"bought": 2}), b.quota("b", {"bought": 2}), model("a", 2))
    result = live.apply(model("b", 2, capacity="RequireReserved", priority=9, **PREEMPTS)).settle()
    assert where(result) == {("a", "reserved"): 2}


def test_an_owners_pod_takes_gpus_back():
    live = running(fleet(2), b.quota("owner", {"bought": 2}), model("guest", 2))
    result = live.apply(gpu_pods(1, 1, namespace="owner")).settle()
    assert where(result) == {("guest", "reserved"): 1, ("guest", "on-demand"): 1}
    assert [node.is_rented for node in live.last.nodes if node.pods] == [False]


def test_a_borrowing_pod_is_evicted_once_its_next_node_is_ready():
    live = running(fleet(1), b.quota("owner", {"bought": 1}), gpu_pods(1, 1))
    result = live.apply(model("owner", 1)).plan()
    assert ([eviction.is_due for eviction in evictions(live)], len(result["pods"])) == ([None], 1)
    assert live.launch().plan()["nodes"] == result["nodes"]
    assert [eviction.is_due for eviction in evictions(live)] == [True]
    assert where(live.carry_out().settle()) == {("owner", "reserved"): 1}


def test_backfill_gives_way_to_a_model_and_returns():
    live = running(fleet(1, gpus=8), gpu_pods(8, 1, priority=-10, **NEVER_RENT))
    result = live.apply(model("team", 1, gpus=2)).plan(save=False)
    assert ([eviction.is_due for eviction in evictions(live)], result["replicas"]) == ([True, True], [])
    result = live.carry_out().settle()
    assert (where(result), len(result["unplaced"]), result["addedHourlyCost"]) == ({("team", "reserved"): 1}, 2, 0)
    assert not live.apply(model("team", 0, gpus=2)).settle()["unplaced"]


def test_a_node_that_is_freed_for_a_gang_stays_empty_until_its_other_node_is():
    backfill = {"priority": -10} | NEVER_RENT
    slow = gpu_pods(1, 1, "slow", annotations={"karpenter.sh/do-not-disrupt": "true"}, **backfill)
    live = running(fleet(2), b.quota("owner", {"bought": 2}), gpu_pods(1, 1, "quick", **backfill), slow)
    nodes = live.apply(model("owner", 1, pods=2, capacity="RequireReserved")).plan()["nodes"]
    for _ in range(2):
        result = live.carry_out().wait(minutes=1).plan()
        assert ([node["name"] for node in result["nodes"]], result["pods"]) == ([node["name"] for node in nodes], [])
        assert [eviction.name for eviction in evictions(live)] == ["slow-0"]
    assert where(live.wait(minutes=30).settle()) == {("owner", "reserved"): 1}


def test_a_what_if_evicts_backfill_and_rents_for_it_if_it_may():
    first = Planned(fleet(1), gpu_pods(1, 1, priority=-10))
    planned = first.then(list(first.bound()), model("team", 1))
    assert (where(planned.report), planned.hosts("capacityType")) == ({("team", "reserved"): 1}, {"on-demand": 1})


@pytest.mark.parametrize(("of_pod", "of_model"), [(0, 100), (-10, -10)])
def test_a_model_evicts_no_pod_but_backfill_of_a_lower_priority(of_pod, of_model):
    live = running(fleet(1), gpu_pods(1, 1, priority=of_pod, **NEVER_RENT))
    assert where(live.apply(model("team", 1, priority=of_model)).settle()) == {("team", "on-demand"): 1}


def test_backfill_within_its_guarantee_stays():
    live = running(fleet(1), b.quota("team", {"bought": 1}), gpu_pods(1, 1, priority=-10, **NEVER_RENT))
    assert where(live.apply(model("other", 1)).settle()) == {("other", "on-demand"): 1}


def test_a_rented_replica_takes_the_gpus_of_backfill():
    live = running(fleet(1), model("team", 1, "first"))
    live.apply(model("team", 1, "second")).settle()
    live.apply(model("team", 0, "first"), gpu_pods(1, 1, priority=-10, **NEVER_RENT)).plan(save=False)
    assert where(live.carry_out().settle()) == {("second", "reserved"): 1}


def test_a_teams_backfill_does_not_use_up_its_limit():
    live = running(fleet(4), b.quota("team", limits={"gpus": 2}), gpu_pods(2, 1, priority=-10, **NEVER_RENT))
    live.apply(model("team", 1))
    for _ in range(2):
        assert (live.plan()["replicas"], len(evictions(live))) == ([], 1)
    result = live.carry_out().settle()
    assert (where(result), [each["kind"] for each in result["unplaced"]]) == ({("team", "reserved"): 1}, ["Pod"])


@pytest.mark.parametrize(
    ("options", "winner"),
    [({"priority": 1}, "low"), ({"priority": 0} | PREEMPTS, "low"), ({"priority": 1} | PREEMPTS, "high")],
)
def test_only_a_deployment_that_asks_preempts_and_only_a_lower_priority(options, winner):
    live = running(fleet(1, most=1), model("a", 1, "low", **PREEMPTS))
    assert where(live.apply(model("b", 1, "high", **options)).settle()) == {(winner, "reserved"): 1}


def test_preemption_moves_what_it_can_and_stops_the_lowest():
    others = (
        model("a", 1, "flexible", priority=-9),
        [model("a", 1, f"p{n}", priority=n, capacity="RequireReserved") for n in (1, 2)],
    )
    live = running(fleet(3), others)
    result = live.apply(model("b", 2, "high", priority=5, capacity="RequireReserved", **PREEMPTS)).settle()
    assert where(result) == {("high", "reserved"): 2, ("p2", "reserved"): 1, ("flexible", "on-demand"): 1}


def test_preemption_respects_do_not_disrupt_and_the_ceiling():
    high = model("b", 1, "high", priority=100, **PREEMPTS)
    assert "high" not in str(where(running(fleet(1, most=1), marked(model("a", 1))).apply(high).settle()))
    capped = running(fleet(1, most=1), b.quota("b", maxPriority=0), model("a", 1))
    assert where(capped.apply(high).settle()) == {("a", "reserved"): 1}


def test_preemption_makes_room_within_the_teams_own_limit():
    live = running(fleet(4), b.quota("a", limits={"gpus": 3}), model("a", 3, "low"), model("b", 1, priority=-1))
    result = live.apply(model("a", 2, "high", priority=1, **PREEMPTS)).settle()
    assert where(result) == {("high", "reserved"): 2, ("low", "reserved"): 1, ("b", "reserved"): 1}


def test_rented_nodes_that_fill_the_pool_do_not_keep_an_owner_from_its_slots():
    live = running(fleet(2, most=2), b.quota("owner", {"bought": 2}, lend=False), model("guest", 2))
    assert where(live.apply(model("owner", 1)).settle()) == {("owner", "reserved"): 1, ("guest", "on-demand"): 1}


def test_a_borrowing_gang_does_not_wait_for_the_node_that_it_holds_itself():
    live = running(fleet(3, gpus=8), b.quota("owner", {"bought": 24}), model("guest", 1, gpus=8, pods=2))
    result = live.apply(model("owner", 2, gpus=8)).plan()
    assert where(result) == {("owner", "reserved"): 1, ("guest", "reserved"): 1, ("guest", "on-demand"): 1}
    live = running(fleet(4, gpus=8), b.quota("owner", {"bought": 32}), model("guest", 2, gpus=8, pods=2))
    assert where(live.apply(model("owner", 3, gpus=8)).plan())["guest", "on-demand"] == 2


def test_a_borrower_does_not_wait_for_the_room_that_another_is_leaving():
    guests = model("a", 1, gpus=8), model("b", 4, gpus=2)
    live = running(fleet(2, gpus=8), b.quota("owner", {"bought": 16}), guests)
    live.apply(model("owner", 2, gpus=6)).plan()
    leaving = [old.name for deployment in live.last.deployments.values() for old in deployment.leaving]
    assert sorted(leaving) == sorted(eviction.name for eviction in evictions(live))


@pytest.mark.parametrize(("first", "later"), [("a", "z"), ("z", "a")])
def test_gpus_that_were_freed_for_one_owner_do_not_go_to_one_that_asked_later(first, later):
    live = running(fleet(2), b.quota(first, {"bought": 1}), b.quota(later, {"bought": 1}), model("guest", 2))
    live.apply(model(first, 1, "first")).plan()
    assert [eviction.quota for eviction in evictions(live)] == [first]
    result = live.carry_out().wait(minutes=10).apply(model(later, 1, "asks-later", priority=1)).plan()
    assert (where(result)["first", "reserved"], [each["name"] for each in result["unplaced"]]) == (1, ["asks-later"])


def test_a_guarantee_for_one_engine_does_not_let_a_replica_keep_what_its_other_has_borrowed():
    guest = model("guest", 1, engines=[b.engine("prefill"), b.engine("decode")])
    live = running(fleet(1), b.reservation("other", 1), b.quota("guest", {"other": 1}), guest)
    result = live.apply(b.quota("owner", {"bought": 1}), model("owner", 1, capacity="RequireReserved")).settle()
    assert (where(result)["owner", "reserved"], result["unplaced"]) == (1, [])


@pytest.mark.parametrize(("options", "cost"), [(NEVER_RENT, 0), ({}, 1)])
def test_backfill_that_may_not_rent_is_evicted_when_its_reservation_lapses(options, cost):
    supply = b.machine(), b.cluster("east", b.reserved_first()), b.reservation(count=1, endTime=b.stamp(hours=2))
    live = running(supply, gpu_pods(1, 1, priority=-10, **options))
    assert live.wait(hours=3).settle()["addedHourlyCost"] == cost
    assert Planned(live.dump(), live.all("ResourceClaimTemplate"), live.all("Pod"), now=live.now).cost == cost


def test_a_borrowing_pod_without_an_owner_is_evicted_at_once_but_after_one_that_has():
    template, bare = gpu_pods(1, 1, "bare", **NEVER_RENT)
    bare["metadata"]["ownerReferences"] = []
    live = running(fleet(2), b.quota("owner", {"bought": 2}), template, bare, gpu_pods(1, 1, "owned", **NEVER_RENT))
    for replicas, names in ((1, ["owned-0"]), (2, ["bare-0", "owned-0"])):
        live.apply(model("owner", replicas)).plan()
        assert sorted(eviction.name for eviction in evictions(live) if eviction.is_due) == names
