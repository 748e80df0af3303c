"""Compute Engine's machine types, each priced as the sum of its cores, memory, GPUs and local disks."""

import re
from collections.abc import Iterable

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.instance_type import InstanceTypeSpec, price_text
from earmark.api.node_marks import fact_labels, gpu_capacity, name_facts
from earmark.clouds.gcp.session import Session

Rates = dict[tuple[str, str], float]
"""Per hour, by kind of use and by what is sold: `("OnDemand", "g2 core")`."""

_COMPUTE_ENGINE = "services/6F81-5844-456A"
_HOURS_PER_MONTH = 730
_LOCAL_SSD_GIB = 375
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
_FAMILIES = {"a3-megagpu": "a3plus", "a3-ultragpu": "a3ultra", "c2-standard": "compute optimized"}
_MACHINE_PART = r"(\w+|compute optimized)(?: amd| arm| predefined)?(?: instance)? (core|ram) running in "
_GPU_PART = r"(?:nvidia )?(.+?) gpu (?:attached to spot preemptible vms )?running in "
_SSD_PART = r"ssd backed local storage(?: attached to spot preemptible vms)?(?: in |$)"


def rates_of(skus: Iterable[Json], region: str) -> Rates:
    """A SKU says what it sells only in its description."""
    rates: Rates = {}
    for sku in skus:
        if region not in sku.get("serviceRegions", []) or not sku.get("pricingInfo"):
            continue
        text, use = sku["description"].lower().removeprefix("spot preemptible "), sku["category"]["usageType"]
        money = sku["pricingInfo"][0]["pricingExpression"]["tieredRates"][-1]["unitPrice"]
        price = int(money.get("units", 0)) + money.get("nanos", 0) / 1e9
        if match := re.match(_MACHINE_PART, text):
            rates[use, f"{match[1]} {match[2]}"] = price
        elif match := re.match(_GPU_PART, text):
            rates[use, match[1].replace(" mega", " plus")] = price
        elif re.match(_SSD_PART, text):
            rates[use, "ssd"] = price / _HOURS_PER_MONTH
    return rates


def _price(machine: Json, rates: Rates, use: str) -> float | None:
    """Unknown if any part's is."""
    family = _FAMILIES.get("-".join(machine["name"].split("-")[:2]), machine["name"].partition("-")[0])
    amounts = {f"{family} core": machine["guestCpus"], f"{family} ram": machine["memoryMb"] / 1024}
    for each in machine.get("accelerators", []):
        amounts[_GPUS.get(each["guestAcceleratorType"], ("",))[0]] = each["guestAcceleratorCount"]
    if disks := machine.get("bundledLocalSsds", {}).get("partitionCount"):
        amounts["ssd"] = disks * _LOCAL_SSD_GIB
    if machine.get("isSharedCpu") or not all(rates.get((use, part)) for part in amounts):
        return None
    return float(sum(amount * rates[use, part] for part, amount in amounts.items()))


def _tiered(amount: float, tiers: Iterable[tuple[float, float]]) -> float:
    taken = 0.0
    for width, share in tiers:
        taken, amount = taken + min(amount, width) * share, max(0, amount - width)
    return taken


def spec_of(machine: Json, rates: Rates) -> InstanceTypeSpec:
    cpus, mebibytes = machine["guestCpus"], machine["memoryMb"]
    facts = name_facts(machine["name"]) | {"cpu": cpus, "memory": mebibytes}
    marks = {labels.ARCH: "arm64" if machine.get("architecture") == "ARM64" else "amd64"}
    for gpu in machine.get("accelerators", [])[:1]:
        kind = marks[labels.GKE_ACCELERATOR] = gpu["guestAcceleratorType"]
        facts |= {
            "gpu-name": re.sub(r"^nvidia-(tesla-)?|-\d+gb$", "", kind),
            "gpu-manufacturer": "nvidia" if kind.startswith("nvidia") else "",
            "gpu-count": gpu["guestAcceleratorCount"],
            "gpu-memory": _GPUS.get(kind, ("", ""))[1],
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
        labels=fact_labels(facts) | marks,
    )


async def catalogue(google: Session, project: str, region: str) -> dict[str, InstanceTypeSpec]:
    machines = await google.in_region("machineTypes", project, region)
    rates = rates_of(await google.every("cloudbilling.services.skus.list", "skus", parent=_COMPUTE_ENGINE), region)
    return {each["name"]: spec_of(each, rates) for each in machines}
