"""A large fleet on a real API server: how fast one change is placed, the controller at rest, and a change of leader.

etcd, the control plane's API server and both controllers are real. The workload clusters and the cloud are simulated.
With --autoscaled, the deployments follow a steady, noisy load, and it measures what that costs the controller.
Exits 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.clusters import Clusters
from benchmarks.steady_load import TARGET, SteadyLoad
from benchmarks.synthetic import TEAMS, Synthetic
from earmark import http_server, processes
from earmark.api import labels
from earmark.api.kinds import parse
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.model_service import ModelService
from earmark.clouds.purchases import Purchases
from earmark.clouds.simulated import Books, SimulatedCloud
from earmark.controllers.permissions import LEASE
from earmark.controllers.runtime import interpreter
from earmark.kube import apis
from earmark.kube.apis import api_of, key_of
from earmark.kube.client import Client
from earmark.kube.informer import Informer
from earmark.kube.kubeconfig import kubeconfig_text
from earmark.local import kubernetes, packages
from earmark.local.accounts import as_controller
from earmark.local.pki import Pki
from earmark.local.supervisor import install_api
from tests import builders as b
from tests.driving import condition
from tests.remote_cloud import serving_cloud

SETTLE_SECONDS = 60
"""Shorter than the default, so that moves which save money run among the changes, and end sooner after them."""
_TAKEOVER_SECONDS = 120
"""Long enough for the lease to pass, and for the new leader to call a missing report a problem."""


def say(text):
    print(f"{time.strftime('%H:%M:%S')} {text}", flush=True)


class Run:
    def __init__(self, clusters, folder, autoscaled=0):
        self.fleet, self.folder = Synthetic(1, clusters), folder
        self.fleet.needs = [(need, 5) for need, _ in (self.fleet.needs * 2)[: 20 * clusters]]
        self.load = None
        if autoscaled:
            needs = [need for need, _ in itertools.islice(itertools.cycle(self.fleet.needs), autoscaled)]
            self.load = SteadyLoad([(need.team, f"model-{n}") for n, need in enumerate(needs)])
            self.fleet.needs = list(zip(needs, self.load.replicas, strict=True))
        self.extra, self.placed = dict.fromkeys(range(len(self.fleet.needs)), 0), {}

    def purchases(self):
        sold = (
            b.purchase(f"r{n}", each.nodes, each.machine.name, zone=f"{each.region}a", tags={"purpose": "inference"})
            | {"type": "CapacityBlock" if each.block else "OnDemand"}
            for n, each in enumerate(self.fleet.bought)
        )
        return parse(Purchases, {"reservations": list(sold)})

    @contextlib.asynccontextmanager
    async def running(self):
        binaries, port = await packages.programs(packages.KUBERNETES), processes.free_port()
        site, sold = kubernetes.Site(binaries, self.folder / "api", self.folder), self.purchases()
        self.clusters = Clusters(f"https://{processes.LOOPBACK}:{port}", Pki(self.folder / "pki").ensure())
        cloud = SimulatedCloud(self.clusters, lambda: sold, Books(), lambda _: None)
        async with (
            kubernetes.running_etcd(kubernetes.Site(binaries, self.folder / "etcd", self.folder)) as etcd,
            kubernetes.running_api_server(site, etcd) as config,
            Client(config, "user") as self.client,
            http_server.listening(self.clusters.app(), (processes.LOOPBACK, port), self.clusters.tls),
            serving_cloud(lambda _, method, args: getattr(cloud, method)(*args)) as self.cloud_url,
        ):
            await install_api(self.client)
            (self.folder / "kubeconfig").write_bytes(kubeconfig_text({"a": await as_controller(self.client)}))
            self.seen = {
                kind: Informer(self.client, api_of(kind)) for kind in (ModelDeployment, ModelService, ModelReplica)
            }
            for each in self.seen.values():
                each.trim = lambda found: {"metadata": found["metadata"], "ready": condition(found)["status"] == "True"}
            self.seen[ModelReplica].on_change(self._replica_changed)
            async with processes.background(self.clusters.keep_noting(), *(e.run() for e in self.seen.values())):
                yield self

    def _replica_changed(self, old, new):
        if new and not old and (waiter := self.placed.pop(new["metadata"]["labels"][labels.DEPLOYMENT], None)):
            waiter.set_result(time.monotonic())

    async def declare(self, *, models):
        documents = [*map(b.namespace, TEAMS), *self.fleet.manifests(), b.gateway(cluster="cluster-0")]
        documents += [b.service(f"model-{n}", need.team) for n, (need, _) in enumerate(self.fleet.needs)]
        for each in (each for each in documents if ("namespace" in each["metadata"]) == models):
            if self.load and each["kind"] == "ModelDeployment":
                each["spec"]["autoscaling"] = {"maxReplicas": 4, "targetConcurrency": TARGET}
            await self.client.apply({key: value for key, value in each.items() if key != "status"})

    async def controller(self, name):
        port = processes.free_port()
        command = [sys.executable, "-m", "tests.remote_cloud", f"{self.cloud_url}/{name}", "controller"]
        command += [f"--kubeconfig={self.folder / 'kubeconfig'}", "--gateway-image=none", f"--listen=127.0.0.1:{port}"]
        command += [f"--settle={SETTLE_SECONDS}"]
        process = psutil.Process((await processes.spawn(command, self.folder / f"{name}.log")).pid)
        say(f"controller {name} is process {process.pid}, with metrics on port {port}")
        return process, port

    async def until_ready(self):
        said, before = time.monotonic(), []
        while True:
            counts = {
                kind.__name__: (sum(e["ready"] for e in each.objects.values()), len(each.objects))
                for kind, each in self.seen.items()
            }
            if all(ready == total > 0 for ready, total in counts.values()):
                return counts
            if time.monotonic() > said + 30:
                said = time.monotonic()
                say(f"ready so far: {counts}")
                assert before.count(counts) < 4, "nothing has become ready for two minutes"
                before.append(counts)
            await asyncio.sleep(1)

    async def writes(self):
        """To any cluster, and to the control plane apart from the lease."""
        async with self.client._send("GET", "/metrics") as response:
            lines = (
                each for each in (await response.text()).splitlines() if each.startswith("apiserver_request_total")
            )
        changes = (
            e for e in lines if any(f'verb="{verb}"' in e for verb in ("APPLY", "PATCH", "PUT", "POST", "DELETE"))
        )
        return self.clusters.writes + sum(float(each.split()[-1]) for each in changes if "leases" not in each)

    async def until_quiet(self, seconds):
        before, since = await self.writes(), time.monotonic()
        while time.monotonic() < since + seconds:
            await asyncio.sleep(5)
            if before != (before := await self.writes()):
                since = time.monotonic()

    async def scale_one(self, index):
        """From sending the change to seeing its ModelReplica."""
        self.extra[index] += 1
        document = self.fleet.deployment(index, self.extra[index])
        self.placed[key_of(document)[1]] = waiter = asyncio.get_running_loop().create_future()
        started = time.monotonic()
        await self.client.apply(document)
        return await waiter - started

    def replica_uids(self):
        stored = (replica["metadata"] for replica in self.seen[ModelReplica].objects.values())
        return {metadata["uid"] for metadata in stored if "deletionTimestamp" not in metadata}

    async def lease_holder(self):
        return (await self.client.get(apis.LEASES, LEASE))["spec"]["holderIdentity"]


async def total(port, metric):
    """Return the sum of a controller's series that begin with these words."""
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
        lines = (await response.text()).splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"earmark_{metric}"))


async def is_warm(port, clusters):
    with contextlib.suppress(aiohttp.ClientError):
        return await total(port, "cluster_reachable") == clusters
    return False


def peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


async def start(run):
    """Bring the fleet up, and return its leader with the port of its metrics."""
    await run.declare(models=False)
    preparer, _ = await run.controller("first")
    await run.until_quiet(10)
    preparer.terminate()  # So that the models are planned together, and no move follows.
    await run.declare(models=True)
    started, (leader, port) = time.monotonic(), await run.controller("leader")
    say(f"all ready: {await run.until_ready()} in {time.monotonic() - started:.0f} s")
    return leader, port


async def measure_steady_load(run, args):
    async def counters():
        loops = [await total(port, f'reconcile_seconds_total{{loop="{loop}"}}') for loop in ("Loads", "Autoscaler")]
        return sum(leader.cpu_times()[:2]), sum(loops), await run.writes(), run.load.reports

    async with processes.background(run.load.keep_reporting(run.clusters, "cluster-0")):
        leader, port = await start(run)
        await run.until_quiet(SETTLE_SECONDS + 30)
        needed, spares = [await total(port, f"deployment_{kind}_replicas") for kind in ("needed", "spare")]
        say(f"settled with {needed:.0f} needed replicas and {spares:.0f} spares")
        before = await counters()
        await asyncio.sleep(args.rest)
        cpu, in_loops, writes, reports = (now - then for now, then in zip(await counters(), before, strict=True))
        seen = await total(port, "deployment_requests_in_flight") / run.load.means.sum()
        say(
            f"at a steady load for {args.rest} s: {writes:.0f} writes by the controller, {reports} by the gateway's pod"
        )
        say(f"{cpu / args.rest:.1%} of a core, and {in_loops / args.rest:.1%} of the time in Loads and Autoscaler")
        say(f"its gauges add up to {seen:.1%} of the mean load; peak memory {peak_mib(leader):.0f} MiB")
        standby, port = await warm_standby(run, args.clusters)
        before, replicas = await run.writes() - run.clusters.writes, run.replica_uids()
        leader.kill()
        await asyncio.sleep(_TAKEOVER_SECONDS)
        kept = await total(port, "deployment_needed_replicas")
        later = await run.writes() - run.clusters.writes - before
        dropped = len(replicas - run.replica_uids())
        say(f"{_TAKEOVER_SECONDS} s after killing the leader: {kept:.0f} needed replicas, {dropped} dropped")
        say(f"the new leader made {later:.0f} writes to the control plane")
        standby.kill()
    return not (writes or dropped) and 0.95 < seen < 1.05 and needed == kept == sum(run.load.replicas)


async def warm_standby(run, clusters):
    standby, port = await run.controller("standby")
    while not await is_warm(port, clusters):
        await asyncio.sleep(1)
    return standby, port


async def measure(run, args):
    leader, _ = await start(run)
    await run.until_quiet(10)
    rng, times = random.Random(1), []
    for index in rng.choices(sorted(run.extra), k=args.changes):
        times.append(await run.scale_one(index))
        await asyncio.sleep(rng.uniform(0.5, 1.5))
    p99 = sorted(times)[-1 - len(times) // 100]
    say(f"a change to its placement: median {statistics.median(times):.2f} s, p99 {p99:.2f} s, most {max(times):.2f} s")
    slow = {number: round(each, 1) for number, each in enumerate(times) if each > 1}
    say(f"over a second, by their place in the run: {slow}")
    await run.until_ready()
    started = time.monotonic()
    await run.until_quiet(SETTLE_SECONDS + 30)
    say(f"the moves that follow have ended, after {time.monotonic() - started:.0f} s")
    cpu, writes = sum(leader.cpu_times()[:2]), await run.writes()
    await asyncio.sleep(args.rest)
    busy, writes, memory = (
        (sum(leader.cpu_times()[:2]) - cpu) / args.rest,
        await run.writes() - writes,
        peak_mib(leader),
    )
    say(f"at rest for {args.rest} s: {busy:.1%} of a core, {writes:.0f} writes; peak memory {memory:.0f} MiB")
    standby, _ = await warm_standby(run, args.clusters)
    holder = await run.lease_holder()
    leader.kill()
    takeover = await run.scale_one(0)
    assert await run.lease_holder() != holder
    say(f"from killing the leader to the next one's first placement: {takeover:.1f} s")
    await run.until_ready()
    await asyncio.sleep(args.rest / 2)
    say(f"the new leader's peak memory: {peak_mib(standby):.0f} MiB")
    memory = max(memory, peak_mib(standby))
    standby.kill()
    return p99 < 1 and memory < 10**9 / 2**20 and busy < 0.1 and not writes and takeover < 20


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clusters", type=int, default=100, help="each with 20 deployments of 5 replicas")
    parser.add_argument("--changes", type=int, default=400)
    parser.add_argument("--rest", type=int, default=60, help="seconds")
    parser.add_argument("--autoscaled", type=int, default=0, help="so many deployments in all, of 1 or 2 replicas")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    interpreter.tune()
    with tempfile.TemporaryDirectory() as folder:
        say(f"logs are in {folder}")
        async with Run(args.clusters, Path(folder), args.autoscaled).running() as run:
            return await (measure_steady_load if args.autoscaled else measure)(run, args)


if __name__ == "__main__":
    sys.exit(not uvloop.run(main()))
