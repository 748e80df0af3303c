"""When running work may be moved."""

import math
from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class Settings:
    drain_lead: timedelta = timedelta(minutes=30)
    """Work leaves a reservation this long before the cloud starts to take its nodes."""
    settling_time: timedelta = timedelta(minutes=5)
    """A replica serves for this long before it is moved to save money."""
    min_saving: float = 0.05
    """For each move, per hour."""
    budget: float = 0.1
    """The share of replicas that may be moving by choice. Zero turns off moves that save money."""
    repair_time: timedelta = timedelta(minutes=20)
    """A machine is replaced once it has been unhealthy for this long. The largest take over ten minutes to start."""

    def at_once(self, replicas: int) -> int:
        return max(1, math.floor(replicas * self.budget))
