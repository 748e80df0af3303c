"""The fleet's money at one moment, and over time."""

import json
from datetime import timedelta

import pytest

from earmark.accounting import usage
from earmark.accounting.fleet_view import FleetView
from earmark.accounting.overview import overview
from earmark.api.kinds import parse
from earmark.errors import EarmarkError
from earmark.files.documents import Document
from earmark.files.what_if import what_if
from earmark.planner.settings import Settings
from tests import builders as b

BIG = [b.machine("big", gpus=8, price=40), b.cluster("east", b.reserved_first("big"))]


def planned(*documents):
    result = what_if([Document("test", list(b.flattened(documents)))], b.NOW, Settings())
    assert result.given.errors == []
    return overview(parse(FleetView, json.loads(json.dumps(result.report()))))


def later(hours):
    return b.NOW + timedelta(hours=hours)


def test_idle_is_empty_slots_and_unclaimed_gpus_but_not_what_others_hold():
    found = planned(BIG, b.reservation(count=4, of="big", available=3), b.deployment(replicas=5, gpus=2))
    (reservation,) = found["reservations"]
    assert (reservation["usedGpus"], reservation["idleGpus"], found["idleHourlyCost"]) == (10, 14, 70)


def test_two_objects_for_one_reservation_count_once_and_one_to_come_is_not_idle():
    alias = b.reservation(of="big") | {"metadata": {"name": "alias"}}
    coming = b.reservation("coming", of="big", state="Scheduled", startTime=b.stamp(days=1))
    assert planned(BIG, b.reservation(of="big"), alias, coming)["idleHourlyCost"] == 80


def test_rent_is_shared_out_by_gpus():
    found = planned(BIG, b.deployment(gpus=4, namespace="a"), b.deployment(gpus=2, namespace="b"))
    assert found["onDemandHourlyCost"] == 40
    assert {each["name"]: each["rentedHourlyCost"] for each in found["namespaces"]} == {"a": 20, "b": 10}


def test_totals_follow_the_rates_and_stop_when_the_reservation_ends():
    bought = b.reservation(of="big", endTime=b.stamp(hours=10))
    idle, busy = (usage.rates_of(planned(BIG, bought, b.deployment(replicas=n, gpus=8))) for n in (0, 3))
    first = usage.advanced(None, idle, b.NOW)
    assert usage.advanced(first, idle, later(1)) is first, "nothing to write"
    stored = usage.usage_in({"data": usage.advanced(first, busy, later(2)).as_data()})
    assert usage.advanced(stored, busy, later(3)) is stored
    totals = usage.totals_of(stored, later(12))
    assert (totals["idleCost"], totals["onDemandCost"]) == (2 * 80, 10 * 40)
    assert [totals["reservations"][0][each] for each in ("idleGpuHours", "usedGpuHours")] == [2 * 16, 8 * 16]


def test_any_number_of_namespaces_fit_and_none_of_their_cost_is_lost():
    meter = usage.Meter(rates=dict.fromkeys(usage.QUANTITIES["namespaces"], 1 / 3))
    rates = {"namespaces": {f"{n:063}": meter for n in range(6000)}}
    stored = usage.advanced(usage.advanced(None, rates, b.NOW), {"namespaces": {}}, later(3))
    assert len(str(stored.as_data())) < 2**19
    assert sum(each["rentedCost"] for each in usage.totals_of(stored, later(9))["namespaces"]) == pytest.approx(6000)


def test_totals_from_a_later_version_are_not_overwritten():
    with pytest.raises(EarmarkError, match="later version"):
        usage.usage_in({"data": {"usage.json": '{"formatVersion": 2}'}})
