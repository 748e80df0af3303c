"""The local node agent stops and probes a pod as a kubelet does."""

import asyncio
import contextlib

import aiohttp
import psutil
import pytest
import pytest_asyncio

from earmark.api import labels
from earmark.api.core import annotations_of, is_ready
from earmark.kube import apis
from earmark.kube.client import Client
from earmark.local.kubernetes import Site, running_api_server, running_etcd
from earmark.local.nodes import SYSTEM_NODE, Nodes
from earmark.local.pods import Pods
from earmark.workloads.pre_stop import wait_for_requests
from tests import builders as b
from tests.driving import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

QUICK = {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1, "failureThreshold": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("agent")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(binaries, folder):
    site = Site(binaries, folder / "cluster", folder)
    async with (
        running_etcd(Site(binaries, folder / "etcd", folder)) as etcd,
        running_api_server(site, etcd) as config,
        Client(config) as client,
        Pods(client, site, Nodes()).running(),
    ):
        await client.apply(b.namespace("team"))
        await client.apply(apis.SERVICE_ACCOUNTS.new(("team", "default")))
        yield client


async def start(client, name, grace=30, **container):
    """Run a stand-in engine whose image is its name, and return its pod once that is ready."""
    containers = [{"name": "engine", "image": f"image-{name}"} | container]
    spec = {"nodeName": SYSTEM_NODE, "containers": containers, "terminationGracePeriodSeconds": grace}
    await client.apply(b.pod(name, labels={labels.MODEL_REPLICA: name}, **spec))
    return await wait_for(client, name, is_ready)


def wait_for(client, name, check):
    return until(lambda: client.get(apis.PODS, ("team", name)), check)


def process_of(name):
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if f"image-{name}" in child.cmdline():
                return child
    raise AssertionError(f"{name} has no process")


async def stream_through_deletion(client, pod, words):
    """Delete the pod once a stream has begun, and return whether the stream reached its end."""
    url = f"http://127.0.0.1:{annotations_of(pod)[labels.HOST_PORT]}/v1/completions"
    async with aiohttp.request("POST", url, json={"model": "", "stream": True, "min_tokens": words}) as response:
        await client.delete(apis.PODS, apis.key_of(pod))
        text = await response.text()
    await wait_for(client, pod["metadata"]["name"], lambda found: found is None)
    return text.endswith("[DONE]\n\n")


async def test_sigterm_cuts_a_stream_unless_a_hook_holds_it_back(client):
    assert not await stream_through_deletion(client, await start(client, "bare"), words=10_000)
    hooked = await start(client, "hooked", grace=300, lifecycle={"preStop": wait_for_requests(8000, 300)})
    assert await stream_through_deletion(client, hooked, words=350)  # Longer than the hook's quiet time.


async def test_the_grace_period_ends_a_hook_and_a_process_that_ignores_sigterm(client):
    await start(client, "stubborn", grace=2, lifecycle={"preStop": wait_for_requests(8000, 300)})
    (process := process_of("stubborn")).suspend()
    await client.delete(apis.PODS, ("team", "stubborn"))
    await wait_for(client, "stubborn", lambda pod: pod is None)
    assert not process.is_running()


async def test_a_second_deletion_shortens_the_grace_period(client):
    await start(client, "slow", grace=86400, lifecycle={"preStop": {"sleep": {"seconds": 86400}}})
    process = process_of("slow")
    await client.delete(apis.PODS, ("team", "slow"))
    await asyncio.sleep(0.5)  # Without this, the agent may see only the second.
    await client.delete(apis.PODS, ("team", "slow"), gracePeriodSeconds=1)
    await wait_for(client, "slow", lambda pod: pod is None)
    assert not process.is_running()


async def test_no_command_of_a_manifest_is_run(client, folder):
    command = {"exec": {"command": ["sh", "-c", f"touch {folder / 'ran'}", "wait-for-requests", "8000", "5", "10"]}}
    await start(client, "commands", readinessProbe=command, startupProbe=command, lifecycle={"preStop": command})
    await client.delete(apis.PODS, ("team", "commands"))
    await wait_for(client, "commands", lambda pod: pod is None)
    assert not (folder / "ran").exists()


async def test_readiness_is_lost_and_regained_without_a_restart(client):
    await start(client, "wavering", readinessProbe=QUICK)
    (process := process_of("wavering")).suspend()
    await wait_for(client, "wavering", lambda pod: not is_ready(pod))
    process.resume()
    assert (await wait_for(client, "wavering", is_ready))["status"]["containerStatuses"][0]["restartCount"] == 0


async def test_a_container_that_fails_its_liveness_probe_is_killed_and_started_again(client):
    patient = QUICK | {"failureThreshold": 240}
    await start(client, "hung", startupProbe=patient, livenessProbe=QUICK | {"terminationGracePeriodSeconds": 1})
    process_of("hung").suspend()
    pod = await wait_for(client, "hung", lambda pod: pod["status"]["containerStatuses"][0]["restartCount"])
    assert pod["status"]["containerStatuses"][0]["lastState"]["terminated"]["exitCode"] == 137


async def test_variables_come_from_whole_secrets(client):
    await client.apply(apis.SECRETS.new(("team", "settings"), stringData={"SERVED_MODEL_NAME": "from-a-secret"}))
    sources = [{"secretRef": {"name": "settings"}, "prefix": "MODELPLANE_"}]
    await start(client, "configured", envFrom=[*sources, {"configMapRef": {"name": "absent", "optional": True}}])
    assert process_of("configured").cmdline()[-1] == "from-a-secret"
