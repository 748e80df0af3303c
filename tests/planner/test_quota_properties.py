"""Invariants of quotas over generated fleets. The checks read a plan's report, and share no code with the planner."""

import random
from collections import Counter

import pytest

from tests import builders as b
from tests.planner.hard_rules import faults
from tests.planner.live_fleet import LiveFleet, gpu_pods
from tests.planner.planning import Planned
from tests.planner.random_fleets import TEAMS, a_fleet, sometimes
from tests.planner.test_properties import assert_settled

SEEDS = [*range(20), 39, 103, 107, 269, 347, 1043]
LENDERS = ["a", "b", "c", "d"]


def holdings(result, replaced=()):
    """Each namespace's GPUs in all, its share of rented nodes, and its GPUs in each reservation."""
    nodes, held = {node["name"]: node for node in result["nodes"]}, Counter()
    replicas = (each for each in result["replicas"] if each["name"] not in replaced)
    of_replicas = [pod | {"namespace": each["namespace"]} for each in replicas for pod in each["pods"]]
    for pod in (*of_replicas, *result["pods"], *result["runningPods"]):
        node, team = nodes[pod["node"]], pod["namespace"]
        held[team, "gpus"] += pod["gpus"]
        held[team, node["reservation"]] += pod["gpus"]
        price = 1e9 if node["addedHourlyCost"] is None else node["addedHourlyCost"]
        held[team, "hourlyCost"] += price * pod["gpus"] / node["gpus"]
    return held


def exceeded(quotas, held):
    return [
        (quota["metadata"]["name"], field)
        for quota in quotas
        for field, limit in quota["spec"].get("limits", {}).items()
        if sum(held[team, field] for team in quota["spec"]["namespaces"]) > float(limit) + 1e-6
    ]


def a_quota(rng, team, guaranteed, chance_of_limits):
    limits = sometimes(rng, chance_of_limits, gpus=rng.choice([0, 4, 8, 12, 24]))
    limits |= sometimes(rng, chance_of_limits, hourlyCost=rng.choice(["0", "2.5", "8", "20"]))
    options = sometimes(rng, 0.25, lend=False) | sometimes(rng, 0.3, maxPriority=rng.randint(-1, 1))
    return b.quota(team, guaranteed, limits=limits, **options)


def with_preemption(rng, deployment):
    placement = deployment["spec"]["template"]["spec"]["placement"]
    placement |= sometimes(rng, 0.3, preemptionPolicy="PreemptLowerPriority")
    return deployment


def any_fleet(rng):
    """A fleet with every feature, and quotas that need not make sense."""
    fleet = [with_preemption(rng, each) if each["kind"] == "ModelDeployment" else each for each in a_fleet(rng)]
    bought = [each["metadata"]["name"] for each in fleet if each["kind"] == "CapacityReservation"]
    quotas = [
        a_quota(rng, team, {name: rng.choice([1, 2, 4, 8, 16]) for name in bought if rng.random() < 0.5}, 0.4)
        for team in TEAMS
    ]
    if rng.random() < 0.2:
        quotas.append(b.quota("both", namespaces=TEAMS, limits={"gpus": rng.choice([8, 30])}))
    return fleet, quotas


@pytest.mark.parametrize("seed", SEEDS)
def test_no_limit_is_exceeded_and_planning_again_changes_nothing(seed):
    fleet, quotas = any_fleet(rng := random.Random(seed))
    planned = Planned(fleet, quotas)
    assert (planned.errors, list(faults(planned)), exceeded(quotas, holdings(planned.report))) == ([], [], [])
    assert Planned(rng.sample(fleet + quotas, len(fleet + quotas))).report == planned.report
    assert_settled(planned)
    scaled = [
        each | {"spec": each["spec"] | {"replicas": rng.randint(0, 12)}}
        for each in fleet
        if each["kind"] == "ModelDeployment" and rng.random() < 0.5
    ]
    after = planned.then(scaled, started=True)
    assert (list(faults(after)), exceeded(quotas, holdings(after.report))) == ([], [])
    assert_settled(after)


@pytest.mark.parametrize("seed", SEEDS)
def test_quotas_made_over_a_running_fleet_settle_in_one_plan(seed):
    fleet, quotas = any_fleet(random.Random(seed))
    assert_settled(Planned(fleet).then(quotas, started=True))


class Lending:
    """One reservation of eight-GPU nodes, teams whose guarantees fit it, and on-demand nodes that may run out."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.slots, self.rentable = rng.randint(1, 4), rng.choice([0, 1, 2, 100, 100])
        left, self.quotas, self.guaranteed = 8 * self.slots, [], Counter()
        for team in LENDERS[: rng.randint(1, 4)]:
            gpus = self.guaranteed[team] = min(left, rng.choice([0, 2, 4, 8, 8, 16]))
            self.quotas.append(a_quota(rng, team, {"bought": gpus}, 0.15))
            left -= gpus
        self.models = {
            f"m{number}": {"namespace": rng.choice(LENDERS), "gpus": rng.choice([1, 1, 2, 4, 8])}
            | sometimes(rng, 0.1, pods=2)
            | sometimes(rng, 0.3, capacity="RequireReserved")
            | sometimes(rng, 0.5, priority=rng.randint(-1, 2))
            | sometimes(rng, 0.2, preemptionPolicy="PreemptLowerPriority")
            for number in range(rng.randint(2, 7))
        }
        self.counts, self.marked = {}, {name for name in self.models if rng.random() < 0.15}
        pools = b.pool("kept", "small", capacityTypes=["reserved"], reservationSelectorTerms=[{"name": "bought"}])
        rented = [b.pool("rented", "small", most=self.rentable)] if self.rentable else []
        self.has_one_pool = rng.random() < 0.3
        pools = [b.reserved_first(most=self.slots + self.rentable)] if self.has_one_pool else [pools, *rented]
        supply = b.machine(gpus=8, price=8), b.cluster("east", *pools), b.reservation(count=self.slots)
        never_rent = {"nodeSelector": {"karpenter.sh/capacity-type": "reserved"}}
        batch = gpu_pods(rng.choice([0, 0, 3, 10]), rng.choice([1, 2]), namespace="batch", priority=-10, **never_rent)
        self.live = LiveFleet(supply, self.quotas, batch)

    def gpus(self, name):
        return self.models[name]["gpus"] * self.models[name].get("pods", 1)

    def scale(self):
        for name in self.rng.sample(sorted(self.models), self.rng.randint(1, len(self.models))):
            self.counts[name] = self.rng.randint(0, max(2, 12 // self.gpus(name)))
            document = b.deployment(name, self.counts[name], **self.models[name])
            document["metadata"]["annotations"] = {"karpenter.sh/do-not-disrupt": "true"} if name in self.marked else {}
            self.live.apply(document)
        if self.rng.random() < 0.3:
            name, options = f"job{len(self.live.all('Pod'))}", {"priority": self.rng.choice([-1, 0, 1])}
            self.live.apply(gpu_pods(2, self.rng.choice([1, 4]), name, namespace=self.rng.choice(LENDERS), **options))

    def steps(self):
        """Plan and carry out until the fleet has been still for longer than any deadline."""
        still, was_slow = 0, False
        for _ in range(120):
            ready = [each["metadata"] for each in self.live.all("ModelReplica") if "status" in each]
            replaced = {each["annotations"].get("earmark.dev/replaces") for each in ready}
            serving = Counter(
                each["labels"]["modelplane.ai/deployment"] for each in ready if each["name"] not in replaced
            )
            result = self.live.plan(save=self.rng.random() < 0.7 or still > 0)
            yield serving, result
            last = self.live.last
            is_busy = last.written or last.removed or result["pods"] or any(group.evictions for group in last.groups)
            is_slow = is_busy and not was_slow and self.rng.random() < 0.5
            (self.live if (was_slow := is_slow) else self.live.carry_out()).wait(minutes=2 if is_busy else 4)
            if (still := 0 if is_busy else still + 1) == 4:
                return
        raise AssertionError("workloads displace each other in turn")

    def could_rent(self, name, result):
        """Whether one more replica would fit a rented node, with room to spare for all that any plan adds."""
        options = self.models[name]
        limits = next((q["spec"]["limits"] for q in self.quotas if q["metadata"]["name"] == options["namespace"]), {})
        rented = [node for node in result["nodes"] if not node["reservation"]]
        cost = holdings(result)[options["namespace"], "hourlyCost"] + self.gpus(name)
        is_allowed = "capacity" not in options and cost <= float(limits.get("hourlyCost", "inf"))
        return is_allowed and len(rented) + options.get("pods", 1) <= self.rentable

    def short_of_guarantee(self, result):
        """The models that lack a reserved replica which their team's guarantee and limit would cover."""
        held, reserved = holdings(result), {node["name"] for node in result["nodes"] if node["reservation"]}
        for name, count in self.counts.items():
            team, gpus = self.models[name]["namespace"], self.gpus(name)
            own = [each["pods"][0]["node"] in reserved for each in result["replicas"] if each["deployment"] == name]
            limits = next((q["spec"]["limits"] for q in self.quotas if q["metadata"]["name"] == team), {})
            lacks = len(own) < count and held[team, "gpus"] + gpus <= limits.get("gpus", 1e9)
            rents = not all(own) and name not in self.marked
            # A guarantee is of GPUs, and not of the several nodes that a gang of small pods needs.
            is_packable = "pods" not in self.models[name] or self.models[name]["gpus"] == 8
            if is_packable and (lacks or rents) and held[team, "bought"] + gpus <= self.guaranteed[team]:
                yield name


@pytest.mark.parametrize("seed", SEEDS)
def test_owners_get_their_gpus_and_nothing_is_stopped_that_could_have_moved(seed):
    fleet = Lending(seed)
    for _ in range(3):
        fleet.scale()
        for before, result in fleet.steps():
            last = fleet.live.last
            replaced = {old.name for deployment in last.deployments.values() for old in deployment.leaving}
            moving = {
                (node.name, pod)
                for node in last.nodes
                for pod in node.pods
                if not last.state.usage.is_counted(pod, node)
            }
            assert moving or exceeded(fleet.quotas, holdings(result, replaced)) == []
            serving = Counter(replica.deployment for replica in last.replicas if replica.ready)
            taken = {
                each["deployment"] for each in result["removed"] if each["reason"].startswith(("borrowed", "preempted"))
            }
            for name in fleet.counts:
                if serving[name] < min(last.deployments[fleet.models[name]["namespace"], name].wanted, before[name]):
                    assert name in taken
                    is_own_limit = any(
                        "limits" in each["reason"] for each in result["unplaced"] if each["name"] == name
                    )
                    assert is_own_limit or not fleet.could_rent(name, result)
        assert list(fleet.short_of_guarantee(result)) == []
