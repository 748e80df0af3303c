"""EC2's instance types and their prices."""

import re
from datetime import UTC, datetime

import orjson

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.instance_type import InstanceTypeSpec, price_text
from earmark.api.node_marks import fact_labels, gpu_capacity, name_facts
from earmark.clouds.aws.session import Region

_PRICING_REGIONS = {"eu": "eu-central-1", "ap": "ap-south-1"}
_PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}
_DAEMON_MILLICORES = 200


def spec_of(shape: Json, price: float | None, spot_price: float | None) -> InstanceTypeSpec:
    """Return what a node of one instance type offers to pods. `shape` is its item in DescribeInstanceTypes."""
    name, cpus, mebibytes = shape["InstanceType"], shape["VCpuInfo"]["DefaultVCpus"], shape["MemoryInfo"]["SizeInMiB"]
    facts = name_facts(name) | {"cpu": cpus, "memory": mebibytes}
    for gpu in shape.get("GpuInfo", {}).get("Gpus", [])[:1]:
        facts |= {
            "gpu-name": re.sub(r"[^a-z0-9]+", "-", gpu.get("Name", "").lower()).strip("-"),
            "gpu-manufacturer": gpu.get("Manufacturer", "").lower(),
            "gpu-count": gpu.get("Count") or gpu.get("LogicalGpuCount") or 1,  # A part of a GPU counts as 0 there.
            "gpu-memory": gpu.get("MemoryInfo", {}).get("SizeInMiB", ""),
        }
    arm = "arm64" in shape.get("ProcessorInfo", {}).get("SupportedArchitectures", [])
    pods = _most_pods(shape.get("NetworkInfo", {}), cpus)
    # What is left after the hypervisor, the kubelet's reservations and EKS's own daemons.
    millicores = cpus * 1000 - (70 + cpus * 5 // 2) - _DAEMON_MILLICORES
    usable = int(mebibytes * 0.925) - (355 + 11 * pods)
    return InstanceTypeSpec(
        capacity={
            "cpu": f"{millicores}m",
            "memory": f"{max(0, usable)}Mi",
            "pods": max(0, pods - 3),
            **gpu_capacity(facts),
        },
        price=price_text(price),
        spot_price=price_text(spot_price),
        labels=fact_labels(facts) | {labels.ARCH: "arm64" if arm else "amd64"},
    )


def _most_pods(network: Json, cpus: int) -> int:
    """Return how many pods a node can hold. Each takes an address on the first network card."""
    card = next(iter(network.get("NetworkCards", [])), network)
    interfaces, addresses = card.get("MaximumNetworkInterfaces", 4), network.get("Ipv4AddressesPerInterface", 15)
    by_addresses = interfaces * (addresses - 1) + 2
    return int(min(by_addresses, 110 if cpus < 30 else 250))


async def _prices(aws: Region) -> dict[str, float]:
    pricing = Region(aws.account, _PRICING_REGIONS.get(aws.name[:2], "us-east-1"))
    wanted = _PLAIN_LINUX | {"regionCode": aws.name}
    terms = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in wanted.items()]
    prices = {}
    for text in await pricing.every("pricing:GetProducts", "PriceList", ServiceCode="AmazonEC2", Filters=terms):
        product = orjson.loads(str(text))
        for term in product.get("terms", {}).get("OnDemand", {}).values():
            for dimension in term["priceDimensions"].values():
                if price := float(dimension["pricePerUnit"].get("USD", 0)):  # Zero means not sold, and never free.
                    prices[product["product"]["attributes"].get("instanceType", "")] = price
    return prices


async def _spot_prices(aws: Region) -> dict[str, float]:
    """Return each instance type's spot price in the zone where it is highest."""
    wanted = {"ProductDescriptions": ["Linux/UNIX"], "StartTime": datetime.now(UTC), "MaxResults": 1000}
    prices: dict[str, float] = {}
    for quote in await aws.every("ec2:DescribeSpotPriceHistory", "SpotPriceHistory", **wanted):
        name = quote["InstanceType"]
        prices[name] = max(float(quote["SpotPrice"]), prices.get(name, 0))
    return prices


async def catalogue(aws: Region) -> dict[str, InstanceTypeSpec]:
    """Return every instance type of the region, by name."""
    shapes = await aws.every("ec2:DescribeInstanceTypes", "InstanceTypes", MaxResults=100)
    prices, spot = await _prices(aws), await _spot_prices(aws)
    by_name = {shape["InstanceType"]: shape for shape in shapes}
    return {name: spec_of(shape, prices.get(name), spot.get(name)) for name, shape in by_name.items()}
