"""Seeded fleets of any size, and a lower bound on their cost that shares no code with the planner."""

import random
from collections import Counter
from typing import NamedTuple

import highspy

from tests import builders as b


class Machine(NamedTuple):
    name: str
    gpus: int
    gib: int
    price: float


class Bought(NamedTuple):
    region: str
    machine: Machine
    nodes: int
    block: bool
    teams: tuple[str, ...] | None


class Need(NamedTuple):
    team: str
    gpus: int
    pods: int
    gib: int
    region: str | None
    uninterrupted: bool
    second: tuple[int, int] | None = None
    """The GPUs and pods of a second engine."""

    @property
    def engines(self):
        return [(self.gpus, self.pods), *filter(None, [self.second])]

    def fits(self, region, machine):
        return self.region in (None, region) and machine.gpus >= self.gpus and machine.gib >= self.gib

    def may_use(self, bought):
        allowed = self.team in (bought.teams or [self.team]) and not (bought.block and self.uninterrupted)
        return allowed and self.fits(bought.region, bought.machine)


# Rounded on-demand list prices in dollars an hour.
MACHINES = [
    Machine("l4x1", 1, 22, 0.8),
    Machine("l4x4", 4, 22, 4.6),
    Machine("l4x8", 8, 22, 13.35),
    Machine("l40sx1", 1, 44, 1.86),
    Machine("l40sx4", 4, 44, 10.49),
    Machine("a100x8", 8, 80, 27.45),
    Machine("h100x8", 8, 80, 55.04),
    Machine("h200x8", 8, 141, 63.3),
]
REGIONS = ["us-east-1", "us-west-2", "eu-west-1", "eu-north-1", "ap-south-1"]
TEAMS = ["ads", "assistant", "speech", "research"]


class Synthetic:
    """Four pools a cluster, 100 replicas a cluster, and reservations for about half of the GPUs wanted."""

    def __init__(self, seed, clusters, mixed=False):
        """A `mixed` fleet also has gangs of pods that are smaller than a node, and replicas of two engines."""
        rng = random.Random(seed)
        self.clusters = [
            (REGIONS[index % len(REGIONS)], [MACHINES[-1], *rng.sample(MACHINES[:-1], 3)]) for index in range(clusters)
        ]
        self.bought = [
            Bought(
                region,
                machine,
                max(1, rng.randint(20, 130) // machine.gpus),
                block=machine.gib >= 80 and rng.random() < 0.4,
                teams=tuple(rng.sample(TEAMS, 2)) if rng.random() < 0.25 else None,
            )
            for region, machines in self.clusters
            for machine in machines
            if rng.random() < 0.45
        ]
        self.needs, left = [], 100 * clusters
        while left:
            gpus = rng.choices([1, 2, 4, 8], [6, 2, 1, 1])[0]
            pods = 2 if gpus == 8 and rng.random() < 0.3 else 1
            region = rng.choice(REGIONS[:clusters]) if rng.random() < 0.3 else None
            gib = rng.choices([20, 40, 80, 140], [10, 5, 4, 1])[0]
            replicas = min(left, rng.randint(1, 9))
            need = Need(rng.choice(TEAMS), gpus, pods, gib, region, rng.random() < 0.2)
            if mixed and rng.random() < 0.1:
                need = need._replace(pods=rng.choice([2, 2, 3]))
            if mixed and rng.random() < 0.1:
                need = need._replace(second=(rng.choice([1, 2, 4]), rng.choice([1, 1, 2])))
            self.needs.append((need, replicas))
            left -= replicas

    def deployment(self, index, more=0):
        need, replicas = self.needs[index]
        engines = [
            b.engine(name, pods, gpus=gpus, memory=f"{need.gib}Gi")
            for name, (gpus, pods) in zip(("main", "second"), need.engines, strict=False)
        ]
        return b.deployment(
            f"model-{index}",
            replicas + more,
            need.team,
            on=need.region and {"region": need.region},
            engines=engines,
            capacity="RequireOnDemand" if need.uninterrupted else "Any",
        )

    def manifests(self):
        for each in MACHINES:
            yield from b.machine(each.name, each.gpus, each.price, f"{each.gib}Gi")
        for index, (region, machines) in enumerate(self.clusters):
            pools = (b.reserved_first(each.name, most=1000) for each in machines)
            yield b.cluster(f"cluster-{index}", *pools, region=region, labels={"region": region})
        for index, each in enumerate(self.bought):
            teams = each.teams and list(each.teams)
            yield b.reservation(f"r{index}", each.nodes, each.machine.name, each.region, each.block, teams)
        yield from map(self.deployment, range(len(self.needs)))

    def least_cost(self):
        """As if GPUs could be rented singly and pods and engines split at will. No valid plan costs less."""
        sold = {(region, machine) for region, machines in self.clusters for machine in machines}
        wanted = Counter()
        for need, replicas in self.needs:
            for gpus, pods in need.engines:
                wanted[need._replace(gpus=gpus, pods=1, second=None)] += replicas * gpus * pods
        solver = highspy.Highs()
        solver.silent()
        for each in self.bought:
            solver.addRow(0, each.nodes * each.machine.gpus, 0, [], [])
        for row, (need, gpus) in enumerate(wanted.items(), start=len(self.bought)):
            solver.addRow(gpus, gpus, 0, [], [])
            rent = min(machine.price / machine.gpus for region, machine in sold if need.fits(region, machine))
            solver.addCol(rent, 0, gpus, 1, [row], [1])
            for index, each in enumerate(self.bought):
                if need.may_use(each):
                    solver.addCol(0, 0, gpus, 2, [index, row], [1, 1])
        solver.run()
        return solver.getObjectiveValue()
