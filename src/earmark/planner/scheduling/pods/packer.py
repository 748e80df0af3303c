"""Finds nodes for pods of one priority: room that exists, slots that are paid for, and then the cheapest new nodes."""

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import partial

from earmark.api import labels
from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.pod_needs import PodNeeds, TopologyConstraint
from earmark.planner.scheduling.pods.filling import Filler, Host, Kind, Load
from earmark.planner.scheduling.pods.offering_index import OfferingIndex
from earmark.planner.scheduling.pods.topology import SelectorIndex, Zones
from earmark.planner.state.group import Group
from earmark.planner.state.lodging import Lodging
from earmark.planner.supply.machines import PODS, demand_of
from earmark.planner.supply.offerings import Offering
from earmark.planner.supply.sites import Sites

_FEW_PODS = 300
_SHORTLIST, _LONG_SHORTLIST = 2, 8
_FEW_GROUPS = 8
"""With so few left of the cluster's quota, groups that exist are preferred at any price."""


def offering_index_for(lodging: Lodging, needs: list[PodNeeds]) -> OfferingIndex:
    others = {name for each in needs for name in demand_of(each.shape)} - {PODS, "cpu", "memory"}
    key, supply = (lodging.cluster, (PODS, "cpu", "memory", *sorted(others))), lodging.state.supply
    if key not in supply.pod_indexes:
        supply.pod_indexes[key] = OfferingIndex(supply, *key)
    return supply.pod_indexes[key]  # type: ignore[no-any-return]


class Packer:
    def __init__(self, lodging: Lodging, pods: list[Pod], nodes: list[tuple[Group, str]]) -> None:
        self._lodging, self._state, self._supply, self._nodes = (
            lodging,
            lodging.state,
            lodging.state.supply,
            nodes,
        )
        alike: dict[PodNeeds, list[Pod]] = {}
        for pod in pods:
            alike.setdefault(pod.needs, []).append(pod)
        self._offering_index, self._selectors = (
            offering_index_for(lodging, list(alike)),
            SelectorIndex(lodging.everyone, alike),
        )
        self._reserved = self._supply.by_capacity_type.get("reserved", 0)
        self._sites = Sites({1 << bit: lodging.traits(*each) for bit, each in enumerate(nodes)})
        self.no_zone: list[Pod] = []
        """Pods that anti-affinity or spread leaves no zone for."""
        kinds = [self._kind(needs, alike[needs][::-1]) for needs in sorted(alike, key=lambda each: each.order)]
        if labels.ZONE in self._selectors.keys:
            kinds = list(self._by_zone(sorted(kinds, key=self._rank)))
        self._filler = Filler(sorted(kinds, key=self._rank))
        self._by_offerings = self._grouped("offerings")
        self._welcome: dict[Offering, int] = {}
        self._lists: dict[object, tuple[int, list[Offering]]] = {}
        self._left = {mask: [0] * len(self._offering_index.dimensions) for mask in self._by_offerings}
        for kind in kinds:
            self._count(kind, len(kind.pods))
        self._few = len(pods) <= _FEW_PODS

    def _count(self, kind: Kind, pods: int) -> None:
        self._left[kind.offerings] = [a + pods * b for a, b in zip(self._left[kind.offerings], kind.size, strict=True)]

    def _grouped(self, field: str) -> dict[int, int]:
        grouped: dict[int, int] = {}
        for kind in self._filler.kinds:
            grouped[getattr(kind, field)] = grouped.get(getattr(kind, field), 0) | kind.bit
        return grouped

    def _kind(self, needs: PodNeeds, pods: list[Pod]) -> Kind:
        size, offerings = self._offering_index.size_of(needs), self._offering_index.allowed(needs)
        for name, _ in needs.shape.resources:
            offerings &= self._lodging.unadvertised.get(name, -1)
        nodes = self._sites.allowed(needs.rules)
        if needs.shape.requests:
            nodes &= sum(1 << bit for bit, (g, _) in enumerate(self._nodes) if g.machine.takes(needs.shape))
        on_host = self._selectors.covering(needs, labels.HOSTNAME), self._selectors.host_caps(needs)
        return Kind(needs, pods, size, self._offering_index.value(size), offerings, nodes, *on_host)

    def _rank(self, kind: Kind) -> tuple[object, ...]:
        """Those with no rented option, and then those with few reserved ones, get the reservations first."""
        choices = (kind.offerings & self._reserved).bit_count()
        return bool(kind.offerings & ~self._reserved), choices or 1e9, -kind.value

    def _by_zone(self, kinds: list[Kind]) -> Iterator[Kind]:
        zones, everywhere = Zones(self._selectors, self._lodging.by_zone()), self._lodging.every_node()
        offered, present = (each.index.by_value(labels.ZONE) for each in (self._offering_index.sites, self._sites))
        names = sorted(filter(None, {*offered, *present}))

        def domains(kind: Kind, limit: TopologyConstraint) -> set[str]:
            counted = -1 if limit.every_zone_counts else everywhere.selected(kind.needs.rules)
            return {zone for zone, mask in everywhere.index.by_value(labels.ZONE).items() if zone and mask & counted}

        def within(kind: Kind, pods: list[Pod], wanted: set[str | None]) -> Kind:
            offerings = kind.offerings & sum(offered.get(each, 0) for each in wanted)
            nodes = kind.nodes & sum(present.get(each, 0) for each in wanted)
            return Kind(kind.needs, pods, kind.size, kind.value, offerings, nodes, kind.covered_by, kind.caps)

        limited = [each for each in kinds if any(limit.key == labels.ZONE for limit in each.needs.limits)]
        for kind in limited:
            growable = kind.offerings & self._state.growable
            usable = [each for each in names if offered.get(each, 0) & growable or present.get(each, 0) & kind.nodes]
            dealt: dict[str, list[Pod]] = {}
            for pod, zone in zip(
                kind.pods[::-1],
                zones.deal(kind.needs, usable, partial(domains, kind), self._paid_for(kind)),
                strict=False,
            ):
                dealt.setdefault(zone, []).append(pod)
            self.no_zone += kind.pods[: len(kind.pods) - sum(map(len, dealt.values()))]
            yield from (within(kind, pods[::-1], {zone}) for zone, pods in dealt.items())
        for kind in (each for each in kinds if each not in limited):
            shunned = zones.shunning(kind.needs)
            yield within(kind, kind.pods, set(names) - shunned) if shunned else kind  # type: ignore[arg-type]

    def _paid_for(self, kind: Kind) -> Counter[str]:
        """How many such pods each zone's open nodes and free reserved slots would hold."""

        def fitting(room: tuple[int, ...]) -> int:
            return min(free // need for free, need in zip(room, kind.size, strict=True) if need)

        counts: Counter[str] = Counter()
        for each in self._supply.among(kind.offerings & self._reserved & self._state.growable):
            counts[each.zone or ""] += self._state.headroom(each) * fitting(self._offering_index.sizes[each.machine])
        for bit, (group, node) in enumerate(self._nodes) if len(self._nodes) * len(kind.pods) < 10_000 else ():
            if kind.nodes >> bit & 1 and group.offering:
                counts[group.offering.zone or ""] += fitting(
                    group.machine.room(group.free[node], self._offering_index.dimensions)
                )
        return counts

    @property
    def left(self) -> list[Pod]:
        return [pod for kind in self._filler.kinds for pod in kind.pods] + self.no_zone

    def _put(self, group: Group, node: str, load: Load) -> None:
        for kind, count in load.kinds:
            self._count(kind, -count)
        self._lodging.put(group, node, self._filler.take(load))

    def use_room(self) -> None:
        filler, by_nodes, dimensions = self._filler, self._grouped("nodes"), self._offering_index.dimensions
        for bit, (group, node) in enumerate(self._nodes):
            if not filler.alive:
                return
            if filler.fitting(filler.alive, group.machine.room(group.free[node], dimensions)[:3]):
                welcome = sum(kinds for nodes, kinds in by_nodes.items() if nodes >> bit & 1)
                room, host = self._lodging.room(group, node, dimensions), self._lodging.host(node, self._selectors)
                if (load := filler.fill(room, welcome, host)).kinds:
                    self._put(group, node, load)

    def _load(self, offering: Offering) -> Load:
        if offering not in self._welcome:
            self._welcome[offering] = sum(kinds for mask, kinds in self._by_offerings.items() if mask & offering.bit)
        return self._filler.fill(self._offering_index.sizes[offering.machine], self._welcome[offering], Host())

    def _open(self, offering: Offering, load: Load, within: int) -> None:
        """As many such nodes as there are pods for."""
        while offering.bit & within & self._state.growable and all(len(k.pods) >= count for k, count in load.kinds):
            group = self._state.group(offering)
            self._put(group, group.next_name(), load)
            within = self._free() if within != -1 else within

    def _free(self) -> int:
        """Reserved slots, and the one machine of a pool that must have more nodes anyway."""
        owed = self._supply.among(
            self._state.below_minimum & self._state.growable & self._offering_index.everything & ~self._reserved
        )
        fixed = (each for each in itertools.islice(owed, 64) if each.pool.spec.class_name)
        paid = sum(
            e.bit
            for e in fixed
            if e.cost <= self._supply.first(self._supply.by_pool[e.pool] & self._state.growable).cost
        )
        return (self._reserved | paid) & self._state.growable

    def use_slots(self) -> None:
        free = self._free()
        for kind in self._filler.kinds:
            while kind.pods and (options := kind.offerings & free):
                loads = [(each, self._load(each)) for each in self._supply.among(options)]
                self._open(*max(loads, key=lambda each: self._use_of(*each)), free)
                free = self._free()

    def _use_of(self, offering: Offering, load: Load) -> tuple[bool, bool, float]:
        """A pod that needs no GPU leaves the reserved GPUs for last."""
        has_gpus = offering.machine.capacity[0] or labels.NVIDIA_GPU in offering.capacity
        shares = (
            used / size
            for used, size in zip(load.size, self._offering_index.sizes[offering.machine], strict=True)
            if size
        )
        return bool(offering.reservation), not has_gpus, max(shares)

    def _rentable(self, mask: int) -> int:
        mask &= self._state.growable & ~self._reserved
        short = self._state.spare_groups(self._lodging.cluster) <= _FEW_GROUPS
        return (short and mask & self._state.occupied) or mask

    def _cheapest(self, load: Load) -> Offering:
        options = self._rentable(load.offerings & self._offering_index.holding(load.size))
        tier = options & self._supply.by_tier[self._supply.first(options).tier]
        return self._supply.first(tier & (self._state.occupied | self._state.warm) or tier)

    def rent(self) -> None:
        for kind in self._filler.kinds:
            while kind.pods and (options := self._rentable(kind.offerings)):
                loads = (self._load(each) for each in self._shortlist(kind, options))
                priced = [(self._cheapest(each), each) for each in loads]
                self._open(*max(priced, key=lambda e: (round(e[1].value / max(e[0].cost, 1e-6), 3), e[1].value)), -1)

    def _shortlist(self, kind: Kind, options: int) -> list[Offering]:
        """Made again once a fifth of what remained is placed."""
        peers = (left for mask, left in self._left.items() if mask & options)
        rest = [sum(each) for each in zip(*peers, strict=True)]
        key, pods = (kind.size, options, bool(kind.caps)), rest[0]
        if self._few or key not in self._lists or pods < 0.8 * self._lists[key][0]:
            rest = [
                amount if need or index < 3 else 0
                for index, (amount, need) in enumerate(zip(rest, kind.size, strict=True))
            ]
            pools = (pool for pool, mask in self._supply.by_pool.items() if mask & options)
            per_node = min([len(kind.pods), *(most for selector, most in kind.caps if selector in kind.covered_by)])
            most = _LONG_SHORTLIST if self._few else _SHORTLIST
            found = self._offering_index.shortlist(
                options, kind.size, per_node, rest, sum(map(self._state.pool_headroom, pools)), most
            )
            self._lists[key] = pods, found
        return self._lists[key][1]

    def rent_one(self) -> None:
        """A single node for all that are left, if there is one."""
        everything = self._filler.fill([2**80] * len(self._offering_index.dimensions), -1, Host())
        whole = sum(count for _, count in everything.kinds) == len(self.left)
        if (
            everything.kinds
            and whole
            and self._rentable(everything.offerings & self._offering_index.holding(everything.size))
        ):
            self._open(self._cheapest(everything), everything, -1)
