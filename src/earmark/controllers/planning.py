"""Plans the fleet whenever anything changes."""

import asyncio
import logging
import time
from datetime import UTC, datetime

from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.model_deployment import ModelDeployment
from earmark.controllers.context import Loop
from earmark.controllers.plan_writer import PlanWriter
from earmark.controllers.populations import Populations
from earmark.kube.apis import Key
from earmark.planner.fleet import FLEET_KINDS, Snapshots
from earmark.planner.plan import plan

log = logging.getLogger(__name__)

_FLEET = ("", "fleet")
_GATHER_SECONDS = 0.15
"""Lets the objects of one `kubectl apply` arrive before any of them is planned."""
_GATHER_PODS_SECONDS = 1.0
"""Pods that are planned together get fewer and larger nodes."""
_FIRST_READ_SECONDS = 10.0
_SAVING_YIELDS_SECONDS = 120.0
"""Looking for savings doubles a plan's time, so it is left out for this long of plans that a team waits for."""


class Planning(Loop):
    def watch(self) -> None:
        self._snapshots = Snapshots(what_if=False, settings=self.context.settings)
        self._save_after = 0.0
        self._populations = Populations(self.context, lambda: self.queue.add_after(_FLEET, _GATHER_PODS_SECONDS))
        self._started = 0.0
        self._writer = PlanWriter(self.store)
        self._unread_since: dict[str, float] = {}
        self._took, self._is_asked = 0.0, False
        self.store.on(FLEET_KINDS, self._changed)

    def _changed(self, stored: Stored) -> None:
        """What a team asks for is planned at once. The rest waits longer as plans do, or a large fleet never rests."""
        standing = self.context.plan and self.context.plan.standings.get(stored.key)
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
        started = time.monotonic()
        fleet = self._writer.without_refused(
            self._snapshots.take(self.store.everything(*FLEET_KINDS), *self._populations.take())
        )
        save = self._is_time_to_save()
        result = await asyncio.to_thread(plan, fleet, datetime.now(UTC), save=save)
        self._took = time.monotonic() - started
        log.debug("planned seconds=%.3f save=%s", self._took, save)
        complete = await self._writer.carry_out(result)
        self.context.plan = result
        for handler in self.context.after_plan:
            handler(result)
        return max(0.0, self._save_after - time.monotonic()) + self._patience if complete else 1.0

    def _is_time_to_save(self) -> bool:
        """On a timer, and while room is being made, so that the node is filled before it is given up as idle."""
        due, self._is_asked = self._save_after + _SAVING_YIELDS_SECONDS * self._is_asked, False
        standings = self.context.plan.standings.values() if self.context.plan else ()
        moves = (new.move for each in standings for new in each.replacements.values())
        if time.monotonic() < due and not any(each and each.reason == "MakingRoom" for each in moves):
            return False
        self._save_after = time.monotonic() + self.context.tick_seconds
        return True

    def _awaiting_first_read(self) -> bool:
        """Until a new reservation's tags are known no pool selects it, and its work would go to rented nodes."""
        now = time.monotonic()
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
