"""A dump of a live fleet has no pods and no DaemonSets, and plans as the controller does all the same."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from earmark.planner.settings import Settings
from tests import builders as b
from tests.planner.live_fleet import LiveFleet, daemon_set, gpu_pods
from tests.planner.planning import Planned

MACHINE = b.machine("big", 8, price=6, capacity={"cpu": 32, "memory": "64Gi", "pods": 6})
LARGER = b.machine("larger", 8, price=9, capacity={"cpu": 96, "memory": "256Gi", "pods": 6})
SUPPLY = MACHINE, LARGER, b.cluster("east", b.reserved_first("big"), b.pool("larger")), b.reservation(count=1, of="big")
NO_SAVINGS = Settings(budget=0)

sizes = st.tuples(st.integers(1, 3), st.integers(1, 8), st.sampled_from([1, 8, 15, 30]))


def decisions(report):
    return {name: report[name] for name in ("nodes", "replicas", "removed", "unplaced", "runningPods", "reservations")}


@given(pods=st.lists(sizes, max_size=3), models=st.lists(sizes, min_size=2, max_size=3), daemon_cpu=st.integers(0, 4))
def test_a_change_is_planned_alike_from_a_dump_and_by_the_controller(pods, models, daemon_cpu):
    *running, added = (
        b.deployment(f"model-{index}", count, gpus=gpus, resources={"cpu": cpu})
        for index, (count, gpus, cpu) in enumerate(models)
    )
    workloads = [gpu_pods(count, gpus, f"job-{index}", cpu=cpu) for index, (count, gpus, cpu) in enumerate(pods)]
    fleet = LiveFleet(SUPPLY, daemon_set(cpu=daemon_cpu), running, workloads, settings=NO_SAVINGS)
    fleet.settle()
    from_dump = Planned(copy.deepcopy(fleet.dump()), added, now=fleet.now, settings=NO_SAVINGS)
    assert decisions(from_dump.report) == decisions(fleet.apply(added).plan())


@pytest.mark.parametrize(("gpus", "nodes"), [(2, 1), (3, 2)])
def test_a_dump_from_release_0_1_has_only_the_gpus_of_its_pods(gpus, nodes):
    fleet = LiveFleet(SUPPLY, gpu_pods(1, 6))
    fleet.settle()
    (node,) = fleet.all("NodeGroup")[0]["status"]["nodes"]
    del node["podRequests"], node["podDevices"]
    planned = Planned(fleet.dump(), b.deployment(gpus=gpus))
    assert len(planned.nodes) == nodes
    assert planned.report["runningPods"] == [{"node": node["name"], "namespace": "team", "gpus": 6}]
    assert "the input lacks the ordinary pods on 1 node" in planned.warnings


def test_a_daemon_set_that_is_both_recorded_and_given_counts_once():
    fleet = LiveFleet(SUPPLY, daemon_set(cpu=2))
    assert Planned(fleet.dump(), daemon_set(cpu=2), b.deployment(resources={"cpu": 30})).types == {"big": 1}
    assert Planned(fleet.dump(), daemon_set("new", cpu=1), b.deployment(resources={"cpu": 30})).types == {"larger": 1}


@pytest.mark.parametrize("record", ["", "[]", "{}", '{"metadata": {}, "spec": {"containers": 1}}'])
def test_a_damaged_record_of_a_daemon_set_stops_nothing(record):
    east = b.cluster("east", b.pool()) | {"status": {"daemonSets": {"agent": record}}}
    assert Planned(b.machine(), east, b.deployment()).unplaced == {}


def test_scaling_down_takes_the_replica_that_the_controller_would():
    """The dearest is the only one that serves, so it stays."""
    fleet = LiveFleet(SUPPLY, b.deployment(replicas=2, gpus=8), settings=NO_SAVINGS)
    fleet.settle()
    del fleet.all("ModelReplica")[0]["status"]
    from_dump = Planned(copy.deepcopy(fleet.dump()), b.deployment(gpus=8), settings=NO_SAVINGS)
    assert (decisions(from_dump.report), from_dump.cost) == (decisions(fleet.apply(b.deployment(gpus=8)).plan()), 6)
