"""What a replay went through, what that cost, and how much of the load had to wait."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from operator import attrgetter, itemgetter
from typing import NamedTuple

from earmark.api.base import Json
from earmark.autoscaling.teams import TeamAt, TeamName

Samples = Sequence[tuple[datetime, float]]
"""One deployment's requests in flight from each time until the next, in order. There are none before the first."""
Loads = Mapping[str, Samples]
"""By NAMESPACE/NAME."""

_HOUR = timedelta(hours=1)
_TIME = itemgetter(0)


def span_of(loads: Loads) -> tuple[datetime, datetime]:
    """Return the first and the last time of any deployment."""
    return min(samples[0][0] for samples in loads.values()), max(samples[-1][0] for samples in loads.values())


def load_at(samples: Samples, time: datetime) -> float:
    index = bisect_right(samples, time, key=_TIME)
    return samples[index - 1][1] if index else 0.0


def between(samples: Samples, begin: datetime, end: datetime) -> Samples:
    """Return the load at the beginning, and each later sample up to the end."""
    later = samples[bisect_right(samples, begin, key=_TIME) : bisect_right(samples, end, key=_TIME)]
    return [(begin, load_at(samples, begin)), *later]


class Counts(NamedTuple):
    """One deployment's replicas."""

    needed: int
    existing: int
    ready: int
    """Spares are among these, once they serve."""
    spares: int


class FleetAt(NamedTuple):
    """The fleet from one time until the next at which it may have changed."""

    time: datetime
    counts: dict[str, Counts]
    hourly_cost: float
    """What its nodes add to the bill, without those whose price is unknown."""
    unpriced_nodes: int
    unplaced: list[Json]
    """As a plan's report lists it."""
    teams: Mapping[TeamName, TeamAt]
    """Empty in a fleet without quotas."""


class Delay(NamedTuple):
    """Load over a period, and the part of it that was above what the ready replicas held. Both are in request-hours."""

    load: float
    delayed: float

    @property
    def share(self) -> float:
        return self.delayed / self.load if self.load else 0.0


@dataclass(frozen=True)
class Outcome:
    """A finished replay. To leave out a warm-up, take the figures of a `part`."""

    start: datetime
    end: datetime
    loads: Loads
    states: list[FleetAt]
    targets: dict[str, int]
    """The `targetConcurrency` of each deployment, which is the field's default for one without `autoscaling`."""
    warnings: list[str]
    """Those of the first plan."""

    def part(self, start: datetime, end: datetime) -> "Outcome":
        """Return the replay between two of its times."""
        first, last = (bisect_right(self.states, time, key=attrgetter("time")) for time in (start, end))
        states = [self.states[first - 1]._replace(time=start), *self.states[first:last]]
        return replace(self, start=start, end=end, states=states)

    def periods(self) -> Iterator[tuple[FleetAt, datetime, datetime]]:
        """Yield each state that lasted for some time, with its beginning and its end."""
        ends = [*(state.time for state in self.states[1:]), self.end]
        for state, end in zip(self.states, ends, strict=True):
            if state.time < end:
                yield state, state.time, end

    def shares_of_time(self) -> list[tuple[FleetAt, float]]:
        """Return each state that lasted, with its share of the time. A replay that lasts no time has one state."""
        shares = [(state, (end - begin) / (self.end - self.start)) for state, begin, end in self.periods()]
        return shares or [(self.states[0], 1.0)]

    def peak_of(self, name: str) -> float:
        """Return a deployment's highest load."""
        return max(load for _, load in between(self.loads.get(name, ()), self.start, self.end))

    def added_cost(self) -> float:
        """Return the dollars that the nodes added to the bill."""
        return sum(state.hourly_cost * ((end - begin) / _HOUR) for state, begin, end in self.periods())

    def delay_of(self, name: str, capacity: float | None = None) -> Delay:
        """Return one deployment's delay, if each replica holds `capacity` requests, or by default its target."""
        samples, each = self.loads.get(name, ()), capacity or self.targets[name]
        total = delayed = 0.0
        for state, begin, end in self.periods():
            held = state.counts[name].ready * each
            for (time, load), (until, _) in pairwise([*between(samples, begin, end), (end, 0)]):
                hours = (until - time) / _HOUR
                total += load * hours
                delayed += max(0, load - held) * hours
        return Delay(total, delayed)

    def delay(self, capacity: float | None = None) -> Delay:
        """Return the delay of all deployments together."""
        delays = [self.delay_of(name, capacity) for name in sorted(self.loads)]
        return Delay(sum(delay.load for delay in delays), sum(delay.delayed for delay in delays))
