"""Compute Engine's reservations, present and future, and which instances sit in them."""

from collections import Counter
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservationStatus, GkeReservation
from earmark.api.kinds import InvalidError, parse
from earmark.clouds.gcp.session import Session
from earmark.clouds.ownership import OWNER_TAG
from earmark.clouds.survey import Survey, read_with_usage
from earmark.inventory import compute_engine
from earmark.inventory.account import Reservation
from earmark.inventory.compute_engine import ComputeReservation, FutureReservation, Reference, last


class Place(NamedTuple):
    """A reservation's identity. One name can be in several zones and projects."""

    project: str
    zone: str
    name: str


def consumed_by(instance: Json) -> Place | None:
    """Return the reservation that the instance sits in. Google may give its project's number in place of the id."""
    consumption = instance.get("resourceStatus", {}).get("reservationConsumptionInfo", {})
    project, name = Reference.of(consumption.get("consumedReservation", ""))
    return Place(project, last(instance["zone"]), name) if project else None


def _why_unusable(reservation: Reservation) -> str | None:
    if not (reservation.instance_type or reservation.total):
        return "it does not reserve machines of one type"
    if reservation.state == "Unknown":
        return f"Compute Engine gives its status as {reservation.cloud_state!r}"
    return None


def _located(record: Json, project: str) -> Json:
    """Return the record with the project that it was listed in, which its own URLs may give only by number."""
    return record | {"selfLink": f"projects/{project}"}


def status_of(
    reservation: Json | None, future: Json, place: Place, used: int, now: datetime
) -> CapacityReservationStatus:
    """Return the status of one reservation, or raise InvalidError if a record cannot be read.

    `future` is the future reservation that delivers it, or is empty. `reservation` is None until Google has made it.
    """
    where = _located({"name": place.name, "zone": place.zone}, place.project)
    maker = parse(FutureReservation, future | where)
    if reservation:
        record = parse(ComputeReservation, reservation | where)
    else:
        record = compute_engine.promised_by(maker, place.name)
    parsed = compute_engine.reservation_of(record, maker, now)
    return parsed.as_status(used, _why_unusable(parsed))


async def survey(
    google: Session, project: str, region: str, owners: Collection[tuple[str, str]], now: datetime
) -> Survey[Place, CapacityReservationStatus]:
    """Return the reservations that one project owns in a region.

    `owners` has the project and the owner tag of each of our clusters.
    """

    async def count_ours() -> Counter[Place]:
        counts: Counter[Place] = Counter()
        for consumer in sorted({consumer for consumer, _ in owners}):
            for instance in await google.in_region("instances", consumer, region, filter=f"labels.{OWNER_TAG}:*"):
                if (consumer, instance["labels"][OWNER_TAG]) in owners and (place := consumed_by(instance)):
                    counts[place._replace(project=project) if place.project.isdecimal() else place] += 1
        return counts

    records, used = await read_with_usage(lambda: google.in_region("reservations", project, region), count_ours)
    futures = await google.in_region("futureReservations", project, region)
    reservations, problems = _parse_all(records, futures, project, now)
    statuses = Survey[Place, CapacityReservationStatus]()
    for reservation in reservations:
        place = Place(project, reservation.zone, reservation.name)
        try:
            parse(GkeReservation, {"zone": place.zone, "name": place.name})  # An object must be able to point at it.
            statuses[place] = reservation.as_status(used[place], _why_unusable(reservation))
        except InvalidError as error:
            problems[place] = str(error)
    for place, problem in problems.items():
        statuses.set_unreadable(place, problem)
    return statuses


def _parse_all(
    records: list[Json], future_records: list[Json], project: str, now: datetime
) -> tuple[list[Reservation], dict[Place, str]]:
    """Return the reservations that the records describe, and the problem of each that cannot be read."""
    present, futures, problems = [], [], {}
    for record in records:
        try:
            present.append(parse(ComputeReservation, _located(record, project)))
        except InvalidError as error:
            problems[Place(project, last(record.get("zone", "")), record.get("name", ""))] = str(error)
    for record in future_records:
        try:
            futures.append(parse(FutureReservation, _located(record, project)))
        except InvalidError as error:
            # Without its future reservation, a reservation would seem to have no start and to take no machine away.
            delivered = [record.get("reservationName"), *record.get("status", {}).get("autoCreatedReservations", [])]
            for name in filter(None, delivered):
                problems[Place(project, last(record.get("zone", "")), last(name))] = f"its future reservation: {error}"
    return compute_engine.reservations_of(present, futures, now), problems
