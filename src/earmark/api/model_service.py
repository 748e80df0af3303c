"""The ModelService kind."""

import re
from typing import Annotated

from pydantic import Field, StringConstraints

from earmark.api.base import Column, DnsLabel, Model, Name, Names, Observed, Resource, Selector, Spec, Status
from earmark.api.rules import Rule

Duration = Annotated[str, StringConstraints(max_length=28, pattern=r"^([0-9]{1,5}(h|m|s|ms)){1,4}$")]
ApiPath = Annotated[str, StringConstraints(max_length=128, pattern=r"^/v1(/[-_A-Za-z0-9][-_.A-Za-z0-9]*)+$")]

DEFAULT_MAX_HELD_REQUESTS = 512

_UNIT_MILLISECONDS = {"h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}


def milliseconds(duration: Duration) -> int:
    """Return the length of a duration such as `1m30s`."""
    return sum(int(count) * _UNIT_MILLISECONDS[unit] for count, unit in re.findall(r"(\d+)(ms|h|m|s)", duration))


class ServiceEntry(Model):
    """A set of endpoints, and its share of the service's requests."""

    name: DnsLabel | None = None
    selector: Selector = Field(description="Over the ModelEndpoints of this namespace.")
    weight: int = Field(1, ge=0, le=1_000_000, description="Its share of its priority's traffic. 0 gets no request.")
    priority: int = Field(0, ge=0, le=63, description="Lower wins.")
    adapter: Name | None = Field(None, description="A LoRA adapter's name, which the backends get as the `model`.")


class Timeouts(Model):
    """How long the gateway waits for a backend."""

    request: Duration = Field(
        "300s", description="For the whole request, with retries. A request that is held may first wait as long."
    )
    idle: Duration = Field(
        "60s", description="The longest silence from a backend, for a request with `stream: true`. 0s turns it off."
    )


class ModelServiceSpec(Spec):
    """The endpoints that serve the model, and how long to wait for them."""

    rules = (
        Rule(
            "self.endpoints.all(a, !has(a.name) || self.endpoints.exists_one(b, has(b.name) && b.name == a.name))",
            "entry names must be unique",
            "endpoints",
        ),
    )

    endpoints: list[ServiceEntry] = Field(min_length=1, max_length=32)
    timeouts: Timeouts = Field(default_factory=Timeouts)
    paths: Annotated[list[ApiPath], Field(max_length=16)] | None = Field(
        None, description="Paths that callers may POST to, besides the usual inference paths."
    )
    include_usage: bool | None = Field(
        None,
        description="False leaves a stream's `stream_options` as the caller sent it, for a backend that refuses it.",
    )
    max_held_requests: int | None = Field(
        None,
        ge=1,
        le=100_000,
        description="How many requests each gateway pod holds while an autoscaled deployment has no replica that "
        f"serves. Absent means {DEFAULT_MAX_HELD_REQUESTS}.",
    )


class RouteCounts(Observed):
    """How many gateways offer the service, and how many of them serve it."""

    total: int = 0
    ready: int = 0


class ModelServiceStatus(Status):
    """The name that callers use, and the state of the service's routes."""

    model: str | None = Field(None, description="What callers put in a request's `model`.")
    routes: RouteCounts | None = None


class ModelService(Resource):
    """A name that callers use for a model, and the endpoints behind it."""

    names = Names("modelservices", namespaced=True, short="ms", columns=(Column("Model", ".status.model"),))

    spec: ModelServiceSpec
    status: ModelServiceStatus = Field(default_factory=ModelServiceStatus)

    @property
    def model(self) -> str:
        """The name that callers put in a request's `model`."""
        return f"{self.namespace}/{self.name}"

    def entry_index(self, endpoint_labels: dict[str, str]) -> int | None:
        """Return the index of the entry that sends requests to an endpoint, or None if none does.

        An endpoint that several entries match belongs to the first, even if that one's weight is 0.
        """
        for index, entry in enumerate(self.spec.endpoints):
            if entry.selector.matches(endpoint_labels):
                return index if entry.weight else None
        return None
