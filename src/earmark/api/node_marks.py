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


def name_facts(instance_type: str) -> dict[str, object]:
    """What `g4dn.8xlarge` or `g2-standard-8` says of itself."""
    family, _, size = instance_type.partition("." if "." in instance_type else "-")
    category, generation = re.findall(r"^([a-z]*)\D*(\d*)", family)[0]
    return {"category": category, "generation": generation, "family": family, "size": size}


def fact_labels(facts: dict[str, object]) -> dict[str, str]:
    stated = {key: str(value) for key, value in facts.items() if value}
    return {labels.INSTANCE_FACT + key: value for key, value in stated.items() if labels.is_value(value)}


def gpu_capacity(facts: dict[str, object]) -> dict[str, int | str]:
    return {labels.NVIDIA_GPU: str(facts["gpu-count"])} if facts.get("gpu-manufacturer") == "nvidia" else {}


def pool_labels(pool: str, capacity_type: CapacityType, devices: Iterable[Device]) -> dict[str, str]:
    marks = {labels.POOL: pool, labels.NODE_POOL: pool, labels.CAPACITY_TYPE: capacity_type}
    # Its driver runs only where this is.
    return marks | ({labels.NVIDIA_PRESENT: "true"} if any(each.driver == NVIDIA for each in devices) else {})


def reservation_labels(cloud_id: str, *, block: bool, reclaimed: bool) -> dict[str, str]:
    return {
        labels.RESERVATION_ID: short_id(cloud_id),
        labels.RESERVATION_TYPE: "capacity-block" if block else "default",
        labels.RESERVATION_INTERRUPTIBLE: "false",
    } | ({labels.RECLAIMED: "true"} if block or reclaimed else {})


def short_id(cloud_id: str) -> str:
    return cloud_id.rpartition("/")[2]


def with_accelerator_taint(own: list[Taint], devices: list[Device]) -> list[Taint]:
    """It keeps pods which need no accelerator away. A node that no class describes has none."""
    drivers = {each.driver for each in devices if each.claim == "DRA"} - {CPU_DRIVER}
    nvidia, amd, cpu = labels.ACCELERATOR_TAINTS
    key = amd if "gpu.amd.com" in drivers else nvidia if drivers else cpu
    if not devices or any((each.key, each.effect) == (key, "NoSchedule") for each in own):
        return own
    return [*own, Taint(key=key, value="true", effect="NoSchedule")]
