from typing import Annotated, Literal

from pydantic import Field

from earmark.api.base import Column, Keyed, Model, Name, Names, Observed, Resource, Status
from earmark.api.node_pool import MAX_POOL_NODES, CapacityType, NodeCount, Taints
from earmark.api.rules import Rule, immutable


class GroupReservation(Model):
    name: Name = Field(description="The CapacityReservation.")
    id: Name = Field(description="Its identity in the cloud.")


class NodeGroupSpec(Model):
    rules = (
        Rule("self.size == (has(self.nodes) ? size(self.nodes) : 0)", "must equal the number of nodes", "size"),
        Rule("has(self.reservation) == (self.capacityType == 'reserved')", "for reserved groups only", "reservation"),
        *map(immutable, ("clusterName", "poolName", "instanceType", "zone", "capacityType")),
    )

    cluster_name: Name
    pool_name: Name
    class_name: Name
    instance_type: Name | None = None
    zone: Name | None = None
    capacity_type: CapacityType
    reservation: GroupReservation | None = None
    open_reservations: Literal["Consume", "Ignore"] = "Consume"
    labels: dict[str, str] = {}
    taints: Taints = []
    size: NodeCount
    nodes: Annotated[list[Name], Field(max_length=MAX_POOL_NODES), Keyed()] = Field(
        [], description="The plan's name for each node. Dropping a name removes that node and no other."
    )


class NodeStatus(Observed):
    name: str = Field(description="The plan's name for the node.")
    node_name: str = Field(description="The Kubernetes Node that fills it.")
    ready: bool = False
    reservation_id: str | None = Field(None, alias="reservationID", description="Where the machine really sits.")


class NodeGroupStatus(Status):
    nodes: list[NodeStatus] = []
    ready: int = 0


class NodeGroup(Resource):
    """An offering in use, and its size: one EKS managed node group or GKE node pool. Written by the planner."""

    names = Names(
        "nodegroups",
        "earmark.dev",
        name_is_label_value=True,
        columns=(
            Column("Type", ".spec.instanceType"),
            Column("Zone", ".spec.zone"),
            Column("Capacity", ".spec.capacityType"),
            Column("Reservation", ".spec.reservation.name"),
            Column("Size", ".spec.size", "integer"),
            Column("Up", ".status.ready", "integer"),
        ),
    )

    spec: NodeGroupSpec
    status: NodeGroupStatus = Field(default_factory=NodeGroupStatus)
