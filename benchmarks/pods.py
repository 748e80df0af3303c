"""How fast and how cheaply the planner finds nodes for mixed ordinary pods. Exits 1 if the target is missed."""

import argparse
import gc
import random
import statistics
import sys
import time
from collections import Counter

import highspy

from earmark.files.manifests import Manifests
from earmark.files.what_if import read_pods
from earmark.planner.demand import pod_needs
from earmark.planner.plan import plan
from earmark.planner.snapshot import Snapshots
from tests import builders as b
from tests import referenced
from tests.planner.live_fleet import daemon_set

ZONES = ["us-east-1a", "us-east-1b", "us-east-1c"]
ZONE, HOST = "topology.kubernetes.io/zone", "kubernetes.io/hostname"


def instance_types(rng, count):
    """Families of ten sizes. A family's price is in proportion to size, and varies between families."""
    for family in range(count // 10):
        gib, arch, level = rng.choice([2, 4, 8]), rng.choice(["amd64", "amd64", "arm64"]), rng.uniform(0.9, 1.4)
        for cpu in (2, 4, 8, 16, 32, 48, 64, 96, 128, 192):
            price = round(level * cpu * (0.034 + 0.0042 * gib), 4)
            yield b.sized(
                f"f{family}.{cpu}x", cpu, cpu * gib, price, {"kubernetes.io/arch": arch}, pods=min(250, 15 * cpu)
            )


def a_pod(rng, index, is_plain):
    """A pod of one of 50 apps, each of which has one kind of constraint. The plain mix has the first five kinds."""
    number = rng.randrange(50)
    app, next_app = f"app-{number}", f"app-{number + 1}"
    selector = rng.choice([{"kubernetes.io/arch": "arm64"}, {ZONE: rng.choice(ZONES)}])
    wishes = [{}, {"nodeSelector": selector}, b.spread(app), b.spread(app, HOST, 2), b.apart(app)]
    wishes += [
        b.all_of(b.spread(app), b.spread(app, "kubernetes.io/arch", 2)),
        b.beside(next_app, ZONE),
        b.all_of(b.spread(app), referenced.mounting(f"data-{index}")),
        b.beside(next_app),
        {"extended": {"ephemeral-storage": "2Gi"}},
        b.all_of(b.preferably(b.spread(app)), b.preferably(b.apart(app))),
        b.preferably(b.on_nodes([(ZONE, "In", [ZONES[number % 3]])])),
    ]
    wish = wishes[number % (5 if is_plain else len(wishes))]
    cpu, mebibytes = rng.choice([100, 250, 500, 1000, 1500]), rng.choice([100, 256, 512, 1024, 2048, 4096])
    return b.pod(f"pod-{index}", f"{cpu}m", f"{mebibytes}Mi", labels={"app": app}, **wish), cpu / 1000, mebibytes / 1024


def daemons_and_volumes(pods):
    """Three DaemonSets, and a bound volume for each pod that mounts one. An app's volumes are even across the zones."""
    yield from (daemon_set(f"agent-{number}", cpu="50m", memory="64Mi") for number in range(3))
    volumes_by_app = Counter()
    for pod, _, _ in pods:
        for volume in pod["spec"].get("volumes", ()):
            volumes_by_app[app := pod["metadata"]["labels"]["app"]] += 1
            yield from referenced.bound_claim(volume["name"], {ZONE: [ZONES[volumes_by_app[app] % 3]]})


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
    parser.add_argument("--plain", action="store_true", help="only the constraints that release 0.1.0 modelled")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    types, pods = list(instance_types(rng, args.types)), [a_pod(rng, index, args.plain) for index in range(args.pods)]
    read, times = Manifests(), []
    read.add("synthetic", [*types, b.cluster("east", b.choosing(most=5000, zones=ZONES)), *(each[0] for each in pods)])
    read.add("synthetic", [] if args.plain else list(daemons_and_volumes(pods)))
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
