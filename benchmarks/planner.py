"""How fast and how cheaply the planner places small, large and very large fleets. Exits 1 if a target is missed."""

import argparse
import dataclasses
import gc
import multiprocessing
import resource
import statistics
import sys
import time

from benchmarks.gangs import SmallFleet
from benchmarks.quota_fleets import Divided
from benchmarks.synthetic import Synthetic
from earmark.files.manifests import Manifests
from earmark.planner.output import manifests
from earmark.planner.plan import plan
from earmark.planner.settings import Settings
from earmark.planner.snapshot import Snapshots
from earmark.planner.timeline import Playback, carried_out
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


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def speed_and_cost(fleet, result, seconds):
    replicas, ratio = len(result.replicas), result.added_hourly_cost / fleet.least_cost()
    yield f"{replicas} replicas in {seconds:.2f} s: {replicas / seconds:.0f} a second", replicas / seconds >= 5000
    yield f"${result.added_hourly_cost:.0f} an hour: {ratio:.4f} times the lower bound", ratio <= 1.02


def plain(args):
    """Yield the figures of a fleet whose replicas have one engine, and whose gangs take whole nodes."""
    *_, tenth = from_empty(Synthetic(args.seed, max(1, args.clusters // 10)), args.repeats)
    fleet = Synthetic(args.seed, args.clusters)
    read, result, whole = from_empty(fleet, args.repeats)
    again = after_one_change(fleet, read, result, 3 * args.repeats)
    peak = peak_mib()
    yield from speed_and_cost(fleet, result, whole)
    yield f"{whole / tenth:.1f} times as long as a tenth of the fleet ({tenth:.2f} s)", whole <= 15 * tenth
    yield f"one change re-planned in {again * 1000:.0f} ms: {again / whole:.3f} of the whole", again <= whole / 10
    yield f"peak memory {peak:.0f} MiB", peak < 1000


def mixed(args):
    """Yield the figures of a fleet that also has gangs of small pods, and replicas of two engines."""
    fleet = Synthetic(args.seed, args.clusters, mixed=True)
    for text, met in speed_and_cost(fleet, *from_empty(fleet, args.repeats)[1:]):
        yield f"with gangs and two engines, {text}", met


def cpu_timed(repeats, work):
    """Return what some work gives, and the median of its CPU seconds."""
    times = []
    for _ in range(repeats):
        gc.collect()
        gc.disable()
        started = time.process_time()
        result = work()
        times.append(time.process_time() - started)
        gc.enable()
    return result, statistics.median(times)


def running(result):
    """Return the live snapshot of a what-if's fleet, with every replica serving."""
    fleet = carried_out(result)
    replicas = [dataclasses.replace(replica, ready=True, started=True, has_served=True) for replica in fleet.replicas]
    return dataclasses.replace(fleet, replicas=replicas, settings=Settings(), to_the_end=False)


def three_plans(fleet, documents, repeats):
    """Time the plan from empty, the next one, and the one after the quiet teams have asked for their guarantees."""
    read = Manifests()
    read.add("synthetic", documents)
    assert not read.errors, read.errors
    first = cpu_timed(repeats, lambda: plan(Snapshots(what_if=True).take(read.objects.values()), NOW))
    playback = Playback(running(first[0]), NOW)
    playback.go_to(NOW, save=False)
    again = cpu_timed(repeats, lambda: plan(playback.snapshot, NOW, save=False))
    playback.scale({(team, "model"): gpus for team, (_, gpus) in fleet.quiet.items()})
    return first, again, cpu_timed(repeats, lambda: plan(playback.snapshot, NOW, save=False))


def quotas(args):
    """Yield the CPU time of both fleets under quotas, beside that of the same teams without any."""
    for title, is_mixed in (("plain", False), ("mixed", True)):
        fleet = Divided(args.seed, args.clusters, is_mixed)
        documents, title = list(fleet.manifests()), f"{title}, {len(fleet.quotas)} quotas"
        without = [seconds for _, seconds in three_plans(fleet, documents, args.repeats)]
        plans, times = zip(*three_plans(fleet, documents + fleet.quotas, args.repeats), strict=True)
        took = [
            f"{ours:.2f} s, {ours / base:.2f} times that without" for ours, base in zip(times, without, strict=True)
        ]
        first, again, taking_back = plans
        placed, refused = len(first.replicas), sum(unplaced.replicas for unplaced in first.unplaced.values())
        assert not fleet.over_gpu_limits(first.replicas)
        rate = placed / times[0]
        yield f"{title}: {placed} replicas placed and {refused} refused in {took[0]}: {rate:.0f} a second", rate >= 5000
        changes = len(again.written) + len(again.removed)
        yield f"{title}: planned again with {changes} changes in {took[1]}", not changes
        victims = sum(len(group.evictions) for group in taking_back.groups)
        text = f"{len(fleet.quiet)} owners take back from {victims} borrowers in {took[2]}"
        yield f"{title}: {text}", victims > 0 and placed / times[2] >= 5000


def exact(args):
    """Yield how small fleets with gangs and two engines compare with their exact optimum."""
    fewer, dearer, worst, first = [], [], 1.0, (args.seed - 1) * args.fleets
    for seed in range(first, first + args.fleets):
        fleet = SmallFleet(seed)
        planned, optimum = fleet.planned(), fleet.optimum()
        assert planned.placed <= optimum.placed, f"the exact solve is wrong on fleet {seed}"
        if planned.placed < optimum.placed:
            fewer.append(seed)
            continue
        assert planned.cost >= optimum.cost - 0.01, f"the exact solve is wrong on fleet {seed}"
        worst = max(worst, ratio := max(planned.cost, 0.01) / max(optimum.cost, 0.01))
        if ratio > 1.02:
            dearer.append(seed)
    yield f"{len(fewer)} of {args.fleets} small fleets place fewer replicas than fit {fewer or ''}", not fewer
    yield f"{len(dearer)} cost over 2% more than the optimum, at worst {worst:.4f} times {dearer or ''}", not dearer


def measured(seed, clusters, is_mixed, repeats):
    """Return the seconds that a fleet takes from empty, and the peak memory of the process after its first plan."""
    fleet = Synthetic(seed, clusters, is_mixed)
    first = from_empty(fleet, 1)[-1]
    peak = peak_mib()
    return statistics.median([first, *(from_empty(fleet, 1)[-1] for _ in range(repeats - 1))]), peak


def tenfold(args):
    """Yield how time and memory grow with ten times the fleet. Each size is planned in a new process."""
    # A process that this one forked or spawned would inherit its peak memory.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        for is_mixed, title in ((False, "ten times the fleet"), (True, "with gangs and two engines, ten times")):
            seconds, peak = pool.apply(measured, (args.seed, args.clusters, is_mixed, args.repeats))
            longer, higher = pool.apply(measured, (args.seed, 10 * args.clusters, is_mixed, 1))
            yield f"{title}: {longer:.1f} s, {longer / seconds:.1f} times {seconds:.2f} s", longer <= 15 * seconds
            yield f"{title}: {higher:.0f} MiB, {higher / peak:.1f} times {peak:.0f} MiB", higher <= 15 * peak


PARTS = {part.__name__: part for part in (plain, mixed, quotas, exact, tenfold)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--clusters", type=int, default=100, help="with 100 replicas each")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--fleets", type=int, default=150, help="small ones, to compare with an exact solve")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    missed = False
    for name in args.only:
        for text, met in PARTS[name](args):
            print("ok    " if met else "MISSED", text.strip(), flush=True)
            missed |= not met
    return missed


if __name__ == "__main__":
    sys.exit(main())
