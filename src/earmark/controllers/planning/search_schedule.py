"""When a plan also searches for savings, and how long a change may have to wait for one that does. No I/O."""

import math
from collections.abc import Hashable
from datetime import timedelta

from earmark.controllers.runtime.controller import resync_seconds
from earmark.planner.disruption.search_limit import SearchLimit
from earmark.planner.plan import Plan
from earmark.planner.settings import Settings
from earmark.planner.supply.reservations import drains_at

MOST_MOVES = 32
"""For one plan. Each move costs dozens of writes, which compete with those of the changes that follow."""

_NEXT_MOVES_SECONDS = 3.0
"""The time until the next search, after one that began as many moves as it may."""
_REST_SECONDS_PER_REPLICA = 0.005
"""The time between searches, after one that found nothing."""
_LONGEST_GAP_SECONDS, _LONGEST_GAP_NEAR_A_DRAIN_SECONDS = 180.0, 60.0
_GIVES_WAY_SECONDS = 15.0
"""A search is due for at least this long before it is overdue."""
_LARGE_FLEET, _QUIET_SECONDS = 1000, 5.0
"""A search of so many replicas takes tenths of a second to notice a change, and changes often come in a stream."""
_NEAR_A_DRAIN = timedelta(hours=2)
_FIRST_ALLOWANCE_SECONDS = 0.25


class SearchSchedule:
    """A search is *due* a while after the last one, and then runs between changes, giving way to each.

    It is *overdue* once none has been carried out for the longest gap. It then runs even while a change waits, for
    its allowance, and keeps what it has found by then. Times are monotonic seconds.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._due_at = -math.inf
        self._quiet_at = -math.inf
        self._last_at: float | None = None
        self._is_near_a_drain = False
        self.allowance = _FIRST_ALLOWANCE_SECONDS
        """It doubles when it was too short to find anything, so that the search gets through a fleet of any size."""
        self._inputs: Hashable = None
        self._changed_at = -math.inf
        self._is_exhausted = False
        """Whether a search has found nothing in the present input, with all its work settled."""

    def observe(self, inputs: Hashable, now: float) -> None:
        """Take note of a value that changes whenever a plan's input does."""
        if self._last_at is None:
            self._last_at = now
        if inputs != self._inputs:
            self._inputs, self._changed_at, self._is_exhausted = inputs, now, False

    @property
    def due_at(self) -> float:
        """When to search next. With nothing new to search, only time can make a move worthwhile."""
        latest = self._overdue_at - _GIVES_WAY_SECONDS
        due_at = latest if self._is_exhausted and not self._is_near_a_drain else min(self._due_at, latest)
        return max(due_at, self._quiet_at)

    @property
    def _overdue_at(self) -> float:
        gap = _LONGEST_GAP_NEAR_A_DRAIN_SECONDS if self._is_near_a_drain else _LONGEST_GAP_SECONDS
        return math.inf if self._last_at is None else self._last_at + gap

    def is_overdue(self, now: float) -> bool:
        return now >= self._overdue_at

    def rest_seconds(self, result: Plan) -> float:
        """Return the time between the plans of a fleet in which nothing happens."""
        return max(resync_seconds(self._settings), _REST_SECONDS_PER_REPLICA * len(result.snapshot.replicas))

    def planned(self, result: Plan) -> None:
        """Take note of any plan. Only a search moves work aside for a drain window, so none may be long in coming."""
        lead = self._settings.drain_lead
        windows = (
            drains_at(reservation, lead)
            for reservation in result.snapshot.supply.reservations.values()
            if result.state.reserved_nodes[reservation.place]
        )
        self._is_near_a_drain = any(opens and opens <= result.now + _NEAR_A_DRAIN for opens in windows)

    def changed(self, result: Plan, now: float) -> None:
        """Take note of a plan that a team waited for. In a large fleet, no search begins until changes have paused."""
        if len(result.snapshot.replicas) >= _LARGE_FLEET:
            self._quiet_at = now + _QUIET_SECONDS

    def searched(self, result: Plan, limit: SearchLimit, started: float, now: float) -> None:
        """Take note of a plan that searched, and that is being carried out."""
        has_found_moves = bool(limit.moves or result.written)
        has_settled = started >= self._changed_at + self._settings.settling_time.total_seconds()
        self._is_exhausted = has_settled and not (has_found_moves or limit.ran_out_of_time)
        self._last_at = now
        if limit.ran_out_of_time:
            self.allowance *= 1 if limit.moves else 2
            return
        self.allowance = _FIRST_ALLOWANCE_SECONDS
        if limit.ran_out_of_moves:
            self._due_at = now + min(_NEXT_MOVES_SECONDS, resync_seconds(self._settings))
        else:
            self._due_at = now + (resync_seconds(self._settings) if has_found_moves else self.rest_seconds(result))
