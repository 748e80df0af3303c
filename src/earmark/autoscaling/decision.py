"""How many replicas a deployment needs. This is a pure function, which the controller and `earmark simulate` share."""

import math
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple

from earmark.api.autoscaling import Autoscaling
from earmark.autoscaling.forecast import earlier_rise, growth, swing
from earmark.autoscaling.history import LoadHistory
from earmark.autoscaling.recent_load import MINUTE, SLOT_SECONDS
from earmark.planner.refusals import plural


class ScalingReason(StrEnum):
    """What set the count."""

    LOAD = "Load"
    RISING_LOAD = "RisingLoad"
    SWINGING_LOAD = "SwingingLoad"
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
    """Return the replicas that a deployment needs. The caller has just recorded the load in the history.

    The count rises to what the present load or a forecast needs. It falls only as far as the highest reading of the
    last `scaleDownAfter` allows, with the same forecasts. Noise lies between the two, and so changes nothing.
    """
    recent, target, delay = history.recent, spec.target_concurrency, spec.scale_down_delay
    start, hold, time = capacity.start_time.total_seconds(), delay.total_seconds(), recent.time
    peak = recent.peak(hold)
    load = min(recent.present, peak)

    def replicas_for(requests: float) -> int:
        return math.ceil(round(requests / target, 9)) or int(requests > 0)

    def forecasts(requests: float, back: float, ahead: float) -> dict[ScalingReason, int]:
        """Return each forecast's count. The one that comes first is given as the reason, if two agree."""
        # Earlier days are known by their busiest minutes, so today's load is taken with some of its noise too.
        today = requests + recent.noise / 2
        earlier = earlier_rise(history.daily, time - min(back, SLOT_SECONDS), time + ahead + MINUTE, today, target)
        return {
            ScalingReason.EARLIER_DAYS: replicas_for(earlier),
            ScalingReason.RISING_LOAD: replicas_for(requests + min(growth(recent, start, back), load)),
            ScalingReason.SWINGING_LOAD: for_swing,
        }

    # A gateway reports means, whose peak is near enough to the load for noise to cross a boundary both ways.
    for_peak = max(replicas_for(peak), min(replicas_for(peak + recent.spread(hold)), capacity.replicas))
    for_load = max(replicas_for(load), int(peak > 0))
    for_swing = replicas_for(load + min(swing(recent, start), load / 2))
    expected = forecasts(load, 0, start)
    for_forecast = max(expected.values())
    if for_forecast <= capacity.replicas + capacity.spares:
        # Spares already meet it. Left as spares, they can still give way to another model's real load.
        for_forecast = min(for_forecast, capacity.replicas)
    count = max(for_load, for_forecast, min(for_peak, capacity.replicas))
    if count < capacity.replicas:
        # A replica that would have to be started again within one start time is kept.
        expected = forecasts(peak, hold, 2 * start)
        count = max(count, min(max(expected.values()), capacity.replicas))

    replicas = spec.bounded(count)
    if replicas < spec.bounded(capacity.replicas) and not history.is_known(now, delay):
        replicas, reason = spec.bounded(capacity.replicas), ScalingReason.LOAD_UNKNOWN
    elif replicas == spec.max_replicas < max(count, for_peak):
        reason = ScalingReason.MAX_REPLICAS
    elif replicas > max(count, for_peak):
        reason = ScalingReason.MIN_REPLICAS
    elif replicas <= for_peak:
        is_past = replicas > replicas_for(load + recent.noise)
        reason = ScalingReason.RECENT_PEAK if is_past else ScalingReason.LOAD
    else:
        reason = max(expected, key=expected.__getitem__)
    return Decision(replicas, reason, _message(spec, replicas, reason, start))


def _message(spec: Autoscaling, replicas: int, reason: ScalingReason, start: float) -> str:
    """Return a sentence that stays true for as long as the count and the reason do, so it has no single reading."""
    target, counted = spec.target_concurrency, plural(replicas, "replica")
    each = f"{counted} at a target of {target}"
    requests = f"more than {plural((replicas - 1) * target, 'request')}" if replicas > 1 else "requests"
    match reason:
        case ScalingReason.LOAD if replicas == 0:
            return f"There has been no request for {spec.scale_down_after}."
        case ScalingReason.LOAD:
            return f"The load of {(replicas - 1) * target} to {plural(replicas * target, 'request')} needs {each}."
        case ScalingReason.RECENT_PEAK:
            return f"The load has fallen, but there were {requests} in the last {spec.scale_down_after}, for {each}."
        case ScalingReason.RISING_LOAD:
            ahead = plural(math.ceil(start / MINUTE), "minute")
            return f"The load keeps rising. Its trend gives {requests} within a start of {ahead}, for {each}."
        case ScalingReason.SWINGING_LOAD:
            return f"The load keeps going up and down. Its usual rise would give {requests}, for {each}."
        case ScalingReason.EARLIER_DAYS:
            return f"On earlier days the load rose at about this time, and there were {requests}, for {each}."
        case ScalingReason.LOAD_UNKNOWN:
            return f"The count stays at {replicas} until the whole load has been known for {spec.scale_down_after}."
        case ScalingReason.MIN_REPLICAS:
            return f"The load needs less than minReplicas, which is {each}."
        case ScalingReason.MAX_REPLICAS:
            return f"Load or forecast is above {plural(replicas * target, 'request')}, but maxReplicas is {each}."
