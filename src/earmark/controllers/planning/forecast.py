"""Looks ahead now and then, for replicas that would have nowhere to go when their reservation ends."""

import asyncio

from earmark.controllers.runtime.context import Controller
from earmark.kube.apis import Key
from earmark.planner.forecast import stranded

_FLEET = ("", "fleet")


class Forecast(Controller):
    name = "Outlook"

    def watch(self) -> None:
        self.context.after_plan.append(lambda _: self.queue.add_after(_FLEET, self.context.tick_seconds))

    async def reconcile(self, key: Key) -> None:
        assert self.context.plan
        found = await asyncio.to_thread(list, stranded(self.context.plan))
        before, self.context.stranded = self.context.stranded, found
        for each in set(before) ^ set(found):
            for handler in self.context.on_stranded:
                handler(each)
