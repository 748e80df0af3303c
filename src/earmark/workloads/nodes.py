"""The labels and taints of a node group's nodes."""

from collections.abc import Mapping

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.inference_class import CPU_DRIVER, InferenceClass
from earmark.api.node_group import NodeGroup
from earmark.workloads.device_drivers import NVIDIA


def node_labels(group: NodeGroup, of_class: InferenceClass, *, block: bool = False) -> dict[str, str]:
    """Karpenter's well-known labels and our own. The cloud adds region, zone and instance type."""
    spec = group.spec
    marks = {
        labels.POOL: spec.pool_name,
        labels.NODE_POOL: spec.pool_name,
        labels.NODE_GROUP: group.name,
        labels.CAPACITY_TYPE: spec.capacity_type,
    }
    if any(each.driver == NVIDIA for each in of_class.spec.devices):
        marks[labels.NVIDIA_PRESENT] = "true"  # Its driver runs only where this is.
    if spec.fabric:
        marks[labels.FABRIC] = spec.fabric
    if spec.reservation:
        marks[labels.RESERVATION_ID] = spec.reservation.id.rpartition("/")[2]
        marks[labels.RESERVATION_TYPE] = "capacity-block" if block else "default"
    return spec.labels | marks


def capacity_labels(group: NodeGroup, sits_in: str | None, present: Mapping[str, str]) -> dict[str, str | None]:
    """For a running machine, which can slip into an open reservation or outlive its own. None removes a label."""
    return {
        labels.CAPACITY_TYPE: "reserved" if sits_in else group.spec.rented_as,
        labels.RESERVATION_ID: sits_in and sits_in.rpartition("/")[2],
        labels.RESERVATION_TYPE: sits_in and present.get(labels.RESERVATION_TYPE, "default"),
    }


def node_taints(group: NodeGroup, of_class: InferenceClass) -> list[Json]:
    """The pool's own, and one that keeps pods which need no accelerator away."""
    drivers = {each.driver for each in of_class.spec.devices if each.claim == "DRA"} - {CPU_DRIVER}
    nvidia, amd, cpu = labels.ACCELERATOR_TAINTS
    key = amd if "gpu.amd.com" in drivers else nvidia if drivers else cpu
    own = [each.dump() for each in group.spec.taints]
    if group.spec.restricted:
        own.append({"key": labels.RESTRICTED, "value": "true", "effect": "NoSchedule"})
    if any((each["key"], each["effect"]) == (key, "NoSchedule") for each in own):
        return own
    return [*own, {"key": key, "value": "true", "effect": "NoSchedule"}]
