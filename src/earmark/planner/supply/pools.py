"""From a cluster's `nodePools` to their offerings."""

from collections.abc import Iterable, Iterator

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_class import CPU_DRIVER, InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Unreadable
from earmark.api.node_group import NodeGroup
from earmark.api.node_pool import NodePool, ReservationSelectorTerm
from earmark.matching.requirements import meets_all, needs_of
from earmark.planner.supply.catalogue import Catalogue, Listed
from earmark.planner.supply.offerings import Offering, Pool
from earmark.planner.supply.reservations import is_selected, mismatch

Types = dict[str | None, tuple[Listed, InferenceClass | None]]

_OF_THE_OFFERING = (
    labels.ZONE,
    labels.REGION,
    labels.CAPACITY_TYPE,
    labels.NODE_POOL,
    labels.POOL,
    *labels.OF_RESERVATION,
)


def could_choose(pool: NodePool, listed: Listed) -> bool:
    """By the requirements that are about the instance type."""
    own = (each for each in needs_of(pool.requirements or []) if each[0] not in _OF_THE_OFFERING)
    return pool.requirements is not None and meets_all(listed.spec.labels | pool.labels, own)


class PoolBuilder:
    def __init__(
        self,
        classes: Iterable[InferenceClass],
        reservations: Iterable[CapacityReservation],
        catalogue: Catalogue,
        unreadable: list[Unreadable],
        *,
        what_if: bool,
    ) -> None:
        self._classes = {each.name: each for each in classes}
        self._describing = {
            each.spec.instance_type: each
            for each in reversed(self._classes.values())
            if any(device.claim == "DRA" and device.driver != CPU_DRIVER for device in each.spec.devices)
        }
        """The class that says what devices an accelerated type has, for pools that name no class."""
        self._reservations = {each.name: each for each in reservations}
        self._by_region: dict[tuple[str, str | None], list[CapacityReservation]] = {}
        for each in self._reservations.values():
            self._by_region.setdefault((each.spec.provider, each.spec.region), []).append(each)
        self._catalogue = catalogue
        self._unreadable = {(each.kind.__name__, each.name) for each in unreadable}
        self._broken_groups = {
            (each.labels.get(labels.CLUSTER), each.labels.get(labels.POOL)): each.name
            for each in unreadable
            if each.kind is NodeGroup
        }
        self._what_if = what_if

    def build(self, cluster: InferenceCluster, spec: NodePool) -> Pool:
        pool = Pool(cluster, spec)
        if cluster.unsupported:
            return pool.freeze("Unsupported", cluster.unsupported)
        if group := self._broken_groups.get(pool.key):
            return pool.freeze("InvalidNodeGroup", self._absence("NodeGroup", group))
        types = self._of_class(pool, spec.class_name) if spec.class_name else self._by_requirements(pool)
        if types and "reserved" in spec.allowed_capacity_types:
            self._offer_reserved(pool, types)
        if not pool.frozen:
            pool.offerings += self._rented(pool, types)
        if spec.requirements and not pool.frozen:
            needs = [each for each in needs_of(spec.requirements) if each[0] in _OF_THE_OFFERING]
            pool.offerings = [each for each in pool.offerings if not needs or meets_all(each.labels, needs)]
            if not pool.offerings:
                return pool.freeze("NoInstanceTypes", "no zone and capacity type of the pool meets its requirements")
        if not pool.frozen and not cluster.is_ready(assumed=self._what_if):
            problem = pool.problem or ("WaitingForCluster", f"cluster {cluster.name} is not ready")
            return pool.freeze(*problem)
        return pool

    def _of_class(self, pool: Pool, name: str) -> Types:
        source, found = pool.cluster.spec.cluster.source, self._classes.get(name)
        provider = found.spec.provisioning.provider if found and found.spec.provisioning else "no cloud"
        if found is None:
            pool.freeze("WaitingForClass", self._absence("InferenceClass", name))
        elif source not in ("Existing", provider):
            pool.freeze("ClassMismatch", f"class {name} is for {provider}, but the cluster is on {source}")
        elif ("InstanceType", instance_type := found.spec.instance_type) in self._unreadable:
            pool.freeze("WaitingForClass", f"InstanceType {instance_type} is invalid")
        else:
            pool.instance_type = instance_type
            return {instance_type: (self._catalogue.listed(pool.cluster, instance_type), found)}
        return {}

    def _by_requirements(self, pool: Pool) -> Types:
        if pool.cluster.spec.cluster.cloud is None:
            pool.freeze("Unsupported", "requirements need a cloud to choose from; name an InferenceClass in className")
            return {}
        names = (each for each in self._catalogue.names(pool.cluster) if ("InstanceType", each) not in self._unreadable)
        listed = (self._catalogue.listed(pool.cluster, each) for each in names)
        types = {each.name: (each, self._describing.get(each.name)) for each in listed if could_choose(pool.spec, each)}
        if not types:
            pool.freeze("NoInstanceTypes", "no instance type of the cloud, and no InstanceType, meets its requirements")
        return types

    def _absence(self, kind: str, name: str) -> str:
        return f"{kind} {name} {'is invalid' if (kind, name) in self._unreadable else 'does not exist'}"

    def _rented(self, pool: Pool, types: Types) -> Iterator[Offering]:
        required = (
            each.values for each in pool.spec.requirements or [] if (each.key, each.operator) == (labels.ZONE, "In")
        )
        zones = [] if pool.cluster.spec.cluster.source == "Existing" else pool.spec.zones or next(required, [])
        each_zone: list[str | None] = [*sorted(set(zones))] or [None]
        for listed, of_class in types.values():
            for capacity_type in pool.spec.allowed_capacity_types:
                if capacity_type != "reserved":
                    yield from (Offering(pool, listed, of_class, each, capacity_type) for each in each_zone)

    def _offer_reserved(self, pool: Pool, types: Types) -> None:
        spec, cluster = pool.spec, pool.cluster.spec.cluster
        terms = selector_terms(pool.cluster, spec)
        candidates = {each.name: each for each in self._by_region.get((cluster.source, cluster.region), [])}
        named: set[str] = set()
        for term in terms:
            if term.name or term.id:
                key = ReservationSelectorTerm(name=term.name, id=term.id)
                found = {name: each for name, each in self._reservations.items() if is_selected(each, key)}
                if not found:
                    pool.problem = (
                        "WaitingForReservation",
                        self._absence("CapacityReservation", term.name or term.id or ""),
                    )
                candidates |= found
                named |= found.keys()
        offered: dict[str, CapacityReservation] = {}
        for name, each in sorted(candidates.items()):
            state, reserved_type = each.status.state, pool.instance_type or each.status.instance_type
            if name not in named and each.status.instance_type not in (None, *types):
                continue
            if not any(is_selected(each, term) for term in terms):
                continue
            if problem := mismatch(each, cluster.source, cluster.region, spec.zones, reserved_type):
                if name in named:
                    pool.problem = "ReservationMismatch", problem
            elif (state == "Unknown" and not each.status.unusable) or (state is None and not self._what_if):
                pool.freeze("WaitingForReservation", f"reservation {name} has not been read from the cloud")
                return
            elif state == "NotFound":
                pool.problem = "WaitingForReservation", f"reservation {name} was not found in the cloud"
            elif reserved_type not in types:
                what = (
                    f"is for {reserved_type}, which the pool's requirements rule out"
                    if reserved_type
                    else "has no status.instanceType"
                )
                pool.problem = "ReservationMismatch", f"reservation {name} {what}"
            elif each.place not in offered:
                offered[each.place] = each
                pool.offerings.append(Offering(pool, *types[reserved_type], each.zone, "reserved", each))
        if pool.reserved_only and offered and all(each.status.state == "Expired" for each in offered.values()):
            names = ", ".join(each.name for each in offered.values())
            pool.problem = "ReservationLost", f"reservation {names} has ended, and the pool never falls back"
        if pool.reserved_only and not pool.offerings:
            pool.freeze(*pool.problem or ("WaitingForReservation", "no CapacityReservation matches the pool"))


def selector_terms(cluster: InferenceCluster, pool: NodePool) -> list[ReservationSelectorTerm]:
    """Every way of naming reservations, as terms."""
    if "reserved" not in pool.allowed_capacity_types:
        return []
    if pool.reservation_ref:
        return [ReservationSelectorTerm(name=pool.reservation_ref.name)]
    if pool.capacity_block:
        return [ReservationSelectorTerm(id=pool.capacity_block.capacity_reservation_id)]
    return pool.reservation_selector_terms or [discovery_term(cluster)]


def discovery_term(cluster: InferenceCluster) -> ReservationSelectorTerm:
    return ReservationSelectorTerm(tags={labels.DISCOVERY_TAG: f"{cluster.name}/CapacityReservation"})


def implied_reservations(clusters: Iterable[InferenceCluster], known_ids: set[str]) -> list[Json]:
    """A CapacityReservation for each `capacityBlock` that no object describes."""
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
