"""Gangs and replicas of several engines fill nodes as tightly as single pods do."""

import pytest

from benchmarks.gangs import SmallFleet
from benchmarks.synthetic import Synthetic
from tests import builders as b
from tests.planner.hard_rules import faults
from tests.planner.planning import Planned

BIG = b.machine("big", 8, price=6, memory="80Gi")
EAST = b.cluster("east", b.reserved_first("big", most=1000))


def valid(*documents):
    planned = Planned(*documents)
    assert list(faults(planned)) == []
    return planned


@pytest.mark.parametrize("seed", range(45))
def test_a_small_fleet_is_placed_as_well_as_by_an_exact_solve(seed):
    fleet = SmallFleet(seed)
    planned, optimum = fleet.planned(), fleet.optimum()
    assert planned.placed == optimum.placed
    assert optimum.cost - 0.01 <= planned.cost <= 1.02 * optimum.cost + 0.01


def on_its_own(fleet, suffix):
    """Return a small fleet's manifests, renamed and with selectors so that it shares nothing with another."""
    fleet.pools = [pool._replace(cluster=pool.cluster + suffix, region=pool.region + suffix) for pool in fleet.pools]
    fleet.reservations = [
        bought._replace(name=bought.name + suffix, region=bought.region + suffix) for bought in fleet.reservations
    ]
    fleet.deployments = [
        wanted._replace(name=wanted.name + suffix, region=wanted.region and wanted.region + suffix)
        for wanted in fleet.deployments
    ]
    for document in b.flattened(fleet.manifests()):
        if document["kind"] == "InferenceCluster":
            document["metadata"]["labels"]["part"] = suffix
        elif document["kind"] == "ModelDeployment":
            template = document["spec"]["template"]["spec"]
            template.setdefault("clusterSelector", {"matchLabels": {}})["matchLabels"]["part"] = suffix
        yield document


def test_a_fleet_too_large_for_one_solve_is_placed_as_well_as_its_parts():
    seeds = range(36, 48)
    optima = [SmallFleet(seed).optimum() for seed in seeds]
    planned = valid([list(on_its_own(SmallFleet(seed), str(seed))) for seed in seeds])
    assert len(planned.report["replicas"]) == sum(sum(optimum.placed) for optimum in optima)
    assert planned.cost <= 1.02 * sum(optimum.cost for optimum in optima)


@pytest.mark.parametrize(
    ("nodes", "replicas", "engine"),
    [
        (3, 3, {"gpus": 4, "pods": 2}),
        (301, 301, {"gpus": 4, "pods": 2}),
        (5, 3, {"gpus": 4, "pods": 3}),
        (7, 9, {"gpus": 2, "pods": 3}),
        (3, 1, {"gpus": 4, "pods": 2, "copies": 3}),
    ],
    ids=str,
)
def test_gangs_fill_an_odd_number_of_reserved_nodes(nodes, replicas, engine):
    planned = valid(BIG, EAST, b.reservation(count=nodes, of="big"), b.deployment(replicas=replicas, **engine))
    assert (planned.unplaced, planned.cost) == ({}, 0)


def test_gangs_fill_many_small_reservations_on_many_clusters():
    clusters = [b.cluster(f"c{n}", b.strict(f"r{n}", "big")) for n in range(60)]
    bought = [b.reservation(f"r{n}", 3, of="big") for n in range(60)]
    assert valid(BIG, clusters, bought, b.deployment(replicas=180, gpus=4, pods=2)).unplaced == {}


def test_single_pods_leave_a_small_gang_room_on_two_nodes():
    wanted = b.deployment("single", 2, gpus=4), b.deployment("gang", 4, pods=2)
    assert valid(BIG, EAST, b.reservation(count=2, of="big"), wanted).cost == 0


def test_new_gangs_use_running_nodes_and_new_ones_together():
    fleet = BIG, EAST, b.reservation(count=3, of="big"), b.deployment("running", gpus=2)
    planned = Planned(fleet).then(b.deployment("gang", 5, gpus=2, pods=2), started=True, save=False)
    assert (planned.unplaced, planned.cost, planned.report["removed"]) == ({}, 0, [])


def test_a_leader_without_gpus_gets_its_cpus_beside_some_worker():
    leader = b.member(gpus=0, role="Leader", resources={"cpu": 6})
    gang = b.engine() | {"members": [leader, b.member(gpus=4, role="Worker", worker={"nodes": 2})]}
    machine, east = b.machine("big", 8, capacity={"cpu": 8}), b.cluster("east", b.pool("big", most=3))
    planned = valid(machine, east, b.deployment(replicas=4, engines=[gang]))
    leaders = {replica["pods"][0]["node"] for replica in planned.report["replicas"]}
    assert (planned.unplaced, len(leaders)) == ({"model": 1}, 3)


def test_a_large_fleet_with_gangs_and_two_engines_costs_little_more_than_its_bound():
    fleet = Synthetic(1, 20, mixed=True)
    planned = valid(list(fleet.manifests()))
    assert planned.unplaced == {}
    assert planned.cost <= 1.02 * fleet.least_cost()
