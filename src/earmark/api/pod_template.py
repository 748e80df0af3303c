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
    name: NonEmpty
    key: NonEmpty
    optional: bool | None = None


class FieldRef(Model):
    field_path: NonEmpty
    api_version: str | None = None


class EnvSource(Model):
    secret_key_ref: KeyRef | None = None
    config_map_key_ref: KeyRef | None = None
    field_ref: FieldRef | None = None


class EnvVar(Model):
    name: NonEmpty
    value: str | None = None
    value_from: EnvSource | None = None


class ResourceList(Model):
    cpu: Quantity | None = None
    memory: Quantity | None = None
    ephemeral_storage: Quantity | None = Field(None, alias="ephemeral-storage")


class Resources(Model):
    requests: ResourceList | None = None
    limits: ResourceList | None = None


class ContainerPort(Model):
    container_port: Port
    name: Annotated[str, StringConstraints(max_length=15, pattern=DNS_LABEL)] | None = None


class HttpGet(Model):
    port: PortOrName
    path: str | None = None


class TcpSocket(Model):
    port: PortOrName


class Grpc(Model):
    port: Port
    service: str | None = None


class Probe(Model):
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
    name: DnsLabel
    image: NonEmpty
    command: list[str] | None = None
    args: list[str] | None = None
    env: list[EnvVar] | None = None
    resources: Resources | None = None

    @property
    def requested(self) -> dict[str, int]:
        """In thousandths. As in Kubernetes, a limit without a request is also the request."""
        stated = self.resources.dump() if self.resources else {}
        amounts = stated.get("limits", {}) | stated.get("requests", {})
        return {name: quantity.millis(value) for name, value in amounts.items()}


class Container(BareContainer):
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
    rules = (Rule("self.containers.exists(c, c.name == 'engine')", "one container must be named engine", "containers"),)

    containers: Annotated[list[Container], Field(min_length=1, max_length=8), Keyed("name")]
    image_pull_secrets: list[NameRef] | None = None


class PodMetadata(Model):
    rules = (*label_rules("labels"), key_syntax("annotations"))

    labels: dict[str, LabelValue] = Field({}, max_length=32)
    annotations: dict[str, Annotated[str, StringConstraints(max_length=8192)]] = Field({}, max_length=32)


class PodTemplate(Model):
    metadata: PodMetadata | None = None
    spec: PodSpec


class PickerContainer(BareContainer):
    name: Literal["epp"]


class PickerPodSpec(Model):
    containers: list[PickerContainer] = Field(min_length=1, max_length=1)
    image_pull_secrets: list[NameRef] | None = None


class PickerTemplate(Model):
    spec: PickerPodSpec
