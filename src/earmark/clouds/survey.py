"""What both drivers do when they read a region's reservations."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeVar

from earmark.clouds.cloud import CloudError

K = TypeVar("K")
T = TypeVar("T")

log = logging.getLogger(__name__)

_MAX_READS = 3


class Survey(dict[K, T]):
    """The reservations of a region that could be read, and why any other could not."""

    def __init__(self) -> None:
        super().__init__()
        self._problems: dict[K, str] = {}

    def set_unreadable(self, key: K, problem: str) -> None:
        """Note that the cloud lists the reservation, but that its record makes no sense."""
        log.warning("cannot read a reservation reservation=%s problem=%s", key, problem)
        self._problems[key] = problem
        self.pop(key, None)

    def find(self, key: K) -> T | None:
        """Return the reservation, or None if the cloud does not list it.

        An unreadable one raises, so that it is taken neither for gone nor for empty, and its last status is kept.
        """
        if key in self._problems:
            raise CloudError("Unavailable", f"the cloud's record of it cannot be read: {self._problems[key]}")
        return self.get(key)


async def read_with_usage(
    read: Callable[[], Awaitable[T]], count_ours: Callable[[], Awaitable[Counter[K]]]
) -> tuple[T, Counter[K]]:
    """Return the cloud's reservations, and how many of our machines sat in each while they were being read.

    A launch between the two reads would count its slot as both free and ours. So the machines are counted before and
    after, the read is repeated a few times while the counts differ, and the lower count wins.
    """
    after = await count_ours()
    for _ in range(_MAX_READS):
        records = await read()
        before, after = after, await count_ours()
        if before == after:
            break
    return records, before & after
