"""From a running fleet: what stays, what moves and in which order, and what is left alone."""

import copy
from datetime import timedelta

import pytest

from tests import builders as b
from tests.planner.planning import Planned

SMALL, BIG = b.machine("small", 1, price=1), b.machine("big", 8, price=6)
EAST = b.cluster("east", b.reserved_first())


def running(*documents):
    return Planned(*documents, live=True).then(started=True)


def test_scaling_one_deployment_disturbs_nothing_else():
    before = running(SMALL, EAST, b.reservation(count=3), b.deployment("a", 2), b.deployment("b", 2))
    after = before.then(b.deployment("a", 4))
    assert after.seats.items() >= before.seats.items()
    assert (len(after.plan.written), after.plan.removed) == (2, {})


def test_scaling_down_drops_the_dearest_and_its_node():
    after = running(SMALL, EAST, b.reservation(count=2), b.deployment(replicas=4)).then(b.deployment(replicas=2))
    assert (after.where("capacityType"), after.cost) == ({"reserved": 2}, 0)


def test_scaling_down_empties_whole_nodes():
    after = running(BIG, b.cluster("east", b.pool("big")), b.deployment(replicas=20)).then(b.deployment(replicas=8))
    assert len(after.nodes) == 1


def test_scaling_down_keeps_min_clusters():
    before = running(
        SMALL, EAST, b.cluster("west", b.pool()), b.reservation(count=9), b.deployment(replicas=4, minClusters=2)
    )
    assert before.then(b.deployment(replicas=2, minClusters=2)).where("cluster") == {"east": 1, "west": 1}


def test_an_idle_minimum_moves_onto_a_new_reservation():
    before = running(SMALL, b.cluster("east", b.reserved_first(minNodeCount=2)))
    assert (before.cost, before.then(b.reservation(count=2)).cost) == (2, 0)


WEST = b.cluster("west", b.pool(), labels={"site": "west"})
BLOCK = b.reservation(count=2, block=True, endTime=b.stamp(hours=3))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (b.cluster("east", b.reserved_first(), taints=[{"key": "bye", "effect": "NoExecute"}]), "taint not tolerated"),
        (b.deployment(replicas=2, on={"site": "west"}), "clusterSelector not matched"),
        (b.deployment(replicas=2, capacity="RequireOnDemand"), "interruptible under RequireOnDemand"),
        (b.reservation(count=2, block=True, endTime=b.stamp(minutes=60)), "drain window"),
        (b.reservation(count=2, block=True, namespaces=["other"]), "no access"),
        (b.cluster("east"), "no longer offered"),
    ],
)
def test_a_move_starts_the_new_replica_before_it_removes_the_old(change, why):
    before = running(SMALL, EAST, WEST, BLOCK, b.deployment(replicas=2))
    moving = before.then(change)
    assert (len(moving.plan.written), moving.plan.removed) == (2, {})
    assert why in moving.warnings
    assert moving.then().seats == moving.seats
    assert moving.then(started=True).where("capacityType") == {"on-demand": 2}


def unrouted(plan):
    """The replicas that a plan adds, serving but in no route of one gateway."""
    conditions = [
        {"type": "Ready", "status": "True"},
        {"type": "ModelRouted", "status": "False", "message": "InferenceGateway far is cut off"},
    ]
    added = {replica.name for replica in plan.plan.written}
    return [each | {"status": {"conditions": conditions}} for each in plan.state() if each["metadata"]["name"] in added]


@pytest.mark.parametrize(
    ("before", "change"),
    [
        ([], b.deployment(replicas=2, image="engine:new")),
        ([], b.reservation(count=2)),
        ([BLOCK], b.reservation(count=2, block=True, endTime=b.stamp(minutes=70))),
    ],
    ids=["a new template", "a saving", "a drain window"],
)
def test_a_move_ends_only_when_every_gateway_has_the_new_replica(before, change):
    later = b.NOW + timedelta(minutes=10)
    moving = running(SMALL, EAST, before, b.deployment(replicas=2)).then(change, now=later)
    assert moving.plan.written
    waiting = moving.then(unrouted(moving), started=True, now=later)
    assert (waiting.plan.written, waiting.plan.removed) == ({}, {})
    (deployment,) = waiting.plan.deployments.values()
    assert deployment.rollout == ("WaitingForGateway", "Its old replicas serve on: InferenceGateway far is cut off.")
    assert len(moving.then(started=True, now=later).plan.removed) == len(moving.plan.written)


def unready(plan, serving="Serving"):
    """A plan's replicas, which were routed and are no longer ready. `serving` is the reason of their `ModelServing`."""
    conditions = [
        {"type": "Ready", "status": "False"},
        {"type": "ModelServing", "status": str(serving == "Serving"), "reason": serving},
        {"type": "ModelRouted", "status": "True"},
    ]
    return [each | {"status": {"conditions": conditions}} for each in plan.state() if each["kind"] == "ModelReplica"]


@pytest.mark.parametrize("serving", ["Serving", "WaitingForRouting"], ids=["one copy is down", "its edge is unready"])
@pytest.mark.parametrize(
    "change",
    [b.deployment(image="engine:new"), b.reservation(count=2, block=True, endTime=b.stamp(minutes=50))],
    ids=["a new template", "a drain window"],
)
def test_an_unready_replica_that_still_gets_requests_stays_until_its_replacement_serves(change, serving):
    before = running(SMALL, EAST, BLOCK, b.deployment())
    old = unready(before, serving)
    moving = before.then(old, change)
    assert (len(moving.plan.written), moving.plan.removed) == (1, {})
    assert moving.then(old).plan.removed == {}
    assert [replica.name for replica in moving.then(old, started=True).plan.removed] == [old[0]["metadata"]["name"]]


def test_a_replica_that_has_stopped_serving_is_replaced_at_once():
    before = running(SMALL, EAST, b.deployment())
    after = before.then(unready(before, "ModelStarting"), b.deployment(image="engine:new"))
    assert (len(after.plan.written), len(after.plan.removed)) == (1, 1)


@pytest.mark.parametrize("capacity", ["Any", "RequireReserved"], ids=["beside them", "in their place"])
@pytest.mark.parametrize("unwell", [1, 3])
def test_unready_replicas_that_still_get_requests_are_replaced_first_and_one_at_a_time(unwell, capacity):
    step = running(SMALL, EAST, b.reservation(count=3), b.deployment(replicas=3, capacity=capacity))
    old = {each["metadata"]["name"]: each for each in unready(step)[-unwell:]}
    step = step.then(list(old.values()), b.deployment(replicas=3, capacity=capacity, image="engine:new"))
    gone = []
    while len(gone) < 3:
        assert len(step.plan.written) <= 1 >= len(step.plan.removed)
        assert step.plan.written or step.plan.removed
        gone += [replica.name for replica in step.plan.removed]
        step = step.then([each for name, each in old.items() if name not in gone], started=True)
    assert set(gone[:unwell]) == old.keys()


@pytest.mark.parametrize(("minutes_left", "removed"), [(6, 0), (5, 2)])
def test_only_the_end_of_a_reservation_overrides_the_wait_for_a_gateway(minutes_left, removed):
    ending = b.reservation(count=2, block=True, reclaimTime=b.stamp(minutes=20))
    moving = running(SMALL, EAST, BLOCK, b.deployment(replicas=2)).then(ending)
    waiting = moving.then(unrouted(moving), started=True, now=b.NOW + timedelta(minutes=20 - minutes_left))
    assert len(waiting.plan.removed) == removed


def test_a_replica_that_some_gateway_lacks_is_replaced_by_another_like_it():
    placed = Planned(SMALL, EAST, b.deployment(replicas=3), live=True)
    step = placed.then(unrouted(placed), started=True).then(b.deployment(replicas=3, image="engine:new"))
    for _ in range(3):
        assert len(step.plan.written) == 1
        step = step.then(unrouted(step), started=True)
        assert len(step.plan.removed) == 1
    assert [deployment.rollout for deployment in step.plan.deployments.values()] == [None]


def test_with_no_spare_room_the_next_replica_is_not_stopped_while_a_gateway_lacks_the_last():
    before = running(SMALL, b.cluster("east", b.strict("bought")), b.reservation(count=2), b.deployment(replicas=2))
    first = before.then(b.deployment(replicas=2, image="engine:new"))
    assert (len(first.plan.removed), first.then(unrouted(first), started=True).plan.removed) == (1, {})


def test_with_nowhere_to_go_a_replica_serves_on():
    before = running(SMALL, b.cluster("east", b.strict("bought")), BLOCK, b.deployment(replicas=2))
    after = before.then(now=b.NOW + timedelta(hours=2))
    assert after.seats == before.seats
    assert "drain window" in after.reasons["model"]


def test_a_what_if_shows_where_a_move_ends():
    after = Planned(SMALL, EAST, BLOCK, b.deployment(replicas=2)).then(now=b.NOW + timedelta(hours=2))
    assert (after.where("capacityType"), len(after.nodes), len(after.plan.removed)) == ({"on-demand": 2}, 2, 2)


def test_no_schedule_moves_nothing():
    before = running(SMALL, EAST, WEST, BLOCK, b.deployment(replicas=2))
    assert (
        before.then(b.cluster("east", b.reserved_first(), taints=[{"key": "k", "effect": "NoSchedule"}])).seats
        == before.seats
    )


def test_raising_min_clusters_moves_one_replica():
    before = Planned(SMALL, EAST, WEST, b.reservation(count=3), b.deployment(replicas=3))
    assert before.then(b.deployment(replicas=3, minClusters=2)).where("cluster") == {"east": 2, "west": 1}


def test_a_lowered_maximum_moves_what_is_over_it():
    before = Planned(SMALL, EAST, WEST, b.reservation(count=3), b.deployment(replicas=3))
    assert before.then(b.cluster("east", b.reserved_first(most=1))).where("cluster") == {"east": 1, "west": 2}


@pytest.mark.parametrize(
    ("pool", "slots", "least_serving"),
    [(b.strict("bought"), 3, 2), (b.strict("bought"), 4, 3), (b.reserved_first(), 3, 3)],
)
def test_a_new_template_rolls_one_at_a_time_and_ends_on_the_reservation(pool, slots, least_serving):
    before = running(SMALL, b.cluster("east", pool), b.reservation(count=slots), b.deployment(replicas=3))
    steps = list(before.then(b.deployment(replicas=3, image="engine:new")).until_quiet())
    assert min(sum(each.ready for each in step.plan.replicas) for step in steps) == least_serving
    assert ("There is no spare capacity" in steps[0].warnings) == (least_serving == 2)
    assert all(step.then(now=step.plan.now).seats == step.seats for step in steps)
    assert before.plan.replicas[0].revision not in {each.revision for each in steps[-1].plan.replicas}
    assert steps[-1].where("capacityType") == {"reserved": 3}


def test_a_large_deployment_rolls_within_the_budget():
    rolling = running(SMALL, b.cluster("east", b.pool(most=50)), b.deployment(replicas=30))
    assert len(rolling.then(b.deployment(replicas=30, image="engine:new")).plan.written) == 3


def test_a_drained_cluster_hands_a_full_shared_reservation_over_one_at_a_time():
    west = b.cluster("west", b.strict("bought"))
    before = running(SMALL, b.cluster("east", b.strict("bought")), b.reservation(), b.deployment(replicas=2))
    drained = b.cluster("east", b.strict("bought"), taints=[{"key": "bye", "effect": "NoExecute"}])
    steps = list(before.then(west, drained).until_quiet())
    assert "one at a time" in steps[0].warnings
    assert min(sum(each.ready for each in step.plan.replicas) for step in steps) == 1
    assert steps[-1].where("cluster") == {"west": 2}


def test_a_replica_that_spreads_its_deployment_serves_before_another_goes():
    moving = running(SMALL, EAST, WEST, b.reservation(), b.deployment(replicas=2)).then(
        b.deployment(replicas=2, minClusters=2)
    )
    assert len(moving.then().seats) == 3
    assert moving.then(started=True).where("cluster") == {"east": 1, "west": 1}


def test_a_new_template_on_rented_nodes_starts_beside_the_old():
    rolling = running(SMALL, WEST, b.deployment()).then(b.deployment(image="engine:new"))
    assert (rolling.cost, rolling.plan.removed, rolling.then(started=True).cost) == (2, {}, 1)


@pytest.mark.parametrize(
    "broken", [{"memory": "1Ti"}, {"cel": "nonsense("}, {"spec": {"modelCacheRef": {"name": "absent"}}}]
)
def test_a_template_that_cannot_run_replaces_nothing(broken):
    before = running(SMALL, EAST, b.reservation(), b.deployment(replicas=2))
    assert before.then(b.deployment(replicas=2, **broken)).seats == before.seats


def test_slots_taken_before_we_launched_are_withdrawn():
    unlaunched = Planned(SMALL, EAST, b.reservation(count=2), b.deployment(replicas=2), live=True)
    after = unlaunched.then(b.reservation(count=2, available=1, used=0))
    assert after.where("capacityType") == {"reserved": 1, "on-demand": 1}


def test_a_rented_node_in_an_open_reservation_takes_a_slot():
    before = running(SMALL, EAST, b.deployment())
    group = before.given["NodeGroup", None, before.plan.groups[0].name]
    group["status"]["nodes"][0]["reservationID"] = b.reservation_id("bought")
    after = before.then(group, b.reservation(count=2, available=1, used=1), b.deployment(replicas=3))
    assert (after.where("capacityType"), after.cost) == ({"reserved": 2, "on-demand": 1}, 1)


def unreadable(document):
    return copy.deepcopy(document) | {"spec": {"nonsense": True}}


@pytest.mark.parametrize(
    "options",
    [
        {"without": ["InferenceClass"]},
        {"without": ["CapacityReservation"]},
        {"without": ["InferenceCluster"]},
        {"without": ["ModelDeployment"]},
        {"change": b.reservation(state="Unknown")},
        {"change": b.reservation(state="NotFound")},
        {"change": EAST | {"status": {"conditions": [{"type": "ClusterReady", "status": "False"}]}}},
        *({"change": unreadable(each)} for each in (*SMALL, EAST, b.reservation(), b.deployment())),
    ],
    ids=lambda options: str(options.get("without") or options["change"]["kind"]),
)
def test_unknown_means_leave_it_alone(options):
    before = running(SMALL, EAST, WEST, b.reservation(), b.deployment(replicas=2))
    after = before.then(options.get("change", []), without=options.get("without", ()))
    assert (after.seats, set(after.nodes)) == (before.seats, set(before.nodes))


def test_an_unknown_stalls_only_its_own_pool():
    east = b.cluster("east", b.strict("absent", "stalled", "small"), b.pool())
    assert Planned(SMALL, east, b.deployment(), live=True).where("pool") == {"small": 1}


def test_an_unreadable_replica_still_holds_its_devices():
    before = running(BIG, b.cluster("east", b.pool("big")), b.deployment(gpus=8))
    (group, replica) = before.state()
    pod = {"name": "p", "engine": "main", "node": group["spec"]["nodes"][0], "devices": {"gpu.nvidia.com": 8}}
    after = before.then(unreadable(replica) | {"status": {"pods": [pod]}}, b.deployment("other"))
    assert (len(after.nodes), [each.deployment for each in after.plan.written]) == (2, ["other"])


def test_where_the_scheduler_put_a_pod_is_where_it_is():
    before = Planned(SMALL, b.cluster("east", b.pool()), b.deployment(replicas=2), live=True)
    _, first, second = before.state()
    taken = second["spec"]["engines"][0]["members"][0]["nodes"][0]
    after = before.then(first | {"status": {"pods": [{"name": "p", "engine": "main", "node": taken}]}})
    assert after.seats["team", first["metadata"]["name"]] == [{"node": taken, "gpus": 1}]
    assert sorted(pods[0]["node"] for pods in after.seats.values()) == sorted(before.nodes)


def test_replicas_given_without_their_node_groups_stay_on_their_pools():
    before = Planned(SMALL, WEST, b.deployment(replicas=2))
    after = before.then(EAST, b.reservation(), without=["NodeGroup"], save=False)
    assert (set(after.seats), after.where("cluster")) == (set(before.seats), {"west": 2})
