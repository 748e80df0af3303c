"""The parts of Kubernetes' own Pod, ResourceClaim and LimitRange that decide where a pod can run."""

from collections import Counter
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, Strict, model_validator

from earmark._moved import getattr_for
from earmark.api import quantity
from earmark.api.base import Count, Json, Positive
from earmark.api.part import Part
from earmark.api.pod_affinity import Affinity, Expression, Spread
from earmark.api.reasons import ConditionReason

__getattr__ = getattr_for(__name__)


def _millis(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError("must be a quantity such as 4, 500m or 80Gi")
    return quantity.millis(str(value))


Millis = dict[str, Annotated[int, PlainValidator(_millis)]]


class Resources(Part):
    """The requests and limits of a container or a pod, in thousandths."""

    requests: Millis = Field(default_factory=dict)
    limits: Millis = Field(default_factory=dict)

    @property
    def requested(self) -> dict[str, int]:
        """The effective requests. As in Kubernetes, a limit without a request is also the request."""
        return self.limits | self.requests


class HostPort(Part):
    """A container's port, which may also take a port of its node."""

    host_port: Count = 0
    container_port: Count = 0
    protocol: str = "TCP"
    host_ip: str = Field("", alias="hostIP")


class Container(Part):
    """What one container needs of its node."""

    resources: Resources = Field(default_factory=cache(Resources))
    ports: list[HostPort] = Field(default_factory=list)
    restart_policy: str | None = None

    @property
    def is_sidecar(self) -> bool:
        """Whether it runs for as long as its pod, if it is an init container."""
        return self.restart_policy == "Always"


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
    init_containers: list[Container] = Field(default_factory=list)
    resources: Resources = Field(default_factory=cache(Resources))
    overhead: Millis = Field(default_factory=dict)
    node_selector: dict[str, str] = Field(default_factory=dict)
    affinity: Affinity = Field(default_factory=cache(Affinity))
    topology_spread_constraints: list[Spread] = Field(default_factory=list)
    tolerations: list[PodToleration] = Field(default_factory=list)
    resource_claims: list[ClaimReference] = Field(default_factory=list)
    scheduling_gates: list[Json] = Field(default_factory=list)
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
    admin_access: bool = False


class DeviceRequest(Part):
    """One named request of a ResourceClaim."""

    name: str
    exactly: ExactRequest | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_older_versions(cls, given: Any) -> Any:
        """In v1alpha3 and v1beta1 the fields of `exactly` are on the request itself."""
        is_flat = isinstance(given, dict) and given.get("deviceClassName") and not given.get("exactly")
        return given | {"exactly": given} if is_flat else given


class Devices(Part):
    """The requests of a ResourceClaim, and the constraints between them."""

    requests: list[DeviceRequest] = []
    constraints: list[Json] = []


class ClaimSpec(Part):
    """The spec of a ResourceClaim."""

    devices: Devices = Field(default_factory=Devices)
    resource_class_name: str = ""
    controller: str = ""
    """This and the class are from alpha versions, in which a driver allocated the devices."""


class HeldResources(Part):
    """What the kubelet has allocated to a container or a pod, and what that runs with."""

    name: str = ""
    allocated_resources: Millis = {}
    resources: Resources = Field(default_factory=cache(Resources))

    @property
    def most(self) -> Counter[str]:
        return Counter(self.allocated_resources) | Counter(self.resources.requests)


class ResizeStatus(HeldResources):
    """The fields of a pod's status that follow a resize in place."""

    container_statuses: list[HeldResources] = []
    init_container_statuses: list[HeldResources] = []


class ResizedPod(Part):
    """A pod whose status gives other requests than its spec."""

    spec: PodSpec
    status: ResizeStatus


class Limit(Part):
    """One entry of a LimitRange."""

    type: str
    min: Millis = {}
    max: Millis = {}
    default: Millis = {}
    default_request: Millis = {}


class LimitRangeSpec(Part):
    """The entries of a LimitRange."""

    limits: list[Limit] = []


class LimitRange(Part):
    """A namespace's bounds and defaults for resources."""

    spec: LimitRangeSpec = Field(default_factory=LimitRangeSpec)


class PodMetadata(Part):
    """The fields of a pod's metadata that bear on where it runs."""

    namespace: str = "default"
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class VolumeFacts(Part):
    """What a pod's volumes come to, once they have been looked up."""

    terms: list[list[Expression]] = [[]]
    disks: dict[str, Positive] = {}
    reason: Annotated[ConditionReason, Strict(False)] | None = None
    message: str = ""


class PodFacts(Part):
    """A pod, or a pod template, reduced to what decides where it can run."""

    metadata: PodMetadata
    spec: PodSpec
    volumes: VolumeFacts = Field(default_factory=cache(VolumeFacts))
