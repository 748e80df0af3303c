"""Generates a week of reservations and a small fleet that contends for them, and writes both as manifests.

Times are minutes from the start of the week. Nothing starts or ends in the week after it, since the planner would
prepare for that and the exact solve would not.
"""

import random
from typing import NamedTuple

from tests import builders as b

HOUR, DAY = 60, 24 * 60
WEEK = 7 * DAY
START = 10
"""How long a replica takes to start."""
DRAIN_LEAD = 30

_MUCH_LATER = 4 * WEEK
_BLOCK_CHANGE = -30
"""Capacity Blocks start and end at 11:30 UTC, and the week begins at noon."""
_RECLAIMED_BEFORE_END = {"EKS": 40, "GKE": 0}


class Machine(NamedTuple):
    name: str
    gpus: int
    memory: int
    """Of each GPU, in GiB."""
    price: float


class Cluster(NamedTuple):
    name: str
    provider: str
    region: str


class Pool(NamedTuple):
    cluster: Cluster
    name: str
    machine: Machine
    maximum: int
    can_rent: bool

    def __str__(self):
        return f"{self.cluster.name}/{self.name}"


class Reservation(NamedTuple):
    name: str
    pool: Pool
    count: int
    start: int
    end: int
    is_block: bool
    """A Capacity Block or a calendar reservation. The nodes of any other run on after its end, and are paid for."""

    @property
    def reclaim(self):
        return self.end - _RECLAIMED_BEFORE_END[self.pool.cluster.provider] if self.is_block else _MUCH_LATER

    @property
    def closes(self):
        """When it stops taking new replicas: as a block's drain window opens, or else at its end."""
        return self.reclaim - DRAIN_LEAD if self.is_block else self.end

    @property
    def serves_until(self):
        return self.closes + START if self.is_block else _MUCH_LATER


class Model(NamedTuple):
    name: str
    replicas: int
    pods: int
    gpus: int
    """For each pod."""
    memory: int
    priority: int
    provider: str | None
    """The only cloud that it may run on."""
    avoids_blocks: bool

    def may_use(self, pool, reservation):
        return (
            self.gpus <= pool.machine.gpus
            and self.memory <= pool.machine.memory
            and self.provider in (None, pool.cluster.provider)
            and not (self.avoids_blocks and reservation and reservation.is_block)
        )


class Calendar(NamedTuple):
    pools: list[Pool]
    reservations: list[Reservation]
    models: list[Model]

    @property
    def priorities(self):
        return sorted({model.priority for model in self.models}, reverse=True)


_CLUSTERS = (
    Cluster("east", "EKS", "us-east-1"),
    Cluster("west", "EKS", "us-west-2"),
    Cluster("iowa", "GKE", "us-central1"),
)
_MACHINES = {
    "EKS": {
        "h100": Machine("p5.48xlarge", 8, 80, 55.04),
        "a100": Machine("p4de.24xlarge", 8, 80, 27.45),
        "quad": Machine("g6e.12xlarge", 4, 48, 10.49),
        "l4": Machine("g6.xlarge", 1, 24, 0.80),
    },
    "GKE": {
        "h100": Machine("a3-highgpu-8g", 8, 80, 88.49),
        "a100": Machine("a2-ultragpu-8g", 8, 80, 40.55),
        "quad": Machine("a2-highgpu-4g", 4, 40, 14.69),
        "l4": Machine("g2-standard-8", 1, 24, 0.85),
    },
}
_RENTED_POOLS = {"a100": (0.3, 1, 2), "quad": (0.6, 1, 3), "l4": (0.8, 2, 6)}
"""The chance that a cluster has each pool, and the range of its maximum."""


def generate(seed):
    rng = random.Random(seed)
    pools = [pool for cluster in rng.sample(_CLUSTERS, rng.choice((1, 2, 2, 3))) for pool in _pools(rng, cluster)]
    unrentable, rentable = ([pool for pool in pools if pool.can_rent == can_rent] for can_rent in (False, True))
    reservations = [block for name in "ab"[: rng.randint(1, 2)] for block in _blocks(rng, name, unrentable)]
    if rentable and rng.random() < 0.5:
        reservations.append(_on_demand_reservation(rng, rng.choice(rentable)))
    large_nodes = sum(block.count for block in reservations if block.is_block and block.start <= 0)
    return Calendar(pools, reservations, list(_models(rng, large_nodes, pools)))


def _pools(rng, cluster):
    machines = _MACHINES[cluster.provider]
    yield Pool(cluster, "h100", machines["h100"], 16, can_rent=False)
    for name, (chance, least, most) in _RENTED_POOLS.items():
        if rng.random() < chance:
            yield Pool(cluster, name, machines[name], rng.randint(least, most), can_rent=True)


def _blocks(rng, series, pools):
    """Yield a running block and those that were bought to follow it."""
    pool, count, start, last_day = rng.choice(pools), rng.randint(1, 3), -DAY, rng.randint(1, 4)
    for number in range(1, 4):
        sequel = rng.choices(("overlap", "end to start", "gap", "extension", "none"), (4, 3, 2, 2, 1))[0]
        end = _moment(rng, pool, last_day + (rng.randint(1, 2) if sequel == "extension" else 0))
        is_last = end > WEEK - 2 * HOUR or number == 3
        yield Reservation(f"{series}{number}", pool, count, start, _MUCH_LATER if is_last else end, is_block=True)
        if is_last or sequel == "none":
            return
        pool = pool if rng.random() < 0.6 else rng.choice(pools)
        count = max(1, count + rng.choice((-1, 0, 0, 0, 1)))
        first_day = last_day + {"overlap": -1, "gap": 1}.get(sequel, 0)
        start = end if sequel == "end to start" else max(2 * HOUR, _moment(rng, pool, first_day))
        last_day += rng.randint(2, 6)
        if start > WEEK - 2 * HOUR:
            return


def _moment(rng, pool, day):
    """Return a time on this day at which the pool's cloud would start or end a reservation."""
    return day * DAY + (_BLOCK_CHANGE if pool.cluster.provider == "EKS" else rng.randint(-6, 6) * HOUR)


def _on_demand_reservation(rng, pool):
    change = rng.randint(12, 6 * 24) * HOUR
    start, end = rng.choice(((-DAY, _MUCH_LATER), (-DAY, change), (change, _MUCH_LATER)))
    return Reservation("odcr", pool, rng.randint(1, min(2, pool.maximum)), start, end, is_block=False)


def _models(rng, large_nodes, pools):
    """Yield large models that about fill the first blocks, and smaller ones that would like to use those too."""
    providers = sorted({pool.cluster.provider for pool in pools})

    def model(name, replicas, pods, gpus, memory, priorities):
        provider = rng.choice(providers) if rng.random() < 0.15 else None
        avoids_blocks = gpus < 8 and rng.random() < 0.1
        return Model(name, replicas, pods, gpus, memory, rng.choice(priorities), provider, avoids_blocks)

    wanted = max(1, large_nodes + rng.choice((-2, -1, -1, 0, 0, 1)))
    if wanted >= 2 and rng.random() < 0.5:
        yield model("gang", 1, 2, 8, 70, (0, 100, 1000, 1000))
        wanted -= 2
    first = rng.randint(1, wanted) if wanted else 0
    for name, replicas in (("big", first), ("big2", wanted - first)):
        if replicas:
            yield model(name, replicas, 1, 8, 70, (0, 100, 1000, 1000))
    for name in ("medium", "medium2")[: rng.randint(1, 2)]:
        yield model(name, rng.randint(1, 2), 1, rng.choice((2, 4)), rng.choice((36, 36, 70)), (0, 0, 100, 1000))
    yield model("small", rng.randint(1, 5), 1, 1, 20, (0, 0, 0, 100))


def manifests(calendar):
    documents = []
    for machine, provider in dict.fromkeys((pool.machine, pool.cluster.provider) for pool in calendar.pools):
        documents.append(b.inference_class(machine.name, machine.gpus, f"{machine.memory}Gi", provider))
        documents.append(b.instance_type(machine.name, machine.price))
    for cluster in dict.fromkeys(pool.cluster for pool in calendar.pools):
        pools = [_pool_manifest(calendar, pool) for pool in calendar.pools if pool.cluster == cluster]
        marks = {"cloud": cluster.provider}
        documents.append(b.cluster(cluster.name, *pools, region=cluster.region, source=cluster.provider, labels=marks))
    return [*documents, *map(_reservation_manifest, calendar.reservations), *map(_deployment, calendar.models)]


def _pool_manifest(calendar, pool):
    fields = {"capacityTypes": ["reserved", "on-demand"] if pool.can_rent else ["reserved"]}
    if terms := [{"name": reservation.name} for reservation in calendar.reservations if reservation.pool == pool]:
        fields["reservationSelectorTerms"] = terms
    return b.pool(pool.name, pool.machine.name, pool.maximum, **fields)


def _reservation_manifest(reservation):
    cluster, has_started = reservation.pool.cluster, reservation.start <= 0
    status = {"startTime": b.stamp(minutes=reservation.start), "endTime": b.stamp(minutes=reservation.end)}
    status |= {} if has_started else {"state": "Scheduled", "available": 0}
    status |= {"reclaimTime": b.stamp(minutes=reservation.reclaim)} if reservation.is_block else {}
    machine = reservation.pool.machine.name
    document = b.reservation(
        reservation.name, reservation.count, machine, cluster.region, reservation.is_block, **status
    )
    if cluster.provider == "GKE":
        zone = document["status"]["zone"] = f"{cluster.region}-a"
        document["spec"] = {"provider": "GKE", "gke": {"zone": zone, "name": reservation.name}}
    return document


def _deployment(model):
    return b.deployment(
        model.name,
        model.replicas,
        on=model.provider and {"cloud": model.provider},
        capacity="RequireOnDemand" if model.avoids_blocks else "Any",
        priority=model.priority,
        pods=model.pods,
        gpus=model.gpus,
        memory=f"{model.memory}Gi",
    )
