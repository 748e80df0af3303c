"""How fast and how cheaply the planner places a large fleet. Exits 1 if a target is missed."""

import argparse
import gc
import resource
import statistics
import sys
import time

from benchmarks.synthetic import Synthetic
from earmark.files.manifests import Manifests
from earmark.planner.output import manifests
from earmark.planner.plan import plan
from earmark.planner.snapshot import Snapshots
from tests.builders import NOW


def timed(snapshots, read, *, save=True):
    """From parsed objects to a plan, as `solveSeconds` measures it."""
    gc.collect()
    gc.disable()
    started = time.perf_counter()
    result = plan(snapshots.take(read.objects.values()), NOW, save=save)
    seconds = time.perf_counter() - started
    gc.enable()
    assert not read.errors, read.errors
    assert not result.unplaced, result.unplaced
    return result, seconds


def from_empty(fleet, repeats):
    read = Manifests()
    read.add("synthetic", list(fleet.manifests()))
    runs = [timed(Snapshots(what_if=True), read) for _ in range(repeats)]
    return read, runs[0][0], statistics.median(seconds for _, seconds in runs)


def after_one_change(fleet, read, first, repeats):
    """As the controller plans: it has seen every object before but the one that changed, and saves on a timer."""
    read.add("planned", [manifests.node_group(each) for each in first.groups])
    for each in first.replicas:
        read.add("planned", manifests.model_replica(first, each))
    snapshots, times = Snapshots(what_if=True), []
    timed(snapshots, read)
    for index in range(repeats):
        read.add("scaled", fleet.deployment(index, more=3))
        result, seconds = timed(snapshots, read, save=False)
        assert (len(result.written), result.removed) == (3, {})
        read.add("restored", fleet.deployment(index))
        times.append(seconds)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--clusters", type=int, default=100, help="with 100 replicas each")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    *_, tenth = from_empty(Synthetic(args.seed, max(1, args.clusters // 10)), args.repeats)
    fleet = Synthetic(args.seed, args.clusters)
    read, result, whole = from_empty(fleet, args.repeats)
    again = after_one_change(fleet, read, result, 3 * args.repeats)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    replicas, ratio = len(result.replicas), result.added_hourly_cost / fleet.least_cost()
    figures = [
        (f"{replicas} replicas in {whole:.2f} s: {replicas / whole:.0f} a second", replicas / whole >= 5000),
        (f"${result.added_hourly_cost:.0f} an hour: {ratio:.4f} times the lower bound", ratio <= 1.02),
        (f"{whole / tenth:.1f} times as long as a tenth of the fleet ({tenth:.2f} s)", whole <= 15 * tenth),
        (f"one change re-planned in {again * 1000:.0f} ms: {again / whole:.3f} of the whole", again <= whole / 10),
        (f"peak memory {peak:.0f} MiB", peak < 1000),
    ]
    for text, met in figures:
        print("ok    " if met else "MISSED", text)
    return not all(met for _, met in figures)


if __name__ == "__main__":
    sys.exit(main())
