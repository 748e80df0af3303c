"""How many replicas of each shape go to each lot, and how many nodes that takes, at the least cost.

Capacity is counted in sums, which is exact when sizes divide one another, as GPU counts do. Where they do not, the
answer can promise more than packing delivers, and the caller places the rest one by one.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from earmark.planner.demand.shapes import EngineShape
from earmark.planner.scheduling.replicas.attempt import PendingReplicas
from earmark.planner.scheduling.replicas.offering_classes import OfferingClass, Source, offering_classes_of
from earmark.planner.scheduling.replicas.program import INFINITY, Program
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply.machines import Amounts, Machine, holds
from earmark.planner.supply.offerings import Pool

_MAX_COLUMNS = 150_000
_OPTIONS_PER_CLUSTER = 64
_THRESHOLDS = 6
_RESERVED_NODE_COST = 1e-5
"""For each device. Too little to outweigh any price, and enough to keep whole nodes free."""


class TooLargeError(Exception):
    """The wants have too many distinct shapes for one program."""


@dataclass
class Allocation:
    shares: list[tuple[list[PendingReplicas], tuple[OfferingClass, ...], int]]
    """Wants of one shape, a lot for each of their engines, and a number of replicas."""
    nodes: dict[Source, int]
    cost: float
    """Added by the new nodes."""


@dataclass(eq=False)
class _Bin:
    """Nodes of a lot with the same amount free: new ones, or those that exist."""

    offering_class: OfferingClass
    free: Amounts
    counts: list[int] | None
    """Existing nodes in each group. None for new nodes."""
    engines: dict[EngineShape, None] = field(default_factory=dict)
    cells: dict[EngineShape, tuple[list[int], list[float]]] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)
    """What one node adds to: each row is scaled so that a node supplies 1."""

    def gangs(self, nodes: int) -> float:
        return self.offering_class.gangs(nodes) if self.counts is None else sum(count // nodes for count in self.counts)


def allocate(state: FleetState, all_pending: list[PendingReplicas]) -> Allocation | None:
    shapes: dict[tuple[int, tuple[EngineShape, ...], tuple[int, ...]], list[PendingReplicas]] = {}
    for pending in all_pending:
        shapes.setdefault((pending.demand.priority, pending.demand.engines, pending.masks), []).append(pending)
    offering_classes = offering_classes_of(state, (mask for pending in all_pending for mask in pending.masks))
    bins = [
        _Bin(offering_class, offering_class.machine.capacity, None)
        for offering_class in offering_classes
        if offering_class.sources
    ]
    bins += [
        _Bin(offering_class, free, counts)
        for offering_class in offering_classes
        for free, counts in sorted(offering_class.rooms.items())
    ]
    takers: dict[EngineShape, list[_Bin]] = {}
    options, size = [], 0
    for _, engines, masks in shapes:
        options.append(list(_options(state, engines, masks, bins, takers)))
        if (size := size + len(options[-1])) > _MAX_COLUMNS and len(shapes) > 1:
            raise TooLargeError

    program = Program()
    for each in bins:
        _add_capacity_rows(program, each)
    node_columns, shortfalls = _add_nodes(program, state, bins)
    columns = []
    by_priority: dict[int, list[int]] = {}
    for ((priority, engines, _), members), choices in zip(shapes.items(), options, strict=True):
        count = sum(pending.replicas for pending in members)
        row = program.row(count, count)
        by_priority.setdefault(priority, []).append(program.column(0, count, [row], [1]))
        for choice in choices:
            rows, values = _cells(choice, engines)
            columns.append((members, choice, program.column(0, count, [row, *rows], [1, *values])))
        first = len(columns) - len(choices)
        program.essential += [columns[first + index][2] for index in _safety_nets(choices, engines)]
    tiers = [by_priority[each] for each in sorted(by_priority, reverse=True)]
    if (solution := program.solve([*tiers, *filter(None, [shortfalls])])) is None:
        return None
    shares = [
        (members, tuple(b.offering_class for b in choice), solution[c]) for members, choice, c in columns if solution[c]
    ]
    nodes = {source: solution[column] for source, (_, column) in node_columns.items()}
    return Allocation(
        shares, nodes, sum(offering_class.cost * solution[column] for offering_class, column in node_columns.values())
    )


def _options(
    state: FleetState,
    engines: tuple[EngineShape, ...],
    masks: tuple[int, ...],
    bins: list[_Bin],
    takers: dict[EngineShape, list[_Bin]],
) -> Iterator[tuple[_Bin, ...]]:
    usable = []
    for engine, mask in zip(engines, masks, strict=True):
        if engine not in takers:
            takers[engine] = [each for each in bins if _takes(each, engine)]
            for each in takers[engine]:
                each.engines[engine] = None
        usable.append([each for each in takers[engine] if each.offering_class.mask & mask])
    if len(engines) == 1:
        return zip(usable[0])
    widest = max(2, int(_OPTIONS_PER_CLUSTER ** (1 / len(engines))))
    together: dict[tuple[_Bin, ...], None] = {}
    for cluster in state.supply.by_cluster.values():
        here = [[each for each in candidates if each.offering_class.mask & cluster] for candidates in usable]
        shortlists = [_shortlist(each, engine, widest) for each, engine in zip(here, engines, strict=True)]
        together.update(dict.fromkeys(itertools.product(*shortlists)))
    return iter(together)


def _takes(bin: _Bin, engine: EngineShape) -> bool:
    machine = bin.offering_class.machine
    if machine.misfit(engine) or not all(holds(bin.free, need) for need in machine.needs(engine)):
        return False
    return engine.is_one_pod or bin.gangs(machine.fewest_nodes(engine)) >= 1


def _unit_cost(bin: _Bin, engine: EngineShape) -> float:
    return 0 if bin.counts else bin.offering_class.cost * bin.offering_class.machine.total(engine)[0] / bin.free[0]


def _shortlist(bins: list[_Bin], engine: EngineShape, most: int) -> list[_Bin]:
    if len(bins) <= most:
        return bins
    ranked = sorted(bins, key=lambda each: _unit_cost(each, engine))
    paid = [each for each in ranked if _unit_cost(each, engine)][: most // 2]
    return paid + [each for each in ranked if each not in paid][: most - len(paid)]


def _safety_nets(choices: list[tuple[_Bin, ...]], engines: tuple[EngineShape, ...]) -> set[int]:
    """Where a shape's last few replicas can go: its best-value rented nodes, and its cheapest."""
    rented = [
        i for i, choice in enumerate(choices) if all(each.offering_class.cost and not each.counts for each in choice)
    ]
    if not rented:
        return set()
    return {
        min(rented, key=lambda index: sum(map(_unit_cost, choices[index], engines))),
        min(rented, key=lambda index: sum(each.offering_class.cost for each in choices[index])),
    }


def _cells(choice: tuple[_Bin, ...], engines: tuple[EngineShape, ...]) -> tuple[list[int], list[float]]:
    if len(choice) == 1:
        return choice[0].cells[engines[0]]
    merged: dict[int, float] = {}
    for each, engine in zip(choice, engines, strict=True):
        for row, value in zip(*each.cells[engine], strict=True):
            merged[row] = merged.get(row, 0) + value
    return list(merged), list(merged.values())


def _add_capacity_rows(program: Program, bin: _Bin) -> None:
    machine, engines = bin.offering_class.machine, list(bin.engines)
    bin.cells = {engine: ([], []) for engine in engines}

    def add_row(limit: float, values: tuple[float, ...]) -> int:
        row = program.row(-INFINITY, limit)
        for engine, value in zip(engines, values, strict=True):
            if value:
                bin.cells[engine][0].append(row)
                bin.cells[engine][1].append(value)
        return row

    shares = sorted(set(_node_shares(machine, bin.free, engines)), reverse=True)
    for values in shares:
        if not any(other != values and all(a >= b for a, b in zip(other, values, strict=True)) for other in shares):
            bin.rows.append(add_row(sum(bin.counts or ()), values))
    whole = [_whole_nodes(machine, bin.free, engine) for engine in engines]
    for nodes in sorted({each for each in whole if each > 1}):
        add_row(bin.gangs(nodes), tuple(each // nodes for each in whole))


def _node_shares(machine: Machine, free: Amounts, engines: list[EngineShape]) -> Iterator[tuple[float, ...]]:
    """Ways to measure how much of a node each engine takes, such that a node never holds more than 1."""
    for index, size in enumerate(free):
        amounts = [[need[index] for need in machine.needs(engine)] for engine in engines]
        if size <= 0 or not any(map(any, amounts)):
            continue
        yield tuple(engine.copies * sum(each) / size for engine, each in zip(engines, amounts, strict=True))
        # Eight GPUs hold two pods of three, not two and two thirds.
        uneven = {amount for each in amounts for amount in each if amount and size % amount}
        for unit in sorted(uneven, reverse=True)[:_THRESHOLDS]:
            units = (
                engine.copies * sum(a // unit for a in each) for engine, each in zip(engines, amounts, strict=True)
            )
            yield tuple(each / (size // unit) for each in units)


def _whole_nodes(machine: Machine, free: Amounts, engine: EngineShape) -> int:
    """Pods that take over half of a node cannot share it with their like."""
    return engine.copies * sum(need[0] * 2 > free[0] for need in machine.needs(engine))


def _add_nodes(
    program: Program, state: FleetState, bins: list[_Bin]
) -> tuple[dict[Source, tuple[OfferingClass, int]], list[int]]:
    pool_rows: dict[Pool, int] = {}
    reservation_rows: dict[str, int] = {}
    columns, shortfalls = {}, []
    sources = Counter(
        source.reservation_id for each in bins if each.counts is None for source in each.offering_class.sources
    )
    for bin in bins:
        for source in bin.offering_class.sources if bin.counts is None else ():
            headroom = sum(map(state.pool_headroom, source.pools))
            if source.pools[0] not in pool_rows:
                owed = sum(max(0, pool.minimum - state.pool_nodes[pool]) for pool in source.pools)
                pool_rows[source.pools[0]] = program.row(owed, headroom)
                if owed and all(pool.reserved_only for pool in source.pools):
                    shortfalls.append(program.column(0, owed, [pool_rows[source.pools[0]]], [1]))
            limits, slots = [pool_rows[source.pools[0]]], state.slots(source.reservation_id)
            if source.reservation_id and slots < math.inf and sources[source.reservation_id] > 1:
                if source.reservation_id not in reservation_rows:
                    reservation_rows[source.reservation_id] = program.row(0, slots)
                limits.append(reservation_rows[source.reservation_id])
            cost = bin.offering_class.cost + _RESERVED_NODE_COST * min(bin.free[0], 64) ** 1.1
            values = [-1.0] * len(bin.rows) + [1.0] * len(limits)
            column = program.column(cost, min(headroom, slots), [*bin.rows, *limits], values)
            columns[source] = bin.offering_class, column
            if not bin.offering_class.reserved:
                program.essential.append(column)
    return columns, shortfalls
