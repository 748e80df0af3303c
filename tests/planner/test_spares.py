"""Spare replicas fill what is paid for, and are in nobody's way."""

import copy
import random
from collections import Counter

import pytest

from earmark.api import labels
from earmark.planner.output.explain import explain_deployment, explain_reservation
from earmark.planner.settings import Settings
from tests import builders as b
from tests.planner.live_fleet import LiveFleet, gpu_pods
from tests.planner.planning import Planned

NO_SPARES = {"spare": "None"}


def platform(slots=4, gpus=1, reservation=None, **pool):
    bought = b.reservation(count=slots, **(reservation or {}))
    return [*b.machine(gpus=gpus), b.cluster("east", b.reserved_first(**pool)), bought]


def settled(*documents, settings=None):
    fleet = LiveFleet(*documents, settings=settings)
    fleet.settle()
    return fleet


def spares(result):
    return Counter(replica["deployment"] for replica in result["replicas"] if replica.get("spare"))


def needed(result):
    return Counter(replica["deployment"] for replica in result["replicas"] if not replica.get("spare"))


def names(result):
    return {replica["name"] for replica in result["replicas"]}


def capacity_types(result):
    return Counter(node["capacityType"] for node in result["nodes"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 3), ({"most": 2}, 1), ({"autoscaling": NO_SPARES}, 0), ({"least": 0}, 4), ({"least": 6}, 0)],
)
def test_spares_fill_the_reservation_up_to_the_maximum(options, expected):
    result = Planned(platform(), b.autoscaled(**{"least": 1} | options))
    assert spares(result.report)["model"] == expected
    assert result.cost == max(0, options.get("least", 1) - 4)


def test_the_free_gpus_of_a_rented_node_hold_spares_and_go_with_it():
    fleet = settled(platform(slots=0, gpus=4), b.deployment("fixed"), b.autoscaled())
    assert (spares(fleet.plan()), fleet.last.added_hourly_cost) == ({"model": 3}, 1)
    result = fleet.apply(b.deployment("fixed", 0)).plan()
    assert (result["replicas"], result["nodes"]) == ([], [])


def test_a_pools_minimum_holds_spares_and_stays_at_its_minimum():
    fleet = settled(platform(slots=0, minNodeCount=2), b.autoscaled())
    assert (spares(fleet.plan()), fleet.last.added_hourly_cost) == ({"model": 2}, 2)


@pytest.mark.parametrize(
    "reservation",
    [
        {"namespaces": ["other"]},
        {"block": True, "endTime": b.stamp(minutes=80)},
        {"state": "Scheduled", "startTime": b.stamp(hours=1)},
        {"available": 0},
    ],
)
def test_no_spare_goes_to_a_reservation_that_it_cannot_use(reservation):
    assert Planned(platform(reservation=reservation), b.autoscaled()).report["nodes"] == []


def test_no_spare_goes_to_a_reservation_of_unknown_size():
    documents = b.machine(), b.cluster("east", b.strict("bought")), b.reservation(count=None), b.autoscaled()
    assert Planned(documents).report["nodes"] == []


def test_no_spare_goes_to_a_cluster_whose_nodes_another_tool_launches():
    existing = b.cluster("east", b.pool(most=None, nodeCount=2), source="Existing")
    result = Planned(b.machine(gpus=4), existing, b.autoscaled(least=1))
    assert (needed(result.report), spares(result.report)) == ({"model": 1}, {})


def test_a_spare_becomes_a_needed_replica_and_back_without_a_restart():
    fleet = settled(platform(), b.autoscaled(needs=1))
    before = names(fleet.plan())
    for count in (3, 0, 4):
        result = fleet.apply(b.autoscaled(needs=count)).plan(save=False)
        assert (names(result), spares(result)["model"]) == (before, 4 - count)
        assert sum(labels.SPARE in each["metadata"]["annotations"] for each in fleet.all("ModelReplica")) == 4 - count


def test_scaling_down_takes_rented_nodes_and_keeps_the_rest_as_spares():
    fleet = settled(platform(), b.autoscaled(needs=7))
    result = fleet.apply(b.autoscaled(needs=2)).plan(save=False)
    assert (capacity_types(result), spares(result), len(fleet.last.written)) == ({"reserved": 4}, {"model": 2}, 0)


def test_a_spare_gives_way_at_once_even_if_marked_do_not_disrupt():
    marked = b.autoscaled(needs=1, priority=100)
    marked["metadata"]["annotations"] = {"earmark.dev/do-not-disrupt": "true"}
    fleet = settled(platform(), marked)
    result = fleet.apply(b.deployment("other", 2)).plan(save=False)
    assert (needed(result), spares(result)) == ({"model": 1, "other": 2}, {"model": 1})
    assert capacity_types(result) == {"reserved": 4}
    assert all(entry["reason"].startswith("spare gave way") for entry in result["removed"])


def test_the_least_needed_spare_gives_way():
    fleet = settled(platform(slots=7), b.autoscaled("busy", needs=3), b.autoscaled("quiet", needs=0))
    assert spares(fleet.plan()) == {"busy": 3, "quiet": 1}
    assert spares(fleet.apply(b.deployment("other")).plan(save=False)) == {"busy": 2, "quiet": 1}


def test_a_spare_gives_way_to_a_pending_pod():
    fleet = settled(platform(slots=2), b.autoscaled())
    result = fleet.apply(gpu_pods(1, 1)).plan(save=False)
    assert (len(result["pods"]), spares(result), capacity_types(result)) == (1, {"model": 1}, {"reserved": 2})


def test_spares_leave_a_node_that_another_autoscalers_pod_could_use():
    documents = platform(slots=1, gpus=4)
    documents[2]["spec"]["pods"] = {"provision": "None"}
    fleet = settled(documents, b.autoscaled(needs=1))
    assert spares(fleet.plan()) == {"model": 3}
    assert spares(fleet.apply(gpu_pods(1, 2)).plan(save=False)) == {}


def test_a_rented_replica_takes_a_spares_reserved_slot():
    fleet = settled(platform(slots=2), b.autoscaled(needs=2))
    fleet.apply(b.deployment("other")).settle()
    result = fleet.apply(b.autoscaled(needs=0)).settle()
    assert (capacity_types(result), spares(result)) == ({"reserved": 2}, {"model": 1})


def test_spares_leave_before_the_work_of_an_ending_block_needs_their_room():
    block = b.reservation("block", 2, block=True, endTime=b.stamp(hours=6), namespaces=["first"])
    documents = platform(slots=2, reservation={"available": 0}), block, b.deployment("ending", 2, namespace="first")
    fleet = settled(documents, b.autoscaled())
    fleet.apply(b.reservation(count=2)).settle()
    assert spares(fleet.plan()) == {"model": 2}
    fleet.now = b.NOW
    assert spares(fleet.wait(hours=4, minutes=40).plan(save=False)) == {}
    result = fleet.carry_out().wait(minutes=25).settle()
    assert (needed(result), {node["reservation"] for node in result["nodes"]}) == ({"ending": 2}, {"bought"})


def test_a_newcomer_gets_its_share_and_then_nothing_changes():
    fleet = settled(platform(slots=8), b.autoscaled("first"))
    assert spares(fleet.apply(b.autoscaled("second")).settle()) == {"first": 4, "second": 4}


def test_a_large_spare_displaces_only_the_small_ones_in_its_way():
    fleet = settled(platform(slots=3, gpus=4), b.autoscaled("small", most=20))
    assert spares(fleet.apply(b.autoscaled("large", most=1, gpus=4)).plan()) == {"small": 8, "large": 1}
    assert len(fleet.last.removed) == 4


def test_many_idle_deployments_gain_their_namespace_nothing():
    def share_of_one(idle):
        crowd = [b.autoscaled(f"idle-{number}", namespace="crowd") for number in range(idle)]
        return spares(Planned(platform(slots=5, gpus=8), crowd, b.autoscaled(most=40, needs=7)).report)["model"]

    assert share_of_one(60) >= share_of_one(8) > 10


@pytest.mark.parametrize(
    ("settings", "annotations", "rented"),
    [(None, {}, 0), (Settings(budget=0), {}, 1), (None, {"earmark.dev/do-not-disrupt": "true"}, 1)],
)
def test_a_spare_that_serves_replaces_a_rented_replica_unless_that_may_not_move(settings, annotations, rented):
    deployment = b.autoscaled(needs=1)
    deployment["metadata"]["annotations"] = annotations
    fleet = settled(platform(slots=0), deployment, settings=settings)
    result = fleet.apply(b.reservation(count=2)).settle(save=False)
    assert capacity_types(result)["on-demand"] == rented


def test_a_starting_replica_is_not_given_up_for_a_spare_that_starts_later():
    fleet = LiveFleet(platform(slots=0), b.autoscaled(needs=1))
    first = names(fleet.plan())
    fleet.apply(b.reservation(count=1)).plan(save=False)
    assert first < names(fleet.plan(save=False))


def test_spares_serve_through_a_rollout_and_are_then_replaced_on_their_own_nodes():
    fleet = settled(platform(slots=6), b.autoscaled(needs=2))
    old, machines = names(fleet.plan()), set(fleet.machines)
    result = fleet.apply(b.autoscaled(needs=2, image="vllm/vllm-openai:next")).plan()
    assert (needed(result), spares(result), len(names(result) - old)) == ({"model": 3}, {"model": 3}, 1)
    for _ in range(4):
        result = fleet.carry_out().plan()
        assert {node["name"] for node in result["nodes"]} == machines
    assert spares(result) == {"model": 4}
    assert {replica.revision for replica in fleet.last.replicas} == {fleet.last.snapshot.demands[0].revision}


def test_spares_stay_while_their_pool_cannot_be_read():
    fleet = settled(platform(), b.autoscaled(needs=1))
    before = names(fleet.plan())
    del fleet.objects["InferenceClass", "small"]
    assert (names(result := fleet.plan()), spares(result)) == (before, {"model": 3})


@pytest.mark.parametrize("key", [("InferenceCluster", "east"), ("CapacityReservation", "bought")])
def test_no_deletion_waits_for_a_spare(key):
    fleet = settled(platform(), b.autoscaled(needs=1))
    fleet.objects[key]["metadata"]["deletionTimestamp"] = b.stamp()
    result = fleet.plan()
    assert (needed(result), spares(result), len(result["nodes"])) == ({"model": 1}, {}, 1)


def test_spares_go_when_they_are_turned_off():
    fleet = settled(platform(), b.autoscaled(needs=1))
    assert len(fleet.apply(b.autoscaled(needs=1, autoscaling=NO_SPARES)).plan()["replicas"]) == 1


def test_a_fixed_count_takes_over_from_the_spares():
    fleet = settled(platform(), b.autoscaled(needs=1))
    result = fleet.apply(b.deployment(replicas=3)).plan()
    assert (needed(result), spares(result), fleet.last.written) == ({"model": 3}, {}, {})


def test_adding_autoscaling_keeps_the_replicas_that_run():
    fleet = settled(platform(), b.deployment(replicas=6))
    assert needed(fleet.apply(b.autoscaled()).plan()) == {"model": 6}
    assert needed(fleet.apply(b.autoscaled(most=5)).plan()) == {"model": 5}


def test_explain_says_why_the_count_is_what_it_is():
    deployment = b.autoscaled(needs=1)
    deployment["status"]["autoscaling"]["message"] = "There are 9 requests in flight."
    result = Planned(platform(), deployment).plan
    explained = explain_deployment(result, result.deployments["team", "model"])
    assert explained["summary"] == "1 of 1 replicas are placed, 1 on reserved capacity."
    assert explained["details"][0] == "It needs 1 replica, of 0 to 10 allowed. There are 9 requests in flight."
    assert explained["details"][1].startswith("It has 3 spare replicas: no other GPUs")
    assert "Nothing needs 3" in explain_reservation(result, result.snapshot.supply.reservations["bought"])["summary"]


def _without_spares(fleet):
    """The same fleet, as if the spares that no deployment is about to need had never been there."""
    other = LiveFleet(settings=fleet.settings)
    other.objects, other.now = copy.deepcopy(fleet.objects), fleet.now
    for key, document in list(other.objects.items()):
        if labels.SPARE in document["metadata"].get("annotations", {}):
            del other.objects[key]
        elif "autoscaling" in document.get("spec", {}):
            document["spec"]["autoscaling"] |= NO_SPARES
    return other


@pytest.mark.parametrize("seed", [*range(6), 31, 33, 117])
def test_spares_never_add_cost_or_keep_work_out_and_the_fleet_comes_to_rest(seed):
    rng = random.Random(seed)
    pools = b.reserved_first("small", most=6), b.reserved_first("large", most=rng.randint(2, 5))
    slots = {"few": rng.randint(0, 4), "many": rng.randint(1, 3)}
    fleet = LiveFleet(
        b.machine("small", 1, 1),
        b.machine("large", 4, 3),
        b.cluster("east", *pools),
        b.cluster("west", *pools),
        b.reservation("few", slots["few"], "small"),
        b.reservation("many", slots["many"], "large"),
    )
    shapes = {
        f"model-{number}": {
            "gpus": rng.choice((1, 1, 2, 4)),
            "most": rng.randint(3, 9),
            "minClusters": rng.choice((1, 1, 2)),
        }
        for number in range(3)
    }
    for step in range(8):
        for name in rng.sample(list(shapes), 2):
            image = rng.choice((b.STAND_IN,) * 3 + ("vllm/vllm-openai:next",))
            fleet.apply(b.autoscaled(name, needs=rng.randint(0, 4), image=image, **shapes[name]))
        fleet.plan(save=rng.random() < 0.5)
        if rng.random() < 0.7:
            fleet.carry_out().settle()
        fleet.apply(b.deployment("fixed", rng.randint(0, 4), gpus=2))
        baseline = _without_spares(fleet).plan(save=False)
        result = fleet.plan(save=False)
        assert result["addedHourlyCost"] <= baseline["addedHourlyCost"], step
        assert len(result["unplaced"]) <= len(baseline["unplaced"])
        for node in fleet.last.nodes:
            assert min(node.free) >= 0
            assert node.reservation or not fleet.last.spares.issuperset(node.occupants)
        assert Counter(node["reservation"] for node in result["nodes"] if node["reservation"]) <= Counter(slots)
        assert all(len(each.spares) <= each.demand.most_spares for each in fleet.last.deployments.values())
        fleet.carry_out()
