"""Looks ahead now and then, for replicas that would have nowhere to go when their reservation ends."""

import asyncio

from earmark.controllers.runtime.controller import Controller, resync_seconds
from earmark.controllers.runtime.latest import Latest, Output
from earmark.kube.apis import Key
from earmark.planner.forecast import Stranded, stranded
from earmark.planner.plan import Plan
from earmark.planner.settings import Settings

_FLEET = ("", "fleet")


class Forecast(Controller):
    name = "Outlook"

    def __init__(self, settings: Settings, latest_plan: Latest[Plan], latest_stranded: Output[list[Stranded]]) -> None:
        super().__init__()
        self.settings = settings
        self.latest_plan = latest_plan
        self.latest_stranded = latest_stranded
        latest_plan.subscribe(lambda _: self.queue.add_after(_FLEET, resync_seconds(self.settings)))

    async def reconcile(self, key: Key) -> None:
        assert self.latest_plan.value
        found = await asyncio.to_thread(list, stranded(self.latest_plan.value))
        self.latest_stranded.publish(found)
