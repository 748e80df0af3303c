"""Pods that request devices as extended resources."""

import pytest

from earmark.clouds.aws.catalogue import spec_of
from earmark.clouds.aws.images import ami_type
from earmark.planner.demand.cluster_pods import daemon_of
from earmark.planner.demand.daemons import daemon_record
from tests import builders as b
from tests.clouds.standins.ec2 import shape
from tests.planner.live_fleet import daemon_set
from tests.planner.planning import Planned

GPU, NEURON, CORE = "nvidia.com/gpu", "aws.amazon.com/neuron", "aws.amazon.com/neuroncore"
AMD, GAUDI, EFA = "amd.com/gpu", "habana.ai/gaudi", "vpc.amazonaws.com/efa"


def with_neuron(name, devices, cores, version):
    device = {"Name": "Neuron", "Count": devices, "CoreInfo": {"Count": cores, "Version": version}}
    return shape(name, 32, 128) | {"GpuInfo": {}, "NeuronInfo": {"NeuronDevices": [device]}}


SHAPES = {
    found["InstanceType"]: found
    for found in (
        with_neuron("inf1.6xlarge", 4, 4, 1),
        with_neuron("inf2.24xlarge", 6, 2, 2),
        with_neuron("trn2.48xlarge", 16, 8, 3),
        shape("trn3.48xlarge", 192, 2048, {"Name": "Trainium3", "Manufacturer": "Annapurna", "Count": 16}),
        shape("g4ad.8xlarge", 32, 128, {"Name": "Radeon Pro V520", "Manufacturer": "AMD", "Count": 2}),
        shape("dl1.24xlarge", 96, 768, {"Name": "Gaudi HL-205", "Manufacturer": "Habana", "Count": 8}),
        shape("p4d.24xlarge", 96, 1152, {"Name": "A100", "Count": 8}, cards=4, adapters=4),
    )
}


def selling(name, *pools, daemon_sets=None, **status):
    status["catalogue"] = {name: spec_of(SHAPES[name], 1, None).shortened().dump()}
    if daemon_sets is not None:
        templates = {"kube-system/aws-node": daemon_set()} | daemon_sets
        status["daemonSets"] = {key: daemon_record(daemon_of(document)) for key, document in templates.items()}
    return b.cluster("east", *pools or [b.choosing()]) | {"status": status}


def asking(resource, amount, count=1, name="pod"):
    return b.pods(count, name, cpu="10m", memory="1Mi", extended={resource: amount})


@pytest.mark.parametrize(
    ("name", "resource", "amount", "plugin"),
    [
        ("inf1.6xlarge", NEURON, 4, "kube-system/neuron-device-plugin"),
        ("inf1.6xlarge", CORE, 16, "kube-system/neuron-device-plugin-daemonset"),
        ("trn2.48xlarge", CORE, 64, "kube-system/neuron-device-plugin"),
        ("trn3.48xlarge", NEURON, 16, "kube-system/neuron-device-plugin"),
        ("g4ad.8xlarge", AMD, 2, "kube-system/amdgpu-device-plugin-daemonset"),
        ("dl1.24xlarge", GAUDI, 8, "habana-system/habanalabs-device-plugin-daemonset"),
        ("p4d.24xlarge", EFA, 4, "kube-system/aws-efa-k8s-device-plugin"),
    ],
)
def test_a_type_offers_its_devices_unless_the_cluster_is_known_to_lack_their_plugin(name, resource, amount, plugin):
    pool, pods = b.choosing(fabric={"type": "EFA"}), asking(resource, amount // 2, 3)
    assert Planned(selling(name, pool), pods).types == {name: 2}
    assert Planned(selling(name, pool, daemon_sets={plugin: daemon_set()}), pods[1:]).types == {name: 1}
    without = Planned(selling(name, pool, daemon_sets={"gpu-operator/worker": daemon_set()}), pods)
    assert (without.nodes, "device plugin" in without.reasons["pod-0"]) == ({}, True)


def test_only_a_pool_with_the_fabric_has_efa_adapters():
    planned = Planned(selling("p4d.24xlarge"), asking(EFA, 1))
    assert (planned.nodes, "fabric EFA" in planned.reasons["pod-0"]) == ({}, True)


@pytest.mark.parametrize(
    ("name", "devices", "cores", "nodes"),
    [("inf1.6xlarge", 3, 4, 1), ("inf1.6xlarge", 3, 5, 2), ("inf2.24xlarge", 2, 8, 1), ("inf2.24xlarge", 6, 1, 2)],
)
def test_a_neuron_device_and_its_cores_are_not_both_promised(name, devices, cores, nodes):
    whole, parts = asking(NEURON, 1, devices, "whole"), asking(CORE, 1, cores, "part")
    assert Planned(selling(name), whole, parts).types == {name: nodes}
    for first, second in ((whole, parts), (parts, whole)):
        running = Planned(selling(name), first)
        assert running.then(list(running.bound()), second, started=True, save=False).types == {name: nodes}


@pytest.mark.parametrize("name", SHAPES)
def test_a_machine_with_neuron_devices_gets_the_neuron_image(name):
    assert (ami_type(SHAPES[name]) == "AL2023_x86_64_NEURON") is name.startswith(("inf", "trn"))


def test_neuron_devices_that_a_class_claims_are_not_offered_as_a_resource_too():
    of_class = b.inference_class(instance_type="inf1.6xlarge", devices=[b.device(count=4, driver="neuron.aws.com")])
    pod = b.pod(extended={NEURON: 1}, tolerations=[{"operator": "Exists"}])
    assert "resource not offered" in Planned(of_class, selling("inf1.6xlarge"), pod).reasons["pod"]


def plugin(**spec):
    document = daemon_set()
    document["spec"]["template"]["spec"] |= spec
    return {"kube-system/nvidia-device-plugin": document}


@pytest.mark.parametrize("pool", [b.pool(), b.choosing()], ids=["className", "requirements"])
@pytest.mark.parametrize(
    ("daemon_sets", "nodes"),
    [
        (None, 1),
        (plugin(), 1),
        (plugin(nodeSelector={"nvidia.com/gpu.present": "true"}), 1),
        (plugin(nodeSelector={"nvidia.com/gpu.deploy.device-plugin": "true"}), 1),
        (plugin(tolerations=[]), 0),
        (plugin(**b.on_nodes([("earmark.dev/node-group", "DoesNotExist", [])])), 0),
        ({}, 0),
    ],
    ids=["not read", "everywhere", "chart", "operator", "intolerant", "kept off", "none"],
)
def test_a_classs_gpus_can_be_requested_where_the_plugin_runs(pool, daemon_sets, nodes):
    of_class = b.inference_class(gpus=8, instance_type="p4d.24xlarge")
    planned = Planned(of_class, selling("p4d.24xlarge", pool, daemon_sets=daemon_sets), asking(GPU, 4, 2))
    assert (len(planned.nodes), len(planned.unplaced)) == (nodes, 2 - 2 * nodes)


@pytest.mark.parametrize("source", ["EKS", "GKE"])
def test_replicas_and_pods_share_a_classs_gpus_with_no_overlay(source):
    platform = b.inference_class(gpus=4, provider=source), b.cluster("east", b.pool(), source=source)
    assert len(Planned(platform, b.deployment(replicas=3), asking(GPU, 1)).nodes) == 1
    assert len(Planned(platform, b.deployment(replicas=3), asking(GPU, 2)).nodes) == 2


def test_a_gpu_node_that_no_class_describes_is_labelled_for_the_plugin_and_against_the_dra_driver():
    marks = {"nvidia.com/gpu.present", "earmark.dev/device-plugin"}
    (plain,) = Planned(selling("p4d.24xlarge"), asking(GPU, 1)).state()
    of_class = b.inference_class(gpus=8, instance_type="p4d.24xlarge")
    (described,) = Planned(of_class, selling("p4d.24xlarge"), asking(GPU, 1)).state()
    assert marks & plain["spec"]["typeLabels"].keys() == marks
    assert marks & described["spec"]["typeLabels"].keys() == {"nvidia.com/gpu.present"}


def test_a_cluster_without_dra_takes_pods_and_no_model():
    of_class = b.inference_class(gpus=8, instance_type="p4d.24xlarge")
    planned = Planned(of_class, selling("p4d.24xlarge", b.pool(), servesDra=False), b.deployment(), asking(GPU, 8))
    assert (len(planned.nodes), planned.unplaced) == (1, {"model": 1})
    assert "does not serve DRA" in planned.reasons["model"]
