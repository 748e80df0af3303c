"""Pools and their offerings: every way to get a node."""

from dataclasses import dataclass, field
from functools import cached_property

from earmark.api import labels
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_class import Device, InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import launch_options
from earmark.api.node_marks import pool_labels, reservation_labels, with_accelerator_taint
from earmark.api.node_pool import CapacityType, NodePool, Taint
from earmark.planner.refusals import Refusal
from earmark.planner.supply.catalogue import Listed
from earmark.planner.supply.machines import Machine
from earmark.planner.supply.reservations import is_reclaimed
from earmark.planner.supply.sites import NodeTraits

GROUP_QUOTAS = {"EKS": 29}
"""EKS allows 30 managed node groups in a cluster, and the system group is one of them."""

NO_MACHINE = Machine("", (), {}, {})


@dataclass(eq=False)
class Pool:
    cluster: InferenceCluster
    spec: NodePool
    instance_type: str | None = None
    """Its class's."""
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


class Offering:
    def __init__(
        self,
        pool: Pool,
        listed: Listed,
        of_class: InferenceClass | None,
        zone: str | None,
        capacity_type: CapacityType,
        reservation: CapacityReservation | None = None,
    ) -> None:
        self.pool, self.cluster, self.listed, self.of_class = pool, pool.cluster.name, listed, of_class
        self.instance_type, self.zone, self.capacity_type = listed.name, zone, capacity_type
        self.reservation, self.reservation_id = reservation, reservation.place if reservation else None
        self.price, self.capacity = listed.spec.price_of(capacity_type), listed.spec.capacity
        """What each node adds to the hourly bill, and what it has. Overlays change both."""
        self.overhead: dict[str, int] = {}
        self.namespaces: frozenset[str] | None = None
        """Those that its reservation's access list allows."""
        self.machine, self.cost = NO_MACHINE, 0.0
        self.bit = 0
        """Sets of offerings are bit masks."""

    @property
    def devices(self) -> list[Device]:
        return self.of_class.spec.devices if self.of_class else []

    @cached_property
    def labels(self) -> dict[str, str]:
        """As its nodes will have them."""
        place = {
            labels.REGION: self.pool.cluster.spec.cluster.region,
            labels.ZONE: self.zone,
            labels.FABRIC: self.pool.fabric,
        }
        marks = self.listed.spec.labels | self.pool.spec.labels | {key: each for key, each in place.items() if each}
        if bought := self.reservation:
            marks |= reservation_labels(bought.spec.id, block=bought.spec.is_block, reclaimed=is_reclaimed(bought))
        return marks | pool_labels(self.pool.spec.name, self.capacity_type, self.devices)

    @cached_property
    def traits(self) -> NodeTraits:
        taints = with_accelerator_taint(self.pool.spec.taints, self.devices)
        if not self.devices and labels.GKE_ACCELERATOR in self.labels:  # GKE adds this by itself.
            taints = [*taints, Taint(key=labels.NVIDIA_GPU, value="present", effect="NoSchedule")]
        return NodeTraits(self.labels, tuple(taints), self.namespaces)

    @property
    def tier(self) -> tuple[Machine, float, CapacityType]:
        """Offerings of one tier differ only in where they are and how far they can grow."""
        return self.machine, self.cost, self.capacity_type

    @property
    def identity(self) -> tuple[str | None, ...]:
        options = launch_options(self.capacity_type, self.pool.cluster.spec.open_reservations, self.pool.fabric)
        cloud_id = self.reservation.spec.id if self.reservation else None
        return *self.pool.key, self.instance_type, self.zone, self.capacity_type, cloud_id, *options

    @cached_property
    def group_name(self) -> str:
        prefix = "-".join((*self.pool.key, self.capacity_type)).replace(".", "-")
        return labels.derived_name(prefix, "/".join(each or "" for each in self.identity), limit=56, digits=8)
