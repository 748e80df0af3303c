"""A pool that fills its reservation is renamed, so a new node can start only once an old one has gone."""

import pytest

from tests import builders as b
from tests.planner.live_fleet import LiveFleet, gpu_pods
from tests.planner.planning import Planned

SUPPLY = b.machine("big", 8), b.reservation(count=2, of="big")
OLD, NEW = (b.cluster("east", b.strict("bought", name, "big", most=2)) for name in ("old", "new"))


@pytest.mark.parametrize(
    "deployments",
    [
        [b.deployment(replicas=4, gpus=4)],
        [b.deployment(replicas=16)],
        [b.deployment("large", 2, gpus=5), b.deployment("small", 2, gpus=3)],
    ],
)
def test_one_node_is_replaced_at_a_time(deployments):
    fleet, wanted = LiveFleet(SUPPLY, OLD, deployments), sum(one["spec"]["replicas"] for one in deployments)
    fleet.settle()
    fleet.apply(NEW)
    for pools in (["new", "old"], ["new", "new"]):
        for _ in range(2):  # The second plan must wait for the first node's replicas to serve.
            assert sorted(node["pool"] for node in fleet.plan()["nodes"]) == pools
            assert sum(replica.ready for replica in fleet.last.replicas) == wanted // 2
        fleet.carry_out()
    done = fleet.settle()
    assert (len(done["replicas"]), done["unplaced"]) == (wanted, [])


def test_a_what_if_shows_the_end():
    after = Planned(SUPPLY, OLD, b.deployment(replicas=4, gpus=4)).then(NEW, started=True)
    assert (after.where("pool"), after.unplaced, len(after.nodes)) == ({"new": 4}, {}, 2)


def test_nothing_is_stopped_if_the_replacements_would_not_all_fit():
    fleet = LiveFleet(SUPPLY, OLD, b.deployment("kept", 2, gpus=5), b.deployment("barred", 2, gpus=3))
    fleet.settle()
    assert fleet.apply(NEW, b.deployment("barred", 2, gpus=3, on={"absent": "label"})).plan()["removed"] == []


def test_a_node_with_ordinary_pods_is_not_stopped():
    fleet = LiveFleet(SUPPLY, OLD, b.deployment(replicas=4, gpus=3), gpu_pods(2, 2))
    fleet.settle()
    after = fleet.apply(NEW).plan()
    assert (after["removed"], [node["pool"] for node in after["nodes"]]) == ([], ["old", "old"])
