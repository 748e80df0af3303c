"""Where new replicas go under guarantees, limits and ceilings."""

import pytest

from earmark.planner.disruption.clearing import Clearing
from earmark.planner.disruption.in_the_way import InTheWay
from tests import builders as b
from tests.planner.live_fleet import LiveFleet, gpu_pods
from tests.planner.planning import Planned


def fleet(reserved=8, most=50, gpus=1, price=1):
    pool = b.reserved_first(most=most)
    return [b.machine(gpus=gpus, price=price), b.cluster("east", pool), b.reservation(count=reserved)]


def model(team, replicas, name=None, **options):
    return b.deployment(name or team, replicas, namespace=team, **options)


def reserved(planned, deployment):
    return planned.where("capacityType", deployment)["reserved"]


def test_an_owner_gets_its_guarantee_before_a_higher_priority():
    planned = Planned(fleet(), b.quota("a", {"bought": 6}), model("a", 6), model("b", 8, priority=1000))
    assert (reserved(planned, "a"), reserved(planned, "b"), planned.cost) == (6, 2, 6)


@pytest.mark.parametrize("capacity", ["Any", "RequireReserved"])
def test_borrowers_share_idle_gpus_equally_however_many_deployments_they_have(capacity):
    of_b = [model("b", 4, f"b{number}", capacity=capacity) for number in range(4)]
    planned = Planned(fleet(9), b.quota("a", {"bought": 9}), model("a", 1), of_b, model("c", 9, capacity=capacity))
    assert reserved(planned, "c") == 4
    assert planned.where("capacityType")["reserved"] == 9


def test_a_borrower_that_asks_for_little_leaves_the_rest_to_others():
    planned = Planned(fleet(), b.quota("a", {"bought": 8}), model("b", 1), model("c", 20))
    assert (reserved(planned, "b"), reserved(planned, "c")) == (1, 7)


def test_gpus_that_are_not_lent_stay_idle():
    quota = b.quota("a", {"bought": 6}, lend=False)
    planned = Planned(fleet(), quota, model("a", 1), model("b", 8, capacity="RequireReserved"))
    assert (reserved(planned, "b"), planned.unplaced) == (2, {"b": 6})
    assert "guaranteed and not lent" in planned.reasons["b"]


def test_a_limit_on_gpus_counts_reserved_and_rented_and_serves_the_higher_priority_first():
    models = [model("a", 8, "low"), model("a", 8, "high", priority=1)]
    planned = Planned(fleet(), b.quota("a", limits={"gpus": 10}), models)
    assert planned.unplaced == {"low": 6}
    assert "allows 10 GPUs and the team holds 10; raise limits.gpus to 16" in planned.reasons["low"]


def test_a_deployment_that_fits_nowhere_does_not_use_up_the_limit():
    models = [model("a", 4, "low"), model("a", 4, "high", priority=1, capacity="RequireReserved")]
    planned = Planned(fleet(reserved=1), b.quota("a", limits={"gpus": 4}), models)
    assert planned.unplaced == {"high": 3, "low": 1}


def test_a_cost_limit_bounds_the_share_of_rented_nodes_and_leaves_reserved_room_open():
    planned = Planned(fleet(1, gpus=8, price=16), b.quota("a", limits={"hourlyCost": "7"}), model("a", 20))
    assert planned.where("capacityType") == {"reserved": 8, "on-demand": 3}
    assert "allows $7.00 an hour and the team rents for $6.00; raise limits.hourlyCost to 8.00" in planned.reasons["a"]


def test_a_team_that_may_not_rent_gets_the_reservation_before_one_that_may():
    planned = Planned(fleet(4), b.quota("z", limits={"hourlyCost": "0"}), model("a", 4), model("z", 4))
    assert (reserved(planned, "z"), planned.unplaced) == (4, {})


def test_an_unknown_price_is_refused_under_a_cost_limit():
    planned = Planned(
        b.inference_class(), b.cluster("east", b.pool()), b.quota("a", limits={"hourlyCost": "999"}), model("a", 1)
    )
    assert "price unknown under a cost limit" in planned.reasons["a"]


def test_a_priority_above_the_ceiling_counts_as_the_ceiling():
    models = [model("a", 2, priority=1000), model("b", 2, priority=50)]
    assert Planned(fleet(2, most=2), b.quota("a", maxPriority=10), models).unplaced == {"a": 2}


def test_a_second_quota_is_no_way_round_a_limit():
    quotas = [b.quota("a", limits={"gpus": 9}), b.quota("department", namespaces=["a", "b"], limits={"gpus": 3})]
    assert sum(Planned(fleet(), quotas, model("a", 4), model("b", 4)).unplaced.values()) == 5


def test_a_lowered_limit_stops_nothing():
    live = LiveFleet(fleet(2), model("a", 4))
    live.settle()
    result = live.apply(b.quota("a", limits={"gpus": 1, "hourlyCost": "0"})).plan()
    assert (len(result["replicas"]), result["removed"], result["unplaced"]) == (4, [], [])


@pytest.mark.parametrize("limits", [{"gpus": 3}, {"hourlyCost": "3"}])
def test_a_team_at_its_limit_still_rolls_out_with_the_new_replica_first(limits):
    asked = 10 if "gpus" in limits else 3
    live = LiveFleet(fleet(0), b.quota("a", limits=limits), model("a", asked))
    live.settle()
    live.apply(model("a", asked, image="engine:2"))
    for _ in range(8):
        live.plan()
        assert sum("status" in replica for replica in live.all("ModelReplica")) == 3
        assert len(live.all("ModelReplica")) <= 4
        live.carry_out()
    assert [replica.revision for replica in live.last.replicas] == [live.last.deployments["a", "a"].demand.revision] * 3


@pytest.mark.parametrize("guarantees", [[], [b.quota("quiet", {"bought": 1})]])
def test_deployments_that_together_exceed_a_cost_limit_get_the_reservation_without_a_search(guarantees):
    models = [model("a", 8), *(model("z", 2, f"z{number}") for number in range(4))]
    planned = Planned(fleet(6), guarantees, b.quota("z", limits={"hourlyCost": "2"}), models, live=True, save=False)
    assert (planned.unplaced, planned.cost) == ({}, 10)


@pytest.mark.parametrize(("large", "clusters"), [(0, 2), (2, 1)])
def test_an_owner_spreads_over_a_reservations_nodes_only_if_nobody_needs_them_whole(large, clusters):
    west, models = b.cluster("west", b.reserved_first()), [model("a", 2), model("b", large, gpus=8)]
    planned = Planned(fleet(2, gpus=8), west, b.quota("a", {"bought": 8}), models, live=True, save=False)
    assert (len(planned.where("cluster", "a")), planned.cost) == (clusters, large // 2)


def test_a_large_new_fleet_leaves_the_search_for_a_team_at_its_cost_limit_to_the_next_plan(monkeypatch):
    searches, take_room = [], Clearing.take_room
    monkeypatch.setattr(Clearing, "take_room", lambda *given: searches.append(given) or take_room(*given))
    limited = [fleet(2, most=200, gpus=8), b.quota("z", limits={"hourlyCost": "0"}), model("z", 3, gpus=8)]
    assert (Planned(limited, model("a", 1000)).unplaced, searches) == ({"z": 1}, [])
    assert Planned(limited, model("a", 10)).unplaced == {"z": 1}
    assert searches


@pytest.mark.parametrize(("asking", "reason"), [(model("z", 2), "MakingRoom"), (model("owner", 1), "Displaced")])
def test_a_team_at_its_cost_limit_gets_room_without_weighing_every_reserved_node(monkeypatch, asking, reason):
    quotas = [b.quota("owner", {"bought": 1}), b.quota("z", limits={"hourlyCost": "0"})]
    live = LiveFleet(fleet(1, most=500), quotas, model("z", 1))
    live.settle()
    live.apply([b.reservation(f"r{number}", 20) for number in range(20)], model("a", 400))
    live.settle()
    weighed, eviction = set(), InTheWay._eviction
    monkeypatch.setattr(InTheWay, "_eviction", lambda *given: weighed.add(given[1]) or eviction(*given))
    live.apply(asking)
    live.plan()
    assert [(new.namespace, new.move.reason) for new in live.last.written] == [("a", reason)]
    assert len(weighed) < 200


def test_a_teams_rented_backfill_gives_its_cost_limit_up_to_its_model():
    live = LiveFleet(fleet(0), b.quota("team", limits={"hourlyCost": "2"}), gpu_pods(2, 1, priority=-10))
    live.settle()
    result = live.apply(model("team", 1)).settle()
    assert (len(result["replicas"]), [each.get("kind") for each in result["unplaced"]]) == (1, ["Pod"])
