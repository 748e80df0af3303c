"""Invariants over seeded random fleets that use every feature at once, with too little capacity as often as not."""

import itertools
import random
from collections import Counter

import pytest

from tests import builders as b
from tests.planner.hard_rules import faults
from tests.planner.planning import Planned

MACHINES = [
    b.machine("one", 1, price=1, spotPrice="0.4"),
    b.machine("four", 4, price=5, memory="48Gi", capacity={"cpu": 32}),
    b.machine("eight", 8, price=7, memory="80Gi", capacity={"cpu": 96}),
    b.inference_class("unpriced", 2),
]
TYPES, REGIONS, TEAMS = ["one", "four", "eight", "unpriced"], ["us-east-1", "eu-west-1"], ["red", "blue"]
TAINTS = [{"key": "special", "effect": "NoExecute"}]


def sometimes(rng, chance, **fields):
    return fields if rng.random() < chance else {}


def a_reservation(rng, name):
    count = rng.randint(1, 5)
    options = (
        sometimes(rng, 0.3, block=True, endTime=b.stamp(minutes=rng.choice([60, 600, 600])))
        | sometimes(rng, 0.25, namespaces=[rng.choice(TEAMS)])
        | sometimes(rng, 0.1, state=rng.choice(["Scheduled", "Expired"]))
        | sometimes(rng, 0.2, available=rng.randint(0, count), used=0)
    )
    return b.reservation(name, count, rng.choice(TYPES), rng.choice(REGIONS), **options)


def a_pool(rng, name, bought):
    most = rng.choice([1, 2, 3, 6, 50])
    size = {"most": None, "nodeCount": rng.randint(0, 3)} if rng.random() < 0.2 else {"most": most}
    size |= sometimes(rng, 0.25 if size["most"] else 0, minNodeCount=rng.randint(1, min(most, 3))) | sometimes(
        rng, 0.1, taints=TAINTS
    )
    if bought and rng.random() < 0.2:
        chosen = rng.choice(bought)
        return b.strict(chosen["metadata"]["name"], name, chosen["status"]["instanceType"], **size)
    types = rng.choice([["on-demand"], ["reserved"], ["reserved", "on-demand"], ["reserved", "on-demand", "spot"]])
    terms = {"reservationSelectorTerms": [{"tags": {"purpose": "*"}}]} if "reserved" in types else {}
    return b.pool(name, rng.choice(TYPES), capacityTypes=types, **terms, **size)


def an_engine(rng, name):
    options = sometimes(rng, 0.15, pods=rng.randint(2, 3)) | sometimes(rng, 0.15, copies=rng.randint(2, 3))
    options |= sometimes(rng, 0.3, resources={"cpu": rng.choice([4, 12, 20])})
    return b.engine(
        name, gpus=rng.choice([1, 1, 1, 2, 3, 4, 8]), memory=rng.choice(["1Gi", "1Gi", "40Gi", "80Gi"]), **options
    )


def a_deployment(rng, name):
    options = (
        sometimes(rng, 0.3, capacity=rng.choice(["RequireOnDemand", "RequireReserved"]))
        | sometimes(rng, 0.05, reservation="r0")
        | sometimes(rng, 0.2, minClusters=rng.randint(2, 3))
        | sometimes(rng, 0.4, priority=rng.randint(-1, 2))
        | sometimes(rng, 0.2, on={"region": rng.choice(REGIONS)})
        | sometimes(rng, 0.3, spec={"tolerations": [{"operator": "Exists"}]})
    )
    engines = [an_engine(rng, f"e{index}") for index in range(rng.choice([1, 1, 1, 1, 2]))]
    return b.deployment(name, rng.choice([0, 1, 2, 3, 5, 9, 30]), rng.choice(TEAMS), engines, **options)


def a_fleet(rng):
    bought = [a_reservation(rng, f"r{index}") for index in range(rng.randint(0, 8))]
    clusters = []
    for index in range(rng.randint(1, 4)):
        pools, region = [a_pool(rng, f"p{each}", bought) for each in range(rng.randint(1, 4))], rng.choice(REGIONS)
        clusters.append(
            b.cluster(
                f"c{index}", *pools, region=region, labels={"region": region}, **sometimes(rng, 0.1, taints=TAINTS)
            )
        )
    return [
        *b.flattened(MACHINES),
        *bought,
        *clusters,
        *(a_deployment(rng, f"d{index}") for index in range(rng.randint(1, 10))),
    ]


def assert_settled(planned):
    again = planned.then()
    assert (again.seats, again.nodes, again.unplaced) == (planned.seats, planned.nodes, planned.unplaced)
    assert (again.plan.written, again.plan.removed) == ({}, {})


@pytest.mark.parametrize("seed", [*range(120), 10349])
def test_a_plan_is_valid_settled_and_blind_to_input_order(seed):
    rng = random.Random(seed)
    planned = Planned(fleet := a_fleet(rng))
    assert (planned.errors, list(faults(planned))) == ([], [])
    assert Planned(rng.sample(fleet, len(fleet))).report == planned.report
    assert_settled(planned)


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_scaling_keeps_the_plan_valid_and_the_others_still(seed):
    rng = random.Random(seed)
    before = Planned(fleet := a_fleet(rng))
    scaled = fleet[-1] | {"spec": fleet[-1]["spec"] | {"replicas": rng.randint(0, 12)}}
    after = before.then(scaled, started=True, save=False)
    assert list(faults(after)) == []
    assert {each.deployment for each in after.plan.removed} <= {scaled["metadata"]["name"]}
    assert all(after.seats.get(key, pods) == pods for key, pods in before.seats.items())
    given = list(after.given.values())
    saving = Planned(given)
    assert (list(faults(saving)), Planned(rng.sample(given, len(given))).report) == ([], saving.report)
    assert_settled(saving)


@pytest.mark.parametrize("seed", range(3000, 3060))
def test_moves_by_choice_lose_no_replica_save_money_and_end(seed):
    rng = random.Random(seed)
    fleet = [each for each in a_fleet(rng) if "endTime" not in each.get("status", {})]
    for each in (each for each in fleet if each["kind"] == "ModelDeployment"):
        each["spec"]["template"]["spec"]["engines"] = [b.engine(gpus=rng.choice([1, 1, 2, 4, 8]))]
    fleet.append(b.instance_type("unpriced", 3))
    scaled = [
        d | {"spec": d["spec"] | {"replicas": d["spec"]["replicas"] // 2}}
        for d in fleet[-3:]
        if "replicas" in d["spec"]
    ]
    bought = [b.reservation(f"new{index}", 2, rng.choice(TYPES), rng.choice(REGIONS)) for index in range(3)]
    *_, before = Planned(fleet, live=True).then(started=True).then(scaled, bought, save=False).until_quiet(save=False)
    serving = Counter(each.deployment for each in before.plan.replicas)
    for step in before.until_quiet():
        assert Counter(each.deployment for each in step.plan.replicas if each.ready) >= serving
        assert not [each for each in faults(step) if "overdrawn" in each or "overcommitted" in each]
    assert list(faults(step)) == []
    assert step.cost <= before.cost or step.unplaced != before.unplaced


@pytest.mark.parametrize("seed", [*range(2000, 2060), 7339, 7425])
def test_any_change_settles_in_one_plan(seed):
    rng = random.Random(seed)
    before = Planned(a_fleet(rng))
    others = a_fleet(rng)
    assert_settled(before.then(rng.sample(others, len(others) // 3)))


@pytest.mark.parametrize("seed", range(40))
def test_small_fleets_cost_exactly_the_least(seed):
    """Against trying every number of nodes of each machine."""
    rng = random.Random(seed)
    prices = {gpus: round(gpus * rng.uniform(0.7, 1.3), 2) for gpus in (1, 2, 4, 8)}
    slots, sizes = rng.randint(0, 2), sorted(rng.choices([1, 1, 2, 4, 8], k=rng.randint(1, 6)), reverse=True)

    def fits(counts):
        free = [gpus for gpus, count in zip(prices, counts, strict=True) for _ in range(count)] + [4] * slots
        for size in sizes:
            if not (room := min((each for each in free if each >= size), default=0)):
                return False
            free[free.index(room)] -= size
        return True

    choices = filter(fits, itertools.product(range(7), repeat=4))
    least = min(sum(count * price for count, price in zip(counts, prices.values(), strict=True)) for counts in choices)
    planned = Planned(
        [b.machine(f"m{gpus}", gpus, price) for gpus, price in prices.items()],
        b.cluster("east", *(b.reserved_first(f"m{gpus}") for gpus in prices)),
        b.reservation(count=slots, of="m4"),
        [b.deployment(f"d{index}", gpus=size) for index, size in enumerate(sizes)],
    )
    assert (planned.unplaced, planned.cost) == ({}, pytest.approx(least))
