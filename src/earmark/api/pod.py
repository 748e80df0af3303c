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
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Resources(Part):
    requests: Millis = {}
    limits: Millis = {}

    @property
    def requested(self) -> dict[str, int]:
        return self.limits | self.requests


class HostPort(Part):
    host_port: Count = 0
    container_port: Count = 0
    protocol: str = "TCP"


class Container(Part):
    resources: Resources = Field(default_factory=Resources)
    ports: list[HostPort] = []
    restart_policy: str | None = None


class Expression(Part):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: list[str] = []


class LabelSelector(Part):
    match_labels: dict[str, str] = {}
    match_expressions: list[Expression] = []


class NodeTerm(Part):
    match_expressions: list[Expression] = []
    match_fields: list[Expression] = []


class NodeTerms(Part):
    node_selector_terms: list[NodeTerm] = []


class NodeAffinity(Part):
    required: NodeTerms | None = Field(None, alias="requiredDuringSchedulingIgnoredDuringExecution")


class PodTerm(Part):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: list[str] = []
    namespace_selector: LabelSelector | None = None
    match_label_keys: list[str] = []
    mismatch_label_keys: list[str] = []


class PodAffinity(Part):
    required: list[PodTerm] = Field([], alias="requiredDuringSchedulingIgnoredDuringExecution")


class Affinity(Part):
    node_affinity: NodeAffinity = Field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = Field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = Field(default_factory=PodAffinity)


class Spread(PodTerm):
    max_skew: Positive
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"] = "DoNotSchedule"
    min_domains: Positive = 1
    node_affinity_policy: Literal["Honor", "Ignore"] = "Honor"


class PodToleration(Part):
    key: str = ""
    operator: Literal["Equal", "Exists", ""] = "Equal"
    value: str = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute", ""] = ""


class ClaimReference(Part):
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class PodSpec(Part):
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
    expression: str = Field(max_length=10240)


class DeviceSelector(Part):
    cel: Cel


class ExactRequest(Part):
    device_class_name: str
    allocation_mode: Literal["ExactCount", "All"] = "ExactCount"
    count: Positive = 1
    selectors: list[DeviceSelector] = []


class DeviceRequest(Part):
    name: str
    exactly: ExactRequest | None = None


class Devices(Part):
    requests: list[DeviceRequest] = []
    constraints: list[Json] = []


class ClaimSpec(Part):
    devices: Devices = Field(default_factory=Devices)


class PodMetadata(Part):
    namespace: str = "default"
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class PodFacts(Part):
    metadata: PodMetadata
    spec: PodSpec
