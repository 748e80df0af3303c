"""Places new replicas: tries a few ways, stops at one that cannot be bettered, and otherwise keeps the best."""

from earmark.planner.draft import Draft, Placed, Score, Want
from earmark.planner.greedy import fill, hardest_first, place_one
from earmark.planner.improve import improve
from earmark.planner.ledger import Change, Ledger
from earmark.planner.optimum import Allocation, TooLargeError, allocate
from earmark.planner.packing import pack
from earmark.planner.quota import passed_over

_FEW_REPLICAS = 100


def place(ledger: Ledger, wants: list[Want]) -> list[Placed]:
    wants = _possible(ledger, hardest_first(wants))
    if not wants:
        return []
    attempts = _Attempts(ledger, wants)
    replicas = sum(want.replicas for want in wants)
    if replicas <= _FEW_REPLICAS:
        score = attempts.make(None)
        if replicas == len(wants[0].masks) == 1 or (not any(score.unplaced) and score.cost <= attempts.cost_before):
            return attempts.keep_best()
        attempts.take_back()
    try:
        allocation = allocate(ledger, wants)
    except TooLargeError:
        return place(ledger, wants[: len(wants) // 2]) + place(ledger, wants[len(wants) // 2 :])
    kept_promise = False
    if allocation:
        unplaced = replicas - sum(count for _, _, count in allocation.shares)
        cost = (ledger.cost + allocation.cost) * 1.001 + 1e-6
        for spread in (True, False):
            score = attempts.make(allocation, spread=spread)
            if kept_promise := sum(score.unplaced) <= unplaced and score.cost <= cost:
                break
    if replicas > _FEW_REPLICAS and (not kept_promise or any(score.unplaced)):
        attempts.make(None)
    if attempts.reached_quota:
        attempts.take_back()
        ledger.withheld = passed_over(ledger, wants, attempts.reached_quota)
        if ledger.withheld:
            attempts.make(allocate(ledger, wants))
    return attempts.keep_best()


def _possible(ledger: Ledger, wants: list[Want]) -> list[Want]:
    """Demand that is waiting for capacity must not cost a solve each time anything changes."""
    draft, verdicts = Draft(ledger, wants), {}
    possible = []
    for want in wants:
        engines, barred = want.demand.engines, draft.barred(want)
        if (shape := (engines, want.masks, barred)) not in verdicts:
            verdicts[shape] = (
                len(engines) == 1 and engines[0].is_one_pod and bool(want.masks[0] & ~barred & ledger.growable)
            )
            if not verdicts[shape]:
                mark = ledger.mark()
                verdicts[shape] = place_one(draft, want) is not None
                ledger.undo(mark)
        if verdicts[shape]:
            possible.append(want)
    return possible


class _Attempts:
    """The latest attempt stays in the ledger until the next one, since it is usually the one that is kept."""

    def __init__(self, ledger: Ledger, wants: list[Want]) -> None:
        self._ledger, self._wants, self._mark = ledger, wants, ledger.mark()
        self.cost_before = Draft(ledger, []).score().cost
        self.reached_quota: set[str] = set()
        self._best: tuple[Score, list[Placed]] | None = None
        self._best_changes: list[Change] | None = None
        """None while the best attempt is the one in the ledger."""

    def make(self, allocation: Allocation | None, *, spread: bool = True) -> Score:
        self.take_back()
        draft = Draft(self._ledger, self._wants)
        if allocation:
            pack(draft, allocation, spread=spread)
        fill(draft)
        self._ledger.withheld = 0
        improve(draft)
        fill(draft)
        self.reached_quota |= self._ledger.clusters_at_quota
        score = draft.score()
        if self._best is None or score < self._best[0]:
            self._best, self._best_changes = (score, list(draft.placed)), None
        return score

    def take_back(self) -> None:
        changes = self._ledger.undo(self._mark)
        if self._best and self._best_changes is None:
            self._best_changes = changes

    def keep_best(self) -> list[Placed]:
        assert self._best
        if self._best_changes is not None:
            self._ledger.undo(self._mark)
            self._ledger.redo(self._best_changes)
        return self._best[1]
