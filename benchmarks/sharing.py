"""Replays real clients' load as teams on one reservation: closed, lent with eviction, and lent with moves.

Exits 1 if a target is missed. The load is that of Alibaba Cloud Model Studio (Xiang et al., "ServeGen",
arXiv:2505.09999).
"""

import argparse
import csv
import dataclasses
import math
import sys
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.autoscaling_fleet import MIDNIGHT, STEP_MINUTES, STEPS_A_DAY, time_of
from benchmarks.sharing_measures import Seen, Sizes, State, moves, owners_waits, stops, totals
from earmark.autoscaling.replay import DEFAULT_START_TIMES
from earmark.files.manifests import Manifests
from earmark.planner.settings import Settings
from earmark.planner.snapshot import Snapshots
from earmark.planner.state.node import unlink_nodes
from earmark.planner.timeline import Playback
from tests import builders as b

REQUESTS_A_REPLICA = 2
"""A second."""
GPUS_A_REPLICA = 2
GPU_PRICE = 2
WARM_UP_STEPS = 12
"""The fleet starts empty this long before the measures do."""
WEEK = 7 * STEPS_A_DAY
CLOSED, EVICTION, MOVES = "closed", "eviction", "moves"
WAYS = {CLOSED: {"lend": False}, EVICTION: {"reclaimWithin": "0s"}, MOVES: {}}
"""What each way adds to every quota."""


class Scenario(NamedTuple):
    replicas_a_node: int = 1
    rentable: float = 10
    """The most that can be rented, as a multiple of the reservation."""


SCENARIOS = {"main": Scenario(), "large-nodes": Scenario(replicas_a_node=4), "scarce": Scenario(rentable=0.25)}


def read_counts(path):
    """Return the replicas that each team wants at each step. A count falls one step after the load does."""
    with path.open(encoding="utf-8-sig") as file:
        header, *rows = filter(None, csv.reader(file))
    needed = np.ceil(np.array(rows, dtype=float)[:, 1:] / REQUESTS_A_REPLICA).astype(int)
    needed[1:] = np.maximum(needed[1:], needed[:-1])
    return {client.replace("_", "-"): counts for client, counts in zip(header[1:], needed.T, strict=True)}


def sizes_for(counts, scenario):
    """Guarantee each team its mean of the first week, and at least one. The largest gets the rest of the last node."""
    guaranteed = {team: max(1, round(wanted[:WEEK].mean())) for team, wanted in counts.items()}
    guaranteed[max(guaranteed, key=guaranteed.get)] += -sum(guaranteed.values()) % scenario.replicas_a_node
    nodes = sum(guaranteed.values()) // scenario.replicas_a_node
    return Sizes(guaranteed, scenario.replicas_a_node, round(scenario.rentable * nodes))


def snapshot(sizes, way):
    """Return a pool that keeps the reservation's nodes running, one that rents, and each team's quota and model."""
    gpus, nodes = sizes.replicas_a_node * GPUS_A_REPLICA, sum(sizes.guaranteed.values()) // sizes.replicas_a_node
    reserved = b.strict("bought", "reserved", "small", most=nodes, minNodeCount=nodes)
    documents = [
        *b.machine(gpus=gpus, price=gpus * GPU_PRICE),
        b.cluster("east", reserved, b.pool("rented", "small", most=sizes.most_rented_nodes)),
        b.reservation("bought", nodes),
    ]
    for team, replicas in sizes.guaranteed.items():
        documents.append(b.quota(team, {"bought": replicas * GPUS_A_REPLICA}, **WAYS[way]))
        documents.append(b.deployment("model", 0, team, gpus=GPUS_A_REPLICA))
    given = Manifests()
    given.add("benchmark", documents)
    assert not given.errors, given.errors
    fleet = Snapshots(what_if=True).take(given.objects.values())
    return dataclasses.replace(fleet, settings=Settings(), to_the_end=False)


def minute_of(time):
    return (time - MIDNIGHT) / timedelta(minutes=1)


def state_of(fleet, now, wanted):
    """Record the stored replicas and nodes."""
    nodes = {node: group.spec.reservation is not None for group in fleet.groups for node in group.spec.nodes}
    replicas = [
        Seen(
            replica.namespace,
            replica.name,
            minute_of(replica.created),
            is_serving=replica.ready,
            is_reserved=nodes[replica.assignments[0].nodes[0]],
            replaces=replica.move.replaces if replica.move else None,
        )
        for replica in fleet.replicas
    ]
    return State(minute_of(now), wanted, replicas, list(nodes.values()).count(False))


def replay(counts, sizes, way, first, end):
    """Return the fleet after each plan from the step `first`, and once more at the start of the step `end`."""
    fleet, begin, states = snapshot(sizes, way), max(0, first - WARM_UP_STEPS), []
    start_times = {demand.key: DEFAULT_START_TIMES for demand in fleet.demands}
    playback = Playback(fleet, now := time_of(begin * STEP_MINUTES), start_times=start_times)
    for step in range(begin, end):
        wanted = {team: int(its_counts[step]) for team, its_counts in counts.items()}
        playback.scale({(team, "model"): count for team, count in wanted.items()})
        while now < (next_step := time_of((step + 1) * STEP_MINUTES)):
            result = playback.go_to(now).plan
            states.append(state_of(playback.snapshot, now, wanted))
            now = min([next_step, *(moment.time for moment in playback.moments(result) if moment.time > now)])
            unlink_nodes(result.state.groups)
    playback.go_to(now)
    states.append(state_of(playback.snapshot, now, wanted))
    return [state for state in states if state.minute >= first * STEP_MINUTES]


def figures(states, sizes):
    """Return each measure as text, and whether each target is met."""
    total, waits, stopped = totals(states, sizes), owners_waits(states, sizes), stops(states, sizes)
    gpu_hours, minutes = GPUS_A_REPLICA / 60, waits.minutes or [math.nan]
    filled, serving = (part / (total.fillable or math.nan) for part in (total.filled, total.filled_and_serving))
    rows = {
        "Added cost": f"${total.rented_node_minutes * sizes.replicas_a_node * gpu_hours * GPU_PRICE:,.0f}",
        "  if only what exceeds the reservation": f"${total.beyond_reservation * gpu_hours * GPU_PRICE:,.0f}",
        "Idle reserved GPU-hours": f"{total.idle * gpu_hours:,.0f}",
        "GPU-hours that borrowers could fill": f"{total.fillable * gpu_hours:,.0f}",
        "  filled": f"{filled:.1%}",
        "  filled and serving": f"{serving:.1%}",
        "Owners' waits": f"{len(waits.minutes):,}",
        "  that ended without a replica": f"{waits.unmet:,}",
        "  mean minutes": f"{np.mean(minutes):.1f}",
        "  p95": f"{np.percentile(minutes, 95, method='inverted_cdf'):.0f}",
        "  longest": f"{max(minutes):.0f}",
        "GPU-hours rented within a guarantee": f"{total.rented_by_owners * gpu_hours:,.0f}",
        "Replicas stopped": f"{stopped.count:,}",
        "  while on-demand was open": f"{stopped.with_on_demand_open:,}",
        "Borrowers' lost replica-minutes": f"{stopped.lost_minutes:,.0f}",
        "  and all that they waited for": f"{total.unserved_beyond_guarantees:,.0f}",
        "Moves": f"{moves(states):,}",
    }
    targets = {
        f"borrowers fill {filled:.1%} of the idle GPU-hours that they had demand for": filled >= 0.9,
        f"{stopped.with_on_demand_open} are stopped while on-demand is open": not stopped.with_on_demand_open,
    }
    return rows, targets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="servegen_clients.csv")
    parser.add_argument("--scenario", choices=SCENARIOS, default="main")
    parser.add_argument("--first-day", type=int, default=8, help="the guarantees come from days 1 to 7")
    parser.add_argument("--days", type=float, default=7)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    args = parser.parse_args()
    try:
        counts = read_counts(args.path)
    except (OSError, ValueError, IndexError) as error:
        parser.error(f"{args.path} is not a table of the minute and each client's requests a second: {error}")
    first, steps = (args.first_day - 1) * STEPS_A_DAY, min(map(len, counts.values()), default=0)
    if not 0 <= first < (end := first + round(args.days * STEPS_A_DAY)) <= steps:
        parser.error(f"--first-day and --days must lie within the {steps / STEPS_A_DAY:g} days of {args.path}")
    sizes, wanted = sizes_for(counts, SCENARIOS[args.scenario]), sum(counts.values())[first:end] * GPUS_A_REPLICA
    reserved = sum(sizes.guaranteed.values()) * GPUS_A_REPLICA
    print(f"{len(counts)} teams want {wanted.mean():.0f} GPUs, and {wanted.max()} at most; {reserved} are reserved")
    rows, targets = {}, {}
    for way in args.ways:
        rows[way], targets[way] = figures(replay(counts, sizes, way, first, end), sizes)
    print(" " * 40, *(f"{way:>10}" for way in rows))
    for measure in rows[args.ways[0]]:
        print(f"{measure:40}", *(f"{column[measure]:>10}" for column in rows.values()))
    for text, met in targets.get(MOVES, {}).items():
        print("ok    " if met else "MISSED", "with moves,", text)
    return not all(targets.get(MOVES, {}).values())


if __name__ == "__main__":
    sys.exit(main())
