"""Plans the fleet whenever anything changes."""

import asyncio
import logging

from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.model_deployment import ModelDeployment
from earmark.controllers.planning.cluster_pods import ClusterPodsReader
from earmark.controllers.planning.plan_writer import PlanWriter
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.connections import Connections
from earmark.controllers.runtime.controller import Controller, resync_seconds
from earmark.controllers.runtime.latest import Output
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.planner.plan import Plan, plan
from earmark.planner.settings import Settings
from earmark.planner.snapshot import FLEET_KINDS, Snapshot, Snapshots

log = logging.getLogger(__name__)

_FLEET = ("", "fleet")
_GATHER_SECONDS = 0.15
"""Lets the objects of one `kubectl apply` arrive before any of them is planned."""
_GATHER_PODS_SECONDS = 1.0
"""Pods that are planned together get fewer and larger nodes."""
_FIRST_READ_SECONDS = 10.0
_OTHERS_WAIT_SECONDS = 0.5
_REST_SECONDS_PER_REPLICA = 0.005
"""After a search for savings that found none."""
_SAVING_YIELDS_SECONDS = 300.0
"""Looking for savings can take seconds, so it gives way for this long to plans that a team waits for."""


class _OvertakenError(Exception):
    """A team has asked for a change, during a plan that nobody waits for."""


class Planning(Controller):
    name = "Planning"

    def __init__(
        self,
        store: Store,
        connections: Connections,
        clock: Clock,
        settings: Settings,
        may_work: asyncio.Event,
        latest_plan: Output[Plan],
    ) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clock = clock
        self.settings = settings
        self.may_work = may_work
        self.latest_plan = latest_plan
        self._snapshots = Snapshots(what_if=False, settings=self.settings)
        self._save_after = 0.0
        self._populations = ClusterPodsReader(
            store, connections, lambda: self.queue.add_after(_FLEET, _GATHER_PODS_SECONDS)
        )
        self._started = 0.0
        self._writer = PlanWriter(self.store)
        self._unread_since: dict[str, float] = {}
        self._took, self._is_asked = 0.0, False
        self.store.on(FLEET_KINDS, self._changed)

    def _changed(self, stored: Stored) -> None:
        """What a team asks for is planned at once. The rest waits longer as plans do, or a large fleet never rests."""
        standing = self.latest_plan.value and self.latest_plan.value.deployments.get(stored.key)
        if not isinstance(stored, ModelDeployment):
            self.queue.add_after(_FLEET, _GATHER_SECONDS + self._patience)
        elif not (
            standing and _same_but_for_status(standing.demand.source, self.store.get(ModelDeployment, stored.key))
        ):
            self._is_asked = True
            self.queue.add_after(_FLEET, max(0.0, _GATHER_SECONDS - self._took))

    @property
    def _patience(self) -> float:
        return min(10 * self._took, 5.0)

    async def reconcile(self, key: Key) -> float:
        if self._awaiting_first_read():
            return _GATHER_SECONDS
        await self._writer.retry_refused()
        started = self.clock.monotonic()
        fleet = self._writer.without_refused(
            self._snapshots.take(self.store.everything(*FLEET_KINDS), *self._populations.take(self.latest_plan.value))
        )
        try:
            result = await self._plan(fleet)
        except _OvertakenError:
            return _GATHER_SECONDS
        self._took = self.clock.monotonic() - started
        log.debug("planned seconds=%.3f", self._took)
        complete = await self._writer.carry_out(result)
        self.latest_plan.publish(result)
        return max(0.0, self._save_after - self.clock.monotonic()) + self._patience if complete else 1.0

    async def _plan(self, fleet: Snapshot) -> Plan:
        now, is_asked, self._is_asked = self.clock.monotonic(), self._is_asked, False
        self._save_after = self._save_after or now
        is_overdue = now >= self._save_after + _SAVING_YIELDS_SECONDS
        save = is_overdue or (now >= self._save_after and not is_asked)

        def give_way() -> None:
            if self._is_asked and not (is_asked or is_overdue):
                raise _OvertakenError

        if is_asked:
            self.may_work.clear()
        longest = asyncio.get_running_loop().call_later(_OTHERS_WAIT_SECONDS, self.may_work.set)
        try:
            result = await asyncio.to_thread(plan, fleet, self.clock.now(), save=save, between_steps=give_way)
        finally:
            longest.cancel()
            self.may_work.set()
        give_way()
        if save:
            rest = 0 if result.written else _REST_SECONDS_PER_REPLICA * len(fleet.replicas)
            self._save_after = self.clock.monotonic() + max(resync_seconds(self.settings), rest)
        return result

    def _awaiting_first_read(self) -> bool:
        """Until a new reservation's tags are known no pool selects it, and its work would go to rented nodes."""
        now = self.clock.monotonic()
        self._started = self._started or self.connections.since or now
        if now - self._started < _FIRST_READ_SECONDS:  # Nodes that are starting for pods not yet seen would look idle.
            running = (each for each in self.store.all(InferenceCluster) if each.is_ready())
            if not all(self.connections.get(each.name) for each in running):
                return True
        unread = [each.uid for each in self.store.all(CapacityReservation) if each.status.state is None]
        self._unread_since = {uid: self._unread_since.get(uid, now) for uid in unread}
        return any(now - since < _FIRST_READ_SECONDS for since in self._unread_since.values())


def _same_but_for_status(planned: ModelDeployment, current: ModelDeployment | None) -> bool:
    return current is not None and all(
        getattr(planned.metadata, each) == getattr(current.metadata, each)
        for each in ("uid", "generation", "annotations")
    )
