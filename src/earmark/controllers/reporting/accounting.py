"""Keeps the fleet's running totals, and the figures that its metrics show."""

import asyncio

from earmark.accounting import usage
from earmark.accounting.observed import observed
from earmark.accounting.overview import overview
from earmark.accounting.usage import Usage
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.latest import Latest, Output
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key
from earmark.planner.plan import Plan
from earmark.planner.settings import Settings

# Changes are counted in batches, which are longer for a fleet that is larger.
_BATCH_SECONDS, _BATCH_SECONDS_PER_REPLICA = 1.0, 0.003


class Accounting(Controller):
    """The controller that prices the running fleet, and rewrites the usage ConfigMap whenever a rate changes."""

    name = "Accounting"

    def __init__(
        self,
        store: Store,
        clock: Clock,
        settings: Settings,
        latest_plan: Latest[Plan],
        latest_overview: Output[Json],
        latest_usage: Output[Usage],
    ) -> None:
        super().__init__()
        self.store = store
        self.clock = clock
        self.settings = settings
        self.latest_plan = latest_plan
        self.latest_overview = latest_overview
        self.latest_usage = latest_usage
        store.on([CapacityReservation, NodeGroup, ModelReplica], lambda _: self._enqueue())
        store.config_maps.on_object(self._config_map_changed)
        latest_plan.subscribe_with_previous(self._planned)

    def _enqueue(self) -> None:
        plan = self.latest_plan.value
        replicas = len(plan.snapshot.replicas) if plan else 0
        self.queue.add_after(usage.KEY, _BATCH_SECONDS + _BATCH_SECONDS_PER_REPLICA * replicas)

    def _config_map_changed(self, config_map: Json) -> None:
        if apis.key_of(config_map) == usage.KEY:
            self._enqueue()

    def _planned(self, previous: Plan | None, plan: Plan) -> None:
        if previous is None or previous.snapshot.supply is not plan.snapshot.supply:  # A price may have changed.
            self._enqueue()

    async def reconcile(self, key: Key) -> None:
        if (plan := self.latest_plan.value) is None:
            return
        now = self.clock.now()
        # The thread gets a list of its own, because the event loop goes on changing the store.
        objects = list(self.store.everything(NodeGroup, ModelReplica))
        supply, drain_lead = plan.snapshot.supply, self.settings.drain_lead
        figures = await asyncio.to_thread(lambda: overview(observed(objects, supply, drain_lead, now)))
        self.latest_overview.publish(figures)
        stored = usage.usage_in(self.store.config_maps.objects.get(key))
        current = usage.advanced(stored, usage.rates_of(figures), now)
        if current is not stored:
            config_map = await self.store.client.apply(apis.CONFIG_MAPS.new(key, data=current.as_data()))
            self.store.config_maps.remember(config_map)
        self.latest_usage.publish(current)
