"""Spare replicas are neither used nor idle, cost what idle GPUs do, and are charged to nobody."""

import csv
import io
import json

import pytest

from earmark.accounting import usage
from earmark.api.providers import CLOUD_OWNER_TAG
from earmark.cli import report
from tests import builders as b
from tests.accounting.test_usage import BIG, later, planned
from tests.audit.accounts import audited, aws, ec2, gce_reservation, odcr, vm
from tests.driving import as_list, earmark


def fleet(spare, most=6):
    """Two of three reserved nodes with 8 GPUs each. One replica of 2 GPUs is needed, and the others are spares."""
    model = b.autoscaled(least=1, most=most, gpus=2, autoscaling={"spare": spare})
    return BIG, b.reservation(count=3, of="big"), model


def split(row, unit):
    return [row[f"{use}{unit}"] for use in ("used", "spare", "empty" if unit == "Slots" else "idle")]


def test_spares_change_neither_what_is_used_nor_the_idle_cost():
    without, found = planned(fleet("None")), planned(fleet("PaidFor"))
    (before,), (row,) = without["reservations"], found["reservations"]
    assert (split(before, "Gpus"), split(row, "Gpus")) == ([2, 0, 22], [2, 10, 12])
    assert (split(before, "Slots"), split(row, "Slots")) == ([1, 0, 2], [1, 1, 1])
    assert split(row, "Nodes") == [0.25, 1.25, 1.5]
    assert (without["idleHourlyCost"], found["idleHourlyCost"], found["spareHourlyCost"]) == (110, 110, 50)
    assert found["namespaces"] == [without["namespaces"][0] | {"spareGpus": 10}]
    assert [(model["replicas"], model["spare"]) for model in found["models"]] == [(1, 5)]


def test_a_spare_on_a_rented_node_pays_none_of_its_rent():
    found = planned(BIG, b.deployment(gpus=4, namespace="a"), b.autoscaled(least=1, gpus=1, namespace="b"))
    shares = {
        row["name"]: (row["rentedHourlyCost"], row["rentedGpus"], row["spareGpus"]) for row in found["namespaces"]
    }
    assert (found["onDemandHourlyCost"], shares) == (40, {"a": (20, 4, 0), "b": (5, 1, 3)})


def test_a_reservation_of_unknown_price_that_is_full_of_spares_is_not_free():
    platform = b.inference_class(), b.cluster("east", b.strict("bought")), b.reservation()
    found = planned(platform, b.autoscaled(least=1))
    assert (found["reservations"][0]["idleHourlyCost"], found["unpricedReservations"]) == (None, 1)
    assert usage.rates_of(found)["reservations"]["bought"].rates["unpricedNodeHours"] == 1


@pytest.fixture
def totals():
    """One hour from before there were spares, and then two hours with them."""
    before = usage.advanced(None, usage.rates_of(planned(fleet("None"))), b.NOW)
    assert "spare" not in str(before.as_data())
    stored = usage.advanced(before, usage.rates_of(planned(fleet("PaidFor"))), later(1))
    assert stored.format_version == 1
    return {"simulated": False} | usage.totals_of(usage.usage_in({"data": stored.as_data()}), later(3))


def test_the_totals_add_up_to_what_was_paid_for(totals):
    assert split(totals["reservations"][0], "GpuHours") == [6, 20, 46]
    assert (totals["idleCost"], totals["spareCost"]) == (330, 100)


def test_the_report_shows_spares_and_keeps_the_order_of_its_csv(totals, capsys):
    report._print_text(totals)
    text = capsys.readouterr().out
    assert "bought 6.00 20.00 46.00 8% $330.00" in " ".join(text.split())
    assert "did not need: $100.00" in text
    report._print_csv(totals)
    headings = next(csv.reader(io.StringIO(capsys.readouterr().out)))
    assert headings[-4:] == ["spotCost", "spareGpuHours", "spareNodeHours", "spareCost"]


def test_a_plan_does_not_show_spare_slots_as_used():
    text = earmark("plan", "-f", "-", input=as_list(fleet("PaidFor"))).stdout
    assert "USED SPARE ENDS NOTE bought big us-east-1a 1 of 3 1 " in " ".join(text.split())


def test_an_audit_counts_the_spare_slots_of_a_dump(tmp_path):
    cloud_id, tags = b.reservation_id("bought"), [{"Key": CLOUD_OWNER_TAG, "Value": "uid"}]
    machines = [ec2(f"i-{index}", CapacityReservationId=cloud_id, Tags=tags) for index in range(3)]
    reservations, instances = aws([odcr(cloud_id, free=1, total=4)], machines)
    (tmp_path / "account.json").write_text(json.dumps(reservations | instances))
    (tmp_path / "fleet.json").write_text(as_list(b.reservation(count=4, available=1, used=1, spare=2)))
    words = "audit", "-f", tmp_path, "--price", "p5.48xlarge=10"
    found = json.loads(earmark(*words, "-o", "json").stdout)
    assert [(finding["kind"], finding["slots"]) for finding in found["findings"]] == [("Idle", 1), ("Spare", 2)]
    assert (found["idleSlots"], found["spareSlots"], found["hourlyCost"], found["unseen"]) == (1, 2, 30, [])
    assert "Idle: 1 slot, and 2 with only spare replicas, in 1 active reservation. $30.00" in earmark(*words).stdout


@pytest.mark.parametrize(
    "records",
    [
        aws(
            [odcr(free=0, total=1)], [ec2(CapacityReservationId="cr-1", Tags=[{"Key": CLOUD_OWNER_TAG, "Value": "x"}])]
        ),
        [[gce_reservation(total=1)], [vm(inside="l4", labels={CLOUD_OWNER_TAG: "x"})]],
    ],
)
def test_an_audit_of_the_cloud_alone_says_that_it_cannot_see_spares(records):
    (note,) = audited(*records)["unseen"]
    assert "run only spare replicas" in note
