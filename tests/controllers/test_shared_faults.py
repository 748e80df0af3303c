"""Which faults count as shared, and when a stuck repair stops using up the budget. These need no API server."""

import pytest

from earmark.api.kinds import parse
from earmark.api.node_group import NodeGroup
from earmark.controllers.nodegroup.budget import RepairBudget
from earmark.controllers.nodegroup.health import ClusterNodes, Health, Member, members_of, shared_faults
from earmark.planner.settings import Settings
from tests import builders as b

GPU = frozenset({"gpu.nvidia.com"})


def members(name, count, health=Health.HEALTHY, zone=None, **fields):
    return [Member(f"{name}-{index}", health, zone, **fields) for index in range(count)]


OTHERS = members("other", 30, zone="elsewhere", group="others")
CASES = {
    "one of two": (False, members("sick", 1, Health.NOT_READY), members("well", 1)),
    "two of two": (True, members("sick", 2, Health.NOT_READY), []),
    "a cluster's only node": (True, members("sick", 1, Health.ABSENT), []),
    "two of nine": (True, members("sick", 2, Health.NOT_READY), members("well", 7)),
    "two of ten": (False, members("sick", 2, Health.NOT_READY), members("well", 8)),
    "two kinds of fault": (True, members("a", 1, Health.ABSENT) + members("b", 1, Health.NO_DEVICES), members("c", 2)),
    "a zone": (True, members("sick", 2, Health.NOT_READY, zone="a"), OTHERS),
    "a group": (True, members("sick", 2, Health.NOT_READY, group="a"), OTHERS),
    "a group's only node": (False, members("sick", 1, Health.NOT_READY, zone="a", group="a"), OTHERS),
    "a driver's only user": (True, members("sick", 1, Health.NO_DEVICES, drivers=GPU), OTHERS),
    "the kubelet of a driver's only user": (False, members("sick", 1, Health.NOT_READY, drivers=GPU), OTHERS),
    "one of a driver's users": (False, members("a", 1, Health.NO_DEVICES, drivers=GPU), members("b", 1, drivers=GPU)),
    "machines that are starting": (False, members("new", 9, Health.ABSENT, is_joining=True), members("well", 1)),
    "starting during an outage": (
        True,
        members("new", 20, Health.ABSENT, is_joining=True) + members("sick", 2, Health.NOT_READY),
        [],
    ),
}


@pytest.mark.parametrize(("is_shared", "unhealthy", "healthy"), CASES.values(), ids=CASES)
def test_whether_a_fault_is_shared(is_shared, unhealthy, healthy):
    expected = {member.node_name for member in unhealthy} if is_shared else set()
    assert shared_faults(unhealthy + healthy).keys() == expected


def group_with(*nodes):
    spec = {"clusterName": "east", "poolName": "pool", "capacityType": "spot", "size": 0}
    return parse(
        NodeGroup, b.manifest("NodeGroup", "group", spec, group="earmark.dev") | {"status": {"nodes": [*nodes]}}
    )


@pytest.mark.parametrize("is_cordoned", [False, True])
def test_the_nodes_of_other_tools_show_a_shared_fault_unless_they_are_cordoned(is_cordoned):
    def node(status, **spec):
        return {"metadata": {}, "spec": spec, "status": {"conditions": [{"type": "Ready", "status": status}]}}

    nodes = {"ours": node("Unknown"), "theirs": node("Unknown", unschedulable=is_cordoned), "well": node("True")}
    found = members_of(ClusterNodes(nodes, frozenset()), [group_with({"name": "n", "nodeName": "ours"})], {})
    assert ("ours" in shared_faults(found)) != is_cordoned


@pytest.mark.parametrize(("minutes", "may_start"), [(59, False), (61, True)])
def test_a_repair_that_an_earlier_leader_began_counts_until_it_is_stuck(minutes, may_start):
    repair = {"node": "first", "since": b.stamp(minutes=-minutes)}
    groups = [group_with({"name": "first", "nodeName": "sick", "repair": repair})]
    assert RepairBudget(Settings()).claim("second", groups, b.NOW) == may_start
