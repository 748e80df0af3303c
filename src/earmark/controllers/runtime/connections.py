"""A client and caches for each workload cluster."""

import asyncio
import contextlib
import hashlib
from collections.abc import Callable, Iterable
from functools import partial, reduce
from operator import and_

import orjson

from earmark import processes
from earmark.api import labels
from earmark.api.base import Condition, Json
from earmark.api.core import annotations_of, is_ready, routes_served
from earmark.api.route_table import ProxyRole, RouteTable, proxy_name, table_in
from earmark.controllers.runtime.clock import SYSTEM_CLOCK, Clock
from earmark.controllers.runtime.trimming import TRIMS
from earmark.kube import apis
from earmark.kube.apis import Api, api_for, key_of
from earmark.kube.client import Client
from earmark.kube.errors import KubeError
from earmark.kube.informer import Informer
from earmark.kube.kubeconfig import Kubeconfig
from earmark.workloads.proxies import address_of, route_table

_OPEN_EVERY_SECONDS = 0.08
_NOTHING: Json = {"metadata": {}}
_OURS = (
    apis.DEPLOYMENTS,
    apis.STATEFUL_SETS,
    apis.JOBS,
    apis.VOLUME_CLAIMS,
    apis.SECRETS,
    apis.SERVICES,
    apis.CONFIG_MAPS,
    apis.NAMESPACES,
)
_EVERYONES = (
    apis.PODS,
    apis.NODES,
    apis.DAEMON_SETS,
    apis.DISRUPTION_BUDGETS,
    apis.RESOURCE_SLICES,
    apis.RESOURCE_CLAIM_TEMPLATES,
)


class Connection:
    def __init__(self, config: Kubeconfig, handlers: Iterable[tuple[Api, Callable[[Json], object]]]) -> None:
        self._handlers = list(handlers)
        self.client = Client(config)
        self.informers = {api: Informer(self.client, api, labelSelector=labels.MANAGED) for api in _OURS}
        self.informers |= {api: Informer(self.client, api) for api in _EVERYONES}
        others = f"!{labels.MODEL_REPLICA}"
        self.informers[apis.RESOURCE_CLAIMS] = Informer(self.client, apis.RESOURCE_CLAIMS, labelSelector=others)
        self.reachable = False
        self.restricted: object = None
        """What the access policy was last written from."""
        self.policy_conditions: dict[str, Condition] = {}
        self._tasks = {api: self._start(each) for api, each in self.informers.items()}
        self._table: tuple[Json | None, RouteTable | None] = None, None

    def _start(self, informer: Informer) -> asyncio.Task[None]:
        informer.trim = TRIMS.get(informer.api, informer.trim)
        for api, handler in self._handlers:
            if api == informer.api:
                informer.on_object(handler)
        return asyncio.create_task(informer.run())

    async def look_for(self, api: Api) -> None:
        """Watches a kind that a cluster may lack, for as long as it is served."""
        is_served = await self.client.serves(api)
        if is_served and api not in self.informers:
            self.informers[api] = Informer(self.client, api, labelSelector=labels.MANAGED)
            self._tasks[api] = self._start(self.informers[api])
        elif not is_served and api in self.informers:
            del self.informers[api]
            await processes.cancel(self._tasks.pop(api))

    def table_secret(self, role: ProxyRole) -> Json | None:
        return self.get(apis.SECRETS, (labels.SYSTEM_NAMESPACE, proxy_name(role)))

    def gateway_table(self) -> RouteTable | None:
        if (data := (self.table_secret("gateway") or {}).get("data")) != self._table[0]:
            self._table = data, table_in({"data": data or {}})
        return self._table[1]

    async def put_gateway_table(self, table: RouteTable) -> None:
        if table != self.gateway_table():
            await self.apply([secret := route_table("gateway", table)])
            self._table = secret["data"], table

    async def close(self) -> None:
        await processes.cancel(*self._tasks.values())
        await self.client.close()

    @property
    def trusted(self) -> bool:
        return self.reachable and all(each.synced.is_set() for each in self.informers.values())

    def get(self, api: Api, key: apis.Key) -> Json | None:
        return self.informers[api].objects.get(key)

    def labelled(self, api: Api, label: str, value: str) -> list[Json]:
        return self.informers[api].labelled(label, value) if api in self.informers else []

    def proxy_address(self, role: ProxyRole) -> tuple[str, int] | None:
        service = self.get(apis.SERVICES, (labels.SYSTEM_NAMESPACE, proxy_name(role)))
        return address_of(service) if service else None

    def proxy_pods(self, role: ProxyRole) -> list[Json]:
        pods = self.labelled(apis.PODS, labels.PROXY, role)
        return [each for each in pods if each["metadata"]["namespace"] == labels.SYSTEM_NAMESPACE]

    def routes(self, role: ProxyRole) -> frozenset[str]:
        """Those that every ready pod of the proxy has loaded."""
        loaded = {routes_served(each) for each in self.proxy_pods(role) if is_ready(each)}
        return reduce(and_, loaded) if loaded else frozenset()

    def has_loaded_table(self) -> bool:
        """Whether every ready pod of the gateway serves the table as it is now."""
        pods, digest = (
            filter(is_ready, self.proxy_pods("gateway")),
            annotations_of(self.table_secret("gateway") or _NOTHING),
        )
        return all(annotations_of(each).get(labels.TABLE_LOADED) == digest.get(labels.DIGEST) for each in pods)

    def is_applied(self, document: Json) -> bool:
        informer = self.informers.get(api_for(document))
        present = informer.objects.get(key_of(document)) if informer else None
        return present is not None and annotations_of(present).get(labels.DIGEST) == _digest(document)

    async def apply(self, documents: Iterable[Json]) -> None:
        for document in documents:
            if not self.is_applied(document):
                notes = annotations_of(document) | {labels.DIGEST: _digest(document)}
                applied = await self.client.apply(
                    document | {"metadata": document["metadata"] | {"annotations": notes}}
                )
                if labels.MANAGED in applied["metadata"].get("labels", {}) and api_for(document) in self.informers:
                    self.informers[api_for(document)].remember(applied)

    async def install(self, documents: list[Json]) -> None:
        """Like `apply`, for a set that includes kinds that are not cached. Those are sent when any other is."""
        cached = [each for each in documents if api_for(each) in self.informers and "labels" in each["metadata"]]
        if not all(map(self.is_applied, cached)):
            await self.apply(documents)

    async def delete(self, documents: Iterable[Json]) -> None:
        for document in documents:
            uid = document["metadata"].get("uid")
            await self.client.delete(api_for(document), key_of(document), uid, propagationPolicy="Background")


def _digest(document: Json) -> str:
    return hashlib.sha256(orjson.dumps(document, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]


class Connections:
    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self.clock = clock
        self._open: dict[str, Connection] = {}
        self.since: float | None = None
        """When the first was opened."""
        self._next_turn = 0.0
        self._handlers: list[tuple[Api, Callable[[str, Json], object]]] = []

    def on(self, kinds: Iterable[Api], handler: Callable[[str, Json], object]) -> None:
        """The handler gets the cluster's name, and each object as it was and as it is."""
        self._handlers += [(api, handler) for api in kinds]

    def get(self, cluster: str) -> Connection | None:
        """None unless what it has cached can be trusted."""
        found = self._open.get(cluster)
        return found if found and found.trusted else None

    async def answers(self, cluster: str) -> bool:
        """One that does not is no longer trusted."""
        if connection := self._open.get(cluster):
            with contextlib.suppress(KubeError):
                await connection.client.ping()
                return True
            connection.reachable = False
        return False

    async def open(self, cluster: str, config: Kubeconfig) -> Connection:
        if cluster in self._open and self._open[cluster].client.config != config:
            await self.close(cluster)
        if cluster not in self._open:
            now = self.clock.monotonic()  # A hundred clusters' handshakes at once would time out.
            self._next_turn, self.since = max(now, self._next_turn) + _OPEN_EVERY_SECONDS, self.since or now
            await asyncio.sleep(self._next_turn - _OPEN_EVERY_SECONDS - now)
        if cluster not in self._open:
            self._open[cluster] = Connection(config, ((api, partial(each, cluster)) for api, each in self._handlers))
        return self._open[cluster]

    async def close(self, cluster: str) -> None:
        if connection := self._open.pop(cluster, None):
            await connection.close()

    async def close_all(self) -> None:
        for cluster in list(self._open):
            await self.close(cluster)
