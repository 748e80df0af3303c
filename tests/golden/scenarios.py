"""Seeded fleets, each planned step by step. A scenario yields a title and a plan for every step."""

import itertools
import random
from datetime import timedelta

from tests import builders as b
from tests.planner import mixed_pods
from tests.planner.planning import Planned
from tests.planner.random_fleets import REGIONS, TYPES, a_fleet

_MOST_STEPS = 8


def _changes(rng, fleet):
    """Three new reservations, and a new size for the last two deployments."""
    deployments = [document for document in fleet if document["kind"] == "ModelDeployment"][-2:]
    resized = [document | {"spec": document["spec"] | {"replicas": rng.randint(0, 6)}} for document in deployments]
    return resized + [b.reservation(f"new{index}", 2, rng.choice(TYPES), rng.choice(REGIONS)) for index in range(3)]


def replicas_what_if(rng):
    yield "from nothing", (planned := Planned(fleet := a_fleet(rng)))
    yield "resized, with new reservations", (planned := planned.then(_changes(rng, fleet), started=True))
    yield "after the blocks' end", planned.then(started=True, now=b.NOW + timedelta(hours=11))


def replicas_live(rng):
    yield "from nothing", (planned := Planned(fleet := a_fleet(rng), live=True))
    changed = planned.then(started=True).then(_changes(rng, fleet), started=True)
    for number, step in enumerate(itertools.islice(changed.until_quiet(), _MOST_STEPS), 1):
        yield f"resized, with new reservations: plan {number}", step


def _pods(rng, *, live):
    pods = list(mixed_pods.some_pods(rng, rng.randint(2, 8)))
    planned = Planned(mixed_pods.TYPES, mixed_pods.CLUSTER, pods, live=live)
    yield "from nothing", planned
    survivors = [pod for pod in planned.bound() if rng.random() < 0.6]
    bought = b.reservation(count=2, of="c5.2xlarge")
    planned = planned.then(survivors, bought, without=["Pod"], started=True)
    for number in range(1, 4):
        yield f"fewer pods, and a new reservation: plan {number}", planned
        planned = planned.then(list(planned.bound()), started=True, now=planned.plan.now + timedelta(minutes=6))


def pods_what_if(rng):
    return _pods(rng, live=False)


def pods_live(rng):
    return _pods(rng, live=True)


SCENARIOS = {
    f"{scenario.__name__}-{seed}".replace("_", "-"): (scenario, seed)
    for scenario in (replicas_what_if, replicas_live, pods_what_if, pods_live)
    for seed in range(8)
}


def _lines(report):
    held = {node["name"]: [] for node in report["nodes"]}
    for replica in report["replicas"]:
        for pod in replica["pods"]:
            held.setdefault(pod["node"], []).append(replica["name"] + "*" * replica["new"])
    for pod in report["pods"]:
        held[pod["node"]].append(pod["name"] + "*")
    for node in report["nodes"]:
        place = node["reservation"] or f"${node['addedHourlyCost']}"
        yield " ".join([f"node {node['name']} ({node['instanceType']}, {place}):", *held[node["name"]]])
    yield from (f"removed {replica['name']}: {replica['reason']}" for replica in report["removed"])
    yield from (f"unplaced {entry['count']} of {entry['name']}: {entry['reason']}" for entry in report["unplaced"])
    for entry in report["reservations"]:
        yield f"reservation {entry['name']}: {entry['used']} used, {entry['idle']} idle, note {entry['note']}"
    yield from (f"warning {warning}" for warning in report["warnings"])


def transcript(scenario, seed):
    """The plans as text that reads well in a diff. A star marks a replica or pod that is new to its node."""
    return "".join(
        f"{title}: ${planned.cost} an hour\n" + "".join(f"  {line}\n" for line in _lines(planned.report))
        for title, planned in scenario(random.Random(seed))
    )
