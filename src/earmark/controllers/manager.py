"""Runs the loops against one control plane: as its leader, as a standby, or only to observe."""

import asyncio
import contextlib
import gc
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TypeVar, cast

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
from earmark.controllers.runtime.context import Context
from earmark.controllers.runtime.controller import Controller
from earmark.kube import fence
from earmark.kube.client import Client
from earmark.kube.election import Election
from earmark.kube.informer import all_synced
from earmark.kube.kubeconfig import Kubeconfig

log = logging.getLogger(__name__)

_CONSTRUCTORS: dict[type[Controller], Callable[[Context], Controller]] = {
    Notices: lambda context: Notices(context.store),
    Classes: lambda context: Classes(context.store),
    Reservations: lambda context: Reservations(
        context.store, context.clouds, context.clock, context.settings, context.latest_stranded
    ),
    Clusters: lambda context: Clusters(
        context.store,
        context.connections,
        context.clouds,
        context.clock,
        context.identities,
        context.proxies,
        context.charts,
        context.latest_plan,
    ),
    Planning: lambda context: Planning(
        context.store, context.connections, context.clock, context.settings, context.may_work, context.latest_plan
    ),
    Forecast: lambda context: Forecast(context.settings, context.latest_plan, context.latest_stranded),
    NodeGroups: lambda context: NodeGroups(
        context.store, context.connections, context.clouds, context.clock, context.settings, context.latest_plan
    ),
    Overlays: lambda context: Overlays(context.store, context.clock, context.latest_plan),
    Pods: lambda context: Pods(context.store, context.connections, context.clock, context.latest_plan),
    Policies: lambda context: Policies(context.store, context.connections),
    Mirrors: lambda context: Mirrors(context.store, context.connections),
    Caches: lambda context: Caches(context.store, context.connections, context.clouds, context.proxies),
    Replicas: lambda context: Replicas(context.store, context.connections, context.clock),
    Deployments: lambda context: Deployments(context.store, context.latest_plan, context.latest_stranded),
    Endpoints: lambda context: Endpoints(context.store, context.is_local),
    Gateways: lambda context: Gateways(
        context.store, context.connections, context.identities, context.selections, context.proxies, context.is_local
    ),
    Services: lambda context: Services(context.store, context.connections, context.selections),
    Accounting: lambda context: Accounting(
        context.store,
        context.clock,
        context.settings,
        context.latest_plan,
        context.latest_overview,
        context.latest_usage,
    ),
    Observer: lambda context: Observer(
        context.store,
        context.connections,
        context.clouds,
        context.clock,
        context.settings,
        context.latest_overview,
        context.latest_preview,
    ),
    Standby: lambda context: Standby(context.store, context.connections, context.clouds),
}
"""What each controller is handed."""

_LOOPS = tuple(kind for kind in _CONSTRUCTORS if kind not in (Observer, Standby))
"""The controllers that a leader runs."""

C = TypeVar("C", bound=Controller)


def build(kind: type[C], context: Context) -> C:
    """Construct one controller from the parts of the context that it needs."""
    return cast(C, _CONSTRUCTORS[kind](context))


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
    loops = [build(kind, context) for kind in _LOOPS]
    async with _caching(context), processes.background(*(loop.run(context.wait_until_ready) for loop in loops)):
        await asyncio.Future()


async def _observe(context: Context, monitor: Monitor) -> None:
    monitor.show(context, [observer := build(Observer, context)])
    log.info("observing only")
    with fence.only_while(lambda: False):
        async with _caching(context):
            await observer.run(context.wait_until_ready)


async def _serve_a_term(context: Context, election: Election, monitor: Monitor) -> None:
    """The loops are made at once, so that their queues fill as the caches do."""
    loops, standby = [build(kind, context) for kind in _LOOPS], build(Standby, context)
    monitor.show(context, [standby])
    async with _caching(context):
        async with processes.background(_fenced(context, standby, lambda: False)):
            await all_synced(context.store.caches)
            loss = await election.win()
        log.info("leading identity=%s", election.identity)
        monitor.show(context, loops)
        async with processes.background(*(_fenced(context, each, election.leads) for each in loops)):
            await loss
        log.warning("lease lost; standing by identity=%s", election.identity)


async def _fenced(context: Context, loop: Controller, may_write: Callable[[], bool]) -> None:
    with fence.only_while(may_write):
        await loop.run(context.wait_until_ready)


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
