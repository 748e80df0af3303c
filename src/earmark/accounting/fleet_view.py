"""What runs where, in the shape that `earmark plan -o json` prints. A running fleet is put in the same shape."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from earmark.api.base import Count, Time

Dollars = Annotated[float, Field(ge=0, le=1e12)]


@dataclass(slots=True)
class Node:
    name: str
    cluster: str
    pool: str
    capacity_type: str
    instance_type: str | None = None
    zone: str | None = None
    reservation: str | None = None
    added_hourly_cost: Dollars | None = None
    gpus: Count = 0


@dataclass(slots=True)
class Pod:
    node: str
    gpus: Count = 0
    namespace: str = ""
    """For an ordinary pod."""


@dataclass(slots=True)
class Replica:
    namespace: str
    deployment: str
    cluster: str
    pods: list[Pod]
    ready: bool = True


@dataclass(slots=True)
class Reservation:
    name: str
    id: str = ""
    instance_type: str | None = None
    zone: str | None = None
    total: Count | None = None
    used: Count = 0
    idle: Count = 0
    """Slots that are being paid for, and that hold nobody's machine."""
    gpus_per_node: Count = 0
    hourly_price: Dollars | None = None
    start_time: Time | None = None
    drain_time: Time | None = None
    end_time: Time | None = None
    note: str | None = None
    nowhere_to_go: bool = False


@dataclass(slots=True)
class Waiting:
    name: str
    reason: str
    namespace: str | None = None
    kind: str = "ModelDeployment"
    count: Count = 0


class FleetView(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, defer_build=True)

    nodes: list[Node]
    replicas: list[Replica]
    pods: list[Pod] = Field(default_factory=list)
    reservations: list[Reservation] = Field(default_factory=list)
    unplaced: list[Waiting] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    errors: list[str] = Field(default_factory=list)
