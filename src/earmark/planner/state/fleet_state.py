"""Who holds what. Every limit on the number of nodes is enforced here, and any change can be undone."""

import math
from collections import Counter
from collections.abc import Iterator
from operator import add, sub

from earmark.planner.demand.replicas import Assignment
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.refusals import Refusal, plural
from earmark.planner.state.group import Group, NodePhase
from earmark.planner.supply.machines import Amounts, holds
from earmark.planner.supply.offerings import GROUP_QUOTAS, Offering, Pool
from earmark.planner.supply.supply import Supply

Change = tuple[Group, str, Amounts | NodePhase | None]


class FleetState:
    def __init__(
        self,
        supply: Supply,
        groups: dict[str, Group],
        ceilings: dict[str, float],
        closed: list[tuple[int, Refusal]],
    ) -> None:
        self.supply, self.groups, self.ceilings = supply, groups, ceilings
        self._closed = closed
        self.open = supply.everything
        """Offerings that take new work."""
        for mask, _ in closed:
            self.open &= ~mask
        self._by_offering = {group.offering: group for group in groups.values() if group.offering}
        self._backed_off = sum(offering.bit for offering, group in self._by_offering.items() if group.backed_off)
        self.pool_nodes: Counter[Pool] = Counter()
        self.reserved_nodes: Counter[str] = Counter()
        self._group_counts: Counter[str] = Counter()
        self._quotas = {
            name: GROUP_QUOTAS.get(each.spec.cluster.source, math.inf) for name, each in supply.clusters.items()
        }
        self._full_pools = self._full_reservations = self._capped_clusters = 0
        self.occupied = self.below_minimum = self.warm = 0
        """Offerings that have nodes; whose pool owes nodes; that had nodes when the plan began."""
        self.withheld = 0
        """Offerings that the current attempt does without."""
        self._by_most_free: dict[int, int] = {}
        self._journal: list[Change] = []
        self.cost = 0.0

    def start(self) -> None:
        """Call once the groups hold what is running."""
        for pool in self.supply.by_pool:
            self._count_in_pool(pool, 0)
        for reservation_id in self.ceilings:
            self._count_in_reservation(reservation_id, 0)
        for group in self.groups.values():
            if group.free:
                group.index_rooms()
                self._count(group, len(group.free))
                self._count_as_kept(group, len(group.free))
                self._index(group, 0)
        self.warm = self.occupied

    def group(self, offering: Offering) -> Group:
        if (group := self._by_offering.get(offering)) is None:
            group = self._by_offering[offering] = Group(offering.group_name, offering.machine, offering, None)
            self.groups[group.name] = group
        return group

    @property
    def growable(self) -> int:
        full = self._full_pools | self._full_reservations | (self._capped_clusters & ~self.occupied)
        return self.open & ~(full | self.withheld | self._backed_off)

    @property
    def clusters_at_quota(self) -> set[str]:
        capped = self._capped_clusters
        return {name for name, mask in self.supply.by_cluster.items() if mask & capped} if capped else set()

    def with_room(self, devices: int) -> int:
        mask = 0
        for most_free, offerings in self._by_most_free.items():
            if most_free >= devices:
                mask |= offerings
        return mask & self.open

    def pool_headroom(self, pool: Pool) -> int:
        return max(0, pool.maximum - self.pool_nodes[pool])

    def slots(self, reservation_id: str | None) -> float:
        if reservation_id is None:
            return math.inf
        return max(0, self.ceilings[reservation_id] - self.reserved_nodes[reservation_id])

    def headroom(self, offering: Offering) -> int:
        if not offering.bit & self.growable:
            return 0
        return int(min(self.pool_headroom(offering.pool), self.slots(offering.reservation_id)))

    def spare_groups(self, cluster: str) -> float:
        return self._quotas.get(cluster, math.inf) - self._group_counts[cluster]

    def closures(self) -> Iterator[tuple[int, Refusal]]:
        return iter(self._closed)

    def why_no_room(self, offering: Offering, nodes: int) -> Refusal:
        """What stops the offering from growing by this many nodes."""
        pool, reservation = offering.pool, offering.reservation
        if backed_off := self.group(offering).backed_off:
            return backed_off
        if reservation and (slots := self.slots(offering.reservation_id)) < nodes:
            total = reservation.status.total or self.ceilings[reservation.place]
            detail = f"{reservation.name} has {slots:.0f} of {total:.0f} nodes free, {nodes - slots:.0f} short"
            return Refusal("reservation full", detail)
        if (headroom := self.pool_headroom(pool)) < nodes:
            field = "nodeCount" if pool.spec.max_node_count is None else "maxNodeCount"
            return Refusal(
                "pool full", f"{pool.name} has {field} {pool.maximum}, {plural(nodes - headroom, 'node')} short"
            )
        quota = f"cluster {offering.cluster} may have {self._quotas[offering.cluster]}, 1 short"
        return Refusal("node group quota reached", quota)

    def assign(self, offering: Offering, engine: EngineShape, may_add: float = math.inf) -> Assignment | None:
        """Place every pod of an engine, or none. The pods of one copy that claim devices get a node each."""
        group, mark = self.group(offering), len(self._journal)
        needs = group.machine.needs(engine)
        order = sorted(range(len(needs)), key=needs.__getitem__, reverse=True) if len(needs) > 1 else (0,)
        nodes: list[str] = []
        for _ in range(engine.copies):
            chosen = [""] * len(needs)
            for position in order:
                need = needs[position]
                beside = (each for each in chosen if each and holds(group.free[each], need))
                node = (need[0] == 0 and next(beside, None)) or group.tightest(need, chosen)
                if node is None:
                    if may_add < 1 or not offering.bit & self.growable:
                        self.undo(mark)
                        return None
                    node, may_add = group.next_name(), may_add - 1
                self._change(group, node, tuple(map(sub, group.free.get(node, group.machine.capacity), need)))
                chosen[position] = node
            nodes += chosen
        return Assignment(offering.pool.spec.name, group.name, tuple(nodes))

    def release(self, assignment: Assignment, engine: EngineShape) -> None:
        if (group := self.groups.get(assignment.group or "")) is None:
            return
        for node, need in zip(assignment.nodes, group.machine.needs(engine) * engine.copies, strict=False):
            if node in group.free:
                self._change(group, node, tuple(map(add, group.free[node], need)))
                self._remove_if_idle(group, node)

    def adjust(self, group: Group, node: str, by: Amounts) -> None:
        """Changes what is free on a node, which is added if it is new."""
        self._change(group, node, tuple(map(add, group.free.get(node, group.machine.capacity), by)))

    def drop(self, group: Group, node: str) -> None:
        self._change(group, node, None)

    def remove_idle_nodes(self) -> None:
        for group in self.groups.values():
            if group.machine.capacity in group.free.values():
                for node in sorted(group.free, key=lambda name: (len(name), name), reverse=True):
                    self._remove_if_idle(group, node)

    def _remove_if_idle(self, group: Group, node: str) -> None:
        if group.frozen or group.free[node] != group.machine.capacity:
            return
        # A pool that can fall back makes up its minimum last. One that cannot must hold on to its slots.
        going = group.draining or group.lapsed or group.doors.get(node)
        pool = group.offering.pool if group.offering and not going else None
        if not (pool and pool.reserved_only and self.pool_nodes[pool] <= pool.minimum):
            self._change(group, node, None)

    def keep_minimums(self, *, reserved_only: bool = False) -> None:
        """Add idle nodes to pools below their minimum: the cheapest, and of those the ones already running."""
        if not self.below_minimum & self.growable:
            return
        pools = [pool for pool, mask in self.supply.by_pool.items() if mask & self.below_minimum]
        pools = [pool for pool in pools if pool.reserved_only or not reserved_only]
        for group in [group for group in self._by_offering.values() if group.stored and group.reservation_id]:
            if (offering := group.offering) and offering.pool in pools:
                for node in group.stored.spec.nodes if group.stored else ():
                    if node not in group.free and offering.bit & self.below_minimum & self.growable:
                        self._change(group, node, group.machine.capacity)
        for pool in pools:
            while options := self.supply.by_pool[pool] & self.below_minimum & self.growable:
                group = self.group(min(self.supply.among(options), key=self._filler_rank))
                self._change(group, group.next_name(), group.machine.capacity)

    def _filler_rank(self, offering: Offering) -> tuple[float, bool, bool]:
        group = self.group(offering)
        running = group.stored is not None and len(group.free) < len(group.stored.spec.nodes)
        return offering.cost, not running, not offering.bit & self.occupied

    def final_cost(self) -> float:
        """With the idle nodes that pools below their minimum will add."""
        mark = self.mark()
        self.keep_minimums()
        cost = self.cost
        self.undo(mark)
        return cost

    def set_door(self, group: Group, node: str, door: NodePhase) -> None:
        self._change(group, node, door)

    def mark(self) -> int:
        return len(self._journal)

    def undo(self, mark: int) -> list[Change]:
        """Returns what `redo` needs to bring the changes back."""
        undone = []
        while len(self._journal) > mark:
            group, node, before = self._journal.pop()
            undone.append(_as_it_is(group, node, before))
            self._set(group, node, before)
        return undone[::-1]

    def redo(self, changes: list[Change]) -> None:
        for change in changes:
            self._change(*change)

    def _change(self, group: Group, node: str, value: Amounts | NodePhase | None) -> None:
        self._journal.append(_as_it_is(group, node, value))
        self._set(group, node, value)

    def _set(self, group: Group, node: str, value: Amounts | NodePhase | None) -> None:
        nodes, most_free, leaving = len(group.free), group.most_free, group.doors.get(node) is NodePhase.LEAVING
        if isinstance(value, NodePhase):
            group.set_door(node, value)
            self._count_as_kept(group, leaving - (value is NodePhase.LEAVING))
        else:
            group.set(node, value)
            if added := len(group.free) - nodes:
                self._count(group, added)
                self._count_as_kept(group, 0 if leaving else added)
        self._index(group, most_free)

    def _index(self, group: Group, before: int) -> None:
        if group.offering and (after := group.most_free) != before:
            if before:
                self._by_most_free[before] &= ~group.offering.bit
            if after:
                self._by_most_free[after] = self._by_most_free.get(after, 0) | group.offering.bit

    def _count(self, group: Group, added: int) -> None:
        offering = group.offering
        if group.reservation_id:
            self._count_in_reservation(group.reservation_id, added)
        if len(group.free) in (0, added):
            self._group_counts[group.cluster] += 1 if group.free else -1
            self.occupied ^= offering.bit if offering else 0
            mask = self.supply.by_cluster.get(group.cluster, 0)
            self._capped_clusters = _switched(self._capped_clusters, mask, self.spare_groups(group.cluster) <= 0)

    def _count_as_kept(self, group: Group, added: int) -> None:
        self.cost += group.cost * added
        # Nodes that are on their way out do not count, or a full pool could never replace them.
        if added and group.offering and not group.draining:
            self._count_in_pool(group.offering.pool, added)

    def _count_in_pool(self, pool: Pool, added: int) -> None:
        nodes = self.pool_nodes[pool] = self.pool_nodes[pool] + added
        mask = self.supply.by_pool[pool]
        self._full_pools = _switched(self._full_pools, mask, nodes >= pool.maximum)
        if pool.minimum:
            self.below_minimum = _switched(self.below_minimum, mask, nodes < pool.minimum)

    def _count_in_reservation(self, reservation_id: str, added: int) -> None:
        self.reserved_nodes[reservation_id] += added
        if mask := self.supply.by_reservation.get(reservation_id):
            self._full_reservations = _switched(self._full_reservations, mask, self.slots(reservation_id) < 1)


def _as_it_is(group: Group, node: str, like: Amounts | NodePhase | None) -> Change:
    return group, node, group.doors.get(node, NodePhase.OPEN) if isinstance(like, NodePhase) else group.free.get(node)


def _switched(masks: int, mask: int, on: bool) -> int:
    return masks | mask if on else masks & ~mask
