"""When each reservation starts and is reclaimed, counted from the time of one plan."""

from bisect import bisect_right
from datetime import datetime, timedelta
from itertools import accumulate
from operator import or_

from earmark.planner.refusals import Reason, Refusal, plural
from earmark.planner.supply.reservations import drains_at
from earmark.planner.supply.supply import Supply


class Calendar:
    """The reservations' dates as durations from now, and as masks of offerings."""

    def __init__(self, supply: Supply, now: datetime) -> None:
        self.now, self._supply = now, supply
        self.reclaimed_in: dict[str, timedelta] = {}
        """By place: the time until the cloud starts to take its nodes. An end that takes none is left out."""
        self.starts_in: dict[str, timedelta] = {}
        """By place, for the reservations that the cloud has yet to start."""
        self._lapses_in: dict[str, timedelta] = {}
        for reservation in supply.reservations.values():
            status, place = reservation.status, reservation.place
            if reclaimed := drains_at(reservation, timedelta(0)):
                self.reclaimed_in[place] = min(reclaimed - now, self.reclaimed_in.get(place, timedelta.max))
            elif status.end_time:
                self._lapses_in[place] = status.end_time - now
            if status.state == "Scheduled" and status.start_time:
                self.starts_in[place] = status.start_time - now
        ending = sorted(self.reclaimed_in, key=self.reclaimed_in.__getitem__)
        self._reclaims = [self.reclaimed_in[place] for place in ending]
        self._reclaimed = list(accumulate((supply.by_reservation.get(place, 0) for place in ending), or_, initial=0))

    def reclaimed_within(self, duration: timedelta) -> int:
        """Return the offerings whose nodes the cloud will have started to take by then."""
        return self._reclaimed[bisect_right(self._reclaims, duration)]

    def starting_within(self, duration: timedelta) -> int:
        """Return the offerings of the reservations that have not started, and will have by then."""
        return self._within(self.starts_in, duration)

    def lapsing_within(self, duration: timedelta) -> int:
        """Return the offerings of the reservations that will have ended by then, and left their nodes running."""
        return self._within(self._lapses_in, duration)

    def _within(self, by_place: dict[str, timedelta], duration: timedelta) -> int:
        return sum(
            self._supply.by_reservation.get(place, 0) for place, due_in in by_place.items() if due_in <= duration
        )

    def name_of(self, place: str) -> str:
        """Return the name of the first CapacityReservation that points at a place."""
        return self._supply.aliases[place][0].name


def early_window(lead: timedelta) -> Refusal:
    """Return the reason for a drain window that is open only for one deployment, whose replicas are slow to start."""
    minutes = plural(round(lead / timedelta(minutes=1)), "minute")
    return Refusal(Reason.RESERVATION_DRAINING, f"this deployment starts slowly, so it leaves {minutes} ahead")
