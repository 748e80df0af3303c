"""Cheap ordinary pods give a reserved node up to dearer work."""

import pytest

from earmark.planner.settings import Settings
from tests import builders as b
from tests.planner.live_fleet import LiveFleet, gpu_pods

TYPES = b.sized("little", 2, 8, price=0.1), b.sized("large", 16, 64, price=0.8)
POOL = b.choosing(capacityTypes=["reserved", "on-demand"], reservationSelectorTerms=[{"name": "bought"}])
BIG = b.pod("big", cpu=15)
MARKED = {"earmark.dev/do-not-disrupt": "true"}
RESERVED_ONLY = {"karpenter.sh/capacity-type": "reserved"}


def holding(*pods, slots=1, **settings):
    """A fleet whose reservation is held by pods that have only just started."""
    documents = TYPES, b.cluster("east", POOL), b.reservation(count=slots, of="large")
    fleet = LiveFleet(documents, pods or b.pod("small", cpu="1500m"), settings=Settings(**settings))
    assert fleet.plan()["addedHourlyCost"] == 0
    return fleet.carry_out()


def places(fleet):
    """The instance type, or `reserved`, that the last plan gives each pod."""
    return {
        pod.name: "reserved" if node.reservation else node.group.offering.instance_type
        for node in fleet.last.nodes
        for pod in node.pods
    }


def stays_as_it_is(fleet):
    before = repr(fleet.objects)
    fleet.wait(hours=1).plan()
    return repr(fleet.objects) == before and not fleet.emptying()


def budget(allowed):
    metadata, status = {"name": "budget", "namespace": "team"}, {"disruptionsAllowed": allowed}
    return {"kind": "PodDisruptionBudget", "metadata": metadata, "spec": {"selector": {}}, "status": status}


@pytest.mark.parametrize("save", [True, False])
def test_a_pending_pod_gets_the_slot_and_nothing_dear_is_rented_meanwhile(save):
    fleet = holding().wait(minutes=6).apply(BIG)
    first = fleet.plan(save)
    assert (places(fleet), first["addedHourlyCost"]) == ({"small": "little", "big": "reserved"}, 0.1)
    assert fleet.plan()["nodes"] == first["nodes"], "a second plan goes on with the move"
    assert (fleet.settle()["addedHourlyCost"], stays_as_it_is(fleet)) == (0.1, True)


def test_a_pod_on_a_rented_node_gets_the_slot_once_both_have_settled():
    fleet = holding().apply(BIG)
    assert fleet.plan()["addedHourlyCost"] == 0.8
    fleet.carry_out().wait(minutes=4).plan()
    assert not fleet.emptying()
    fleet.wait(minutes=1).plan()
    assert (len(fleet.emptying()), places(fleet)) == (2, {"small": "little", "big": "reserved"})
    assert (fleet.settle()["addedHourlyCost"], stays_as_it_is(fleet)) == (0.1, True)


def test_a_pod_that_can_run_nowhere_else_gets_the_slot():
    fleet = holding().wait(minutes=6).apply(b.pod("big", cpu=15, nodeSelector=RESERVED_ONLY))
    fleet.plan()
    assert (places(fleet), fleet.last.unschedulable["east"]) == ({"small": "little", "big": "reserved"}, {})
    assert (fleet.settle()["addedHourlyCost"], stays_as_it_is(fleet)) == (0.1, True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: holding(b.pod("small", cpu="1500m", annotations=MARKED)),
        lambda: holding(b.pod("small", cpu="1500m", nodeSelector=RESERVED_ONLY)),
        lambda: holding().apply(budget(0)),
        lambda: holding(budget=0),
        lambda: holding(min_saving=0.71),
        lambda: holding(settling_time=Settings.settling_time * 100),
        lambda: holding(b.pod("small", cpu=3)),
    ],
    ids=["marked", "pinned", "pod budget", "moves off", "small saving", "not settled", "as dear to rent for"],
)
def test_the_limits_on_moves_keep_a_pod_in_its_slot(make):
    fleet = make().wait(minutes=6).apply(BIG)
    fleet.settle()
    assert places(fleet) == {"small": "reserved", "big": "large"}


def test_a_pod_is_never_sent_to_the_slot_that_it_holds_even_by_a_new_leader():
    fleet = holding(b.pods(3, "small", cpu="900m")).wait(minutes=6).apply(BIG)
    for _ in range(3):
        fleet.plan()
        assert [name for name, place in places(fleet).items() if place == "reserved"] == ["big"]
        fleet.last = None
    assert (fleet.settle()["addedHourlyCost"], stays_as_it_is(fleet)) == (0.1, True)


def test_several_rented_nodes_together_outweigh_the_pods_in_a_slot():
    fleet = holding(b.pods(5, "small", cpu=2)).apply(b.sized("medium", 8, 32, price=0.35), b.pods(2, "big", cpu=8))
    assert (fleet.settle()["addedHourlyCost"], stays_as_it_is(fleet)) == (pytest.approx(0.45), True)


def report_a_blocked_drain(fleet):
    for group in fleet.all("NodeGroup"):
        blocked = {"type": "NodesDrained", "status": "False", "reason": "DrainBlocked"}
        group["status"]["conditions"].append(blocked)


def mark_the_pod(fleet):
    fleet.objects["Pod", "small"]["metadata"]["annotations"] = MARKED


@pytest.mark.parametrize("hold_up", [report_a_blocked_drain, mark_the_pod])
def test_a_drain_that_cannot_end_is_called_off_and_the_waiting_pod_gets_a_rented_node(hold_up):
    fleet = holding().wait(minutes=6).apply(BIG)
    fleet.plan()
    hold_up(fleet)
    fleet.apply(budget(0)).plan()
    fleet.plan()
    assert places(fleet) == {"small": "reserved", "big": "large"}


def test_nothing_is_rented_for_a_pod_that_is_bound_to_a_reserved_node_as_it_is_given_up():
    fleet = holding()
    (group,) = fleet.all("NodeGroup")
    group["spec"] |= {"size": 0, "nodes": []}
    fleet.plan()
    assert (places(fleet), fleet.emptying()) == ({"small": "reserved"}, set())


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_replica_or_a_gang_gets_the_slots(nodes):
    machines = b.machine("big", 8, price=8), b.machine("small", 1, price=1)
    cluster = b.cluster("east", b.reserved_first("big"), b.pool("small"))
    pods = gpu_pods(nodes, 1, labels={"app": "apart"}, **b.apart("apart"))
    fleet = LiveFleet(machines, cluster, b.reservation(count=nodes, of="big"), pods)
    assert fleet.settle()["addedHourlyCost"] == 0
    fleet.apply(b.deployment(gpus=8, pods=nodes)).plan()
    moving = fleet.carry_out().wait(minutes=6).plan()
    assert (len(fleet.emptying()), moving["removed"]) == (2 * nodes, [])
    assert (fleet.settle()["addedHourlyCost"], stays_as_it_is(fleet)) == (nodes, True)
