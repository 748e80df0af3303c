"""The NodeGroup kind."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from earmark.api import labels
from earmark.api.base import Column, Keyed, Model, Name, Names, Observed, Quantity, Resource, Status, Time
from earmark.api.node_pool import MAX_POOL_NODES, CapacityType, NodeCount, Taints
from earmark.api.rules import Rule, immutable


class GroupReservation(Model):
    """The reservation into which the group's nodes are launched."""

    name: Name = Field(description="The CapacityReservation.")
    id: Name = Field(description="Its identity in the cloud.")
    reclaimed: bool | None = Field(None, description="Its end takes the nodes away.")


EvictionReason = Literal["Reclaimed", "Backfill", "Preempted", "NotReserved"]


class Eviction(Model):
    """A replica or an ordinary pod that has to leave one of the group's nodes, because other work needs its GPUs."""

    kind: Literal["ModelReplica", "Pod"]
    namespace: Name
    name: Name
    node: Name = Field(description="The plan's name for the node.")
    reason: EvictionReason = Field(
        description="An owner, a model or a higher priority waits, or the node is now rented."
    )
    deadline: Time = Field(description="It is stopped then, whatever objects.")
    quota: Name | None = Field(None, description="The owner that waits. It is served before those that asked later.")
    is_due: bool | None = Field(None, description="A pod is to be evicted now. A replica is removed by the planner.")


class NodeGroupSpec(Model):
    """The offering that the group's nodes are launched from, and the nodes that the plan wants."""

    rules = (
        Rule("self.size == (has(self.nodes) ? size(self.nodes) : 0)", "must equal the number of nodes", "size"),
        Rule("has(self.reservation) == (self.capacityType == 'reserved')", "for reserved groups only", "reservation"),
        *map(immutable, ("clusterName", "poolName", "instanceType", "zone", "capacityType")),
    )

    cluster_name: Name
    pool_name: Name
    class_name: Name | None = Field(None, description="Absent for a type that no InferenceClass describes.")
    instance_type: Name | None = None
    zone: Name | None = None
    capacity_type: CapacityType
    reservation: GroupReservation | None = None
    open_reservations: Literal["Consume", "Ignore"] = "Consume"
    fabric: Literal["EFA"] | None = None
    labels: dict[str, str] = {}
    type_labels: dict[str, str] = Field({}, description="The instance type's. Put on each Node once it registers.")
    capacity: dict[str, Quantity] = Field({}, description="What the plan expects of each node.")
    taints: Taints = []
    restricted: bool | None = Field(None, description="Its reservation has an access list, so its nodes are tainted.")
    size: NodeCount
    nodes: Annotated[list[Name], Field(max_length=MAX_POOL_NODES), Keyed()] = Field(
        [], description="The plan's name for each node. Dropping a name removes that node and no other."
    )
    evictions: list[Eviction] | None = None

    @property
    def rented_as(self) -> CapacityType:
        """The capacity type of a node of this group while it sits in no reservation."""
        return "spot" if self.capacity_type == "spot" else "on-demand"

    @property
    def identity(self) -> tuple[str | None, ...]:
        """The values that identify the group's offering."""
        place = self.cluster_name, self.pool_name, self.instance_type, self.zone, self.capacity_type
        reservation_id = self.reservation.id if self.reservation else None
        return *place, reservation_id, *launch_options(self.capacity_type, self.open_reservations, self.fabric)


def launch_options(capacity_type: CapacityType, open_reservations: str, fabric: str | None) -> tuple[str, ...]:
    """Return the options that are part of an offering's identity.

    No cloud changes these on running machines, so other options make another group.
    """
    opts_out = capacity_type == "on-demand" and open_reservations == "Ignore"
    return tuple(filter(None, ("Ignore" if opts_out else None, fabric)))


class Repair(Observed):
    """The replacement of an unhealthy machine."""

    node: str = Field(description="The plan's name for the node that gets a new machine.")
    since: Time


NoticeKind = Literal["SpotInterruption", "HostMaintenance", "CloudReplacement", "Drain"]


class Notice(Observed):
    """A sign that something other than Earmark is going to take a machine away or stop it."""

    kind: NoticeKind
    time: Time | None = Field(None, description="When that is to happen. Absent means now.")


class Outdated(Observed):
    """Why a healthy machine is to be replaced."""

    reason: Literal["Drifted", "Expired"]
    message: str


class NodeStatus(Observed):
    """The observed state of one node of the group."""

    name: str = Field(description="The plan's name for the node.")
    node_name: str = Field(description="The Kubernetes Node that fills it.")
    ready: bool = False
    reservation_id: str | None = Field(None, alias="reservationID", description="Where the machine really sits.")
    unready_since: Time | None = None
    has_pods: bool | None = Field(None, description="Ordinary pods run on it.")
    pod_gpus: dict[str, int] = Field({}, description="The GPUs that those pods hold, by namespace.")
    pod_requests: dict[str, int] = Field(
        {}, description="What those pods request in all: their number, and thousandths of each resource."
    )
    pod_devices: dict[str, int] = Field({}, description="The devices that those pods claim, by device class.")
    draining_since: Time | None = Field(None, description="When Earmark cordoned it, in order to remove it.")
    joining: bool | None = Field(None, description="It is new, and has not been healthy yet.")
    new_until: Time | None = Field(
        None, description="It has run no ordinary pod. Until then, pods wait for its Node to become as expected."
    )
    repair: Repair | None = Field(None, description="It is unhealthy, and is being replaced.")
    notice: Notice | None = None
    notice_since: Time | None = Field(None, description="When Earmark first saw that the notice had fallen due.")
    spare_since: Time | None = Field(
        None,
        description="The plan did not ask for it, and the cloud may need it. The time is reset once it has joined.",
    )
    outdated: Outdated | None = None
    cordoned: bool | None = Field(None, description="Somebody else has cordoned it, so it gets no new work.")

    def is_new(self, now: datetime) -> bool:
        """Return whether it is starting, or has just joined and run no ordinary pod. Its Node may still change."""
        return bool(self.joining) or (self.new_until is not None and now < self.new_until)


class LaunchFailure(Observed):
    """Why the last launch failed, and when to try again."""

    reason: str
    message: str
    count: int = Field(1, description="Failures in a row.")
    retry_time: Time = Field(description="Until then, the planner adds no node to the group.")


JoinFailureReason = Literal["NodeNotRegistered", "NodeNotReady", "NodeWithoutDevices", "StartupTaintRemains"]


class JoinFailure(Observed):
    """The group's last launch that gave no usable node. Machines that start together count as one launch."""

    reason: JoinFailureReason
    time: Time = Field(description="When the pool's count last changed.")
    count: int = Field(description="Such launches in a row in this group.")
    pool_count: int = Field(description="Such launches in a row in the whole pool. Zero once a node has joined it.")
    settings: str = Field(description="A digest of the pool, its class and its cluster. A change ends the record.")


class Unadvertised(Observed):
    """Resources that the plan expected of the group's nodes, and that they did not advertise."""

    resources: list[str]
    retry_time: Time = Field(description="Until then, no node is launched for these on the strength of a promise.")


class ObservedNode(Observed):
    """What the group's Nodes have really offered. The plan expects the same of the next node of its type."""

    allocatable: dict[str, Quantity] = {}
    daemon_requests: dict[str, int] = Field(
        {}, description="What daemons and static pods took: their number, and thousandths of each resource."
    )
    node_name: str | None = Field(None, description="The smallest Node, which may have gone since.")
    settings: str | None = Field(None, description="A digest of the pool's node settings. A change ends the record.")
    expectation: str | None = Field(
        None, description="A digest of `spec.capacity` and the cluster's DaemonSets. A change ends the record."
    )


class UnboundPods(Observed):
    """Equal pods, of which one was planned onto a ready node of the group and was never bound."""

    digest: str = Field(description="Of what such a pod asks for.")
    on_new_node: bool = Field(description="The node was new, so another like it would do no better.")
    cause: str | None = Field(None, description="How the Node differed from what was expected, where that is known.")
    count: int = Field(1, description="How often this has happened in a row.")
    retry_time: Time = Field(description="Until then, such pods are planned onto other nodes.")


class Revision(Observed):
    """One of the cloud's node groups behind a NodeGroup. Each is made from one template, which never changes."""

    name: str = Field(description="Empty for the first, and after that a digest of the template.")
    settings: dict[str, str] = Field({}, description="By setting: its value, or a digest of a long or private one.")


class NodeGroupStatus(Status):
    """The observed state of the group's nodes."""

    nodes: list[NodeStatus] = []
    ready: int = 0
    launch_failure: LaunchFailure | None = None
    join_failure: JoinFailure | None = None
    last_join_time: Time | None = Field(None, description="When a new machine last became usable.")
    unadvertised: Unadvertised | None = None
    observed_node: ObservedNode | None = None
    unbound_pods: list[UnboundPods] | None = None
    cloud_is_updating: bool | None = Field(None, description="The cloud itself is upgrading or replacing its machines.")
    revisions: list[Revision] = Field([], description="New machines are launched from the last.")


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

    @property
    def revision(self) -> str:
        """Which of the cloud's node groups a driver is to act on. Only a copy from `at_revision` names a later one."""
        return self.metadata.annotations.get(labels.NODE_REVISION, "")

    @property
    def cloud_key(self) -> str:
        """What the names and tags of that group in the cloud are made from."""
        return f"{self.name}-{self.revision}" if self.revision else self.name

    def at_revision(self, revision: str) -> "NodeGroup":
        """Return a copy that stands for one of the cloud's node groups. It is for drivers, and is never stored."""
        annotations = self.metadata.annotations | {labels.NODE_REVISION: revision}
        return self.model_copy(update={"metadata": self.metadata.model_copy(update={"annotations": annotations})})

    def unbound_pods(self, now: datetime) -> list[UnboundPods]:
        """Return the records of the pods that its nodes did not take, until it is time to try again."""
        return [record for record in self.status.unbound_pods or () if now < record.retry_time]

    def unadvertised(self, now: datetime) -> list[str]:
        """Return the resources that its nodes were promised and did not have, until it is time to try again."""
        missing = self.status.unadvertised
        if missing is None or now >= missing.retry_time:
            return []
        return [resource for resource in missing.resources if resource in self.spec.capacity]
