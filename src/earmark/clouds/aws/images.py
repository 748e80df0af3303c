"""The images that EKS publishes: which kind an instance type needs, and its newest release."""

from earmark.api.base import Json
from earmark.clouds.aws.session import Region


def _kind(instance_type: Json) -> tuple[bool, str]:
    """Return whether an item of DescribeInstanceTypes is an Arm machine, and the drivers that it needs."""
    is_arm = "arm64" in instance_type.get("ProcessorInfo", {}).get("SupportedArchitectures", [])
    has_nvidia = any(gpu.get("Manufacturer") == "NVIDIA" for gpu in instance_type.get("GpuInfo", {}).get("Gpus", []))
    # EC2 gives no NeuronInfo for some Trainium types.
    has_neuron = "NeuronInfo" in instance_type or instance_type.get("InstanceType", "").startswith(("inf", "trn"))
    return is_arm, "nvidia" if has_nvidia else "neuron" if has_neuron else "standard"


def ami_type(instance_type: Json) -> str:
    """Return the `amiType` of a node group of this instance type."""
    is_arm, drivers = _kind(instance_type)
    return f"AL2023_{'ARM_64' if is_arm else 'x86_64'}_{drivers.upper()}"


def release_parameter(instance_type: Json, version: str) -> str:
    """Return the name of the public parameter that holds the newest release for a Kubernetes version."""
    is_arm, drivers = _kind(instance_type)
    image = f"amazon-linux-2023/{'arm64' if is_arm else 'x86_64'}/{drivers}"
    return f"/aws/service/eks/optimized-ami/{version}/{image}/recommended/release_version"


async def read_release(aws: Region, parameter: str) -> str:
    """Return the release that a parameter holds, such as `1.35.0-20261003`."""
    return str((await aws.call("ssm:GetParameter", Name=parameter))["Parameter"]["Value"])
