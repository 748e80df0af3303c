"""Replays recorded load through an autoscaler and the planner, on virtual time."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from datetime import datetime, timedelta

from earmark.api.autoscaling import Autoscaling
from earmark.autoscaling.decision import Capacity
from earmark.autoscaling.outcome import Counts, FleetAt, Loads, Outcome, Samples, between, load_at, span_of
from earmark.autoscaling.policies import Policy
from earmark.autoscaling.teams import TeamAt, TeamName, Teams
from earmark.planner.demand.deployments import Demand
from earmark.planner.output.report import unplaced
from earmark.planner.output.warnings import warnings
from earmark.planner.plan import Plan, plan
from earmark.planner.snapshot import Snapshot
from earmark.planner.state.node import unlink_nodes
from earmark.planner.timeline import Playback, StartTimes, carried_out

TICK = timedelta(seconds=15)
"""The time between an autoscaler's decisions."""
DEFAULT_START_TIMES = StartTimes(new_node=timedelta(minutes=10), running_node=timedelta(minutes=3))
DEFAULT_TARGET: int = Autoscaling.model_fields["target_concurrency"].default

_SHORTEST_START = timedelta(seconds=1)
"""A replica has to become ready later than the plan that made it."""


def replay(
    snapshot: Snapshot,
    loads: Loads,
    policy: Policy,
    *,
    new_node: timedelta | None = None,
    running_node: timedelta | None = None,
) -> Outcome:
    """Play the loads from their first time to their last, on a fleet that already serves the first.

    The snapshot is a what-if's, but with the settings of a live controller. `new_node` and `running_node` are the
    start times of every deployment, in place of those in its status and of the defaults.
    """
    start, end = span_of(loads)
    start_times = {demand.key: _start_times(demand, new_node, running_node) for demand in snapshot.demands}
    scalers = _Scalers(snapshot, loads, policy, start)
    playback = Playback(_already_serving(snapshot, scalers, policy, start), start, start_times=start_times)
    states, first_warnings, teams = list[FleetAt](), list[str](), Teams(snapshot)
    now = next_plan = start
    next_tick = start + TICK
    while now <= end:
        if now == next_tick:
            next_tick += TICK
            if counts := scalers.changes(now):
                playback.scale(counts)
                next_plan = now
        if now == next_plan:
            before, step = playback.snapshot, playback.go_to(now)
            result = step.plan
            if not states:
                first_warnings = list(dict.fromkeys(warnings(result, [])))
            states.append(state := _state_of(playback.snapshot, result, teams.after(step, before, playback.snapshot)))
            scalers.observe(playback.snapshot, state.counts)
            later = (moment.time for moment in playback.moments(result) if moment.time > now)
            next_plan = min(later, default=end + TICK)
            unlink_nodes(result.state.groups)
        now = min(next_tick, next_plan)
    targets = {demand.name: _target_of(demand) for demand in snapshot.demands}
    return Outcome(start, end, loads, states, targets, first_warnings)


def _target_of(demand: Demand) -> int:
    autoscaling = demand.source.spec.autoscaling
    return autoscaling.target_concurrency if autoscaling else DEFAULT_TARGET


def _start_times(demand: Demand, new_node: timedelta | None, running_node: timedelta | None) -> StartTimes:
    learned = demand.start_time
    usual = DEFAULT_START_TIMES if learned is None else StartTimes(learned, learned)
    new_node = usual.new_node if new_node is None else new_node
    running_node = min(usual.running_node, new_node) if running_node is None else running_node
    return StartTimes(new_node, max(running_node, _SHORTEST_START))


def _reading(samples: Samples, now: datetime) -> float:
    """Return the load that a tick sees. As at a gateway, requests that came and went since the last are not missed."""
    return load_at(samples, now) or max((load for _, load in between(samples, now - TICK, now)[1:]), default=0.0)


class _Scalers:
    """The scaler of each autoscaled deployment, with its load and what it last saw of the fleet."""

    def __init__(self, snapshot: Snapshot, loads: Loads, policy: Policy, start: datetime) -> None:
        self._scalers = []
        self._seen: dict[tuple[str, str], tuple[Capacity, int]] = {}
        for demand in snapshot.demands:
            if (spec := demand.source.spec.autoscaling) and not demand.source.deleting:
                samples = loads.get(demand.name, ())
                self._scalers.append((demand.key, policy.scaler_for(demand.name, spec), samples))
                count = spec.bounded(math.ceil(load_at(samples, start) / spec.target_concurrency))
                self._seen[demand.key] = Capacity(count, demand.expected_start), count

    def counts(self, now: datetime) -> dict[tuple[str, str], int]:
        """Ask each scaler for its count."""
        return {key: scale(now, _reading(samples, now), *self._seen[key]) for key, scale, samples in self._scalers}

    def changes(self, now: datetime) -> dict[tuple[str, str], int]:
        """Ask each scaler for its count, and return those that are new."""
        return {key: count for key, count in self.counts(now).items() if count != self._seen[key][0].replicas}

    def observe(self, snapshot: Snapshot, counts: Mapping[str, Counts]) -> None:
        """Take note of what a plan gave each deployment."""
        for demand in snapshot.demands:
            its = counts[demand.name]
            self._seen[demand.key] = Capacity(demand.replicas, demand.expected_start, its.spares), its.existing


def _already_serving(snapshot: Snapshot, scalers: _Scalers, policy: Policy, start: datetime) -> Snapshot:
    """Return the fleet as a what-if leaves it for the first counts, with every replica ready and settled."""
    counts = scalers.counts(start)
    demands = [
        _decided(demand, counts[demand.key], policy) if demand.key in counts else demand for demand in snapshot.demands
    ]
    settings = snapshot.settings
    all_at_once = dataclasses.replace(settings, budget=1.0 if settings.budget else 0)
    settled = carried_out(
        plan(dataclasses.replace(snapshot, demands=demands, settings=all_at_once, to_the_end=True), start)
    )
    replicas = [dataclasses.replace(replica, created=None, ready=False, moved_at=()) for replica in settled.replicas]
    return dataclasses.replace(settled, replicas=replicas, settings=settings, to_the_end=False)


def _decided(demand: Demand, count: int, policy: Policy) -> Demand:
    """Return a demand whose count the policy has set. Under another autoscaler it has no `autoscaling` block."""
    source = demand.source
    if not policy.keeps_spares:
        source = source.model_copy(update={"spec": source.spec.model_copy(update={"autoscaling": None})})
    return dataclasses.replace(demand, source=source).scaled_to(count)


def _state_of(snapshot: Snapshot, result: Plan, teams: Mapping[TeamName, TeamAt]) -> FleetAt:
    """Return what counts about the fleet, once a plan has been carried out."""
    existing, ready, spares = (Counter[tuple[str, str]]() for _ in range(3))
    for replica in snapshot.replicas:
        key = replica.deployment_key
        existing[key] += 1
        ready[key] += replica.ready
        spares[key] += replica.spare
    counts = {
        demand.name: Counts(demand.replicas, existing[demand.key], ready[demand.key], spares[demand.key])
        for demand in snapshot.demands
    }
    prices = [price.added_hourly for group in result.groups for price in result.prices(group).values()]
    return FleetAt(
        result.now, counts, sum(filter(None, prices), 0.0), prices.count(None), list(unplaced(result)), teams
    )
