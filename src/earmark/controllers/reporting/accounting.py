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

_GATHER_SECONDS, _GATHER_SECONDS_PER_REPLICA = 1.0, 0.003


class Accounting(Controller):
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
        self._platform: object = None
        self._replicas = 0
        self.store.on([CapacityReservation, NodeGroup, ModelReplica], lambda _: self._soon())
        self.store.config_maps.on_object(lambda each: apis.key_of(each) == usage.KEY and self._soon())
        latest_plan.subscribe(self._planned)

    def _soon(self) -> float:
        self.queue.add_after(usage.KEY, seconds := _GATHER_SECONDS + _GATHER_SECONDS_PER_REPLICA * self._replicas)
        return seconds

    def _planned(self, plan: Plan) -> None:
        self._replicas = len(plan.snapshot.replicas)
        if plan.snapshot.supply is not self._platform:
            self._platform = plan.snapshot.supply
            self._soon()

    async def reconcile(self, key: Key) -> None:
        if (plan := self.latest_plan.value) is None:
            return
        now, objects = self.clock.now(), list(self.store.everything(NodeGroup, ModelReplica))
        platform, lead = plan.snapshot.supply, self.settings.drain_lead
        figures = await asyncio.to_thread(lambda: overview(observed(objects, platform, lead, now)))
        self.latest_overview.publish(figures)
        last = usage.usage_in(self.store.config_maps.objects.get(key))
        if (current := usage.advanced(last, usage.rates_of(figures), now)) is not last:
            self.store.config_maps.remember(
                await self.store.client.apply(apis.CONFIG_MAPS.new(key, data=current.as_data()))
            )
        self.latest_usage.publish(current)
