"""The controllers' only source of time, so that a test can set it."""

import time
from datetime import UTC, datetime
from typing import Protocol


class Clock(Protocol):
    """A source of wall time and of monotonic time."""

    def now(self) -> datetime:
        """Return the time in UTC, for anything that is stored or compared with a stored time."""

    def monotonic(self) -> float:
        """Return seconds since an arbitrary start, for waits that end with this process."""


class SystemClock:
    """The machine's real clock."""

    def now(self) -> datetime:
        return datetime.now(UTC)  # noqa: TID251

    def monotonic(self) -> float:
        return time.monotonic()  # noqa: TID251


SYSTEM_CLOCK: Clock = SystemClock()
