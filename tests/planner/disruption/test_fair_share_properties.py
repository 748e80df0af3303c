"""Teams that come, grow and shrink on shared reservations, in seeded fleets. `EARMARK_SEEDS` runs more of them."""

import os
import random
from collections import Counter

import pytest

from earmark.planner.output.quotas import quota_statuses
from earmark.planner.refusals import Reason
from earmark.planner.settings import Settings
from tests import builders as b
from tests.planner.disruption.test_fair_shares import moves_until_still, platform, reserved, team
from tests.planner.live_fleet import LiveFleet
from tests.planner.planning import Planned

SEEDS = range(int(os.environ.get("EARMARK_SEEDS", "12")))
TEAMS = "a", "b", "c", "d"


def mixed_fleet(rng):
    """Return a platform, and a function that draws one change of a deployment or a quota."""
    gpus, names = rng.choice([1, 2, 4, 8]), ["bought", "second"][: rng.choice([1, 1, 2])]
    slots = {name: rng.randint(1, 16 // gpus) for name in names}
    machines = b.machine(gpus=gpus, price=gpus), b.machine("tiny", price=rng.choice([0.25, 1]), memory="8Gi")
    pools = (
        b.reserved_first(most=rng.choice([60, 60, sum(slots.values()) + 2])),
        b.pool("tiny", most=rng.choice([2, 40])),
    )
    shapes = {
        (namespace, f"{namespace}-{number}"): {
            "gpus": rng.choice([size for size in (1, 1, 2, 4) if size <= gpus]),
            "memory": rng.choice(["1Gi", "20Gi"]),
            "pods": rng.choice([1] * 7 + [2]),
            "capacity": rng.choice(["Any"] * 7 + ["RequireReserved"]),
            "priority": rng.choice([0, 0, 0, 1]),
        }
        for namespace in TEAMS
        for number in range(2)
    }
    autoscaled = {key for key in shapes if rng.random() < 0.25}

    def quota(name):
        guaranteed = {place: rng.randint(0, count * gpus // 3) for place, count in slots.items()}
        limits = rng.choice([{}, {}, {"gpus": rng.randint(4, 16)}, {"hourlyCost": str(rng.randint(0, 6))}])
        return b.quota(name, guaranteed, lend=rng.random() < 0.75, limits=limits)

    def change():
        if rng.random() < 0.15:
            return quota(rng.choice(TEAMS[:3]))
        (namespace, name), count = rng.choice(list(shapes)), rng.choice([0, 1, 2, 3, 5, 8])
        if (namespace, name) in autoscaled:
            return b.autoscaled(name, least=count, most=10, namespace=namespace, **shapes[namespace, name])
        return b.deployment(name, count, namespace, **shapes[namespace, name])

    reservations = [b.reservation(name, count) for name, count in slots.items()]
    return [machines, b.cluster("east", *pools), reservations, quota("a"), quota("b")], change


def over_limits(plan):
    """How far each team is beyond its limits: on GPUs with its spares, if it has any, and on cost."""
    over = Counter()
    for quota, status in quota_statuses(plan).items():
        over[quota.name, "spares"] = min(status.spare, status.used + status.spare - quota.max_gpus)
        over[quota.name, "cost"] = round(float(status.hourly_cost) - quota.max_hourly_cost, 1)
    return +over


@pytest.mark.parametrize("seed", SEEDS)
def test_a_live_fleet_comes_to_rest_and_no_two_workloads_displace_each_other_in_turn(seed):
    rng = random.Random(seed)
    documents, change = mixed_fleet(rng)
    fleet = LiveFleet(documents, settings=Settings(budget=rng.choice([0.1, 0.5])))
    for _ in range(10):
        before = over_limits(fleet.last) if fleet.last else Counter()
        fleet.apply(document := change())
        for _ in range(6):  # A replica that has used up a day's moves may have more to make on the next.
            fleet.wait(days=1).settle()
            fleet.wait(days=1).plan()
            if not (fleet.last.written or fleet.last.removed):
                break
        else:
            pytest.fail(f"it still removes or adds replicas after {document}")
        over = over_limits(fleet.last)
        assert not any(kind == "spares" for _, kind in over)
        assert document["kind"] == "CapacityQuota" or not over - before


@pytest.mark.parametrize("seed", SEEDS)
def test_planning_a_what_ifs_result_again_changes_nothing(seed):
    documents, change = mixed_fleet(random.Random(seed))
    result = Planned(documents)
    for _ in range(10):
        result = result.then(change()).then()
        assert (result.plan.written, result.plan.removed) == ({}, {})


@pytest.mark.parametrize("seed", SEEDS)
def test_the_shares_of_equal_work_end_within_one_replica_and_nothing_is_stopped(seed):
    rng = random.Random(seed)
    gpus = rng.choice([1, 2, 4, 8])
    size, total = rng.choice([size for size in (1, 1, 2) if size <= gpus]), gpus * rng.randint(1, 16 // gpus)
    fleet, counts = LiveFleet(platform(gpus, total, most=99), settings=Settings(budget=rng.choice([0.1, 1]))), {}
    fleet.plan()
    for name in rng.choices(TEAMS, k=5):
        counts[name] = counts.get(name, 0) + rng.randint(1, 8)
        gone = moves_until_still(fleet.apply(team(name, counts[name], gpus=size)), days=3)
        assert {reason for _, reason in gone} <= {Reason.FAIR_SHARE, Reason.CHEAPER_ELSEWHERE, Reason.MAKING_ROOM}
        shares = reserved(fleet.last)
        renting = [name for name, count in counts.items() if count * size > shares[name]]
        assert all(max(shares.values()) - shares[name] <= size for name in renting)
        assert fleet.last.added_hourly_cost == gpus * max(0, -((total - size * sum(counts.values())) // gpus))
