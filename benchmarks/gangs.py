"""Small seeded fleets with gangs and replicas of two engines, and their exact optimum, node by node.

The solve shares no code with the planner.
"""

import random
from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

import highspy

from benchmarks.synthetic import MACHINES, REGIONS, Machine
from tests import builders as b
from tests.planner.hard_rules import faults
from tests.planner.planning import Planned

PRIORITIES = (2, 1, 0)


class Pool(NamedTuple):
    cluster: str
    region: str
    machine: Machine
    capacity_types: tuple[str, ...]
    least: int
    most: int


class Reservation(NamedTuple):
    name: str
    region: str
    machine: Machine
    nodes: int


class Engine(NamedTuple):
    pods: tuple[int, ...]
    """The GPUs of each pod of one copy, the leader first."""
    copies: int
    gib: int

    def manifest(self, name):
        leader, *workers = self.pods
        members = [b.member(leader, f"{self.gib}Gi", role="Leader" if workers else "Standalone")]
        if workers:
            members.append(b.member(workers[0], f"{self.gib}Gi", role="Worker", worker={"nodes": len(workers)}))
        return {"name": name, "copies": self.copies, "members": members}


class Deployment(NamedTuple):
    name: str
    replicas: int
    engines: tuple[Engine, ...]
    priority: int
    region: str | None
    reserved_only: bool


class Outcome(NamedTuple):
    placed: tuple[int, ...]
    """Replicas by priority, highest first."""
    cost: float


class SmallFleet:
    """Up to three clusters with tight pools, a few small reservations, and up to five deployments."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.machines = [rng.choice([machine for machine in MACHINES if machine.gpus == 8])]
        self.machines += rng.sample([machine for machine in MACHINES if machine not in self.machines], 2)
        self.pools = []
        for index in range(rng.randint(1, 3)):
            region = rng.choice(REGIONS[:2])
            for machine in rng.sample(self.machines, rng.randint(1, 2)) if index else self.machines[:2]:
                self.pools.append(_pool(rng, f"cluster-{index}", region, machine))
        self.reservations = []
        for pool in self.pools:
            is_needed = pool.capacity_types == ("reserved",)
            for _ in range(rng.randint(is_needed, 2) if "reserved" in pool.capacity_types else 0):
                name = f"r{len(self.reservations)}"
                self.reservations.append(Reservation(name, pool.region, pool.machine, rng.randint(1, 5)))
        has_priorities = rng.random() < 0.5
        self.deployments = [
            Deployment(
                f"model-{index}",
                rng.randint(1, 4),
                tuple(_engine(rng, rng.choice(self.pools).machine) for _ in range(1 + (rng.random() < 0.3))),
                priority=rng.choice(PRIORITIES) if has_priorities else 0,
                region=rng.choice(self.pools).region if rng.random() < 0.2 else None,
                reserved_only=rng.random() < 0.1,
            )
            for index in range(rng.randint(2, 5))
        ]

    def manifests(self):
        for machine in self.machines:
            yield b.machine(machine.name, machine.gpus, machine.price, f"{machine.gib}Gi")
        for cluster, region in dict.fromkeys((pool.cluster, pool.region) for pool in self.pools):
            pools = [_pool_manifest(pool) for pool in self.pools if pool.cluster == cluster]
            yield b.cluster(cluster, *pools, region=region, labels={"region": region})
        for reservation in self.reservations:
            yield b.reservation(reservation.name, reservation.nodes, reservation.machine.name, reservation.region)
        for deployment in self.deployments:
            yield b.deployment(
                deployment.name,
                deployment.replicas,
                engines=[engine.manifest(f"engine-{index}") for index, engine in enumerate(deployment.engines)],
                on=deployment.region and {"region": deployment.region},
                priority=deployment.priority,
                capacity="RequireReserved" if deployment.reserved_only else "Any",
            )

    def planned(self):
        """Return what the planner makes of the fleet, once its plan has been checked against the hard rules."""
        planned = Planned(list(self.manifests()))
        assert not planned.errors, planned.errors
        assert not (broken := list(faults(planned))), broken
        placed = Counter()
        for deployment in self.deployments:
            placed[deployment.priority] += planned.where("cluster", deployment.name).total()
        return Outcome(tuple(placed[priority] for priority in PRIORITIES), planned.cost)

    def optimum(self):
        """Return the most replicas that fit, one priority after another, and the least that they cost."""
        return _Exact(self).solve()


def _pool(rng, cluster, region, machine):
    capacity_types = rng.choices([("reserved", "on-demand"), ("reserved",), ("on-demand",)], [6, 2, 2])[0]
    least = rng.randint(1, 2) if "on-demand" in capacity_types and rng.random() < 0.15 else 0
    return Pool(cluster, region, machine, capacity_types, least, rng.choice([2, 3, 4, 5, 7, 10]))


def _pool_manifest(pool):
    fields = {"capacityTypes": list(pool.capacity_types), "minNodeCount": pool.least}
    if "reserved" in pool.capacity_types:
        fields["reservationSelectorTerms"] = [{"tags": {"purpose": "*"}}]
    return b.pool(pool.machine.name, most=pool.most, **fields)


def _engine(rng, machine):
    """Return an engine that the machine can hold: one pod, or a gang whose leader may be smaller or have no GPU."""
    gpus = rng.choice([size for size in (1, 2, 2, 3, 4, 4, 4, 8) if size <= machine.gpus])
    pods = [gpus] * rng.choices([1, 2, 3], [3, 5, 2])[0]
    if len(pods) > 1 and rng.random() < 0.25:
        pods[0] = rng.choice([0, gpus // 2])
    copies = rng.choices([1, 2, 3], [8, 2, 1])[0]
    return Engine(tuple(pods), copies, rng.choice([gib for gib in (20, 40, 80) if gib <= machine.gib]))


class _Exact:
    """An integer program with a variable for every node that could exist, and for the pods of each engine on it.

    A node may hold no more of an engine's pods than its group has copies of the engine. That is necessary for the
    pods of each copy to have a node each, and by König's edge-colouring theorem it is also enough.
    """

    def __init__(self, fleet):
        self._solver = solver = highspy.Highs()
        solver.silent()
        solver.setOptionValue("mip_rel_gap", 0)
        self._groups, self._load = {}, defaultdict(list)
        self._add_nodes(fleet)
        self._placed = defaultdict(list)
        for deployment in fleet.deployments:
            clusters = dict.fromkeys(pool.cluster for pool in fleet.pools if deployment.region in (None, pool.region))
            counts = [self._add_replicas(deployment, cluster) for cluster in clusters]
            solver.addConstr(solver.qsum(counts) <= deployment.replicas)
            self._placed[deployment.priority] += counts
        for (pool, _), nodes in self._groups.items():
            for node in nodes:
                solver.addConstr(solver.qsum([-pool.machine.gpus * node, *self._load[node.index]]) <= 0)

    def _add_nodes(self, fleet):
        solver, by_reservation = self._solver, defaultdict(list)
        for pool in fleet.pools:
            usable = [None] if "on-demand" in pool.capacity_types else []
            if "reserved" in pool.capacity_types:
                usable += [r for r in fleet.reservations if (r.region, r.machine) == (pool.region, pool.machine)]
            in_pool = []
            for reservation in usable:
                nodes = [
                    solver.addBinary() for _ in range(min(pool.most, reservation.nodes) if reservation else pool.most)
                ]
                for node, following in pairwise(nodes):
                    solver.addConstr(node >= following)
                self._groups[pool, reservation] = nodes
                by_reservation[reservation] += nodes
                in_pool += nodes
            solver.addConstr(pool.least <= solver.qsum(in_pool) <= pool.most)
        for reservation in fleet.reservations:
            solver.addConstr(solver.qsum(by_reservation[reservation]) <= reservation.nodes)

    def _add_replicas(self, deployment, cluster):
        """Return the variable for a deployment's replicas on one cluster."""
        solver = self._solver
        replicas = solver.addIntegral(0, deployment.replicas)
        for engine in deployment.engines:
            counts = [
                self._add_engines(engine, deployment.replicas, pool.machine, nodes)
                for (pool, reservation), nodes in self._groups.items()
                if pool.cluster == cluster and (reservation or not deployment.reserved_only)
                if pool.machine.gib >= engine.gib and pool.machine.gpus >= max(engine.pods)
            ]
            solver.addConstr(solver.qsum([-1 * replicas, *counts]) == 0)
        return replicas

    def _add_engines(self, engine, most, machine, nodes):
        """Return the variable for the engines of one kind in one node group. A pod without GPUs fits anywhere."""
        solver = self._solver
        engines, on_node = solver.addIntegral(0, most), defaultdict(list)
        for gpus, count in Counter(filter(None, engine.pods)).items():
            pods = [solver.addIntegral(0, machine.gpus // gpus) for _ in nodes]
            solver.addConstr(solver.qsum(pods) == count * engine.copies * engines)
            for node, here in zip(nodes, pods, strict=True):
                self._load[node.index].append(gpus * here)
                on_node[node.index].append(here)
        for pods in on_node.values():
            solver.addConstr(solver.qsum(pods) <= engine.copies * engines)
        return engines

    def solve(self):
        solver, placed = self._solver, Counter()
        for priority in sorted(self._placed, reverse=True):
            replicas = solver.qsum(self._placed[priority])
            placed[priority] = -round(self._least(-1 * replicas))
            solver.addConstr(replicas >= placed[priority])
        rents = (
            (0 if reservation else pool.machine.price) * node
            for (pool, reservation), nodes in self._groups.items()
            for node in nodes
        )
        return Outcome(tuple(placed[priority] for priority in PRIORITIES), self._least(solver.qsum(rents)))

    def _least(self, objective):
        self._solver.minimize(objective)
        assert self._solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
        return self._solver.getObjectiveValue()
