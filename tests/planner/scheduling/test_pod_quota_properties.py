"""What holds for ordinary pods under any quotas. Totals are counted here, and not taken from the planner."""

import math
import random
from collections import Counter

import pytest

from tests import builders as b
from tests.planner.live_fleet import LiveFleet
from tests.planner.planning import Planned
from tests.planner.team_pods import jobs

SEEDS = range(40)
TEAMS = ["a", "b", "c", "d"]
GPUS = {"big": 8, "half": 4, "small": 1}
SLACK = 1e-6


class Scenario:
    """Four teams with random quotas and pods. Every GPU costs a dollar an hour, so a pod's rent is its GPUs."""

    def __init__(self, seed, *, has_cpu_pods=False):
        rng = self.rng = random.Random(seed)
        self.slots, self.has_cpu_pods, self.made = rng.randint(1, 4), has_cpu_pods, 0
        pools = [b.reserved_first("big", most=200), *(b.pool(name, most=200) for name in GPUS if name != "big")]
        machines = [b.machine(name, gpus, price=gpus) for name, gpus in GPUS.items()]
        if has_cpu_pods:
            machines += [b.sized("little", 2, 8, price=0.1), b.sized("large", 16, 64, price=0.7)]
            types = {"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["little", "large"]}
            pools.append(b.choosing(requirements=[types]))
        self.platform = [machines, b.cluster("east", *pools), b.reservation(count=self.slots, of="big")]
        self.quotas, unpromised = [], 8 * self.slots
        for team in rng.sample(TEAMS, rng.randint(1, 4)):
            limits = {"gpus": rng.randint(0, 24)} if rng.random() < 0.5 else {}
            limits |= {"hourlyCost": rng.choice(["0", "0.25", "1", "4.5", "9"])} if rng.random() < 0.5 else {}
            guarantee = min(unpromised, rng.choice([0, 0, 3, 8, 12]))
            unpromised -= guarantee
            spec = {"limits": limits, "lend": rng.random() < 0.6, "maxPriority": rng.choice([0, 5, 100])}
            self.quotas.append(b.quota(team, {"bought": guarantee}, **spec))
        if rng.random() < 0.3:
            limits = {"gpus": rng.randint(8, 40), "hourlyCost": "12"}
            self.quotas.append(b.quota("whole-department", namespaces=TEAMS[:3], limits=limits))

    def some_pods(self):
        rng, pods = self.rng, []
        for _ in range(rng.randint(1, 7)):
            self.made += 1
            team, name, priority = rng.choice(TEAMS), f"job{self.made}", rng.choice([-10, 0, 0, 10])
            if self.has_cpu_pods and rng.random() < 0.4:
                pods += b.pods(rng.randint(1, 9), name, cpu=rng.choice(["300m", "900m", 3]), namespace=team)
            else:
                gpus, rents = rng.choice([1, 1, 2, 4, 8]), rng.random() < 0.7
                pods += jobs(rng.randint(1, 6), gpus, team, name, rents=rents, priority=priority)
        return pods


def gpus_of(pod):
    return dict(pod.needs.shape.resources).get("nvidia.com/gpu", 0) // 1000


def victims_of(plan):
    return {eviction.name for group in plan.groups for eviction in group.evictions}


class Totals:
    """What each namespace holds in a plan."""

    def __init__(self, scenario, plan):
        self.quotas, self.gpus, self.rent, self.reserved = scenario.quotas, Counter(), Counter(), Counter()
        leaving = {*plan.evicted.get("east", ()), *plan.nominated["east"]}
        for node in plan.nodes:
            held = Counter()
            for pod in node.pods:
                if pod not in leaving or pod.node_name != node.node_name:
                    held[pod.namespace] += gpus_of(pod)
            self.gpus.update(held)
            if node.reservation:
                self.reserved.update(held)
            elif held:
                self.rent.update(held if any(held.values()) else dict.fromkeys(held, node.group.cost / len(held)))
        self.idle = 8 * scenario.slots - self.reserved.total()

    def excess(self, quota, field, more=0):
        spec, used = quota["spec"], self.gpus if field == "gpus" else self.rent
        return sum(used[name] for name in spec["namespaces"]) + more - float(spec["limits"].get(field, math.inf))

    def allows(self, namespace, field, more):
        quotas = (quota for quota in self.quotas if namespace in quota["spec"]["namespaces"])
        return all(self.excess(quota, field, more) <= SLACK for quota in quotas)

    def unused(self, namespace):
        own = (quota["spec"] for quota in self.quotas if quota["metadata"]["name"] == namespace)
        return max(0, sum(one["gpus"] for spec in own for one in spec.get("guaranteed", ())) - self.reserved[namespace])

    def kept_from(self, namespace):
        keeping = (quota["metadata"]["name"] for quota in self.quotas if not quota["spec"].get("lend", True))
        return sum(self.unused(name) for name in keeping if name != namespace)


def assert_within_limits(scenario, plan):
    totals = Totals(scenario, plan)
    for quota in scenario.quotas:
        assert max(totals.excess(quota, "gpus"), totals.excess(quota, "hourlyCost")) <= SLACK, quota


def assert_none_refused_that_is_allowed(scenario, plan):
    totals = Totals(scenario, plan)
    most_free = max((node.free[0] for node in plan.nodes if node.reservation), default=0)
    most_free = 8 if sum(bool(node.reservation) for node in plan.nodes) < scenario.slots else most_free
    for pod in plan.unschedulable["east"]:
        gpus, namespace = gpus_of(pod), pod.namespace
        if not gpus:
            assert not totals.allows(
                namespace, "hourlyCost", 0.7 if dict(pod.needs.shape.resources)["cpu"] > 2000 else 0.1
            ), pod.name
        elif totals.allows(namespace, "gpus", gpus):
            may_rent = pod.needs.constraints.terms == ((),)
            assert not (may_rent and totals.allows(namespace, "hourlyCost", gpus)), pod.name
            may_borrow = max(totals.unused(namespace), totals.idle - totals.kept_from(namespace))
            assert gpus > min(most_free, may_borrow), pod.name


@pytest.mark.parametrize("seed", SEEDS)
def test_a_what_if_places_all_that_is_allowed_and_no_more(seed):
    scenario = Scenario(seed, has_cpu_pods=seed % 2)
    first = Planned(scenario.platform, scenario.quotas, scenario.some_pods())
    assert first.errors == []
    assert_within_limits(scenario, first.plan)
    assert_none_refused_that_is_allowed(scenario, first.plan)
    totals = Totals(scenario, first.plan)
    assert totals.idle >= totals.kept_from(None), "GPUs that are not lent were taken"
    again = first.then(list(first.bound()), started=True)
    assert_within_limits(scenario, again.plan)
    if again.cost > first.cost - SLACK:  # With or without quotas, running pods get a longer search for savings.
        assert (again.nodes.keys(), again.report["pods"], again.unplaced) == (first.nodes.keys(), [], first.unplaced)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_live_fleet_keeps_to_the_limits_as_pods_arrive_and_move(seed):
    scenario = Scenario(seed, has_cpu_pods=seed % 2)
    fleet = LiveFleet(scenario.platform, scenario.quotas)
    for _ in range(3):
        first = fleet.apply(scenario.some_pods()).plan(save=False)
        assert_within_limits(scenario, fleet.last)
        victims, again = victims_of(fleet.last), fleet.plan(save=False)
        assert (again["nodes"], again["pods"], victims_of(fleet.last)) == (first["nodes"], first["pods"], victims)
        if scenario.rng.random() < 0.5:
            fleet.settle()
            assert_within_limits(scenario, fleet.last)
    fleet.settle()
    assert_within_limits(scenario, fleet.last)
    assert_none_refused_that_is_allowed(scenario, fleet.last)
