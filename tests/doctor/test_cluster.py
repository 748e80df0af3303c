"""The doctor against a real API server."""

import dataclasses
import json
from datetime import UTC, datetime
from unittest import mock

import pytest

from earmark.api.core import condition_of
from earmark.kube import apis
from earmark.kube.apis import Api, api_for, key_of
from earmark.kube.client import Client
from earmark.kube.kubeconfig import Kubeconfig, kubeconfig_text
from earmark.processes import free_port
from tests import builders as b
from tests.doctor.examining import doctor
from tests.driving import as_list, earmark, until

pytestmark = pytest.mark.clouds

NVIDIA = "gpu.nvidia.com"
DEVICE_CLASS = apis.DEVICE_CLASSES.new(("", NVIDIA), spec={})
SLICE = apis.RESOURCE_SLICES.new(
    ("", "gpu-1"),
    spec={
        "driver": NVIDIA,
        "nodeName": "gpu-1",
        "pool": {"name": "gpu-1", "resourceSliceCount": 1},
        "devices": [{"name": "gpu"}],
    },
)
EXISTING = [b.inference_class(provider=None), b.cluster("onprem", b.pool(), source="Existing")]


@pytest.fixture
async def create(api_server):
    """Creates objects, and deletes them after the test."""
    made = []
    async with Client(api_server.config) as client:

        async def create(*documents):
            made.extend([await client.create(document) for document in documents])

        create.client = client
        yield create
        for document in reversed(made):
            await client.delete(api_for(document), key_of(document))
            await until(
                lambda document=document: client.get(api_for(document), key_of(document)), lambda found: not found
            )


def device_plugin(**spec):
    pod = {"containers": [{"name": "plugin", "image": "nvcr.io/nvidia/k8s-device-plugin:v0.17.0"}]} | spec
    template = {"metadata": {"labels": {"app": "plugin"}}, "spec": pod}
    return apis.DAEMON_SETS.new(
        ("kube-system", "plugin"), spec={"selector": {"matchLabels": {"app": "plugin"}}, "template": template}
    )


def adopted(aws):
    aws.server.their_cluster("theirs")
    aws.server.quotas["L-DB2E81BA"] = 100
    cluster = b.cluster("east", b.pool("l4", most=2))
    cluster["spec"]["cluster"]["eks"]["name"] = "theirs"
    return b.inference_class("l4", instance_type="g6.xlarge"), cluster


async def test_a_cluster_alone_is_only_read(api_server, create):
    assert (await doctor(config=api_server.config)).troubles == [("Warn", "Dra")]
    await create(DEVICE_CLASS, SLICE)
    with mock.patch.object(Client, "_send", autospec=True, side_effect=Client._send) as send:
        found = await doctor(config=api_server.config)
    assert (found.troubles, found.checks("Pass")) == ([], {"KubernetesVersion", "ClusterAccess", "Dra", "Autoscalers"})
    others = {call.args[1:3] for call in send.call_args_list if call.args[1] != "GET"}
    assert others == {("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews")}


def test_the_command_needs_no_sdk_for_a_cluster_and_says_so_for_an_account(api_server, tmp_path):
    for module in ("boto3", "botocore", "googleapiclient"):
        (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")
    env = {"PYTHONPATH": f"{tmp_path}:{apis.__file__.rpartition('/earmark/')[0]}"}
    done = earmark("doctor", "--kubeconfig", api_server.path, "--timeout=600", env=env)
    assert "PASS     Dra: it serves resource.k8s.io/v1" in done.stdout
    done = earmark(
        "doctor", "--kubeconfig", api_server.path, "--region=us-east-1", "--timeout=600", env=env, check=False
    )
    assert (done.returncode, "its extra `aws`" in done.stdout, "PASS     Dra" in done.stdout) == (1, True, True)


async def test_an_existing_cluster_needs_the_drivers_of_its_classes(api_server, create):
    assert "--kubeconfig" in (await doctor(*EXISTING)).text("Unknown", "Dra")
    assert (await doctor(*EXISTING, config=api_server.config)).troubles == [("Fail", "Dra")]
    await create(DEVICE_CLASS)
    assert "publishes no device" in (await doctor(*EXISTING, config=api_server.config)).text("Warn", "Dra")
    await create(SLICE)
    assert (await doctor(*EXISTING, config=api_server.config)).troubles == []
    await create(apis.NODES.new(("", "gpu-1"), status={"allocatable": {"nvidia.com/gpu": "1"}}))
    assert "node gpu-1" in (await doctor(*EXISTING, config=api_server.config)).text("Warn", "Dra")


@pytest.mark.parametrize(
    ("spec", "clashes"),
    [
        ({"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}, True),
        (
            {"tolerations": [{"operator": "Exists"}], "nodeSelector": {"nvidia.com/gpu.deploy.device-plugin": "true"}},
            True,
        ),
        ({"tolerations": [{"operator": "Exists"}], "nodeSelector": {"team": "training"}}, False),
        ({}, False),
    ],
    ids=["everywhere", "operator", "their-nodes", "untolerated"],
)
async def test_a_device_plugin_clashes_if_it_would_run_on_earmarks_nodes(aws, create, spec, clashes):
    await create(device_plugin(**spec))
    assert (await doctor(*adopted(aws))).troubles == [("Warn", "Dra")] * clashes


async def test_other_autoscalers_and_a_node_pool_of_the_same_name(aws, create):
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
    names = {"kind": "NodePool", "plural": "nodepools"}
    spec = {"group": "karpenter.sh", "names": names, "scope": "Cluster", "versions": [version]}
    await create(apis.CRDS.new(key := ("", "nodepools.karpenter.sh"), spec=spec))
    node_pools = Api("karpenter.sh/v1", "NodePool", "nodepools")
    await until(
        lambda: create.client.get(apis.CRDS, key), lambda crd: condition_of(crd, "Established").get("status") == "True"
    )
    await until(lambda: create.client.serves(node_pools), bool)
    renewed = {"renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"}
    await create(node_pools.new(("", "l4")), apis.LEASES.new(("kube-system", "cluster-autoscaler"), spec=renewed))
    found = await doctor(*adopted(aws))
    assert found.troubles == [("Fail", "Autoscalers")]
    assert all(f"{name} runs here" in found.text("Pass", "Autoscalers") for name in ("Karpenter", "Cluster Autoscaler"))
    assert "NodePool l4" in found.text("Fail", "Autoscalers")


async def test_a_user_without_rights_passes_no_check_that_was_denied(api_server, create):
    await create(apis.SERVICE_ACCOUNTS.new(key := ("default", "nobody")))
    request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
    token = (await create.client.request("POST", apis.SERVICE_ACCOUNTS.path(*key, "token"), request))["status"]["token"]
    found = await doctor(config=dataclasses.replace(api_server.config, certificate=None, key=None, token=token))
    assert found.troubles == [("Fail", "ClusterAccess"), ("Unknown", "Autoscalers"), *[("Unknown", "Dra")] * 2]
    assert "patch nodes" in found.text("Fail", "ClusterAccess")


def test_an_unreachable_cluster_passes_nothing_and_its_password_is_not_printed(tmp_path):
    config = Kubeconfig(f"https://admin:hunter2@127.0.0.1:{free_port()}")
    (path := tmp_path / "kubeconfig").write_bytes(kubeconfig_text({"down": config}))
    done = earmark("doctor", "--kubeconfig", path, "-o", "json", check=False)
    assert (done.returncode, json.loads(done.stdout)["counts"]) == (3, {"Pass": 0, "Warn": 0, "Fail": 0, "Unknown": 4})
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("flags", "documents", "said"),
    [
        ([], [], "name manifests with -f"),
        (["--region=us-east-1a"], [], "is not a region"),
        (["-f", "-", "--principal=admin"], EXISTING, "--principal"),
        (["-f", "-", "--cluster=other"], EXISTING, "no InferenceCluster other"),
        (["-f", "-"], [b.manifest("InferenceCluster", "east", {})], "spec.cluster: required"),
    ],
)
def test_bad_input(flags, documents, said):
    done = earmark("doctor", *flags, input=as_list(*documents), check=False)
    assert (done.returncode, said in done.stderr, done.stdout) == (2, True, "")
