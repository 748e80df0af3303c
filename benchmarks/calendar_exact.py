"""The best schedule for a calendar, from a time-indexed integer program that shares no code with the planner.

It minimises the replica-minutes without service at each priority in turn, and then the cost. Its rules:

- A replica holds its GPUs for one start time before it serves. Moves are otherwise free and unlimited.
- Nothing starts on a reservation that has closed. A replica serves on a block until one start time after that.
- A pool's maximum does not count nodes that are being emptied.
- A model loses a serving replica only to the end of a block, or to a higher priority as that work's window opens.

Time moves in steps of one start time around each start and end. Between those, nothing changes.
"""

import itertools
import math
from collections import Counter, defaultdict
from typing import NamedTuple

import highspy

from benchmarks.calendar_fleets import START, WEEK, Pool, Reservation

STEPS = 4
"""How many moves can follow one another before a reservation closes, or after one starts."""
_COST_TOLERANCE = 1e-4


class Offering(NamedTuple):
    """A pool's nodes in one reservation, or its rented ones."""

    pool: Pool
    reservation: Reservation | None

    def __str__(self):
        return self.reservation.name if self.reservation else str(self.pool)

    @property
    def most_nodes(self):
        return self.reservation.count if self.reservation else 2 * self.pool.maximum

    def is_open(self, time):
        return not self.reservation or self.reservation.start <= time < self.reservation.closes

    def serves(self, time):
        return not self.reservation or self.reservation.start <= time < self.reservation.serves_until

    def price(self, time):
        return 0 if self.reservation and time < self.reservation.end else self.pool.machine.price


class Schedule(NamedTuple):
    stranded: tuple[float, ...]
    """Replica-minutes without service after the first start, from the highest priority to the lowest."""
    cost: float
    steps: list[tuple[int, Counter, Counter]]
    """From each time: the serving replicas and the starting ones, counted by model and offering."""


class _Program:
    """An integer program. An expression is a list of (coefficient, variable)."""

    def __init__(self):
        self._highs = highspy.Highs()
        self._highs.silent()
        self._highs.setOptionValue("threads", 1)
        self._count = 0
        self.values = None

    def variable(self, most):
        self._highs.addVar(0, most)
        self._highs.changeColIntegrality(self._count, highspy.HighsVarType.kInteger)
        self._count += 1
        return [(1, self._count - 1)]

    def at_most(self, left, right=(), plus=0):
        """Require that `left` is at most `right` and `plus` together."""
        row = _collected([*left, *_times(-1, right)])
        self._highs.addRow(-math.inf, plus, len(row), list(row), list(row.values()))

    def minimise(self, expression, tolerance):
        """Return the least value of the expression, or None if the program has no solution."""
        costs = _collected(expression)
        self._highs.changeColsCost(self._count, range(self._count), [costs[index] for index in range(self._count)])
        self._highs.setOptionValue("mip_rel_gap", tolerance)
        if self.values:
            self._highs.setSolution(self._count, range(self._count), self.values)
        self._highs.run()
        if self._highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
            return None
        assert self._highs.getModelStatus() == highspy.HighsModelStatus.kOptimal, self._highs.getModelStatus()
        self.values = [round(value) for value in self._highs.getSolution().col_value]
        return self.value(expression)

    def value(self, expression):
        return sum(coefficient * self.values[index] for coefficient, index in expression)


def _times(factor, expression):
    return [(factor * coefficient, index) for coefficient, index in expression]


def _total(expressions):
    return list(itertools.chain.from_iterable(expressions))


def _collected(expression):
    coefficients = Counter()
    for coefficient, index in expression:
        coefficients[index] += coefficient
    return coefficients


def _grid(calendar, steps):
    times = {0, START, 2 * START, WEEK}
    for reservation in calendar.reservations:
        times |= {reservation.start + step * START for step in range(steps + 1)}
        times |= {reservation.closes + step * START for step in range(1 - steps, 3)}
    return sorted(time for time in times if 0 <= time <= WEEK)


class _Week:
    """The program for one calendar.

    With `pooled`, the replicas that share nodes may use any GPUs of their offering, as if they changed nodes at no
    cost. That is a relaxation, and much quicker to solve.
    """

    def __init__(self, calendar, steps, *, pooled):
        self.calendar, self.program, self._pooled = calendar, _Program(), pooled
        self.intervals = list(itertools.pairwise(_grid(calendar, steps)))
        self.offerings = [Offering(reservation.pool, reservation) for reservation in calendar.reservations]
        self.offerings += [Offering(pool, None) for pool in calendar.pools if pool.can_rent]
        self.serving, self.starting = defaultdict(list), defaultdict(list)
        """By model, offering and time: a number of replicas."""
        self._nodes, self._counted_nodes = defaultdict(list), defaultdict(list)
        """By offering and time: all nodes, and those that count towards the pool's maximum."""
        for offering in self.offerings:
            self._add_offering(offering)
        self._limit_nodes()
        self._limit_stops()

    def _add_offering(self, offering):
        gpus = offering.pool.machine.gpus
        models = [model for model in self.calendar.models if model.may_use(*offering)]
        for model in (model for model in models if model.gpus == gpus):
            for time, (serving, starting) in self._add_replicas(model, offering, model.replicas).items():
                self._nodes[offering, time] += _times(model.pods, serving + starting)
                self._counted_nodes[offering, time] += _times(model.pods, serving)
        if sharing := [model for model in models if model.gpus < gpus]:
            most = min(offering.most_nodes, 2 * sum(model.replicas for model in sharing))
            for nodes in [most] if self._pooled else [1] * most:
                self._add_shared_nodes(sharing, offering, nodes)

    def _add_shared_nodes(self, models, offering, most):
        """Add nodes whose GPUs are counted together, for models that each take part of a node."""
        gpus, program = offering.pool.machine.gpus, self.program
        replicas = {model: self._add_replicas(model, offering, most * gpus // model.gpus) for model in models}
        for time in replicas[models[0]]:
            used, counted = program.variable(most), program.variable(most)
            self._nodes[offering, time] += used
            self._counted_nodes[offering, time] += counted
            serving, starting = (
                _total(_times(model.gpus, replicas[model][time][phase]) for model in models) for phase in (0, 1)
            )
            program.at_most(serving + starting, _times(gpus, used))
            program.at_most(serving, _times(gpus, counted))
            program.at_most(counted, used)
            for model in models:  # Implied by the rest, but it tightens the linear relaxation.
                program.at_most(replicas[model][time][0], _times(model.replicas, counted))

    def _add_replicas(self, model, offering, most):
        """Return, by time, how many of a model's replicas serve and how many start on some of an offering's nodes."""
        counts, most = {}, min(most, model.replicas)
        served = started = []
        for time, end in self.intervals:
            if not offering.serves(time):
                continue
            serving = self.program.variable(most)
            starting = self.program.variable(most) if end - time == START and offering.is_open(time) else []
            self.program.at_most(serving, served + started)
            self.program.at_most(started, serving)
            self.serving[model, offering, time] += serving
            self.starting[model, offering, time] += starting
            served, started = counts[time] = serving, starting
        return counts

    def _limit_nodes(self):
        for time, _ in self.intervals:
            for offering in self.offerings:
                self.program.at_most(self._nodes[offering, time], plus=offering.most_nodes)
            for pool in self.calendar.pools:
                counted = (self._counted_nodes[offering, time] for offering in self.offerings if offering.pool == pool)
                self.program.at_most(_total(counted), plus=pool.maximum)

    def _served(self, model, time, offerings=None):
        return _total(self.serving[model, offering, time] for offering in offerings or self.offerings)

    def _limit_stops(self):
        for (before, _), (time, _) in itertools.pairwise(self.intervals):
            lasting = [offering for offering in self.offerings if offering.serves(time)]
            displacing = self._displacing(before, time)
            for model in self.calendar.models:
                stopped = _total(self._stopped(model, offering, before, displacing) for offering in lasting)
                kept = _total(self.serving[model, offering, before] for offering in lasting)
                self.program.at_most(kept, self._served(model, time) + stopped)
                self.program.at_most(self._served(model, time), plus=model.replicas)

    def _displacing(self, before, time):
        """Return, by model and offering, the replicas that start there because their drain window opens now."""
        draining = [
            offering
            for offering in self.offerings
            if offering.reservation and offering.reservation.is_block and offering.reservation.closes == time
        ]
        counts = {}
        for model in self.calendar.models if draining else ():
            for offering in self.offerings:
                if starting := self.starting[model, offering, time]:
                    counts[model, offering] = self.program.variable(model.replicas)
                    self.program.at_most(counts[model, offering], starting)
            moving = _total(counts.get((model, offering), ()) for offering in self.offerings)
            self.program.at_most(moving, self._served(model, before, draining))
        return counts

    def _stopped(self, model, offering, before, displacing):
        """Return how many of a model's replicas are stopped on an offering, for a higher priority that starts there."""
        room = _total(
            _times(math.ceil(other.pods * other.gpus / (model.pods * model.gpus)), count)
            for (other, destination), count in displacing.items()
            if destination == offering and other.priority > model.priority
        )
        if not room:
            return []
        stopped = self.program.variable(model.replicas)
        self.program.at_most(stopped, room)
        self.program.at_most(stopped, self.serving[model, offering, before])
        return stopped

    def _unserved(self, priority):
        """Return the start times without service at a priority, as a constant and an expression to add to it."""
        models = [model for model in self.calendar.models if model.priority == priority]
        served = _total(
            _times((end - time) // START, self._served(model, time)) for model in models for time, end in self.intervals
        )
        return sum(model.replicas for model in models) * (WEEK // START - 1), _times(-1, served)

    def _cost(self):
        return _total(
            _times(offering.price(time) * (end - time) / 60, self._nodes[offering, time])
            for offering in self.offerings
            for time, end in self.intervals
        )

    def solve(self, *, fewest_starts):
        stranded = []
        for wanted, unserved in map(self._unserved, self.calendar.priorities):
            least = self.program.minimise(unserved, 0)
            self.program.at_most(unserved, plus=least)
            stranded.append((wanted + least) * START)
        cost = self.program.minimise(self._cost(), _COST_TOLERANCE)
        if fewest_starts:
            self.program.at_most(self._cost(), plus=cost + 1e-6)
            self.program.minimise(_total(self.starting.values()), 0.1)
        return Schedule(tuple(stranded), cost, [(time, *self._counts(time)) for time, _ in self.intervals])

    def _counts(self, time):
        pairs = list(itertools.product(self.calendar.models, self.offerings))
        for replicas in (self.serving, self.starting):
            yield +Counter({pair: self.program.value(replicas[*pair, time]) for pair in pairs})

    def can_follow(self, schedule):
        """Return whether the schedule's replicas can each be given nodes to stay on, at no more cost."""
        for time, serving, starting in schedule.steps:
            for pair in itertools.product(self.calendar.models, self.offerings):
                for replicas, counts in ((self.serving, serving), (self.starting, starting)):
                    self.program.at_most(replicas[*pair, time], plus=counts[pair])
                    self.program.at_most([], replicas[*pair, time], plus=-counts[pair])
        cost = self.program.minimise(self._cost(), _COST_TOLERANCE)
        return cost is not None and cost <= schedule.cost * (1 + _COST_TOLERANCE) + 1e-6


def solve(calendar, steps=STEPS, *, fewest_starts=False):
    """Return the best schedule. The relaxation's is the best if it can be carried out node by node.

    `fewest_starts` leaves out most moves that gain nothing. That takes longer, and gives a schedule that can be read.
    """
    relaxed = _Week(calendar, steps, pooled=True).solve(fewest_starts=fewest_starts)
    if _Week(calendar, steps, pooled=False).can_follow(relaxed):
        return relaxed
    return _Week(calendar, steps, pooled=False).solve(fewest_starts=fewest_starts)
