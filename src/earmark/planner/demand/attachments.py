"""How many disks a node can attach. As with a host port, the pod gets a label, and a limit on that label's pods."""

from collections.abc import Mapping

from earmark.api import labels
from earmark.api.storage import EBS_DRIVER, PERSISTENT_DISK_DRIVER
from earmark.planner.demand.pod_topology import PodSelector, TopologyConstraint

ATTACHMENT_LIMITS = {EBS_DRIVER: 25, PERSISTENT_DISK_DRIVER: 127}
"""By CSI driver, for the usual instance types. The real figure is known only once the driver runs on a node."""

_MORE_THAN_ANY_CLUSTER_HAS = 2**31 - 1
"""With fewer hosts than its `minDomains`, a spread's skew is simply the most pods on a host."""


def attachment_limits(disks: Mapping[str, int]) -> tuple[dict[str, str], tuple[TopologyConstraint, ...]]:
    """Return the labels and the constraints for a pod that attaches so many disks of each driver.

    Such a pod joins only as many others with that driver's disks as would fit if each had as many as it has.
    """
    most_pods = {
        f"attaches/{driver}": max(1, ATTACHMENT_LIMITS[driver] // count)
        for driver, count in disks.items()
        if driver in ATTACHMENT_LIMITS
    }
    return dict.fromkeys(most_pods, ""), tuple(
        TopologyConstraint(PodSelector(None, ((key, "Exists", ()),)), labels.HOSTNAME, most, _MORE_THAN_ANY_CLUSTER_HAS)
        for key, most in most_pods.items()
    )
