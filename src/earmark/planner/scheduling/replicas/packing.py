"""Turns an allocation into seats: the largest pods first, each deployment spread as far as the allocation allows."""

from collections import deque
from collections.abc import Iterator

from earmark.planner.demand.replicas import Assignment
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.scheduling.replicas.attempt import Attempt, PendingReplicas, Placed
from earmark.planner.scheduling.replicas.offering_classes import OfferingClass
from earmark.planner.scheduling.replicas.optimum import Allocation
from earmark.planner.supply.offerings import Offering


def pack(attempt: Attempt, allocation: Allocation, *, spread: bool) -> None:
    packer = _Packer(attempt, allocation, spread)
    for pending, offering_classes in sorted(_dealt(allocation), key=lambda each: _size(each[0]), reverse=True):
        packer.place(pending, offering_classes)


def _size(pending: PendingReplicas) -> tuple[object, ...]:
    largest = max(pending.demand.engines, key=lambda each: each.most_devices)
    return largest.most_devices, largest.devices, len(pending.demand.engines), largest.pods[-1].resources


def _dealt(allocation: Allocation) -> Iterator[tuple[PendingReplicas, tuple[OfferingClass, ...]]]:
    """Deals each shape's shares round its deployments, so that every one of them gets some of each lot."""
    turns: dict[PendingReplicas, deque[tuple[PendingReplicas, int]]] = {}
    for all_pending, offering_classes, count in allocation.shares:
        if all_pending[0] not in turns:
            turns[all_pending[0]] = deque((pending, pending.replicas) for pending in all_pending)
        queue = turns[all_pending[0]]
        for _ in range(min(count, sum(left for _, left in queue))):
            pending, left = queue.popleft()
            yield pending, offering_classes
            if left > 1:
                queue.append((pending, left - 1))


class _Packer:
    def __init__(self, attempt: Attempt, allocation: Allocation, spread: bool) -> None:
        self._attempt, self._state, self._supply = attempt, attempt.state, attempt.state.supply
        self._spread = spread
        self._nodes = dict(allocation.nodes)
        self._unspent = sum(source.mask for source, nodes in self._nodes.items() if nodes)
        """Offerings whose source has nodes left."""

    def place(self, pending: PendingReplicas, offering_classes: tuple[OfferingClass, ...]) -> None:
        engines = pending.demand.engines
        for within in self._least_crowded_first(pending):
            if len(offering_classes) == 1:
                if found := self._assignment(offering_classes[0], within, engines[0]):
                    self._attempt.add(Placed(pending, found[0].cluster, (found[1],)))
                    return
                continue
            roomy = self._state.with_room(engines[0].fewest_devices) & offering_classes[0].mask
            for cluster, mask in sorted(self._supply.by_cluster.items(), key=lambda each: not each[1] & roomy):
                if (
                    mask & within
                    and all(offering_class.mask & mask for offering_class in offering_classes)
                    and (assignments := self._seat_all(offering_classes, mask, engines))
                ):
                    self._attempt.add(Placed(pending, cluster, assignments))
                    return

    def _least_crowded_first(self, pending: PendingReplicas) -> Iterator[int]:
        counts, allowed = self._attempt.clusters[pending], ~self._attempt.barred(pending)
        if not self._spread or not counts:
            yield allowed
            return
        by_count: dict[int, int] = {}
        for name, count in counts.items():
            by_count[count] = by_count.get(count, 0) | self._supply.by_cluster.get(name, 0)
        yield allowed & ~sum(by_count.values())
        for count in sorted(by_count):
            yield allowed & by_count[count]

    def _seat_all(
        self, offering_classes: tuple[OfferingClass, ...], within: int, engines: tuple[EngineShape, ...]
    ) -> tuple[Assignment, ...] | None:
        mark, nodes, unspent = (
            self._state.mark(),
            {s: self._nodes[s] for offering_class in offering_classes for s in offering_class.sources},
            self._unspent,
        )
        assignments = []
        for offering_class, engine in zip(offering_classes, engines, strict=True):
            if (found := self._assignment(offering_class, within, engine)) is None:
                self._state.undo(mark)
                self._nodes.update(nodes)
                self._unspent = unspent
                return None
            assignments.append(found[1])
        return tuple(assignments)

    def _assignment(
        self, offering_class: OfferingClass, within: int, engine: EngineShape
    ) -> tuple[Offering, Assignment] | None:
        state, mask = self._state, offering_class.mask & within
        if not mask:
            return None
        if roomy := mask & state.with_room(engine.fewest_devices):
            for offering in self._supply.among(roomy):
                if assignment := state.assign(offering, engine, may_add=0):
                    return offering, assignment
        if not offering_class.mask & self._unspent:
            return None
        growable = mask & state.growable
        planned = growable & self._unspent
        # The allocation counts a lot's nodes by source, without knowing that a gang's must come from one.
        unplanned = 0 if engine.is_one_pod else growable & ~planned
        owing = planned & state.below_minimum
        running = planned & (state.occupied | state.warm) & ~owing
        for candidates in (owing, running, planned & ~running & ~owing, unplanned):
            for offering in self._supply.among(candidates):
                if assignment := self._grow(offering_class, offering, engine):
                    return offering, assignment
        return None

    def _grow(self, offering_class: OfferingClass, offering: Offering, engine: EngineShape) -> Assignment | None:
        group = self._state.group(offering)
        before = len(group.free)
        may_add = 1 if engine.is_one_pod else sum(self._nodes[source] for source in offering_class.sources)
        assignment = self._state.assign(offering, engine, may_add)
        for _ in range(len(group.free) - before):
            unspent = [source for source in offering_class.sources if self._nodes[source]]
            source = next((each for each in unspent if each.mask & offering.bit), unspent[0])
            self._nodes[source] -= 1
            if not self._nodes[source]:
                self._unspent &= ~source.mask
        return assignment
