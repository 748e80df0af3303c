"""Turns an allocation into seats: the largest pods first, each deployment spread as far as the allocation allows."""

from collections import deque
from collections.abc import Iterator

from earmark.planner.draft import Draft, Placed, Want
from earmark.planner.offerings import Offering
from earmark.planner.optimum import Allocation
from earmark.planner.replicas import Seat
from earmark.planner.shapes import EngineShape
from earmark.planner.supply import Lot


def pack(draft: Draft, allocation: Allocation, *, spread: bool) -> None:
    packer = _Packer(draft, allocation, spread)
    for want, lots in sorted(_dealt(allocation), key=lambda each: _size(each[0]), reverse=True):
        packer.place(want, lots)


def _size(want: Want) -> tuple[object, ...]:
    largest = max(want.demand.engines, key=lambda each: each.most_devices)
    return largest.most_devices, largest.devices, len(want.demand.engines), largest.pods[-1].resources


def _dealt(allocation: Allocation) -> Iterator[tuple[Want, tuple[Lot, ...]]]:
    """Deals each shape's shares round its deployments, so that every one of them gets some of each lot."""
    turns: dict[Want, deque[tuple[Want, int]]] = {}
    for wants, lots, count in allocation.shares:
        if wants[0] not in turns:
            turns[wants[0]] = deque((want, want.replicas) for want in wants)
        queue = turns[wants[0]]
        for _ in range(min(count, sum(left for _, left in queue))):
            want, left = queue.popleft()
            yield want, lots
            if left > 1:
                queue.append((want, left - 1))


class _Packer:
    def __init__(self, draft: Draft, allocation: Allocation, spread: bool) -> None:
        self._draft, self._ledger, self._platform = draft, draft.ledger, draft.ledger.platform
        self._spread = spread
        self._nodes = dict(allocation.nodes)
        self._unspent = sum(source.mask for source, nodes in self._nodes.items() if nodes)
        """Offerings whose source has nodes left."""

    def place(self, want: Want, lots: tuple[Lot, ...]) -> None:
        engines = want.demand.engines
        for within in self._least_crowded_first(want):
            if len(lots) == 1:
                if found := self._seat(lots[0], within, engines[0]):
                    self._draft.add(Placed(want, found[0].cluster, (found[1],)))
                    return
                continue
            roomy = self._ledger.with_room(engines[0].fewest_devices) & lots[0].mask
            for cluster, mask in sorted(self._platform.by_cluster.items(), key=lambda each: not each[1] & roomy):
                if (
                    mask & within
                    and all(lot.mask & mask for lot in lots)
                    and (seats := self._seat_all(lots, mask, engines))
                ):
                    self._draft.add(Placed(want, cluster, seats))
                    return

    def _least_crowded_first(self, want: Want) -> Iterator[int]:
        counts, allowed = self._draft.clusters[want], ~self._draft.barred(want)
        if not self._spread or not counts:
            yield allowed
            return
        by_count: dict[int, int] = {}
        for name, count in counts.items():
            by_count[count] = by_count.get(count, 0) | self._platform.by_cluster.get(name, 0)
        yield allowed & ~sum(by_count.values())
        for count in sorted(by_count):
            yield allowed & by_count[count]

    def _seat_all(
        self, lots: tuple[Lot, ...], within: int, engines: tuple[EngineShape, ...]
    ) -> tuple[Seat, ...] | None:
        mark, nodes, unspent = (
            self._ledger.mark(),
            {s: self._nodes[s] for lot in lots for s in lot.sources},
            self._unspent,
        )
        seats = []
        for lot, engine in zip(lots, engines, strict=True):
            if (found := self._seat(lot, within, engine)) is None:
                self._ledger.undo(mark)
                self._nodes.update(nodes)
                self._unspent = unspent
                return None
            seats.append(found[1])
        return tuple(seats)

    def _seat(self, lot: Lot, within: int, engine: EngineShape) -> tuple[Offering, Seat] | None:
        ledger, mask = self._ledger, lot.mask & within
        if not mask:
            return None
        if roomy := mask & ledger.with_room(engine.fewest_devices):
            for offering in self._platform.among(roomy):
                if seat := ledger.seat(offering, engine, may_add=0):
                    return offering, seat
        if not lot.mask & self._unspent:
            return None
        growable = mask & ledger.growable
        planned = growable & self._unspent
        # The allocation counts a lot's nodes by source, without knowing that a gang's must come from one.
        unplanned = 0 if engine.is_one_pod else growable & ~planned
        owing = planned & ledger.below_minimum
        running = planned & (ledger.occupied | ledger.warm) & ~owing
        for candidates in (owing, running, planned & ~running & ~owing, unplanned):
            for offering in self._platform.among(candidates):
                if seat := self._grow(lot, offering, engine):
                    return offering, seat
        return None

    def _grow(self, lot: Lot, offering: Offering, engine: EngineShape) -> Seat | None:
        group = self._ledger.group(offering)
        before = len(group.free)
        may_add = 1 if engine.is_one_pod else sum(self._nodes[source] for source in lot.sources)
        seat = self._ledger.seat(offering, engine, may_add)
        for _ in range(len(group.free) - before):
            unspent = [source for source in lot.sources if self._nodes[source]]
            source = next((each for each in unspent if each.mask & offering.bit), unspent[0])
            self._nodes[source] -= 1
            if not self._nodes[source]:
                self._unspent &= ~source.mask
        return seat
