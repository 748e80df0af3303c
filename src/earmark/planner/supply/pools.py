"""Turns a cluster's `nodePools` into pools and their offerings."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.expected_labels import Unknown
from earmark.api.inference_class import CPU_DRIVER, InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Unreadable
from earmark.api.node_group import NodeGroup
from earmark.api.node_pool import NodePool, ReservationSelectorTerm
from earmark.api.providers import PROVIDERS
from earmark.api.reasons import ConditionReason, Problem
from earmark.matching.requirements import meets_all, needs_of
from earmark.planner.supply.catalogue import Catalogue, Listed
from earmark.planner.supply.history import NO_HISTORY, LaunchHistory, ZonesTried
from earmark.planner.supply.offerings import Offering, Pool
from earmark.planner.supply.pool_requirements import admitted_offerings, admitted_type, unknown_requirement
from earmark.planner.supply.pool_requirements import could_choose as could_choose
from earmark.planner.supply.reservations import is_selected, mismatch

Types = dict[str | None, tuple[Listed, InferenceClass | None]]
"""The instance types of a pool by name, each with the class that describes its devices."""


class _Selected(NamedTuple):
    """A reservation that a pool selects."""

    reservation: CapacityReservation
    name: str
    place: str
    zone: str | None
    mismatch: str | None
    """Why the pool could not launch into it."""


class PoolBuilder:
    """Works out each pool's offerings from the classes, reservations and instance types that it refers to."""

    def __init__(
        self,
        classes: Iterable[InferenceClass],
        reservations: Iterable[CapacityReservation],
        catalogue: Catalogue,
        unreadable: list[Unreadable],
        history: LaunchHistory = NO_HISTORY,
    ) -> None:
        self._history = history
        self._classes = {of_class.name: of_class for of_class in classes}
        self._class_by_type = {
            of_class.spec.instance_type: of_class
            for of_class in reversed(self._classes.values())
            if any(device.claim == "DRA" and device.driver != CPU_DRIVER for device in of_class.spec.devices)
        }
        """The class that says what devices an accelerated type has, for pools that name no class."""
        self._reservations = {reservation.name: reservation for reservation in reservations}
        self._by_region: dict[tuple[str, str | None], list[CapacityReservation]] = {}
        self._named: dict[tuple[str | None, str | None], list[CapacityReservation]] = {}
        self._selected: dict[Hashable, list[_Selected]] = {}
        """What `_selected_reservations` has answered, since many pools of a region ask the same."""
        for reservation in self._reservations.values():
            self._by_region.setdefault((reservation.spec.provider, reservation.spec.region), []).append(reservation)
        self._catalogue = catalogue
        self._unreadable = {(stored.kind.__name__, stored.name) for stored in unreadable}
        self._unreadable_groups = {
            (stored.labels.get(labels.CLUSTER), stored.labels.get(labels.POOL)): stored.name
            for stored in unreadable
            if stored.kind is NodeGroup
        }

    def build(self, cluster: InferenceCluster, spec: NodePool) -> Pool:
        """Return the pool with its offerings, or frozen if something that it depends on is unknown."""
        pool = Pool(cluster, spec)
        if cluster.unsupported:
            return pool.freeze(ConditionReason.UNSUPPORTED, cluster.unsupported)
        if group := self._unreadable_groups.get(pool.key):
            return pool.freeze(ConditionReason.INVALID_NODE_GROUP, self._why_absent("NodeGroup", group))
        types = self._type_of_class(pool, spec.class_name) if spec.class_name else self._types_by_requirements(pool)
        if types and "reserved" in spec.allowed_capacity_types:
            self._offer_reserved(pool, types)
        if pool.frozen:
            return pool
        pool.offerings += _rented_offerings(pool, types, self._history)
        if spec.requirements:
            if not (admitted := admitted_offerings(pool, self._history)):
                message = "no zone and capacity type of the pool meets its requirements"
                message += "".join(unknown_requirement(spec, first.labels.unknown) for first in pool.offerings[:1])
                return pool.freeze(ConditionReason.NO_INSTANCE_TYPES, message)
            pool.offerings = admitted
        if not cluster.is_ready():
            waiting = Problem(ConditionReason.WAITING_FOR_CLUSTER, f"cluster {cluster.name} is not ready")
            return pool.freeze(*pool.problem or waiting)
        return pool

    def _type_of_class(self, pool: Pool, name: str) -> Types:
        source, of_class = pool.cluster.spec.cluster.source, self._classes.get(name)
        provider = of_class.spec.provisioning.provider if of_class and of_class.spec.provisioning else "no cloud"
        if of_class is None:
            pool.freeze(ConditionReason.WAITING_FOR_CLASS, self._why_absent("InferenceClass", name))
        elif source not in ("Existing", provider):
            message = f"class {name} is for {provider}, but the cluster is on {source}"
            pool.freeze(ConditionReason.CLASS_MISMATCH, message)
        elif ("InstanceType", instance_type := of_class.spec.instance_type) in self._unreadable:
            pool.freeze(ConditionReason.WAITING_FOR_CLASS, f"InstanceType {instance_type} is invalid")
        else:
            pool.instance_type = instance_type
            return {instance_type: (self._catalogue.listed(pool.cluster, instance_type), of_class)}
        return {}

    def _types_by_requirements(self, pool: Pool) -> Types:
        if pool.cluster.spec.cluster.cloud is None:
            message = "requirements need a cloud to choose from; name an InferenceClass in className"
            pool.freeze(ConditionReason.UNSUPPORTED, message)
            return {}
        types: Types = {}
        unknown: dict[str, Unknown] = {}
        for name in self._catalogue.names(pool.cluster):
            listed = self._catalogue.listed(pool.cluster, name)
            if ("InstanceType", name) not in self._unreadable and (
                chosen := admitted_type(pool, listed, self._history)
            ):
                types[name] = chosen, self._class_by_type.get(name)
            unknown |= listed.unknown
        if not types:
            message = "no instance type of the cloud, and no InstanceType, meets its requirements"
            message += unknown_requirement(pool.spec, unknown)
            pool.freeze(ConditionReason.NO_INSTANCE_TYPES, message)
        return types

    def _why_absent(self, kind: str, name: str) -> str:
        return f"{kind} {name} {'is invalid' if (kind, name) in self._unreadable else 'does not exist'}"

    def _named_reservations(self, pool: Pool, terms: list[ReservationSelectorTerm]) -> dict[str, CapacityReservation]:
        """Return the reservations that the terms give by name or id. One that is missing is the pool's problem."""
        named: dict[str, CapacityReservation] = {}
        for term in terms:
            if wanted := term.name or term.id:
                if (found := self._named.get((term.name, term.id))) is None:
                    by_identity = ReservationSelectorTerm(name=term.name, id=term.id)
                    found = self._named[term.name, term.id] = [
                        candidate for candidate in self._reservations.values() if is_selected(candidate, by_identity)
                    ]
                named |= {reservation.name: reservation for reservation in found}
                if not found:
                    message = self._why_absent("CapacityReservation", wanted)
                    pool.problem = Problem(ConditionReason.WAITING_FOR_RESERVATION, message)
        return named

    def _selected_reservations(
        self, pool: Pool, types: Types, terms: list[ReservationSelectorTerm], named: dict[str, CapacityReservation]
    ) -> list[_Selected]:
        """Return the reservations that a pool selects, in the order of their names."""
        provider, region = pool.cluster.spec.cluster.source, pool.cluster.spec.cluster.region
        zones, instance_type = pool.spec.zones, pool.instance_type
        key = provider, region, tuple(zones), instance_type, tuple(types), *(term.model_dump_json() for term in terms)
        if key not in self._selected:
            in_region = self._by_region.get((provider, region), [])
            of_its_types = {found.name: found for found in in_region if found.status.instance_type in (None, *types)}
            self._selected[key] = []
            for name, found in sorted((of_its_types | named).items()):
                if any(is_selected(found, term) for term in terms):
                    difference = mismatch(found, provider, region, zones, instance_type or found.status.instance_type)
                    self._selected[key].append(_Selected(found, name, found.place, found.zone, difference))
        return self._selected[key]

    def _offer_reserved(self, pool: Pool, types: Types) -> None:
        """Add an offering for each reservation that the pool selects and could launch into."""
        terms = selector_terms(pool.cluster, pool.spec)
        waiting, mismatched = ConditionReason.WAITING_FOR_RESERVATION, ConditionReason.RESERVATION_MISMATCH
        named = self._named_reservations(pool, terms)
        offered: dict[str, CapacityReservation] = {}
        for reservation, name, place, zone, difference in self._selected_reservations(pool, types, terms, named):
            status = reservation.status
            reserved_type = pool.instance_type or status.instance_type
            if difference:
                if name in named:
                    pool.problem = Problem(mismatched, difference)
            elif status.state is None or (status.state == "Unknown" and not status.unusable):
                pool.freeze(waiting, f"reservation {name} has not been read from the cloud")
                return
            elif status.state == "NotFound":
                pool.problem = Problem(waiting, f"reservation {name} was not found in the cloud")
            elif reserved_type not in types:
                ruled_out = f"is for {reserved_type}, which the pool's requirements rule out"
                why = ruled_out if reserved_type else "has no status.instanceType"
                pool.problem = Problem(mismatched, f"reservation {name} {why}")
            elif place not in offered:
                offered[place] = reservation
                pool.offerings.append(Offering(pool, *types[reserved_type], zone, "reserved", reservation, place))
        if pool.reserved_only and not offered:
            pool.freeze(*pool.problem or Problem(waiting, "no CapacityReservation matches the pool"))
        elif pool.reserved_only and all(reservation.status.state == "Expired" for reservation in offered.values()):
            names = ", ".join(reservation.name for reservation in offered.values())
            message = f"reservation {names} has ended, and the pool never falls back"
            pool.problem = Problem(ConditionReason.RESERVATION_LOST, message)


def _rented_offerings(pool: Pool, types: Types, history: LaunchHistory) -> Iterator[Offering]:
    """Yield an on-demand or spot offering for each of the pool's types and zones. Of equals, the first is preferred."""
    stated = [] if pool.cluster.spec.cluster.source == "Existing" else pool.spec.stated_zones
    usual: Sequence[str | None] = sorted(set(stated)) or [None]
    for listed, of_class in types.values():
        for capacity_type in pool.spec.allowed_capacity_types:
            if capacity_type != "reserved":
                tried = history.zones_tried.get((*pool.key, listed.name, capacity_type))
                zones = _zones_after(tried, pool, listed) if tried else usual
                yield from (Offering(pool, listed, of_class, zone, capacity_type) for zone in zones)


def _zones_after(tried: ZonesTried, pool: Pool, listed: Listed) -> tuple[str | None, ...]:
    """Return the zones for a type of a pool that lists none: those tried, after one more if they are all short.

    Each zone takes a node group of the cluster's quota and an offering in every plan, so they are added one at a time.
    """
    source = pool.cluster.spec.cluster
    needs = [need for need in needs_of(pool.spec.requirements or []) if need[0] == labels.ZONE]
    for zone in (tried.are_short and listed.spec.fallback_zones) or ():
        is_in_region = PROVIDERS[source.source].region_of(zone) == source.region
        if is_in_region and zone not in tried.zones and meets_all({labels.ZONE: zone}, needs):
            return zone, *tried.zones
    return tried.zones


def selector_terms(cluster: InferenceCluster, pool: NodePool) -> list[ReservationSelectorTerm]:
    """Return a pool's choice of reservations as selector terms, however it is written."""
    if "reserved" not in pool.allowed_capacity_types:
        return []
    if pool.reservation_ref:
        return [ReservationSelectorTerm(name=pool.reservation_ref.name)]
    if pool.capacity_block:
        return [ReservationSelectorTerm(id=pool.capacity_block.capacity_reservation_id)]
    return pool.reservation_selector_terms or [discovery_term(cluster)]


def discovery_term(cluster: InferenceCluster) -> ReservationSelectorTerm:
    """Return the term that a pool uses when it states none: Karpenter's discovery tag for its cluster."""
    return ReservationSelectorTerm(tags={labels.DISCOVERY_TAG: f"{cluster.name}/CapacityReservation"})


def implied_reservations(clusters: Iterable[InferenceCluster], known_ids: set[str]) -> list[Json]:
    """Return a CapacityReservation for each `capacityBlock` that no object describes."""
    blocks = {
        pool.capacity_block.capacity_reservation_id: cluster.spec.cluster.region
        for cluster in clusters
        for pool in cluster.pools
        if pool.capacity_block
    }
    return [
        {
            "apiVersion": CapacityReservation.names.api_version,
            "kind": "CapacityReservation",
            "metadata": {"name": block},
            "spec": {"provider": "EKS", "eks": {"region": region, "type": "CapacityBlock", "id": block}},
        }
        for block, region in sorted(blocks.items())
        if block not in known_ids
    ]
