"""Searches for moves of replicas that save money. A node's ordinary pods move with them."""

import math
from collections.abc import Iterable, Iterator

from earmark.planner.demand.replicas import MoveReason, Replica
from earmark.planner.disruption.candidates import Candidate, Candidates
from earmark.planner.disruption.simulate import SLACK, Simulator, Trial
from earmark.planner.disruption.vacating import Rental, Vacating, first_vacated
from earmark.planner.state.node import NodePhase

_ROOM_TRIALS = 64
_REPACK_TRIALS = 3
_REPACK_NODES, _REPACK_REPLICAS = 12, 64


class Consolidation:
    """One round of the search. In a what-if its moves end at once, so another round may find more."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._state, self._budgets = simulator, simulator.state, simulator.budgets
        simulator.count_under_way()
        self._candidates = Candidates(simulator)
        self._has_moved = False

    def fill(self) -> bool:
        """Move replicas only onto what is paid for. Returns whether anything moved."""
        self._empty_single_nodes(ceiling=0)
        return self._has_moved

    def run(self) -> bool:
        """Try every kind of move, beginning with those that rent nothing. Returns whether anything moved."""
        self.fill()
        self._make_room()
        self._repack()
        self._empty_single_nodes(ceiling=math.inf)
        self._vacate()
        return self._has_moved

    def _empty_single_nodes(self, ceiling: float) -> None:
        """Empty one rented node after another, onto room that costs no more than the ceiling for each replica."""
        failed: set[object] = set()
        for candidate in self._candidates.ranked():
            if self._simulator.must_stop_searching():
                return
            kind = self._candidates.kind_of(candidate)
            if kind in failed or not self._budgets.has_room(Replica, len(candidate.replicas)):
                continue
            is_promising = self._candidates.could_be_free(candidate) or (ceiling and candidate.waste > SLACK)
            if not (is_promising and self._move(candidate.replicas, ceiling)):
                failed.add(kind)

    def _move(self, replicas: list[Replica], ceiling: float | None) -> bool:
        """Start moving the replicas if that saves enough and the budgets allow it. Returns whether it did."""
        mark = self._state.mark()
        trial = self._simulate(replicas, ceiling)
        if trial and self._simulator.is_worth(trial) and self._budgets.allows(trial.disruption):
            self._start(trial)
            return True
        self._state.undo(mark)
        return False

    def _make_room(self) -> None:
        """Have work that is cheap to rent for give up its reserved devices to work that is dear."""
        trials, failed = 0, set[object]()
        for candidate in self._candidates.ranked():
            if self._budgets.is_making_room or self._simulator.must_stop_searching():
                return
            if (kind := self._candidates.kind_of(candidate)) in failed:
                continue
            for in_the_way in self._candidates.in_the_way_of(candidate):
                if (trials := trials + 1) > _ROOM_TRIALS:
                    return
                if self._swap(in_the_way, candidate.replicas):
                    break
            else:
                failed.add(kind)

    def _swap(self, in_the_way: list[Replica], dearer: list[Replica]) -> bool:
        """Start the first half of a swap if both halves together save enough. The second is then a plain saving."""
        mark = self._state.mark()
        if (first := self._step_aside(in_the_way, dearer, ceiling=math.inf)) is not None:
            halfway = self._preview_end(first)
            second = self._simulate(dearer, math.inf)
            both = second._replace(saving=first.saving + second.saving) if second else None
            if both and self._simulator.is_worth(both) and self._budgets.pod_budgets_allow(both.disruption):
                self._state.undo(halfway)
                if self._start(first):
                    self._move(dearer, math.inf)
                self._candidates.pin(dearer)
                return True
        self._state.undo(mark)
        return False

    def _step_aside(self, in_the_way: list[Replica], waiting: list[Replica], ceiling: float) -> Trial | None:
        """Try moving replicas to nodes that hold neither them nor the replicas `waiting` for their room."""
        if not self._budgets.has_room(Replica, len(in_the_way)):
            return None
        closed = sorted(self._state.nodes_of([*in_the_way, *waiting]), key=lambda node: node.name)
        for node in closed:
            self._state.set_phase(node, NodePhase.CLOSED)
        trial = self._simulate(in_the_way, ceiling, "MakingRoom")
        if not (trial and self._budgets.allows(trial.disruption)):
            return None
        trial.disruption.nodes += closed
        return trial

    def _preview_end(self, trial: Trial) -> int:
        """Put the state as it will be once a trial's move is over, and return the mark from before that."""
        mark = self._state.mark()
        self._simulator.reopen(trial.disruption.nodes)
        for replica in trial.disruption.replicas:
            self._state.remove_replica(replica)
        return mark

    def _vacate(self) -> None:
        """Have ordinary pods that are cheap to rent for give their reserved nodes up to replicas that are dear."""

        def attempt(vacating: Vacating) -> Trial | None:
            return (
                None
                if self._simulator.must_stop_searching()
                else vacating.for_rentals(self._rentals(vacating.offerings))
            )

        for scheduler in self._simulator.schedulers.values():
            while scheduler.is_managed and (trial := first_vacated(self._simulator, scheduler.nodes, attempt)):
                self._start(trial)

    def _rentals(self, offerings: int) -> Iterator[Rental]:
        """Yield the candidates of which some replica may use these offerings. A gang is yielded once."""
        simulator, seen = self._simulator, set[Replica]()
        for candidate in self._candidates.ranked():
            deployments = (simulator.deployments[replica.deployment_key] for replica in candidate.replicas)
            is_allowed = any(mask & offerings for deployment in deployments for mask in simulator.masks(deployment))
            if is_allowed and not seen.issuperset(candidate.replicas):
                seen.update(candidate.replicas)
                yield Rental(self._candidates.emptied_by(candidate.replicas), candidate.replicas, offerings)

    def _repack(self) -> None:
        """Empty several wasteful nodes at once, which only the optimiser can judge."""
        if self._simulator.must_stop_searching():
            return
        wasteful = [candidate for candidate in self._candidates.ranked() if candidate.waste > SLACK]
        wasteful.sort(key=lambda candidate: -candidate.waste)
        for _, batch in zip(range(_REPACK_TRIALS), _batches(wasteful), strict=False):
            if not self._budgets.has_room(Replica) or (best := self._saving_from(batch)) is None:
                continue
            for candidate in batch[::-1]:  # Leave out nodes that add nothing to the saving, or that exceed the budget.
                rest = [other for other in batch if other is not candidate]
                is_too_many = len(_replicas_of(batch)) > self._budgets.spare(Replica)
                if rest and (saving := self._saving_from(rest)) is not None and (is_too_many or saving >= best - SLACK):
                    batch, best = rest, saving
            if not self._simulator.must_stop_searching() and self._budgets.has_room(
                Replica, len(replicas := _replicas_of(batch))
            ):
                self._move(replicas, None)

    def _saving_from(self, batch: list[Candidate]) -> float | None:
        """Return what emptying these nodes would save, or None if that is too little or not allowed."""
        if self._simulator.must_stop_searching():
            return None
        if sum(candidate.waste for candidate in batch) < self._simulator.settings.min_saving:
            return None
        mark = self._state.mark()
        trial = self._simulate(_replicas_of(batch), None)
        self._state.undo(mark)
        is_wanted = trial and self._simulator.is_worth(trial) and self._budgets.pod_budgets_allow(trial.disruption)
        return trial.saving if trial and is_wanted else None

    def _simulate(self, replicas: list[Replica], ceiling: float | None, reason: MoveReason = "Cheaper") -> Trial | None:
        if not all(map(self._candidates.is_movable, replicas)):
            return None
        return self._simulator.simulate(replicas, self._candidates.emptied_by(replicas), reason=reason, ceiling=ceiling)

    def _start(self, trial: Trial) -> bool:
        """Start a move, and return whether it is over already."""
        self._candidates.pin(trial.disruption.replicas)
        self._simulator.limit.count(trial.disruption)
        self._has_moved = True
        return self._simulator.start(trial)


def _replicas_of(candidates: Iterable[Candidate]) -> list[Replica]:
    return list({replica: None for candidate in candidates for replica in candidate.replicas})


def _batches(candidates: list[Candidate]) -> Iterator[list[Candidate]]:
    """Split candidates into runs that are small enough to optimise together."""
    batch: list[Candidate] = []
    for candidate in candidates:
        if batch and (len(batch) == _REPACK_NODES or len(_replicas_of([*batch, candidate])) > _REPACK_REPLICAS):
            yield batch
            batch = []
        batch.append(candidate)
    if batch:
        yield batch
