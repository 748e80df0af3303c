"""What `earmark import` prints, on the local fleet."""

import pytest

from tests import builders as b
from tests.driving import as_list, earmark, eventually
from tests.karpenter.objects import FULL, node_pool
from tools.generate import ROOT

pytestmark = pytest.mark.fleet

EXAMPLE = ROOT / "examples/karpenter"
PROD = "--context=prod"


@pytest.mark.parametrize("form", ["yaml", "json"])
def test_the_api_server_accepts_it(fleet, form):
    spec = {"capacity": {"example.com/fuse": 4}}
    overlay = {"apiVersion": "karpenter.sh/v1alpha1", "kind": "NodeOverlay", "metadata": {"name": "fuse"}, "spec": spec}
    given = as_list(FULL, overlay, node_pool(name="fixed", replicas=2), node_pool(name="open", labels={"a": "y"}))
    printed = earmark("import", "-f", "-", "-o", form, input=given).stdout
    made = fleet.kubectl("apply", "--dry-run=server", "-o", "name", "-f", "-", input=printed).stdout
    assert made.split() == ["inferencecluster.modelplane.ai/blue", "nodeoverlay.earmark.dev/fuse"]


def test_the_examples_cluster_becomes_ready_and_a_pod_gets_a_node(fleet):
    fleet.run("up", "--cloud", ROOT / "examples/karpenter-cloud.yaml")
    printed = earmark("import", "-f", EXAMPLE / "karpenter.yaml").stdout
    fleet.kubectl("apply", "-f", EXAMPLE / "prices.yaml", "-f", "-", input=printed)
    fleet.until("ic/prod")
    pod = b.pod(namespace="default", nodeSelector={"modelplane.ai/pool": "earmark-general"})
    eventually(lambda: fleet.get(PROD, "-n", "default", "serviceaccount/default"))
    fleet.kubectl(PROD, "apply", "-f", "-", input=as_list(pod))
    node = eventually(lambda: fleet.get(PROD, "-n", "default", "pod/pod")["spec"].get("nodeName"))
    labels = fleet.get(PROD, f"node/{node}")["metadata"]["labels"]
    assert labels["karpenter.sh/nodepool"] == "earmark-general"
    assert "karpenter.k8s.aws/ec2nodeclass" not in labels
