"""The reserved slots that Earmark's own machines still hold while they shut down."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.kinds import Stored
from earmark.controllers.runtime.clock import Clock

_SHUTDOWN_SECONDS = 900.0
"""How long a terminated machine is taken to hold its slot at most."""


class _Termination(NamedTuple):
    place: str
    slots: int
    """The reservation's slots that were free or ours just before."""
    expires_at: float


class Terminations:
    """Recent terminations of machines in reservations. NodeGroups records them, and Planning reads them too.

    A cloud stops listing such a machine as ours at once, and frees its slot only minutes later. In between, the slot
    looks like somebody else's, and a node that was planned for it would be withdrawn.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._recent: list[_Termination] = []
        self._corrected: dict[str, tuple[CapacityReservation, CapacityReservation]] = {}
        """By name: a reservation and its corrected copy, which is reused since a new object rebuilds the supply."""

    def record(self, reservation: CapacityReservation) -> None:
        expires_at = self._clock.monotonic() + _SHUTDOWN_SECONDS
        self._recent = [*self._current(), _Termination(reservation.place, _slots(reservation), expires_at)]

    def in_reservation(self, reservation: CapacityReservation) -> bool:
        """Return whether a machine of ours may still be shutting down in the reservation."""
        return any(termination.place == reservation.place for termination in self._current())

    def counted_as_ours(self, objects: Iterable[Stored]) -> Iterator[Stored]:
        """Yield the objects, with each reservation's `used` including the machines that are shutting down."""
        slots_before: dict[str, list[int]] = {}
        for termination in self._current():
            slots_before.setdefault(termination.place, []).append(termination.slots)
        last, self._corrected = self._corrected, {}
        for stored in objects:
            if not (slots_before and isinstance(stored, CapacityReservation) and stored.place in slots_before):
                yield stored
                continue
            corrected = _with_held_slots(stored, slots_before[stored.place])
            if (known := last.get(stored.name)) and known[0] is stored and known[1].status == corrected.status:
                corrected = known[1]
            self._corrected[stored.name] = stored, corrected
            yield corrected

    def _current(self) -> list[_Termination]:
        now = self._clock.monotonic()
        return [termination for termination in self._recent if now < termination.expires_at]


def _slots(reservation: CapacityReservation) -> int:
    return (reservation.status.available or 0) + (reservation.status.held or 0)


def _with_held_slots(reservation: CapacityReservation, slots_before: list[int]) -> CapacityReservation:
    """Count as used the slots that have gone missing since the terminations, at most one for each."""
    status, held = reservation.status, min(len(slots_before), max(slots_before) - _slots(reservation))
    if held <= 0 or status.used is None or status.state != "Active":
        return reservation
    return reservation.model_copy(update={"status": status.model_copy(update={"used": status.used + held})})
