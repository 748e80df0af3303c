"""Which replicas come and go, and when. One that must move goes only once its replacement serves."""

import dataclasses
import itertools
from collections import Counter

from earmark.api import labels
from earmark.planner import hard_rules
from earmark.planner.draft import Want, barred
from earmark.planner.greedy import seat_best
from earmark.planner.ledger import Ledger
from earmark.planner.replicas import Replica, Seat
from earmark.planner.standing import Standing, is_movable, release


class Turnover:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._platform = ledger, ledger.platform
        self.written: dict[Replica, Standing] = {}
        """New replicas, and those given nodes."""
        self.removed: list[Replica] = []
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

    def add(self, standing: Standing, cluster: str, seats: tuple[Seat, ...]) -> None:
        demand = standing.demand
        if standing not in self._taken:
            self._taken[standing] = {mark for each in standing.existing for mark in (each.index, each.name)}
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

    def _remove(self, standing: Standing, replica: Replica) -> None:
        for members in (standing.staying, standing.outdated):
            if replica in members:
                members.remove(replica)
        standing.leaving.pop(replica, None)
        if self.written.pop(replica, None) is None or replica.name in {each.name for each in standing.existing}:
            self.removed.append(replica)

    def _is_ready(self, replica: Replica) -> bool:
        return replica.ready or self._platform.what_if

    def reseat(self, standing: Standing) -> None:
        """Give nodes to replicas that have none, where they are. One that cannot stay there is placed afresh."""
        self.removed += standing.lost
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
                self.removed.append(replica)
        standing.unseated, standing.lost = [], []

    def retire(self, standing: Standing) -> bool:
        """Remove what the deployment no longer needs. Returns whether anything went."""
        desired, before = standing.demand.replicas, len(standing.kept)
        while len(standing.staying) > desired and (victim := self._least_needed(standing)):
            self._remove(standing, victim)
            release(self._ledger, victim)
        while len(standing.kept) > desired and (old := [*standing.leaving, *standing.outdated]):
            clusters = Counter(each.cluster for each in standing.kept)
            victim = min(
                old, key=lambda each: (self._is_ready(each), each in standing.outdated, -clusters[each.cluster])
            )
            if self._is_ready(victim) and sum(map(self._is_ready, standing.kept)) <= desired:
                break
            self._remove(standing, victim)
            release(self._ledger, victim)
        return len(standing.kept) != before

    def _least_needed(self, standing: Standing) -> Replica | None:
        clusters = Counter(each.cluster for each in standing.staying)
        spare_clusters = len(clusters) > standing.demand.min_clusters

        def rank(replica: Replica) -> tuple[object, ...]:
            dispensable = spare_clusters or clusters[replica.cluster] > 1
            return dispensable, *self._expense(replica), not replica.ready, clusters[replica.cluster], replica.index

        return max((each for each in standing.staying if each.readable), key=rank, default=None)

    def _expense(self, replica: Replica) -> tuple[float, float]:
        """Its share of what its nodes cost, and its share of what runs on them."""
        cost = occupancy = 0.0
        for seat, engine in zip(replica.seats, replica.engines, strict=True):
            if (group := self._ledger.groups.get(seat.group or "")) and (offering := group.offering):
                rented = self._ledger.pool_nodes[offering.pool] > offering.pool.minimum
                for node, need in zip(seat.nodes, group.machine.needs(engine) * engine.copies, strict=False):
                    share = need[0] / max(1, group.machine.capacity[0] - group.free.get(node, (0,))[0])
                    cost, occupancy = cost + share * offering.cost * rented, occupancy + share
        return round(cost, 6), occupancy

    def roll(self, standing: Standing) -> bool:
        """Bring one replica up to the current template. Returns whether anything changed.

        The new replica starts beside the old one if there is room that costs no more. Otherwise it takes the old one's
        place, since a replica started on a dearer node would stay there while the reservation sat idle.
        """
        demand, ledger = standing.demand, self._ledger
        if not standing.outdated or demand.problem:
            return False
        old = min(standing.outdated, key=self._is_ready)
        settling = [each for each in standing.staying if not self._is_ready(each) and is_movable(ledger, each)]
        if self._is_ready(old) and (settling or len(standing.staying) + len(standing.outdated) > demand.replicas):
            return False
        clusters = standing.clusters - Counter([old.cluster])
        masks = [mask & ~barred(ledger, demand, clusters) for mask in self.masks(standing)]
        mark = ledger.mark()
        homes = [(ledger.groups[seat.group or ""].offering, len(set(seat.nodes))) for seat in old.seats]
        rent = sum(offering.cost * nodes for offering, nodes in homes if offering)
        beside = self._is_ready(old) and not standing.missing  # Or the new one would only fill the gap.
        if beside and (found := seat_best(ledger, demand.engines, masks, clusters, ceiling=rent)):
            if rent or not found[0].rented:
                self.add(standing, found[1], found[2])
                return True
            ledger.undo(mark)
        release(ledger, old)
        if found := seat_best(ledger, demand.engines, masks, clusters):
            self._remove(standing, old)
            self.add(standing, found[1], found[2])
            return True
        ledger.undo(mark)
        return False
