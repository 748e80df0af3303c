"""Runs one reconcile at a time against a real API server, the simulated cloud and a clock that the test moves.

The one API server is both the control plane and the workload cluster `east`. Nothing else runs: no scheduler, kubelet
or garbage collector, so a test makes the Nodes and pods that it needs. Nothing is watched either. The caches are listed
again before each reconcile, which keeps the tests free of races, and lets a test keep a cache stale.
"""

import asyncio
import contextlib
import secrets
from datetime import UTC, datetime, timedelta

from earmark.api import labels
from earmark.api.kinds import KINDS, parse
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.clouds.purchases import Purchases
from earmark.clouds.simulated import Books, SimulatedCloud
from earmark.controllers.manager import build
from earmark.controllers.nodegroup.node_groups import NodeGroups
from earmark.controllers.planning.plans import Planning
from earmark.controllers.runtime.context import Context
from earmark.controllers.runtime.controller import FLEET_KEY
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import api_for, api_of, key_of
from earmark.kube.client import Client
from earmark.kube.errors import ApiError
from earmark.kube.informer import Informer
from earmark.workloads.engine_pod import owner_label
from earmark.workloads.proxies import ProxySettings
from tests import builders as b

CLUSTER = "east"
_EARMARK_APIS = {kind.__name__: api_of(kind) for kind in KINDS}


class FakeClock:
    """It starts at the real time, because the API server stamps objects with that."""

    def __init__(self):
        self._start = self._now = datetime.now(UTC).replace(microsecond=0)

    def now(self):
        return self._now

    def monotonic(self):
        return 1000 + (self._now - self._start).total_seconds()

    def advance(self, **duration):
        self._now += timedelta(**duration)

    def stamp(self, **offset):
        return f"{self._now + timedelta(**offset):%Y-%m-%dT%H:%M:%SZ}"


def _api(kind):
    """From one of Earmark's classes, an Api or a manifest."""
    if isinstance(kind, dict):
        return _EARMARK_APIS.get(kind["kind"]) or api_for(kind)
    return kind if isinstance(kind, apis.Api) else api_of(kind)


def _key(key):
    return ("", key) if isinstance(key, str) else key


def _collection(path):
    """Return the path that lists, in every namespace, the kind that a request's path is about."""
    steps = path.strip("/").split("/")
    root_length = 2 if steps[0] == "api" else 3
    root, rest = steps[:root_length], steps[root_length:]
    return "/".join(["", *root, rest[2] if rest[0] == "namespaces" and len(rest) > 2 else rest[0]])


class World:
    def __init__(self, config):
        self.config, self.clock = config, FakeClock()
        self.sold = {"reservations": []}
        """What the simulated cloud has sold, and the launches that it fails, as `--cloud` describes them."""
        self.templates = {}
        """The machines that exist, by name."""
        self.cloud = SimulatedCloud(
            self, lambda: parse(Purchases, self.sold), Books(clusters={CLUSTER: {}}), lambda _: None, self.clock.now
        )
        self.writes = []
        """The method and path of each write that a controller has made."""
        self.fails = lambda method, path: False
        """Chooses the controllers' writes that fail. A dry run's method is `DRY`."""
        self.stale = set()
        """The Apis whose caches are not brought up to date."""
        self._changed, self._used, self._namespaces = set(), set(), set()

    # What users, and the rest of Kubernetes, do.

    async def apply(self, *documents):
        """Store manifests, with their status if they have one, making their namespaces as needed."""
        for document in b.flattened(documents):
            await self._ensure_namespace(key_of(document)[0])
            await self.client.apply({field: value for field, value in document.items() if field != "status"})
            if "status" in document:
                await self.set_status(document, key_of(document), document["status"])

    async def set_status(self, kind, key, status):
        """Merge fields into an object's status."""
        await self.client.patch(_api(kind), _key(key), {"status": status}, "status")

    async def patch(self, kind, key, patch):
        await self.client.patch(_api(kind), _key(key), patch)

    async def delete(self, kind, key, grace=0):
        await self.client.delete(_api(kind), _key(key), gracePeriodSeconds=grace, propagationPolicy="Background")

    async def erase(self, kind, key):
        """Remove an object at once, whatever its finalizers."""
        await self.patch(kind, key, {"metadata": {"finalizers": None}})
        await self.delete(kind, key)

    async def get(self, kind, key):
        return await self.client.get(_api(kind), _key(key))

    async def items(self, kind, **selectors):
        return (await self.client.list(_api(kind), **selectors))[0]

    async def condition(self, kind, key, type="Ready"):
        """Return an object's condition of this type, or None."""
        conditions = (await self.get(kind, key)).get("status", {}).get("conditions", [])
        return next((found for found in conditions if found["type"] == type), None)

    def ready(self, status="True"):
        """Return a status whose Ready condition has just changed."""
        ready = {"type": "Ready", "status": status, "reason": "Test", "lastTransitionTime": self.clock.stamp()}
        return {"conditions": [ready | {"message": ""}]}

    async def mark_ready(self, kind, key):
        """Stand in for the controller of one of Earmark's kinds."""
        status = self.ready()
        status["conditions"][0]["observedGeneration"] = (await self.get(kind, key))["metadata"]["generation"]
        await self.set_status(kind, key, status)

    async def _ensure_namespace(self, name):
        if name and name not in self._namespaces:
            await self.client.apply(b.namespace(name))
            await self.client.apply(apis.SERVICE_ACCOUNTS.new((name, "default")))
            self._namespaces.add(name)

    # The controllers.

    @property
    def store(self):
        return self.context.store

    def controller(self, kind):
        """Return the one controller of this class, which is built when it is first asked for."""
        if kind not in self._controllers:
            self._controllers[kind] = build(kind, self.context)
        return self._controllers[kind]

    async def reconcile(self, kind, key=FLEET_KEY):
        """Bring the caches up to date, reconcile one key, and return the delay that the controller asks for."""
        controller = self.controller(kind)
        await self.sync()
        return await controller.reconcile(_key(key))

    async def plan(self):
        """Plan the fleet, write the result, and return it."""
        await self.reconcile(Planning)
        return self.context.latest_plan.value

    async def reconcile_groups(self, **after):
        """Move the clock on, and reconcile each NodeGroup once."""
        self.clock.advance(**after)
        await self.sync()
        for group in self.store.all(NodeGroup):
            await self.reconcile(NodeGroups, group.key)

    async def sync(self):
        """List again each cache of a kind that has been written."""
        informers = self._informers()
        changed, self._changed = self._changed, self._changed & {api.path() for api in self.stale}
        behind = [informer for informer in informers if informer.api.path() in changed - self._changed]
        await asyncio.gather(*(informer.refresh() for informer in behind))

    async def restart(self, settings=None):
        """Begin a new leader's term: new caches and controllers, which remember nothing."""
        if hasattr(self, "context"):
            await self.context.connections.close_all()

        async def open_cloud(provider, credentials):
            return self.cloud

        store = Store(self._controllers_client, self.clock)
        self.context = Context(store, open_cloud, ProxySettings("earmark"), settings)
        self._controllers = {}
        self.controller(Planning)  # It learns of pods through handlers, which a connection takes as it opens.
        self.connection = await self.context.connections.open(CLUSTER, self.config)
        self.connection.reachable = True
        for informer in self._informers():
            informer.synced.set()
            informer.tried.set()
        self._changed |= self._used

    def _informers(self):
        return [*self.store.caches, *self.connection.informers.values(), *self.connection.referenced.informers.values()]

    # Machines, Nodes and pods.

    def run_cluster(self, name, machines):
        """As the simulated cloud's Datacenter."""
        if name == CLUSTER:
            self.templates = machines
        return self.config

    async def destroy_cluster(self, name):
        self.run_cluster(name, {})

    @property
    def machines(self):
        return set(self.templates)

    async def add_node(self, name, marks=None, allocatable=None):
        node = apis.NODES.new(("", name))
        node["metadata"]["labels"] = marks or {}
        await self.apply(node | {"status": self.ready() | {"allocatable": allocatable or {}}})
        await self.patch(apis.NODES, name, {"spec": {"taints": None}})  # Admission taints a new Node as not ready.

    async def publish_devices(self, *names):
        for name in names:
            pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
            spec = {"driver": "gpu.nvidia.com", "nodeName": name, "pool": pool, "devices": [{"name": "gpu-0"}]}
            await self.apply(apis.RESOURCE_SLICES.new(("", name), spec=spec))

    async def join(self, *names):
        """Make each machine a Ready Node with its devices published."""

        async def join_one(name, template):
            await self.add_node(name, template.labels, template.capacity)
            await self.publish_devices(*[name] * bool(template.devices))

        await asyncio.gather(*(join_one(name, self.templates[name]) for name in names))

    async def run_pod(self, name, node, *, owned=True, **options):
        """Make a ready pod on a Node, and return its key. The options are those of `builders.pod`."""
        pod = b.pod(name, nodeName=node, **options)
        if owned:
            owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": secrets.token_hex(8)}
            pod["metadata"]["ownerReferences"] = [owner]
        await self.apply(pod | {"status": self.ready() | {"phase": "Running"}})
        return key_of(pod)

    async def run_replica(self, replica, node, **options):
        """Make a ModelReplica's pod on a Node, call the replica ready, and return the pod's key."""
        marks = {
            labels.MANAGED: "true",
            labels.MODEL_REPLICA: owner_label(*replica.key),
            labels.NAMESPACE: replica.namespace,
        }
        await self.mark_ready(ModelReplica, replica.key)
        return await self.run_pod(
            f"engine-{node}",
            node,
            namespace=labels.workload_namespace(replica.namespace),
            labels=marks,
            annotations={labels.OWNER: replica.name},
            **options,
        )

    async def start(self, *documents, grace=30):
        """Store manifests and bring up what they ask for: machines that join, and a pod for each one-pod replica."""
        await self.apply(*documents)
        for document in b.flattened(documents):
            if document["kind"] == "InferenceCluster":
                await self.mark_ready(document, key_of(document))
        before = self.machines
        await self.plan()
        await self.reconcile_groups()
        await self.join(*self.machines - before)
        await self.reconcile_groups()
        node_names = {node.name: node.node_name for group in self.store.all(NodeGroup) for node in group.status.nodes}
        waiting = [replica for replica in self.store.all(ModelReplica) if not replica.status.holds("Ready")]
        for replica in waiting:
            node = node_names[replica.spec.engines[0].members[0].nodes[0]]
            await self.run_replica(replica, node, terminationGracePeriodSeconds=grace)
        await self.sync()

    # The life of one test.

    @contextlib.asynccontextmanager
    async def running(self, monkeypatch):
        send = Client.request

        async def request(client, method, path, body=None, params=None, content_type="application/json"):
            is_dry = "dryRun" in (params or {})
            if method != "GET" and client is not self.client:
                if self.fails("DRY" if is_dry else method, path):
                    raise ApiError(500, "etcdserver: request timed out")
                self.writes += [] if is_dry else [(method, path)]
            try:
                return await send(client, method, path, body, params, content_type)
            finally:
                if method != "GET":
                    self._changed.add(_collection(path))
                    self._used.add(_collection(path))

        async def never_watch(informer):
            await asyncio.Future()

        monkeypatch.setattr(Client, "request", request)
        monkeypatch.setattr(Informer, "run", never_watch)
        async with Client(self.config, "user") as self.client, Client(self.config) as self._controllers_client:
            await self.restart()
            try:
                yield self
            finally:
                await self.context.connections.close_all()
                await asyncio.gather(*map(self._empty, list(self._used)))

    async def _empty(self, collection):
        """Delete every object of a kind. Namespaces stay, since nothing here would finish deleting them, and CRDs."""
        root, _, plural = collection.rpartition("/")
        if plural in ("namespaces", "serviceaccounts", "customresourcedefinitions"):
            return

        async def erase(document):
            api, key = apis.Api(root.split("/", 2)[2], "", plural), key_of(document)
            if key[0] == "kube-system" or key == ("default", "kubernetes"):  # The API server's own.
                return
            if document["metadata"].get("finalizers"):
                await self.patch(api, key, {"metadata": {"finalizers": None}})
            await self.delete(api, key)

        with contextlib.suppress(ApiError):  # The test may have written to a kind that is not served.
            await asyncio.gather(*map(erase, (await self.client.request("GET", collection))["items"] or []))
