"""A CapacityQuota's status follows the plan, and never causes one."""

import pytest

from earmark.api.capacity_quota import CapacityQuota
from earmark.api.kinds import Unreadable
from earmark.controllers.capacity.quotas import CapacityQuotas
from earmark.controllers.planning.plans import Planning
from earmark.controllers.reporting.metrics import metrics
from earmark.kube import objects
from earmark.kube.errors import ApiError
from tests import builders as b

FLEET = b.machine(), b.cluster("east", b.reserved_first()), b.reservation(count=3)
QUOTAS = b.quota("owner", {"bought": 2}), b.quota("team", limits={"gpus": 8, "hourlyCost": "5"})


@pytest.fixture(autouse=True)
async def lent(world):
    """The team runs four replicas: three in the reservation, of which two are on the owner's GPUs."""
    world.sold["reservations"] = [b.purchase(count=3)]
    await world.start(FLEET, QUOTAS, b.deployment(replicas=4))


async def report(world):
    await world.plan()
    await world.reconcile(CapacityQuotas)


async def status(world, name):
    found = (await world.get(CapacityQuota, name))["status"]
    return found | {"conditions": {each["type"]: each["reason"] for each in found["conditions"]}}


def gauge(world, name, *, leads=True):
    (family,) = (one for one in metrics(world.context, (), leads=leads) if one.name == f"earmark_quota_{name}")
    return {tuple(sample.labels.values()): sample.value for sample in family.samples}


async def test_each_team_sees_its_own_figures_and_no_other_teams_name(world):
    await report(world)
    owner, team = await status(world, "owner"), await status(world, "team")
    figures = "guaranteed", "used", "borrowed", "lent", "rented", "hourlyCost"
    assert [owner[name] for name in figures] == [2, 0, 0, 2, 0, "0.00"]
    assert [team[name] for name in figures] == [0, 4, 3, 0, 1, "1.00"]
    assert owner["conditions"]["Ready"] == team["conditions"]["Ready"] == "Available"
    assert "owner" not in str(team)
    assert gauge(world, "lent_gpus") == {("owner",): 2, ("team",): 0}
    assert gauge(world, "limit_dollars_per_hour") == {("team",): 5}
    assert gauge(world, "lent_gpus", leads=False) == {}


async def test_a_status_is_written_only_when_it_changes_and_wants_no_plan(world):
    await world.plan()
    await world.sync()
    inputs = world.controller(Planning)._inputs()
    await world.reconcile(CapacityQuotas)
    await world.sync()
    assert world.controller(Planning)._inputs() == inputs
    world.writes.clear()
    world.clock.advance(seconds=10)
    await report(world)
    assert world.writes == []


@pytest.mark.parametrize("change", ["spec", "deletion"])
async def test_a_change_of_a_quota_wants_a_plan_at_once(world, change):
    await report(world)
    await (world.apply(b.quota("owner", {"bought": 1})) if change == "spec" else world.delete(CapacityQuota, "owner"))
    await world.sync()
    assert world.controller(Planning)._urgent_plan_wanted


async def test_a_new_spec_is_not_described_by_the_plan_of_the_old_one(world):
    await report(world)
    await world.apply(b.quota("owner", {"bought": 9}))
    await world.reconcile(CapacityQuotas)
    assert (await world.condition(CapacityQuota, "owner"))["observedGeneration"] == 1
    await report(world)
    ready = await world.condition(CapacityQuota, "owner")
    assert (ready["status"], ready["reason"], ready["observedGeneration"]) == ("False", "Overcommitted", 2)
    assert ("owner", "GuaranteesMet", "Overcommitted") in gauge(world, "problem")


async def test_a_notice_leaves_a_quota_ready(world):
    await world.apply(b.quota("twice", namespaces=["team"]))
    await report(world)
    assert (await world.condition(CapacityQuota, "team", "NamespacesExclusive"))["status"] == "False"
    assert (await world.condition(CapacityQuota, "team"))["status"] == "True"


async def test_a_write_that_fails_holds_up_no_other_quota(world):
    await world.plan()
    world.fails = lambda method, path: "/owner/" in path
    with pytest.raises(ApiError):
        await world.reconcile(CapacityQuotas)
    assert (await status(world, "team"))["used"] == 4


async def test_a_quota_that_cannot_be_read_loses_its_figures(world, monkeypatch):
    await report(world)
    parse_stored = objects.parse_stored

    def of_a_later_release(kind, document):
        is_later = document["metadata"]["name"] == "owner"
        return parse_stored(kind, document | ({"spec": {"namespaces": ["owner"], "weight": 2}} if is_later else {}))

    monkeypatch.setattr(objects, "parse_stored", of_a_later_release)
    await world.restart()
    await report(world)
    assert isinstance(world.store.stored(CapacityQuota, "owner"), Unreadable)
    assert await status(world, "owner") == {"conditions": {"Ready": "Invalid"}}
