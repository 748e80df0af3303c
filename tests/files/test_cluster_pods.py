"""What files say about a cluster's Nodes, budgets and referenced objects reaches the planner."""

import pytest

from earmark.files.cluster_pods import read_pods
from earmark.files.documents import Document
from earmark.files.manifests import read_manifests

EAST = {"modelplane.ai/cluster": "east"}
WEST = {"modelplane.ai/cluster": "west"}


def made(kind, name, labels=None, version="v1", **fields):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels or {}}} | fields


def pod(name, labels, **spec):
    return made("Pod", name, labels, spec={"containers": [{"name": "main"}]} | spec)


def read(*documents):
    given = read_manifests([Document("test", list(documents))])
    return given, *read_pods(given)


def test_a_node_is_read_into_its_cluster():
    node = made("Node", "a", EAST, status={"allocatable": {"cpu": 2}})
    given, clusters, _ = read(node, pod("web", WEST))
    assert not given.errors
    assert clusters["east"].nodes["a"].allocatable == {"cpu": 2000}
    assert not clusters["west"].nodes


def test_an_object_without_a_cluster_serves_those_that_have_none_of_their_own():
    budget = made("PodDisruptionBudget", "web", version="policy/v1", spec={}, status={"disruptionsAllowed": 2})
    namespaces = made("Namespace", "shop", {"tier": "any"}), made("Namespace", "shop", WEST | {"tier": "west"})
    _, clusters, _ = read(*namespaces, budget, pod("web", EAST), pod("web", WEST))
    assert [cluster.namespaces["shop"]["tier"] for cluster in clusters.values()] == ["any", "west"]
    assert [cluster.budgets[0].allowed for cluster in clusters.values()] == [2, 2]


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (made("Node", "a", EAST, spec={"taints": [{"key": "k"}]}), "spec.taints[0].effect: required"),
        (made("Node", "a", EAST, status={"allocatable": {"cpu": "many"}}), "status.allocatable.cpu"),
        (made("Namespace", "a", ["x"]), "metadata.labels: must be a mapping"),
        (made("PodDisruptionBudget", "a", version="policy/v1", spec={"selector": "app"}), "spec.selector"),
    ],
)
def test_a_malformed_object_is_an_error(document, words):
    given, _, _ = read(document)
    assert words in given.errors[0]


@pytest.mark.parametrize(
    ("spec", "allowed"),
    [({"minAvailable": 3}, 1), ({"minAvailable": "50%"}, 1), ({"maxUnavailable": 3}, 2), ({"maxUnavailable": 0}, 0)],
)
def test_a_budget_without_a_status_allows_what_its_spec_leaves(spec, allowed):
    pods = [*(pod(f"web-{index}", EAST, nodeName="a") for index in range(4)), pod("pending", EAST)]
    _, clusters, _ = read(*pods, made("PodDisruptionBudget", "web", version="policy/v1", spec=spec | {"selector": {}}))
    assert clusters["east"].budgets[0].allowed == allowed
