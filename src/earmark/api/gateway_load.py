"""What a gateway's pods tell the controller about the requests that they have, through a ConfigMap on their cluster.

Each pod has a key of its own, which is its name. It writes when a load has changed by enough to matter, so a figure
holds until the next report. While any of its routes leads to an autoscaled deployment it also renews the report, as
the holder of a lease does, and the controller can then tell a steady load from a pod that has fallen silent.
"""

from earmark.api import labels
from earmark.api.base import Json, Observed
from earmark.api.route_table import decoded

LOADS = labels.SYSTEM_NAMESPACE, "earmark-gateway-load"

RENEW_SECONDS = 30.0
"""The longest time between a pod's reports while it has a route to an autoscaled deployment."""


class ServiceLoad(Observed):
    """One ModelService's requests on one gateway pod. A service that has had any request lately is never at zero."""

    in_flight: dict[str, float] = {}
    """By the name of the ModelDeployment that is answering them. Outside backends have the empty name."""
    waiting: float = 0
    """Those that no backend has: they are held, or have just been refused for want of a backend."""


class LoadReport(Observed):
    """One gateway pod's load."""

    sequence: int = 0
    """It changes with every write. The controller judges a report's age by its own clock, from when that happens."""
    services: dict[str, ServiceLoad] = {}
    """By NAMESPACE/NAME. A service with no load is left out."""


def load_reports_in(config_map: Json | None) -> dict[str, LoadReport]:
    """Return, by pod, the reports in the ConfigMap that parse."""
    values = (config_map or {}).get("binaryData") or {}
    return {pod: report for pod, value in values.items() if (report := decoded(LoadReport, value))}
