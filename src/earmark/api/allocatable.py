"""What each cloud keeps back from a node's pods, and how a pool's settings change that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from earmark.api import labels, quantity
from earmark.api.inference_class import InferenceClass, MachineWithDisk
from earmark.api.instance_type import InstanceTypeSpec
from earmark.api.kubelet import Kubelet
from earmark.api.node_pool import NodePool

MIB, GIB = 2**20, 2**30
EVICTION_MIB = 100
"""The default hard threshold of `memory.available`, on both clouds."""

_STORAGE = "ephemeral-storage"
_DEFAULT_THRESHOLDS = {"memory.available": f"{EVICTION_MIB}Mi", "nodefs.available": "10%"}

_DEFAULT_DISK_GB = int(MachineWithDisk.model_fields["disk_size_gb"].default)

Capacity = dict[str, int | str]


class Disk(NamedTuple):
    """The storage under the kubelet's directory, of the size that its cloud states."""

    size_gb: int
    is_local_ssd: bool = False


@dataclass(frozen=True)
class NodeOverhead:
    """What a cloud's nodes lose to the machine, the system and the cloud's own DaemonSets."""

    memory_share: float
    """The share of the machine's memory that the kubelet sees."""
    daemon_millicores: int
    daemon_mib: int
    daemon_pods: int
    daemon_namespaces: frozenset[str]
    """Where the cloud puts its DaemonSets."""
    core_daemon_sets: frozenset[str]
    """A list of DaemonSets that has all of these is taken to have the rest of the cloud's too."""
    filesystem_gib: Callable[[Disk], float]
    """The size of the kubelet's filesystem."""
    reserved_disk_gib: Callable[[Disk], float]
    """The default `kubeReserved` of it."""

    @property
    def set_aside(self) -> dict[str, int]:
        """What the catalogue leaves out for the cloud's own pods: their number, and thousandths of each resource."""
        return {"cpu": self.daemon_millicores, "memory": 1000 * self.daemon_mib * MIB, "pods": self.daemon_pods}


def _reserved_on_gke(disk: Disk) -> float:
    if disk.is_local_ssd:  # 50 GiB of one disk of 375, 75 of two, and 100 of more.
        return min(25 + disk.size_gb / 15, 100)
    return min(0.5 * disk.size_gb, 6 + 0.35 * disk.size_gb, 100)


EKS_OVERHEAD = NodeOverhead(
    memory_share=0.925,
    daemon_millicores=200,
    daemon_mib=0,
    daemon_pods=3,
    daemon_namespaces=frozenset({"kube-system"}),
    core_daemon_sets=frozenset({"aws-node", "kube-proxy"}),
    # EC2 counts an instance's own disks in decimal gigabytes.
    filesystem_gib=lambda disk: 0.93 * disk.size_gb if disk.is_local_ssd else disk.size_gb - 0.1,
    reserved_disk_gib=lambda _: 1,
)
GKE_OVERHEAD = NodeOverhead(
    memory_share=0.98,
    daemon_millicores=300,
    daemon_mib=400,
    daemon_pods=10,
    daemon_namespaces=frozenset({"kube-system", "gmp-system", "gke-managed-system"}),
    core_daemon_sets=frozenset(),  # Its kube-proxy is a static pod, which no list of DaemonSets has.
    filesystem_gib=lambda disk: 0.984 * disk.size_gb - (0 if disk.is_local_ssd else 4.15),
    reserved_disk_gib=_reserved_on_gke,
)
OVERHEADS = {"EKS": EKS_OVERHEAD, "GKE": GKE_OVERHEAD}


def boot_disk_gb(pool: NodePool, of_class: InferenceClass | None) -> int:
    """Return the size of the boot disk that the drivers give to a pool's machines."""
    provisioning = of_class.spec.provisioning if of_class else None
    machine = (provisioning.eks or provisioning.gke) if provisioning else None
    return pool.disk_size_gb or (machine.disk_size_gb if machine else _DEFAULT_DISK_GB)


def less_huge_pages(capacity: Capacity, stated: Mapping[str, int | str]) -> Capacity:
    """Take a node's huge pages out of its memory, as the kubelet does, unless an InstanceType states both."""
    sizes = [name for name in capacity if name.startswith("hugepages-") and not {name, "memory"} <= stated.keys()]
    if not (sizes and "memory" in capacity):
        return capacity
    left = quantity.parse(capacity["memory"]) - sum(quantity.parse(capacity[name]) for name in sizes)
    return capacity | {"memory": f"{max(0, left // MIB)}Mi"}


@cache
def default_kubelet() -> Kubelet:
    return Kubelet()


@dataclass(frozen=True)
class Allocatable:
    """Works out what a node has for pods, given its pool's kubelet settings, its disk and its cluster's DaemonSets.

    An instance type's capacity is for the cloud's default settings, less what the cloud's own pods usually take. Each
    method corrects one part of it.
    """

    overhead: NodeOverhead
    kubelet: Kubelet
    spec: InstanceTypeSpec
    stated: Mapping[str, int | str]
    """The part of the capacity that an InstanceType states. Nobody knows what was reserved to arrive at that."""
    listed_daemons: Mapping[str, int]
    """What those of the cloud's own pods take that are listed as DaemonSets. The caller charges these."""

    def capacity(self, disk: Disk | None) -> Capacity:
        """Return the amounts that differ from the type's."""
        amounts = {_STORAGE: self._storage_bytes(disk)}
        if self.listed_daemons or self.kubelet is not default_kubelet():
            amounts |= {"cpu": self._millicores(), "memory": self._memory_bytes(), "pods": self._pods()}
        units = {"cpu": (1, "m"), "pods": (1, ""), "memory": (MIB, "Mi"), _STORAGE: (MIB, "Mi")}
        return {
            name: f"{max(0, int(amount // units[name][0]))}{units[name][1]}"
            for name, amount in amounts.items()
            if amount is not None and amount != self._of_type(name)
        }

    def _of_type(self, resource: str) -> float | None:
        amount = _amount(self.spec.capacity, resource)
        return round(1000 * amount) if amount and resource == "cpu" else amount

    def _set_aside(self, resource: str) -> int:
        """Return what the type's capacity leaves out for the cloud's own pods, in the units of `set_aside`."""
        is_from_cloud = resource in self.spec.capacity and resource not in self.stated
        return self.overhead.set_aside[resource] if is_from_cloud else 0

    def _counted_twice(self, resource: str) -> int:
        return min(self._set_aside(resource), self.listed_daemons.get(resource, 0))

    def _millicores(self) -> float | None:
        if "cpu" not in self.spec.capacity:
            return None
        before_reserving = self._fact("cpu") - self.overhead.daemon_millicores / 1000
        return round(1000 * self._after_reserving("cpu", before_reserving)) + self._counted_twice("cpu")

    def _memory_bytes(self) -> float | None:
        if "memory" not in self.spec.capacity:
            return None
        seen = int(self._fact("memory") * self.overhead.memory_share) * MIB
        left = self._after_reserving("memory", seen - (self.overhead.daemon_mib + EVICTION_MIB) * MIB)
        left += self._counted_twice("memory") // 1000
        return left + EVICTION_MIB * MIB - self._threshold("memory.available", seen)

    def _storage_bytes(self, disk: Disk | None) -> float | None:
        if _STORAGE in self.spec.capacity:
            return self._after_reserving(_STORAGE, 0)
        if disk is None:
            return None
        filesystem = self.overhead.filesystem_gib(disk) * GIB
        reserved = self._reserved(_STORAGE, self.overhead.reserved_disk_gib(disk) * GIB)
        return filesystem - reserved - self._threshold("nodefs.available", filesystem)

    def _pods(self) -> float | None:
        limits = [self.kubelet.max_pods] if self.kubelet.max_pods else []
        if not limits and (of_type := _amount(self.spec.capacity, "pods")) is not None:
            limits = [int(of_type) + self._set_aside("pods")]
        if self.kubelet.pods_per_core and (cores := self._fact("cpu")):
            limits.append(self.kubelet.pods_per_core * cores)
        return min(limits) - self._set_aside("pods") + self._counted_twice("pods") if limits else None

    def _after_reserving(self, resource: str, before_reserving: float) -> float:
        """Return a capacity with the pool's `kubeReserved` in place of the cloud's, and less `systemReserved`."""
        capacity = _amount(self.spec.capacity, resource) or 0
        by_default = 0 if resource in self.stated else max(0, before_reserving - capacity)
        return capacity + by_default - self._reserved(resource, by_default)

    def _reserved(self, resource: str, by_default: float) -> float:
        for_kubernetes = _amount(self.kubelet.kube_reserved or {}, resource)
        for_system = _amount(self.kubelet.system_reserved or {}, resource) or 0
        return (by_default if for_kubernetes is None else for_kubernetes) + for_system

    def _threshold(self, signal: str, total: float) -> float:
        threshold = (self.kubelet.eviction_hard or {}).get(signal, _DEFAULT_THRESHOLDS[signal])
        if threshold == "100%":  # The kubelet reads this as no threshold.
            return 0
        return total * float(threshold[:-1]) / 100 if threshold.endswith("%") else float(quantity.parse(threshold))

    def _fact(self, name: str) -> int:
        """Return the machine's own cores or MiB, or 0 if they are unknown."""
        value = self.spec.labels.get(labels.INSTANCE_FACT + name, "")
        return int(value) if value.isdecimal() else 0


def _amount(amounts: Mapping[str, int | str], resource: str) -> float | None:
    return float(quantity.parse(amounts[resource])) if resource in amounts else None
