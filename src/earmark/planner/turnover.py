"""Which replicas come and go, and when. One that must move goes only once its replacement serves."""

import dataclasses
import itertools
from collections import Counter

from earmark.api import labels
from earmark.planner import hard_rules
from earmark.planner.draft import Placed, Want, barred
from earmark.planner.greedy import seat_best
from earmark.planner.ledger import Ledger
from earmark.planner.refusals import Refusal
from earmark.planner.replicas import Move, MoveReason, Replica, Seat
from earmark.planner.settings import Settings
from earmark.planner.standing import Standing, is_movable, release


class Turnover:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger, self._platform, self._settings = ledger, ledger.platform, settings
        self.written: dict[Replica, Standing] = {}
        """New replicas, and those given nodes."""
        self.removed: dict[Replica, Refusal] = {}
        self._next_index: dict[Standing, int] = {}
        self._taken: dict[Standing, set[int | str]] = {}

    def masks(self, standing: Standing, *, running: bool = False) -> tuple[int, ...]:
        demand = standing.demand
        return tuple(
            hard_rules.allowed(self._platform, demand.policy, engine, running=running) & self._ledger.open
            for engine in demand.engines
        )

    def want(self, standing: Standing) -> Want | None:
        if standing.missing <= 0 or standing.demand.problem:
            return None
        return Want(standing.demand, standing.missing, self.masks(standing), standing.clusters)

    def add(self, standing: Standing, cluster: str, seats: tuple[Seat, ...]) -> Replica:
        demand = standing.demand
        if standing not in self._taken:
            self._taken[standing] = {mark for each in standing.existing for mark in (each.index, each.name)}
            self._taken[standing] |= {each.move.replaces for each in standing.existing if each.move}
        for index in itertools.count(self._next_index.get(standing, 0)):
            name = labels.replica_name(demand.key[1], cluster, index)
            if index not in self._taken[standing] and name not in self._taken[standing]:
                break
        self._next_index[standing] = index + 1
        self._taken[standing].add(name)
        replica = Replica(
            *demand.key, name, index, cluster, demand.revision, demand.engines, seats, demand.policy.tolerations
        )
        standing.staying.append(replica)
        self.written[replica] = standing
        return replica

    def replace(self, standing: Standing, old: Replica, placed: Placed, reason: MoveReason) -> Replica:
        """Begins a move by choice. In a what-if it also ends it, and the caller releases the old seats."""
        new = self.add(standing, placed.cluster, placed.seats)
        new.move = Move(old.name, reason)
        standing.begin_move(old, new)
        if self._platform.what_if:
            new.move = None
            self._remove(standing, old)
        return new

    def _remove(self, standing: Standing, replica: Replica) -> None:
        why = standing.leaving.pop(
            replica, Refusal("older template" if replica in standing.outdated else "scaled down")
        )
        for members in (standing.staying, standing.outdated):
            if replica in members:
                members.remove(replica)
        standing.replacements.pop(replica, None)
        if self.written.pop(replica, None) is None or replica.name in {each.name for each in standing.existing}:
            self.removed[replica] = why

    def _is_ready(self, replica: Replica) -> bool:
        return replica.ready or self._platform.what_if

    def reseat(self, standing: Standing) -> None:
        """Give nodes to replicas that have none, where they are. One that cannot stay there is placed afresh."""
        self.removed |= dict.fromkeys(standing.lost, Refusal("withdrawn before it served"))
        demand = standing.demand
        for replica in standing.unseated:
            if demand.problem:
                standing.staying.append(dataclasses.replace(replica, seats=(), engines=()))
                continue
            found = None
            if replica.revision in (demand.revision, None) and len(replica.seats) == len(demand.engines):
                pools = [self._platform.pools.get((replica.cluster, seat.pool)) for seat in replica.seats]
                in_pool = [self._platform.by_pool.get(pool, 0) if pool else 0 for pool in pools]
                masks = [a & b for a, b in zip(in_pool, self.masks(standing, running=True), strict=True)]
                groups = {seat.group for seat in replica.seats}
                same = sum(each.bit for each in self._platform.among(sum(set(in_pool))) if each.group_name in groups)
                found = seat_best(self._ledger, demand.engines, [mask & same for mask in masks], {})
                found = found or seat_best(self._ledger, demand.engines, masks, {})
            if found:
                seated = dataclasses.replace(replica, revision=demand.revision, engines=demand.engines, seats=found[2])
                standing.staying.append(seated)
                self.written[seated] = standing
            else:
                self.removed[replica] = Refusal("no room on its pool")
        standing.unseated, standing.lost = [], []

    def retire(self, standing: Standing) -> bool:
        """Remove what the deployment no longer needs. Returns whether anything went."""
        before = len(standing.kept)
        for choose in (self._least_needed, self._first_to_go):
            while victim := choose(standing):
                if self._is_ready(victim) and self._serving(standing) <= standing.demand.replicas:
                    break
                self._remove(standing, victim)
                release(self._ledger, victim)
        return len(standing.kept) != before

    def _serving(self, standing: Standing) -> int:
        return sum(map(self._is_ready, standing.kept))

    def _first_to_go(self, standing: Standing) -> Replica | None:
        """Of those that are being replaced."""
        if len(standing.kept) <= standing.demand.replicas:
            return None
        clusters, old = Counter(each.cluster for each in standing.kept), [*standing.leaving, *standing.outdated]
        waiting = {
            each
            for each, new in standing.replacements.items()
            if new in standing.staying and self._is_ready(each) and not (self._is_ready(new) and each.may_be_disrupted)
        }
        return min(
            (each for each in old if each not in waiting),
            key=lambda each: (self._is_ready(each), each in standing.outdated, -clusters[each.cluster]),
            default=None,
        )

    def _least_needed(self, standing: Standing) -> Replica | None:
        if len(standing.staying) <= standing.demand.replicas:
            return None
        clusters = Counter(each.cluster for each in standing.staying)
        spare_clusters = len(clusters) > standing.demand.min_clusters
        none_to_spare = self._serving(standing) <= standing.demand.replicas

        def rank(replica: Replica) -> tuple[object, ...]:
            dispensable = spare_clusters or clusters[replica.cluster] > 1
            harmless = none_to_spare and not self._is_ready(replica)
            order = not replica.ready, clusters[replica.cluster], replica.index
            return dispensable, harmless, *self._expense(replica), *order

        return max((each for each in standing.staying if each.readable), key=rank, default=None)

    def _expense(self, replica: Replica) -> tuple[float, float]:
        """Its share of what its nodes cost, and its share of what runs on them."""
        cost = occupancy = 0.0
        for seat, engine in zip(replica.seats, replica.engines, strict=True):
            if (group := self._ledger.groups.get(seat.group or "")) and (offering := group.offering):
                rented = self._ledger.pool_nodes[offering.pool] > offering.pool.minimum
                for node, need in zip(seat.nodes, group.machine.needs(engine) * engine.copies, strict=False):
                    share = need[0] / max(1, group.machine.capacity[0] - group.free.get(node, (0,))[0])
                    cost, occupancy = cost + share * group.cost * rented * group.is_rented(node), occupancy + share
        return round(cost, 6), occupancy

    def roll(self, standing: Standing) -> bool:
        """Replace one more replica of an older template, beside it if there is room. Returns whether it did.

        Without spare capacity the new replica takes the old one's place, as it does for one that must move.
        """
        demand, ledger = standing.demand, self._ledger
        stuck = [each for each in standing.leaving if each not in standing.replacements] if standing.missing > 0 else []
        if demand.problem or not (standing.outdated or stuck) or len(standing.staying) >= demand.replicas:
            return False
        starting = sum(not self._is_ready(each) and is_movable(ledger, each) for each in standing.staying)
        extra = len(standing.staying) + len(standing.outdated) - demand.replicas
        candidates = sorted([*standing.outdated, *stuck], key=self._is_ready)
        if standing.outdated and self._is_ready(candidates[0]) and extra >= 0:
            if max(starting, extra) >= self._settings.at_once(demand.replicas):
                return False
            if found := self._seat_instead_of(standing, standing.outdated[: extra + 1]):
                self.add(standing, *found)
                return True
        tried = set()
        for old in candidates:
            home = tuple(seat.group for seat in old.seats)
            if home in tried or (self._is_ready(old) and (starting or extra > 0)):
                continue
            tried.add(home)
            mark = ledger.mark()
            release(ledger, old)
            if found := self._seat_instead_of(standing, [old] if old in standing.outdated else []):
                self._remove(standing, old)
                new = self.add(standing, *found)
                new.move = Move(old.name, "NoSpareCapacity") if old.ready and not self._platform.what_if else None
                return True
            ledger.undo(mark)
        return False

    def _seat_instead_of(self, standing: Standing, old: list[Replica]) -> tuple[str, tuple[Seat, ...]] | None:
        clusters = standing.clusters - Counter(each.cluster for each in old)
        masks = [mask & ~barred(self._ledger, standing.demand, clusters) for mask in self.masks(standing)]
        found = seat_best(self._ledger, standing.demand.engines, masks, clusters)
        return found[1:] if found else None
