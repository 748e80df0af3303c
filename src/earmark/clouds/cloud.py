"""What the controllers ask of a cloud. Every call is idempotent, and none buys, changes or cancels a reservation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservationSpec, CapacityReservationStatus
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.instance_type import InstanceTypeSpec
from earmark.api.node_group import NodeGroup
from earmark.errors import EarmarkError
from earmark.kube.kubeconfig import Kubeconfig

Failure = Literal[
    "ReservationFull",
    "NoCapacity",
    "QuotaExceeded",
    "Throttled",
    "Unavailable",
    "Gone",
    "Denied",
    "Refused",
    "DriverNotInstalled",
    "NoCredentials",
]

_MAX_MESSAGE = 600


class CloudError(EarmarkError):
    """Sorted by what to do next. The kind is also a condition's reason."""

    def __init__(self, kind: Failure, message: str, code: str = "") -> None:
        super().__init__(message[:_MAX_MESSAGE])
        self.kind, self.code = kind, code

    @property
    def is_passing(self) -> bool:
        """It says nothing about the request itself, which is worth sending again as it is."""
        return self.kind in ("Throttled", "Unavailable")


@dataclass(frozen=True)
class Instance:
    id: str
    node_name: str
    reservation_id: str | None = None
    """Where it really sits, which for an on-demand machine can be an open reservation."""


class Listing(NamedTuple):
    spec: CapacityReservationSpec
    status: CapacityReservationStatus


class Cloud(Protocol):
    simulated: bool
    poll_seconds: float
    """How often it is worth asking again."""

    async def read_reservation(
        self, spec: CapacityReservationSpec, clusters: Sequence[InferenceCluster]
    ) -> CapacityReservationStatus | None:
        """None only if the cloud says that there is no such reservation.

        The clusters are the fleet's in its region. Their machines are what `used` counts, read along with `available`.
        """

    async def list_reservations(self, clusters: Sequence[InferenceCluster]) -> list[Listing]:
        """All that the first of these clusters can see in its region."""

    async def catalogue(self, region: str, project: str | None = None) -> dict[str, InstanceTypeSpec]: ...

    async def ensure_cluster(self, cluster: InferenceCluster) -> Kubeconfig | None:
        """None while it is being made."""

    async def find_cluster(self, cluster: InferenceCluster) -> Kubeconfig | None:
        """Makes nothing. None unless it is running."""

    async def delete_cluster(self, cluster: InferenceCluster) -> bool:
        """Everything that carries its ownership tag, so never an adopted cluster. Returns whether all of it is gone."""

    async def ensure_storage(self, cluster: InferenceCluster) -> Json | None:
        """The fields of a ReadWriteMany StorageClass on a cluster that Earmark made. None while it is being set up."""

    async def ensure_group(self, cluster: InferenceCluster, group: NodeGroup, of_class: InferenceClass) -> bool:
        """Makes the group with no machines, or updates its labels and taints. Returns whether it can be resized."""

    async def instances(self, cluster: InferenceCluster, group: NodeGroup) -> list[Instance]:
        """Those that are starting or running."""

    async def resize(self, cluster: InferenceCluster, group: NodeGroup, size: int) -> None:
        """Launches up to the size, withdraws unmet launches beyond it, and raises for a launch that has since failed.

        It never removes a machine, since the cloud would choose which.
        """

    async def remove_instance(self, cluster: InferenceCluster, group: NodeGroup, instance: Instance) -> None: ...

    async def delete_group(self, cluster: InferenceCluster, group: NodeGroup) -> bool:
        """Returns whether it is gone."""


class Inventory(NamedTuple):
    records: list[Json | list[Json]]
    """As the cloud's own command line prints them."""
    unreachable: list[str]


class Driver(Cloud, Protocol):
    """A real cloud."""

    async def inventory(self, scope: str) -> Inventory:
        """Every reservation and instance of an AWS region or a Google project, whoever made it."""
