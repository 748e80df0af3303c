"""The chart, installed by a real helm on a real API server, and the controller with only what it grants."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import aiohttp
import pytest

from earmark import processes
from earmark.api.inference_cluster import InferenceCluster
from earmark.controllers.permissions import LEASE
from earmark.kube import apis
from earmark.kube.apis import Api, api_of
from earmark.kube.client import Client
from earmark.kube.kubeconfig import kubeconfig_text
from earmark.local import packages
from earmark.local.accounts import acting_as, as_controller
from earmark.local.kubernetes import Site, running_api_server, running_etcd
from tests import builders as b
from tests.driving import until
from tools.generate import ROOT, generated

CONTROLLER = "modelplane-system", "earmark-controller"
RBAC = "rbac.authorization.k8s.io"
ROLES, CLUSTER_ROLES = Api(f"{RBAC}/v1", "Role", "roles"), Api(f"{RBAC}/v1", "ClusterRole", "clusterroles")


def test_the_generated_files_are_current():
    stale = [path.name for path, text in generated().items() if path.read_text(encoding="utf-8") != text]
    assert stale == [], "run `make generate`"


@pytest.fixture
async def cluster(binaries, tmp_path):
    program, site = await packages.programs(packages.HELM) / "helm", Site(binaries, tmp_path / "api", tmp_path)

    def helm(*args):
        command = [program, f"--kubeconfig={site.kubeconfig}", *args]
        run = subprocess.run(command, capture_output=True, text=True, env={"HOME": str(tmp_path)})
        assert (run.returncode, "PodSecurity" in run.stderr) == (0, False), run.stderr
        return run.stdout

    async with (
        running_etcd(Site(binaries, tmp_path / "etcd", tmp_path)) as etcd,
        running_api_server(site, etcd) as config,
        Client(config) as client,
    ):
        yield client, helm


async def may(client, user, verb, resource, namespace=""):
    name, _, group = resource.partition(".")
    asked = {"verb": verb, "group": group, "resource": name.split("/")[0], "subresource": name.partition("/")[2]}
    review = {"spec": {"user": user, "resourceAttributes": asked | {"namespace": namespace}}}
    return (await client.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review))["status"][
        "allowed"
    ]


@contextlib.asynccontextmanager
async def pod_of(client, folder, name):
    """The Deployment's own command and account, as a local process."""
    (container,) = (await client.get(apis.DEPLOYMENTS, CONTROLLER))["spec"]["template"]["spec"]["containers"]
    (folder / name).write_bytes(kubeconfig_text({name: await acting_as(client, CONTROLLER)}))
    address = f"127.0.0.1:{processes.free_port()}"
    args = [each.replace("0.0.0.0:8080", address) for each in container["args"]]
    env = os.environ | {"EARMARK_KUBECONFIG": str(folder / name)}
    process = await processes.spawn([sys.executable, "-m", "earmark", *args], folder / f"{name}.log", env)

    async def get(path):
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"http://{address}{path}") as response:
                return await response.text() if response.ok else ""
        return ""

    try:
        for probe in ("livenessProbe", "readinessProbe"):
            await until(lambda probe=probe: get(container[probe]["httpGet"]["path"]), bool)
        yield get
    finally:
        await processes.stop(process)
    assert {json.loads(each)["level"] for each in (folder / f"{name}.log").read_text().splitlines()} <= {
        "info",
        "warning",
    }


async def test_install_observe_upgrade_hand_over_and_uninstall(cluster, tmp_path):
    client, helm = cluster
    strict = {"pod-security.kubernetes.io/warn": "restricted"}
    await client.apply(b.namespace(CONTROLLER[0]) | {"metadata": {"name": CONTROLLER[0], "labels": strict}})
    helm("install", "earmark", ROOT / "chart", "-n", CONTROLLER[0], "--set=observeOnly=true")
    await until(lambda: client.serves(api_of(InferenceCluster)), bool)
    await client.apply(b.cluster("east", source="Existing"))
    account = "system:serviceaccount:{}:{}".format(*CONTROLLER)
    assert not await may(client, account, "patch", "inferenceclusters/status.modelplane.ai")
    async with pod_of(client, tmp_path, "observer") as get:
        await until(lambda: get("/plan"), bool)

    helm("upgrade", "earmark", ROOT / "chart", "-n", CONTROLLER[0], "--reset-values")
    await as_controller(client)  # Every test of the local fleet runs with these.
    for api, namespace in ((CLUSTER_ROLES, ""), (ROLES, CONTROLLER[0])):
        charts, local = [await client.get(api, (namespace, f"earmark-{each}")) for each in ("controller", "local")]
        assert charts["rules"] == local["rules"]
    for verb, resource in (("delete", "inferenceclusters.modelplane.ai"), ("patch", "secrets"), ("create", "pods")):
        assert not await may(client, account, verb, resource, CONTROLLER[0])
    async with contextlib.AsyncExitStack() as first:
        leader = await first.enter_async_context(pod_of(client, tmp_path, "first"))
        await until(lambda: leader("/metrics"), lambda text: "earmark_on_demand_dollars_total" in text)
        async with pod_of(client, tmp_path, "second") as standby:
            await asyncio.sleep(1)
            assert (
                "earmark_leader 1.0" in await leader("/metrics"),
                "earmark_leader 0.0" in await standby("/metrics"),
            ) == (True, True)
            await first.aclose()
            await until(lambda: standby("/metrics"), lambda text: "earmark_leader 1.0" in text)
    assert (await client.get(apis.LEASES, LEASE))["spec"]["leaseTransitions"] == 1

    helm("uninstall", "earmark", "-n", CONTROLLER[0])
    assert await client.get(apis.DEPLOYMENTS, CONTROLLER) is None
    assert "deletionTimestamp" not in (await client.get(api_of(InferenceCluster), ("", "east")))["metadata"]
    helm("install", "earmark", ROOT / "chart", "-n", CONTROLLER[0])


async def test_the_teams_roles_in_a_namespace_of_the_users_choosing(cluster):
    client, helm = cluster
    helm("install", "earmark", ROOT / "chart", "-n", "elsewhere", "--create-namespace")
    helm("upgrade", "earmark", ROOT / "chart", "-n", "elsewhere")
    assert "deletionTimestamp" not in (await client.get(apis.NAMESPACES, ("", CONTROLLER[0])))["metadata"]
    await client.apply(b.namespace("team"))
    for kind, key in (("RoleBinding", ("team", "ml")), ("ClusterRoleBinding", ("", "platform"))):
        role = {"apiGroup": RBAC, "kind": "ClusterRole", "name": f"earmark-{key[1]}"}
        await client.apply(
            Api(f"{RBAC}/v1", kind, "").new(key, roleRef=role, subjects=[{"kind": "User", "name": key[1]}])
        )
    await until(lambda: may(client, "platform", "create", "inferenceclusters.modelplane.ai"), bool)
    await until(lambda: may(client, "ml", "patch", "modeldeployments/scale.modelplane.ai", "team"), bool)
    for refused in (
        ("ml", "get", "modeldeployments.modelplane.ai", "other"),
        ("ml", "create", "modelreplicas.modelplane.ai", "team"),
        ("ml", "patch", "modelendpoints/status.modelplane.ai", "team"),
        ("ml", "get", "nodegroups.earmark.dev"),
        ("platform", "create", "modeldeployments.modelplane.ai", "team"),
        ("platform", "get", "secrets", "team"),
    ):
        assert not await may(client, *refused), refused
    assert "EarmarkHasNoLeader" in helm("template", ROOT / "chart", "--set=monitoring.enabled=true")
