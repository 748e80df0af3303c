"""The ModelDeployment kind."""

from datetime import timedelta
from typing import Annotated, Literal

from pydantic import Field

from earmark.api import labels
from earmark.api.autoscaling import MOST_REPLICAS, Autoscaling, AutoscalingStatus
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

Priority = Annotated[int, Field(ge=-(2**31), le=2**31 - 1)]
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
    priority: Priority = Field(0, description="Higher is placed first.")
    preemption_policy: Literal["Never", "PreemptLowerPriority"] | None = Field(
        None, description="PreemptLowerPriority stops lower-priority work if no move makes room. Absent means Never."
    )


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

    # The API server has to store this default: the scale subresource fails on an object that lacks the field.
    replicas: int = Field(1, ge=0, le=MOST_REPLICAS, description="With `autoscaling`, only the count to begin with.")
    autoscaling: Autoscaling | None = None
    template: Template
    progress_deadline_seconds: Positive | None = Field(
        None, description="How long a replica may take to become ready before `Progressing` is false. Defaults to 3600."
    )


class ReplicaCounts(Observed):
    """How many replicas are placed, and how many of them serve."""

    total: int = 0
    ready: int = 0
    spare: int | None = Field(None, description="Those of the total that are spares. Only with autoscaling.")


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
    autoscaling: AutoscalingStatus | None = None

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
            # A column shows the first value that its path finds.
            Column("Desired", "..['status.autoscaling.replicas','spec.replicas']", "integer"),
            Column("Placed", ".status.replicas.total", "integer"),
            Column("Serving", ".status.replicas.ready", "integer"),
        ),
    )

    spec: ModelDeploymentSpec
    status: ModelDeploymentStatus = Field(default_factory=ModelDeploymentStatus)

    @property
    def desired_replicas(self) -> int:
        """How many replicas it needs, without spares.

        Until the autoscaler has decided, that is `minReplicas`, or `spec.replicas` if that is above its default.
        """
        if (autoscaling := self.spec.autoscaling) is None:
            return self.spec.replicas
        if self.status.autoscaling:
            return autoscaling.bounded(self.status.autoscaling.replicas)
        return autoscaling.bounded(self.spec.replicas if self.spec.replicas > 1 else 0)

    def replica_labels(self, cluster: str, cluster_labels: dict[str, str], index: int) -> dict[str, str]:
        """Return a replica's labels: the template's, then those that its cluster adds, and then its identity."""
        identity = {labels.DEPLOYMENT: self.name, labels.CLUSTER: cluster, labels.REPLICA_INDEX: str(index)}
        return self.spec.template.metadata.labels | cluster_labels | identity
