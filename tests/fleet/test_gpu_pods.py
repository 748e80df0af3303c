"""Pods that request devices as extended resources, on the real scheduler."""

import pytest

from tests import builders as b
from tests.driving import as_list, eventually

pytestmark = pytest.mark.fleet

EAST, GPU, TYPE = "--context=east", "nvidia.com/gpu", "node.kubernetes.io/instance-type"


def test_a_pod_gets_its_gpus_whether_or_not_a_class_describes_the_type(fleet):
    plain = b.sized("g4dn.xlarge", 4, 16, 0.5, **{GPU: 1})
    described = b.inference_class(gpus=4, instance_type="g6.12xlarge"), b.sized("g6.12xlarge", 48, 192, 4.6)
    fleet.apply(plain, described, b.cluster("east", b.choosing(zones=["us-east-1a"])))
    fleet.until("ic/east", type="ClusterReady")
    eventually(lambda: fleet.items(EAST, "serviceaccounts", "-n", "default"))
    selector = {"nvidia.com/gpu.present": "true", "eks.amazonaws.com/capacityType": "ON_DEMAND"}
    pods = (
        b.pod("one", namespace="default", extended={GPU: 1}, nodeSelector=selector | {TYPE: "g4dn.xlarge"}),
        b.pod("four", namespace="default", extended={GPU: 4}, nodeSelector=selector),
    )
    fleet.kubectl(EAST, "apply", "-f", "-", input=as_list(*pods))

    def hosts():
        types = {node["metadata"]["name"]: node["metadata"]["labels"].get(TYPE) for node in fleet.items(EAST, "nodes")}
        running = fleet.items(EAST, "pods", "-n", "default")
        return {pod["metadata"]["name"]: types.get(pod["spec"].get("nodeName")) for pod in running}

    eventually(lambda: hosts() == {"one": "g4dn.xlarge", "four": "g6.12xlarge"})
    assert sum(group["spec"]["size"] for group in fleet.items("nodegroups")) == 2
