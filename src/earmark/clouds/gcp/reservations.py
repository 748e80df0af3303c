"""Compute Engine's reservations, present and future, and which instances sit in them."""

import re
from collections import Counter
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import NamedTuple

from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservationStatus, ReservationState
from earmark.clouds.gcp.session import Session, last
from earmark.clouds.ownership import OWNER_TAG

_READS = 3
_STATES: dict[str, ReservationState] = {"READY": "Active", "UPDATING": "Active", "CREATING": "Scheduled"}
_STATES |= {"DELETING": "Expired", "INVALID": "Expired"}
_COMING = ("APPROVED", "COMMITTED", "PROCURING", "PROVISIONING", "PENDING_AMENDMENT_APPROVAL")


class Place(NamedTuple):
    """One name can be in several zones and projects."""

    project: str
    zone: str
    name: str


def consumed_by(instance: Json) -> Place | None:
    url = instance.get("resourceStatus", {}).get("reservationConsumptionInfo", {}).get("consumedReservation", "")
    if match := re.search(r"projects/([^/]+)/(?:zones/[^/]+/)?reservations/([^/]+)", url):
        return Place(match[1], last(instance["zone"]), match[2])
    return None


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _after(start: datetime | None, duration: Json | None) -> datetime | None:
    return start + timedelta(seconds=int(duration.get("seconds", 0))) if start and duration else None


def status_of(
    reservation: Json | None, future: Json, place: Place, used: int, now: datetime
) -> CapacityReservationStatus:
    """`future` is the future reservation that makes it, or empty. It alone tells of calendar mode, and of a start."""
    present, window = reservation or {}, future.get("timeWindow", {})
    start = _time(window.get("startTime"))
    end = _time(present.get("deleteAtTime")) or _after(
        _time(present.get("creationTimestamp")), present.get("deleteAfterDuration")
    )
    if calendar := future.get("reservationMode") == "CALENDAR":
        end = _time(window.get("endTime")) or _after(start, window.get("duration")) or end
    state = _STATES.get(present.get("status", ""), "Unknown") if reservation else "Scheduled"
    if state == "Active" and start and now < start:
        state = "Scheduled"
    sized = present.get("specificReservation") or future.get("specificSkuProperties") or {}
    total = int(sized.get("count", sized.get("totalCount", 0)))
    free = min(total, int(sized.get("assuredCount", total))) - int(sized.get("inUseCount", 0))
    unusable = f"Compute Engine gives its status as {present.get('status')!r}" if state == "Unknown" else None
    return CapacityReservationStatus(
        state=state,
        instance_type=last(sized.get("instanceProperties", {}).get("machineType", "")) or None,
        zone=place.zone,
        total=total,
        available=max(0, free) if state == "Active" else 0,
        used=used,
        start_time=start,
        end_time=end,
        reclaim_time=end if calendar else None,
        owner_id=place.project,
        instance_match_criteria="targeted" if (reservation or future).get("specificReservationRequired") else "open",
        unusable=unusable if sized else "it does not reserve machines of one type",
    )


async def survey(
    google: Session, project: str, region: str, owners: Collection[tuple[str, str]], now: datetime
) -> dict[Place, CapacityReservationStatus]:
    """What one project owns in a region. Our clusters' owner tags come each with its own project."""

    async def count_ours() -> Counter[Place | None]:
        counts: Counter[Place | None] = Counter()
        for consumer in sorted({each for each, _ in owners}):
            for each in await google.in_region("instances", consumer, region, filter=f"labels.{OWNER_TAG}:*"):
                counts[consumed_by(each)] += (consumer, each["labels"][OWNER_TAG]) in owners
        return counts

    # A launch between the two reads would count its slot as both free and ours.
    used = await count_ours()
    for _ in range(_READS):
        listed = await google.in_region("reservations", project, region)
        before, used = used, await count_ours()
        if before == used:
            break
    found: dict[Place, Json | None] = {Place(project, last(each["zone"]), each["name"]): each for each in listed}
    futures = {}
    for future in await google.in_region("futureReservations", project, region):
        progress = future.get("status", {})
        for name in filter(None, [future.get("reservationName"), *progress.get("autoCreatedReservations", [])]):
            place = Place(project, last(future["zone"]), last(name))
            coming = progress.get("procurementStatus") in _COMING
            if coming or place not in futures:
                futures[place] = future
            if coming:
                found.setdefault(place, None)
    ours: Counter[Place] = Counter()
    for sits_in, count in (before & used).items():
        if sits_in:  # Google may give a project's number in place of its id.
            ours[sits_in._replace(project=project) if sits_in.project.isdecimal() else sits_in] += count
    return {place: status_of(each, futures.get(place, {}), place, ours[place], now) for place, each in found.items()}
