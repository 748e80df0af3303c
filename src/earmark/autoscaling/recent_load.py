"""The load of an unbroken stretch of time, in a bounded space. Times are seconds since the epoch."""

import math
from array import array
from bisect import bisect_right
from collections import deque

MINUTE = 60
SLOT_SECONDS = 600

_MOST_PEAKS = 128
_MINUTES_KEPT = 150
_SLOTS_KEPT = 12
_NOISE_MINUTES = 5
_DIGITS = 6
"""Means are rounded to this, so that the mean of a steady load is that load."""


class Peaks:
    """The past loads that no later one has reached, which give the highest load since any time."""

    def __init__(self) -> None:
        self._ends, self._loads = array("d"), array("d")

    def add(self, load: float, end: float) -> None:
        """Note a load that lasted until `end`."""
        ends, loads = self._ends, self._loads
        while loads and loads[-1] <= load:
            del loads[-1], ends[-1]
        ends.append(end)
        loads.append(load)
        if len(ends) > _MOST_PEAKS:
            # Two peaks become one with the higher load and the later end, so an answer is never too low.
            closest = min(range(1, len(ends) - 2), key=lambda i: (ends[i + 1] - ends[i - 1]) / (end - ends[i + 1] + 1))
            del ends[closest], loads[closest + 1]

    def since(self, time: float) -> float:
        first = bisect_right(self._ends, time)
        return self._loads[first] if first < len(self._loads) else 0.0


class RecentLoad:
    """The present load, its noise, its peaks, and the mean of each recent minute."""

    def __init__(self, time: float, load: float) -> None:
        self.time, self.latest = time, load
        self.minute_means = array("d")
        """Of the minutes that have ended, the latest last."""
        self.slot_changes = deque[float](maxlen=_SLOTS_KEPT)
        """How the mean changed from each ten-minute slot to the next, over the last two hours."""
        self._peaks = Peaks()
        self._request_seconds = self._seconds = 0.0
        """The sums of the minute that is under way."""
        self._rises, self._falls = deque([0.0], _NOISE_MINUTES + 1), deque([0.0], _NOISE_MINUTES + 1)

    @property
    def minute_end(self) -> float:
        return (self.time // MINUTE + 1) * MINUTE

    def advance(self, time: float) -> None:
        """Let the latest load last until a time that is no later than `minute_end`."""
        ends_minute, seconds = time >= self.minute_end, time - self.time
        self._request_seconds += self.latest * seconds
        self._seconds += seconds
        self.time = time
        if ends_minute:
            self.minute_means.append(round(self._request_seconds / self._seconds, _DIGITS))
            del self.minute_means[:-_MINUTES_KEPT]
            self._request_seconds = self._seconds = 0.0
            self._rises.append(0.0)
            self._falls.append(0.0)
            means, slot = self.minute_means, SLOT_SECONDS // MINUTE
            if time % SLOT_SECONDS == 0 and len(means) >= 2 * slot:
                self.slot_changes.append((sum(means[-slot:]) - sum(means[-2 * slot : -slot])) / slot)

    def change(self, load: float) -> None:
        if load != self.latest:
            self._peaks.add(self.latest, self.time)
            (self._rises if load > self.latest else self._falls)[-1] += abs(load - self.latest)
            self.latest = load

    def peak(self, seconds: float) -> float:
        """Return the highest load of the last so many seconds."""
        return max(self.latest, self._peaks.since(self.time - seconds))

    def spread(self, seconds: float) -> float:
        """Return how far noise has put the peak of the last so many seconds above the quietest whole minute in them."""
        if (minutes := int(seconds // MINUTE) - 1) < 1 or not self.minute_means:
            return 0.0
        return min(self.noise, max(self.peak(seconds) - min(self.minute_means[-minutes:]), 0.0))

    @property
    def mean(self) -> float:
        """The mean of about the last minute."""
        if not self.minute_means:
            return round(self._request_seconds / self._seconds, _DIGITS) if self._seconds else self.latest
        return round((self._request_seconds + self.minute_means[-1] * (MINUTE - self._seconds)) / MINUTE, _DIGITS)

    @property
    def noise(self) -> float:
        """How far a reading may be from the mean by chance. It is zero for a load that has moved only one way.

        The limit is four standard deviations for requests that arrive at random, or a quarter of a large load.
        """
        if not (both_ways := min(sum(self._rises), sum(self._falls))):
            return 0.0
        mean = self.mean
        return min(both_ways, max(4 * math.sqrt(mean + 1), mean / 4))

    @property
    def present(self) -> float:
        """The load without its noise: the mean, unless the latest reading is too far from that to be chance."""
        if not (noise := self.noise):
            return self.latest
        return min(max(self.mean, self.latest - noise), self.latest + noise)
