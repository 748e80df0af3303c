"""Places new replicas: tries a few ways, stops at one that cannot be bettered, and otherwise keeps the best."""

from earmark.planner.demand.shapes import EngineShape
from earmark.planner.scheduling.replicas.attempt import Attempt, PendingReplicas, Placed, Score, barred
from earmark.planner.scheduling.replicas.greedy import fill, hardest_first, quote
from earmark.planner.scheduling.replicas.improve import improve
from earmark.planner.scheduling.replicas.node_program import place_by_node
from earmark.planner.scheduling.replicas.optimum import Allocation, TooLargeError, allocate
from earmark.planner.scheduling.replicas.packing import pack
from earmark.planner.scheduling.replicas.quota import passed_over
from earmark.planner.scheduling.replicas.resolve import resolve_by_cluster
from earmark.planner.state.fleet_state import Change, FleetState

_FEW_REPLICAS = 100
"""Up to this many are first placed greedily, which is often enough."""
_PACKINGS = ((True, False), (False, True), (False, False))
"""Whether to spread over clusters and whether to fill nodes evenly, in the order in which these are tried."""
_NEAR_PODS, _NEAR_GANGS = 1.001, 1.005
"""A packing that costs at most this multiple of its allocation is kept. Gangs leave more room that sums miss."""
_FAR = 1.02
"""Beyond this multiple, many replicas are also placed greedily, which is slow."""


def place(state: FleetState, queue: list[PendingReplicas]) -> list[Placed]:
    """Take room for as many of the pending replicas as fit, at the least cost that can be found."""
    queue = _those_that_might_fit(state, hardest_first(queue))
    if not queue:
        return []
    attempts = _Attempts(state, queue)
    replicas = sum(pending.replicas for pending in queue)
    is_single_pods = all(pending.is_one_pod for pending in queue)
    if replicas <= _FEW_REPLICAS:
        score = attempts.make(None)
        is_one_engine = replicas == len(queue[0].masks) == 1
        if is_one_engine or (not any(score.unplaced) and score.cost <= attempts.cost_before):
            return attempts.keep_best()
        attempts.take_back()
    try:
        allocation = allocate(state, queue)
    except TooLargeError:
        return place(state, queue[: len(queue) // 2]) + place(state, queue[len(queue) // 2 :])
    is_as_allocated = False
    if allocation:
        cost = (state.cost + allocation.cost) * (_NEAR_PODS if is_single_pods else _NEAR_GANGS) + 1e-6
        for spread, evenly in _PACKINGS:
            if not (is_as_allocated or (evenly and is_single_pods)):
                score = attempts.make(allocation, spread=spread, evenly=evenly)
                is_as_allocated = (score.unplaced, score.cost) <= (allocation.unplaced, cost)
    if replicas > _FEW_REPLICAS and (not allocation or any(score.unplaced) or score.cost > cost * _FAR):
        attempts.make(None)
    if not (is_single_pods or (allocation and allocation.is_bound and is_as_allocated)):
        is_solved = attempts.make_by_node()
        if not (is_solved or is_as_allocated):
            attempts.resolve_best()
    if attempts.reached_quota and (not is_as_allocated or any(score.unplaced)):
        attempts.take_back()
        state.withheld = passed_over(state, queue, attempts.reached_quota)
        if state.withheld:
            attempts.make(allocate(state, queue))
    return attempts.keep_best()


def _those_that_might_fit(state: FleetState, queue: list[PendingReplicas]) -> list[PendingReplicas]:
    """Leave out deployments with no room for even one replica, which would otherwise cost a solve in every plan."""
    possible, verdicts = [], dict[object, bool]()
    for pending in queue:
        engines, avoided = pending.demand.engines, barred(state, pending.demand, pending.clusters)
        if (might_fit := verdicts.get(shape := (engines, pending.masks, avoided))) is None:
            might_fit = verdicts[shape] = all(
                _might_fit(state, engine, mask & ~avoided) for engine, mask in zip(engines, pending.masks, strict=True)
            )
        if might_fit:
            possible.append(pending)
    return possible


def _might_fit(state: FleetState, engine: EngineShape, mask: int) -> bool:
    if engine.is_one_pod and mask & state.growable:
        return True
    offerings = state.supply.among(mask & (state.growable | state.with_room(engine.fewest_devices)))
    return any(quote(state, offering, engine, 0) for offering in offerings)


class _Attempts:
    """Makes attempts and remembers the best. The latest stays in the state, since it is usually the one kept."""

    def __init__(self, state: FleetState, queue: list[PendingReplicas]) -> None:
        self._state, self._queue, self._mark = state, queue, state.mark()
        self.cost_before = Attempt(state, []).score().cost
        self.reached_quota: set[str] = set()
        """The clusters on which some attempt used every node group that is allowed."""
        self._best: tuple[Score, Attempt] | None = None
        self._best_changes: list[Change] | None = None
        """None while the best attempt is the one in the state."""

    def make(self, allocation: Allocation | None, *, spread: bool = True, evenly: bool = False) -> Score:
        """Pack as the allocation says, if there is one, and place the rest greedily."""
        self.take_back()
        attempt = Attempt(self._state, self._queue)
        if allocation:
            pack(attempt, allocation, spread=spread, evenly=evenly)
        return self._finish(attempt)

    def make_by_node(self) -> bool:
        """Solve node by node. Returns whether the problem is small enough for that."""
        self.take_back()
        if is_small := place_by_node(attempt := Attempt(self._state, self._queue)):
            self._finish(attempt)
        return is_small

    def resolve_best(self) -> None:
        """Make an attempt from the best one, by solving parts of it node by node."""
        assert self._best
        self.take_back()
        self._state.redo(self._best_changes or [])
        self._finish(resolve_by_cluster(self._best[1].copy()))

    def _finish(self, attempt: Attempt) -> Score:
        fill(attempt)
        self._state.withheld = 0
        improve(attempt)
        fill(attempt)
        self.reached_quota |= self._state.clusters_at_quota
        score = attempt.score()
        if self._best is None or score < self._best[0]:
            self._best, self._best_changes = (score, attempt), None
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
        return list(self._best[1].placed)
