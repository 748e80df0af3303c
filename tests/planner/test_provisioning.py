"""Which pending pods Earmark provides nodes for."""

import pytest

from earmark.planner.output.pending_pods import pending_pods
from tests import builders as b
from tests.planner.planning import Planned

POOL, NODE_POOL = "modelplane.ai/pool", "karpenter.sh/nodepool"
MOVED = {"matchLabels": {"moved": "yes"}}
KARPENTER = {"otherAutoscalers": {"names": ["Karpenter"]}}
PINNED = {"conditions": [{"type": "PodsKeptApart", "status": "True", "reason": "SelectedPodsPinned"}]}


def planned(pods, status=None, *others, **selection):
    cluster = b.cluster("east", b.choosing("ours"), **({"pods": selection} if selection else {}))
    moved = b.namespace("search")
    moved["metadata"]["labels"] = MOVED["matchLabels"]
    return Planned(b.sized("c5.large", 2, 4, 0.085), cluster | {"status": status or {}}, moved, pods, *others)


def placed(*args, **selection):
    result = planned(*args, **selection)
    assert result.errors == []
    return {pod["name"] for pod in result.report["pods"]}


PODS = [
    b.pod("plain"),
    b.pod("labelled", labels=MOVED["matchLabels"]),
    b.pod("searching", namespace="search"),
    b.pod("both", namespace="search", labels=MOVED["matchLabels"]),
]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({}, {"plain", "labelled", "searching", "both"}),
        ({"provision": "All"}, {"plain", "labelled", "searching", "both"}),
        ({"provision": "None", "podSelector": MOVED}, set()),
        ({"provision": "Selected", "namespaceSelector": MOVED}, {"searching", "both"}),
        ({"provision": "Selected", "podSelector": MOVED}, {"labelled", "both"}),
        ({"provision": "Selected", "namespaceSelector": MOVED, "podSelector": MOVED}, {"both"}),
        (
            {"provision": "Selected", "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "team"}}},
            {"plain", "labelled"},
        ),
        (
            {
                "provision": "Selected",
                "podSelector": {"matchExpressions": [{"key": "moved", "operator": "DoesNotExist"}]},
            },
            {"plain", "searching"},
        ),
    ],
)
def test_the_selection(selection, expected):
    assert placed(PODS, **selection) == expected


@pytest.mark.parametrize("selection", [{"provision": "Selected"}, {"podSelector": MOVED}, {"provision": "Some"}])
def test_a_selection_that_says_too_little_is_an_error(selection):
    (error,) = planned(PODS, **selection).errors
    assert "spec.pods.provision" in error


@pytest.mark.parametrize(
    ("wish", "is_ours"),
    [
        ({}, False),
        ({"nodeSelector": {POOL: "ours"}}, True),
        ({"nodeSelector": {NODE_POOL: "ours"}}, True),
        (b.on_nodes([(POOL, "Exists", [])]), True),
        (b.on_nodes([(POOL, "NotIn", ["other"])]), False),
        (b.on_nodes([(NODE_POOL, "Exists", [])]), False),
        (b.on_nodes([(NODE_POOL, "In", ["ours", "theirs"])]), False),
        (b.on_nodes([(POOL, "In", ["ours"])], [("kubernetes.io/os", "In", ["linux"])]), False),
    ],
)
def test_beside_another_autoscaler_a_pod_must_accept_no_other_node(wish, is_ours):
    result = planned([b.pod(**wish)], KARPENTER)
    assert (len(result.nodes), result.unplaced) == (is_ours, {})
    assert ("1 pending pod left out: It is left to Karpenter" in result.warnings) != is_ours


def test_a_name_that_karpenter_has_too_requires_no_pool_of_ours():
    status = {"otherAutoscalers": {"names": ["Karpenter"], "sharedPoolNames": ["ours"]}}
    pods = [b.pod("either", nodeSelector={NODE_POOL: "ours"}), b.pod("ours", nodeSelector={POOL: "ours"})]
    assert placed(pods, status) == {"ours"}


def test_a_selected_pod_that_admission_would_not_pin_is_left_to_the_other_autoscaler():
    pods = [
        b.pod("plain"),
        b.pod("system", namespace="kube-system"),
        b.pod("any-node-pool", **b.on_nodes([(NODE_POOL, "Exists", [])])),
        b.pod("ours", nodeSelector={POOL: "ours"}),
    ]
    everything = {"provision": "Selected", "namespaceSelector": {}}
    assert placed(pods, KARPENTER, **everything) == {"ours"}
    assert placed(pods, KARPENTER | PINNED, **everything) == {"plain", "ours"}


def test_a_pod_that_only_earmark_could_serve_is_told_that_it_is_not_selected():
    result = planned([b.pod(nodeSelector={POOL: "ours"})], provision="None")
    assert "spec.pods.provision is None" in result.reasons["pod"]


def test_a_running_pod_keeps_its_node_when_it_is_no_longer_selected():
    first = planned([b.pod()])
    after = first.then(list(first.bound()), b.cluster("east", b.choosing("ours"), pods={"provision": "None"}))
    assert after.nodes.keys() == first.nodes.keys()


def test_pending_pods_are_counted_by_reason_and_none_is_lost_to_the_limit():
    too_large = [b.pod(f"large-{cpu}", cpu) for cpu in range(10, 40)]
    entries = pending_pods(planned([*b.pods(7), *too_large]).plan, "east")
    assert (entries[0].reason, entries[0].count, entries[0].names[0]) == ("WaitingForNodes", 7, "team/pod-0")
    assert (len(entries), sum(entry.count for entry in entries)) == (16, 37)
