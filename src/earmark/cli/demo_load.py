"""The load of `earmark demo --autoscale`: one request to a model at zero, more callers, fewer, and then none."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from earmark.api.base import Json
from earmark.cli import status
from earmark.cli.live import read_objects
from earmark.cli.output import say
from earmark.errors import EarmarkError
from earmark.planner.refusals import plural

# Spares would keep the reservation's two nodes warm, and the model would never be seen at zero.
AUTOSCALING = {"minReplicas": 0, "maxReplicas": 3, "targetConcurrency": 2, "scaleDownAfter": "10s", "spare": "None"}

_STEPS = (3, 2), (6, 3), (3, 2)
"""The callers in each step of the load, and the replicas that they need."""
_STEP_SECONDS = 300
_POLL_SECONDS = 1.0


class DemoLoad:
    """Sends requests to one autoscaled model, and prints a line whenever its replicas change."""

    def __init__(self, deployment: str, ask: Callable[[], Awaitable[str]]) -> None:
        """The deployment is given as NAMESPACE/NAME. `ask` returns one answer, or raises EarmarkError."""
        self._deployment, self._ask = deployment, ask
        self._answered = 0
        self._failures: list[str] = []
        self._began = time.monotonic()
        self._callers_wanted = 0
        self._last_state = ""

    async def run(self) -> None:
        """Go from zero replicas to the most and back. Raise EarmarkError if any request failed."""
        await self._follow_to(0)
        await self._wake()
        try:
            async with asyncio.TaskGroup() as callers:
                for count, replicas in _STEPS:
                    self._say(f"{count} callers keep a request in flight each.")
                    for number in range(self._callers_wanted, count):
                        callers.create_task(self._call(number))
                    self._callers_wanted = count
                    await self._follow_to(replicas)
                self._callers_wanted = 0
        except* EarmarkError as errors:
            raise errors.exceptions[0] from None
        self._say("The callers have stopped.")
        await self._follow_to(0)
        say()
        say(self.tally)
        if self._failures:
            raise EarmarkError(f"the first request that failed: {self._failures[0]}")

    @property
    def tally(self) -> str:
        """A sentence about the requests that have ended so far."""
        sent = plural(self._answered + len(self._failures), "request")
        return f"Of {sent}, {len(self._failures)} failed."

    async def _wake(self) -> None:
        self._say("One request is sent. The gateway holds it while a node and a replica start.")
        sent_at = time.monotonic()
        answer = await self._ask()
        self._answered += 1
        self._say(f"It is answered after {time.monotonic() - sent_at:.0f} s: {answer}")
        await self._show_model()

    async def _call(self, number: int) -> None:
        while number < self._callers_wanted:
            try:
                await self._ask()
                self._answered += 1
            except EarmarkError as error:
                self._failures.append(str(error))
                await asyncio.sleep(_POLL_SECONDS)

    async def _follow_to(self, replicas: int) -> None:
        """Print each change of the model's replicas, until it needs this many, and has them and no others."""
        deadline = time.monotonic() + _STEP_SECONDS
        while True:
            model = await self._show_model()
            if model["desired"] == model["placed"] == model["ready"] == replicas:
                return
            if time.monotonic() > deadline:
                goal = f"{plural(replicas, 'replica')} within {_STEP_SECONDS} s"
                raise EarmarkError(f"{self._deployment} did not reach {goal}; `earmark status` says why. {self.tally}")
            await asyncio.sleep(_POLL_SECONDS)

    async def _show_model(self) -> Json:
        """Return the model's row of `earmark status`, and print its replicas if they have changed."""
        model = await asyncio.to_thread(self._read_model)
        placed = status.capacity_text(model) or "none"
        state = f"  {model['desired']} needed, {model['ready']} serving; placed: {placed}"
        if state != self._last_state:
            self._last_state = state
            self._say(state)
        return model

    def _read_model(self) -> Json:
        models: list[Json] = status.summarise(read_objects(None), local=True)["models"]
        for model in models:
            if f"{model['namespace']}/{model['name']}" == self._deployment and model["autoscaling"]:
                return model
        raise EarmarkError(f"{self._deployment} has been deleted, or is no longer autoscaled")

    def _say(self, text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        say(f"{minutes}:{seconds:02}  {text}")
