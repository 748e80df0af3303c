"""NodeOverlays and InstanceTypes, and which has the last word."""

import pytest

from tests import builders as b
from tests.planner.planning import Planned

FUSE = "example.com/fuse"
EAST = b.cluster("east", b.choosing(zones=["us-east-1a", "us-east-1b"]))
LISTED = EAST | {"status": {"catalogue": {"c5.large": {"price": "1", "capacity": {"cpu": 2}}}}}


def only(key, *values):
    return [{"key": key, "operator": "In", "values": list(values)}]


def test_one_overlay_gives_every_type_a_resource():
    types, pod = [b.sized(f"c5.{size}x", size, price=size) for size in range(2, 500)], b.pod(extended={FUSE: 1})
    assert "pod" in Planned(types, EAST, pod).unplaced
    planned = Planned(types, EAST, pod, b.overlay(capacity={FUSE: 1000}))
    assert (planned.types, planned.plan.snapshot.supply.overlays["overlay"].types) == ({"c5.2x": 1}, 498)


def test_an_instance_type_has_the_last_word_on_a_resource():
    pods, overlay = b.pods(4, cpu=0, extended={FUSE: 1}), b.overlay(capacity={FUSE: 1000})
    assert len(Planned(b.sized(**{FUSE: 2}), EAST, pods, overlay).nodes) == 2


@pytest.mark.parametrize(
    ("overlays", "cost"),
    [
        ([{"price": "0.5"}], 0.5),
        ([{"priceAdjustment": "+0.5"}], 1.5),
        ([{"priceAdjustment": "-15%"}], 0.85),
        ([{"priceAdjustment": "-2"}], 0),
        ([{"priceAdjustment": "-50%", "weight": 2}, {"priceAdjustment": "-10%"}], 0.5),
        ([{"price": "3"}, {"price": "4"}], 4),
        ([{"price": "0.1", "requirements": only("topology.kubernetes.io/zone", "us-east-1b")}], 0.1),
        ([{"price": "0.1", "requirements": only("karpenter.sh/nodepool", "other")}], 1),
    ],
)
def test_prices(overlays, cost):
    assert (
        Planned(LISTED, b.pod(), [b.overlay(f"o{index}", **each) for index, each in enumerate(overlays)]).cost == cost
    )


def test_a_stated_price_wins_unless_it_is_the_only_one_that_there_is_to_adjust():
    stated, saved = b.sized(price=2), b.sized(price=2)
    saved["metadata"]["annotations"] = {"earmark.dev/from-catalogue": "true"}
    halved, fixed = b.overlay(priceAdjustment="-50%"), b.overlay(price="0.1")
    cases = [(LISTED, stated, halved), (EAST, stated, fixed), (EAST, stated, halved), (EAST, saved, fixed)]
    assert [Planned(each, b.pod()).cost for each in cases] == [2, 2, 1, 0.1]


def test_the_loser_of_a_conflict_is_dropped_whole_and_different_keys_merge():
    first, second = b.overlay("a", capacity={FUSE: 1, "example.com/snd": 1}), b.overlay("b", capacity={FUSE: 1})
    pod = b.pod(extended={FUSE: 1, "example.com/snd": 1})
    planned = Planned(LISTED, pod, first, second)
    assert "pod" in planned.unplaced
    assert (
        f"NodeOverlay a is dropped: Conflict: NodeOverlay b has the same weight and also sets {FUSE}"
        in planned.warnings
    )
    assert Planned(LISTED, pod, first, b.overlay("b", capacity={FUSE: 1}, weight=5)).unplaced == {}
