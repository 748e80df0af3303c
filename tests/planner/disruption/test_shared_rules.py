"""The rules of disruption hold alike for a node with a replica, a node with an ordinary pod, and a node with both."""

import pytest

from earmark.planner.settings import Settings
from tests import builders as b
from tests.planner.live_fleet import LiveFleet, gpu_pods

MACHINE, EAST = b.machine("big", 8, price=6), b.cluster("east", b.reserved_first("big", most=50))
MARKED = {"earmark.dev/do-not-disrupt": "true"}

WORK = {
    "replica": lambda nodes: [b.deployment(replicas=nodes, gpus=8)],
    "pod": lambda nodes: gpu_pods(nodes, 8),
    "both": lambda nodes: [b.deployment(replicas=nodes, gpus=5), gpu_pods(nodes, 3)],
}
every_kind = pytest.mark.parametrize("kind", WORK)


def running(kind, nodes, *documents, cluster=EAST, **settings):
    """That many full nodes, whose work has only just started."""
    fleet = LiveFleet(MACHINE, cluster, WORK[kind](nodes), documents, settings=Settings(**settings))
    assert len(fleet.plan()["nodes"]) == nodes
    return fleet.carry_out()


def bought(count=1, **options):
    return b.reservation(count=count, of="big", **options)


def limit_disruptions(fleet, kind, allowed):
    if kind == "replica":
        for replica in fleet.all("ModelReplica"):
            replica["status"]["disruptionBudgets"] = {"budget": allowed}
    else:
        metadata, status = {"name": "budget", "namespace": "team"}, {"disruptionsAllowed": allowed}
        fleet.apply({"kind": "PodDisruptionBudget", "metadata": metadata, "spec": {"selector": {}}, "status": status})


def mark(fleet, kind):
    for document in fleet.all("ModelDeployment" if kind == "replica" else "Pod"):
        document["metadata"] = document["metadata"] | {"annotations": MARKED}


def emptying(fleet):
    fleet.plan()
    return len(fleet.emptying())


@every_kind
def test_work_moves_to_an_idle_reservation_and_its_node_stays_until_it_has(kind):
    fleet = running(kind, 1).apply(bought()).wait(minutes=6)
    (rented,) = fleet.last.nodes
    moving = fleet.plan()
    assert (fleet.emptying(), moving["removed"]) == ({rented.name}, [])
    assert fleet.plan()["nodes"] == moving["nodes"], "a second plan keeps the node that is starting"
    done = fleet.settle()
    assert ([node["reservation"] for node in done["nodes"]], done["addedHourlyCost"]) == (["bought"], 0)


@every_kind
def test_nothing_moves_before_the_settling_time(kind):
    fleet = running(kind, 1).apply(bought())
    assert (emptying(fleet.wait(minutes=4)), emptying(fleet.wait(minutes=1))) == (0, 1)


def test_a_pod_that_has_just_joined_a_replica_holds_their_node():
    fleet = LiveFleet(MACHINE, EAST, b.deployment(gpus=5))
    fleet.settle()
    fleet.apply(gpu_pods(1, 3)).plan()
    fleet.carry_out().apply(bought())
    assert (emptying(fleet.wait(minutes=4)), emptying(fleet.wait(minutes=1))) == (0, 1)


@every_kind
@pytest.mark.parametrize(("minutes_to_drain", "moves"), [(10, 0), (29, 0), (31, 1)])
def test_nothing_moves_onto_a_block_that_it_would_soon_leave(kind, minutes_to_drain, moves):
    block = bought(block=True, endTime=b.stamp(minutes=6 + 70 + minutes_to_drain))
    assert emptying(running(kind, 1).apply(block).wait(minutes=6)) == moves


def test_a_pod_does_not_follow_its_replica_onto_a_block_that_it_would_soon_leave():
    small = b.machine("small", 3, price=4), b.reservation("block", 1, block=True, endTime=b.stamp(minutes=114))
    cluster = b.cluster("east", b.reserved_first("big"), b.reserved_first("small"), b.reserved_first("five"))
    fleet = running("both", 1).apply(small, b.machine("five", 5, price=5), b.reservation(count=1, of="five"), cluster)
    reservations = {node["reservation"] for node in fleet.wait(minutes=30).plan()["nodes"]}
    assert (len(fleet.emptying()), reservations) == (1, {"bought", None})


@every_kind
@pytest.mark.parametrize(("budget", "moves"), [(0, 0), (0.01, 1), (0.1, 2), (1, 20)])
def test_the_budget_limits_the_moves_under_way(kind, budget, moves):
    fleet = running(kind, 20, budget=budget).apply(bought(20)).wait(minutes=6)
    assert (emptying(fleet), emptying(fleet.wait(minutes=1))) == (moves, moves)


@every_kind
def test_a_stuck_move_holds_up_the_others_for_half_an_hour(kind):
    fleet = running(kind, 3).apply(bought(3)).wait(minutes=6)
    assert [emptying(fleet.wait(minutes=minutes)) for minutes in (0, 29, 1, 1)] == [1, 1, 2, 2]


@every_kind
@pytest.mark.parametrize(("allowed", "moves"), [(0, 0), (1, 1)])
def test_a_pod_disruption_budget_holds_work_in_place(kind, allowed, moves):
    fleet = running(kind, 1).apply(bought()).wait(minutes=6)
    limit_disruptions(fleet, kind, allowed)
    assert emptying(fleet) == moves


@pytest.mark.parametrize("kind", ["pod", "both"])
def test_a_pod_disruption_budget_limits_the_nodes_that_drain_at_once(kind):
    fleet = running(kind, 4, budget=1).apply(bought(4)).wait(minutes=6)
    limit_disruptions(fleet, kind, 2)
    assert (emptying(fleet), emptying(fleet)) == (2, 2)


@every_kind
def test_do_not_disrupt_holds_work_in_place(kind):
    fleet = running(kind, 1).apply(bought()).wait(minutes=6)
    mark(fleet, kind)
    assert emptying(fleet) == 0


@every_kind
def test_do_not_disrupt_on_a_node_holds_its_work(kind):
    fleet = running(kind, 1).apply(bought()).wait(minutes=6)
    fleet.marked_nodes = {node.name for node in fleet.last.nodes}
    assert emptying(fleet) == 0


@every_kind
def test_do_not_disrupt_calls_a_move_off(kind):
    fleet = running(kind, 1).apply(bought()).wait(minutes=6)
    (rented,) = fleet.last.nodes
    assert emptying(fleet) == 1
    mark(fleet, kind)
    fleet.plan()
    after = fleet.plan()
    assert ([node["name"] for node in after["nodes"]], fleet.emptying()) == ([rented.name], set())


@pytest.mark.parametrize("kind", ["pod", "both"])
def test_a_pod_that_nothing_would_make_again_holds_its_node(kind):
    fleet = running(kind, 1).apply(bought()).wait(minutes=6)
    fleet.all("Pod")[0]["metadata"]["ownerReferences"] = []
    assert emptying(fleet) == 0


@every_kind
def test_everything_leaves_an_ending_block_at_once_whatever_holds_it(kind):
    fleet = running(kind, 3, bought(3, block=True, endTime=b.stamp(minutes=72)), budget=0)
    mark(fleet, kind)
    limit_disruptions(fleet, kind, 0)
    moving = fleet.wait(minutes=3).plan()
    assert (len(fleet.emptying()), len(moving["pods"])) == (3, 0 if kind == "replica" else 3)
    assert [node["capacityType"] for node in fleet.settle()["nodes"]] == ["on-demand"] * 3


@every_kind
def test_work_with_nowhere_to_go_keeps_its_node(kind):
    strict = b.cluster("east", b.strict("bought", "big"))
    fleet = running(kind, 1, bought(block=True, endTime=b.stamp(minutes=72)), cluster=strict)
    (node,) = fleet.last.nodes
    stuck = fleet.wait(minutes=3).settle()
    assert ([kept["name"] for kept in stuck["nodes"]], stuck["removed"]) == ([node.name], [])
    assert ("pods there cannot move yet" in " ".join(stuck["warnings"])) == (kind != "replica")


def test_no_node_is_launched_for_pods_while_a_replica_must_stay_beside_them():
    fleet = running("both", 1, bought(block=True, endTime=b.stamp(minutes=72)))
    stuck = fleet.apply(b.deployment(gpus=5, capacity="RequireReserved")).wait(minutes=3).plan()
    assert (len(stuck["nodes"]), stuck["pods"]) == (1, [])


@every_kind
def test_nothing_moves_while_its_reservation_cannot_be_read(kind):
    fleet = running(kind, 1).apply(bought(state="Unknown")).wait(minutes=6)
    assert (emptying(fleet), len(fleet.last.nodes)) == (0, 1)


@every_kind
@pytest.mark.parametrize(("is_ready", "moves"), [(True, 1), (False, 0)])
def test_nothing_moves_by_choice_off_a_cluster_that_is_not_ready(kind, is_ready, moves):
    """Pods cannot leave their cluster, so for them the idle reservation is in it."""
    west = b.cluster("west", b.reserved_first("big"), region="us-west-2")
    fleet = running(kind, 1).apply(west, bought(), b.reservation("western", 1, of="big", region="us-west-2"))
    fleet.objects["InferenceCluster", "east"]["status"]["conditions"][0]["status"] = str(is_ready)
    assert emptying(fleet.wait(minutes=6)) == moves


@pytest.mark.parametrize(("state", "nodes"), [("Active", 2), ("Unknown", 0)])
def test_a_replica_stays_whole_while_the_reservation_of_one_engine_cannot_be_read(state, nodes):
    model = b.deployment(engines=[b.engine("first", gpus=8), b.engine("second", gpus=8)])
    other_pool = b.reserved_first("other", of="big", terms=[{"tags": {"purpose": "other"}}])
    fleet = LiveFleet(MACHINE, b.cluster("east", b.strict("bought", "big"), other_pool), bought(), model)
    assert sorted(node["capacityType"] for node in fleet.settle()["nodes"]) == ["on-demand", "reserved"]
    fleet.apply(bought(state=state), b.reservation("newer", 2, of="big", tags={"purpose": "other"}))
    assert emptying(fleet.wait(minutes=6)) == nodes


def test_a_node_that_was_given_up_is_taken_back_while_a_replica_serves_on_it():
    fleet = running("replica", 1)
    (group,) = fleet.all("NodeGroup")
    (name,) = group["spec"]["nodes"]
    group["spec"] |= {"size": 0, "nodes": []}
    after = fleet.plan()
    assert ([node["name"] for node in after["nodes"]], after["removed"], fleet.last.written) == ([name], [], {})
