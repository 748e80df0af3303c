"""Invariants over random fleets. Hypothesis makes the generators' choices, and shrinks a failure to a small fleet."""

import itertools
import random
from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests import builders as b
from tests.planner.hard_rules import faults
from tests.planner.planning import Planned
from tests.planner.random_fleets import REGIONS, TYPES, a_fleet


def assert_settled(planned):
    again = planned.then()
    assert (again.seats, again.nodes, again.unplaced) == (planned.seats, planned.nodes, planned.unplaced)
    assert (again.plan.written, again.plan.removed) == ({}, {})


@given(st.randoms())
@example(random.Random(10349))
@settings(max_examples=120)
def test_a_plan_is_valid_settled_and_blind_to_input_order(rng):
    planned = Planned(fleet := a_fleet(rng))
    assert (planned.errors, list(faults(planned))) == ([], [])
    assert Planned(rng.sample(fleet, len(fleet))).report == planned.report
    assert_settled(planned)


@given(st.randoms())
def test_scaling_keeps_the_plan_valid_and_the_others_still(rng):
    before = Planned(fleet := a_fleet(rng))
    scaled = fleet[-1] | {"spec": fleet[-1]["spec"] | {"replicas": rng.randint(0, 12)}}
    after = before.then(scaled, started=True, save=False)
    assert list(faults(after)) == []
    assert {each.deployment for each in after.plan.removed} <= {scaled["metadata"]["name"]}
    assert all(after.seats.get(key, pods) == pods for key, pods in before.seats.items())
    documents = list(after.given.values())
    saving = Planned(documents)
    assert (list(faults(saving)), Planned(rng.sample(documents, len(documents))).report) == ([], saving.report)
    assert_settled(saving)


@given(st.randoms())
def test_moves_by_choice_lose_no_replica_save_money_and_end(rng):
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


@given(st.randoms())
@example(random.Random(7339))
@example(random.Random(7425))
def test_any_change_settles_in_one_plan(rng):
    before = Planned(a_fleet(rng))
    others = a_fleet(rng)
    assert_settled(before.then(rng.sample(others, len(others) // 3)))


@given(st.randoms())
def test_small_fleets_cost_exactly_the_least(rng):
    """Against trying every number of nodes of each machine."""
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
