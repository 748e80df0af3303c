"""A replay as data for people and programs: what `earmark simulate -o json` prints."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta

from earmark.api.base import Json
from earmark.autoscaling.outcome import Outcome, load_at
from earmark.autoscaling.teams import TeamName
from earmark.planner.supply.gpus import time_text

_MINUTE, _HOUR = timedelta(minutes=1), timedelta(hours=1)


def summary(outcome: Outcome, capacity: float | None) -> Json:
    """Return the totals, and the figures of each deployment."""
    unpriced = sum(state.unpriced_nodes * ((end - begin) / _HOUR) for state, begin, end in outcome.periods())
    left_out = f"the added cost leaves out {unpriced:,.2f} node-hours whose price is unknown"
    return {
        "start": time_text(outcome.start),
        "end": time_text(outcome.end),
        "totalAddedCost": round(outcome.added_cost(), 6),
        "unpricedNodeHours": round(unpriced, 6),
        "delayedShare": _share(outcome.delay(capacity).share),
        "deployments": [_deployment(outcome, name, capacity) for name in sorted(outcome.targets)],
        "teams": [_team(outcome, team) for team in sorted(outcome.states[0].teams)],
        "unplaced": list(_unplaced(outcome)),
        "warnings": [*outcome.warnings, *([left_out] if unpriced else [])],
    }


def minutes(outcome: Outcome) -> list[Json]:
    """Return the fleet as it is at the start, and at each whole minute after it up to the end."""
    entries, names, times = [], sorted(outcome.targets), [state.time for state in outcome.states]
    for number in range((outcome.end - outcome.start) // _MINUTE + 1):
        now = outcome.start + number * _MINUTE
        state = outcome.states[bisect_right(times, now) - 1]
        entries.append(
            {
                "at": time_text(now),
                "concurrency": {name: load_at(outcome.loads.get(name, ()), now) for name in names},
                "needed": {name: state.counts[name].needed for name in names},
                "ready": {name: state.counts[name].ready for name in names},
                "spares": {name: state.counts[name].spares for name in names},
                "addedHourlyCost": round(state.hourly_cost, 6),
                "unpricedNodes": state.unpriced_nodes,
            }
        )
    return entries


def _share(share: float) -> float:
    """Round to significant digits, so that a small share is not shown as none."""
    return float(f"{share:.9g}")


def _deployment(outcome: Outcome, name: str, capacity: float | None) -> Json:
    weighted = [(state.counts[name], share) for state, share in outcome.shares_of_time()]
    namespace, _, own_name = name.partition("/")
    return {
        "namespace": namespace,
        "name": own_name,
        "capacity": capacity or outcome.targets[name],
        "peakConcurrency": outcome.peak_of(name),
        "leastReady": min(counts.ready for counts, _ in weighted),
        "mostReady": max(counts.ready for counts, _ in weighted),
        "meanReady": round(sum(counts.ready * share for counts, share in weighted), 3),
        "meanSpares": round(sum(counts.spares * share for counts, share in weighted), 3),
        "delayedShare": _share(outcome.delay_of(name, capacity).share),
    }


def _team(outcome: Outcome, team: TeamName) -> Json:
    periods = [(state.teams[team], end - begin) for state, begin, end in outcome.periods()]
    first, last = outcome.states[0].teams[team], outcome.states[-1].teams[team]
    gpu_hours = {
        f"{field}GpuHours": round(sum(getattr(held, field) * (time / _HOUR) for held, time in periods), 3)
        for field in ("guaranteed", "used", "borrowed", "lent", "rented")
    }
    return {
        **team._asdict(),
        **gpu_hours,
        "waitedMinutes": round(sum(time / _MINUTE for held, time in periods if held.waiting), 2),
        "replicasMoved": last.moved - first.moved,
        "replicasStopped": last.stopped - first.stopped,
        "podsEvicted": last.evicted - first.evicted,
    }


def _unplaced(outcome: Outcome) -> Iterator[Json]:
    """Yield the work that ever had no room, with how much did at worst and why, and for how long in all."""
    worst: dict[tuple[str, str, str], Json] = {}
    shares: defaultdict[tuple[str, str, str], float] = defaultdict(float)
    for state, share in outcome.shares_of_time():
        for entry in state.unplaced:
            key = entry.get("kind", ""), entry["namespace"], entry["name"]
            known = worst.setdefault(key, entry | {"firstAt": time_text(state.time)})
            if entry["count"] > known["count"]:
                known |= entry
            shares[key] += share
    for key in sorted(worst):
        yield worst[key] | {"minutes": round(shares[key] * ((outcome.end - outcome.start) / _MINUTE), 2)}
