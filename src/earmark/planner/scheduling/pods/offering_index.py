"""One cluster's offerings as pods see them: a size in each of a few dimensions, and a cost."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from earmark.api import quantity
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.shapes import PodShape
from earmark.planner.refusals import Refusal
from earmark.planner.supply.machines import PODS, Size, demand_of
from earmark.planner.supply.offerings import Offering
from earmark.planner.supply.supply import Supply

Floats = np.ndarray[Any, np.dtype[np.float64]]


class OfferingIndex:
    def __init__(self, supply: Supply, cluster: str, dimensions: tuple[str, ...]) -> None:
        self._supply, self.dimensions = supply, dimensions
        self.everything, self.sites = supply.by_cluster.get(cluster, 0), supply.sites(cluster)
        self._machines = {
            each: mask & self.everything for each, mask in supply.by_machine.items() if mask & self.everything
        }
        self.sizes = {each: each.room(each.capacity, dimensions) for each in self._machines}
        self._steps = [self._thresholds(index) for index in range(len(dimensions))]
        self._rented = [each for each in supply.among(self.everything) if not each.reservation]
        self._positions = np.array([each.bit.bit_length() - 1 for each in self._rented], dtype=np.int64)
        rooms = np.array([self.sizes[each.machine] for each in self._rented], dtype=np.float64)
        self._shares = 1 / np.maximum(rooms.reshape(-1, len(dimensions)).T, 1e-9)
        self._costs = np.array([max(each.cost, 1e-6) for each in self._rented])
        self._values: dict[Size, float] = {}
        self._claimable: dict[PodShape, int] = {}

    def _thresholds(self, index: int) -> tuple[list[int], list[int]]:
        """Each size that is sold, and the offerings that have at least that."""
        by_size: dict[int, int] = {}
        for machine, mask in self._machines.items():
            by_size[self.sizes[machine][index]] = by_size.get(self.sizes[machine][index], 0) | mask
        masks = [0]
        for size in sorted(by_size, reverse=True):
            masks.append(masks[-1] | by_size[size])
        return sorted(by_size), masks[::-1]

    def size_of(self, needs: PodNeeds) -> Size:
        amounts = demand_of(needs.shape)
        return tuple(amounts.get(each, 0) for each in self.dimensions)

    def holding(self, size: Sequence[int]) -> int:
        mask = self.everything
        for amount, (sizes, masks) in zip(size, self._steps, strict=True):
            mask &= masks[bisect_left(sizes, amount)]
        return mask

    def allowed(self, needs: PodNeeds) -> int:
        mask = self.sites.allowed(needs.rules) & self.holding(self.size_of(needs))
        if needs.shape.requests:
            if needs.shape not in self._claimable:
                self._claimable[needs.shape] = self.everything & ~sum(each for each, _ in self._misfits(needs.shape))
            mask &= self._claimable[needs.shape]
        return mask

    def _misfits(self, shape: PodShape) -> Iterator[tuple[int, Refusal]]:
        for machine, mask in self._machines.items():
            if isinstance(refusal := machine.fit(shape), Refusal):
                yield mask, refusal

    def refusals(self, needs: PodNeeds) -> Iterator[tuple[int, Refusal]]:
        yield from self.sites.refusals(needs.rules)
        yield from self._misfits(needs.shape) if needs.shape.requests else ()
        for name, amount, (sizes, masks) in zip(self.dimensions, self.size_of(needs), self._steps, strict=True):
            if short := self.everything & ~masks[bisect_left(sizes, amount)]:
                most = sizes[bisect_left(sizes, amount) - 1]
                wanted, had, lack = (
                    each if name == PODS else quantity.text(each) for each in (amount, most, amount - most)
                )
                if most:
                    yield (
                        short,
                        Refusal("node too small", f"it needs {wanted} {name}, they have up to {had}: {lack} short"),
                    )
                else:
                    yield short, Refusal("resource not offered", f"{name}; an InstanceType or a NodeOverlay can add it")

    def _flags(self, mask: int) -> Any:
        packed = np.frombuffer(mask.to_bytes(len(self._supply.offerings) // 8 + 1, "little"), dtype=np.uint8)
        return np.unpackbits(packed, bitorder="little")[self._positions].astype(bool)

    def _nodes_for(self, size: Sequence[int]) -> Floats:
        return np.max(self._shares * np.array(size, dtype=np.float64)[:, None], axis=0)  # type: ignore[no-any-return]

    def value(self, size: Size) -> float:
        """The least that such a pod costs, on a node that is full of its like."""
        if size not in self._values:
            shares = self._nodes_for(size)
            prices = (shares * self._costs)[shares <= 1 + 1e-9]
            self._values[size] = float(prices.min()) if len(prices) else 1 + size[1] / 1000
        return self._values[size]

    def shortlist(
        self, mask: int, seed: Size, seeds: int, rest: Sequence[int], headroom: int, most: int
    ) -> list[Offering]:
        """The best for pods like the first, and for all that remain. Few nodes come before cheap ones if they must."""
        flags, nodes = self._flags(mask), self._nodes_for(rest)
        if not (flags & (nodes <= headroom + 1e-9)).any():
            flags &= nodes <= nodes[flags].min() * 1.001
        else:
            flags &= nodes <= headroom + 1e-9
        per_node = np.clip(np.floor(1 / self._nodes_for(seed) + 1e-9), 1, seeds)
        found: dict[object, Offering] = {}
        for scores in (self._costs * np.ceil(nodes - 1e-9), self._costs / per_node):
            ranked, before = np.flatnonzero(flags)[np.argsort(scores[flags], kind="stable")], len(found)
            for each in map(self._rented.__getitem__, ranked.tolist()):
                found.setdefault(each.machine, each)
                if len(found) - before == most:
                    break
        return list(found.values())
