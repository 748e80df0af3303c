"""Spare replicas under quotas."""

from collections import Counter

from earmark.planner.output.quotas import quota_statuses
from tests import builders as b
from tests.planner.planning import Planned
from tests.planner.test_spares import names, needed, platform, settled, spares


def scaled(name, **options):
    return b.autoscaled(name, namespace=name, **options)


def test_spares_count_towards_the_limit_on_gpus_and_give_way_to_needed_replicas():
    fleet = settled(platform(8), b.quota(limits={"gpus": 5}), b.autoscaled(least=1))
    assert (needed(result := fleet.plan()), spares(result)) == ({"model": 1}, {"model": 4})
    result = fleet.apply(b.deployment("fixed", 3)).plan()
    assert (needed(result), spares(result)) == ({"model": 1, "fixed": 3}, {"model": 1})


def test_a_lowered_limit_stops_spares_and_says_so():
    fleet = settled(platform(), b.quota(), b.autoscaled(least=2))
    result = fleet.apply(b.quota(limits={"gpus": 1})).plan()
    assert (needed(result), spares(result)) == ({"model": 2}, {})
    assert all("limits.gpus" in why.detail for why in fleet.last.removed.values())


def test_a_team_at_its_limit_leaves_the_room_to_others():
    result = Planned(platform(8), b.quota("a", limits={"gpus": 1}), scaled("a"), scaled("b"))
    assert spares(result.report) == {"a": 1, "b": 7}


def test_a_teams_deployments_share_its_limit():
    fleet = settled(platform(8), b.quota(limits={"gpus": 4}), b.autoscaled("first"))
    assert spares(fleet.apply(b.autoscaled("second")).settle()) == {"first": 2, "second": 2}


def test_spares_stay_off_gpus_that_are_not_lent_and_leave_them():
    fleet = settled(platform(8), b.quota("owner", {"bought": 6}), b.autoscaled())
    assert spares(fleet.plan()) == {"model": 8}
    assert spares(fleet.apply(b.quota("owner", {"bought": 6}, lend=False)).plan()) == {"model": 2}
    assert spares(fleet.settle()) == {"model": 2}
    assert spares(fleet.apply(scaled("owner", most=6)).settle()) == {"model": 2, "owner": 6}


def test_spares_cost_nothing_but_are_promoted_only_within_the_limit_on_cost():
    documents = platform(0, gpus=4), b.quota(limits={"hourlyCost": "0.5"})
    fleet = settled(documents, b.autoscaled(least=1))
    before = fleet.plan()
    assert spares(before) == {"model": 3}
    for _ in range(2):
        result = fleet.apply(b.autoscaled(least=4)).plan()
        assert (needed(result), names(result)) == ({"model": 2}, names(before))
        assert [status.hourly_cost for status in quota_statuses(fleet.last).values()] == ["0.50"]
        assert [(entry.replicas, entry.reason) for entry in fleet.last.unplaced.values()] == [(2, "QuotaLimitReached")]


def test_a_team_that_may_not_rent_gets_no_spare_on_a_rented_node():
    never = b.quota("a", limits={"hourlyCost": "0"})
    assert spares(Planned(platform(0, gpus=4), never, b.deployment(), scaled("a")).report) == {}


def test_an_owners_spares_get_its_guarantee_before_those_of_a_busier_team():
    documents = platform(12, most=12), b.quota("owner", {"bought": 6}), scaled("busy", least=5, most=20)
    assert spares(Planned(documents, scaled("owner")).report) == {"owner": 6, "busy": 1}
    fleet = settled(documents)
    assert spares(fleet.apply(scaled("owner")).settle()) == {"owner": 6, "busy": 1}


def test_new_work_takes_the_room_of_spares_that_borrow():
    fleet = settled(platform(8), b.quota("owner", {"bought": 4}), scaled("owner"), scaled("other", least=2))
    fleet.apply(b.deployment("third", 2, "third")).plan()
    assert Counter(replica.namespace for replica in fleet.last.removed) == {"other": 2}


def test_an_owners_spares_take_nothing_back_from_needed_replicas():
    fleet = settled(platform(), b.quota("owner", {"bought": 4}), b.deployment(replicas=3))
    before = names(fleet.plan())
    result = fleet.apply(scaled("owner")).settle()
    assert (spares(result), before <= names(result)) == ({"owner": 1}, True)
