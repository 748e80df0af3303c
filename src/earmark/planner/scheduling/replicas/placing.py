"""Places new replicas: tries a few ways, stops at one that cannot be bettered, and otherwise keeps the best."""

from earmark.planner.scheduling.replicas.attempt import Attempt, PendingReplicas, Placed, Score
from earmark.planner.scheduling.replicas.greedy import fill, hardest_first, place_one
from earmark.planner.scheduling.replicas.improve import improve
from earmark.planner.scheduling.replicas.optimum import Allocation, TooLargeError, allocate
from earmark.planner.scheduling.replicas.packing import pack
from earmark.planner.scheduling.replicas.quota import passed_over
from earmark.planner.state.fleet_state import Change, FleetState

_FEW_REPLICAS = 100


def place(state: FleetState, all_pending: list[PendingReplicas]) -> list[Placed]:
    all_pending = _possible(state, hardest_first(all_pending))
    if not all_pending:
        return []
    attempts = _Attempts(state, all_pending)
    replicas = sum(pending.replicas for pending in all_pending)
    if replicas <= _FEW_REPLICAS:
        score = attempts.make(None)
        if replicas == len(all_pending[0].masks) == 1 or (
            not any(score.unplaced) and score.cost <= attempts.cost_before
        ):
            return attempts.keep_best()
        attempts.take_back()
    try:
        allocation = allocate(state, all_pending)
    except TooLargeError:
        return place(state, all_pending[: len(all_pending) // 2]) + place(state, all_pending[len(all_pending) // 2 :])
    kept_promise = False
    if allocation:
        unplaced = replicas - sum(count for _, _, count in allocation.shares)
        cost = (state.cost + allocation.cost) * 1.001 + 1e-6
        for spread in (True, False):
            score = attempts.make(allocation, spread=spread)
            if kept_promise := sum(score.unplaced) <= unplaced and score.cost <= cost:
                break
    if replicas > _FEW_REPLICAS and (not kept_promise or any(score.unplaced)):
        attempts.make(None)
    if attempts.reached_quota:
        attempts.take_back()
        state.withheld = passed_over(state, all_pending, attempts.reached_quota)
        if state.withheld:
            attempts.make(allocate(state, all_pending))
    return attempts.keep_best()


def _possible(state: FleetState, all_pending: list[PendingReplicas]) -> list[PendingReplicas]:
    """Demand that is waiting for capacity must not cost a solve each time anything changes."""
    attempt, verdicts = Attempt(state, all_pending), {}
    possible = []
    for pending in all_pending:
        engines, barred = pending.demand.engines, attempt.barred(pending)
        if (shape := (engines, pending.masks, barred)) not in verdicts:
            verdicts[shape] = (
                len(engines) == 1 and engines[0].is_one_pod and bool(pending.masks[0] & ~barred & state.growable)
            )
            if not verdicts[shape]:
                mark = state.mark()
                verdicts[shape] = place_one(attempt, pending) is not None
                state.undo(mark)
        if verdicts[shape]:
            possible.append(pending)
    return possible


class _Attempts:
    """The latest attempt stays in the ledger until the next one, since it is usually the one that is kept."""

    def __init__(self, state: FleetState, all_pending: list[PendingReplicas]) -> None:
        self._state, self._all_pending, self._mark = state, all_pending, state.mark()
        self.cost_before = Attempt(state, []).score().cost
        self.reached_quota: set[str] = set()
        self._best: tuple[Score, list[Placed]] | None = None
        self._best_changes: list[Change] | None = None
        """None while the best attempt is the one in the ledger."""

    def make(self, allocation: Allocation | None, *, spread: bool = True) -> Score:
        self.take_back()
        attempt = Attempt(self._state, self._all_pending)
        if allocation:
            pack(attempt, allocation, spread=spread)
        fill(attempt)
        self._state.withheld = 0
        improve(attempt)
        fill(attempt)
        self.reached_quota |= self._state.clusters_at_quota
        score = attempt.score()
        if self._best is None or score < self._best[0]:
            self._best, self._best_changes = (score, list(attempt.placed)), None
        return score

    def take_back(self) -> None:
        changes = self._state.undo(self._mark)
        if self._best and self._best_changes is None:
            self._best_changes = changes

    def keep_best(self) -> list[Placed]:
        assert self._best
        if self._best_changes is not None:
            self._state.undo(self._mark)
            self._state.redo(self._best_changes)
        return self._best[1]
