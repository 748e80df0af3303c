"""One deployment's load over time."""

from datetime import datetime, timedelta

from earmark.autoscaling.daily_load import DailyLoad
from earmark.autoscaling.recent_load import SLOT_SECONDS, RecentLoad

LONGEST_GAP = timedelta(minutes=2)
"""Records that are further apart than this, either way, leave the load between them unknown."""

_GAP_SECONDS = LONGEST_GAP.total_seconds()
_HIGHEST_LOAD = 1e12


class LoadHistory:
    """The recent load, and a summary of earlier days that is small enough for a status."""

    def __init__(self, saved: str | None = None) -> None:
        """Begin with no recent load, and with the earlier days that `saved` gave. Text that is spoilt is ignored."""
        self.recent = RecentLoad(0.0, 0.0)
        self.daily = DailyLoad(saved)
        self._complete_since: float | None = None
        self._busiest_minute: float | None = None
        self._slot_noise = 0.0

    def record(self, now: datetime, load: float, *, is_complete: bool = True) -> None:
        """Note the load from now on. It is incomplete, and so a lower bound, while some gateway has not reported."""
        if not 0 <= load <= _HIGHEST_LOAD:
            load, is_complete = 0.0, False
        time = now.timestamp()
        if abs(time - self.recent.time) > _GAP_SECONDS:
            self.recent = RecentLoad(time, load)
            self._complete_since, self._busiest_minute, self._slot_noise = None, None, 0.0
        while (minute_end := self.recent.minute_end) <= time:
            self.recent.advance(minute_end)
            self._end_minute()
        # After a small step back of the clock, time stands still until the clock has caught up.
        self.recent.advance(max(time, self.recent.time))
        self.recent.change(load)
        if not is_complete:
            self._complete_since = None
        elif self._complete_since is None:
            self._complete_since = self.recent.time

    def is_known(self, now: datetime, duration: timedelta) -> bool:
        """Return whether the load has been complete, with no gap, for the whole of the last `duration`."""
        if self._complete_since is None or abs(now.timestamp() - self.recent.time) > _GAP_SECONDS:
            return False
        return round(self.recent.time - self._complete_since, 3) >= duration.total_seconds()

    def saved(self) -> str | None:
        """Return the summary of earlier days. It stays the same for as long as the load does."""
        return self.daily.text

    def _end_minute(self) -> None:
        recent = self.recent
        if self._complete_since is not None:
            self._busiest_minute = max(self._busiest_minute or 0.0, recent.minute_means[-1])
            self._slot_noise = max(self._slot_noise, recent.noise)
        if recent.time % SLOT_SECONDS == 0:
            if self._busiest_minute is not None:
                self.daily.add(int(recent.time // SLOT_SECONDS) - 1, self._busiest_minute, self._slot_noise)
            self._busiest_minute, self._slot_noise = None, 0.0
