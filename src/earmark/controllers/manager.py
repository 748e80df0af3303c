"""Runs the loops against one control plane: as its leader, as a standby, or only to observe."""

import asyncio
import contextlib
import gc
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from earmark import processes, serving
from earmark.controllers.accounting import Accounting
from earmark.controllers.caches import Caches
from earmark.controllers.classes import Classes
from earmark.controllers.clusters import Clusters
from earmark.controllers.context import Context, Loop
from earmark.controllers.deployments import Deployments
from earmark.controllers.endpoints import Endpoints
from earmark.controllers.gateways import Gateways
from earmark.controllers.mirrors import Mirrors
from earmark.controllers.monitor import Monitor
from earmark.controllers.node_groups import NodeGroups
from earmark.controllers.notices import Notices
from earmark.controllers.observer import Observer, Standby
from earmark.controllers.outlook import Outlook
from earmark.controllers.overlays import Overlays
from earmark.controllers.permissions import LEASE
from earmark.controllers.planning import Planning
from earmark.controllers.pods import Pods
from earmark.controllers.policies import Policies
from earmark.controllers.replicas import Replicas
from earmark.controllers.reservations import Reservations
from earmark.controllers.services import Services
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


async def _fenced(loop: Loop, may_write: Callable[[], bool]) -> None:
    with fence.only_while(may_write):
        await loop.run()


async def serve(config: Kubeconfig, context_for: Callable[[Client], Context], duty: Duty) -> None:
    identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
    async with Client(config) as client, Election(config, LEASE, identity, duty.lease_seconds) as election:
        monitor = Monitor(context := context_for(client), election.leads)
        async with serving.listening(monitor.app(), duty.listen) if duty.listen else contextlib.nullcontext():
            if duty.observe_only:
                return await _observe(context, monitor)
            while True:
                await _serve_a_term(context, election, monitor)
                monitor.show(context := context_for(client), ())  # What one term remembered may be false in the next.
                gc.unfreeze()
                gc.collect()
