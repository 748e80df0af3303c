"""The load to expect when a replica that is started now would serve. Times and durations are in seconds."""

import math
from itertools import pairwise

from earmark.autoscaling.daily_load import DAYS, SLOTS_A_DAY, DailyLoad
from earmark.autoscaling.recent_load import MINUTE, SLOT_SECONDS, RecentLoad

_SHORTEST_PERIOD, _LONGEST_PERIOD = 2, 30
"""In minutes."""
_LEAST_CHANGE = 0.01
_LEAST_TURNS = 3
_USUAL_RANK = 4
"""A quarter of the changes in two hours are larger than the one of this rank."""
_LASTING_SLOTS = 3


def growth(recent: RecentLoad, start_time: float, within: float = 0) -> float:
    """Return what the trend adds to the load in one start time, or the most that it did `within` the last seconds.

    The trend is the least of the three rises between the last four periods, each as long as a start. A step makes
    at most two rises, and a queue that builds up during a start adds little to a third.
    """
    period = min(max(round(start_time / MINUTE), _SHORTEST_PERIOD), _LONGEST_PERIOD)
    means, rise = recent.minute_means, 0.0
    for end in range(max(len(means) - min(int(within // MINUTE), period), 4 * period), len(means) + 1):
        third, last = sum(means[end - 2 * period : end - period]), sum(means[end - period : end])
        if last > third:
            first, second = (sum(means[i : i + period]) for i in (end - 4 * period, end - 3 * period))
            rise = max(rise, min(second - first, third - second, last - third) / period)
    return rise * start_time / (period * MINUTE) if rise and rise > _chance_change(recent) else 0.0


def swing(recent: RecentLoad, start_time: float) -> float:
    """Return how far a load that keeps going up and down may well rise in one start time, or 0 for any other load.

    That is the upper quartile of its changes from one slot to the next. A step, a ramp or a spike or two turns too
    seldom to count, and a load that has stood still for a whole slot has stopped swinging.
    """
    changes, least = recent.slot_changes, _chance_change(recent)
    turns = sum(one * following < 0 and min(abs(one), abs(following)) > least for one, following in pairwise(changes))
    if turns < _LEAST_TURNS or set(recent.minute_means[-SLOT_SECONDS // MINUTE :]) == {recent.latest}:
        return 0.0
    return sorted(map(abs, changes))[-_USUAL_RANK] * math.sqrt(start_time / SLOT_SECONDS)


def _chance_change(recent: RecentLoad) -> float:
    """Return the largest difference between the means of two periods that says nothing about the load."""
    return max(recent.noise / 8, recent.latest * _LEAST_CHANGE)


def earlier_rise(daily: DailyLoad, start: float, end: float, load: float, one_replica: float) -> float:
    """Return the level to which earlier days say that the load rises between two times, or 0 if it does not.

    Two of the last four days must have reached it. Where only yesterday is known, the level must have lasted for
    half an hour. A day that was busier beforehand than today's `load` counts for less, in proportion.
    """
    first, last = int(start // SLOT_SECONDS), int(end // SLOT_SECONDS)
    if daily.levels(first - 2 * SLOTS_A_DAY - 1, first - 2 * SLOTS_A_DAY):
        rises = []
        for shift in range(SLOTS_A_DAY, (DAYS + 1) * SLOTS_A_DAY, SLOTS_A_DAY):
            if levels := daily.levels(first - shift - 1, last - shift):
                rises.append(_scaled(min(levels[:2]), max(levels[1:]), load, one_replica))
        return sorted(rises)[-2]
    if levels := daily.levels(first - SLOTS_A_DAY - 1, last - SLOTS_A_DAY + _LASTING_SLOTS - 1):
        lasting = max(min(levels[i : i + _LASTING_SLOTS]) for i in range(1, len(levels) - _LASTING_SLOTS + 1))
        return _scaled(min(levels[:2]), lasting, load, one_replica)
    return 0.0


def _scaled(before: float, after: float, load: float, one_replica: float) -> float:
    if after <= before:
        return 0.0
    # A load that one replica holds is too small to tell a busy day from a quiet one.
    return after * min(load / before, 1) if before > one_replica else after
