"""Looks ahead for replicas that would have nowhere to go when their reservation ends."""

import asyncio

from earmark.controllers.runtime.controller import FLEET_KEY, Controller, resync_seconds
from earmark.controllers.runtime.latest import Latest, Output
from earmark.kube.apis import Key
from earmark.planner.forecast import Stranded, stranded
from earmark.planner.plan import Plan
from earmark.planner.settings import Settings


class Forecast(Controller):
    """The controller that plans the fleet at later times, a few seconds after each real plan."""

    name = "Outlook"

    def __init__(self, settings: Settings, latest_plan: Latest[Plan], latest_stranded: Output[list[Stranded]]) -> None:
        super().__init__()
        self.latest_plan = latest_plan
        self.latest_stranded = latest_stranded
        latest_plan.subscribe(lambda _: self.queue.add_after(FLEET_KEY, resync_seconds(settings)))

    async def reconcile(self, key: Key) -> None:
        if plan := self.latest_plan.value:
            self.latest_stranded.publish(await asyncio.to_thread(lambda: list(stranded(plan))))
