"""Runs the loops against one control plane: as its leader, as a standby, or only to observe."""

import asyncio
import contextlib
import gc
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from earmark import http_server, processes
from earmark.controllers.capacity.classes import Classes
from earmark.controllers.capacity.overlays import Overlays
from earmark.controllers.capacity.reservations import Reservations
from earmark.controllers.cluster.clusters import Clusters
from earmark.controllers.cluster.policies import Policies
from earmark.controllers.model.caches import Caches
from earmark.controllers.model.deployments import Deployments
from earmark.controllers.model.mirrors import Mirrors
from earmark.controllers.model.replicas import Replicas
from earmark.controllers.nodegroup.node_groups import NodeGroups
from earmark.controllers.permissions import LEASE
from earmark.controllers.planning.forecast import Forecast
from earmark.controllers.planning.observer import Observer, Standby
from earmark.controllers.planning.plans import Planning
from earmark.controllers.planning.pods import Pods
from earmark.controllers.reporting.accounting import Accounting
from earmark.controllers.reporting.monitor import Monitor
from earmark.controllers.reporting.notices import Notices
from earmark.controllers.routing.endpoints import Endpoints
from earmark.controllers.routing.gateways import Gateways
from earmark.controllers.routing.services import Services
from earmark.controllers.runtime.context import Context, Controller
from earmark.kube import fence
from earmark.kube.client import Client
from earmark.kube.election import Election
from earmark.kube.informer import all_synced
from earmark.kube.kubeconfig import Kubeconfig

log = logging.getLogger(__name__)

_LOOPS = (
    Notices,
    Classes,
    Reservations,
    Clusters,
    Planning,
    Forecast,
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


@dataclass(frozen=True)
class Duty:
    lease_seconds: int
    observe_only: bool
    listen: tuple[str, int] | None


@contextlib.asynccontextmanager
async def _caching(context: Context) -> AsyncIterator[None]:
    try:
        async with processes.background(*(each.run() for each in context.store.caches)):
            yield
    finally:
        await context.connections.close_all()


async def run_alone(context: Context) -> None:
    """For a control plane that can have no second controller."""
    loops = [each(context) for each in _LOOPS]
    async with _caching(context), processes.background(*(each.run() for each in loops)):
        await asyncio.Future()


async def _observe(context: Context, monitor: Monitor) -> None:
    monitor.show(context, [observer := Observer(context)])
    log.info("observing only")
    with fence.only_while(lambda: False):
        async with _caching(context):
            await observer.run()


async def _serve_a_term(context: Context, election: Election, monitor: Monitor) -> None:
    """The loops are made at once, so that their queues fill as the caches do."""
    loops, standby = [each(context) for each in _LOOPS], Standby(context)
    monitor.show(context, [standby])
    async with _caching(context):
        async with processes.background(_fenced(standby, lambda: False)):
            await all_synced(context.store.caches)
            loss = await election.win()
        log.info("leading identity=%s", election.identity)
        monitor.show(context, loops)
        async with processes.background(*(_fenced(each, election.leads) for each in loops)):
            await loss
        log.warning("lease lost; standing by identity=%s", election.identity)


async def _fenced(loop: Controller, may_write: Callable[[], bool]) -> None:
    with fence.only_while(may_write):
        await loop.run()


async def serve(config: Kubeconfig, context_for: Callable[[Client], Context], duty: Duty) -> None:
    identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
    async with Client(config) as client, Election(config, LEASE, identity, duty.lease_seconds) as election:
        monitor = Monitor(context := context_for(client), election.leads)
        async with http_server.listening(monitor.app(), duty.listen) if duty.listen else contextlib.nullcontext():
            if duty.observe_only:
                return await _observe(context, monitor)
            while True:
                await _serve_a_term(context, election, monitor)
                monitor.show(context := context_for(client), ())  # What one term remembered may be false in the next.
                gc.unfreeze()
                gc.collect()
