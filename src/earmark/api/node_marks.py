"""The labels and taints that a node will have. The planner and the clouds must agree on them."""

import re
from collections.abc import Iterable

from earmark.api import labels
from earmark.api.inference_class import CPU_DRIVER, NVIDIA, Device
from earmark.api.node_pool import CapacityType, Taint

REQUIRE_ON_DEMAND = (
    (labels.CAPACITY_TYPE, "In", ("on-demand", "reserved")),
    (labels.RESERVATION_TYPE, "NotIn", ("capacity-block",)),
    (labels.RECLAIMED, "NotIn", ("true",)),
)
"""What the runtime policy `require-on-demand` asks of a node."""

GKE_ARM_TAINT = Taint(key=labels.ARCH, value="arm64", effect="NoSchedule")
"""GKE puts this on every Arm node by itself."""
GKE_GPU_TAINT = Taint(key=labels.NVIDIA_GPU, value="present", effect="NoSchedule")
"""And this on every node with GPUs."""

_GPU_RESOURCES = {
    "nvidia": labels.NVIDIA_GPU,
    "amd": labels.AMD_GPU,
    "habana": labels.GAUDI,
    "annapurna": labels.NEURON,
}
"""By manufacturer. EC2 lists Gaudi and the newer Trainium devices as GPUs."""


def name_facts(instance_type: str) -> dict[str, object]:
    """Return the category, generation, family and size in a name such as `g4dn.8xlarge` or `g2-standard-8`."""
    family, _, size = instance_type.partition("." if "." in instance_type else "-")
    category, generation = re.findall(r"^([a-z]*)(?:-\d+tb)?\D*(\d*)", family)[0]
    return {"category": category, "generation": generation, "family": family, "size": size}


def fact_labels(facts: dict[str, object]) -> dict[str, str]:
    """Return a label for each fact about an instance type that is known and can be a label's value."""
    stated = {key: str(value) for key, value in facts.items() if value}
    return {labels.INSTANCE_FACT + key: value for key, value in stated.items() if labels.is_value(value)}


def gpu_capacity(facts: dict[str, object]) -> dict[str, int | str]:
    """Return the extended resource that an instance type's GPUs provide, if it has any."""
    resource = _GPU_RESOURCES.get(str(facts.get("gpu-manufacturer")))
    return {resource: str(facts["gpu-count"])} if resource else {}


def pool_labels(pool: str, capacity_type: CapacityType, devices: Iterable[Device]) -> dict[str, str]:
    """Return the labels that a node gets from its pool, its capacity type and its devices."""
    node_labels = {labels.POOL: pool, labels.NODE_POOL: pool, labels.CAPACITY_TYPE: capacity_type}
    if any(device.driver == NVIDIA for device in devices):
        node_labels[labels.NVIDIA_PRESENT] = "true"  # NVIDIA's DRA driver runs only on nodes with this label.
    return node_labels


def reservation_labels(cloud_id: str, *, block: bool, reclaimed: bool) -> dict[str, str]:
    """Return the labels of a node that sits in the reservation."""
    node_labels = {
        labels.RESERVATION_ID: short_id(cloud_id),
        labels.RESERVATION_TYPE: "capacity-block" if block else "default",
        labels.RESERVATION_INTERRUPTIBLE: "false",
    }
    if block or reclaimed:
        node_labels[labels.RECLAIMED] = "true"
    return node_labels


def short_id(cloud_id: str) -> str:
    """Return a reservation's id without Google's project and zone, so that it can be a label's value."""
    return cloud_id.rpartition("/")[2]


def with_accelerator_taint(own: list[Taint], devices: list[Device]) -> list[Taint]:
    """Return a pool's own taints, with the one that keeps away pods which need no accelerator.

    A node that no class describes has no devices, and gets no such taint.
    """
    if not devices:
        return own
    drivers = {device.driver for device in devices if device.claim == "DRA"} - {CPU_DRIVER}
    nvidia, amd, cpu = labels.ACCELERATOR_TAINTS
    if "gpu.amd.com" in drivers:
        key = amd
    elif drivers:
        key = nvidia
    else:
        key = cpu
    if any(taint.key == key and taint.effect == "NoSchedule" for taint in own):
        return own
    return [*own, Taint(key=key, value="true", effect="NoSchedule")]
