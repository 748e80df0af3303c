"""Parses EC2's descriptions of reservations and instances, from the SDK or saved from the command line."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from earmark.api.base import Count
from earmark.api.capacity_reservation import BLOCK_RECLAIMED_BEFORE_END, ReservationState
from earmark.api.providers import CLOUD_OWNER_TAG
from earmark.inventory import ec2_platforms
from earmark.inventory.account import LIVE_STATES, Account, AwsRecord, Machine, Market, RecordTime, Reservation, Traits

LINUX = ec2_platforms.LINUX
CAPACITY_BLOCK = "capacity-block"

_REQUESTED_COUNT_TAG = "aws:ec2capacityreservation:incrementalRequestedQuantity"
_ULTRASERVER_RECLAIMED_BEFORE_END = timedelta(minutes=60)
_STATES: dict[str, ReservationState] = {
    "active": "Active",
    **dict.fromkeys(("pending", "scheduled", "assessing", "delayed", "payment-pending"), "Scheduled"),
    **dict.fromkeys(("expired", "cancelled", "cancelling", "failed", "payment-failed", "unsupported"), "Expired"),
}

KEYWORD = r"^[a-z-]+$"
_Keyword = Annotated[str, Field(pattern=KEYWORD)]
"""A value of one of EC2's enumerations, which may gain values that are not known here."""


class Zone(AwsRecord):
    """An item of DescribeAvailabilityZones: one account's name for a zone."""

    zone_name: str
    zone_id: str


class _Tag(AwsRecord):
    key: str
    value: str = ""


class _Commitment(AwsRecord):
    committed_instance_count: Count = 0


class CapacityReservation(AwsRecord):
    """An item of DescribeCapacityReservations."""

    capacity_reservation_id: str
    owner_id: str | None = None
    instance_type: str
    instance_platform: str = LINUX
    availability_zone: str
    availability_zone_id: str | None = None
    tenancy: str = "default"
    placement_group_arn: str | None = None
    outpost_arn: str | None = None
    total_instance_count: Count = 0
    available_instance_count: Count = 0
    commitment_info: _Commitment | None = None
    """Only a future-dated reservation has this."""
    state: _Keyword
    instance_match_criteria: _Keyword | None = None
    reservation_type: str = "default"
    interruptible: bool = False
    launch_status: str | None = None
    """Only an UltraServer has this."""
    start_date: RecordTime | None = None
    end_date: RecordTime | None = None
    end_date_type: str | None = None
    tags: list[_Tag] | None = None

    @model_validator(mode="after")
    def _require_counts_while_active(self) -> Self:
        """Refuse an active reservation that lacks a count, which must not be read as zero."""
        if self.state == "active" and not {"total_instance_count", "available_instance_count"} <= self.model_fields_set:
            raise ValueError("an active reservation needs TotalInstanceCount and AvailableInstanceCount")
        return self

    @property
    def key(self) -> str:
        return self.capacity_reservation_id


class _State(AwsRecord):
    name: Literal["pending", "running", "shutting-down", "terminated", "stopping", "stopped"]


class _Placement(AwsRecord):
    availability_zone: str
    availability_zone_id: str | None = None
    tenancy: _Keyword = "default"
    group_name: str = ""
    group_id: str | None = None


class _Target(AwsRecord):
    capacity_reservation_id: str | None = None
    capacity_reservation_resource_group_arn: str | None = None


class _ReservationRequest(AwsRecord):
    capacity_reservation_preference: _Keyword = "open"
    capacity_reservation_target: _Target = _Target.model_construct()


class Instance(AwsRecord):
    """An instance in DescribeInstances."""

    instance_id: str
    owner_id: str | None = None
    """This comes from the launch that the instance is listed under."""
    instance_type: str
    state: _State
    placement: _Placement
    platform: str | None = None
    platform_details: str | None = None
    usage_operation: str | None = None
    instance_lifecycle: str | None = None
    outpost_arn: str | None = None
    capacity_reservation_id: str | None = None
    capacity_reservation_specification: _ReservationRequest = _ReservationRequest.model_construct()
    tags: list[_Tag] = Field(default_factory=list)

    @property
    def key(self) -> str:
        return self.instance_id


@functools.lru_cache(maxsize=1024)
def region_of(zone: str) -> str:
    """Return the region of an Availability Zone or a Local Zone."""
    match = re.match(r"[a-z-]+-\d+", zone)
    return match[0] if match else zone


def _location(zone_id: str, outpost_arn: str | None) -> str:
    return f"{zone_id} on Outpost {outpost_arn.rpartition('/')[2]}" if outpost_arn else zone_id


def state_of(cloud_state: str) -> ReservationState:
    """Return what EC2's word for a reservation's state means."""
    return _STATES.get(cloud_state, "Unknown")


def _market(record: CapacityReservation) -> Market | None:
    if record.reservation_type == CAPACITY_BLOCK:
        return "Capacity Block"
    return "interruptible reservation" if record.interruptible else None


def _is_open(record: CapacityReservation) -> bool:
    if record.instance_match_criteria:
        return record.instance_match_criteria == "open"
    # EC2's default is open, but blocks, interruptible and future-dated reservations take only what targets them.
    return not (_market(record) or record.commitment_info)


def _reclaim_time(record: CapacityReservation, end: datetime | None) -> datetime | None:
    if end is None or record.reservation_type != CAPACITY_BLOCK:
        return None
    return end - (_ULTRASERVER_RECLAIMED_BEFORE_END if record.launch_status else BLOCK_RECLAIMED_BEFORE_END)


def _promised_count(record: CapacityReservation, tags: Mapping[str, str]) -> int:
    """Return how large a reservation will be, or 0 if the record does not say. Its counts are 0 until it starts."""
    requested = tags.get(_REQUESTED_COUNT_TAG, "")
    if state_of(record.state) == "Scheduled" and re.fullmatch(r"[0-9]{1,9}", requested):
        return int(requested)
    return record.commitment_info.committed_instance_count if record.commitment_info else 0


def reservation_of(
    record: CapacityReservation, zone_names: Mapping[str, str], zone_id: str | None = None
) -> Reservation:
    """Return what EC2's record of a reservation means.

    `zone_names` gives the reader's name for each zone id, because a shared reservation's record may use its owner's
    name. `zone_id` stands in for the id when the record has none.
    """
    zone_id = record.availability_zone_id or zone_id or record.availability_zone
    zone = zone_names.get(zone_id, record.availability_zone)
    end = None if record.end_date_type == "unlimited" else record.end_date
    tags = {tag.key: tag.value for tag in record.tags or ()}
    total = record.total_instance_count or _promised_count(record, tags)
    placement_group = record.placement_group_arn.partition("/")[2] if record.placement_group_arn else None
    return Reservation(
        cloud="aws",
        id=record.key,
        name=record.key,
        account=record.owner_id,
        region=region_of(zone),
        zone=zone,
        instance_type=record.instance_type,
        traits=Traits(
            _location(zone_id, record.outpost_arn), record.instance_platform, record.tenancy, placement_group
        ),
        has_attached_gpus=False,
        total=total,
        idle=min(record.available_instance_count, total),
        is_open=_is_open(record),
        market=_market(record),
        end_time=end,
        state=state_of(record.state),
        cloud_state=record.state,
        start_time=None if record.state == "delayed" else record.start_date,  # EC2 has missed that date.
        reclaim_time=_reclaim_time(record, end),
        tags=tags,
    )


class _Zones:
    """Finds a zone's id from its name. Each account has its own names, so zones are compared by id where possible."""

    def __init__(self, zones: Collection[Zone], reservations: list[CapacityReservation], instances: list[Instance]):
        places: list[tuple[str | None, CapacityReservation | _Placement]]
        places = [(reservation.owner_id, reservation) for reservation in reservations]
        places += [(instance.owner_id, instance.placement) for instance in instances]
        self._ids_by_owner = {
            (owner, place.availability_zone): place.availability_zone_id
            for owner, place in places
            if place.availability_zone_id
        }
        self._has_several_owners = len({owner for owner, _ in places} - {None}) > 1
        self._listed_ids = {zone.zone_name: zone.zone_id for zone in zones}
        self._ids_of_any_owner = {name: zone_id for (_, name), zone_id in sorted(self._ids_by_owner.items(), key=str)}
        name_counts = Counter(zone.zone_id for zone in zones)
        self.names = {zone.zone_id: zone.zone_name for zone in zones if name_counts[zone.zone_id] == 1}
        """The name of each zone id that the lists of zones agree on."""
        self.guessed: set[str] = set()
        """The names whose id had to be taken from another account's records."""

    def id_of(self, owner: str | None, place: CapacityReservation | _Placement) -> str:
        """Return the id of the place's zone, or its name if no id is known."""
        name = place.availability_zone
        if known := place.availability_zone_id or self._ids_by_owner.get((owner, name)) or self._listed_ids.get(name):
            return known
        if (owner or self._has_several_owners) and name in self._ids_of_any_owner:
            self.guessed.add(name)
        return self._ids_of_any_owner.get(name, name)


def _machine(instance: Instance, zones: _Zones, reserved_groups: Collection[str | None]) -> Machine:
    place, request = instance.placement, instance.capacity_reservation_specification
    target = request.capacity_reservation_target
    platform = ec2_platforms.platform_of(instance.platform_details, instance.usage_operation, instance.platform)
    # A reservation's record ends its placement group's ARN with either the group's name or its id.
    placement_group = place.group_id if place.group_id and place.group_id in reserved_groups else place.group_name
    location = _location(zones.id_of(instance.owner_id, place), instance.outpost_arn)
    return Machine(
        cloud="aws",
        id=instance.key,
        name=next((tag.value for tag in instance.tags if tag.key == "Name"), instance.key),
        account=instance.owner_id,
        region=region_of(place.availability_zone),
        zone=place.availability_zone,
        instance_type=instance.instance_type,
        traits=Traits(location, platform, place.tenancy, placement_group),
        has_attached_gpus=False,
        opts_out=request.capacity_reservation_preference == "none",
        target=target.capacity_reservation_id or target.capacity_reservation_resource_group_arn,
        inside=instance.capacity_reservation_id,
        is_earmarks=any(tag.key == CLOUD_OWNER_TAG for tag in instance.tags),
    )


def _could_be_reserved(instance: Instance) -> bool:
    """Return whether the instance runs, and is either on-demand or already in a reservation."""
    is_on_demand = not instance.instance_lifecycle
    return instance.state.name == "running" and (is_on_demand or bool(instance.capacity_reservation_id))


def _unseen(account: Account, guessed_zones: set[str]) -> Iterable[str]:
    if guessed_zones:
        yield (
            f"Which zones {', '.join(sorted(guessed_zones))} are in each account, so they were compared by name."
            " Add the output of `aws ec2 describe-availability-zones`."
        )
    owners = {machine.account for machine in account.machines} - {None}
    if len(owners) > 1:
        yield "Which AWS accounts each reservation is shared with. It was taken to be all of them."
    shared = sum(reservation.account not in (None, *owners) for reservation in account.reservations)
    if owners and shared:
        yield f"The instances of other AWS accounts, which own {shared} of these reservations."
    in_use = {reservation.region for reservation in account.reservations if reservation.idle < reservation.total}
    listed = {machine.region for machine in account.machines}
    if listed and (regions := sorted(in_use - listed)):
        yield f"The instances in {', '.join(regions)}, where reserved slots are in use. List each region's instances."


def account_of(zones: list[Zone], reservations: list[CapacityReservation], instances: list[Instance]) -> Account:
    """Return the reservations and machines that an audit of these records looks at."""
    known_zones, account = _Zones(zones, reservations, instances), Account()
    for record in reservations:
        if state_of(record.state) in LIVE_STATES:
            zone_id = known_zones.id_of(record.owner_id, record)
            account.reservations.append(reservation_of(record, known_zones.names, zone_id))
        elif state_of(record.state) == "Scheduled":
            account.scheduled.append(reservation_of(record, known_zones.names))
    reserved_groups = {reservation.traits.placement for reservation in account.reservations}
    account.machines = [
        _machine(instance, known_zones, reserved_groups) for instance in instances if _could_be_reserved(instance)
    ]
    account.unseen += _unseen(account, known_zones.guessed)
    return account
