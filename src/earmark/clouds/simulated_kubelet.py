"""The resources that the kubelet of a simulated machine reports.

This shares nothing with the planner's estimates, so that a wrong estimate shows on the local fleet.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from earmark.api import quantity
from earmark.api.kubelet import Kubelet
from earmark.api.node_template import NodeTemplate
from earmark.clouds.purchases import MachineType

_STORAGE = "ephemeral-storage"
_DEFAULT_DISK_GIB = 100
_OUTSIDE_FILESYSTEM = quantity.parse("80Mi")
"""The boot partitions, and the filesystem's own tables."""
_EVICTION = {"memory": ("memory.available", "100Mi"), _STORAGE: ("nodefs.available", "10%")}
"""The signal that guards each resource, and its default hard threshold."""


class NodeResources(NamedTuple):
    """The two lists of resources in a Node's status."""

    capacity: dict[str, int | str]
    allocatable: dict[str, int | str]


def node_resources(machine: MachineType, template: NodeTemplate) -> NodeResources:
    """Return what a machine of this type reports when it is launched with a pool's disk and kubelet settings."""
    kubelet = template.kubelet or Kubelet()
    filesystem = (template.disk_size_gb or _DEFAULT_DISK_GIB) * quantity.parse("1Gi") - _OUTSIDE_FILESYSTEM
    capacity = {_STORAGE: filesystem} | {name: quantity.parse(amount) for name, amount in machine.capacity.items()}
    capacity["pods"] = Fraction(kubelet.max_pods or capacity.get("pods", 110))
    if kubelet.pods_per_core:
        capacity["pods"] = min(capacity["pods"], kubelet.pods_per_core * capacity["cpu"])

    allocatable = dict(capacity)
    for reserved in (machine.kube_reserved | (kubelet.kube_reserved or {}), kubelet.system_reserved or {}):
        for name in reserved.keys() & allocatable.keys():
            allocatable[name] -= quantity.parse(reserved[name])
    for name, (signal, default) in _EVICTION.items():
        allocatable[name] -= _threshold((kubelet.eviction_hard or {}).get(signal, default), capacity[name])
    allocatable["memory"] -= sum(amount for name, amount in capacity.items() if name.startswith("hugepages-"))
    return NodeResources(_quantities(capacity), _quantities(allocatable))


def _threshold(threshold: str, capacity: Fraction) -> Fraction:
    if not threshold.endswith("%"):
        return quantity.parse(threshold)
    return Fraction(0) if threshold == "100%" else capacity * Fraction(threshold[:-1]) / 100


def _quantities(amounts: Mapping[str, Fraction]) -> dict[str, int | str]:
    return {
        name: f"{max(0, math.floor(amount * 1000))}m" if name == "cpu" else str(max(0, math.floor(amount)))
        for name, amount in amounts.items()
    }
