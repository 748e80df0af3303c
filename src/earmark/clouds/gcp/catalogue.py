"""Compute Engine's machine types, each priced as the sum of its cores, memory, GPUs and local disks."""

import re
from collections.abc import Iterable

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.instance_type import InstanceTypeSpec, price_text
from earmark.api.node_marks import fact_labels, gpu_capacity, name_facts
from earmark.clouds.gcp.session import Session
from earmark.inventory.compute_engine import LOCAL_SSD_GIB

Rates = dict[tuple[str, str], float]
"""Dollars an hour, by kind of use and by what is sold, as in `("OnDemand", "g2 core")`."""

_COMPUTE_ENGINE = "services/6F81-5844-456A"
_HOURS_PER_MONTH = 730
_DAEMON_MILLICORES, _DAEMON_MIB = 300, 500
# Each accelerator's name in the price list, and its memory in MiB, which no API gives.
_GPUS = {
    "nvidia-tesla-t4": ("tesla t4", 16384),
    "nvidia-l4": ("l4", 24576),
    "nvidia-tesla-a100": ("tesla a100", 40960),
    "nvidia-a100-80gb": ("tesla a100 80gb", 81920),
    "nvidia-h100-80gb": ("h100 80gb", 81920),
    "nvidia-h100-mega-80gb": ("h100 80gb plus", 81920),
    "nvidia-h200-141gb": ("h200 141gb", 144384),
}
_UNKNOWN_GPU = ("", "")
_FAMILIES = {"a3-megagpu": "a3plus", "a3-ultragpu": "a3ultra", "c2-standard": "compute optimized"}
_MACHINE_PART = r"(\w+|compute optimized)(?: amd| arm| predefined)?(?: instance)? (core|ram) running in "
_GPU_PART = r"(?:nvidia )?(.+?) gpu (?:attached to spot preemptible vms )?running in "
_SSD_PART = r"ssd backed local storage(?: attached to spot preemptible vms)?(?: in |$)"


def rates_of(skus: Iterable[Json], region: str) -> Rates:
    """Return the region's rates in Google's price list. A SKU says what it sells only in its description."""
    rates: Rates = {}
    for sku in skus:
        if region not in sku.get("serviceRegions", []) or not sku.get("pricingInfo"):
            continue
        text, use = sku["description"].lower().removeprefix("spot preemptible "), sku["category"]["usageType"]
        if not (tiers := sku["pricingInfo"][0]["pricingExpression"].get("tieredRates")):
            continue
        money = tiers[-1]["unitPrice"]
        price = int(money.get("units", 0)) + money.get("nanos", 0) / 1e9
        if match := re.match(_MACHINE_PART, text):
            rates[use, f"{match[1]} {match[2]}"] = price
        elif match := re.match(_GPU_PART, text):
            rates[use, match[1].replace(" mega", " plus")] = price
        elif re.match(_SSD_PART, text):
            rates[use, "ssd"] = price / _HOURS_PER_MONTH
    return rates


def _price(machine: Json, rates: Rates, use: str) -> float | None:
    """Return the sum of the prices of the machine type's parts, or None if any part's price is unknown."""
    words = machine["name"].split("-")
    family = _FAMILIES.get("-".join(words[:2]), words[0])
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


def spec_of(machine: Json, rates: Rates) -> InstanceTypeSpec:
    """Return what a node of one machine type offers to pods. `machine` is its item in `machineTypes.list`."""
    cpus, mebibytes = machine["guestCpus"], machine["memoryMb"]
    facts = name_facts(machine["name"]) | {"cpu": cpus, "memory": mebibytes}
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
    memory = gibibytes * 0.98 - _tiered(gibibytes, [(4, 0.25), (4, 0.2), (8, 0.1), (112, 0.06), (gibibytes, 0.02)])
    return InstanceTypeSpec(
        capacity={
            "cpu": f"{int(cores * 1000) - _DAEMON_MILLICORES}m",
            "memory": f"{max(0, int(memory * 1024) - _DAEMON_MIB)}Mi",
            "pods": 100,
            **gpu_capacity(facts),
        },
        price=price_text(_price(machine, rates, "OnDemand")),
        spot_price=price_text(_price(machine, rates, "Preemptible")),
        labels=fact_labels(facts) | node_labels,
    )


async def catalogue(google: Session, project: str, region: str) -> dict[str, InstanceTypeSpec]:
    """Return every machine type of the region, by name."""
    machines = await google.in_region("machineTypes", project, region)
    rates = rates_of(await google.every("cloudbilling.services.skus.list", "skus", parent=_COMPUTE_ENGINE), region)
    return {machine["name"]: spec_of(machine, rates) for machine in machines}
