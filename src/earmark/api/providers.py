"""What Earmark knows about each cloud that it has a driver for."""

import re
from dataclasses import dataclass
from typing import Literal

ProviderName = Literal["GKE", "EKS"]
"""A cloud as the API spells it, in a cluster's `source` and in a reservation's `provider`."""

CloudName = Literal["aws", "gcp"]
"""A cloud as the command line and the audit spell it."""

CLOUD_OWNER_TAG = "earmark-owner"
"""The tag, or on Google the label, of every cloud resource that Earmark makes."""

EKS_SYSTEM_GROUP = "earmark-system"
"""The node group for DNS and the proxies, in an EKS cluster that Earmark makes."""


@dataclass(frozen=True)
class CloudProvider:
    """The facts about one cloud that code outside its driver needs."""

    name: ProviderName
    cloud: CloudName
    """This also names the package extra that installs the cloud's SDK."""
    driver: str
    """Where its driver is, as `module:class`. The module imports the SDK, so it is loaded only when it is needed."""
    instance_type_field: str
    """The field of an InferenceClass's provisioning block that names the instance type."""
    instance_type_pattern: str
    """A regular expression that matches the whole name of each of its instance types."""
    zone_separator: str
    """What stands between a region's name and a zone's letter."""
    nvidia_driver_root: str
    """Where its node images keep the NVIDIA driver."""
    group_quota: int | None = None
    """The most node groups that Earmark may make in one cluster, or None if no limit is known."""

    def is_foreign_type(self, instance_type: str) -> bool:
        """Return whether the name has the form of another cloud's instance types."""
        others = (provider for provider in PROVIDERS.values() if provider is not self)
        return any(re.fullmatch(provider.instance_type_pattern, instance_type) for provider in others)

    def zone_in(self, region: str, letter: str) -> str:
        """Return the name of the region's zone that has this letter."""
        return f"{region}{self.zone_separator}{letter}"

    def region_of(self, zone: str) -> str:
        """Return the name of the region that an ordinary zone is in."""
        return zone.rpartition(self.zone_separator)[0] if self.zone_separator else zone[:-1]


GKE = CloudProvider(
    name="GKE",
    cloud="gcp",
    driver="earmark.clouds.gcp.driver:Google",
    instance_type_field="machineType",
    instance_type_pattern=r"[a-z]\d[a-z]?-[a-z]+(-\w+)*",
    zone_separator="-",
    nvidia_driver_root="/home/kubernetes/bin/nvidia",
)
EKS = CloudProvider(
    name="EKS",
    cloud="aws",
    driver="earmark.clouds.aws.driver:Aws",
    instance_type_field="instanceType",
    instance_type_pattern=r".*\..*",
    zone_separator="",
    nvidia_driver_root="/",
    # EKS allows 30 managed node groups in a cluster, and the system group is one of them.
    group_quota=29,
)

PROVIDERS: dict[str, CloudProvider] = {provider.name: provider for provider in (GKE, EKS)}
"""By the API's name. A cluster source that has no driver, such as `Existing`, is absent."""

BY_CLOUD: dict[str, CloudProvider] = {provider.cloud: provider for provider in PROVIDERS.values()}
"""By the command line's name."""

GROUP_QUOTAS = {name: provider.group_quota for name, provider in PROVIDERS.items() if provider.group_quota}
"""The node group quota of each cluster source that has one."""
