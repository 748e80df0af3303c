"""What one node holds, and what a pod takes of it."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import ge
from typing import NamedTuple

from earmark.api import labels, quantity
from earmark.api.inference_class import CPU_DRIVER, NVIDIA, Device
from earmark.matching.devices import SelectorError, selects
from earmark.planner.demand.shapes import EngineShape, PodShape, Request
from earmark.planner.refusals import Refusal

Amounts = tuple[int, ...]
"""All devices, then pods, then each device entry of the class, then each resource whose size is stated."""

Size = tuple[int, ...]
"""Amounts in dimensions that the caller names, so that different machines can be compared."""

PODS = "pods"
UNSTATED = 2**20
SELECTOR_FAILED = "selector failed"

_MAX_ASSIGNMENTS = 256


class Fit(NamedTuple):
    need: Amounts
    devices: tuple[Device, ...]
    """The class's entry that meets each request."""


def holds(free: Amounts, need: Amounts) -> bool:
    return all(map(ge, free, need))


def is_extended(resource: str) -> bool:
    """A node has none of it unless that is stated. For the rest, a size that nobody has stated does not constrain."""
    return resource not in (PODS, "cpu", "memory", "ephemeral-storage")


@lru_cache(maxsize=16384)
def demand_of(pod: PodShape) -> dict[str, int]:
    """By dimension: a resource, or a device class. All but pods are in thousandths."""
    amounts = Counter({name: amount for name, amount in pod.resources if amount} | {PODS: 1})
    for each in pod.requests:
        cores = math.ceil(pod.engine_millicores / 1000) if each.device_class == CPU_DRIVER else 1
        amounts[f"devices of {each.device_class}"] += 1000 * each.devices * cores
    return dict(amounts)


class Machine:
    def __init__(
        self,
        class_name: str,
        devices: Sequence[Device],
        resources: Mapping[str, int | str],
        overhead: Mapping[str, int],
    ) -> None:
        """The overhead is what DaemonSets take of each node."""
        self.class_name = class_name
        self._devices = tuple(devices)
        self._resources = {
            name: max(0, quantity.millis(value) - overhead.get(name, 0))
            for name, value in sorted(resources.items())
            if name != PODS
        }
        gpus = (index for index, each in enumerate(devices) if (each.driver, each.claim) == (NVIDIA, "DRA"))
        self._gpus = next(gpus, None)
        """The entry whose devices a request for nvidia.com/gpu takes too."""
        counts = [_units(each) for each in devices]
        claimable = sum(count for count, each in zip(counts, devices, strict=True) if each.claim == "DRA")
        pods = max(0, int(quantity.parse(resources.get(PODS, UNSTATED))) - overhead.get(PODS, 0))
        self.capacity: Amounts = (claimable, pods, *counts, *self._resources.values())
        self._fits: dict[PodShape, Fit | Refusal] = {}
        self._misfits: dict[EngineShape, Refusal | None] = {}
        self._needs: dict[EngineShape, tuple[Amounts, ...]] = {}

    def fit(self, pod: PodShape) -> Fit | Refusal:
        """How the pod sits on an empty node."""
        if pod not in self._fits:
            self._fits[pod] = self._fit(pod)
        return self._fits[pod]

    def takes(self, pod: PodShape) -> bool:
        return isinstance(self.fit(pod), Fit)

    def room(self, free: Amounts, dimensions: Sequence[str]) -> Size:
        by_name = Counter(dict(zip(self._resources, free[2 + len(self._devices) :], strict=True)) | {PODS: free[1]})
        for each, count in zip(self._devices, free[2:], strict=False):
            by_name[f"devices of {each.device_class_name}"] += 1000 * count * (each.claim == "DRA")
        if self._gpus is not None and labels.NVIDIA_GPU in by_name:
            by_name[labels.NVIDIA_GPU] = min(by_name[labels.NVIDIA_GPU], 1000 * free[2 + self._gpus])
        return tuple(max(0, by_name.get(each, 0 if is_extended(each) else 2**70)) for each in dimensions)

    def misfit(self, engine: EngineShape) -> Refusal | None:
        if engine not in self._misfits:
            self._misfits[engine] = self._misfit(engine)
        return self._misfits[engine]

    def _misfit(self, engine: EngineShape) -> Refusal | None:
        for pod in dict.fromkeys(engine.pods):
            if isinstance(fit := self.fit(pod), Refusal):
                return fit
        if not self.total(engine)[0]:
            return Refusal("no claimable device", f"only Synthetic devices of class {self.class_name} match")
        return None

    def needs(self, engine: EngineShape) -> tuple[Amounts, ...]:
        """What each pod of one copy takes, even if the class has since changed so that it would not be placed here."""
        if (needs := self._needs.get(engine)) is None:
            needs = self._needs[engine] = tuple(map(self.held_by, engine.pods))
        return needs

    def total(self, engine: EngineShape) -> Amounts:
        return tuple(engine.copies * sum(amounts) for amounts in zip(*self.needs(engine), strict=True))

    def fewest_nodes(self, engine: EngineShape) -> int:
        """A lower bound, which equal pods reach."""
        needs = [need for need in self.needs(engine) if need[0]]
        per_node = min(size // amount for size, amount in zip(self.capacity, min(needs), strict=True) if amount)
        by_amount = (
            -(-amount // size) for amount, size in zip(self.total(engine), self.capacity, strict=True) if amount
        )
        return max(len(needs), -(-len(needs) * engine.copies // per_node), *by_amount)

    def held_by(self, pod: PodShape) -> Amounts:
        if isinstance(fit := self.fit(pod), Fit):
            return fit.need
        by_class = {each.device_class_name: index for index, each in enumerate(self._devices)}
        claims = [(each, by_class[each.device_class]) for each in pod.requests if each.device_class in by_class]
        return self._need(pod, claims)

    def _fit(self, pod: PodShape) -> Fit | Refusal:
        choices = []
        for request in pod.requests:
            if isinstance(matching := self._matching(request), Refusal):
                return matching
            choices.append(matching)
        refusal = None
        for entries in itertools.islice(itertools.product(*choices), _MAX_ASSIGNMENTS):
            devices = tuple(self._devices[index] for index in entries)
            claims = list(zip(pod.requests, entries, strict=True))
            need = self._need(pod, claims)
            if not (problem := self._shortage(pod, claims, need)):
                return Fit(need, devices)
            refusal = refusal or problem
        assert refusal
        return refusal

    def _matching(self, request: Request) -> list[int] | Refusal:
        # A selector may read a key that only some drivers publish, so an error rules out that device and no other.
        matching, errors = [], []
        for index, device in enumerate(self._devices):
            try:
                if request.device_class in (None, device.device_class_name) and all(
                    selects(each, device) for each in request.selectors
                ):
                    matching.append(index)
            except SelectorError as error:
                errors.append(error)
        if matching:
            return matching
        if errors and len(errors) == len(self._devices):
            return Refusal(SELECTOR_FAILED, f"request {request.name} on class {self.class_name}: {errors[0]}")
        return Refusal("no matching device", f"request {request.name} on class {self.class_name}")

    def _need(self, pod: PodShape, claims: list[tuple[Request, int]]) -> Amounts:
        counts = [0] * len(self._devices)
        for request, index in claims:
            device = self._devices[index]
            if device.claim == "DRA":
                shared = device.driver == CPU_DRIVER
                counts[index] += request.devices * (math.ceil(pod.engine_millicores / 1000) if shared else 1)
        resources = dict(pod.resources)
        if self._gpus is not None:
            counts[self._gpus] += resources.get(labels.NVIDIA_GPU, 0) // 1000
        return (sum(counts), 1, *counts, *(resources.get(name, 0) for name in self._resources))

    def _shortage(self, pod: PodShape, claims: list[tuple[Request, int]], need: Amounts) -> Refusal | None:
        for request, index in claims:
            device = self._devices[index]
            if device.driver == CPU_DRIVER and device.claim == "DRA" and not pod.engine_millicores:
                return Refusal(
                    "no CPU request", f"a {CPU_DRIVER} claim is sized by the engine's resources.requests.cpu"
                )
            if device.claim == "Synthetic" and request.devices > device.count:
                return self._too_small(device.name, request.devices, device.count)
        names = ["pods", *(each.name for each in self._devices), *self._resources]
        for position, (name, wanted, present) in enumerate(zip(names, need[1:], self.capacity[1:], strict=True)):
            if wanted > present:
                return self._too_small(name, wanted, present, in_millis=position > len(self._devices))
        return None

    def _too_small(self, name: str, wanted: int, present: int, *, in_millis: bool = False) -> Refusal:
        needs, has, short = (quantity.text(each) if in_millis else each for each in (wanted, present, wanted - present))
        return Refusal(
            "node too small", f"a pod needs {needs} {name}, class {self.class_name} has {has}: {short} short"
        )


def _units(device: Device) -> int:
    """Pods share a CPU device, so it counts by the core."""
    if device.driver != CPU_DRIVER or device.claim != "DRA":
        return device.count
    cores = next((each.value for name, each in device.capacity.items() if name.rpartition("/")[2] == "cpu"), UNSTATED)
    return device.count * min(int(quantity.parse(cores)), UNSTATED)
