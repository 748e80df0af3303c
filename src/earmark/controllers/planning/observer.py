"""Loops that only read: one keeps a standby's caches warm, and one says what a leader would do."""

import asyncio
import logging
from collections.abc import Iterator

from earmark.accounting.observed import observed
from earmark.accounting.overview import overview
from earmark.api.base import Json, Resource, condition
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored, kind_of, only, parse
from earmark.api.node_group import NodeGroup
from earmark.clouds.cloud import CloudError
from earmark.controllers.capacity.catalogues import Catalogues
from earmark.controllers.capacity.discovery import undescribed
from earmark.controllers.capacity.reservations import read_reservation
from earmark.controllers.cluster.access import PING_SECONDS, connect
from earmark.controllers.planning.cluster_pods import ClusterPodsReader
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.clouds import Clouds
from earmark.controllers.runtime.connections import Connections
from earmark.controllers.runtime.controller import Controller, resync_seconds
from earmark.controllers.runtime.latest import Output
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.planner.output.report import report
from earmark.planner.plan import Plan, plan
from earmark.planner.refusals import plural
from earmark.planner.settings import Settings
from earmark.planner.snapshot import FLEET_KINDS, Snapshots

log = logging.getLogger(__name__)

_FLEET = ("", "fleet")
_GATHER_SECONDS, _STANDBY_SECONDS = 2.0, 15.0


class Standby(Controller):
    name = "Standby"

    def __init__(self, store: Store, connections: Connections, clouds: Clouds) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clouds = clouds
        self.store.on([InferenceCluster], lambda each: self.queue.add(each.key))

    async def reconcile(self, key: Key) -> float | None:
        if (cluster := self.store.get(InferenceCluster, key)) is None:
            await self.connections.close(key[1])
            return None
        await connect(self.store, self.connections, self.clouds, cluster, make=False)
        return _STANDBY_SECONDS


class Observer(Controller):
    """By kind and name. What a leader would write into statuses is kept in memory."""

    name = "Observer"

    def __init__(
        self,
        store: Store,
        connections: Connections,
        clouds: Clouds,
        clock: Clock,
        settings: Settings,
        latest_overview: Output[Json],
        latest_preview: Output[Json],
    ) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clouds = clouds
        self.clock = clock
        self.settings = settings
        self.latest_overview = latest_overview
        self.latest_preview = latest_preview
        self._read: dict[Key, Resource] = {}
        self._found: dict[str, list[CapacityReservation]] = {}
        self._unmade: set[str] = set()
        self._snapshots = Snapshots(what_if=True, settings=self.settings)
        self._catalogues, self._populations = Catalogues(self.store), ClusterPodsReader(store, connections, self._soon)
        self.store.on([InferenceCluster, CapacityReservation], lambda each: self.queue.add(_key(each)))
        self.store.on(FLEET_KINDS, lambda _: self._soon())
        self._soon()

    def _soon(self) -> None:
        self.queue.add_after(_FLEET, _GATHER_SECONDS)

    async def reconcile(self, key: Key) -> float | None:
        if key == _FLEET:
            await self._plan()
            return resync_seconds(self.settings) * 4
        read, again = await (self._cluster if key[0] == InferenceCluster.__name__ else self._reservation)(key[1])
        if read != self._read.get(key):
            self._read = {k: each for k, each in (self._read | {key: read}).items() if each}
            self._soon()
        return again

    async def _reservation(self, name: str) -> tuple[Resource | None, float | None]:
        if (stored := self.store.get(CapacityReservation, name)) is None:
            return None, None
        status, _, again = await read_reservation(self.store, self.clouds, self.settings, stored, self.clock.now())
        return stored.model_copy(update={"status": status}), again

    async def _cluster(self, name: str) -> tuple[Resource | None, float | None]:
        if (cluster := self.store.get(InferenceCluster, name)) is None:
            self._found.pop(name, None)
            await self.connections.close(name)
            return None, None
        running, changes = await connect(self.store, self.connections, self.clouds, cluster, make=False), Json()
        self._unmade.discard(name)
        if running.reason == "Provisioning" and not cluster.adopts:
            self._unmade.add(name)
            running = condition("ClusterReady", True, "WouldBeMade")
        try:
            cloud = None if cluster.unsupported else await self.clouds.of_cluster(cluster)
        except CloudError:  # `running` says why.
            cloud = None
        documents, _ = await undescribed(self.store, cluster, cloud)
        found = [parse(CapacityReservation, each) for each in documents]
        found = [
            e.model_copy(
                update={
                    "status": (await read_reservation(self.store, self.clouds, self.settings, e, self.clock.now()))[0]
                }
            )
            for e in found
        ]
        if found != self._found.get(name):
            self._found[name] = found
            self._soon()
        if cloud and not cloud.simulated:
            groups = [each for each in self.store.all(NodeGroup) if each.spec.cluster_name == name]
            changes["catalogue"], _ = await self._catalogues.read(cloud, cluster, groups)
        status = cluster.status.model_copy(update=changes | {"conditions": [running]})
        return cluster.model_copy(update={"status": status}), cloud.poll_seconds if cloud else PING_SECONDS

    async def _plan(self) -> None:
        found = {each.name: each for own in self._found.values() for each in own}
        objects = [self._read.get(_key(each), each) for each in self.store.everything(*FLEET_KINDS)]
        objects += [each for name, each in found.items() if not self.store.stored(CapacityReservation, name)]
        fleet, now = self._snapshots.take(objects, *self._populations.take()), self.clock.now()
        result = await asyncio.to_thread(plan, fleet, now)
        unread = [e.name for e in only(InferenceCluster, objects) if _key(e) not in self._read]
        actions = [f"make cluster {each}" for each in sorted(self._unmade & fleet.supply.clusters.keys())]
        actions += [f"add CapacityReservation {each}" for each in sorted(found)] + list(_actions(result))
        before = set(self.latest_preview.value["actions"]) if self.latest_preview.value else set()
        for each in (each for each in actions if each not in before):
            log.info("observing only would=%s", each)
        preview = await asyncio.to_thread(report, result)
        preview["warnings"] += [f"cluster {each} has not been read yet, and is taken to be ready" for each in unread]
        self.latest_preview.publish({"actions": actions} | preview)
        self.latest_overview.publish(overview(observed(objects, fleet.supply, self.settings.drain_lead, now)))


def _key(stored: Stored) -> Key:
    return kind_of(stored).__name__, stored.name


def _actions(result: Plan) -> Iterator[str]:
    sizes = {each.name: each.spec.size for each in result.snapshot.groups}
    for name, size in sorted((dict.fromkeys(sizes, 0) | {each.name: len(each.free) for each in result.groups}).items()):
        if size != sizes.get(name, 0):
            yield f"take node group {name} from {sizes.get(name, 0)} to {plural(size, 'node')}"
    for each in result.written:
        yield f"place replica {each.namespace}/{each.name} on cluster {each.cluster}"
    for each, why in result.removed.items():
        yield f"remove replica {each.namespace}/{each.name}: {why}"
