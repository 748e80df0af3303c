"""Turns an allocation into nodes: the largest pods first, each deployment spread as far as the allocation allows."""

from collections import deque
from collections.abc import Iterator

from earmark.planner.demand.replicas import Assignment
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.scheduling.replicas.attempt import Attempt, PendingReplicas, Placed
from earmark.planner.scheduling.replicas.offering_classes import OfferingClass
from earmark.planner.scheduling.replicas.optimum import Allocation
from earmark.planner.supply.offerings import Offering


def pack(attempt: Attempt, allocation: Allocation, *, spread: bool) -> None:
    """Place the allocation's replicas. Any that does not fit where it was allocated stays pending."""
    packer = _Packer(attempt, allocation, spread)
    for pending, classes in sorted(_round_robin(allocation), key=lambda replica: _size(replica[0]), reverse=True):
        packer.place(pending, classes)


def _size(pending: PendingReplicas) -> tuple[object, ...]:
    largest = max(pending.demand.engines, key=lambda engine: engine.most_devices)
    return largest.most_devices, largest.devices, len(pending.demand.engines), largest.pods[-1].resources


def _round_robin(allocation: Allocation) -> Iterator[tuple[PendingReplicas, tuple[OfferingClass, ...]]]:
    """Hand each shape's shares to its deployments in turn, so that all of them get some of each offering class."""
    turns_by_shape: dict[PendingReplicas, deque[tuple[PendingReplicas, int]]] = {}
    for members, classes, count in allocation.shares:
        if members[0] not in turns_by_shape:
            turns_by_shape[members[0]] = deque((pending, pending.replicas) for pending in members)
        turns = turns_by_shape[members[0]]
        for _ in range(min(count, sum(left for _, left in turns))):
            pending, left = turns.popleft()
            yield pending, classes
            if left > 1:
                turns.append((pending, left - 1))


class _Packer:
    """Finds nodes within the allocated offering classes, and adds no more new nodes than were allocated."""

    def __init__(self, attempt: Attempt, allocation: Allocation, spread: bool) -> None:
        self._attempt, self._state, self._supply = attempt, attempt.state, attempt.state.supply
        self._spread = spread
        self._nodes_left = dict(allocation.nodes)
        self._with_nodes_left = sum(source.mask for source, nodes in self._nodes_left.items() if nodes)

    def place(self, pending: PendingReplicas, classes: tuple[OfferingClass, ...]) -> None:
        engines = pending.demand.engines
        for within in self._least_crowded_first(pending):
            if len(classes) == 1:
                if found := self._assign(classes[0], within, engines[0]):
                    self._attempt.add(Placed(pending, found[0].cluster, (found[1],)))
                    return
                continue
            with_room = self._state.with_room(engines[0].fewest_devices) & classes[0].mask
            for cluster, mask in sorted(self._supply.by_cluster.items(), key=lambda item: not item[1] & with_room):
                is_possible = mask & within and all(offering_class.mask & mask for offering_class in classes)
                if is_possible and (assignments := self._assign_all(classes, mask, engines)):
                    self._attempt.add(Placed(pending, cluster, assignments))
                    return

    def _least_crowded_first(self, pending: PendingReplicas) -> Iterator[int]:
        """Yield masks of clusters, beginning with those that have the fewest of the deployment's replicas."""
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

    def _assign_all(
        self, classes: tuple[OfferingClass, ...], within: int, engines: tuple[EngineShape, ...]
    ) -> tuple[Assignment, ...] | None:
        """Take room for every engine of a replica, or for none."""
        mark, with_nodes_left = self._state.mark(), self._with_nodes_left
        sources = (source for offering_class in classes for source in offering_class.sources)
        nodes_left = {source: self._nodes_left[source] for source in sources}
        assignments = []
        for offering_class, engine in zip(classes, engines, strict=True):
            if (found := self._assign(offering_class, within, engine)) is None:
                self._state.undo(mark)
                self._nodes_left.update(nodes_left)
                self._with_nodes_left = with_nodes_left
                return None
            assignments.append(found[1])
        return tuple(assignments)

    def _assign(
        self, offering_class: OfferingClass, within: int, engine: EngineShape
    ) -> tuple[Offering, Assignment] | None:
        """Take room for one engine: on nodes that exist if possible, and otherwise on new ones."""
        state, mask = self._state, offering_class.mask & within
        if not mask:
            return None
        if with_room := mask & state.with_room(engine.fewest_devices):
            for offering in self._supply.among(with_room):
                if assignment := state.assign(offering, engine, may_add=0):
                    return offering, assignment
        if not offering_class.mask & self._with_nodes_left:
            return None
        growable = mask & state.growable
        allocated = growable & self._with_nodes_left
        # The allocation counts a class's nodes by source, without knowing that a gang's must come from one.
        unallocated = 0 if engine.is_one_pod else growable & ~allocated
        below_minimum = allocated & state.below_minimum
        running = allocated & (state.occupied | state.warm) & ~below_minimum
        for candidates in (below_minimum, running, allocated & ~running & ~below_minimum, unallocated):
            for offering in self._supply.among(candidates):
                if assignment := self._grow(offering_class, offering, engine):
                    return offering, assignment
        return None

    def _grow(self, offering_class: OfferingClass, offering: Offering, engine: EngineShape) -> Assignment | None:
        """Assign an engine with new nodes, and count those against the class's sources."""
        group, sources = self._state.group(offering), offering_class.sources
        nodes_before = len(group.nodes)
        may_add = 1 if engine.is_one_pod else sum(self._nodes_left[source] for source in sources)
        assignment = self._state.assign(offering, engine, may_add)
        for _ in range(len(group.nodes) - nodes_before):
            unspent = [source for source in sources if self._nodes_left[source]]
            source = next((source for source in unspent if source.mask & offering.bit), unspent[0])
            self._nodes_left[source] -= 1
            if not self._nodes_left[source]:
                self._with_nodes_left &= ~source.mask
        return assignment
