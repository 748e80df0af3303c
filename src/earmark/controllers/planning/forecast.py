"""Looks ahead for replicas that would have nowhere to go when their reservation ends."""

import asyncio
import contextlib

from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.controller import FLEET_KEY, Controller, resync_seconds
from earmark.controllers.runtime.latest import Latest, Output
from earmark.kube.apis import Key
from earmark.planner.forecast import Stranded, stranded
from earmark.planner.plan import Plan
from earmark.planner.settings import Settings

_REST_PER_SECOND_OF_WORK = 50
"""A forecast of a large fleet takes seconds. Resting this much longer keeps it to 2% of a core."""
_LONGEST_REST_SECONDS = 600.0
_LONGEST_PAUSE_SECONDS = 5.0


class Forecast(Controller):
    """The controller that plays the fleet forward, some seconds after each real plan.

    It runs on a thread, and pauses while `may_work` is clear, so that no change waits behind it.
    """

    name = "Outlook"

    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        may_work: asyncio.Event,
        latest_plan: Latest[Plan],
        latest_stranded: Output[list[Stranded]],
    ) -> None:
        super().__init__()
        self.clock = clock
        self.may_work = may_work
        self.latest_plan = latest_plan
        self.latest_stranded = latest_stranded
        self._rest_seconds = 0.0
        latest_plan.subscribe(
            lambda _: self.queue.add_after(FLEET_KEY, max(self._rest_seconds, resync_seconds(settings)))
        )

    async def reconcile(self, key: Key) -> None:
        if (plan := self.latest_plan.value) is None:
            return
        loop, started = asyncio.get_running_loop(), self.clock.monotonic()

        def give_way() -> None:
            if not self.may_work.is_set():
                with contextlib.suppress(TimeoutError):
                    asyncio.run_coroutine_threadsafe(self.may_work.wait(), loop).result(_LONGEST_PAUSE_SECONDS)

        self.latest_stranded.publish(await asyncio.to_thread(lambda: list(stranded(plan, give_way))))
        self._rest_seconds = min(_LONGEST_REST_SECONDS, _REST_PER_SECOND_OF_WORK * (self.clock.monotonic() - started))
