"""A real Node corrects the estimate of its type."""

import pytest

from earmark.files.manifests import Manifests
from earmark.files.what_if import read_pods
from earmark.planner.snapshot import Snapshots
from tests import builders as b
from tests.planner.planning import Planned
from tests.planner.supply.test_expected_nodes import GPU, listing, room

EAST = listing(b.choosing())
ESTIMATE = 3720, 14162, 55, 88
REAL = {"cpu": "3920m", "memory": "14800Mi", "pods": "58", "ephemeral-storage": "80Gi"}


def node(name="node-1", marks=None, **allocatable):
    metadata = {"name": name, "labels": {"modelplane.ai/cluster": "east"} | (marks or {})}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"allocatable": REAL | allocatable}}


def group(*names, east=EAST, **fields):
    (planned,) = Planned(east, b.pod()).state()
    nodes = [f"{planned['metadata']['name']}-{index}" for index in range(len(names))]
    statuses = [{"name": own, "nodeName": name, "ready": True} | fields for own, name in zip(nodes, names, strict=True)]
    return planned | {"spec": planned["spec"] | {"size": len(nodes), "nodes": nodes}, "status": {"nodes": statuses}}


def test_the_smallest_node_counts_upward_and_downward():
    assert room(EAST, group("node-1", "node-2"), node(), node("node-2", memory="14790Mi")) == (3920, 14790, 58, 80)


def test_a_node_without_its_group_is_known_by_its_labels():
    of_type = {"node.kubernetes.io/instance-type": "g6.xlarge"}
    assert room(EAST, node(marks=of_type | {"modelplane.ai/pool": "any"})) == (3920, 14800, 58, 80)
    assert room(EAST, node(marks=of_type | {"karpenter.sh/nodepool": "any"})) == ESTIMATE


def test_a_node_that_has_drifted_teaches_nothing():
    assert room(EAST, group("node-1", outdated={"reason": "Drifted", "message": ""}), node()) == ESTIMATE


def test_only_pools_with_the_same_settings_learn_from_each_other():
    east = listing(b.choosing(), b.choosing("same", labels={"a": "b"}), b.choosing("tuned", kubelet={"maxPods": 20}))
    supply = Planned(east, group("node-1"), node()).plan.snapshot.supply
    memory = {offering.pool.spec.name: offering.allocatable["memory"] for offering in supply.offerings}
    assert memory == {"any": str(14800 * 2**20), "same": str(14800 * 2**20), "tuned": "14162Mi"}


def test_an_instance_type_stays_the_upper_limit():
    stated = b.instance_type("g6.xlarge", capacity={"cpu": 3, "memory": "15Gi"})
    assert room(EAST, stated, group("node-1"), node())[:2] == (3000, 14800)


@pytest.mark.parametrize(
    ("advertised", "wanted", "fits"),
    [
        ({GPU: "0"}, {GPU: 1}, True),
        ({GPU: "4"}, {GPU: 3}, True),
        ({"example.com/fuse": "2"}, {"example.com/fuse": 3}, False),
    ],
)
def test_a_device_plugin_counts_once_it_advertises(advertised, wanted, fits):
    promise = b.overlay(capacity={"example.com/fuse": 10})
    full = b.pod("first", cpu=3, nodeName="node-1")
    planned = Planned(EAST, promise, group("node-1"), node(**advertised), full, b.pod(extended=wanted))
    assert (planned.errors, len(planned.nodes)) == ([], 1 + fits)


def test_a_static_pod_is_expected_on_the_next_node():
    static = b.pod("proxy", cpu="400m", memory="100Mi", nodeName="node-1")
    static["metadata"]["ownerReferences"] = [{"kind": "Node", "name": "node-1"}]
    assert room(EAST, group("node-1"), node(), static) == (3520, 14700, 57, 80)


def test_replicas_go_by_the_real_node_too():
    east = listing(b.pool("l4"))
    fleet = east, b.inference_class("l4", instance_type="g6.xlarge"), b.deployment(resources={"memory": "14500Mi"})
    marks = {"node.kubernetes.io/instance-type": "g6.xlarge", "modelplane.ai/pool": "l4"}
    assert (Planned(fleet).unplaced, Planned(fleet, node(marks=marks)).unplaced) == ({"model": 1}, {})


def test_the_newest_record_is_kept_when_the_quota_of_groups_is_used_up():
    types = [b.sized(f"t{index:02}.large") for index in range(31)]
    east = b.cluster("east", b.choosing())
    groups = [Planned(one_type, east, b.pod()).state()[0] for one_type in types]
    empty = [stored | {"spec": stored["spec"] | {"size": 0, "nodes": []}} for stored in groups]
    last = max(empty, key=lambda stored: stored["metadata"]["name"])
    last["status"] = {"observedNode": {"allocatable": {"memory": "3Gi"}}, "lastJoinTime": b.stamp()}
    kept = [planned.name for planned in Planned(types, east, empty).plan.groups]
    assert (len(kept), last["metadata"]["name"] in kept) == (29, True)


def test_ready_replicas_stay_on_a_node_whose_disk_is_smaller_than_was_assumed():
    model = b.deployment(replicas=2, resources={"ephemeral-storage": "60Gi"})
    first = Planned(b.machine(gpus=2, capacity={"ephemeral-storage": "1Ti"}), b.cluster("east", b.pool()), model)
    for step in first.then(b.instance_type(), started=True).until_quiet():
        assert (step.seats, len(step.nodes), step.plan.removed) == (first.seats, 1, {})


def test_the_supply_is_made_again_only_when_a_node_shows_something_new():
    given, snapshots = Manifests(), Snapshots(what_if=True)

    def supply_with(*documents):
        for document in documents:
            given.objects.pop((document["kind"], "", document["metadata"]["name"]), None)
            given.add("test", document)
        return snapshots.take(given.objects.values(), *read_pods(given)).supply

    first = supply_with(EAST, group("node-1"), node())
    assert supply_with(group("node-1", "node-2"), node("node-2", {"rack": "7"})) is first
    assert supply_with(group("node-1", "node-2", "node-3"), node("node-3", memory="14Gi")) is not first
