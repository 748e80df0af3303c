"""Pools and their offerings: every way to get a node."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.instance_type import InstanceTypeSpec
from earmark.api.kinds import Unreadable
from earmark.api.node_group import NodeGroup, launch_options
from earmark.api.node_pool import CapacityType, NodePool, ReservationSelectorTerm
from earmark.planner.machines import Machine
from earmark.planner.refusals import Refusal
from earmark.planner.reservations import is_selected, mismatch

GROUP_QUOTAS = {"EKS": 29}
"""EKS allows 30 managed node groups in a cluster, and the system group is one of them."""

NO_MACHINE = Machine("", (), {})

_UNLISTED = InstanceTypeSpec()


@dataclass(eq=False)
class Pool:
    cluster: InferenceCluster
    spec: NodePool
    machine: Machine = NO_MACHINE
    instance_type: str | None = None
    offerings: list["Offering"] = field(default_factory=list)
    problem: tuple[str, str] | None = None
    """A condition's reason and message."""
    frozen: bool = False
    """Something that it depends on is unknown, so nothing in it is added, moved or removed."""

    @cached_property
    def key(self) -> tuple[str, str]:
        return self.cluster.name, self.spec.name

    @cached_property
    def name(self) -> str:
        return "/".join(self.key)

    @cached_property
    def minimum(self) -> int:
        return 0 if self.cluster.deleting else self.spec.bounds[0]

    @cached_property
    def maximum(self) -> int:
        return self.spec.bounds[1]

    @cached_property
    def reserved_only(self) -> bool:
        return self.spec.allowed_capacity_types == ["reserved"]

    @property
    def fabric(self) -> str | None:
        return "EFA" if self.spec.fabric and self.spec.fabric.type == "EFA" else None

    @property
    def refusal(self) -> Refusal:
        return Refusal("pool unusable", f"{self.name}: {self.problem[1] if self.problem else 'it has no offering'}")

    def freeze(self, reason: str, message: str) -> "Pool":
        self.problem, self.frozen, self.offerings = (reason, message), True, []
        return self


@dataclass(eq=False, slots=True)
class Offering:
    pool: Pool
    cluster: str
    zone: str | None
    capacity_type: CapacityType
    reservation: CapacityReservation | None
    reservation_id: str | None
    price: float | None
    """Added by each node, per hour."""
    cost: float = 0
    restricted: bool = False
    """Its reservation has an access list."""
    bit: int = 0
    """Sets of offerings are bit masks."""
    _group_name: str = ""

    @property
    def tier(self) -> tuple[Machine, float, CapacityType]:
        """Offerings of one tier differ only in where they are and how far they can grow."""
        return self.pool.machine, self.cost, self.capacity_type

    @property
    def identity(self) -> tuple[str | None, ...]:
        pool = self.pool
        options = launch_options(self.capacity_type, pool.cluster.spec.open_reservations, pool.fabric)
        cloud_id = self.reservation.spec.id if self.reservation else None
        return *pool.key, pool.instance_type, self.zone, self.capacity_type, cloud_id, *options

    @property
    def group_name(self) -> str:
        if not self._group_name:
            prefix = "-".join((*self.pool.key, self.capacity_type)).replace(".", "-")
            identity = "/".join(each or "" for each in self.identity)
            self._group_name = labels.derived_name(prefix, identity, limit=56, digits=8)
        return self._group_name


class PoolBuilder:
    def __init__(
        self,
        classes: Iterable[InferenceClass],
        reservations: Iterable[CapacityReservation],
        catalogue: Mapping[str, InstanceTypeSpec],
        unreadable: list[Unreadable],
        *,
        what_if: bool,
    ) -> None:
        self._classes = {each.name: each for each in classes}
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
        self._machines: dict[object, Machine] = {}

    def listed(self, cluster: InferenceCluster | None, instance_type: str | None) -> InstanceTypeSpec:
        """The cloud's catalogue comes first, and an InstanceType has the last word."""
        declared = self._catalogue.get(instance_type or "", _UNLISTED)
        clouds = cluster.status.catalogue.get(instance_type or "") if cluster else None
        return declared.over(clouds) if clouds else declared

    def build(self, cluster: InferenceCluster, spec: NodePool) -> Pool:
        pool, source = Pool(cluster, spec), cluster.spec.cluster.source
        if cluster.unsupported:
            return pool.freeze("Unsupported", cluster.unsupported)
        if group := self._broken_groups.get(pool.key):
            return pool.freeze("InvalidNodeGroup", self._absence("NodeGroup", group))
        if spec.class_name is None:
            return pool.freeze("Unsupported", "requirements are not built; name an InferenceClass in className")
        if (found := self._classes.get(spec.class_name)) is None:
            return pool.freeze("WaitingForClass", self._absence("InferenceClass", spec.class_name))
        provider = found.spec.provisioning.provider if found.spec.provisioning else "no cloud"
        if source not in ("Existing", provider):
            return pool.freeze("ClassMismatch", f"class {found.name} is for {provider}, but the cluster is on {source}")
        pool.instance_type = found.spec.instance_type
        if ("InstanceType", pool.instance_type) in self._unreadable:
            return pool.freeze("WaitingForClass", f"InstanceType {pool.instance_type} is invalid")
        listed = self.listed(cluster, pool.instance_type)
        if (kind := (found.name, *sorted(listed.capacity.items()))) not in self._machines:
            self._machines[kind] = Machine(found.name, found.spec.devices, listed.capacity)
        pool.machine = self._machines[kind]
        if "reserved" in spec.allowed_capacity_types:
            self._offer_reserved(pool)
        if not pool.frozen:
            self._offer_rented(pool, listed)
        if not pool.frozen and not cluster.is_ready(assumed=self._what_if):
            problem = pool.problem or ("WaitingForCluster", f"cluster {cluster.name} is not ready")
            return pool.freeze(*problem)
        return pool

    def _absence(self, kind: str, name: str) -> str:
        return f"{kind} {name} {'is invalid' if (kind, name) in self._unreadable else 'does not exist'}"

    def _offer_rented(self, pool: Pool, listed: InstanceTypeSpec) -> None:
        existing = pool.cluster.spec.cluster.source == "Existing"
        for capacity_type in pool.spec.allowed_capacity_types:
            if capacity_type != "reserved":
                price = listed.price_of(capacity_type)
                for zone in [None] if existing or not pool.spec.zones else sorted(set(pool.spec.zones)):
                    pool.offerings.append(Offering(pool, pool.cluster.name, zone, capacity_type, None, None, price))

    def _offer_reserved(self, pool: Pool) -> None:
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
            state = each.status.state
            if name not in named and each.status.instance_type not in (None, pool.instance_type):
                continue
            if not any(is_selected(each, term) for term in terms):
                continue
            if problem := mismatch(each, cluster.source, cluster.region, spec.zones, pool.instance_type):
                if name in named:
                    pool.problem = "ReservationMismatch", problem
            elif (state == "Unknown" and not each.status.unusable) or (state is None and not self._what_if):
                pool.freeze("WaitingForReservation", f"reservation {name} has not been read from the cloud")
                return
            elif state == "NotFound":
                pool.problem = "WaitingForReservation", f"reservation {name} was not found in the cloud"
            elif each.place not in offered:
                offered[each.place] = each
                pool.offerings.append(Offering(pool, pool.cluster.name, each.zone, "reserved", each, each.place, 0.0))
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
