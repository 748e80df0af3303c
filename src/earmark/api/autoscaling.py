"""A ModelDeployment's `spec.autoscaling` and `status.autoscaling`."""

from datetime import timedelta
from typing import Literal

from pydantic import Field

from earmark.api.base import Count, Model, Observed, Time
from earmark.api.model_service import Duration, milliseconds
from earmark.api.rules import Rule

MOST_REPLICAS = 1000


class Autoscaling(Model):
    """Has Earmark set the number of replicas, by the requests that are in flight and waiting at the gateways."""

    rules = (Rule("self.minReplicas <= self.maxReplicas", "minReplicas must not exceed maxReplicas", "minReplicas"),)

    min_replicas: int = Field(1, ge=0, le=MOST_REPLICAS, description="At 0, gateways hold requests for a replica.")
    max_replicas: int = Field(ge=1, le=MOST_REPLICAS, description="Spare replicas count towards it.")
    target_concurrency: int = Field(16, ge=1, le=1_000_000, description="Requests in flight for each replica.")
    scale_down_after: Duration = Field("5m", description="How long a replica goes unneeded before it is given up.")
    spare: Literal["PaidFor", "None"] = Field(
        "PaidFor", description="PaidFor keeps spare replicas on idle GPUs that are already paid for."
    )

    @property
    def scale_down_delay(self) -> timedelta:
        return timedelta(milliseconds=milliseconds(self.scale_down_after))

    def bounded(self, replicas: int) -> int:
        """Return the nearest count from `minReplicas` to `maxReplicas`."""
        return min(max(replicas, self.min_replicas), self.max_replicas)


class AutoscalingStatus(Observed):
    """The number of replicas that the autoscaler last decided on, and why."""

    replicas: Count = Field(description="What the load needs. Spare replicas come on top of it.")
    reason: str = ""
    message: str = ""
    changed_at: Time | None = None
    history: str | None = Field(None, description="The load of earlier days, encoded for the autoscaler's forecast.")
