"""Caches answers that many callers need, and that are slow or dear to ask for."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from async_lru import alru_cache

T = TypeVar("T")

CATALOGUE_SECONDS = 12 * 3600


class Recent(Generic[T]):
    """An async-lru cache that belongs to one object, so that no two accounts or event loops share an answer.

    Callers who wait at the same time share one call. An answer is kept for the given time, and a failure is not kept.
    """

    def __init__(self, seconds: float) -> None:
        @alru_cache(maxsize=None, ttl=seconds, key=lambda key, _: key)
        async def answer(_: Hashable, ask: Callable[[], Awaitable[T]]) -> T:
            return await ask()

        self._answer, self._seconds = answer, seconds

    async def get(self, key: Hashable, ask: Callable[[], Awaitable[T]]) -> T:
        """Return the recent answer for the key, or else call `ask` for a new one."""
        answer = await self._answer(key, ask)
        if not self._seconds:  # The cache's own timer would fire only after a caller had asked again.
            self._answer.cache_invalidate(key, ask)
        return answer
