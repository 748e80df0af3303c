"""What a CapacityReservation allows at a given time, and which pools select it."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from enum import Enum

from earmark.api.capacity_reservation import BLOCK_RECLAIMED_BEFORE_END, CapacityReservation, CapacityReservationStatus
from earmark.api.node_pool import ReservationSelectorTerm
from earmark.planner.refusals import Reason, Refusal

_LAST_REQUEST_TIME = timedelta(minutes=5)
"""How long a request may take by default."""


class Phase(Enum):
    """What a reservation means for the work on it, at one moment."""

    OPEN = "takes new work"
    CLOSED = "keeps its work and takes no more"
    DRAINING = "its work must move"
    LAPSED = "its nodes run on, at the on-demand price"
    UNKNOWN = "left exactly as it is"


def stamp(time: datetime) -> str:
    """Format a time for a message."""
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def is_reclaimed(reservation: CapacityReservation) -> bool:
    """Return whether its nodes can be taken away while they run."""
    return bool(reservation.spec.is_block or reservation.status.reclaim_time or reservation.status.interruptible)


def has_ended(status: CapacityReservationStatus, now: datetime) -> bool:
    return status.state == "Expired" or (status.end_time is not None and status.end_time <= now)


def has_lapsed(reservation: CapacityReservation, now: datetime) -> bool:
    """Return whether it has ended and left its nodes running, at the on-demand price."""
    return phase_of(reservation, now, timedelta(0))[0] is Phase.LAPSED


def drains_at(reservation: CapacityReservation, lead: timedelta) -> datetime | None:
    """Return when its drain window opens, or None if its end takes no nodes away."""
    status = reservation.status
    if status.reclaim_time:
        time, before = status.reclaim_time, lead
    elif status.end_time and reservation.spec.is_block:
        time, before = status.end_time, lead + BLOCK_RECLAIMED_BEFORE_END
    else:
        return None
    return max(time, datetime.min.replace(tzinfo=UTC) + before) - before


def is_ending(reservation: CapacityReservation, now: datetime) -> bool:
    """Return whether it has ended, or will lose its nodes so soon that a request sent there now might be cut."""
    last_request_at = drains_at(reservation, _LAST_REQUEST_TIME)
    return has_ended(reservation.status, now) or (last_request_at is not None and last_request_at <= now)


def _started_since_read(reservation: CapacityReservation, now: datetime) -> bool:
    status = reservation.status
    return status.state == "Scheduled" and status.start_time is not None and status.start_time <= now


def phase_of(
    reservation: CapacityReservation, now: datetime, lead: timedelta, *, what_if: bool = False
) -> tuple[Phase, Refusal | None]:
    """Return a reservation's phase, and unless it is open, why it takes no new work.

    A live plan waits for the cloud to say that a reservation has started. A what-if or a forecast goes by the dates.
    """
    name, status = reservation.name, reservation.status
    ends = f" at {stamp(status.end_time)}" if status.end_time else ""
    if status.state == "NotFound" and reservation.deleting:  # The user has confirmed that it is gone.
        return Phase.DRAINING, Refusal(Reason.RESERVATION_DELETED, name)
    if status.state == "NotFound":
        return Phase.UNKNOWN, Refusal(Reason.RESERVATION_NOT_FOUND, name)
    if status.unusable and status.state != "Expired":
        return Phase.CLOSED, Refusal(Reason.RESERVATION_UNUSABLE, f"{name}: {status.unusable}")
    if status.state == "Unknown" or (status.state is None and not what_if):
        return Phase.UNKNOWN, Refusal(Reason.RESERVATION_NOT_READ, name)
    if has_ended(status, now):
        phase = Phase.DRAINING if is_reclaimed(reservation) else Phase.LAPSED
        return phase, Refusal(Reason.RESERVATION_ENDED, name + ends)
    if (drains := drains_at(reservation, lead)) and drains <= now:
        return Phase.DRAINING, Refusal(Reason.RESERVATION_DRAINING, f"{name} ends{ends or ' soon'}")
    if status.state == "Scheduled" and not (what_if and _started_since_read(reservation, now)):
        starts = f" starts at {stamp(status.start_time)}" if status.start_time else ""
        return Phase.CLOSED, Refusal(Reason.RESERVATION_NOT_STARTED, name + starts)
    return Phase.OPEN, None


def ceiling(reservation: CapacityReservation, launched: int, now: datetime) -> int | None:
    """Return the most nodes of ours that it can hold, counting those already in it. None if nobody has said.

    Nothing is available in one that has not started, and all of it will be.
    """
    status = reservation.status
    if status.available is None or (status.state == "Scheduled" and status.total):
        return status.total
    slots = status.available + (launched if status.held is None else status.held)
    return slots if status.total is None else min(slots, status.total)


def namespaces_allowed(aliases: Iterable[CapacityReservation]) -> set[str] | None:
    """Return the namespaces that every object's access list allows, or None for all.

    A second object that points at the same reservation is therefore no way round an access list.
    """
    access_lists = [alias.spec.access.namespaces for alias in aliases if alias.spec.access]
    stated = [set(namespaces) for namespaces in access_lists if namespaces is not None]
    return set.intersection(*stated) if stated else None


def is_selected(reservation: CapacityReservation, term: ReservationSelectorTerm) -> bool:
    """Return whether the reservation matches everything that the term states."""
    spec, status = reservation.spec, reservation.status
    return (
        term.name in (None, reservation.name)
        and term.id in (None, spec.id, spec.gke and spec.gke.name)
        and term.owner_id in (None, status.owner_id or (spec.gke and spec.gke.project))
        and term.instance_match_criteria in (None, status.instance_match_criteria)
        and all(key in status.tags and value in ("*", status.tags[key]) for key, value in (term.tags or {}).items())
    )


def mismatch(
    reservation: CapacityReservation, provider: str, region: str | None, zones: list[str], instance_type: str | None
) -> str | None:
    """Say why a pool's nodes could never sit in the reservation, with both values. None if they could."""
    name, spec, reserved_type = reservation.name, reservation.spec, reservation.status.instance_type
    if spec.provider != provider:
        return f"reservation {name} is on {spec.provider}, but the cluster is on {provider}"
    if spec.region != region:
        return f"reservation {name} is in region {spec.region}, but the cluster is in {region}"
    if zones and reservation.zone and reservation.zone not in zones:
        return f"reservation {name} is in zone {reservation.zone}, but the pool is in {', '.join(zones)}"
    if reserved_type and reserved_type != instance_type:
        return f"reservation {name} is for machine type {reserved_type}, but the pool's class is {instance_type}"
    return None
