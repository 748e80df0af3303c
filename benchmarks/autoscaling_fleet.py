"""The fleet and the load that the autoscaling benchmark replays, and the least that serving that load can cost.

The load is that of Alibaba Cloud Model Studio (Xiang et al., "ServeGen", arXiv:2505.09999).
"""

import csv
import dataclasses
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from earmark.files.manifests import Manifests
from earmark.planner.settings import Settings
from earmark.planner.snapshot import Snapshots
from tests import builders as b

STEP_MINUTES = 10
STEPS_A_DAY = 144
CAPACITY = 100
"""The requests that one replica really holds, whatever a policy's target is."""
MEAN_REPLICAS = {"m-large": 12, "m-small": 12, "deepseek-r1": 4, "mm-image": 4}
"""Each model's rate is scaled so that its mean in the first week fills this many replicas."""
REPLICAS_A_NODE = 4
NODE_PRICE = 16
MIDNIGHT = b.NOW.replace(hour=0)


class Point(NamedTuple):
    """What one setting of a policy gave."""

    cost: float
    delayed_share: float


def read_loads(path):
    """Return each model's requests in flight at each step of two weeks. A model with one day repeats it."""
    rates = {}
    with path.open() as file:
        for row in csv.DictReader(file):
            rates.setdefault(row["model"], []).append(float(row["requests_per_second"]))
    loads = {}
    for model, replicas in MEAN_REPLICAS.items():
        # A step without any request is a gap in the collection.
        measured = np.flatnonzero(rates[model])
        filled = np.interp(np.arange(len(rates[model])), measured, np.array(rates[model])[measured])
        fortnight = np.resize(filled, 14 * STEPS_A_DAY)
        loads[model] = fortnight * replicas * CAPACITY / fortnight[: 7 * STEPS_A_DAY].mean()
    return loads


def by_minute(loads, *, is_smooth):
    """Return whole requests for each minute: as steps, or on lines between the steps' middles with made-up noise.

    The noise is that of requests which arrive at random, 1.2 times as wide, as the source's clients are.
    """
    if not is_smooth:
        return {model: np.repeat(steps, STEP_MINUTES).round() for model, steps in loads.items()}
    chance, minutes = np.random.default_rng(0), {}
    for model, steps in loads.items():
        middles = (np.arange(len(steps)) + 0.5) * STEP_MINUTES
        line = np.interp(np.arange(len(steps) * STEP_MINUTES) + 0.5, middles, steps)
        minutes[model] = chance.normal(line, 1.2 * np.sqrt(line)).clip(0).round()
    return minutes


def time_of(minute):
    return MIDNIGHT + timedelta(minutes=minute)


def reserved_nodes(models):
    return sum(MEAN_REPLICAS[model] for model in models) // REPLICAS_A_NODE


def snapshot(models, autoscaling, start_time):
    """Return one pool of 8-GPU nodes, a reservation for the mean load, and a deployment of 2 GPUs for each model."""
    documents = [
        *b.machine(gpus=8, price=NODE_PRICE),
        b.cluster("east", b.reserved_first(most=200)),
        b.reservation(count=reserved_nodes(models)),
        *(b.autoscaled(model, 1, 200, autoscaling=autoscaling, gpus=8 // REPLICAS_A_NODE) for model in models),
    ]
    given = Manifests()
    given.add("benchmark", documents)
    assert not given.errors, given.errors
    fleet = Snapshots(what_if=True).take(given.objects.values())
    demands = [dataclasses.replace(demand, start_time=start_time) for demand in fleet.demands]
    return dataclasses.replace(fleet, demands=demands, settings=Settings())


def bound(minutes, start_minutes, price_of_delay):
    """Return the best schedule of nodes for one who knows the future, at a price for each replica-hour of delay.

    It shares no code with the planner. A rented node is paid for while it starts, but a replica moves or changes
    its model in no time, so no policy can do better.
    """
    loads = np.array(list(minutes.values())) / CAPACITY
    reserved = reserved_nodes(minutes)
    rented = np.arange(max(int(np.ceil(loads).sum(0).max()) // REPLICAS_A_NODE + 1 - reserved, 0) + 1)
    launches = np.maximum(rented[None, :] - rented[:, None], 0) * start_minutes * NODE_PRICE / 60
    cost, delayed = np.zeros(len(rented)), np.zeros(len(rented))
    for load in loads.T:
        # Full replicas get the room first, and then each model's last replica, the fullest first.
        served = np.cumsum([0, *np.ones(int(np.floor(load).sum())), *np.sort(load % 1)[::-1]])
        unserved = served[-1] - served[np.minimum((reserved + rented) * REPLICAS_A_NODE, len(served) - 1)]
        before = ((cost + price_of_delay * delayed)[:, None] + launches).argmin(0)
        cost = cost[before] + launches[before, rented] + rented * NODE_PRICE / 60
        delayed = delayed[before] + unserved / 60
    best = (cost + price_of_delay * delayed).argmin()
    return Point(float(cost[best]), float(delayed[best] / (loads.sum() / 60)))
