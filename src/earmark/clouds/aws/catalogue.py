"""EC2's instance types and their prices."""

import contextlib
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

import orjson

from earmark.api import labels
from earmark.api.allocatable import EKS_OVERHEAD, EVICTION_MIB
from earmark.api.base import Json
from earmark.api.instance_type import InstanceTypeSpec, fallback_zones, price_text
from earmark.api.node_marks import fact_labels
from earmark.clouds.aws.instance_facts import device_capacity, facts_of
from earmark.clouds.aws.network import zone_names
from earmark.clouds.aws.session import Region
from earmark.clouds.records import UNREADABLE, readable_types

_PRICING_REGIONS = {"eu": "eu-central-1", "ap": "ap-south-1"}
_PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}


def spec_of(
    shape: Json,
    price: float | None,
    spot_price: float | None,
    zones: Iterable[str] = (),
    zone_ids: Mapping[str, str] | None = None,
) -> InstanceTypeSpec:
    """Return what a node of one instance type offers to pods. `shape` is its item in DescribeInstanceTypes."""
    facts, cpus, mebibytes = facts_of(shape), shape["VCpuInfo"]["DefaultVCpus"], shape["MemoryInfo"]["SizeInMiB"]
    no_hypervisor = {f"{labels.INSTANCE_FACT}hypervisor": ""} if shape.get("BareMetal") else {}
    arm = "arm64" in shape.get("ProcessorInfo", {}).get("SupportedArchitectures", [])
    # EKS caps a managed node's pods, but the node reserves memory for as many as it has addresses for.
    addressable_pods = _addressable_pods(shape.get("NetworkInfo", {}))
    pods = min(addressable_pods, 110 if cpus < 30 else 250)
    # What is left after the hypervisor, the kubelet's reservations and EKS's own daemons.
    millicores = cpus * 1000 - (70 + cpus * 5 // 2) - EKS_OVERHEAD.daemon_millicores
    usable = int(mebibytes * EKS_OVERHEAD.memory_share) - (255 + 11 * addressable_pods) - EVICTION_MIB
    return InstanceTypeSpec(
        capacity={
            "cpu": f"{millicores}m",
            "memory": f"{max(0, usable)}Mi",
            "pods": max(0, pods - EKS_OVERHEAD.daemon_pods),
            **device_capacity(shape),
        },
        price=price_text(price),
        spot_price=price_text(spot_price),
        labels=no_hypervisor | fact_labels(facts) | {labels.ARCH: "arm64" if arm else "amd64"},
        fallback_zones=fallback_zones(list(zones)) or None,
        zone_ids=dict(zone_ids) if zone_ids else None,
    )


def _addressable_pods(network: Json) -> int:
    """Return how many pods a node has addresses for. Each takes one on the first network card."""
    card = next(iter(network.get("NetworkCards", [])), network)
    interfaces, addresses = card.get("MaximumNetworkInterfaces", 4), network.get("Ipv4AddressesPerInterface", 15)
    return int(interfaces * (addresses - 1) + 2)


def prices_of(products: Iterable[str]) -> dict[str, float]:
    """Return the on-demand prices in the price list's documents. A type whose document cannot be read has none."""
    prices = {}
    for text in products:
        with contextlib.suppress(*UNREADABLE):
            product = orjson.loads(str(text))
            for term in product.get("terms", {}).get("OnDemand", {}).values():
                for dimension in term["priceDimensions"].values():
                    if price := float(dimension["pricePerUnit"].get("USD", 0)):  # Zero means not sold, and never free.
                        prices[product["product"]["attributes"].get("instanceType", "")] = price
    return prices


async def _prices(aws: Region) -> dict[str, float]:
    pricing = Region(aws.account, _PRICING_REGIONS.get(aws.name[:2], "us-east-1"))
    wanted = _PLAIN_LINUX | {"regionCode": aws.name}
    terms = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in wanted.items()]
    return prices_of(await pricing.every("pricing:GetProducts", "PriceList", ServiceCode="AmazonEC2", Filters=terms))


async def _spot_prices(aws: Region) -> dict[str, float]:
    """Return each instance type's spot price in the zone where it is highest."""
    wanted = {"ProductDescriptions": ["Linux/UNIX"], "StartTime": datetime.now(UTC), "MaxResults": 1000}
    prices: dict[str, float] = {}
    for quote in await aws.every("ec2:DescribeSpotPriceHistory", "SpotPriceHistory", **wanted):
        with contextlib.suppress(*UNREADABLE):
            name = quote["InstanceType"]
            prices[name] = max(float(quote["SpotPrice"]), prices.get(name, 0))
    return prices


async def _zones(aws: Region, names: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the names of the zones that offer each instance type, in the order of their ids."""
    wanted = {"LocationType": "availability-zone-id", "MaxResults": 1000}
    offerings = await aws.every("ec2:DescribeInstanceTypeOfferings", "InstanceTypeOfferings", **wanted)
    zones: dict[str, list[str]] = {}
    for offering in sorted(offerings, key=lambda offering: offering["Location"]):
        if zone := names.get(offering["Location"]):  # A Local Zone has no name here.
            zones.setdefault(offering["InstanceType"], []).append(zone)
    return zones


async def catalogue(aws: Region) -> dict[str, InstanceTypeSpec]:
    """Return every instance type of the region, by name."""
    shapes = await aws.every("ec2:DescribeInstanceTypes", "InstanceTypes", MaxResults=100)
    prices, spot, names = await _prices(aws), await _spot_prices(aws), await zone_names(aws)
    zones, zone_ids = await _zones(aws, names), {name: zone_id for zone_id, name in names.items()}
    by_name = {shape["InstanceType"]: shape for shape in shapes}
    return readable_types(
        by_name, lambda name: spec_of(by_name[name], prices.get(name), spot.get(name), zones.get(name, ()), zone_ids)
    )
