"""Capacity Reservations and Capacity Blocks, and which instances sit in them."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from datetime import datetime

from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservationSpec, CapacityReservationStatus, EksReservation
from earmark.api.kinds import InvalidError, parse
from earmark.api.providers import EKS
from earmark.clouds.aws.session import Region, filters
from earmark.clouds.cloud import Listing
from earmark.clouds.ownership import OWNER_TAG
from earmark.clouds.survey import Survey, read_with_usage
from earmark.inventory import ec2
from earmark.inventory.account import Reservation


def is_block(reservation: Json) -> bool:
    """Return whether EC2's record is that of a Capacity Block."""
    return reservation.get("ReservationType") == ec2.CAPACITY_BLOCK


def _why_unusable(reservation: Reservation, record: ec2.CapacityReservation) -> str | None:
    if reservation.state == "Unknown":
        return f"EC2 gives its state as {reservation.cloud_state!r}"
    if reservation.traits.platform != ec2.LINUX:
        return f"it is for platform {reservation.traits.platform}, and EKS nodes are {ec2.LINUX}"
    if record.interruptible:
        return "a managed node group cannot launch into an interruptible reservation"
    if record.outpost_arn:
        return "it is on an Outpost"
    return None


def status_of(
    reservation: Json, zones: Mapping[str, str], used: int, scaled_down: datetime | None = None
) -> CapacityReservationStatus:
    """Return the status that EC2's record gives, or raise InvalidError if the record cannot be read.

    `zones` has this account's name for each zone id. `scaled_down` is when EKS will empty a block's node groups.
    """
    record = parse(ec2.CapacityReservation, reservation)
    parsed = ec2.reservation_of(record, zones)
    if parsed.reclaim_time and scaled_down:
        parsed = dataclasses.replace(parsed, reclaim_time=min(parsed.reclaim_time, scaled_down))
    status = parsed.as_status(used, _why_unusable(parsed, record))
    return status.model_copy(update={"tenancy": "dedicated"}) if record.tenancy == "dedicated" else status


async def running_instances(aws: Region, tags: Mapping[str, str | list[str]]) -> list[Json]:
    """Return the instances that have these tags, and that are starting or running."""
    wanted = {f"tag:{key}": value for key, value in tags.items()} | {"instance-state-name": ["pending", "running"]}
    launches = await aws.every("ec2:DescribeInstances", "Reservations", Filters=filters(wanted), MaxResults=1000)
    return [instance for launch in launches for instance in launch.get("Instances", [])]


async def list_records(aws: Region) -> list[Json]:
    """Return EC2's record of every reservation that the account owns or shares in the region."""
    return await aws.every("ec2:DescribeCapacityReservations", "CapacityReservations", MaxResults=1000)


async def survey(
    aws: Region, zones: Mapping[str, str], owners: list[str], block_groups: Mapping[str, str]
) -> Survey[str, Listing]:
    """Return every reservation of the region, by id.

    `owners` are the owner tags of our clusters, and `block_groups` gives the block that each Auto Scaling group is on.
    """

    async def count_ours() -> Counter[str | None]:
        ours = await running_instances(aws, {OWNER_TAG: owners}) if owners else []
        return Counter(instance.get("CapacityReservationId") for instance in ours)

    records, used = await read_with_usage(lambda: list_records(aws), count_ours)
    scale_downs = await _scale_downs(aws, block_groups) if block_groups else {}
    listings = Survey[str, Listing]()
    for record in records:
        reservation_id = record.get("CapacityReservationId", "")
        kind = "CapacityBlock" if is_block(record) else "OnDemand"
        try:
            eks = parse(EksReservation, {"region": aws.name, "type": kind, "id": reservation_id})
            status = status_of(record, zones, used[reservation_id], scale_downs.get(reservation_id))
            listings[reservation_id] = Listing(CapacityReservationSpec(provider=EKS.name, eks=eks), status)
        except InvalidError as error:
            listings.set_unreadable(reservation_id, str(error))
    return listings


async def _scale_downs(aws: Region, block_groups: Mapping[str, str]) -> dict[str, datetime]:
    """Return when EKS will empty each block's groups. It may not put that off when the block is extended."""
    times: dict[str, datetime] = {}
    for action in await aws.every("autoscaling:DescribeScheduledActions", "ScheduledUpdateGroupActions"):
        block, start = block_groups.get(action.get("AutoScalingGroupName", "")), action.get("StartTime")
        if block and start and action.get("DesiredCapacity") == 0:
            times[block] = min(start, times.get(block, start))
    return times
