"""One cluster's offerings as pods see them: a size in each of a few dimensions, and a cost."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from earmark.api import labels, quantity
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.shapes import PodShape
from earmark.planner.refusals import Reason, Refusal
from earmark.planner.supply.device_plugins import PLUGINS
from earmark.planner.supply.filters import Refused
from earmark.planner.supply.machines import PODS, Size, demand_of, gpu_resource, neuron_dimension, shared_gpu_dimension
from earmark.planner.supply.offerings import Offering
from earmark.planner.supply.supply import Supply

Floats = np.ndarray[Any, np.dtype[np.float64]]

BASIC_DIMENSIONS = (PODS, "cpu", "memory")
"""Every index begins with these."""


def offering_index_for(supply: Supply, cluster: str, kinds: Iterable[PodNeeds]) -> "OfferingIndex":
    """Return an index of a cluster's offerings in every dimension that these kinds of pod use."""
    shapes = {needs.shape for needs in kinds}
    used = {dimension for shape in shapes for dimension in demand_of(shape)}
    # Pods that claim GPUs and pods that request them as a resource compete for the same devices.
    claimed = {resource for shape in shapes for resource in _claimed_gpus(supply, shape)}
    used |= set(map(shared_gpu_dimension, claimed & used))
    if {labels.NEURON, labels.NEURON_CORE} <= used:
        used |= {neuron_dimension(machine.cores_per_neuron_device) for machine in supply.by_machine}
    key = cluster, (*BASIC_DIMENSIONS, *sorted(used - set(BASIC_DIMENSIONS)))
    if key not in supply.pod_indexes:
        supply.pod_indexes[key] = OfferingIndex(supply, *key)
    index: OfferingIndex = supply.pod_indexes[key]
    return index


def _claimed_gpus(supply: Supply, shape: PodShape) -> dict[str, int]:
    """Count the GPUs that a pod claims, in thousandths, by the extended resource that names the same devices."""
    claimed: dict[str, int] = {}
    for request in shape.requests:
        if driver := supply.gpu_classes.get(request.device_class or ""):
            claimed[gpu_resource(driver)] = claimed.get(gpu_resource(driver), 0) + 1000 * request.devices
    return claimed


class OfferingIndex:
    """Answers quickly which of a cluster's offerings are large enough for some pods, and which are the best value."""

    def __init__(self, supply: Supply, cluster: str, dimensions: tuple[str, ...]) -> None:
        self._supply, self.dimensions = supply, dimensions
        self.everything = supply.by_cluster.get(cluster, 0)
        self.filter = supply.filter_for(self.everything)
        self._machines = {
            machine: mask & self.everything for machine, mask in supply.by_machine.items() if mask & self.everything
        }
        self.sizes = {machine: machine.room(machine.capacity, dimensions) for machine in self._machines}
        per_device = {machine.cores_per_neuron_device for machine in self._machines}
        self._neuron_dimensions = {neuron_dimension(cores): cores for cores in per_device if cores}
        self._thresholds = [self._thresholds_of(index) for index in range(len(dimensions))]
        self._rented = [offering for offering in supply.among(self.everything) if not offering.reservation]
        self._positions = np.array([offering.bit.bit_length() - 1 for offering in self._rented], dtype=np.int64)
        rooms = np.array([self.sizes[offering.machine] for offering in self._rented], dtype=np.float64)
        self._node_share_per_unit = 1 / np.maximum(rooms.reshape(-1, len(dimensions)).T, 1e-9)
        self._costs = np.array([max(offering.cost, 1e-6) for offering in self._rented])
        self._values: dict[Size, float] = {}
        self._claimable: dict[PodShape, int] = {}

    def _thresholds_of(self, index: int) -> tuple[list[int], list[int]]:
        """Return each size that is sold in one dimension, and the offerings that have at least that."""
        by_size: dict[int, int] = {}
        for machine, mask in self._machines.items():
            by_size[self.sizes[machine][index]] = by_size.get(self.sizes[machine][index], 0) | mask
        masks = [0]
        for size in sorted(by_size, reverse=True):
            masks.append(masks[-1] | by_size[size])
        return sorted(by_size), masks[::-1]

    def size_of(self, needs: PodNeeds) -> Size:
        """Return what one such pod takes in each of the index's dimensions."""
        amounts = demand_of(needs.shape)
        if len(self.dimensions) > len(BASIC_DIMENSIONS):
            claimed = _claimed_gpus(self._supply, needs.shape)
            amounts = amounts | {
                shared_gpu_dimension(resource): amounts.get(resource, 0) + claimed.get(resource, 0)
                for resource in (*amounts, *claimed)
            }
            for dimension, per_device in self._neuron_dimensions.items():
                amounts[dimension] = amounts.get(labels.NEURON_CORE, 0) + per_device * amounts.get(labels.NEURON, 0)
        return tuple(amounts.get(dimension, 0) for dimension in self.dimensions)

    def holding(self, size: Sequence[int]) -> int:
        """Return the offerings whose empty node has at least this size."""
        mask = self.everything
        for amount, (sizes, masks) in zip(size, self._thresholds, strict=True):
            mask &= masks[bisect_left(sizes, amount)]
        return mask

    def allowed(self, needs: PodNeeds) -> int:
        """Return the offerings that such a pod may use and fits."""
        mask = self.filter.allowed(needs.constraints) & self.holding(self.size_of(needs))
        if needs.shape.requests:
            if needs.shape not in self._claimable:
                misfits = sum(refused for refused, _ in self._misfits(needs.shape))
                self._claimable[needs.shape] = self.everything & ~misfits
            mask &= self._claimable[needs.shape]
        return mask

    def _misfits(self, shape: PodShape) -> Refused:
        for machine, mask in self._machines.items():
            if isinstance(refusal := machine.fit(shape), Refusal):
                yield mask, refusal

    def refusals(self, needs: PodNeeds) -> Refused:
        """Yield the reasons against the offerings that are not `allowed`."""
        yield from self.filter.refusals(needs.constraints)
        if needs.shape.requests:
            yield from self._misfits(needs.shape)
        for name, amount, (sizes, masks) in zip(self.dimensions, self.size_of(needs), self._thresholds, strict=True):
            position = bisect_left(sizes, amount)
            if too_small := self.everything & ~masks[position]:
                yield too_small, _shortage(name, amount, largest=sizes[position - 1])

    def _as_flags(self, mask: int) -> Any:
        """Turn a mask into an array that says of each rented offering whether it is a member."""
        packed = np.frombuffer(mask.to_bytes(len(self._supply.offerings) // 8 + 1, "little"), dtype=np.uint8)
        return np.unpackbits(packed, bitorder="little")[self._positions].astype(bool)

    def _nodes_for(self, size: Sequence[int]) -> Floats:
        """Return how many nodes of each rented offering a size would fill, in its tightest dimension."""
        nodes: Floats = np.max(self._node_share_per_unit * np.array(size, dtype=np.float64)[:, None], axis=0)
        return nodes

    def value(self, size: Size) -> float:
        """Return the least that a pod of this size costs, on a node that is full of its like."""
        if size not in self._values:
            shares = self._nodes_for(size)
            prices = (shares * self._costs)[shares <= 1 + 1e-9]
            self._values[size] = float(prices.min()) if len(prices) else 1 + size[1] / 1000
        return self._values[size]

    def shortlist(
        self, mask: int, pod_size: Size, pods_per_node: int, remaining: Sequence[int], headroom: int, most: int
    ) -> list[Offering]:
        """Return the `most` best offerings for all `remaining` pods, and as many for a node of one kind of pod.

        If the pools' `headroom` is too small for the cheap offerings, few nodes come before cheap ones.
        """
        flags, nodes = self._as_flags(mask), self._nodes_for(remaining)
        if (flags & (nodes <= headroom + 1e-9)).any():
            flags &= nodes <= headroom + 1e-9
        else:
            flags &= nodes <= nodes[flags].min() * 1.001
        per_node = np.clip(np.floor(1 / self._nodes_for(pod_size) + 1e-9), 1, pods_per_node)
        by_machine: dict[object, Offering] = {}
        for scores in (self._costs * np.ceil(nodes - 1e-9), self._costs / per_node):
            ranked, listed_before = np.flatnonzero(flags)[np.argsort(scores[flags], kind="stable")], len(by_machine)
            for offering in map(self._rented.__getitem__, ranked.tolist()):
                by_machine.setdefault(offering.machine, offering)
                if len(by_machine) - listed_before == most:
                    break
        return list(by_machine.values())


def _shortage(name: str, amount: int, largest: int) -> Refusal:
    if not largest:
        fabric = "a pool with fabric EFA and " if name == labels.EFA else ""
        plugin = (
            f"on EKS it needs {fabric}a device plugin that runs on the pool's nodes, and " if name in PLUGINS else ""
        )
        return Refusal(Reason.RESOURCE_NOT_OFFERED, f"{name}; {plugin}an InstanceType or a NodeOverlay can add it")
    wanted, most, short = map(str if name == PODS else quantity.text, (amount, largest, amount - largest))
    return Refusal(Reason.NODE_TOO_SMALL, f"it needs {wanted} {name}, they have up to {most}: {short} short")
