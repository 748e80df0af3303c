"""What a replay went through, what that cost, and how much of the load had to wait."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from earmark.planner.plan import Unplaced

Loads = Mapping[str, Sequence[tuple[datetime, float]]]
"""By NAMESPACE/NAME: the requests in flight from each time until the next, in order, and none before the first."""

_HOUR = timedelta(hours=1)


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
    unplaced: dict[str, Unplaced]


class Delay(NamedTuple):
    """Load over a period, and the part of it that was above what the ready replicas held. Both are in request-hours."""

    load: float
    delayed: float

    @property
    def share(self) -> float:
        return self.delayed / self.load if self.load else 0.0


@dataclass(frozen=True)
class Outcome:
    """A finished replay. A figure covers all of it, or the part from `since`, which leaves out a warm-up."""

    start: datetime
    end: datetime
    loads: Loads
    states: list[FleetAt]
    targets: dict[str, int]
    """The `targetConcurrency` of each deployment, which is the field's default for one without `autoscaling`."""

    def periods(self, since: datetime | None = None) -> Iterator[tuple[FleetAt, datetime, datetime]]:
        """Yield each state that lasted for some time, with its beginning and its end."""
        ends = [*(state.time for state in self.states[1:]), self.end]
        for state, end in zip(self.states, ends, strict=True):
            if (begin := max(state.time, since or self.start)) < end:
                yield state, begin, end

    def added_cost(self, since: datetime | None = None) -> float:
        """Return the dollars that the nodes added to the bill."""
        return sum(state.hourly_cost * ((end - begin) / _HOUR) for state, begin, end in self.periods(since))

    def delay_of(self, name: str, capacity: float | None = None, since: datetime | None = None) -> Delay:
        """Return one deployment's delay, if each replica holds `capacity` requests, or by default its target."""
        samples, each = self.loads.get(name, ()), capacity or self.targets[name]
        times, loads = [time for time, _ in samples], [0, *(load for _, load in samples)]
        total = delayed = 0.0
        for state, begin, end in self.periods(since):
            held, first = state.counts[name].ready * each, bisect_right(times, begin)
            edges = [begin, *times[first : bisect_right(times, end)], end]
            for index in range(len(edges) - 1):
                load, hours = loads[first + index], (edges[index + 1] - edges[index]) / _HOUR
                total += load * hours
                delayed += max(0, load - held) * hours
        return Delay(total, delayed)

    def delay(self, capacity: float | Mapping[str, float] | None = None, since: datetime | None = None) -> Delay:
        """Return the delay of all deployments together. `capacity` may be given for each."""
        delays = [
            self.delay_of(name, capacity.get(name) if isinstance(capacity, Mapping) else capacity, since)
            for name in sorted(self.loads)
        ]
        return Delay(sum(delay.load for delay in delays), sum(delay.delayed for delay in delays))
