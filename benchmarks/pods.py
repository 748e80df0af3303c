"""How fast and how cheaply the planner finds nodes for mixed ordinary pods. Exits 1 if the target is missed."""

import argparse
import gc
import random
import statistics
import sys
import time

import highspy

from earmark.files.manifests import Manifests
from earmark.files.what_if import read_pods
from earmark.planner.demand import pod_needs
from earmark.planner.plan import plan
from earmark.planner.snapshot import Snapshots
from tests import builders as b

ZONES = ["us-east-1a", "us-east-1b", "us-east-1c"]
HOST = "kubernetes.io/hostname"


def instance_types(rng, count):
    """Families of ten sizes. A family's price is in proportion to size, and varies between families."""
    for family in range(count // 10):
        gib, arch, level = rng.choice([2, 4, 8]), rng.choice(["amd64", "amd64", "arm64"]), rng.uniform(0.9, 1.4)
        for cpu in (2, 4, 8, 16, 32, 48, 64, 96, 128, 192):
            price = round(level * cpu * (0.034 + 0.0042 * gib), 4)
            yield b.sized(
                f"f{family}.{cpu}x", cpu, cpu * gib, price, {"kubernetes.io/arch": arch}, pods=min(250, 15 * cpu)
            )


def a_pod(rng, index):
    """A fifth each: plain, selecting, spread over zones, spread over hosts, and apart by host."""
    app = f"app-{rng.randrange(50)}"
    wish = [
        {},
        {
            "nodeSelector": rng.choice(
                [{"kubernetes.io/arch": "arm64"}, {"topology.kubernetes.io/zone": rng.choice(ZONES)}]
            )
        },
        b.spread(app),
        b.spread(app, HOST, 2),
        b.apart(app),
    ][int(app[4:]) % 5]
    cpu, mebibytes = rng.choice([100, 250, 500, 1000, 1500]), rng.choice([100, 256, 512, 1024, 2048, 4096])
    return b.pod(f"pod-{index}", f"{cpu}m", f"{mebibytes}Mi", labels={"app": app}, **wish), cpu / 1000, mebibytes / 1024


def least_cost(types, pods):
    """As if nodes could be rented in part, and pods split at will with no constraint."""
    solver = highspy.Highs()
    solver.silent()
    for total in (sum(each[1] for each in pods), sum(each[2] for each in pods), len(pods)):
        solver.addRow(total, float("inf"), 0, [], [])
    for each in types:
        has = each["spec"]["capacity"]
        solver.addCol(
            float(each["spec"]["price"]),
            0,
            float("inf"),
            3,
            [0, 1, 2],
            [has["cpu"], int(has["memory"][:-2]), has["pods"]],
        )
    solver.run()
    return solver.getObjectiveValue()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pods", type=int, default=10_000)
    parser.add_argument("--types", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    types, pods = list(instance_types(rng, args.types)), [a_pod(rng, each) for each in range(args.pods)]
    read, times = Manifests(), []
    read.add("synthetic", [*types, b.cluster("east", b.choosing(most=5000, zones=ZONES)), *(each[0] for each in pods)])
    for _ in range(args.repeats):
        pod_needs._digest.cache_clear()
        gc.collect()
        gc.disable()
        started = time.perf_counter()
        result = plan(Snapshots(what_if=True).take(read.objects.values(), *read_pods(read)), b.NOW)
        times.append(time.perf_counter() - started)
        gc.enable()
    assert (read.errors, result.unplaced_pods["east"]) == ([], {})
    seconds, cost, groups = statistics.median(times), result.added_hourly_cost, [e for e in result.groups if e.free]
    rate, kinds = len(pods) / seconds, len({each.needs for each in result.nominated["east"]})
    print(
        "ok    " if rate >= 5000 else "MISSED",
        f"{len(pods)} pods of {kinds} kinds in {seconds:.2f} s: {rate:.0f} a second",
    )
    nodes = f"{sum(len(each.free) for each in groups)} nodes in {len(groups)} groups"
    print(f"       ${cost:.0f} an hour for {nodes}: {cost / least_cost(types, pods):.3f} times the lower bound")
    return rate < 5000


if __name__ == "__main__":
    sys.exit(main())
