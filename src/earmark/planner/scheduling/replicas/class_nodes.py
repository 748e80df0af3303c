"""The nodes of one offering class while an allocation is packed: where there is room, and where more may be added."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator

from earmark.planner.demand.replicas import Assignment
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.scheduling.replicas.offering_classes import OfferingClass, Source
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply.masks import masks_by_key, positions_in


class ClassNodes:
    """Finds nodes within an offering class, and adds no more new ones than were allocated to it.

    Its masks have a bit for each of the class's own offerings, so that their length does not grow with the fleet's.
    """

    def __init__(
        self,
        state: FleetState,
        offering_class: OfferingClass,
        allocated: dict[Source, int],
        engines: Counter[EngineShape],
    ) -> None:
        """The `engines` are those that were allocated to the class."""
        self._state, self._machine, self.offerings = state, offering_class.machine, offering_class.offerings
        self._source_of = {offering: source for source in offering_class.sources for offering in source.offerings}
        self.by_cluster = masks_by_key(enumerate(offering.cluster for offering in self.offerings))
        self._by_source = masks_by_key(enumerate(map(self._source_of.get, self.offerings)))
        self._growable = sum(self._by_source[source] for source in offering_class.sources)
        self._nodes_left = {source: allocated[source] for source in offering_class.sources if allocated[source]}
        self._all_left = sum(self._nodes_left.values())
        self._allocated = sum(self._by_source[source] for source in self._nodes_left)
        self._running = self._below_minimum = 0
        self._by_most_free: dict[int, int] = {}
        self._refused: dict[tuple[EngineShape, bool], int] = {}
        """Where an engine of several pods has not fitted, with new nodes or without."""
        running = set(state.supply.among(offering_class.mask & (state.occupied | state.warm)))
        for index, offering in enumerate(self.offerings):
            if offering in running:
                self._running |= 1 << index
                self._index_room(index, 0)
            if offering.pool.minimum and state.pool_nodes[offering.pool] < offering.pool.minimum:
                self._below_minimum |= 1 << index

        self._idle_devices = 0
        """On the nodes that have been added."""
        self._single_pods: Counter[int] = Counter()
        """By size, the devices of the engines of one pod that are still to come."""
        for engine, count in engines.items():
            if engine.is_one_pod:
                self._single_pods[engine.devices] += count * engine.devices
        self._sharing_gangs = {engine: count for engine, count in engines.items() if self._shares_nodes(engine)}

    def _shares_nodes(self, engine: EngineShape) -> bool:
        """Return whether an engine has pods that need a node each, and that leave room there."""
        devices = [need[0] for need in self._machine.needs(engine) if need[0]]
        return len(devices) > 1 and min(devices) < self._machine.capacity[0]

    def on_clusters(self, names: Iterable[str]) -> int:
        mask = 0
        for name in names:
            mask |= self.by_cluster.get(name, 0)
        return mask

    def with_room(self, engine: EngineShape) -> int:
        mask = 0
        for most_free, offerings in self._by_most_free.items():
            if most_free >= engine.fewest_devices:
                mask |= offerings
        return mask if engine.is_one_pod else mask & ~self._refused.get((engine, True), 0)

    def possible(self, engine: EngineShape, *, sparingly: bool) -> int:
        """Return the offerings that might take an engine.

        Used `sparingly`, that is only those with room, unless single pods to come could fill what new nodes leave.
        """
        with_room = self.with_room(engine)
        if sparingly and with_room:
            left_over = self._machine.fewest_nodes(engine) * self._machine.capacity[0] - engine.devices
            fillers = sum(devices for size, devices in self._single_pods.items() if size <= engine.fewest_devices)
            if left_over and fillers < self._idle_devices + left_over:
                return with_room
        if engine.is_one_pod or not self._nodes_left:
            return with_room | (self._growable & self._allocated)
        return with_room | (self._growable & ~self._refused.get((engine, True), 0))

    def assign(self, engine: EngineShape, within: int, *, evenly: bool) -> tuple[str, Assignment] | None:
        """Take room for an engine: on nodes that exist if possible, and otherwise on new ones.

        Returns the cluster too. `evenly` levels the nodes while gangs are to come, which need room on several at once.
        """
        state, evenly = self._state, evenly and bool(self._sharing_gangs)
        for index, may_add in self._candidates(engine, within, evenly):
            offering = self.offerings[index]
            if may_add and state.is_at_limit(offering):
                self._growable &= ~(1 << index)
                if not state.group(offering).rooms:
                    continue
            group = state.group(offering)
            nodes_before, most_free = len(group.nodes), group.most_free
            if evenly:
                assignment = state.assign_pods(offering, engine, may_add, evenly=True)
            else:
                assignment = state.assign(offering, engine, may_add)
            if assignment:
                self._index_room(index, most_free)
                self._record(index, engine, len(group.nodes) - nodes_before)
                return offering.cluster, assignment
            if not engine.is_one_pod:
                key = engine, may_add >= min(self._all_left, self._machine.fewest_nodes(engine))
                self._refused[key] = self._refused.get(key, 0) | 1 << index
        return None

    def _candidates(self, engine: EngineShape, within: int, evenly: bool) -> Iterator[tuple[int, int]]:
        """Yield the index of each offering to try, and how many nodes it may add."""
        with_room = within & self.with_room(engine)
        if evenly:
            yield from ((index, self._left_for(index)) for index in positions_in(with_room))
        elif with_room:
            yield from ((index, 0) for index in positions_in(with_room & ~self._refused.get((engine, False), 0)))
        if not self._nodes_left:
            return
        growable = within & self._growable & ~self._refused.get((engine, True), 0)
        allocated = growable & self._allocated
        below_minimum = allocated & self._below_minimum
        running = allocated & self._running & ~below_minimum
        for mask in (below_minimum, running, allocated & ~running & ~below_minimum):
            indexes: Iterable[int] = positions_in(mask)
            if evenly:  # Gangs get the large groups, and single pods the small ones.
                indexes = sorted(indexes, key=self._left_for, reverse=not engine.is_one_pod)
            yield from ((index, self._left_for(index)) for index in indexes)
        if not engine.is_one_pod:
            # The allocation counts a class's nodes by source, without knowing that a gang's must come from one.
            may_add = min(self._all_left, self._machine.fewest_nodes(engine))
            yield from ((index, may_add) for index in positions_in(growable))

    def _left_for(self, index: int) -> int:
        source = self._source_of.get(self.offerings[index])
        return self._nodes_left.get(source, 0) if source else 0

    def _record(self, index: int, engine: EngineShape, added: int) -> None:
        """Count an engine as placed, and its new nodes against their own source or else another."""
        self._idle_devices = max(0, self._idle_devices + added * self._machine.capacity[0] - engine.devices)
        if engine.is_one_pod:
            self._single_pods[engine.devices] -= engine.devices
        elif (left := self._sharing_gangs.pop(engine, 1) - 1) > 0:
            self._sharing_gangs[engine] = left
        if not added:
            return
        offering, bit = self.offerings[index], 1 << index
        self._running |= bit
        self._all_left -= added
        for key, refused in self._refused.items():
            self._refused[key] = refused & ~bit
        for _ in range(added):
            source = self._source_of[offering] if self._left_for(index) else next(iter(self._nodes_left))
            self._nodes_left[source] -= 1
            if not self._nodes_left[source]:
                del self._nodes_left[source]
                self._allocated &= ~self._by_source[source]
        if self._below_minimum & bit and self._state.pool_nodes[offering.pool] >= offering.pool.minimum:
            for other in positions_in(self._below_minimum):
                self._below_minimum ^= (self.offerings[other].pool is offering.pool) << other

    def copy(self) -> "ClassNodes":
        """Return a copy to go back to, should the state's changes be undone."""
        saved = copy.copy(self)
        saved._nodes_left, saved._by_most_free = self._nodes_left.copy(), self._by_most_free.copy()
        saved._single_pods, saved._sharing_gangs = self._single_pods.copy(), self._sharing_gangs.copy()
        saved._refused = self._refused.copy()
        return saved

    def _index_room(self, index: int, most_free_before: int) -> None:
        if (most_free := self._state.group(self.offerings[index]).most_free) != most_free_before:
            for devices in filter(None, (most_free_before, most_free)):
                self._by_most_free[devices] = self._by_most_free.get(devices, 0) ^ 1 << index
