"""Keeps Envoy in step with its own cluster. If that cluster's API server goes away, the last routes serve on."""

import asyncio
import logging

from pydantic import ValidationError

from earmark import processes
from earmark.api import labels
from earmark.api.core import annotations_of
from earmark.api.route_table import TABLE_KEY, ProxyRole, RouteTable, proxy_name
from earmark.errors import EarmarkError
from earmark.gateway import xds
from earmark.gateway.edge_routes import edge_config
from earmark.gateway.envoy import running_envoy
from earmark.gateway.fleet_routes import fleet_config
from earmark.kube.apis import CONFIG_MAPS, PODS
from earmark.kube.client import Client
from earmark.kube.informer import Informer
from earmark.kube.kubeconfig import Kubeconfig
from earmark.kube.queue import WorkQueue

log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.25


async def serve(
    role: ProxyRole, kubeconfig: Kubeconfig, listen: tuple[str, int], pod: str | None, workers: int
) -> None:
    async with Client(kubeconfig) as client:
        if role == "edge":
            source = Informer(client, PODS, labelSelector=f"{labels.MANAGED},{labels.SERVING}")
        else:
            name = f"metadata.name={proxy_name(role)}"
            source = Informer(client, CONFIG_MAPS, labels.SYSTEM_NAMESPACE, fieldSelector=name)
        queue: WorkQueue[str] = WorkQueue("routes")
        source.on_change(lambda *_: queue.add(role))
        tasks = [asyncio.create_task(source.run())]
        try:
            await source.synced.wait()
            loaded = _config(role, source) or fleet_config(RouteTable())
            reported = None
            async with running_envoy(role, *listen, loaded, workers) as envoy:

                async def update(_: str) -> float | None:
                    nonlocal loaded, reported
                    table = next(iter(source.objects.values()), None) if role == "gateway" else None
                    notes = {labels.TABLE_LOADED: annotations_of(table).get(labels.DIGEST) if table else None}
                    if (config := _config(role, source) or loaded).version != loaded.version:
                        await envoy.load(config)
                    loaded, busy = config, await envoy.busy(config.draining) if config.draining else []
                    notes[labels.ROUTES_SERVED] = " ".join([*loaded.served, *busy])
                    if pod and reported != notes:
                        await client.patch(PODS, (labels.SYSTEM_NAMESPACE, pod), {"metadata": {"annotations": notes}})
                        reported = notes
                    return _DRAIN_POLL_SECONDS if busy else None

                queue.add(role)
                tasks.append(asyncio.create_task(queue.run(update, workers=1)))
                raise EarmarkError(f"Envoy exited with status {await envoy.process.wait()}")
        finally:
            await processes.cancel(*tasks)


def _config(role: ProxyRole, source: Informer) -> xds.Config | None:
    """None when there is nothing to go by, which is not the same as no routes."""
    if role == "edge":
        return edge_config(source.objects.values())
    for config_map in source.objects.values():
        try:
            return fleet_config(RouteTable.model_validate_json(config_map.get("data", {}).get(TABLE_KEY, "")))
        except ValidationError:
            log.warning("the route table does not parse; the last routes serve on")
    return None
