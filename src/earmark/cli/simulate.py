"""`earmark simulate`: recorded demand, replayed through an autoscaler and the planner."""

import math
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from earmark.api.base import Json
from earmark.autoscaling.outcome import Outcome
from earmark.cli.output import complain, dollars, print_json, print_table, say
from earmark.errors import BadInputError
from earmark.files.demand import rows_in
from earmark.files.documents import documents_in
from earmark.files.simulation import Simulation, simulate
from earmark.options import ReplayOptions
from earmark.planner.refusals import first_few, plural
from earmark.planner.settings import Settings
from earmark.planner.supply.reservations import stamp

_MAX_NAMES = 5
_MAX_PERIODS = 14
_STEPS = [timedelta(minutes=minutes) for minutes in (5, 15, 30, 60, 120, 240, 360, 720, 1440, 2880, 10080)]
_POLICIES = {"earmark": "Earmark's autoscaler", "hpa": "an HPA for each deployment"}


def run(paths: list[Path], demand: Path, options: ReplayOptions, settings: Settings, output: str) -> int:
    """Replay the demand on the manifests at the paths, print the result, and return the exit status."""
    if str(demand) == "-" and demand in paths:
        raise BadInputError("--demand: standard input already holds the manifests; put one of the two in a file")
    try:
        simulation = simulate(documents_in(paths), rows_in(demand), options, settings)
    except BadInputError as error:
        for line in str(error).split("\n"):
            complain(line)
        return 2
    if output == "json":
        print_json(simulation.report())
    else:
        _print_summary(simulation)
    for problem in simulation.given.errors:
        complain(problem)
    return 2 if simulation.given.errors else 0


def _print_summary(simulation: Simulation) -> None:
    data, outcome = simulation.summary(), simulation.outcome
    say(f"From {stamp(outcome.start)} to {stamp(outcome.end)}, with {_POLICIES[data['policy']]}:")
    say()
    print_table(
        ("model", "peak load", "ready", "mean ready", "mean spares", "delayed"), map(_model_row, data["deployments"])
    )
    print_table(
        ("from (UTC)", "mean load", "ready", "added cost", "delayed"),
        _period_rows(outcome, simulation.options.capacity),
    )
    print_table(
        ("team", "guaranteed GPU-h", "used", "borrowed", "lent", "rented", "waited", "moved", "stopped", "evicted"),
        map(_team_row, data["teams"]),
    )
    _print_unplaced(data["unplaced"])
    without = ", without the nodes of unknown price" if data["unpricedNodeHours"] else ""
    say(f"Added cost: {dollars(data['totalAddedCost'])}{without}.")
    say(f"Delayed: {_percent(data['delayedShare'])} of the demand.")
    for warning in data["warnings"]:
        complain(warning, "warning")


def _print_unplaced(unplaced: list[Json]) -> None:
    """Print a line for each deployment, and one for the pods that waited as long for the same reason."""
    pods: dict[tuple[str, str], list[str]] = {}
    for entry in unplaced:
        name, how_long = f"{entry['namespace']}/{entry['name']}", plural(math.ceil(entry["minutes"]), "minute")
        if "kind" in entry:
            pods.setdefault((how_long, entry["reason"]), []).append(name)
        else:
            say(f"Did not fit for {how_long}: up to {plural(entry['count'], 'replica')} of {name}: {entry['reason']}")
    for (how_long, reason), names in pods.items():
        say(f"Did not fit for {how_long}: the pod{'s' * (len(names) > 1)} {first_few(names, _MAX_NAMES)}: {reason}")


def _model_row(model: Json) -> tuple[str, ...]:
    return (
        f"{model['namespace']}/{model['name']}",
        f"{model['peakConcurrency']:,.1f}",
        _range(model["leastReady"], model["mostReady"]),
        f"{model['meanReady']:,.1f}",
        f"{model['meanSpares']:,.1f}",
        _percent(model["delayedShare"]),
    )


def _team_row(team: Json) -> tuple[object, ...]:
    return (
        team["name"] if team["kind"] == "CapacityQuota" else f"{team['name']} (no quota)",
        *(f"{team[f'{field}GpuHours']:,.1f}" for field in ("guaranteed", "used", "borrowed", "lent", "rented")),
        f"{math.ceil(team['waitedMinutes']):,} min",
        team["replicasMoved"],
        team["replicasStopped"],
        team["podsEvicted"],
    )


def _period_rows(outcome: Outcome, capacity: float | None) -> Iterator[tuple[str, ...]]:
    """Yield the whole fleet's figures for a few periods of a round length."""
    span = outcome.end - outcome.start
    step = next((step for step in _STEPS if span <= _MAX_PERIODS * step), _STEPS[-1])
    for number in range(math.ceil(span / step)):
        begin = outcome.start + number * step
        part = outcome.part(begin, min(begin + step, outcome.end))
        delay, hours = part.delay(capacity), (part.end - begin) / timedelta(hours=1)
        ready = [sum(counts.ready for counts in state.counts.values()) for state, _, _ in part.periods()]
        is_unpriced = any(state.unpriced_nodes for state, _, _ in part.periods())
        yield (
            f"{begin:%Y-%m-%d %H:%M}",
            f"{delay.load / hours:,.1f}",
            _range(min(ready), max(ready)),
            f"{dollars(part.added_cost())}{' + unknown' if is_unpriced else ''}",
            _percent(delay.share),
        )


def _range(least: int, most: int) -> str:
    return str(least) if least == most else f"{least} to {most}"


def _percent(share: float) -> str:
    return "under 0.01%" if 0 < share < 0.0001 else f"{share:.2%}"
