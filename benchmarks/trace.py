"""Replays a real cluster's arrivals and departures on virtual time, under three placers. Exits 1 if a target is missed.

The trace is Alibaba's 2023 GPU cluster trace (Weng et al., "Beware of Fragmentation", USENIX ATC 2023).
"""

import argparse
import csv
import dataclasses
import heapq
import math
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from benchmarks.chart import line_chart
from earmark.api.kinds import parse
from earmark.api.model_deployment import ModelDeployment
from earmark.files.manifests import Manifests
from earmark.planner.demand.deployments import demand_of
from earmark.planner.disruption.blockers import next_move_at
from earmark.planner.plan import plan
from earmark.planner.settings import Settings
from earmark.planner.snapshot import Snapshots
from earmark.planner.timeline import carried_out
from tests import builders as b

HOUR, DAY = 3600, 86400
# The trace names GPU models, some by code, and no prices. Each is sold here as a family of real machines.
GPUS = {"T4": "t4", "P100": "l4", "G2": "a10g", "A10": "a10g", "V100M16": "l40s", "V100M32": "l40s", "G3": "h100"}
TICK = 15


class Pod(NamedTuple):
    name: str
    start: int
    end: int
    gpus: int
    models: tuple[str, ...]


def read_pods(path, first_day):
    with path.open() as file:
        rows = [each for each in csv.DictReader(file) if each["num_gpu"] != "0"]
    return [
        Pod(
            each["name"],
            start,
            end,
            int(each["num_gpu"]),
            tuple(sorted({GPUS[m] for m in each["gpu_spec"].split("|") if m})),
        )
        for each in rows
        if (start := max(int(each["creation_time"]), first_day * DAY)) < (end := int(each["deletion_time"]))
    ]


def read_machines(path):
    """The cheapest type for each model and number of GPUs."""
    with path.open() as file:
        rows = sorted(csv.DictReader(file), key=lambda each: -float(each["on_demand_usd_per_hour"]))
    sold = (each for each in rows if each["gpu_name"] in GPUS.values())
    return {
        (e["gpu_name"], int(e["gpu_count"])): (e["instance_type"], float(e["on_demand_usd_per_hour"])) for e in sold
    }


def purchases(pods, machines, seconds):
    """Half of each model's mean demand, on 4-GPU machines as far as they go. Pods that take any model count as T4."""
    mean = Counter()
    for each in pods:
        cheapest = min(each.models or ["t4"], key=lambda model: machines[model, 1][1])
        mean[cheapest] += each.gpus * (each.end - each.start) / seconds
    bought = Counter()
    for model, gpus in mean.items():
        bought[model, 4], bought[model, 1] = (
            divmod(round(gpus / 2), 4) if (model, 4) in machines else (0, round(gpus / 2))
        )
    return +bought, mean.total()


def platform(machines, bought, *, blind):
    """A blind placer rents by list price, and a node that happens to match a free open reservation costs nothing."""
    for (model, gpus), (name, price) in machines.items():
        devices = [b.device(count=gpus, attributes={"model": {"string": model}})]
        yield from (b.inference_class(name, gpus, devices=devices), b.instance_type(name, price))
    pool = b.pool if blind else b.reserved_first
    yield b.cluster("east", *(pool(name.replace(".", "-"), name, most=400) for name, _ in machines.values()))
    for key, count in bought.items():
        yield b.reservation(f"{key[0]}-{key[1]}", count, machines[key][0])


def demand(pod, start_seconds):
    """A replica moves only once it serves, and by then its deployment's start time is known."""
    cel = f'device.attributes["gpu.nvidia.com"].model in {list(pod.models)}' if pod.models else "true"
    deployment = parse(ModelDeployment, b.deployment(pod.name, gpus=pod.gpus, cel=cel))
    return dataclasses.replace(demand_of(deployment, what_if=False), start_time=timedelta(seconds=start_seconds))


def most_in_a_day(moves):
    """The most moves of one replica within any 24 hours."""
    times = {}
    for name, time in moves:
        times.setdefault(name, []).append(time)
    counts = (sum(first <= time < first + DAY for time in own) for own in times.values() for first in own)
    return max(counts, default=0)


class Replay:
    def __init__(self, machines, bought, *, blind, settings):
        read = Manifests()
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        read.add(
            "trace",
            [e | ready if e["kind"] == "InferenceCluster" else e for e in platform(machines, bought, blind=blind)],
        )
        assert not read.errors, read.errors
        self.fleet = Snapshots(what_if=False, settings=settings).take(read.objects.values())
        self.blind, self.slots = blind, {machines[key][0]: count for key, count in bought.items()}
        self.reserved_gpus = sum(gpus * count for (_, gpus), count in bought.items())

    def rates(self, result):
        """Added dollars an hour, and reserved GPUs that are idle."""
        cost, idle = 0.0, self.reserved_gpus
        for group in result.groups:
            free = sorted(each[0] for each in group.free.values())
            inside = (
                self.slots.get(group.offering.instance_type, 0) if self.blind else group.reservation_id and len(free)
            )
            cost += group.cost * len(free[inside or 0 :])
            idle -= sum(group.machine.capacity[0] - each for each in free[: inside or 0])
        return cost, idle

    def from_scratch(self, demands):
        return plan(dataclasses.replace(self.fleet, demands=demands), b.NOW).added_hourly_cost

    def run(self, pods, demands, start_seconds, samples):
        events = [(each.start, 1, each.name) for each in pods] + [(each.end, 0, each.name) for each in pods]
        events += [(each, 3, "") for each in samples]
        heapq.heapify(events)
        fleet, present, ready_at, moves = self.fleet, {}, {}, []
        then, rates, cost, idle, sampled = events[0][0], (0, 0), 0.0, 0.0, []
        settle = int(fleet.settings.settling_time.total_seconds())
        while events:
            now = events[0][0]
            cost, idle, then = cost + rates[0] * (now - then) / HOUR, idle + rates[1] * (now - then) / HOUR, now
            kinds = set()
            while events and events[0][0] == now:
                _, kind, name = heapq.heappop(events)
                kinds.add(kind)
                if kind == 1:
                    present[name] = demands[name]
                elif kind == 0:
                    del present[name]
            if kinds != {3}:
                clock = b.NOW + timedelta(seconds=now)
                replicas = [each for each in fleet.replicas if each.deployment in present]
                for each in replicas:
                    if not each.ready and ready_at[each] <= now:
                        each.ready, each.started, each.ready_since = True, True, clock
                fleet = dataclasses.replace(fleet, demands=list(present.values()), replicas=replicas)
                result = plan(fleet, clock, save=2 in kinds)
                assert not result.unplaced, result.unplaced
                for each in result.written:
                    each.created, ready_at[each] = clock, now + start_seconds
                    heapq.heappush(events, (now + start_seconds, 2, ""))
                    heapq.heappush(events, (now + start_seconds + settle, 2, ""))
                    moves += [(each.deployment, now)] if each.move else []
                for time in filter(None, (result.pays_back_at, *map(next_move_at, result.written))):
                    heapq.heappush(events, (math.ceil((time - b.NOW).total_seconds()), 2, ""))
                if 0 in kinds:
                    heapq.heappush(events, (now + TICK, 2, ""))
                fleet, rates = carried_out(result), self.rates(result)
            sampled += [rates[0]] if 3 in kinds else []
        return cost, idle, moves, sampled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with openb_pod_list_gpuspec33.csv and prices-aws.csv")
    parser.add_argument("--first-day", type=int, default=115, help="before it, the trace is nearly empty")
    parser.add_argument("--start-seconds", type=int, default=600, help="for a new replica to serve")
    parser.add_argument("--settle", type=int, default=300)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    trace, prices = args.folder / "openb_pod_list_gpuspec33.csv", args.folder / "prices-aws.csv"
    if not (trace.is_file() and prices.is_file()):
        parser.error(f"{args.folder} is not a folder with {trace.name} and {prices.name}")
    pods, machines = read_pods(trace, args.first_day), read_machines(prices)
    first, last = args.first_day * DAY, max(each.end for each in pods)
    bought, mean = purchases(pods, machines, last - first)
    demands, samples = {each.name: demand(each, args.start_seconds) for each in pods}, range(first + 1, last, 600)
    moving, still = Settings(settling_time=timedelta(seconds=args.settle)), Settings(budget=0)
    placers = {
        "Blind to reservations": Replay(machines, bought, blind=True, settings=still),
        "Reserved first, no moves": Replay(machines, bought, blind=False, settings=still),
        "Earmark": Replay(machines, bought, blind=False, settings=moving),
    }
    ours, days = placers["Earmark"], sum(each.end - each.start for each in pods) / DAY
    print(f"{len(pods)} pods in {(last - first) / DAY:.1f} days; {mean:.1f} GPUs wanted, {ours.reserved_gpus} reserved")
    series = {
        "Lower bound": [ours.from_scratch([demands[p.name] for p in pods if p.start <= t < p.end]) for t in samples]
    }
    print(f"Lower bound: ${sum(series['Lower bound']) * samples.step / HOUR:,.0f} from {len(samples)} samples")
    for name, placer in placers.items():
        cost, idle, moves, series[name] = placer.run(pods, demands, args.start_seconds, samples)
        ratio = sum(series[name]) / sum(series["Lower bound"])
        worst = most_in_a_day(moves)
        print(
            f"{name}: ${cost:,.0f}, {ratio:.3f} times the bound; {idle:,.0f} idle reserved GPU-hours;"
            f" {len(moves)} moves, {len(moves) / days:.2f} a replica-day, at most {worst} of one replica in a day"
        )
    if args.chart:
        per_day = DAY // samples.step
        spent = {
            n: [sum(s[: d * per_day]) * samples.step / HOUR for d in range(len(s) // per_day + 1)]
            for n, s in series.items()
        }
        args.chart.write_text(line_chart("Added cost so far, in dollars", "day", spent))
    return ratio > 1.05 or len(moves) > days or worst > 2


if __name__ == "__main__":
    sys.exit(main())
