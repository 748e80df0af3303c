"""Runs every loop against one control plane."""

import asyncio
from collections.abc import Mapping

from earmark.controllers.accounting import Accounting
from earmark.controllers.caches import Caches
from earmark.controllers.classes import Classes
from earmark.controllers.clusters import Clusters
from earmark.controllers.context import Context
from earmark.controllers.credentials import Drivers
from earmark.controllers.deployments import Deployments
from earmark.controllers.endpoints import Endpoints
from earmark.controllers.gateways import Gateways
from earmark.controllers.mirrors import Mirrors
from earmark.controllers.node_groups import NodeGroups
from earmark.controllers.notices import Notices
from earmark.controllers.outlook import Outlook
from earmark.controllers.overlays import Overlays
from earmark.controllers.planning import Planning
from earmark.controllers.pods import Pods
from earmark.controllers.policies import Policies
from earmark.controllers.replicas import Replicas
from earmark.controllers.reservations import Reservations
from earmark.controllers.services import Services
from earmark.controllers.store import Store
from earmark.kube.client import Client
from earmark.kube.kubeconfig import Kubeconfig
from earmark.planner.settings import Settings
from earmark.workloads.device_drivers import Chart
from earmark.workloads.proxies import ProxySettings

_LOOPS = (
    Notices,
    Classes,
    Reservations,
    Clusters,
    Planning,
    Outlook,
    NodeGroups,
    Overlays,
    Pods,
    Policies,
    Mirrors,
    Caches,
    Replicas,
    Deployments,
    Endpoints,
    Gateways,
    Services,
    Accounting,
)


async def run_controllers(context: Context) -> None:
    loops = [each(context) for each in _LOOPS]
    try:
        async with asyncio.TaskGroup() as tasks:
            for informer in context.store.caches:
                tasks.create_task(informer.run())
            for loop in loops:
                tasks.create_task(loop.run())
    finally:
        await context.connections.close_all()


async def serve(
    config: Kubeconfig, proxies: ProxySettings, settings: Settings, charts: Mapping[str, Chart], poll_seconds: float
) -> None:
    async with Client(config) as client:
        drivers = Drivers(client, poll_seconds)
        await run_controllers(Context(Store(client), drivers, proxies, settings, charts))
