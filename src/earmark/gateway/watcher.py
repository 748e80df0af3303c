"""Keeps Envoy in step with its own cluster. If that cluster's API server goes away, the last routes serve on."""

import asyncio
import logging

from earmark import processes
from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import annotations_of
from earmark.api.route_table import ProxyRole, RouteTable, proxy_name, table_in
from earmark.errors import EarmarkError
from earmark.gateway import xds
from earmark.gateway.edge_routes import edge_config
from earmark.gateway.envoy import Envoy, running_envoy
from earmark.gateway.fleet_routes import fleet_config
from earmark.gateway.listeners import Address
from earmark.gateway.resolver import Resolver, trust_file
from earmark.kube.apis import PODS, SECRETS
from earmark.kube.client import Client
from earmark.kube.informer import Informer, all_synced
from earmark.kube.kubeconfig import Kubeconfig
from earmark.kube.queue import WorkQueue

log = logging.getLogger(__name__)

_WAITING_SECONDS, _RESTING_SECONDS = 0.5, 3.0


class _Watcher:
    def __init__(self, role: ProxyRole, client: Client, pod: str | None) -> None:
        self._role, self._client, self._pod = role, client, pod
        self._secrets = Informer(
            client, SECRETS, labels.SYSTEM_NAMESPACE, fieldSelector=f"metadata.name={proxy_name(role)}"
        )
        self._pods = Informer(client, PODS, labelSelector=f"{labels.MANAGED},{labels.SERVING}")
        self.informers = [self._secrets, *([self._pods] if role == "edge" else [])]
        self.queue: WorkQueue[str] = WorkQueue("routes", longest_retry=5)
        self._resolver, self._is_stale = Resolver(), True
        self._table: RouteTable | None = None
        self._digest: str | None = None
        self._config: xds.Config | None = None
        self._addresses: dict[str, list[str]] = {}
        self._reported: Json | None = None
        for each in self.informers:
            each.on_change(self._changed)

    def _changed(self, _: Json | None, new: Json | None) -> None:
        if new and new["kind"] == "Secret":
            if table := table_in(new):
                self._table, self._digest = table, annotations_of(new).get(labels.DIGEST)
            else:
                log.warning("the route table does not parse; the last routes serve on")
        self._is_stale = True
        self.queue.add(self._role)

    async def config(self) -> xds.Config | None:
        """None until there is a table to go by, since without one a gateway would not know that it needs keys."""
        if (table := self._table) is None or table.identity is None:
            return self._config
        was_stale, self._is_stale = self._is_stale, False
        if (addresses := await self._resolver.addresses(table)) != self._addresses or was_stale:
            self._addresses, is_edge = addresses, self._role == "edge"
            pods = self._pods.objects.values()
            self._config = (
                edge_config(pods, table.identity) if is_edge else fleet_config(table, addresses, trust_file())
            )
        return self._config

    async def update(self, envoy: Envoy) -> float | None:
        digest, config = self._digest, await self.config()
        assert config
        await envoy.load(config)
        busy = await envoy.busy(config.draining) if config.draining else []
        answering = await envoy.healthy(config.served) if self._role == "gateway" else list(config.served)
        notes = {labels.TABLE_LOADED: digest, labels.ROUTES_SERVED: " ".join([*answering, *busy])}
        if self._pod and self._reported != notes:
            await self._client.patch(PODS, (labels.SYSTEM_NAMESPACE, self._pod), {"metadata": {"annotations": notes}})
            self._reported = notes
        if busy or len(answering) < len(config.served):
            return _WAITING_SECONDS
        return _RESTING_SECONDS if self._role == "gateway" else None


async def serve(
    role: ProxyRole, kubeconfig: Kubeconfig, listen: Address, metrics: Address | None, pod: str | None, workers: int
) -> None:
    async with Client(kubeconfig) as client:
        watcher = _Watcher(role, client, pod)
        async with processes.background(*(each.run() for each in watcher.informers)):
            await all_synced(watcher.informers)
            while (config := await watcher.config()) is None:
                await asyncio.sleep(0.1)
            async with (
                running_envoy(role, listen, config, workers, metrics) as envoy,
                processes.background(watcher.queue.run(lambda _: watcher.update(envoy), workers=1)),
            ):
                raise EarmarkError(f"Envoy exited with status {await envoy.process.wait()}")
