"""The parts of Kubernetes' own Pod and ResourceClaim that decide where a pod can run. Other fields are ignored."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, model_validator

from earmark.api import quantity
from earmark.api.base import Count, Json, Observed, Positive


def _millis(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError("must be a quantity such as 4, 500m or 80Gi")
    return quantity.millis(str(value))


Millis = dict[str, Annotated[int, PlainValidator(_millis)]]


class Part(Observed):
    """The base of a part of a built-in object. Unknown fields and null values are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Resources(Part):
    """The requests and limits of a container or a pod, in thousandths."""

    requests: Millis = {}
    limits: Millis = {}

    @property
    def requested(self) -> dict[str, int]:
        """The effective requests. As in Kubernetes, a limit without a request is also the request."""
        return self.limits | self.requests


class HostPort(Part):
    """A container's port, which may also take a port of its node."""

    host_port: Count = 0
    container_port: Count = 0
    protocol: str = "TCP"


class Container(Part):
    """What one container needs of its node."""

    resources: Resources = Field(default_factory=Resources)
    ports: list[HostPort] = []
    restart_policy: str | None = None


class Expression(Part):
    """A test of one label or field."""

    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: list[str] = []


class LabelSelector(Part):
    """A selector of pods or namespaces by their labels."""

    match_labels: dict[str, str] = {}
    match_expressions: list[Expression] = []


class NodeTerm(Part):
    """One term of a node affinity. A node matches it by passing all of its tests."""

    match_expressions: list[Expression] = []
    match_fields: list[Expression] = []


class NodeTerms(Part):
    """The terms of a node affinity, of which a node must match one."""

    node_selector_terms: list[NodeTerm] = []


class NodeAffinity(Part):
    """The required part of a pod's node affinity."""

    required: NodeTerms | None = Field(None, alias="requiredDuringSchedulingIgnoredDuringExecution")


class PodTerm(Part):
    """A selector of other pods, and the node label that defines being near them."""

    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: list[str] = []
    namespace_selector: LabelSelector | None = None
    match_label_keys: list[str] = []
    mismatch_label_keys: list[str] = []


class PodAffinity(Part):
    """The required part of a pod's affinity or anti-affinity to other pods."""

    required: list[PodTerm] = Field([], alias="requiredDuringSchedulingIgnoredDuringExecution")


class Affinity(Part):
    """A pod's affinities to nodes and to other pods."""

    node_affinity: NodeAffinity = Field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = Field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = Field(default_factory=PodAffinity)


class Spread(PodTerm):
    """A topology spread constraint."""

    max_skew: Positive
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"] = "DoNotSchedule"
    min_domains: Positive = 1
    node_affinity_policy: Literal["Honor", "Ignore"] = "Honor"


class PodToleration(Part):
    """A pod's toleration of a taint."""

    key: str = ""
    operator: Literal["Equal", "Exists", ""] = "Equal"
    value: str = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute", ""] = ""


class ClaimReference(Part):
    """The ResourceClaim that a pod uses, or the template from which one is made for it."""

    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class PodSpec(Part):
    """The fields of a pod's spec that the scheduler reads."""

    containers: list[Container] = Field(min_length=1)
    init_containers: list[Container] = []
    resources: Resources = Field(default_factory=Resources)
    overhead: Millis = {}
    node_selector: dict[str, str] = {}
    affinity: Affinity = Field(default_factory=Affinity)
    topology_spread_constraints: list[Spread] = []
    tolerations: list[PodToleration] = []
    resource_claims: list[ClaimReference] = []
    volumes: list[Json] = []
    scheduling_gates: list[Json] = []
    scheduler_name: str = "default-scheduler"
    host_network: bool = False
    priority: int = 0


class Cel(Part):
    """A CEL expression over a device."""

    expression: str = Field(max_length=10240)


class DeviceSelector(Part):
    """A test that a device must pass to be allocated."""

    cel: Cel


class ExactRequest(Part):
    """A request for devices of one class."""

    device_class_name: str
    allocation_mode: Literal["ExactCount", "All"] = "ExactCount"
    count: Positive = 1
    selectors: list[DeviceSelector] = []


class DeviceRequest(Part):
    """One named request of a ResourceClaim."""

    name: str
    exactly: ExactRequest | None = None


class Devices(Part):
    """The requests of a ResourceClaim, and the constraints between them."""

    requests: list[DeviceRequest] = []
    constraints: list[Json] = []


class ClaimSpec(Part):
    """The spec of a ResourceClaim."""

    devices: Devices = Field(default_factory=Devices)


class PodMetadata(Part):
    """The fields of a pod's metadata that bear on where it runs."""

    namespace: str = "default"
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class PodFacts(Part):
    """A pod, or a pod template, reduced to what decides where it can run."""

    metadata: PodMetadata
    spec: PodSpec
