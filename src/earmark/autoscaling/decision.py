"""How many replicas a deployment needs. This is a pure function, which the controller and `earmark simulate` share."""

import math
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple

from earmark.api.autoscaling import Autoscaling
from earmark.autoscaling.history import LoadHistory


class ScalingReason(StrEnum):
    """What set the count."""

    LOAD = "Load"
    RISING_LOAD = "RisingLoad"
    EARLIER_DAYS = "EarlierDays"
    RECENT_PEAK = "RecentPeak"
    LOAD_UNKNOWN = "LoadUnknown"
    MIN_REPLICAS = "MinReplicas"
    MAX_REPLICAS = "MaxReplicas"


class Capacity(NamedTuple):
    """What the last plan gave a deployment."""

    replicas: int
    """The count that it was planned for, which is the last decision."""
    start_time: timedelta
    """How long a new replica takes to serve."""
    spares: int = 0
    """The further replicas that it has on GPUs which are paid for."""


class Decision(NamedTuple):
    """A number of replicas, without spares, and why."""

    replicas: int
    reason: ScalingReason
    message: str


def decide(spec: Autoscaling, history: LoadHistory, capacity: Capacity, now: datetime) -> Decision:
    """Return the replicas that a deployment needs. The caller has just recorded the load in the history."""
    window = history.since(now, spec.scale_down_delay)
    peak = max((sample.load for sample in window), default=0)
    needed = math.ceil(peak / spec.target_concurrency)
    is_known = window and window[0].time <= now - spec.scale_down_delay and all(one.is_complete for one in window)
    if needed < capacity.replicas and not is_known:
        return Decision(spec.bounded(capacity.replicas), ScalingReason.LOAD_UNKNOWN, "The load is not known.")
    return Decision(spec.bounded(needed), ScalingReason.LOAD, f"There were up to {peak:g} requests in flight.")
