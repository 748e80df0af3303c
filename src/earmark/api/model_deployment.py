"""The ModelDeployment kind."""

from datetime import timedelta
from typing import Annotated, Literal

from pydantic import Field

from earmark.api.base import (
    ClusterSelector,
    Column,
    Keyed,
    LabelValue,
    Model,
    Name,
    Names,
    Observed,
    Positive,
    Resource,
    ShortName,
    Spec,
    Status,
    Time,
)
from earmark.api.engines import DeviceSelector, EngineBase, MemberBase, ServedEngines, Toleration, engine_rules
from earmark.api.model_replica import Start
from earmark.api.rules import label_rules

CapacityPolicy = Literal["Any", "RequireOnDemand", "RequireReserved"]

STARTS_KEPT = 5
LONGEST_START_TIME = timedelta(hours=1)


class DeviceRequest(Model):
    """A number of devices that each pod needs, and what they must be."""

    name: ShortName
    count: int = Field(1, ge=1, le=64, description="Devices for each pod.")
    selectors: list[DeviceSelector] = Field(min_length=1, max_length=8, description="All must hold.")


class NodeSelector(Model):
    """The devices that a node must have free for each pod of the member."""

    devices: Annotated[list[DeviceRequest], Field(min_length=1, max_length=16), Keyed("name")]


class Member(MemberBase):
    """The pods that have one role in an engine."""

    node_selector: NodeSelector | None = None


class Engine(EngineBase):
    """An inference server: one pod, or a gang of a leader and its workers."""

    rules = engine_rules("nodeSelector")

    members: list[Member] = Field(min_length=1, max_length=2)


class Placement(Model):
    """Which capacity the replicas may use, how they spread, and their priority."""

    capacity: CapacityPolicy = Field(
        "Any", description="RequireOnDemand means never interrupted: no spot, and no reservation that is reclaimed."
    )
    reservation: Name | None = Field(None, description="Run on this CapacityReservation only.")
    min_clusters: int = Field(1, ge=1, le=1000, description="Spread over this many clusters, even at a higher cost.")
    priority: int = Field(0, ge=-(2**31), le=2**31 - 1, description="Higher is placed first.")


class TemplateSpec(ServedEngines):
    """The engines of one replica, and where it may run."""

    cluster_selector: ClusterSelector | None = None
    tolerations: list[Toleration] = Field([], max_length=64, description="For the taints of clusters and pools.")
    placement: Placement = Field(default_factory=Placement)
    engines: Annotated[list[Engine], Field(min_length=1, max_length=8), Keyed("name")]


class TemplateMetadata(Model):
    """The metadata that is given to each replica."""

    rules = label_rules("labels")

    labels: dict[str, LabelValue] = Field({}, max_length=32, description="Copied to replicas and endpoints.")


class Template(Model):
    """What each replica is made from."""

    metadata: TemplateMetadata = Field(default_factory=TemplateMetadata)
    spec: TemplateSpec


class ModelDeploymentSpec(Spec):
    """The number of replicas, and what each is made from."""

    replicas: int = Field(ge=0, le=1000)
    template: Template
    progress_deadline_seconds: Positive | None = Field(
        None, description="How long a replica may take to become ready before `Progressing` is false. Defaults to 3600."
    )


class ReplicaCounts(Observed):
    """How many replicas are placed, and how many of them serve."""

    total: int = 0
    ready: int = 0


class StartBackoff(Observed):
    """A wait before the next replica, because earlier ones could not start."""

    cluster: str | None = Field(None, description="Absent if it applies to every cluster.")
    template: str = Field(description="A digest of the template that failed. Another template ends the back-off.")
    served: int = Field(description="How many replicas had served there. Another number ends the back-off.")
    failures: int = Field(description="The attempts that have failed in a row.")
    reason: str
    message: str
    retry_at: Time = Field(description="From this time, one replica is tried.")


class ReplicaStart(Start):
    """How long one of the deployment's replicas took from its creation to first being Ready."""

    replica: str


class ModelDeploymentStatus(Status):
    """The observed state of the deployment's replicas."""

    replicas: ReplicaCounts = Field(default_factory=ReplicaCounts)
    selector: str | None = Field(None, description="Selects its replicas and their pods. An HPA requires it.")
    start_backoffs: list[StartBackoff] = []
    starts: list[ReplicaStart] | None = Field(None, description="The last five that were measured, oldest first.")

    @property
    def start_time(self) -> timedelta | None:
        """The time to allow for a new replica: the longest recent start, up to an hour. None if none is known."""
        if not self.starts:
            return None
        return min(timedelta(seconds=max(start.seconds for start in self.starts)), LONGEST_START_TIME)


class ModelDeployment(Resource):
    """A model, the devices it needs, and how many replicas of it to run across the fleet."""

    names = Names(
        "modeldeployments",
        namespaced=True,
        short="md",
        scalable=True,
        name_is_label_value=True,
        columns=(
            Column("Desired", ".spec.replicas", "integer"),
            Column("Placed", ".status.replicas.total", "integer"),
            Column("Serving", ".status.replicas.ready", "integer"),
        ),
    )

    spec: ModelDeploymentSpec
    status: ModelDeploymentStatus = Field(default_factory=ModelDeploymentStatus)
