"""A node has one price, and a reservation one count of idle slots."""

import pytest

from earmark.planner.supply.pricing import Price, PriceSource, ReservationUse, node_price, reservation_use
from tests import builders as b
from tests.planner.planning import Planned

ON_DEMAND = [{"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]}]


@pytest.mark.parametrize("pool", [b.reserved_first(), b.strict("bought")])
@pytest.mark.parametrize("requirements", [[], ON_DEMAND])
def test_a_node_whose_reservation_has_lapsed_costs_what_an_on_demand_one_does(pool, requirements):
    overlay = b.overlay(priceAdjustment="-50%", requirements=requirements)
    before = Planned(b.machine(), b.cluster("east", pool), overlay, b.reservation(count=1), b.deployment())
    lapsed = before.then(b.reservation(count=1, state="Expired"), started=True)
    assert (before.cost, lapsed.cost, lapsed.seats) == (0, 0.5, before.seats)
    assert [group.cost for group in lapsed.plan.groups] == [0.5]


def test_a_price_says_where_it_comes_from():
    pools = b.pool("listed"), b.pool("adjusted"), b.pool("unpriced")
    only_one = [{"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["adjusted"]}]
    machines = b.machine("listed", price=2), b.machine("adjusted", price=4), b.inference_class("unpriced")
    planned = Planned(machines, b.cluster("east", *pools), b.overlay(priceAdjustment="-25%", requirements=only_one))
    supply = planned.plan.snapshot.supply
    assert [node_price(supply, offering, in_reservation=False) for offering in supply.offerings] == [
        Price(2, 2, PriceSource.LIST),
        Price(4, 3, PriceSource.OVERLAY),
        Price(None, None, PriceSource.UNKNOWN),
    ]
    assert node_price(supply, supply.offerings[0], in_reservation=True) == Price(2, 0, PriceSource.RESERVATION)


@pytest.mark.parametrize(
    ("status", "use"),
    [
        ({}, ReservationUse(total=5, ours=1, others=2, idle=2, billed=True, slots=3)),
        ({"state": "Unknown"}, ReservationUse(5, 1, 2, 2, True, 3)),
        ({"state": "Unknown", "startTime": b.stamp(days=1)}, ReservationUse(5, 1, 0, 0, False, 3)),
        ({"state": "Scheduled", "startTime": b.stamp(days=1)}, ReservationUse(5, 1, 0, 0, False, 5)),
        ({"state": "Scheduled", "startTime": b.stamp(days=-1)}, ReservationUse(5, 1, 0, 4, True, 5)),
        ({"endTime": b.stamp(days=-1)}, ReservationUse(5, 1, 0, 0, False, 3)),
    ],
)
def test_a_reservations_slots_are_idle_only_while_it_is_billed(status, use):
    planned = Planned(b.reservation(count=5, available=2, used=1, **status))
    supply = planned.plan.snapshot.supply
    assert reservation_use(supply, supply.reservations["bought"], b.NOW, launched=1) == use


def test_a_plan_counts_the_free_slots_of_a_reservation_that_cannot_be_read():
    assert Planned(b.reservation(count=2, state="Unknown")).report["reservations"][0]["idle"] == 2
