"""A cluster without Earmark's controller, in which kube-scheduler may bind a pod only to the node that a plan gave it.

A scheduler extender does the pinning. It is asked after all the scheduler's own filters, so the pods are exactly those
that were planned. Pinning with a node affinity would change which nodes count towards a spread.
"""

import asyncio
import contextlib
import json
import random

from aiohttp import web

from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import only, parse
from earmark.api.node_group import NodeGroup
from earmark.clouds.purchases import Purchases
from earmark.clouds.simulated import Books, SimulatedCloud
from earmark.http_server import listening
from earmark.kube import apis
from earmark.kube.apis import key_of
from earmark.kube.client import Client
from earmark.local.datacenter import running_cluster
from earmark.local.kubernetes import Site, running_etcd
from earmark.local.nodes import SYSTEM_NODE, Nodes
from earmark.planner.output.manifests import node_group
from earmark.processes import LOOPBACK, free_port
from earmark.workloads.nodes import plain_class
from tests.driving import until
from tests.fleet.differential.cluster import Cluster, name_of, refusal_of
from tests.fleet.differential.machines import CLOUD
from tests.fleet.differential.scenarios import app_of

_ATTEMPTS = 15
"""How often the scheduler must turn a pod down before that is believed, since its caches can be behind."""


@contextlib.asynccontextmanager
async def running(binaries, folder):
    cluster, app, port = PinnedCluster(), web.Application(), free_port()
    app.router.add_post("/filter", cluster.filter)
    site = Site(binaries, folder / "cluster", folder)
    extender = {"urlPrefix": f"http://{LOOPBACK}:{port}", "filterVerb": "filter", "nodeCacheCapable": True}
    configuration = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(site.kubeconfig), "qps": 200, "burst": 200},
        "percentageOfNodesToScore": 100,
        "extenders": [extender | {"httpTimeout": "2m"}],
    }
    (folder / "scheduler.json").write_text(json.dumps(configuration))
    async with (
        listening(app, (LOOPBACK, port)),
        running_etcd(Site(binaries, folder / "etcd", folder)) as etcd,
        running_cluster(site, etcd, cluster.agent, f"--config={folder / 'scheduler.json'}") as config,
        Client(config) as cluster.client,
    ):
        yield cluster


class PinnedCluster(Cluster):
    def __init__(self):
        super().__init__(client=None)
        self.agent = Nodes()
        self._pins = {}
        """By a pod's key, the one Node that it may have, or None."""
        self._feasible = {}
        """By a pod's uid, the Nodes that passed the scheduler's own filters."""

    async def filter(self, request):
        asked = await request.json()
        pod, names = asked["Pod"], asked["NodeNames"]
        self._feasible[pod["metadata"]["uid"]] = names
        kept = [name for name in names if self._pins.get(key_of(pod), name) == name]
        others = {name: "the plan chose another node" for name in names if name not in kept}
        return web.json_response({"NodeNames": kept, "FailedAndUnresolvableNodes": others})

    def run_cluster(self, name, machines):
        """Act as the simulated cloud's datacenter."""
        self.agent.set_machines(machines)

    async def launch(self, planned, spares):
        """Have the simulated cloud launch a plan's nodes, and one more of each spare offering.

        Return the plan's Nodes by its names for them.
        """
        purchases, objects = parse(Purchases, CLOUD), list(planned.given.objects.values())
        cloud = SimulatedCloud(self, lambda: purchases, Books(), save=lambda _: None)
        (cluster,) = only(InferenceCluster, objects)
        classes = {of_class.name: of_class for of_class in only(InferenceClass, objects)}
        await cloud.ensure_cluster(cluster)
        spare_groups, names = list(map(planned.plan.state.group, spares)), {}
        for group in dict.fromkeys([*planned.plan.groups, *spare_groups]):
            stored = parse(NodeGroup, node_group(group))
            await cloud.ensure_group(cluster, stored, classes.get(stored.spec.class_name) or plain_class(stored, "EKS"))
            await cloud.resize(cluster, stored, stored.spec.size + (group in spare_groups))
            machines = [instance.id for instance in await cloud.instances(cluster, stored)]
            names |= zip(stored.spec.nodes, machines, strict=False)
        nodes = await self._registered()
        return {planned_name: nodes[name] for planned_name, name in names.items()}

    async def keep_only(self, node_names):
        self.agent.set_machines({name: self.agent.machines[name] for name in node_names})
        await self._registered()

    async def _registered(self):
        """Wait until the Nodes are those of the machines, and return them."""
        names = self.agent.machines.keys() - {SYSTEM_NODE}
        return await until(
            self.nodes,
            lambda nodes: nodes.keys() == names and all("allocatable" in node["status"] for node in nodes.values()),
        )

    async def run_daemons(self, scenario):
        """Have the DaemonSet controller start the daemons. Return why each of their pods that is pending is so."""
        # The controller has seen every Node become ready once it has put the cloud's daemons on all of them.
        await self.create(scenario.cloud_daemons)
        expected = len(scenario.cloud_daemons) * len(await self.nodes())
        await until(lambda: self.items(apis.PODS), lambda pods: len(pods) == expected)
        await self.create(scenario.daemons)
        await until(lambda: self.items(apis.DAEMON_SETS), lambda daemon_sets: all(map(_has_its_pods, daemon_sets)))
        expected = sum(found["status"]["desiredNumberScheduled"] for found in await self.items(apis.DAEMON_SETS))
        for _ in range(_ATTEMPTS):
            await until(lambda: self.items(apis.PODS), lambda pods: len(pods) == expected)
            if not (pending := await self._pending()):
                break
            await self.delete(apis.PODS, pending)
        return {name_of(pod): refusal_of(pod) for pod in pending}

    async def bind(self, pods, node_names):
        """Offer each pod only the Node named for its key. Return why each pod that stays pending is so.

        Two spreads can rule out some orders of binding, so an app with a pending pod starts again in another order.
        """
        self._pins |= node_names
        rng, batch = random.Random(0), pods
        for _ in range(_ATTEMPTS):
            await self.create(batch)
            if not (pending := [pod for pod in await self._pending() if key_of(pod) in node_names]):
                return {}
            apps = set(map(app_of, pending))
            batch = [pod for pod in rng.sample(pods, len(pods)) if app_of(pod) in apps]
            await self.delete(apis.PODS, batch)
        return {name_of(pod): refusal_of(pod) for pod in pending}

    async def feasible_nodes(self, pods):
        """Return, for each pod that has any, the Nodes on which the scheduler would put it. None is bound."""
        self._pins |= dict.fromkeys(map(key_of, pods))
        created = await self.create(pods)
        await self.tried()
        await self.delete(apis.PODS, pods)
        nodes = (await self.nodes()).keys()
        found = {name_of(pod): nodes & self._feasible.get(pod["metadata"]["uid"], ()) for pod in created}
        return {name: sorted(feasible) for name, feasible in found.items() if feasible}

    async def _pending(self):
        """Return the pods that the scheduler has turned down, once its own retries have stopped binding any."""
        pending, before = await self.tried(), None
        while pending and len(pending) != before:
            await asyncio.sleep(1)
            pending, before = await self.tried(), len(pending)
        return pending

    async def clear(self):
        self.agent.set_machines({})
        await super().clear()


def _has_its_pods(daemon_set):
    status = daemon_set["status"]
    return "observedGeneration" in status and status["currentNumberScheduled"] == status["desiredNumberScheduled"]
