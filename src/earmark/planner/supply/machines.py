"""What one node holds, and what a pod takes of it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from operator import ge
from typing import NamedTuple

from earmark.api import labels, quantity
from earmark.api.inference_class import CPU_DRIVER, Device
from earmark.matching.devices import DeviceFacts, SelectorError, compiled
from earmark.planner.demand.shapes import EngineShape, PodShape, Request
from earmark.planner.refusals import Reason, Refusal

Amounts = tuple[int, ...]
"""Amounts of one machine: all devices, then pods, then each device entry of the class, then each stated resource."""

Size = tuple[int, ...]
"""Amounts in dimensions that the caller names, so that different machines can be compared."""

PODS = "pods"
UNSTATED = 2**20
"""Stands in for a count that nobody has stated, and that therefore limits nothing."""
SELECTOR_FAILED = Reason.SELECTOR_FAILED

_UNLIMITED = 2**70
_MAX_ASSIGNMENTS = 256
_DEVICES_OF, _GPUS_OF = "devices of ", "GPUs of "
_CORES_IN = "cores in Neuron devices of "


class Fit(NamedTuple):
    """How a pod sits on a machine."""

    need: Amounts
    devices: tuple[Device, ...]
    """The class's entry that meets each of its requests."""


def holds(free: Amounts, need: Amounts) -> bool:
    return all(map(ge, free, need))


def is_extended(resource: str) -> bool:
    """Return whether a node lacks the resource unless it is stated. Other resources are unlimited until stated."""
    return resource not in (PODS, "cpu", "memory", "ephemeral-storage")


def is_gpu_resource(resource: str) -> bool:
    """Return whether an extended resource counts whole GPUs, as `nvidia.com/gpu` and `amd.com/gpu` do."""
    return resource.endswith("/gpu")


def gpu_resource(driver: str) -> str:
    """Return the extended resource that names the same GPUs as a DRA driver: `amd.com/gpu` for `gpu.amd.com`."""
    return f"{driver.removeprefix('gpu.')}/gpu"


def shared_gpu_dimension(resource: str) -> str:
    """Return the dimension that counts a vendor's GPUs, whether pods claim them or request this resource."""
    return _GPUS_OF + resource


def neuron_dimension(cores_per_device: int) -> str:
    """Return the dimension that counts the cores of such Neuron devices, whether pods request cores or devices."""
    return f"{_CORES_IN}{cores_per_device}"


def claimed_devices(pod: PodShape) -> Counter[str]:
    """Count the devices that a placed pod claims, by device class. A shared CPU device counts by the core."""
    counts: Counter[str] = Counter()
    for request in pod.requests:
        cores = math.ceil(pod.engine_millicores / 1000) if request.device_class == CPU_DRIVER else 1
        counts[str(request.device_class)] += request.devices * cores
    return counts


@lru_cache(maxsize=16384)
def demand_of(pod: PodShape) -> dict[str, int]:
    """Return what a pod takes in each dimension: a resource, or a device class. All but pods are in thousandths."""
    resources = {name: amount for name, amount in pod.resources if amount}
    return resources | {PODS: 1} | {_DEVICES_OF + name: 1000 * count for name, count in claimed_devices(pod).items()}


class Machine:
    """The shape of a node: its devices and resources, less what DaemonSets take. It remembers how each pod fits."""

    def __init__(
        self,
        class_name: str,
        devices: Sequence[Device],
        resources: Mapping[str, int | str],
        overhead: Mapping[str, int],
        daemons: Iterable[PodShape] = (),
    ) -> None:
        """The `overhead` is in the dimensions of `demand_of`. The devices that the `daemons` take come off as well."""
        self.class_name = class_name
        self._devices = tuple(devices)
        self.device_facts = tuple(map(DeviceFacts, devices))
        self._resources = {
            name: max(0, quantity.millis(value) - overhead.get(name, 0))
            for name, value in sorted(resources.items())
            if name != PODS
        }
        neuron, cores = (quantity.millis(resources.get(name, 0)) for name in (labels.NEURON, labels.NEURON_CORE))
        self.cores_per_neuron_device = cores // neuron if neuron else 0
        self._gpu_entries: dict[str, list[int]] = {}
        """By extended resource: the device entries that are the same GPUs, so that none is promised twice."""
        for index, device in enumerate(devices):
            if device.is_gpu:
                self._gpu_entries.setdefault(gpu_resource(device.driver), []).append(index)
        counts = [_units(device) for device in devices]
        claimable = sum(count for count, device in zip(counts, devices, strict=True) if device.claim == "DRA")
        pods = max(0, int(quantity.parse(resources.get(PODS, UNSTATED))) - overhead.get(PODS, 0))
        self.capacity: Amounts = (claimable, pods, *counts, *self._resources.values())
        self._selected: dict[tuple[tuple[str, ...], str | None], tuple[list[int], list[str]]] = {}
        self._fits: dict[PodShape, Fit | Refusal] = {}
        self._misfits: dict[EngineShape, Refusal | None] = {}
        self._needs: dict[EngineShape, tuple[Amounts, ...]] = {}
        self._totals: dict[EngineShape, Amounts] = {}
        self._fewest_nodes: dict[EngineShape, int] = {}
        for daemon in daemons:
            self._give_devices_to(daemon)

    def _give_devices_to(self, daemon: PodShape) -> None:
        gpus = tuple((name, amount) for name, amount in daemon.resources if name in self._gpu_entries)
        wanted, free = self.held_by(daemon._replace(resources=gpus)), list(self.capacity)
        for index in range(2, 2 + len(self._devices)):
            taken = min(wanted[index], free[index])
            free[0], free[index] = free[0] - taken, free[index] - taken
        self.capacity, self._fits = tuple(free), {}

    def fit(self, pod: PodShape) -> Fit | Refusal:
        """Return how the pod sits on an empty node, or why it does not."""
        if pod not in self._fits:
            self._fits[pod] = self._fit(pod)
        return self._fits[pod]

    def takes(self, pod: PodShape) -> bool:
        return isinstance(self.fit(pod), Fit)

    def states(self, resource: str) -> bool:
        """Return whether somebody has said how much of the resource it has."""
        return resource in self._resources

    def room(self, free: Amounts, dimensions: Sequence[str]) -> Size:
        """Express what is free on a node in the dimensions of `demand_of` and `shared_gpu_dimension`."""
        free_devices, free_resources = free[2 : 2 + len(self._devices)], free[2 + len(self._devices) :]
        room = dict(zip(self._resources, free_resources, strict=True)) | {PODS: free[1]}
        for device, count in zip(self._devices, free_devices, strict=True):
            if device.claim == "DRA":
                dimension = f"{_DEVICES_OF}{device.device_class_name}"
                room[dimension] = room.get(dimension, 0) + 1000 * count
        for resource, entries in self._gpu_entries.items():
            gpus = room[_GPUS_OF + resource] = 1000 * sum(free_devices[index] for index in entries)
            if resource in room:
                room[resource] = min(room[resource], gpus)
        if per_device := self.cores_per_neuron_device:
            cores = room[neuron_dimension(per_device)] = room[labels.NEURON_CORE]
            room[labels.NEURON] = min(room[labels.NEURON], cores // (1000 * per_device) * 1000)
        return tuple(max(0, room.get(dimension, _unstated_room(dimension))) for dimension in dimensions)

    def misfit(self, engine: EngineShape) -> Refusal | None:
        """Return why an engine cannot run on such nodes, or None if it can."""
        if engine not in self._misfits:
            self._misfits[engine] = self._misfit(engine)
        return self._misfits[engine]

    def _misfit(self, engine: EngineShape) -> Refusal | None:
        for pod in dict.fromkeys(engine.pods):
            if isinstance(fit := self.fit(pod), Refusal):
                return fit
        if not self.total(engine)[0]:
            return Refusal(Reason.NO_CLAIMABLE_DEVICE, f"only Synthetic devices of class {self.class_name} match")
        return None

    def needs(self, engine: EngineShape) -> tuple[Amounts, ...]:
        """Return what each pod of one copy takes, even if the class has since changed so that it no longer fits."""
        if (needs := self._needs.get(engine)) is None:
            needs = self._needs[engine] = tuple(map(self.held_by, engine.pods))
        return needs

    def total(self, engine: EngineShape) -> Amounts:
        """Return what all pods of all the engine's copies take."""
        if (total := self._totals.get(engine)) is None:
            by_dimension = zip(*self.needs(engine), strict=True)
            total = self._totals[engine] = tuple(engine.copies * sum(amounts) for amounts in by_dimension)
        return total

    def fewest_nodes(self, engine: EngineShape) -> int:
        """Return a lower bound on the nodes that an engine takes. An engine of equal pods reaches it."""
        if (nodes := self._fewest_nodes.get(engine)) is None:
            nodes = self._fewest_nodes[engine] = self._count_nodes(engine)
        return nodes

    def _count_nodes(self, engine: EngineShape) -> int:
        needs = [need for need in self.needs(engine) if need[0]]
        per_node = min(size // amount for size, amount in zip(self.capacity, min(needs), strict=True) if amount)
        totals = zip(self.total(engine), self.capacity, strict=True)
        by_amount = (-(-amount // max(1, size)) for amount, size in totals if amount)
        return max(len(needs), -(-len(needs) * engine.copies // max(1, per_node)), *by_amount)

    def held_by(self, pod: PodShape) -> Amounts:
        """Return what a pod that is on such a node takes of it, whether or not it would be placed there now."""
        if isinstance(fit := self.fit(pod), Fit):
            return fit.need
        by_class = {device.device_class_name: index for index, device in enumerate(self._devices)}
        known = (request for request in pod.requests if request.device_class in by_class)
        return self._need(pod, [(request, by_class[request.device_class]) for request in known])

    def held_in_total(self, requests: Mapping[str, int], devices: Mapping[str, int], gpus: int) -> Amounts:
        """Return what a node's ordinary pods take of it, from the totals in its NodeGroup's status.

        The count of `gpus` is used only where there are no `requests`, as in a status that release 0.1 wrote.
        """
        if not requests:
            requests = {next(iter(self._gpu_entries), labels.NVIDIA_GPU): 1000 * gpus}
        counts = [0] * len(self._devices)
        for name, count in devices.items():
            entries = [index for index, device in enumerate(self._devices) if device.device_class_name == name]
            self._take_from(entries, count, counts)
        return self._amounts(counts, requests, pods=requests.get(PODS, 1))

    def _fit(self, pod: PodShape) -> Fit | Refusal:
        """Try the ways to meet the pod's requests from the class's entries, and return the first that fits."""
        choices = []
        for request in pod.requests:
            if isinstance(matching := self._matching(request), Refusal):
                return matching
            choices.append(matching)
        first_refusal = None
        for entries in itertools.islice(itertools.product(*choices), _MAX_ASSIGNMENTS):
            claims = list(zip(pod.requests, entries, strict=True))
            need = self._need(pod, claims)
            if not (refusal := self._shortage(pod, claims, need)):
                return Fit(need, tuple(self._devices[index] for index in entries))
            first_refusal = first_refusal or refusal
        assert first_refusal
        return first_refusal

    def _matching(self, request: Request) -> list[int] | Refusal:
        """Return the indexes of the device entries that a request selects."""
        if (key := (request.selectors, request.device_class)) not in self._selected:
            self._selected[key] = self._select(*key)
        matching, errors = self._selected[key]
        if matching:
            return matching
        detail = f"request {request.name} on class {self.class_name}"
        if errors and len(errors) == len(self._devices):
            return Refusal(Reason.SELECTOR_FAILED, f"{detail}: {errors[0]}")
        return Refusal(Reason.NO_MATCHING_DEVICE, detail)

    def _select(self, selectors: tuple[str, ...], device_class: str | None) -> tuple[list[int], list[str]]:
        """Return the indexes of the class's entries that all the selectors match, and the errors that they gave."""
        matching, errors = [], []
        for index, device in enumerate(self._devices):
            if device_class not in (None, device.device_class_name):
                continue
            try:
                if all(compiled(selector).selects(self.device_facts[index]) for selector in selectors):
                    matching.append(index)
            except SelectorError as error:
                # A selector may read a key that only some drivers publish, so this rules out only the one device.
                errors.append(str(error))
        return matching, errors

    def _need(self, pod: PodShape, claims: Iterable[tuple[Request, int]]) -> Amounts:
        """Return what a pod takes when each of its requests is met from the entry with the index given."""
        counts = [0] * len(self._devices)
        for request, index in claims:
            device = self._devices[index]
            if device.claim == "DRA":
                cores = math.ceil(pod.engine_millicores / 1000) if device.driver == CPU_DRIVER else 1
                counts[index] += request.devices * cores
        return self._amounts(counts, dict(pod.resources), pods=1)

    def _amounts(self, counts: list[int], resources: Mapping[str, int], pods: int) -> Amounts:
        for resource, entries in self._gpu_entries.items():
            self._take_from(entries, resources.get(resource, 0) // 1000, counts)
        if self.cores_per_neuron_device and (neuron := resources.get(labels.NEURON)):
            cores = resources.get(labels.NEURON_CORE, 0) + neuron * self.cores_per_neuron_device
            resources = {**resources, labels.NEURON_CORE: cores}
        return (sum(counts), pods, *counts, *(resources.get(name, 0) for name in self._resources))

    def _take_from(self, entries: list[int], devices: int, counts: list[int]) -> None:
        """Add devices to the counts of these entries, filling them in turn. The last takes any excess."""
        for index in entries:
            taken = devices if index == entries[-1] else min(devices, max(0, self.capacity[2 + index] - counts[index]))
            counts[index] += taken
            devices -= taken

    def _shortage(self, pod: PodShape, claims: list[tuple[Request, int]], need: Amounts) -> Refusal | None:
        for request, index in claims:
            device = self._devices[index]
            if device.driver == CPU_DRIVER and device.claim == "DRA" and not pod.engine_millicores:
                detail = f"a {CPU_DRIVER} claim is sized by the engine's resources.requests.cpu"
                return Refusal(Reason.NO_CPU_REQUEST, detail)
            if request.watched > device.count:
                return self._too_small(device.name, request.watched, device.count)
            if device.claim == "Synthetic" and request.devices > device.count:
                return self._too_small(device.name, request.devices, device.count)
        names = [PODS, *(device.name for device in self._devices), *self._resources]
        for position, (name, wanted, present) in enumerate(zip(names, need[1:], self.capacity[1:], strict=True)):
            if wanted > present:
                return self._too_small(name, wanted, present, in_millis=position > len(self._devices))
        return None

    def _too_small(self, name: str, wanted: int, present: int, *, in_millis: bool = False) -> Refusal:
        needs, has, short = map(quantity.text if in_millis else str, (wanted, present, wanted - present))
        detail = f"a pod needs {needs} {name}, class {self.class_name} has {has}: {short} short"
        return Refusal(Reason.NODE_TOO_SMALL, detail)


def _unstated_room(dimension: str) -> int:
    # Where no DRA device is the same GPU as the resource, the resource's own dimension is the only limit.
    return _UNLIMITED if dimension.startswith((_GPUS_OF, _CORES_IN)) or not is_extended(dimension) else 0


def _units(device: Device) -> int:
    """Count what pods can take of a device entry. They share a CPU device, so that counts by the core."""
    if device.driver != CPU_DRIVER or device.claim != "DRA":
        return device.count
    stated = (capacity.value for name, capacity in device.capacity.items() if name.rpartition("/")[2] == "cpu")
    return device.count * min(int(quantity.parse(next(stated, UNSTATED))), UNSTATED)
