"""Moves by choice: onto what is paid for, to empty a rented node or let waiting work in, and onto cheaper nodes.

Every move is tried out in the ledger with the old replicas still in place, since they serve until the new ones do.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from earmark.planner.draft import Draft, Placed, Want
from earmark.planner.greedy import hardest_first, place_one
from earmark.planner.groups import Door
from earmark.planner.ledger import Ledger
from earmark.planner.moves import nodes_of
from earmark.planner.occupancy import Occupancy, Vacancy
from earmark.planner.placing import place
from earmark.planner.replicas import Move, MoveReason, Replica
from earmark.planner.settings import Settings
from earmark.planner.standing import Standing, release
from earmark.planner.turnover import Turnover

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


class Savings:
    """One round. In a what-if a move ends at once, so another round may find more."""

    def __init__(
        self,
        ledger: Ledger,
        turnover: Turnover,
        occupancy: Occupancy,
        settings: Settings,
        now: datetime,
        between_steps: Callable[[], None],
    ) -> None:
        self._ledger, self._turnover, self._occupancy, self._settings = ledger, turnover, occupancy, settings
        self._what_if, self._between_steps = ledger.platform.what_if, between_steps
        moving = {old: new for each in occupancy.standings for old, new in each.replacements.items()}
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
        for vacancy in self._occupancy.vacancies():
            self._between_steps()
            kind = self._occupancy.kind_of(vacancy)
            if kind in failed or not self._within_budget(vacancy.replicas):
                continue
            hopeful = self._occupancy.could_be_free(vacancy) or (ceiling and vacancy.waste > _SLACK)
            if not (hopeful and self._move(vacancy.replicas, ceiling)):
                failed.add(kind)

    def _move(self, replicas: list[Replica], ceiling: float | None) -> bool:
        mark = self._ledger.mark()
        trial = self._try(replicas, ceiling)
        if trial and self._is_worth(trial) and self._allowed(replicas, trial):
            self._begin(replicas, trial, "Cheaper")
            return True
        self._ledger.undo(mark)
        return False

    def _admit_waiting(self) -> None:
        """Work that could run on idle, paid-for devices gives up its place to work that fits nowhere."""
        failed = set[object]()
        for standing in self._occupancy.waiting():
            kind = standing.demand.engines, self._occupancy.masks(standing), standing.demand.min_clusters
            while standing.missing > 0 and kind not in failed and len(failed) < _ROOM_TRIALS and not self._making_room:
                if not any(self._admit(each, standing) for each in self._occupancy.in_the_way_of(standing)):
                    failed.add(kind)

    def _admit(self, blockers: list[Replica], standing: Standing) -> bool:
        """On a live fleet the replica is placed by a later plan, once the blockers have gone."""
        mark, want = self._ledger.mark(), self._turnover.want(standing)
        if want and self._within_budget(blockers) and (aside := self._step_aside(blockers, [], ceiling=0)):
            first, halfway = aside
            if placed := place_one(Draft(self._ledger, [want]), want):
                self._begin_making_room(blockers, first, halfway)
                if self._what_if:
                    self._occupancy.arrive(self._turnover.add(standing, placed.cluster, placed.seats))
                return True
        self._ledger.undo(mark)
        return False

    def _make_room(self) -> None:
        """Work that is cheap to rent for gives up its reserved devices to work that is dear."""
        ledger, trials, failed = self._ledger, 0, set[object]()
        for vacancy in self._occupancy.vacancies():
            if (kind := self._occupancy.kind_of(vacancy)) in failed or self._making_room:
                continue
            failed.add(kind)
            for blockers in self._occupancy.blockers_of(vacancy):
                if (trials := trials + 1) > _ROOM_TRIALS:
                    return
                mark = ledger.mark()
                if self._within_budget(blockers) and self._swap(blockers, vacancy.replicas):
                    failed.remove(kind)
                    break
                ledger.undo(mark)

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
            self._occupancy.pin(heirs)
        return True

    def _step_aside(self, blockers: list[Replica], heirs: list[Replica], ceiling: float) -> tuple[_Trial, int] | None:
        """Seats the blockers' replacements on other nodes, then frees their places. The mark lies between the two."""
        ledger, groups = self._ledger, self._occupancy.groups
        shut = sorted(nodes_of([*blockers, *heirs]))
        for node in shut:
            ledger.set_door(groups[node], node, Door.SHUT)
        trial = self._try(blockers, ceiling)
        if not (trial and self._allowed(blockers, trial)):
            return None
        halfway = ledger.mark()
        for node in shut:
            if groups[node].doors[node] is Door.SHUT:
                ledger.set_door(groups[node], node, Door.OPEN)
        for each in blockers:
            release(ledger, each)
        return trial, halfway

    def _begin_making_room(self, blockers: list[Replica], trial: _Trial, halfway: int) -> None:
        if not self._what_if:
            self._ledger.undo(halfway)
            self._making_room = True
        self._begin(blockers, trial, "MakingRoom", released=True)

    def _repack(self) -> None:
        """Several nodes at once, which only the optimiser can judge."""
        wasteful = sorted((each for each in self._occupancy.vacancies() if each.waste > _SLACK), key=lambda v: -v.waste)
        for _, chunk in zip(range(_REPACK_TRIALS), _chunks(wasteful), strict=False):
            if not self._within_budget([]) or (best := self._saving(chunk)) is None:
                continue
            for vacancy in chunk[::-1]:  # Leave out the nodes that add nothing to the saving.
                rest = [each for each in chunk if each is not vacancy]
                too_many = not self._what_if and len(_replicas_of(chunk)) > self._spare_moves
                if rest and (saving := self._saving(rest)) is not None and (too_many or saving >= best - _SLACK):
                    chunk, best = rest, saving
            if self._within_budget(replicas := _replicas_of(chunk)):
                self._move(replicas, None)

    def _saving(self, chunk: list[Vacancy]) -> float | None:
        replicas, mark = _replicas_of(chunk), self._ledger.mark()
        trial = self._try(replicas, None) if sum(each.waste for each in chunk) >= self._settings.min_saving else None
        self._ledger.undo(mark)
        return trial.saving if trial and self._is_worth(trial) and self._allowed(replicas, trial) else None

    def _try(self, replicas: list[Replica], ceiling: float | None) -> _Trial | None:
        """Seats their replacements: by the optimiser, or one by one at no more than the ceiling each."""
        self._between_steps()
        ledger, occupancy = self._ledger, self._occupancy
        if not all(map(occupancy.is_movable, replicas)):
            return None
        before, emptied = ledger.final_cost(), occupancy.emptied_by(replicas)
        freed = sum(occupancy.groups[node].cost for node in emptied)
        for node in emptied:
            ledger.set_door(occupancy.groups[node], node, Door.LEAVING)
        wants = [
            Want(
                standing.demand,
                len(own),
                occupancy.masks(standing),
                standing.clusters - Counter(r.cluster for r in own),
            )
            for standing, own in self._by_standing(replicas).items()
        ]
        placed = place(ledger, wants) if ceiling is None else list(_one_by_one(ledger, wants, ceiling))
        saving = before - ledger.final_cost()
        # Against a price that nobody has stated, only a move that adds nothing is known to save.
        unpriced = any(not occupancy.groups[node].is_priced for node in emptied)
        if len(placed) < len(replicas) or (unpriced and saving < freed - _SLACK):
            return None
        return _Trial(placed, saving, freed)

    def _by_standing(self, replicas: Iterable[Replica]) -> dict[Standing, list[Replica]]:
        found: dict[Standing, list[Replica]] = {}
        for each in replicas:
            found.setdefault(self._occupancy.movable[each], []).append(each)
        return found

    def _is_worth(self, trial: _Trial) -> bool:
        return trial.saving + _SLACK >= max(self._settings.min_saving, _LEAST_SHARE_SAVED * trial.freed, 10 * _SLACK)

    @property
    def _spare_moves(self) -> int:
        return self._settings.at_once(self._occupancy.replicas) - len(self._moving)

    def _within_budget(self, replicas: list[Replica]) -> bool:
        """A node's replicas move together or for nothing, so one move may be larger than the whole budget."""
        return self._what_if or not self._moving or max(1, len(replicas)) <= self._spare_moves

    def _pairs(self, replicas: list[Replica], trial: _Trial) -> Iterator[tuple[Standing, Replica, Placed]]:
        for standing, own in self._by_standing(replicas).items():
            new = (each for each in trial.placed if each.want.demand is standing.demand)
            own.sort(key=lambda each: each.cluster)
            for old, placed in zip(own, sorted(new, key=lambda each: each.cluster), strict=True):
                yield standing, old, placed

    def _allowed(self, replicas: list[Replica], trial: _Trial) -> bool:
        """By PodDisruptionBudgets. A replacement on the same cluster is counted by the same budget."""
        lost = self._disrupted.copy()
        for _, old, placed in self._pairs(replicas, trial):
            lost.update(name for name, _ in old.budgets if old.cluster != placed.cluster)
        return all(lost[name] <= allowed for each in replicas for name, allowed in each.budgets)

    def _begin(self, replicas: list[Replica], trial: _Trial, why: MoveReason, *, released: bool = False) -> None:
        for standing, old, placed in list(self._pairs(replicas, trial)):
            new = self._turnover.replace(standing, old, placed, why)
            self._occupancy.arrive(new)
            self._moving.append(old)
            self._disrupted.update(name for name, _ in old.budgets if old.cluster != new.cluster)
            if self._what_if:
                self._occupancy.depart(old)
                if not released:
                    release(self._ledger, old)
        self._occupancy.pin(replicas)
        self._moved = True


def _one_by_one(ledger: Ledger, wants: list[Want], ceiling: float) -> Iterator[Placed]:
    draft = Draft(ledger, wants)
    for want in hardest_first(wants):
        for _ in range(want.replicas):
            if (placed := place_one(draft, want, ceiling=ceiling)) is None:
                return
            yield placed


def _replicas_of(vacancies: Iterable[Vacancy]) -> list[Replica]:
    return list({replica: None for each in vacancies for replica in each.replicas})


def _chunks(vacancies: list[Vacancy]) -> Iterator[list[Vacancy]]:
    chunk: list[Vacancy] = []
    for each in vacancies:
        if chunk and (len(chunk) == _REPACK_NODES or len(_replicas_of([*chunk, each])) > _REPACK_REPLICAS):
            yield chunk
            chunk = []
        chunk.append(each)
    if chunk:
        yield chunk
