"""What an item of DescribeInstanceTypes says of a type, in the terms of Karpenter's labels and resources. No I/O."""

import re

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.node_marks import gpu_capacity, name_facts

Facts = dict[str, object]
"""By what follows `karpenter.k8s.aws/instance-` in a label's key."""


def facts_of(shape: Json) -> Facts:
    """Return an instance type's facts. One that does not apply to the type is None or left out."""
    processor, network = shape.get("ProcessorInfo", {}), shape.get("NetworkInfo", {})
    storage, ebs = shape.get("InstanceStorageInfo", {}), shape.get("EbsInfo", {})
    is_ebs_optimized = ebs.get("EbsOptimizedSupport") == "default"
    return name_facts(shape["InstanceType"]) | {
        "cpu": shape["VCpuInfo"]["DefaultVCpus"],
        "memory": shape["MemoryInfo"]["SizeInMiB"],
        "cpu-manufacturer": _lower_case(processor.get("Manufacturer")),
        "cpu-sustained-clock-speed-mhz": round(processor.get("SustainedClockSpeedInGhz", 0) * 1000),
        "hypervisor": shape.get("Hypervisor"),
        "encryption-in-transit-supported": "true" if network.get("EncryptionInTransitSupported") else "false",
        "local-nvme": None if storage.get("NvmeSupport") == "unsupported" else storage.get("TotalSizeInGB"),
        "ebs-bandwidth": ebs.get("EbsOptimizedInfo", {}).get("MaximumBandwidthInMbps") if is_ebs_optimized else None,
        "network-bandwidth": _baseline_megabits(network),
        **_gpu_facts(shape),
        **_accelerator_facts(shape),
    }


def device_capacity(shape: Json) -> dict[str, int | str]:
    """Return the extended resources that device plugins would advertise for a type's hardware."""
    capacity = gpu_capacity(_gpu_facts(shape))
    for device in shape.get("NeuronInfo", {}).get("NeuronDevices", [])[:1]:
        capacity[labels.NEURON] = count = device.get("Count", 1)
        if cores := device.get("CoreInfo", {}).get("Count"):
            # From Trainium2 on, the driver presents each pair of cores as one by default.
            capacity[labels.NEURON_CORE] = count * cores // (2 if device["CoreInfo"].get("Version", 0) >= 3 else 1)
    if (network := shape.get("NetworkInfo", {})).get("EfaSupported"):
        capacity[labels.EFA] = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 1)
    return capacity


def _lower_case(name: str | None) -> str:
    return re.sub(r"[^a-z0-9]+", "-", (name or "").lower()).strip("-")


def _baseline_megabits(network: Json) -> int:
    """Return the bandwidth that a machine sustains. Its cards' own figures can add up to more than it has."""
    if fixed := re.fullmatch(r"(?:(\d+)x )?(\d+(?:\.\d+)?) Gigabit", network.get("NetworkPerformance", "")):
        return round(int(fixed[1] or 1) * float(fixed[2]) * 1000)
    gigabits: float = sum(card.get("BaselineBandwidthInGbps", 0) for card in network.get("NetworkCards", []))
    return round(1000 * gigabits)


def _gpu_facts(shape: Json) -> Facts:
    for gpu in shape.get("GpuInfo", {}).get("Gpus", []):
        return {
            "gpu-name": _lower_case(gpu.get("Name")),
            "gpu-manufacturer": _lower_case(gpu.get("Manufacturer")),
            "gpu-count": gpu.get("Count") or gpu.get("LogicalGpuCount") or 1,  # A part of a GPU counts as 0 there.
            "gpu-memory": gpu.get("MemoryInfo", {}).get("SizeInMiB"),
        }
    return {}


def _accelerator_facts(shape: Json) -> Facts:
    neuron = shape.get("NeuronInfo", {}).get("NeuronDevices", [])
    for accelerator in neuron or shape.get("InferenceAcceleratorInfo", {}).get("Accelerators", []):
        return {
            "accelerator-name": _lower_case(accelerator.get("Name")),
            "accelerator-manufacturer": "aws" if neuron else _lower_case(accelerator.get("Manufacturer")),
            "accelerator-count": accelerator.get("Count"),
        }
    return {}
