"""A cluster moves from Karpenter to Earmark step by step and back, on the real scheduler and admission."""

import json

import pytest

from tests import builders as b
from tests.driving import as_list, becomes, eventually
from tests.fleet.karpenter import Karpenter

pytestmark = pytest.mark.fleet

EAST, POOL, NODE_POOL = "--context=east", "modelplane.ai/pool", "karpenter.sh/nodepool"
PIN = {"key": POOL, "operator": "Exists"}
MOVED = {"provision": "Selected", "namespaceSelector": {"matchLabels": {"earmark": "enabled"}}}


def whole_node(name, namespace, **spec):
    return b.pod(name, "1500m", namespace=namespace, **spec)


def create(fleet, *documents):
    fleet.kubectl(EAST, "create", "-f", "-", input=as_list(*documents))


def owners(fleet):
    """Whose node each pod is on, by NAMESPACE/NAME. A Deployment's pod goes by the Deployment's name."""
    nodes = {node["metadata"]["name"]: node["metadata"]["labels"] for node in fleet.items(EAST, "nodes")}
    found = []
    for pod in (*fleet.items(EAST, "pods", "-n", "web"), *fleet.items(EAST, "pods", "-n", "search")):
        metadata, node = pod["metadata"], nodes.get(pod["spec"].get("nodeName"))
        owner = "nobody" if node is None else "Earmark" if POOL in node else "Karpenter"
        found.append((f"{metadata['namespace']}/{metadata['labels'].get('app', metadata['name'])}", owner))
    return sorted(found)


def expect(fleet, expected):
    becomes(lambda: owners(fleet), sorted(expected.items()))


def admitted(fleet, pod):
    """The requirements of each term of the pod's node affinity, once it has been through admission."""
    run = fleet.kubectl(EAST, "create", "--dry-run=server", "-o", "json", "-f", "-", input=json.dumps(pod))
    affinity = json.loads(run.stdout)["spec"].get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", [])
    return [term.get("matchExpressions", []) for term in terms]


def test_no_pod_gets_two_nodes_and_neither_removes_the_others(fleet):
    pool = b.choosing("ours")
    fleet.apply(b.sized("c5.large", 2, 4, 0.085, pods=10), b.cluster("east", pool))
    fleet.until("ic/east")
    create(fleet, b.namespace("web"), b.namespace("search"))
    eventually(lambda: all(fleet.get(EAST, "-n", name, "serviceaccount/default") for name in ("web", "search")))
    with Karpenter(fleet, "east").running() as karpenter:
        said = fleet.until("ic/east", type="SoleAutoscaler", reason="OtherAutoscaler")["message"]
        assert "only the pods that require one of its pools" in said

        # By default, Earmark takes only the pod that asks for it.
        ours = {"nodeSelector": {POOL: "ours"}}
        create(fleet, whole_node("plain", "web"), whole_node("early", "search"))
        expect(fleet, expected := {"web/plain": "Karpenter", "search/early": "Karpenter"})
        create(fleet, whole_node("asking", "web", **ours))
        expect(fleet, expected := expected | {"web/asking": "Earmark"})

        # One namespace moves, without a change to its manifests. The taint keeps the scheduler from giving a new node
        # of Earmark's to one of Karpenter's pods.
        pool |= {"taints": [{"key": "earmark.dev/selected", "effect": "NoSchedule"}]}
        fleet.kubectl(EAST, "label", "namespace", "search", "earmark=enabled")
        fleet.apply(b.cluster("east", pool, pods=MOVED))
        fleet.until("ic/east", type="PodsKeptApart", reason="SelectedPodsPinned")
        becomes(lambda: admitted(fleet, b.pod(namespace="search")), [[PIN]])
        check_what_admission_pins(fleet)
        template = {"metadata": {"labels": {"app": "api"}}, "spec": whole_node("api", "search")["spec"]}
        spec = {"selector": {"matchLabels": {"app": "api"}}, "template": template}
        metadata = {"name": "api", "namespace": "search"}
        deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}
        theirs = {"nodeSelector": {NODE_POOL: "default"}}
        create(fleet, deployment, whole_node("staying", "search", **theirs), whole_node("later", "web"))
        expected |= {"search/api": "Earmark", "search/staying": "Karpenter", "web/later": "Karpenter"}
        expect(fleet, expected)

        # A pod that neither can serve is in `status`.
        create(fleet, b.pod("huge", 64, namespace="search"))
        eventually(lambda: "1 pending pod (search/huge): No node for it" in fleet.run("status").stdout, pause=1)
        (pending,) = json.loads(fleet.run("status", "-o", "json").stdout)["pendingPods"]
        assert (pending["cluster"], pending["reason"], pending["names"]) == ("east", "NoNode", ["search/huge"])

        # Each removes its own empty node.
        fleet.kubectl(EAST, "-n", "search", "delete", "pod", "huge")
        fleet.kubectl(EAST, "-n", "web", "delete", "pod", "plain", "asking", "--wait=false")
        becomes(lambda: (len(fleet.items(EAST, "nodes", "-l", POOL)), len(karpenter.removed)), (1, 1))
        del expected["web/plain"], expected["web/asking"]
        expect(fleet, expected)

        # The way back.
        fleet.apply(b.cluster("east", pool, pods={"provision": "None"}))
        becomes(lambda: admitted(fleet, b.pod(namespace="search")), [])
        expect(fleet, expected)
        fleet.apply(b.cluster("east", pods={"provision": "None"}))
        expect(fleet, expected | {"search/api": "Karpenter"})
        becomes(lambda: fleet.items(EAST, "nodes", "-l", POOL), [])

    assert karpenter.lost == set()
    assert (len(karpenter.launched_for), len(karpenter.other_nodes - {"system"})) == (5, 2)


def check_what_admission_pins(fleet):
    linux = {"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}
    two_terms = b.on_nodes([tuple(linux.values())], [tuple(linux.values()), (POOL, "Exists", [])])
    assert admitted(fleet, b.pod(namespace="search", **two_terms)) == [[linux, PIN], [linux, PIN]]
    off_karpenters_nodes = b.pod(namespace="search", **b.on_nodes([(NODE_POOL, "DoesNotExist", [])]))
    daemon = b.pod(namespace="search")
    daemon["metadata"]["ownerReferences"] = [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "a", "uid": "1"}]
    for pod in (b.pod(namespace="web"), b.pod(namespace="search", nodeName="system"), off_karpenters_nodes, daemon):
        assert not any(PIN in term for term in admitted(fleet, pod))
