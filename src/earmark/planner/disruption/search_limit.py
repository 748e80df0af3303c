"""Ends a plan's search for moves early. The plan keeps the moves that were found, and a later one finds the rest."""

import math
from collections.abc import Callable

from earmark.planner.state.disruption import Disruption


class SearchLimit:
    """A bound on one plan's search, by time and by the moves that it starts. By default it is never reached."""

    def __init__(self, is_out_of_time: Callable[[], bool] = lambda: False, most_moves: float = math.inf) -> None:
        """A replica counts as one move, and so do all the pods of one node."""
        self._is_out_of_time, self._most_moves = is_out_of_time, most_moves
        self.moves = 0
        self.ran_out_of_time = False

    @property
    def ran_out_of_moves(self) -> bool:
        return self.moves >= self._most_moves

    def is_reached(self) -> bool:
        if not (self.ran_out_of_moves or self.ran_out_of_time):
            self.ran_out_of_time = self._is_out_of_time()
        return self.ran_out_of_moves or self.ran_out_of_time

    def count(self, disruption: Disruption) -> None:
        self.moves += len(disruption.replicas) + len(disruption.pods)
