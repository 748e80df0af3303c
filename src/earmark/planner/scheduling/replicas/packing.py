"""Turns an allocation into nodes: the largest pods first, each deployment spread as far as the allocation allows."""

from collections import Counter, deque
from collections.abc import Iterator

from earmark.planner.demand.replicas import Assignment
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.scheduling.replicas.attempt import Attempt, PendingReplicas, Placed
from earmark.planner.scheduling.replicas.class_nodes import ClassNodes
from earmark.planner.scheduling.replicas.offering_classes import OfferingClass
from earmark.planner.scheduling.replicas.optimum import Allocation


def pack(attempt: Attempt, allocation: Allocation, *, spread: bool, evenly: bool = False) -> None:
    """Place the allocation's replicas. Any that does not fit where it was allocated stays pending.

    `evenly` fills a group's nodes side by side and not one after another, which leaves gangs a node for each pod.
    """
    packer = _Packer(attempt, allocation, spread, evenly)
    # Single pods can use room that is scattered over node groups and clusters, so when spreading they come last.
    ranks = {pending: (spread and not pending.is_one_pod, *_size(pending)) for pending in attempt.missing}
    for pending, classes in sorted(_round_robin(allocation), key=lambda replica: ranks[replica[0]], reverse=True):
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
    """Chooses a cluster for each replica, among those on which its offering classes have nodes for it."""

    def __init__(self, attempt: Attempt, allocation: Allocation, spread: bool, evenly: bool) -> None:
        self._attempt, self._state, self._spread, self._evenly = attempt, attempt.state, spread, evenly
        engines: dict[OfferingClass, Counter[EngineShape]] = {}
        for members, classes, count in allocation.shares:
            for offering_class, engine in zip(classes, members[0].demand.engines, strict=True):
                engines.setdefault(offering_class, Counter())[engine] += count
        self._nodes = {key: ClassNodes(self._state, key, allocation.nodes, counts) for key, counts in engines.items()}

    def place(self, pending: PendingReplicas, classes: tuple[OfferingClass, ...]) -> None:
        engines, first = pending.demand.engines, self._nodes[classes[0]]
        if pending.is_one_pod:
            for within in self._least_crowded_first(pending, first):
                if found := first.assign(engines[0], within, evenly=self._evenly):
                    self._attempt.add(Placed(pending, found[0], (found[1],)))
                    return
            return
        # Single pods come in order of size, so later ones fill whatever they leave. These have to take more care.
        for sparingly in (True, False):
            possible = [
                self._nodes[offering_class].possible(engine, sparingly=sparingly)
                for offering_class, engine in zip(classes, engines, strict=True)
            ]
            for within in self._least_crowded_first(pending, first) if all(possible) else ():
                if self._place_within(pending, classes, [possible[0] & within, *possible[1:]]):
                    return

    def _least_crowded_first(self, pending: PendingReplicas, nodes: ClassNodes) -> Iterator[int]:
        """Yield masks of a class's offerings, beginning with the clusters that have the fewest of these replicas."""
        counts = self._attempt.clusters[pending]
        is_barred = pending.demand.min_clusters > 1 and bool(self._attempt.barred(pending))
        if not counts or not (self._spread or is_barred):
            yield -1
            return
        yield ~nodes.on_clusters(counts)
        for fewest in () if is_barred else sorted(set(counts.values())):
            yield nodes.on_clusters(name for name, count in counts.items() if count == fewest)

    def _place_within(self, pending: PendingReplicas, classes: tuple[OfferingClass, ...], masks: list[int]) -> bool:
        """Place a replica with each engine within a mask of its class, trying one cluster after another."""
        engines, first = pending.demand.engines, self._nodes[classes[0]]
        if len(engines) == 1:
            if found := first.assign(engines[0], masks[0], evenly=self._evenly):
                self._attempt.add(Placed(pending, found[0], (found[1],)))
            return bool(found)
        for untried in (masks[0] & first.with_room(engines[0]), masks[0] & ~first.with_room(engines[0])):
            while untried:
                cluster = first.offerings[(untried & -untried).bit_length() - 1].cluster
                untried &= ~first.by_cluster[cluster]
                here = [m & self._nodes[c].by_cluster.get(cluster, 0) for c, m in zip(classes, masks, strict=True)]
                if all(here) and self._assign_all(pending, classes, cluster, here):
                    return True
        return False

    def _assign_all(
        self, pending: PendingReplicas, classes: tuple[OfferingClass, ...], cluster: str, masks: list[int]
    ) -> bool:
        """Take room for every engine of a replica, or for none."""
        mark, assignments = self._state.mark(), dict[int, Assignment]()
        saved = {offering_class: self._nodes[offering_class].copy() for offering_class in classes}
        engines = pending.demand.engines
        for index in sorted(range(len(engines)), key=lambda index: -engines[index].most_devices):
            nodes = self._nodes[classes[index]]
            # An earlier engine may have added a node with room.
            within = masks[index] | (nodes.with_room(engines[index]) & nodes.by_cluster[cluster])
            if (found := nodes.assign(engines[index], within, evenly=self._evenly)) is None:
                if assignments:
                    self._state.undo(mark)
                    self._nodes.update(saved)
                return False
            assignments[index] = found[1]
        self._attempt.add(Placed(pending, cluster, tuple(assignments[index] for index in range(len(engines)))))
        return True
