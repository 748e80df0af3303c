"""A client and caches for each workload cluster."""

import asyncio
import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterable
from functools import partial

import orjson

from earmark import processes
from earmark.api import labels
from earmark.api.base import Condition, Json
from earmark.api.core import annotations_of, is_ready, labels_of, routes_served
from earmark.api.route_table import ProxyRole, RouteTable, proxy_name, table_in
from earmark.controllers.runtime.clock import SYSTEM_CLOCK, Clock
from earmark.controllers.runtime.referenced import ReferencedCaches
from earmark.controllers.runtime.trimming import TRIMS
from earmark.kube import apis
from earmark.kube.apis import Api, api_for, key_of
from earmark.kube.client import Client
from earmark.kube.errors import KubeError
from earmark.kube.informer import Informer
from earmark.kube.kubeconfig import Kubeconfig
from earmark.workloads.proxies import address_of, route_table

_OPEN_EVERY_SECONDS = 0.08
"""Connections are opened in turn, because a hundred clusters' handshakes at once would time out."""
_TABLES_REMEMBERED = 4

_CACHED_IF_MANAGED = (
    apis.DEPLOYMENTS,
    apis.STATEFUL_SETS,
    apis.JOBS,
    apis.VOLUME_CLAIMS,
    apis.SECRETS,
    apis.SERVICES,
    apis.CONFIG_MAPS,
    apis.NAMESPACES,
)
_CACHED_WHOEVER_MADE_THEM = (
    apis.PODS,
    apis.NODES,
    apis.DAEMON_SETS,
    apis.DISRUPTION_BUDGETS,
    apis.RESOURCE_SLICES,
    apis.RESOURCE_CLAIM_TEMPLATES,
)

_ids = itertools.count()


class Connection:
    """The client of one workload cluster, and the caches of its objects."""

    def __init__(self, config: Kubeconfig, handlers: Iterable[tuple[Api, Callable[[Json], object]]]) -> None:
        self.id = next(_ids)
        """Tells it from an earlier connection to the same cluster."""
        self._handlers = list(handlers)
        self.client = Client(config)
        self.informers = {api: Informer(self.client, api, labelSelector=labels.MANAGED) for api in _CACHED_IF_MANAGED}
        self.informers |= {api: Informer(self.client, api) for api in _CACHED_WHOEVER_MADE_THEM}
        not_a_replicas = f"!{labels.MODEL_REPLICA}"
        self.informers[apis.RESOURCE_CLAIMS] = Informer(self.client, apis.RESOURCE_CLAIMS, labelSelector=not_a_replicas)
        for api, informer in self.informers.items():
            informer.may_be_unserved = api.api_version == apis.RESOURCE_SLICES.api_version
        self.reachable = False
        """Whether the cluster answered the last ping."""
        self.restricted: object = None
        """What the access policy was last written from."""
        self.policy_conditions: dict[str, Condition] = {}
        """The outcome of installing each admission policy, by condition type, for the cluster's status."""
        self._tasks = {api: self._start(informer) for api, informer in self.informers.items()}
        self.referenced = ReferencedCaches(self.client)
        self._referenced_tasks = [asyncio.create_task(cache.run()) for cache in self.referenced.informers.values()]
        self._table_data: Json | None = None
        self._parsed_table: RouteTable | None = None
        self._endpoints_by_digest: dict[str | None, frozenset[apis.Key]] = {}
        """What each of the gateway's last few route tables led to."""

    def _start(self, informer: Informer) -> asyncio.Task[None]:
        informer.trim = TRIMS.get(informer.api, informer.trim)
        for api, handler in self._handlers:
            if api == informer.api:
                informer.on_object(handler)
        return asyncio.create_task(informer.run())

    async def look_for(self, api: Api) -> None:
        """Start or stop watching a kind that a cluster may lack, according to whether it is served now."""
        is_served = await self.client.serves(api)
        if is_served and api not in self.informers:
            self.informers[api] = Informer(self.client, api, labelSelector=labels.MANAGED)
            self._tasks[api] = self._start(self.informers[api])
        elif not is_served and api in self.informers:
            del self.informers[api]
            await processes.cancel(self._tasks.pop(api))

    async def close(self) -> None:
        await processes.cancel(*self._tasks.values(), *self._referenced_tasks)
        await self.client.close()

    @property
    def trusted(self) -> bool:
        """Whether the cluster answers and every cache is current."""
        are_synced = all(informer.synced.is_set() for informer in self.informers.values())
        return self.reachable and are_synced and self.referenced.are_tried

    @property
    def serves_dra(self) -> bool:
        return not self.informers[apis.RESOURCE_SLICES].is_unserved

    def get(self, api: Api, key: apis.Key) -> Json | None:
        return self.informers[api].objects.get(key)

    def all(self, api: Api) -> list[Json]:
        return list(self.informers[api].objects.values())

    def labelled(self, api: Api, label: str, value: str) -> list[Json]:
        return self.informers[api].labelled(label, value) if api in self.informers else []

    def table_secret(self, role: ProxyRole) -> Json | None:
        """Return the Secret that holds a proxy's route table."""
        return self.get(apis.SECRETS, (labels.SYSTEM_NAMESPACE, proxy_name(role)))

    def gateway_table(self) -> RouteTable | None:
        """Return the gateway's stored route table. It is parsed again only when it has changed."""
        data = (self.table_secret("gateway") or {}).get("data")
        if data != self._table_data:
            self._table_data, self._parsed_table = data, table_in({"data": data or {}})
        return self._parsed_table

    async def put_gateway_table(self, table: RouteTable) -> None:
        """Store the gateway's route table, unless it is already stored."""
        if table != self.gateway_table():
            secret = route_table("gateway", table)
            await self.apply([secret])
            self._table_data, self._parsed_table = secret["data"], table

    def proxy_service(self, role: ProxyRole) -> Json | None:
        return self.get(apis.SERVICES, (labels.SYSTEM_NAMESPACE, proxy_name(role)))

    def proxy_address(self, role: ProxyRole) -> tuple[str, int] | None:
        """Return the host and port of a proxy's load balancer, once it has them."""
        service = self.proxy_service(role)
        return address_of(service) if service else None

    def proxy_pods(self, role: ProxyRole) -> list[Json]:
        """Return a proxy's pods. A pod in another namespace is not one of them, whatever its labels say."""
        pods = self.labelled(apis.PODS, labels.PROXY, role)
        return [pod for pod in pods if pod["metadata"]["namespace"] == labels.SYSTEM_NAMESPACE]

    def routes(self, role: ProxyRole) -> frozenset[str]:
        """Return the routes that every ready pod of a proxy has loaded."""
        loaded = {routes_served(pod) for pod in self.proxy_pods(role) if is_ready(pod)}
        if len(loaded) > 1:
            return frozenset.intersection(*loaded)
        return next(iter(loaded), frozenset())  # Pods nearly always agree, and a set of routes is too large to copy.

    def has_loaded_table(self) -> bool:
        """Return whether every ready pod of the gateway serves the route table as it is now."""
        secret = self.table_secret("gateway")
        digest = annotations_of(secret).get(labels.DIGEST) if secret else None
        ready_pods = filter(is_ready, self.proxy_pods("gateway"))
        return all(annotations_of(pod).get(labels.TABLE_LOADED) == digest for pod in ready_pods)

    def routed_endpoints(self) -> list[frozenset[apis.Key] | None]:
        """Return the endpoints in the gateway's stored table, and in the table that each of its ready pods has loaded.

        A pod's are None if its table is not among the last few. Those are kept so that a pod need not have the very
        latest, which on a busy fleet it may seldom have.
        """
        secret, table = self.table_secret("gateway"), self.gateway_table()
        if secret is None or table is None:
            return []
        known = self._endpoints_by_digest
        known[annotations_of(secret).get(labels.DIGEST)] = table.endpoints
        if len(known) > _TABLES_REMEMBERED:
            del known[next(iter(known))]
        ready_pods = filter(is_ready, self.proxy_pods("gateway"))
        return [table.endpoints, *(known.get(annotations_of(pod).get(labels.TABLE_LOADED)) for pod in ready_pods)]

    def is_applied(self, document: Json) -> bool:
        """Return whether the cache holds an object that was applied from this very document."""
        informer = self.informers.get(api_for(document))
        return _was_applied_from(informer.objects.get(key_of(document)) if informer else None, document)

    async def confirm_applied(self, documents: Iterable[Json]) -> bool:
        """Ask the API server whether these documents are all applied. This is for kinds that are not cached."""
        for document in documents:
            if not _was_applied_from(await self.client.get(api_for(document), key_of(document)), document):
                return False
        return True

    async def apply(self, documents: Iterable[Json]) -> None:
        """Apply, in order, the documents that the cache does not show as applied."""
        for document in documents:
            if self.is_applied(document):
                continue
            annotations = annotations_of(document) | {labels.DIGEST: _digest(document)}
            metadata = document["metadata"] | {"annotations": annotations}
            applied = await self.client.apply(document | {"metadata": metadata})
            informer = self.informers.get(api_for(document))
            if informer and labels.MANAGED in labels_of(applied):
                informer.remember(applied)

    async def install(self, documents: list[Json]) -> None:
        """Apply a set of documents of which only some are cached. The others are sent whenever a cached one is."""
        cached = [
            document
            for document in documents
            if api_for(document) in self.informers and "labels" in document["metadata"]
        ]
        if not all(map(self.is_applied, cached)):
            await self.apply(documents)

    async def patch(self, api: Api, key: apis.Key, patch: Json) -> None:
        """Merge-patch an object of a cached kind, and put the result in the cache."""
        self.informers[api].remember(await self.client.patch(api, key, patch))

    async def delete(self, documents: Iterable[Json]) -> None:
        """Delete objects. Where a document has a uid, a newer object of the same name is left alone."""
        for document in documents:
            uid = document["metadata"].get("uid")
            await self.client.delete(api_for(document), key_of(document), uid, propagationPolicy="Background")


def _digest(document: Json) -> str:
    return hashlib.sha256(orjson.dumps(document, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]


def _was_applied_from(stored: Json | None, document: Json) -> bool:
    return stored is not None and annotations_of(stored).get(labels.DIGEST) == _digest(document)


class Connections:
    """The open connections, by the name of their cluster."""

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock
        self._open: dict[str, Connection] = {}
        self.since: float | None = None
        """The monotonic time at which the first one was opened."""
        self._next_turn = 0.0
        self._handlers: list[tuple[Api, Callable[[str, Json], object]]] = []
        self._referenced_handlers: list[Callable[[str, Json], object]] = []

    def on(self, kinds: Iterable[Api], handler: Callable[[str, Json], object]) -> None:
        """Call the handler with the cluster's name and each changed object, as it was and as it is.

        This holds only for the connections that are opened afterwards.
        """
        self._handlers += [(api, handler) for api in kinds]

    def on_referenced(self, handler: Callable[[str, Json], object]) -> None:
        """Do as `on` does, for the kinds in a connection's `referenced`."""
        self._referenced_handlers.append(handler)

    def get(self, cluster: str) -> Connection | None:
        """Return a cluster's connection, or None unless its caches can be trusted."""
        connection = self._open.get(cluster)
        return connection if connection and connection.trusted else None

    async def answers(self, cluster: str) -> bool:
        """Ping a cluster, and return whether it answered. One that did not is no longer trusted."""
        if connection := self._open.get(cluster):
            with contextlib.suppress(KubeError):
                await connection.client.ping()
                return True
            connection.reachable = False
        return False

    async def open(self, cluster: str, config: Kubeconfig) -> Connection:
        """Return a cluster's connection, opening a new one if there is none or if its kubeconfig has changed."""
        if cluster in self._open and self._open[cluster].client.config != config:
            await self.close(cluster)
        if cluster not in self._open:
            await self._wait_for_turn()
        if cluster not in self._open:  # Another caller may have opened it during the wait.
            handlers = [(api, partial(handler, cluster)) for api, handler in self._handlers]
            connection = self._open[cluster] = Connection(config, handlers)
            for informer, handler in itertools.product(
                connection.referenced.informers.values(), self._referenced_handlers
            ):
                informer.on_object(partial(handler, cluster))
        return self._open[cluster]

    async def _wait_for_turn(self) -> None:
        now = self._clock.monotonic()
        if self.since is None:
            self.since = now
        turn = max(now, self._next_turn)
        self._next_turn = turn + _OPEN_EVERY_SECONDS
        await asyncio.sleep(turn - now)

    async def close(self, cluster: str) -> None:
        if connection := self._open.pop(cluster, None):
            await connection.close()

    async def close_all(self) -> None:
        for cluster in list(self._open):
            await self.close(cluster)
