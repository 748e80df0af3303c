"""What the platform team has declared, digested once and shared by every plan until it changes."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.instance_type import InstanceType, NodeOverlay
from earmark.api.kinds import Stored, Unreadable, only, parse
from earmark.api.node_pool import CapacityType
from earmark.planner.machines import Machine
from earmark.planner.pools import Offering, PoolBuilder, implied_reservations
from earmark.planner.reservations import namespaces_allowed

PLATFORM_KINDS = (InferenceClass, InferenceCluster, CapacityReservation, InstanceType, NodeOverlay)

K = TypeVar("K", bound=Hashable)

_PREFERENCE = {"reserved": 0, "spot": 1, "on-demand": 2}
_UNKNOWN_PRICE_FACTOR = 10


class Platform:
    def __init__(self, objects: Iterable[Stored], *, what_if: bool) -> None:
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
        self.overlays = only(NodeOverlay, known)
        catalogue = {each.name: each.spec for each in only(InstanceType, known)}
        builder = PoolBuilder(only(InferenceClass, known), reservations, catalogue, self.unreadable, what_if=what_if)
        self._listed = builder.listed
        pools = [builder.build(cluster, spec) for cluster in self.clusters.values() for spec in cluster.pools]
        self.pools = {pool.key: pool for pool in sorted(pools, key=lambda pool: pool.key)}
        offerings = [each for pool in self.pools.values() for each in pool.offerings]
        self._dearest = max([1.0, *(each.price or 0 for each in offerings)])
        for each in offerings:
            each.cost = self.cost(each.price, each.pool.machine)
            each.restricted = namespaces_allowed(self.aliases.get(each.reservation_id or "", [])) is not None
        self.offerings = _ranked(offerings)
        """Cheapest first. An offering's position is its bit."""
        for pool in pools:
            pool.offerings.sort(key=lambda each: each.bit)
        self.by_identity = {each.identity: each for each in self.offerings}
        self.everything = (1 << len(self.offerings)) - 1
        self.by_cluster = self.masks(lambda each: each.cluster)
        self.by_pool = self.masks(lambda each: each.pool)
        self.by_machine = self.masks(lambda each: each.pool.machine)
        self.by_reservation = self.masks(lambda each: each.reservation_id)
        self.by_capacity_type = self.masks(lambda each: each.capacity_type)
        self.by_tier = self.masks(lambda each: each.tier)
        self.verdicts: dict[Hashable, int] = {}
        """What each hard rule allows, remembered by what it was asked."""

    def price(self, cluster: str, instance_type: str | None, capacity_type: CapacityType) -> float | None:
        return self._listed(self.clusters.get(cluster), instance_type).price_of(capacity_type)

    def cost(self, price: float | None, machine: Machine) -> float:
        """The price, or for an unknown price a figure above every known one."""
        return _UNKNOWN_PRICE_FACTOR * self._dearest * max(1, min(machine.capacity[0], 64)) if price is None else price

    def is_unknown(self, cluster: str, pool: str) -> bool:
        """Whether too little is known to touch what runs there. A pool that its cluster has dropped is not unknown."""
        if found := self.pools.get((cluster, pool)):
            return found.frozen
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
    offerings.sort(key=lambda each: (each.cost, _PREFERENCE[each.capacity_type], each.pool.machine.capacity[0]))
    for position, each in enumerate(offerings):
        each.bit = 1 << position
    return offerings
