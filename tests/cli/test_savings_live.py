"""`earmark savings --kubeconfig` against the real API server, as an account that may only list."""

import asyncio
import dataclasses
import json
import re

import pytest
import yaml

from earmark.kube import apis
from earmark.kube.client import Client
from earmark.kube.kubeconfig import kubeconfig_text
from earmark.local.kubernetes import Site, running_api_server, running_etcd
from tests import builders as b
from tests.driving import as_list, earmark, until
from tests.savings import dumps as d
from tools.generate import ROOT

RBAC = "rbac.authorization.k8s.io"
NODE_POOLS = apis.Api("karpenter.sh/v1", "NodePool", "nodepools")
PODS_ON_FULL_NODE = 260
"""More than one page of a list holds."""


@pytest.fixture
async def admin(binaries, tmp_path):
    """A client with every right on a new API server."""
    async with (
        running_etcd(Site(binaries, tmp_path / "etcd", tmp_path)) as etcd,
        running_api_server(Site(binaries, tmp_path / "api", tmp_path), etcd) as config,
        Client(config) as client,
    ):
        yield client


async def install_node_pools(admin):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    names = {"kind": "NodePool", "plural": "nodepools"}
    spec = {"group": "karpenter.sh", "scope": "Cluster", "names": names, "versions": [version]}
    await admin.apply(apis.CRDS.new(("", "nodepools.karpenter.sh"), spec=spec))
    await until(lambda: admin.serves(NODE_POOLS), bool)


async def kubeconfig_for(admin, folder, name, without=()):
    """Return the file of an account that has the manual's role, less some resources."""
    page = (ROOT / "docs/savings.md").read_text(encoding="utf-8")
    role = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0]) | {"metadata": {"name": name}}
    rules = [rule | {"resources": sorted(set(rule["resources"]) - set(without))} for rule in role["rules"]]
    await admin.create(role | {"rules": [rule for rule in rules if rule["resources"]]})
    await admin.create(apis.SERVICE_ACCOUNTS.new(("team", name)))
    subjects = [{"kind": "ServiceAccount", "name": name, "namespace": "team"}]
    reference = {"apiGroup": RBAC, "kind": "ClusterRole", "name": name}
    binding = apis.Api(f"{RBAC}/v1", "ClusterRoleBinding", "")
    await admin.create(binding.new(("", name), subjects=subjects, roleRef=reference))
    attributes = {"resource": "namespaces", "verb": "list"}
    review = {"spec": {"user": f"system:serviceaccount:team:{name}", "resourceAttributes": attributes}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    await until(lambda: admin.request("POST", path, review), lambda answer: answer["status"]["allowed"])
    issued = await admin.request("POST", apis.SERVICE_ACCOUNTS.path("team", name, "token"), {"spec": {}})
    config = dataclasses.replace(admin.config, certificate=None, key=None, token=issued["status"]["token"])
    (folder / name).write_bytes(kubeconfig_text({name: config}))
    return folder / name


async def test_a_read_only_account(admin, tmp_path):
    await install_node_pools(admin)
    await admin.create(b.namespace("team"))
    await admin.apply(apis.SERVICE_ACCOUNTS.new(("team", "default")))
    roomy = {"allocatable": d.holds("m5.2xlarge") | {"pods": "300"}}
    only_large = d.node_pool(requirements=[("node.kubernetes.io/instance-type", "In", ["m5.2xlarge", "m5.xlarge"])])
    nodes = d.bare_node("empty"), d.bare_node("full", status=roomy), d.bare_node("large")
    # The pod without an owner sorts last, so it is on the second page.
    pods = [d.pod(f"web-{index}", "full", "25m") for index in range(PODS_ON_FULL_NODE)]
    pods += [d.pod("api-1", "large", 1.75), d.pod("zoo-1", "full", 0, owner=None)]
    for pod in pods:
        pod["spec"]["containers"][0]["resources"]["requests"]["memory"] = "1Mi"
    await asyncio.gather(*map(admin.create, (only_large, *nodes, *pods)))

    async def run(name, without=()):
        config = await kubeconfig_for(admin, tmp_path, name, without)
        flags = "--kubeconfig", config, "-f", "-", "-o", "json"
        return await asyncio.to_thread(earmark, "savings", *flags, input=as_list(d.catalogue()), check=False)

    report = json.loads((await run("reader")).stdout)
    assert (report["currentHourlyCost"], report["plannedHourlyCost"]) == (1.2, 0.6)
    assert [(entry["node"], entry["reason"]) for entry in report["kept"]] == [("full", "NotEvictable")]
    assert [note for note in report["unread"] if "reservations" not in note] == []

    report = json.loads((await run("limited", ["poddisruptionbudgets", "nodepools"])).stdout)
    assert [step["nodes"] for step in report["steps"]] == [["empty"]]
    denied = [note.split()[0] for note in report["unread"] if "forbidden" in note]
    assert denied == ["PodDisruptionBudget", "NodePool"]

    report = json.loads((await run("no-pods", ["pods"])).stdout)
    assert (report["currentHourlyCost"], report["plannedHourlyCost"]) == (1.2, 1.2)

    refused = await run("no-nodes", ["nodes"])
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "nodes is forbidden" in refused.stderr
