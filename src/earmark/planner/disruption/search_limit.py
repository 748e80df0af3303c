"""Ends a plan's search for savings early. The plan keeps the moves that were found, and a later one finds the rest."""

import math
from collections.abc import Callable

from earmark.planner.disruption.simulate import Simulator
from earmark.planner.state.disruption import Disruption
from earmark.planner.state.fleet_state import FleetState


class SearchLimit:
    """A plan's `between_steps` that also bounds its search for savings, by time and by the moves that it starts."""

    def __init__(
        self,
        between_steps: Callable[[], None] = lambda: None,
        is_out_of_time: Callable[[], bool] = lambda: False,
        most_moves: float = math.inf,
    ) -> None:
        """A replica counts as one move, and so do all the pods of one node."""
        self._between_steps, self._is_out_of_time, self._most_moves = between_steps, is_out_of_time, most_moves
        self.moves = 0
        self.ran_out_of_time = False
        self.state: FleetState | None = None
        """What is being searched, so that a caller who gives the plan up can free it."""

    def __call__(self) -> None:
        self._between_steps()

    @property
    def ran_out_of_moves(self) -> bool:
        return self.moves >= self._most_moves

    def is_reached(self) -> bool:
        """Return whether the search must stop. Ask between trials, when the state holds only moves that are kept."""
        self._between_steps()
        if not (self.ran_out_of_moves or self.ran_out_of_time):
            self.ran_out_of_time = self._is_out_of_time()
        return self.ran_out_of_moves or self.ran_out_of_time

    def count(self, disruption: Disruption) -> None:
        self.moves += len(disruption.replicas) + len(disruption.pods)


def limit_of(simulator: Simulator) -> SearchLimit:
    """Return the limit that a plan was given, or one that is never reached."""
    given = simulator.between_steps
    limit = given if isinstance(given, SearchLimit) else SearchLimit(given)
    limit.state = simulator.state
    return limit
