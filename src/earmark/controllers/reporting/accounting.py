"""Keeps the fleet's running totals, and the figures that its metrics show."""

import asyncio
from datetime import UTC, datetime

from earmark.accounting import usage
from earmark.accounting.observed import observed
from earmark.accounting.overview import overview
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.runtime.context import Controller
from earmark.kube import apis
from earmark.kube.apis import Key
from earmark.planner.plan import Plan

_GATHER_SECONDS, _GATHER_SECONDS_PER_REPLICA = 1.0, 0.003


class Accounting(Controller):
    name = "Accounting"

    def watch(self) -> None:
        self._platform: object = None
        self._replicas = 0
        self.store.on([CapacityReservation, NodeGroup, ModelReplica], lambda _: self._soon())
        self.store.config_maps.on_object(lambda each: apis.key_of(each) == usage.KEY and self._soon())
        self.context.after_plan.append(self._planned)

    def _soon(self) -> float:
        self.queue.add_after(usage.KEY, seconds := _GATHER_SECONDS + _GATHER_SECONDS_PER_REPLICA * self._replicas)
        return seconds

    def _planned(self, plan: Plan) -> None:
        self._replicas = len(plan.snapshot.replicas)
        if plan.snapshot.supply is not self._platform:
            self._platform = plan.snapshot.supply
            self._soon()

    async def reconcile(self, key: Key) -> None:
        if (plan := self.context.plan) is None:
            return
        now, objects = datetime.now(UTC), list(self.store.everything(NodeGroup, ModelReplica))
        platform, lead = plan.snapshot.supply, self.context.settings.drain_lead
        self.context.overview = await asyncio.to_thread(lambda: overview(observed(objects, platform, lead, now)))
        last = usage.usage_in(self.store.config_maps.objects.get(key))
        if (current := usage.advanced(last, usage.rates_of(self.context.overview), now)) is not last:
            self.store.config_maps.remember(
                await self.store.client.apply(apis.CONFIG_MAPS.new(key, data=current.as_data()))
            )
        self.context.usage = current
