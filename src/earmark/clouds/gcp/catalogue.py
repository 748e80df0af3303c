"""Compute Engine's machine types, each priced as the sum of its cores, memory, GPUs and local disks."""

import contextlib
import re
from collections.abc import Iterable

from earmark.api import labels
from earmark.api.allocatable import EVICTION_MIB, GKE_OVERHEAD
from earmark.api.base import Json
from earmark.api.instance_type import InstanceTypeSpec, fallback_zones, price_text
from earmark.api.node_marks import fact_labels, gpu_capacity, name_facts
from earmark.clouds.gcp.session import Session
from earmark.clouds.records import UNREADABLE, readable_types
from earmark.inventory.compute_engine import LOCAL_SSD_GIB, last

Rates = dict[tuple[str, str], float]
"""Dollars an hour, by kind of use and by what is sold, as in `("OnDemand", "g2 core")`."""

_COMPUTE_ENGINE = "services/6F81-5844-456A"
_HOURS_PER_MONTH = 730
_DEFAULT_MAX_PODS = 110
_SPOT = "spot preemptible"
# Each accelerator's name in the price list, and its memory in MiB, which no API gives.
_GPUS = {
    "nvidia-tesla-t4": ("tesla t4", 16384),
    "nvidia-l4": ("l4", 24576),
    "nvidia-tesla-a100": ("tesla a100", 40960),
    "nvidia-a100-80gb": ("tesla a100 80gb", 81920),
    "nvidia-h100-80gb": ("h100 80gb", 81920),
    "nvidia-h100-mega-80gb": ("h100 80gb plus", 81920),
    "nvidia-h200-141gb": ("h200 141gb", 144384),
    "nvidia-b200": ("b200", 184320),
}
_UNKNOWN_GPU = ("", "")
_FAMILIES = {"a3-megagpu": "a3plus", "a3-ultragpu": "a3ultra", "c2-standard": "compute optimized"}
_MACHINE_PART = r"(\w+|compute optimized)(?: amd| arm| predefined)?(?: instance)? (core|ram) running in "
_GPU_PART = r"(?:nvidia )?(.+?) gpu (?:attached to spot preemptible vms )?running in "
_SLICE_PART = r"(\w+) nvidia \w+ \(1 gpu slice\) running in "
_SSD_PART = r"ssd backed local storage(?: attached to spot preemptible vms)?(?: in |$)"


def rates_of(skus: Iterable[Json], region: str) -> Rates:
    """Return the region's rates in Google's price list. A SKU says what it sells only in its description."""
    rates: Rates = {}
    for sku in skus:
        # A machine that needs the rate of a SKU which cannot be read has an unknown price.
        with contextlib.suppress(*UNREADABLE):
            if region in sku["serviceRegions"] and (part := _part_sold(sku["description"])):
                money = sku["pricingInfo"][0]["pricingExpression"]["tieredRates"][-1]["unitPrice"]
                price = int(money.get("units", 0)) + money.get("nanos", 0) / 1e9
                # Some spot SKUs have the usage type OnDemand.
                use = "Preemptible" if _SPOT in sku["description"].lower() else sku["category"]["usageType"]
                rates[use, part] = price / _HOURS_PER_MONTH if part == "ssd" else price
    return rates


def _part_sold(description: str) -> str | None:
    """Name the part of a machine that a SKU sells, if it sells one."""
    text = description.lower().removeprefix(f"{_SPOT} ")
    if match := re.match(_MACHINE_PART, text):
        return f"{match[1]} {match[2]}"
    if match := re.match(_SLICE_PART, text):
        return f"{match[1]} slice"
    if match := re.match(_GPU_PART, text):
        return match[1].replace(" mega", " plus")
    return "ssd" if re.match(_SSD_PART, text) else None


def _price(machine: Json, rates: Rates, use: str) -> float | None:
    """Return the sum of the prices of the machine type's parts, or None if any part's price is unknown."""
    words = machine["name"].split("-")
    family = _FAMILIES.get("-".join(words[:2]), words[0])
    if slice_rate := rates.get((use, f"{family} slice")):  # One rate covers a GPU and its share of all the rest.
        return slice_rate * sum(gpu["guestAcceleratorCount"] for gpu in machine.get("accelerators", [])) or None
    amounts = {f"{family} core": machine["guestCpus"], f"{family} ram": machine["memoryMb"] / 1024}
    for gpu in machine.get("accelerators", []):
        sold_as, _ = _GPUS.get(gpu["guestAcceleratorType"], _UNKNOWN_GPU)
        amounts[sold_as] = gpu["guestAcceleratorCount"]
    if disks := machine.get("bundledLocalSsds", {}).get("partitionCount"):
        amounts["ssd"] = disks * LOCAL_SSD_GIB
    if machine.get("isSharedCpu") or not all(rates.get((use, part)) for part in amounts):
        return None
    return float(sum(amount * rates[use, part] for part, amount in amounts.items()))


def _tiered(amount: float, tiers: Iterable[tuple[float, float]]) -> float:
    """Return how much of an amount is reserved, when each tier takes its share of the next so many units."""
    taken = 0.0
    for width, share in tiers:
        taken += min(amount, width) * share
        amount = max(0, amount - width)
    return taken


def spec_of(machine: Json, rates: Rates, zones: Iterable[str] = ()) -> InstanceTypeSpec:
    """Return what a node of one machine type offers to pods. `machine` is its item in `machineTypes.list`."""
    cpus, mebibytes = machine["guestCpus"], machine["memoryMb"]
    facts = name_facts(machine["name"]) | {"cpu": cpus, "memory": mebibytes}
    facts["local-nvme"] = machine.get("bundledLocalSsds", {}).get("partitionCount", 0) * LOCAL_SSD_GIB
    node_labels = {labels.ARCH: "arm64" if machine.get("architecture") == "ARM64" else "amd64"}
    for gpu in machine.get("accelerators", [])[:1]:
        kind = node_labels[labels.GKE_ACCELERATOR] = gpu["guestAcceleratorType"]
        _, gpu_mebibytes = _GPUS.get(kind, _UNKNOWN_GPU)
        facts |= {
            "gpu-name": re.sub(r"^nvidia-(tesla-)?|-\d+gb$", "", kind),
            "gpu-manufacturer": "nvidia" if kind.startswith("nvidia") else "",
            "gpu-count": gpu["guestAcceleratorCount"],
            "gpu-memory": gpu_mebibytes,
        }
    # What is left after the kernel, GKE's reservations and its own daemons.
    cores = cpus - _tiered(cpus, [(1, 0.06), (1, 0.01), (2, 0.005), (cpus, 0.0025)])
    gibibytes = mebibytes / 1024
    reserved = _tiered(gibibytes, [(4, 0.25), (4, 0.2), (8, 0.1), (112, 0.06), (gibibytes, 0.02)])
    memory = gibibytes * GKE_OVERHEAD.memory_share - reserved
    return InstanceTypeSpec(
        capacity={
            "cpu": f"{int(cores * 1000) - GKE_OVERHEAD.daemon_millicores}m",
            "memory": f"{max(0, int(memory * 1024) - GKE_OVERHEAD.daemon_mib - EVICTION_MIB)}Mi",
            "pods": _DEFAULT_MAX_PODS - GKE_OVERHEAD.daemon_pods,
            **gpu_capacity(facts),
        },
        price=price_text(_price(machine, rates, "OnDemand")),
        spot_price=price_text(_price(machine, rates, "Preemptible")),
        labels=fact_labels(facts) | node_labels,
        fallback_zones=fallback_zones(sorted(zones)) or None,
    )


async def catalogue(google: Session, project: str, region: str) -> dict[str, InstanceTypeSpec]:
    """Return every machine type of the region, by name."""
    machines = await google.in_region("machineTypes", project, region)
    rates = rates_of(await google.every("cloudbilling.services.skus.list", "skus", parent=_COMPUTE_ENGINE), region)
    by_name: dict[str, dict[str, Json]] = {}
    for machine in machines:
        by_name.setdefault(machine["name"], {})[last(machine["zone"])] = machine
    return readable_types(by_name, lambda name: spec_of(next(iter(by_name[name].values())), rates, by_name[name]))
