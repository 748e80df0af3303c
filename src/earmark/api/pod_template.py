"""The part of a Kubernetes pod template that a member of an engine may set."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from earmark.api import quantity
from earmark.api.base import (
    DNS_LABEL,
    Count,
    DnsLabel,
    Keyed,
    LabelValue,
    Model,
    NameRef,
    NonEmpty,
    Port,
    PortOrName,
    Positive,
    Quantity,
)
from earmark.api.rules import Rule, exactly_one, key_syntax, label_rules


class KeyRef(Model):
    """One key of a Secret or a ConfigMap."""

    name: NonEmpty
    key: NonEmpty
    optional: bool | None = None


class FieldRef(Model):
    """One field of the pod."""

    field_path: NonEmpty
    api_version: str | None = None


class EnvSource(Model):
    """Where a variable's value comes from."""

    secret_key_ref: KeyRef | None = None
    config_map_key_ref: KeyRef | None = None
    field_ref: FieldRef | None = None


class EnvVar(Model):
    """An environment variable."""

    name: NonEmpty
    value: str | None = None
    value_from: EnvSource | None = None


class ResourceList(Model):
    """Amounts of the node's resources."""

    cpu: Quantity | None = None
    memory: Quantity | None = None
    ephemeral_storage: Quantity | None = Field(None, alias="ephemeral-storage")


class Resources(Model):
    """The container's requests and limits, apart from its devices."""

    requests: ResourceList | None = None
    limits: ResourceList | None = None


class ContainerPort(Model):
    """A port on which the container listens."""

    container_port: Port
    name: Annotated[str, StringConstraints(max_length=15, pattern=DNS_LABEL)] | None = None


class HttpGet(Model):
    """A probe by an HTTP GET request."""

    port: PortOrName
    path: str | None = None


class TcpSocket(Model):
    """A probe by a TCP connection."""

    port: PortOrName


class Grpc(Model):
    """A probe by gRPC's health check."""

    port: Port
    service: str | None = None


class Probe(Model):
    """A periodic check of the container, as in Kubernetes."""

    rules = (exactly_one("httpGet", "tcpSocket", "grpc"),)

    http_get: HttpGet | None = None
    tcp_socket: TcpSocket | None = None
    grpc: Grpc | None = None
    initial_delay_seconds: Count | None = None
    period_seconds: Positive | None = None
    timeout_seconds: Positive | None = None
    success_threshold: Positive | None = None
    failure_threshold: Positive | None = None


class BareContainer(Model):
    """The base of a container, without ports or a probe."""

    name: DnsLabel
    image: NonEmpty
    command: list[str] | None = None
    args: list[str] | None = None
    env: list[EnvVar] | None = None
    resources: Resources | None = None

    @property
    def requested(self) -> dict[str, int]:
        """The requests, in thousandths. As in Kubernetes, a limit without a request is also the request."""
        stated = self.resources.dump() if self.resources else {}
        amounts = stated.get("limits", {}) | stated.get("requests", {})
        return {name: quantity.millis(value) for name, value in amounts.items()}


class Container(BareContainer):
    """A container of the pod."""

    rules = (
        Rule(
            "!has(self.ports) || self.ports.all(p, !has(p.name)"
            " || self.ports.exists_one(q, has(q.name) && q.name == p.name))",
            "port names must be unique",
            "ports",
        ),
    )

    ports: Annotated[list[ContainerPort], Field(max_length=8), Keyed("containerPort")] | None = None
    readiness_probe: Probe | None = None


class PodSpec(Model):
    """The pod's containers, and the Secrets for pulling their images."""

    rules = (Rule("self.containers.exists(c, c.name == 'engine')", "one container must be named engine", "containers"),)

    containers: Annotated[list[Container], Field(min_length=1, max_length=8), Keyed("name")]
    image_pull_secrets: list[NameRef] | None = None


class PodMetadata(Model):
    """The labels and annotations that each pod gets."""

    rules = (*label_rules("labels"), key_syntax("annotations"))

    labels: dict[str, LabelValue] = Field({}, max_length=32)
    annotations: dict[str, Annotated[str, StringConstraints(max_length=8192)]] = Field({}, max_length=32)


class PodTemplate(Model):
    """What each of the member's pods is made from."""

    metadata: PodMetadata | None = None
    spec: PodSpec


class PickerContainer(BareContainer):
    """The endpoint picker's container."""

    name: Literal["epp"]


class PickerPodSpec(Model):
    """The endpoint picker's container, and the Secrets for pulling its image."""

    containers: list[PickerContainer] = Field(min_length=1, max_length=1)
    image_pull_secrets: list[NameRef] | None = None


class PickerTemplate(Model):
    """What the endpoint picker's pod is made from."""

    spec: PickerPodSpec
