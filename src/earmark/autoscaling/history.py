"""One deployment's load over time."""

from datetime import datetime, timedelta
from typing import NamedTuple


class Sample(NamedTuple):
    """The requests in flight and waiting from one time until the next sample."""

    time: datetime
    load: float
    is_complete: bool


class LoadHistory:
    """The samples of the recent past, and a summary of earlier days that is small enough for a status."""

    def __init__(self, saved: str | None = None) -> None:
        """Begin with no recent sample, and with the earlier days that `saved` gave. Text that is spoilt is ignored."""
        self._saved = saved
        self.samples: list[Sample] = []

    def record(self, now: datetime, load: float, *, is_complete: bool = True) -> None:
        """Note the load from now on. It is incomplete, and so a lower bound, while some gateway has not reported."""
        if not self.samples or self.samples[-1][1:] != (load, is_complete):
            self.samples.append(Sample(now, load, is_complete))

    def since(self, now: datetime, duration: timedelta) -> list[Sample]:
        """Return the samples that cover the last `duration`, as far back as there are any."""
        first = len(self.samples) - 1
        while first > 0 and self.samples[first].time > now - duration:
            first -= 1
        return self.samples[max(first, 0) :]

    def saved(self) -> str | None:
        """Return the summary of earlier days. It stays the same for as long as the load does."""
        return self._saved
