"""EC2's descriptions of reservations and instances, from the SDK or saved from the command line."""

import re
from collections.abc import Iterable
from typing import Literal

from pydantic import AwareDatetime, Field, NonNegativeInt

from earmark.inventory.account import Account, AwsRecord, Machine, Reservation, Traits

_LINUX = "Linux/UNIX"


class Zone(AwsRecord):
    zone_name: str
    zone_id: str


class CapacityReservation(AwsRecord):
    capacity_reservation_id: str
    owner_id: str | None = None
    instance_type: str
    instance_platform: str = _LINUX
    availability_zone: str
    availability_zone_id: str | None = None
    tenancy: str = "default"
    placement_group_arn: str | None = None
    outpost_arn: str | None = None
    total_instance_count: NonNegativeInt
    available_instance_count: NonNegativeInt
    state: str = Field(pattern=r"^[a-z-]+$")
    instance_match_criteria: Literal["open", "targeted"] = "open"
    reservation_type: str = "default"
    interruptible: bool = False
    end_date: AwareDatetime | None = None
    end_date_type: str | None = None

    @property
    def key(self) -> str:
        return self.capacity_reservation_id


class _State(AwsRecord):
    name: Literal["pending", "running", "shutting-down", "terminated", "stopping", "stopped"]


class _Placement(AwsRecord):
    availability_zone: str
    availability_zone_id: str | None = None
    tenancy: str = "default"
    group_name: str = ""


class _Target(AwsRecord):
    capacity_reservation_id: str | None = None
    capacity_reservation_resource_group_arn: str | None = None


class _Wish(AwsRecord):
    capacity_reservation_preference: str = "open"
    capacity_reservation_target: _Target = _Target.model_construct()


class _Tag(AwsRecord):
    key: str
    value: str = ""


class Instance(AwsRecord):
    instance_id: str
    owner_id: str | None = None
    """From the launch that it is listed under."""
    instance_type: str
    state: _State
    placement: _Placement
    platform: str | None = None
    platform_details: str | None = None
    instance_lifecycle: str | None = None
    outpost_arn: str | None = None
    capacity_reservation_id: str | None = None
    capacity_reservation_specification: _Wish = _Wish.model_construct()
    tags: list[_Tag] = Field(default_factory=list)

    @property
    def key(self) -> str:
        return self.instance_id


class _Zones:
    """Each account has its own names for zones, so they are compared by id wherever one is known."""

    def __init__(self, zones: Iterable[Zone], reservations: list[CapacityReservation], instances: list[Instance]):
        stated = [(each.owner_id, each.availability_zone, each.availability_zone_id) for each in reservations]
        stated += [(e.owner_id, e.placement.availability_zone, e.placement.availability_zone_id) for e in instances]
        self._own = {(owner, name): identity for owner, name, identity in stated if identity}
        self._listed = {each.zone_name: each.zone_id for each in zones}
        self._anyones = {name: identity for (_, name), identity in sorted(self._own.items(), key=str)}
        self.guessed: set[str] = set()

    def id_of(self, owner: str | None, name: str, stated: str | None) -> str:
        if known := stated or self._own.get((owner, name)) or self._listed.get(name):
            return known
        if owner and name in self._anyones:
            self.guessed.add(name)
        return self._anyones.get(name, name)


def _region(zone: str) -> str:
    match = re.match(r"[a-z-]+-\d+", zone)
    return match[0] if match else zone


def _place(zone_id: str, outpost: str | None) -> str:
    return f"{zone_id} on Outpost {outpost.rpartition('/')[2]}" if outpost else zone_id


def _reservation(given: CapacityReservation, zones: _Zones) -> Reservation:
    zone, is_block = given.availability_zone, given.reservation_type == "capacity-block"
    traits = Traits(
        _place(zones.id_of(given.owner_id, zone, given.availability_zone_id), given.outpost_arn),
        given.instance_platform,
        given.tenancy,
        given.placement_group_arn.partition("/")[2] if given.placement_group_arn else None,
    )
    return Reservation(
        *("aws", given.key, given.key, given.owner_id, _region(zone), zone, given.instance_type, traits, False),
        total=given.total_instance_count,
        idle=min(given.available_instance_count, given.total_instance_count),
        is_open=given.instance_match_criteria == "open",
        market="Capacity Block" if is_block else "interruptible reservation" if given.interruptible else None,
        end_time=None if given.end_date_type == "unlimited" else given.end_date,
    )


def _machine(given: Instance, zones: _Zones) -> Machine:
    place, wish = given.placement, given.capacity_reservation_specification
    zone, target = place.availability_zone, wish.capacity_reservation_target
    traits = Traits(
        _place(zones.id_of(given.owner_id, zone, place.availability_zone_id), given.outpost_arn),
        given.platform_details or (given.platform.title() if given.platform else _LINUX),
        place.tenancy,
        place.group_name,
    )
    name = next((each.value for each in given.tags if each.key == "Name"), given.key)
    return Machine(
        *("aws", given.key, name, given.owner_id, _region(zone), zone, given.instance_type, traits, False),
        opts_out=wish.capacity_reservation_preference == "none",
        target=target.capacity_reservation_id or target.capacity_reservation_resource_group_arn,
        inside=given.capacity_reservation_id,
    )


def account_of(zones: list[Zone], reservations: list[CapacityReservation], instances: list[Instance]) -> Account:
    ids = _Zones(zones, reservations, instances)
    running = (each for each in instances if each.state.name == "running")
    account = Account(
        [_reservation(each, ids) for each in reservations if each.state == "active"],
        [_machine(each, ids) for each in running if each.capacity_reservation_id or not each.instance_lifecycle],
    )
    if ids.guessed:
        account.unseen.append(
            f"Which zones {', '.join(sorted(ids.guessed))} are in each account, so they were compared by name."
            " Add the output of `aws ec2 describe-availability-zones`."
        )
    owners = {each.account for each in account.machines} - {None}
    if len(owners) > 1:
        account.unseen.append("Which AWS accounts each reservation is shared with. It was taken to be all of them.")
    if shared := sum(each.account not in (None, *owners) for each in account.reservations) if owners else 0:
        account.unseen.append(f"The instances of other AWS accounts, which own {shared} of these reservations.")
    return account
