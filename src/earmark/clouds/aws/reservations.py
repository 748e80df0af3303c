"""Capacity Reservations and Capacity Blocks, and which instances sit in them."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime, timedelta

from earmark.api.base import Json
from earmark.api.capacity_reservation import (
    BLOCK_RECLAIMED_BEFORE_END,
    CapacityReservationSpec,
    CapacityReservationStatus,
    EksReservation,
    ReservationState,
)
from earmark.clouds.aws.session import Region, filters, tags_on
from earmark.clouds.cloud import Listing
from earmark.clouds.ownership import OWNER_TAG

_ULTRASERVER_RECLAIMED_BEFORE_END = timedelta(minutes=60)
_READS = 3
_NOT_YET = ("pending", "scheduled", "assessing", "delayed", "payment-pending")
_OVER = ("expired", "cancelled", "cancelling", "failed", "payment-failed", "unsupported")


def is_block(reservation: Json) -> bool:
    return reservation.get("ReservationType") == "capacity-block"


def _state(state: str) -> ReservationState:
    return (
        "Active"
        if state == "active"
        else "Scheduled"
        if state in _NOT_YET
        else "Expired"
        if state in _OVER
        else "Unknown"
    )


def _unusable(reservation: Json) -> str | None:
    if _state(state := reservation.get("State", "")) == "Unknown":
        return f"EC2 gives its state as {state!r}"
    if (platform := reservation.get("InstancePlatform", "Linux/UNIX")) != "Linux/UNIX":
        return f"it is for platform {platform}, and EKS nodes are Linux/UNIX"
    if reservation.get("Interruptible"):
        return "a managed node group cannot launch into an interruptible reservation"
    if reservation.get("OutpostArn"):
        return "it is on an Outpost"
    return None


def status_of(
    reservation: Json, zones: Mapping[str, str], used: int, scaled_down: datetime | None = None
) -> CapacityReservationStatus:
    """Zones are this account's names by id. A shared reservation's own zone name may be its owner's."""
    end = reservation.get("EndDate") if reservation.get("EndDateType") != "unlimited" else None
    reclaim = None
    if end and is_block(reservation):
        reclaim = end - (
            _ULTRASERVER_RECLAIMED_BEFORE_END if "LaunchStatus" in reservation else BLOCK_RECLAIMED_BEFORE_END
        )
        reclaim = min(reclaim, scaled_down or reclaim)
    committed = reservation.get("CommitmentInfo", {}).get("CommittedInstanceCount", 0)
    return CapacityReservationStatus(
        state=_state(reservation.get("State", "")),
        instance_type=reservation.get("InstanceType"),
        zone=zones.get(reservation.get("AvailabilityZoneId", ""), reservation.get("AvailabilityZone")),
        total=reservation.get("TotalInstanceCount") or committed,
        available=reservation.get("AvailableInstanceCount", 0),
        used=used,
        start_time=reservation.get("StartDate"),
        end_time=end,
        reclaim_time=reclaim,
        tags=tags_on(reservation),
        owner_id=reservation.get("OwnerId"),
        instance_match_criteria="open" if reservation.get("InstanceMatchCriteria") == "open" else "targeted",
        interruptible=reservation.get("Interruptible") or None,
        unusable=_unusable(reservation),
    )


async def running_instances(aws: Region, tags: Mapping[str, str | list[str]]) -> list[Json]:
    wanted = {f"tag:{key}": value for key, value in tags.items()} | {"instance-state-name": ["pending", "running"]}
    launches = await aws.every("ec2:DescribeInstances", "Reservations", Filters=filters(wanted), MaxResults=1000)
    return [each for launch in launches for each in launch.get("Instances", [])]


async def survey(
    aws: Region, zones: Mapping[str, str], owners: list[str], block_groups: Mapping[str, str]
) -> dict[str, Listing]:
    """Every reservation of the region, by id. `block_groups` gives the block that each Auto Scaling group is on."""

    async def count_ours() -> Counter[str | None]:
        ours = await running_instances(aws, {OWNER_TAG: owners}) if owners else []
        return Counter(each.get("CapacityReservationId") for each in ours)

    # A launch between the two reads would count its slot as both free and ours.
    used = await count_ours()
    for _ in range(_READS):
        found = await aws.every("ec2:DescribeCapacityReservations", "CapacityReservations", MaxResults=1000)
        before, used = used, await count_ours()
        if before == used:
            break
    scaled_down = await _scale_downs(aws, block_groups) if block_groups else {}
    listings = {}
    for each in found:
        identity = each["CapacityReservationId"]
        block = EksReservation(region=aws.name, type="CapacityBlock" if is_block(each) else "OnDemand", id=identity)
        status = status_of(each, zones, min(before[identity], used[identity]), scaled_down.get(identity))
        listings[identity] = Listing(CapacityReservationSpec(provider="EKS", eks=block), status)
    return listings


async def _scale_downs(aws: Region, block_groups: Mapping[str, str]) -> dict[str, datetime]:
    """When EKS will empty each block's groups. It may not put that off when the block is extended."""
    times: dict[str, datetime] = {}
    for action in await aws.every("autoscaling:DescribeScheduledActions", "ScheduledUpdateGroupActions"):
        block, start = block_groups.get(action.get("AutoScalingGroupName", "")), action.get("StartTime")
        if block and start and action.get("DesiredCapacity") == 0:
            times[block] = min(start, times.get(block, start))
    return times
