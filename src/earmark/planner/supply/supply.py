"""What the platform team has declared, digested once and shared by every plan until it changes."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_class import NVIDIA, InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.instance_type import InstanceType, NodeOverlay
from earmark.api.kinds import Stored, Unreadable, only, parse
from earmark.api.node_pool import CapacityType
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.supply.catalogue import Catalogue
from earmark.planner.supply.machines import Machine, demand_of
from earmark.planner.supply.offerings import Offering
from earmark.planner.supply.overlays import apply_overlays
from earmark.planner.supply.pools import PoolBuilder, implied_reservations
from earmark.planner.supply.reservations import namespaces_allowed
from earmark.planner.supply.sites import Sites

SUPPLY_KINDS = (InferenceClass, InferenceCluster, CapacityReservation, InstanceType, NodeOverlay)

Daemons = tuple[tuple[str | None, PodNeeds], ...]
"""What each DaemonSet's pod needs, with its cluster or None for all."""

K = TypeVar("K", bound=Hashable)

_PREFERENCE = {"reserved": 0, "spot": 1, "on-demand": 2}
_UNKNOWN_PRICE_FACTOR = 10


class Supply:
    def __init__(self, objects: Iterable[Stored], daemons: Daemons = (), *, what_if: bool) -> None:
        """In a what-if, clusters are ready unless their status says otherwise, and replicas start at once."""
        self.what_if = what_if
        known = sorted(objects, key=lambda each: each.key)
        self.clusters = {each.name: each for each in only(InferenceCluster, known)}
        self.unreadable = [each for each in known if isinstance(each, Unreadable)]
        reservations = only(CapacityReservation, known)
        if what_if:
            implied = implied_reservations(self.clusters.values(), {each.spec.id for each in reservations})
            reservations += [parse(CapacityReservation, each) for each in implied]
        self.reservations = {each.name: each for each in reservations}
        self.aliases: dict[str, list[CapacityReservation]] = {}
        """By place, which is what the planner takes as a reservation's id. Several objects can point at one."""
        for reservation in reservations:
            self.aliases.setdefault(reservation.place, []).append(reservation)
        self.places = {each.spec.id: each.place for each in reservations}
        self.catalogue = Catalogue(only(InstanceType, known))
        self.classes = {each.name: each for each in only(InferenceClass, known)}
        devices = (device for each in self.classes.values() for device in each.spec.devices)
        self.gpu_classes = {NVIDIA} | {each.device_class_name for each in devices if each.is_gpu}
        builder = PoolBuilder(
            list(self.classes.values()), reservations, self.catalogue, self.unreadable, what_if=what_if
        )
        pools = [builder.build(cluster, spec) for cluster in self.clusters.values() for spec in cluster.pools]
        self.pools = {pool.key: pool for pool in sorted(pools, key=lambda pool: pool.key)}
        offerings = [each for pool in self.pools.values() for each in pool.offerings]
        unused = self.catalogue.declared.keys() - {each.instance_type for each in offerings}
        listed = (self.catalogue.listed(None, each) for each in sorted(unused))
        self.overlays = apply_overlays(only(NodeOverlay, known), offerings, listed)
        self._dearest = max([1.0, *(each.price or 0 for each in offerings)])
        self._equip(offerings, daemons)
        self.offerings = _ranked(offerings)
        """Cheapest first. An offering's position is its bit."""
        for pool in pools:
            pool.offerings.sort(key=lambda each: each.bit)
        self.by_identity = {each.identity: each for each in self.offerings}
        self.everything = (1 << len(self.offerings)) - 1
        self.by_cluster = self.masks(lambda each: each.cluster)
        self.by_pool = self.masks(lambda each: each.pool)
        self.by_machine = self.masks(lambda each: each.machine)
        self.by_reservation = self.masks(lambda each: each.reservation_id)
        self.by_capacity_type = self.masks(lambda each: each.capacity_type)
        self.by_tier = self.masks(lambda each: each.tier)
        self.verdicts: dict[Hashable, int] = {}
        """What each hard rule allows, remembered by what it was asked."""
        self.pod_indexes: dict[Hashable, Any] = {}
        self._sites: dict[str, Sites] = {}

    def _equip(self, offerings: list[Offering], daemons: Daemons) -> None:
        for each in offerings:
            if (allowed := namespaces_allowed(self.aliases.get(each.reservation_id or "", []))) is not None:
                each.namespaces = frozenset(allowed)
        for cluster in self.clusters if daemons else ():
            here = [each for each in offerings if each.cluster == cluster]
            sites = Sites({1 << bit: each.traits._replace(namespaces=None) for bit, each in enumerate(here)})
            masks = [
                (sites.allowed(each.rules), demand_of(each.shape)) for on, each in daemons if on in (None, cluster)
            ]
            for bit, offering in enumerate(here):
                offering.overhead = dict(sum((Counter(size) for mask, size in masks if mask >> bit & 1), Counter()))
        machines: dict[Hashable, Machine] = {}
        for each in offerings:
            name = each.of_class.name if each.of_class else each.instance_type or ""
            key = name, bool(each.of_class), *sorted(each.capacity.items()), None, *sorted(each.overhead.items())
            if key not in machines:
                machines[key] = Machine(name, each.devices, each.capacity, each.overhead)
            each.machine = machines[key]
            each.cost = self.cost(each.price, each.machine)

    def sites(self, cluster: str) -> Sites:
        if cluster not in self._sites:
            self._sites[cluster] = Sites(
                {each.bit: each.traits for each in self.among(self.by_cluster.get(cluster, 0))}
            )
        return self._sites[cluster]

    def price(self, cluster: str, instance_type: str | None, capacity_type: CapacityType) -> float | None:
        return self.catalogue.listed(self.clusters.get(cluster), instance_type).spec.price_of(capacity_type)

    def cost(self, price: float | None, machine: Machine) -> float:
        """The price, or for an unknown price a figure above every known one."""
        return _UNKNOWN_PRICE_FACTOR * self._dearest * max(1, min(machine.capacity[0], 64)) if price is None else price

    def is_unknown(self, cluster: str, pool: str, instance_type: str | None = None) -> bool:
        """Whether too little is known to touch what runs there. A pool that its cluster has dropped is not unknown."""
        if found := self.pools.get((cluster, pool)):
            chosen = found.spec.requirements and instance_type
            return found.frozen or bool(chosen and instance_type not in self.catalogue.names(found.cluster))
        return cluster not in self.clusters or not self.clusters[cluster].is_ready(assumed=self.what_if)

    def masks(self, key: Callable[[Offering], K]) -> dict[K, int]:
        masks: dict[K, int] = {}
        for offering in self.offerings:
            masks[key(offering)] = masks.get(key(offering), 0) | offering.bit
        return masks

    def first(self, mask: int) -> Offering:
        return self.offerings[(mask & -mask).bit_length() - 1]

    def among(self, mask: int) -> Iterator[Offering]:
        while mask:
            offering = self.first(mask)
            mask ^= offering.bit
            yield offering


def _ranked(offerings: list[Offering]) -> list[Offering]:
    offerings.sort(key=lambda each: (each.cost, _PREFERENCE[each.capacity_type], each.machine.capacity[0]))
    for position, each in enumerate(offerings):
        each.bit = 1 << position
    return offerings
