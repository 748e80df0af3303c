"""A cloud account's reservations and machines, in the terms that both clouds match them by."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel, to_pascal

CloudName = Literal["aws", "gcp"]


class Traits(NamedTuple):
    """What must be the same, beside the instance type. None on a reservation takes any."""

    zone: str
    platform: str | None = None
    tenancy: str | None = None
    placement: str | None = None
    cpu_platform: str | None = None
    gpus: str | None = None
    local_ssd: str | None = None


@dataclass(frozen=True, slots=True)
class Offer:
    """What a reservation and a machine have in common."""

    cloud: CloudName
    id: str
    name: str
    account: str | None
    region: str
    zone: str
    instance_type: str
    traits: Traits
    has_attached_gpus: bool
    """They are not part of its instance type, nor of that type's price."""


@dataclass(frozen=True, slots=True)
class Reservation(Offer):
    total: int
    idle: int
    is_open: bool
    market: Literal["Capacity Block", "calendar reservation", "interruptible reservation"] | None
    """One of these takes only machines launched for it, and takes them away when it ends."""
    end_time: datetime | None
    consumers: frozenset[str] | None = None
    """The accounts that may use it. None for any."""


@dataclass(frozen=True, slots=True)
class Machine(Offer):
    """One that is running, and that is not spot."""

    opts_out: bool
    target: str | None
    inside: str | None


@dataclass
class Account:
    reservations: list[Reservation] = field(default_factory=list)
    """The active ones."""
    machines: list[Machine] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)


class AwsRecord(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal, frozen=True, defer_build=True, coerce_numbers_to_str=True)


class GoogleRecord(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True, defer_build=True)
