"""A pod that does not fit the node that was bought for it gets another or a reason, and launches come to an end."""

import pytest

from tests import builders as b
from tests.planner.real_nodes import RealNodes

SMALL = [f"m{generation}.large" for generation in range(1, 7)]
TYPES = [b.sized(name, 2, 8, f"0.1{index}") for index, name in enumerate(SMALL)], b.sized("m1.xlarge", 4, 16, 0.3)
EAST = b.cluster("east", b.choosing(labels={"tier": "batch"}))
TAINT = {"key": "example.com/agent-not-ready", "effect": "NoSchedule"}


def reason(fleet):
    (unplaced,) = fleet.report["unplaced"]
    return unplaced["reason"]


def test_a_type_with_less_memory_is_not_bought_again_once_its_node_has_gone():
    fleet = RealNodes(TYPES[0][0], TYPES[1], EAST, b.pod(memory="7800Mi"))
    fleet.allocatable = {"m1.large": {"memory": "7500Mi"}}
    fleet.run(minutes=60).apply(b.pod("later", memory="7800Mi"), b.pod("last", memory="7800Mi"))
    assert fleet.run(minutes=60).pending == []
    assert (fleet.launched.count("m1.large"), set(fleet.types)) == (1, {"m1.xlarge"})


@pytest.mark.parametrize(
    "difference",
    [{"allocatable": {name: {"memory": "7500Mi"} for name in SMALL}}, {"daemon_requests": {"cpu": 600, "pods": 1}}],
    ids=["less memory", "a static pod"],
)
def test_after_two_types_of_one_size_the_next_size_is_bought(difference):
    fleet = RealNodes(TYPES, EAST, b.pod(cpu="1500m", memory="7800Mi"))
    vars(fleet).update(difference)
    assert (fleet.run(minutes=60).pending, fleet.types) == ([], ["m1.xlarge"])
    assert fleet.launched == ["m1.large", "m2.large", "m1.xlarge"]


def test_a_pod_that_no_real_node_holds_is_told_so_until_the_pools_settings_change():
    fleet = RealNodes(TYPES[0][0], EAST, b.pod(memory="7800Mi"))
    fleet.allocatable = {"m1.large": {"memory": "7500Mi"}}
    assert (fleet.run(minutes=60).types, fleet.launched) == ([], ["m1.large"])
    assert "300Mi short" in reason(fleet)
    fleet.allocatable = {}
    assert fleet.apply(b.cluster("east", b.choosing(most=5, labels={"tier": "web"}))).run(minutes=10).pending == ["pod"]
    assert fleet.apply(b.cluster("east", b.choosing(image="ami-0123456789abcdef0"))).run(minutes=10).pending == []


def test_a_pod_waits_for_a_taint_that_passes():
    fleet = RealNodes(TYPES, EAST, b.pod())
    fleet.taints = [TAINT]
    fleet.run(minutes=8).taints = []
    assert (fleet.run(minutes=30).pending, fleet.launched) == ([], ["m1.large"])


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        ({"taints": [TAINT]}, "taint not tolerated (example.com/agent-not-ready:NoSchedule)"),
        ({"lost_labels": ["tier"]}, "node selector not matched (tier In batch)"),
        ({"turns_down": lambda node: True}, "FailedScheduling"),
    ],
    ids=["taint", "label", "unknown"],
)
def test_a_pool_whose_nodes_never_take_a_pod_is_tried_less_and_less_often(difference, words):
    fleet = RealNodes(TYPES, EAST, b.pod(nodeSelector={"tier": "batch"}))
    vars(fleet).update(difference)
    assert (fleet.run(minutes=60).types, fleet.launched) == ([], ["m1.large", "m2.large"])
    assert words in reason(fleet)
    assert (fleet.run(minutes=130).types, len(fleet.launched)) == ([], 4)
    vars(fleet).update(taints=[], lost_labels=(), turns_down=lambda node: False)
    assert fleet.run(minutes=60).pending == []


def test_another_type_is_bought_and_other_pods_still_get_the_first():
    fleet = RealNodes(TYPES, EAST, b.pod(cpu=2))
    fleet.turns_down = lambda node: node.labels["node.kubernetes.io/instance-type"] == "m1.large"
    assert (fleet.run(minutes=30).pending, fleet.types) == ([], ["m2.large"])
    assert fleet.apply(b.pod("other")).run(minutes=2).types == ["m1.large", "m2.large"]


def test_a_pod_that_a_node_in_use_does_not_take_gets_a_new_one_of_the_same_type():
    fleet = RealNodes(TYPES, EAST, b.pod("first", annotations={"earmark.dev/do-not-disrupt": "true"})).run(minutes=6)
    fleet.apply(b.pod("second", memory="2Gi")).turns_down = lambda node: len(fleet.launched) == 1
    assert (fleet.run(minutes=30).pending, fleet.launched) == ([], ["m1.large", "m1.large"])
