"""When running work may be moved."""

import math
from dataclasses import dataclass
from datetime import timedelta

HORIZON = timedelta(days=7)
"""How far the planner looks ahead."""
ASSUMED_START = timedelta(minutes=10)
"""How long a replica takes to serve, until one of its deployment has been seen to start."""
MOVES_PER_DAY = 2
"""The most times that one replica is moved by choice within 24 hours."""

_BACKOFF_DOUBLINGS = 5


@dataclass(frozen=True)
class Settings:
    """The limits on disruption that the controller's flags set."""

    drain_lead: timedelta = timedelta(minutes=30)
    """Work leaves a reservation this long before the cloud starts to take its nodes."""
    settling_time: timedelta = timedelta(minutes=5)
    """A replica or pod runs for this long before it is moved to save money."""
    min_saving: float = 0.05
    """The least that a move must save, in dollars an hour."""
    budget: float = 0.1
    """The share of the replicas, and of the pods, that may be moving by choice. Zero turns such moves off."""
    repair_time: timedelta = timedelta(minutes=20)
    """A machine is replaced once it has been unhealthy for this long. The largest take over ten minutes to start."""
    start_timeout: timedelta = timedelta(minutes=10)
    """A replica that has never served gives its capacity back once it has been failing for this long."""

    def lead_for(self, start_time: timedelta | None) -> timedelta:
        """Return one deployment's drain lead, which leaves time for two of its starts."""
        return max(self.drain_lead, 2 * start_time) if start_time else self.drain_lead

    def start_backoff(self, failures: int) -> timedelta:
        """Return the wait after this many failed starts in a row: the start timeout, doubled for each further one."""
        return self.start_timeout * (1 << min(failures - 1, _BACKOFF_DOUBLINGS))

    @property
    def longest_start_backoff(self) -> timedelta:
        return self.start_backoff(_BACKOFF_DOUBLINGS + 1)

    def at_once(self, replicas: int) -> int:
        """Return how many of this number may be disrupted together, which is never less than one."""
        return max(1, math.floor(replicas * self.budget))
