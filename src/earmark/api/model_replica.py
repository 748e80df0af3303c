"""The ModelReplica kind."""

from typing import Annotated

from pydantic import Field

from earmark.api import labels
from earmark.api.base import (
    Column,
    Condition,
    Count,
    Keyed,
    Model,
    Name,
    Names,
    NonEmpty,
    Observed,
    Resource,
    ShortName,
    Spec,
    Status,
    Time,
)
from earmark.api.engines import DeviceSelector, EngineBase, MemberBase, ServedEngines, Toleration, engine_rules
from earmark.api.reasons import ConditionReason


class DeviceClaim(Model):
    """The devices of one class that each pod claims."""

    name: ShortName
    device_class_name: Name
    count: int = Field(1, ge=1, le=64)
    selectors: list[DeviceSelector] = Field([], max_length=8)


class ReplicaMember(MemberBase):
    """The pods that have one role in an engine, and the nodes that the plan gave them."""

    node_pool_name: NonEmpty
    device_requests: Annotated[list[DeviceClaim], Field(min_length=1, max_length=16), Keyed("name")] | None = None
    node_group_name: Name | None = None
    nodes: list[Name] = Field([], max_length=4096, description="The NodeGroup's node for each pod, copy by copy.")
    tolerations: list[Toleration] = Field([], max_length=64, description="For the taints of the pool.")


class ReplicaEngine(EngineBase):
    """An engine of the deployment, with its members placed."""

    rules = engine_rules("deviceRequests")

    members: list[ReplicaMember] = Field(min_length=1, max_length=2)


class ModelReplicaSpec(ServedEngines, Spec):
    """The replica's cluster, and its engines as they are placed there."""

    cluster_name: NonEmpty
    engines: Annotated[list[ReplicaEngine], Field(min_length=1, max_length=8), Keyed("name")]


class PodStatus(Observed):
    """One of the replica's pods, and what it holds on its node."""

    name: str
    engine: str
    copy_index: int = Field(0, alias="copy")
    rank: int = Field(0, description="In its gang.")
    node: str = Field(description="The NodeGroup's node that the scheduler bound the pod to.")
    devices: dict[str, int] = Field({}, description="Devices held, by device class.")
    requests: dict[str, int] = Field({}, description="Resources held, in thousandths.")


class StartFailure(Observed):
    """Why a replica that has never served cannot start."""

    reason: str
    message: str
    deadline: Time = Field(description="If it still fails at this time, it gives its capacity back.")
    confirmed_at: Time | None = Field(None, description="When it was last seen to fail after the deadline.")


class Start(Observed):
    """How long a replica took from its creation to first being Ready."""

    ready_at: Time
    seconds: Count


def keeps_endpoint(serving: Condition) -> bool:
    """Return whether a replica with this `ModelServing` keeps its ModelEndpoint: it serves, or lacks only its edge."""
    return serving.holds or serving.reason == ConditionReason.WAITING_FOR_ROUTING


class ModelReplicaStatus(Status):
    """The observed state of the replica's pods."""

    pods: list[PodStatus] = Field([], description="Counted against capacity even if the spec cannot be read.")
    capacity_type: str | None = None
    reservation: str | None = None
    do_not_disrupt: bool | None = Field(None, description="One of its pods or nodes is annotated so.")
    disruption_budgets: dict[str, int] = Field({}, description="What each PodDisruptionBudget over its pods allows.")
    start_failure: StartFailure | None = None
    start: Start | None = Field(None, description="Absent if a failure, an outage or a cache's download held it up.")

    @property
    def is_in_routes(self) -> bool:
        """Whether every gateway was given a route to the replica, and it has kept its endpoint since."""
        serving = self.condition("ModelServing")
        return serving is not None and keeps_endpoint(serving) and self.holds("ModelRouted")

    @property
    def has_served(self) -> bool:
        """Whether the replica serves, or ever did."""
        if self.holds("Ready") or self.holds("ModelServing") or self.condition("ModelRouted"):
            return True
        # Release 0.1 did not write ModelRouted. If ModelServing turned false after the workload was made, it once held.
        serving, accepted = self.condition("ModelServing"), self.condition("ModelAccepted")
        if not (serving and serving.last_transition_time and accepted and accepted.last_transition_time):
            return False
        return serving.last_transition_time > accepted.last_transition_time


class ModelReplica(Resource):
    """One complete copy of a ModelDeployment on one cluster. Written by the planner."""

    names = Names(
        "modelreplicas",
        namespaced=True,
        short="mr",
        name_is_label_value=True,
        columns=(
            Column("Cluster", ".spec.clusterName"),
            Column("Capacity", ".status.capacityType"),
            Column("Reservation", ".status.reservation"),
        ),
    )

    spec: ModelReplicaSpec
    status: ModelReplicaStatus = Field(default_factory=ModelReplicaStatus)

    @property
    def is_spare(self) -> bool:
        return self.metadata.annotations.get(labels.SPARE) == "true"
