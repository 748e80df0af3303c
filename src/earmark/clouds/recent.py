"""Answers that many callers need and that are slow or dear to ask for."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

CATALOGUE_SECONDS = 12 * 3600


class Recent(Generic[T]):
    """Asks once for all who are waiting, and keeps the answer for a time. A failure is not kept."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._asked: dict[Hashable, tuple[float, asyncio.Future[T]]] = {}

    async def get(self, key: Hashable, ask: Callable[[], Awaitable[T]]) -> T:
        now = time.monotonic()
        self._asked = {k: (at, each) for k, (at, each) in self._asked.items() if self._is_good(each, now - at)}
        if key not in self._asked:
            self._asked[key] = now, asyncio.ensure_future(ask())
            # Or asyncio would log a failure that nobody was left waiting for.
            self._asked[key][1].add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(self._asked[key][1])

    def _is_good(self, answer: asyncio.Future[T], age: float) -> bool:
        return not answer.done() or (not answer.cancelled() and not answer.exception() and age < self._seconds)
