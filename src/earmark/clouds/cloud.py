"""What the controllers ask of a cloud. Every call is idempotent, and none buys, changes or cancels a reservation."""

from dataclasses import dataclass
from typing import Literal, Protocol

from earmark.api.capacity_reservation import CapacityReservation, CapacityReservationStatus
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup
from earmark.errors import EarmarkError
from earmark.kube.kubeconfig import Kubeconfig

Failure = Literal["ReservationFull", "NoCapacity", "QuotaExceeded", "Throttled", "Gone", "Denied", "Refused"]


class CloudError(EarmarkError):
    """Sorted by what to do next. The kind is also a condition's reason."""

    def __init__(self, kind: Failure, message: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class Instance:
    id: str
    node_name: str
    reservation_id: str | None = None
    """Where it really sits, which for an on-demand machine can be an open reservation."""


class Cloud(Protocol):
    simulated: bool
    poll_seconds: float
    """How often it is worth asking again."""

    async def read_reservation(self, reservation: CapacityReservation) -> CapacityReservationStatus | None:
        """None only if the cloud says that there is no such reservation. `available` and `used` are read together."""

    async def ensure_cluster(self, cluster: InferenceCluster) -> Kubeconfig | None:
        """None while it is being made."""

    async def delete_cluster(self, cluster: InferenceCluster) -> bool:
        """With its node groups. Returns whether it is gone."""

    async def ensure_group(self, cluster: InferenceCluster, group: NodeGroup, of_class: InferenceClass) -> None:
        """Makes the group with no machines, or brings its labels and taints up to date."""

    async def instances(self, cluster: InferenceCluster, group: NodeGroup) -> list[Instance]:
        """Those that are starting or running."""

    async def grow(self, cluster: InferenceCluster, group: NodeGroup, size: int) -> None:
        """Never shrinks, since the cloud would choose which machine goes."""

    async def remove_instance(self, cluster: InferenceCluster, group: NodeGroup, instance: Instance) -> None: ...

    async def delete_group(self, cluster: InferenceCluster, group: NodeGroup) -> bool:
        """Returns whether it is gone."""
