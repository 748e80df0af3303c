"""Judges what `earmark plan --until` prints for a calendar: its service, its cost, and each rule that it breaks.

Sizes, prices and times come from the calendar, so nothing that the planner says of itself is taken on trust.
"""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime

from benchmarks.calendar_fleets import START, WEEK, Model
from tests.builders import NOW


@dataclass(eq=False)
class Replica:
    """One replica, from the entry in which it is made to the first that does not list it."""

    name: str
    model: Model
    cluster: str
    pods: list[dict]
    made: float
    serves_until: float
    """The end of its service that its reservation sets."""
    gone: float = WEEK

    def is_listed(self, time):
        return self.made <= time < self.gone

    def serves(self, time):
        return self.made + START <= time < min(self.gone, self.serves_until)


def minutes(stamp):
    return (datetime.fromisoformat(stamp) - NOW).total_seconds() / 60


class Timeline:
    def __init__(self, calendar, report):
        self.calendar, self._report = calendar, report
        self._pools = {(pool.cluster.name, pool.name): pool for pool in calendar.pools}
        self._reservations = {reservation.name: reservation for reservation in calendar.reservations}
        times = [*(minutes(entry["at"]) for entry in report["timeline"]), WEEK]
        self.entries = [
            (*span, entry) for span, entry in zip(itertools.pairwise(times), report["timeline"], strict=True)
        ]
        """Each entry, after the times from which and until which it holds."""
        self.replicas = list(self._follow_replicas())

    def _pool_of(self, node):
        return self._pools[node["cluster"], node["pool"]]

    def _reservation_of(self, node):
        return self._reservations[node["reservation"]] if node["reservation"] else None

    def _follow_replicas(self):
        models, living = {model.name: model for model in self.calendar.models}, {}
        for time, _, entry in self.entries:
            staying = {listed["name"] for listed in entry["replicas"] if not listed["new"]}
            for name in living.keys() - staying:
                living.pop(name).gone = time
            ends = {
                node["name"]: self._reservation_of(node).serves_until for node in entry["nodes"] if node["reservation"]
            }
            for listed in entry["replicas"]:
                if (name := listed["name"]) not in living:
                    end = min((ends.get(pod["node"], math.inf) for pod in listed["pods"]), default=math.inf)
                    model = models[listed["deployment"]]
                    living[name] = Replica(name, model, listed["cluster"], listed["pods"], time, end)
                    yield living[name]

    def _changes(self):
        """Return the times at which a replica may begin or cease to serve."""
        times = (
            time for replica in self.replicas for time in (replica.made + START, replica.gone, replica.serves_until)
        )
        return sorted({START, WEEK, *(time for time in times if START < time < WEEK)})

    def serving(self, model, time):
        return min(model.replicas, sum(replica.model == model and replica.serves(time) for replica in self.replicas))

    @property
    def stranded(self):
        """Replica-minutes without service after the first start, from the highest priority to the lowest."""
        by_priority = Counter()
        for (time, end), model in itertools.product(itertools.pairwise(self._changes()), self.calendar.models):
            by_priority[model.priority] += (model.replicas - self.serving(model, time)) * (end - time)
        return tuple(round(by_priority[priority], 3) for priority in self.calendar.priorities)

    def _hourly_cost(self, entry):
        return sum(self._pool_of(node).machine.price for node in entry["nodes"] if not node["reservation"])

    @property
    def cost(self):
        return sum(self._hourly_cost(entry) * (end - time) / 60 for time, end, entry in self.entries)

    def broken_rules(self):
        """Yield the time and a description of each fault."""
        yield from ((0, f"the input was refused: {error}") for error in self._report["errors"])
        if self.entries[0][0] != 0:
            yield 0, "the timeline does not begin at the start"
        if not math.isclose(self._report["totalAddedCost"], self.cost, abs_tol=0.01):
            yield 0, f"totalAddedCost is {self._report['totalAddedCost']}, and the nodes cost {self.cost:.2f}"
        checks = self._check_accounts, self._check_reservations, self._check_pools, self._check_replicas
        for (time, end, entry), check in itertools.product(self.entries, checks):
            yield from ((time, fault) for fault in check(time, end, entry))
        yield from self._check_stops()

    def _check_accounts(self, time, end, entry):
        if end < time:
            yield "the entries are out of order"
        if not math.isclose(entry["addedHourlyCost"], self._hourly_cost(entry), abs_tol=1e-4):
            yield f"addedHourlyCost is {entry['addedHourlyCost']}, and the nodes cost {self._hourly_cost(entry):.2f}"
        counts = Counter(listed["deployment"] for listed in entry["replicas"])
        counts.update({unplaced["name"]: unplaced["count"] for unplaced in entry["unplaced"]})
        for model in self.calendar.models:
            if counts[model.name] < model.replicas:
                yield f"a replica of {model.name} is neither placed nor listed as unplaced"

    def _check_reservations(self, time, end, entry):
        for reservation, nodes in Counter(filter(None, map(self._reservation_of, entry["nodes"]))).items():
            if nodes > reservation.count:
                yield f"reservation {reservation.name} has {nodes} nodes in {reservation.count} slots"
            if time < reservation.start or end > min(reservation.reclaim, reservation.end):
                yield f"reservation {reservation.name} has nodes outside its term"

    def _check_pools(self, time, end, entry):
        staying = {
            pod["node"]
            for replica in self.replicas
            if replica.is_listed(time) and replica.gone > time + START
            for pod in replica.pods
        }
        counts = Counter()
        for node in entry["nodes"]:
            pool, reservation = self._pool_of(node), self._reservation_of(node)
            is_offered = reservation.pool == pool if reservation else pool.can_rent
            if not is_offered or node["instanceType"] != pool.machine.name:
                yield f"pool {pool} does not offer node {node['name']}"
            counts[pool] += node["name"] in staying
        yield from (f"pool {pool} keeps {nodes} nodes" for pool, nodes in counts.items() if nodes > pool.maximum)

    def _check_replicas(self, time, end, entry):
        nodes, held = {node["name"]: node for node in entry["nodes"]}, defaultdict(int)
        followed = {replica.name: replica for replica in self.replicas if replica.is_listed(time)}
        for listed in entry["replicas"]:
            if (replica := followed.get(listed["name"])) is None:  # It was made and removed in one instant.
                continue
            if (listed["cluster"], listed["pods"]) != (replica.cluster, replica.pods):
                yield f"{replica.name} changed its nodes without starting again"
            elif any(pod["node"] not in nodes for pod in replica.pods):
                yield f"{replica.name} is on a node that is not listed"
            else:
                yield from self._check_placement(replica, [nodes[pod["node"]] for pod in replica.pods], time)
                for pod in replica.pods:
                    held[pod["node"]] += replica.model.gpus
        for name, gpus in held.items():
            if gpus > self._pool_of(nodes[name]).machine.gpus:
                yield f"node {name} is overcommitted, with {gpus} GPUs in use"

    def _check_placement(self, replica, nodes, time):
        if not len(nodes) == len({node["name"] for node in nodes}) == replica.model.pods:
            yield f"{replica.name} does not have a node for each pod"
        if {(node["cluster"], node["nodeGroup"]) for node in nodes} != {(replica.cluster, nodes[0]["nodeGroup"])}:
            yield f"{replica.name} is not in one node group of its cluster"
        for node in nodes:
            reservation = self._reservation_of(node)
            if not replica.model.may_use(self._pool_of(node), reservation):
                yield f"{replica.name} may not run on node {node['name']}"
            if reservation and replica.made == time >= reservation.closes:
                yield f"{replica.name} was placed on reservation {reservation.name} after it closed"

    def _check_stops(self):
        """A model may lose a serving replica to the end of a block, or to a higher priority whose window opens."""
        for (before, time), model in itertools.product(itertools.pairwise(self._changes()[:-1]), self.calendar.models):
            served = [replica for replica in self.replicas if replica.serves(before)]
            kept = sum(replica.model == model and replica.serves_until > time for replica in served)
            is_displaced = any(
                replica.model.priority > model.priority and replica.serves_until - START == time
                for replica in self.replicas
                if replica.made < time <= replica.gone
            )
            if self.serving(model, time) < min(kept, model.replicas) and not is_displaced:
                yield time, f"a replica of {model.name} was stopped with no replacement serving"
