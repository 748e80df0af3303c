"""Moves by choice: onto what is paid for, to empty a rented node or let waiting work in, and onto cheaper nodes.

Every move is tried out in the ledger with the old replicas still in place, since they serve until the new ones do.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from earmark.planner.demand.replicas import Move, MoveReason, Replica
from earmark.planner.disruption.candidates import Candidate, Candidates
from earmark.planner.disruption.rollout import Rollout
from earmark.planner.scheduling.replicas.attempt import Attempt, PendingReplicas, Placed
from earmark.planner.scheduling.replicas.greedy import hardest_first, place_one
from earmark.planner.scheduling.replicas.placing import place
from earmark.planner.settings import Settings
from earmark.planner.state.deployments import DeploymentState, release
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.group import NodePhase
from earmark.planner.state.moves import nodes_of

_LEAST_SHARE_SAVED = 0.05
_STUCK_AFTER = timedelta(minutes=30)
"""A move that has taken this long no longer holds up the others."""
_ROOM_TRIALS = 64
_REPACK_TRIALS = 3
_REPACK_NODES, _REPACK_REPLICAS = 12, 64
_SLACK = 1e-6


class _Trial(NamedTuple):
    placed: list[Placed]
    saving: float
    freed: float
    """What the emptied nodes cost."""


class Consolidation:
    """One round. In a what-if a move ends at once, so another round may find more."""

    def __init__(
        self,
        state: FleetState,
        rollout: Rollout,
        candidates: Candidates,
        settings: Settings,
        now: datetime,
        between_steps: Callable[[], None],
    ) -> None:
        self._state, self._rollout, self._candidates, self._settings = state, rollout, candidates, settings
        self._what_if, self._between_steps = state.supply.what_if, between_steps
        moving = {old: new for each in candidates.deployments for old, new in each.replacements.items()}
        self._moving = [old for old, new in moving.items() if now - (new.created or now) < _STUCK_AFTER]
        self._making_room = any(moving[each].move == Move(each.name, "MakingRoom") for each in self._moving)
        self._disrupted = Counter(name for each in moving for name, _ in each.budgets)
        self._moved = False

    def fill(self) -> bool:
        """Only onto what is paid for. Returns whether anything moved."""
        self._empty_each(ceiling=0)
        return self._moved

    def run(self) -> bool:
        """Returns whether anything moved."""
        self.fill()
        self._admit_waiting()
        self._make_room()
        self._repack()
        self._empty_each(ceiling=float("inf"))
        return self._moved

    def _empty_each(self, ceiling: float) -> None:
        failed: set[object] = set()
        for candidate in self._candidates.ranked():
            self._between_steps()
            kind = self._candidates.kind_of(candidate)
            if kind in failed or not self._within_budget(candidate.replicas):
                continue
            hopeful = self._candidates.could_be_free(candidate) or (ceiling and candidate.waste > _SLACK)
            if not (hopeful and self._move(candidate.replicas, ceiling)):
                failed.add(kind)

    def _move(self, replicas: list[Replica], ceiling: float | None) -> bool:
        mark = self._state.mark()
        trial = self._try(replicas, ceiling)
        if trial and self._is_worth(trial) and self._allowed(replicas, trial):
            self._begin(replicas, trial, "Cheaper")
            return True
        self._state.undo(mark)
        return False

    def _admit_waiting(self) -> None:
        """Work that could run on idle, paid-for devices gives up its place to work that fits nowhere."""
        failed = set[object]()
        for deployment in self._candidates.waiting():
            kind = deployment.demand.engines, self._candidates.masks(deployment), deployment.demand.min_clusters
            while (
                deployment.missing > 0 and kind not in failed and len(failed) < _ROOM_TRIALS and not self._making_room
            ):
                if not any(self._admit(each, deployment) for each in self._candidates.in_the_way_of(deployment)):
                    failed.add(kind)

    def _admit(self, blockers: list[Replica], deployment: DeploymentState) -> bool:
        """On a live fleet the replica is placed by a later plan, once the blockers have gone."""
        mark, pending = self._state.mark(), self._rollout.pending(deployment)
        if pending and self._within_budget(blockers) and (aside := self._step_aside(blockers, [], ceiling=0)):
            first, halfway = aside
            if placed := place_one(Attempt(self._state, [pending]), pending):
                self._begin_making_room(blockers, first, halfway)
                if self._what_if:
                    self._candidates.arrive(self._rollout.add(deployment, placed.cluster, placed.assignments))
                return True
        self._state.undo(mark)
        return False

    def _make_room(self) -> None:
        """Work that is cheap to rent for gives up its reserved devices to work that is dear."""
        state, trials, failed = self._state, 0, set[object]()
        for candidate in self._candidates.ranked():
            if (kind := self._candidates.kind_of(candidate)) in failed or self._making_room:
                continue
            failed.add(kind)
            for blockers in self._candidates.blockers_of(candidate):
                if (trials := trials + 1) > _ROOM_TRIALS:
                    return
                mark = state.mark()
                if self._within_budget(blockers) and self._swap(blockers, candidate.replicas):
                    failed.remove(kind)
                    break
                state.undo(mark)

    def _swap(self, blockers: list[Replica], heirs: list[Replica]) -> bool:
        """Begins only the first half. Once that is over, the second is a plain saving."""
        if not (aside := self._step_aside(blockers, heirs, ceiling=float("inf"))):
            return False
        (first, halfway), second = aside, self._try(heirs, float("inf"))
        if not (second and self._is_worth(second._replace(saving=first.saving + second.saving))):
            return False
        self._begin_making_room(blockers, first, halfway)
        if self._what_if:
            self._begin(heirs, second, "Cheaper")
        else:
            self._candidates.pin(heirs)
        return True

    def _step_aside(self, blockers: list[Replica], heirs: list[Replica], ceiling: float) -> tuple[_Trial, int] | None:
        """Seats the blockers' replacements on other nodes, then frees their places. The mark lies between the two."""
        state, groups = self._state, self._candidates.groups
        shut = sorted(nodes_of([*blockers, *heirs]))
        for node in shut:
            state.set_door(groups[node], node, NodePhase.SHUT)
        trial = self._try(blockers, ceiling)
        if not (trial and self._allowed(blockers, trial)):
            return None
        halfway = state.mark()
        for node in shut:
            if groups[node].doors[node] is NodePhase.SHUT:
                state.set_door(groups[node], node, NodePhase.OPEN)
        for each in blockers:
            release(state, each)
        return trial, halfway

    def _begin_making_room(self, blockers: list[Replica], trial: _Trial, halfway: int) -> None:
        if not self._what_if:
            self._state.undo(halfway)
            self._making_room = True
        self._begin(blockers, trial, "MakingRoom", released=True)

    def _repack(self) -> None:
        """Several nodes at once, which only the optimiser can judge."""
        wasteful = sorted((each for each in self._candidates.ranked() if each.waste > _SLACK), key=lambda v: -v.waste)
        for _, chunk in zip(range(_REPACK_TRIALS), _chunks(wasteful), strict=False):
            if not self._within_budget([]) or (best := self._saving(chunk)) is None:
                continue
            for candidate in chunk[::-1]:  # Leave out the nodes that add nothing to the saving.
                rest = [each for each in chunk if each is not candidate]
                too_many = not self._what_if and len(_replicas_of(chunk)) > self._spare_moves
                if rest and (saving := self._saving(rest)) is not None and (too_many or saving >= best - _SLACK):
                    chunk, best = rest, saving
            if self._within_budget(replicas := _replicas_of(chunk)):
                self._move(replicas, None)

    def _saving(self, chunk: list[Candidate]) -> float | None:
        replicas, mark = _replicas_of(chunk), self._state.mark()
        trial = self._try(replicas, None) if sum(each.waste for each in chunk) >= self._settings.min_saving else None
        self._state.undo(mark)
        return trial.saving if trial and self._is_worth(trial) and self._allowed(replicas, trial) else None

    def _try(self, replicas: list[Replica], ceiling: float | None) -> _Trial | None:
        """Seats their replacements: by the optimiser, or one by one at no more than the ceiling each."""
        self._between_steps()
        state, candidates = self._state, self._candidates
        if not all(map(candidates.is_movable, replicas)):
            return None
        before, emptied = state.final_cost(), candidates.emptied_by(replicas)
        freed = sum(candidates.groups[node].cost for node in emptied)
        for node in emptied:
            state.set_door(candidates.groups[node], node, NodePhase.LEAVING)
        all_pending = [
            PendingReplicas(
                deployment.demand,
                len(own),
                candidates.masks(deployment),
                deployment.clusters - Counter(r.cluster for r in own),
            )
            for deployment, own in self._by_standing(replicas).items()
        ]
        placed = place(state, all_pending) if ceiling is None else list(_one_by_one(state, all_pending, ceiling))
        saving = before - state.final_cost()
        # Against a price that nobody has stated, only a move that adds nothing is known to save.
        unpriced = any(not candidates.groups[node].is_priced for node in emptied)
        if len(placed) < len(replicas) or (unpriced and saving < freed - _SLACK):
            return None
        return _Trial(placed, saving, freed)

    def _by_standing(self, replicas: Iterable[Replica]) -> dict[DeploymentState, list[Replica]]:
        found: dict[DeploymentState, list[Replica]] = {}
        for each in replicas:
            found.setdefault(self._candidates.movable[each], []).append(each)
        return found

    def _is_worth(self, trial: _Trial) -> bool:
        return trial.saving + _SLACK >= max(self._settings.min_saving, _LEAST_SHARE_SAVED * trial.freed, 10 * _SLACK)

    @property
    def _spare_moves(self) -> int:
        return self._settings.at_once(self._candidates.replicas) - len(self._moving)

    def _within_budget(self, replicas: list[Replica]) -> bool:
        """A node's replicas move together or for nothing, so one move may be larger than the whole budget."""
        return self._what_if or not self._moving or max(1, len(replicas)) <= self._spare_moves

    def _pairs(self, replicas: list[Replica], trial: _Trial) -> Iterator[tuple[DeploymentState, Replica, Placed]]:
        for deployment, own in self._by_standing(replicas).items():
            new = (each for each in trial.placed if each.pending.demand is deployment.demand)
            own.sort(key=lambda each: each.cluster)
            for old, placed in zip(own, sorted(new, key=lambda each: each.cluster), strict=True):
                yield deployment, old, placed

    def _allowed(self, replicas: list[Replica], trial: _Trial) -> bool:
        """By PodDisruptionBudgets. A replacement on the same cluster is counted by the same budget."""
        lost = self._disrupted.copy()
        for _, old, placed in self._pairs(replicas, trial):
            lost.update(name for name, _ in old.budgets if old.cluster != placed.cluster)
        return all(lost[name] <= allowed for each in replicas for name, allowed in each.budgets)

    def _begin(self, replicas: list[Replica], trial: _Trial, why: MoveReason, *, released: bool = False) -> None:
        for deployment, old, placed in list(self._pairs(replicas, trial)):
            new = self._rollout.replace(deployment, old, placed, why)
            self._candidates.arrive(new)
            self._moving.append(old)
            self._disrupted.update(name for name, _ in old.budgets if old.cluster != new.cluster)
            if self._what_if:
                self._candidates.depart(old)
                if not released:
                    release(self._state, old)
        self._candidates.pin(replicas)
        self._moved = True


def _one_by_one(state: FleetState, all_pending: list[PendingReplicas], ceiling: float) -> Iterator[Placed]:
    attempt = Attempt(state, all_pending)
    for pending in hardest_first(all_pending):
        for _ in range(pending.replicas):
            if (placed := place_one(attempt, pending, ceiling=ceiling)) is None:
                return
            yield placed


def _replicas_of(ranked: Iterable[Candidate]) -> list[Replica]:
    return list({replica: None for each in ranked for replica in each.replicas})


def _chunks(ranked: list[Candidate]) -> Iterator[list[Candidate]]:
    chunk: list[Candidate] = []
    for each in ranked:
        if chunk and (len(chunk) == _REPACK_NODES or len(_replicas_of([*chunk, each])) > _REPACK_REPLICAS):
            yield chunk
            chunk = []
        chunk.append(each)
    if chunk:
        yield chunk
