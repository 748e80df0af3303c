"""The words in which an owner objects to a pod's disruption, and how long the objection lasts."""

import pytest

from earmark.api import labels
from earmark.planner.demand.cluster_pods import node_of
from tests import builders as b
from tests.planner.live_fleet import LiveFleet

KARPENTER, SAFE_TO_EVICT = "karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict"
POOL = b.sized("small", 2, 4, 0.1), b.sized("large", 16, 32, 1), b.cluster("east", b.choosing())


def alone_on_a_large_node(annotations, **status):
    fleet = LiveFleet(POOL, b.pod("large", cpu=12), b.pod(annotations=annotations))
    fleet.plan()
    del fleet.carry_out().objects["Pod", "large"]
    fleet.objects["Pod", "pod"]["status"] |= {"startTime": b.stamp()} | status
    return fleet


def moves(fleet):
    fleet.plan()
    return bool(fleet.emptying())


@pytest.mark.parametrize(
    ("annotations", "is_moved"),
    [
        ({SAFE_TO_EVICT: "false"}, False),
        ({SAFE_TO_EVICT: "on-completion"}, False),
        ({SAFE_TO_EVICT: "true"}, True),
        ({SAFE_TO_EVICT: "true", KARPENTER: "true"}, False),
        ({"karpenter.sh/do-not-evict": "true"}, False),
        ({KARPENTER: "false"}, True),
        ({KARPENTER: "-5h"}, True),
        ({KARPENTER: "500"}, True),
        ({KARPENTER: "99999999999h"}, False),
    ],
)
def test_an_objection_holds_a_pod(annotations, is_moved):
    assert moves(alone_on_a_large_node(annotations).wait(hours=1)) == is_moved


@pytest.mark.parametrize("key", [KARPENTER, "earmark.dev/do-not-disrupt"])
@pytest.mark.parametrize("duration", ["90m", "1h30m", "1.5h", "5399s1000ms"])
def test_a_duration_ends_by_itself(key, duration):
    fleet = alone_on_a_large_node({key: duration})
    assert (moves(fleet.wait(minutes=89)), moves(fleet.wait(minutes=1))) == (False, True)


def test_a_duration_has_not_begun_while_the_start_is_unknown():
    assert not moves(alone_on_a_large_node({KARPENTER: "1m"}, startTime=None).wait(days=1))


@pytest.mark.parametrize(
    ("metadata", "is_protected"),
    [
        ({"annotations": {"karpenter.sh/do-not-consolidate": "true"}}, True),
        ({"annotations": {labels.SCALE_DOWN_DISABLED: "true"}}, True),
        ({"annotations": {labels.SCALE_DOWN_DISABLED: "true"}, "labels": {labels.NODE_GROUP: "ours"}}, False),
    ],
)
def test_a_node_is_protected_by_any_annotation_but_earmarks_own(metadata, is_protected):
    assert node_of({"metadata": metadata, "spec": {}}).do_not_disrupt == is_protected
