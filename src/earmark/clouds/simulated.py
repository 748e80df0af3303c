"""A cloud that exists in a file. It keeps the books and refuses what a real one would; a Datacenter runs the rest."""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Literal, Protocol

from earmark.api import labels
from earmark.api.base import Json, Model, Quantity
from earmark.api.capacity_reservation import CapacityReservationSpec, CapacityReservationStatus
from earmark.api.inference_class import Device, InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.instance_type import InstanceTypeSpec
from earmark.api.node_group import NodeGroup
from earmark.api.providers import PROVIDERS
from earmark.clouds.cloud import CloudError, Instance, Listing
from earmark.clouds.purchases import Purchase, Purchases
from earmark.kube.kubeconfig import Kubeconfig
from earmark.workloads.nodes import node_labels, node_taints

PROVISIONER = "earmark.dev/simulated"


class MachineTemplate(Model):
    instance_type: str = ""
    labels: dict[str, str] = {}
    taints: list[Json] = []
    devices: list[Device] = []
    capacity: dict[str, Quantity] = {}


class SimulatedGroup(Model):
    template: MachineTemplate
    machines: dict[str, str | None] = {}
    """Each one's name, and the reservation that it sits in."""


class Books(Model):
    format_version: Literal[1] = 1
    clusters: dict[str, dict[str, SimulatedGroup]] = {}


class Datacenter(Protocol):
    def run_cluster(self, name: str, machines: dict[str, MachineTemplate]) -> Kubeconfig | None:
        """Have the cluster run with exactly these machines. None until it is up."""

    async def destroy_cluster(self, name: str) -> None: ...


class SimulatedCloud:
    simulated = True
    poll_seconds = 1.0

    def __init__(
        self,
        datacenter: Datacenter,
        purchases: Callable[[], Purchases],
        books: Books,
        save: Callable[[Books], None],
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self._datacenter, self._purchases, self._save, self._clock = datacenter, purchases, save, clock
        self._clusters = {name: dict(groups) for name, groups in books.clusters.items()}
        every = (group for groups in self._clusters.values() for group in groups.values())
        self._used = Counter(sits_in for each in every for sits_in in each.machines.values())

    def resume(self) -> bool:
        """Start what was running. Returns whether all of it is up."""
        return None not in [self._run(name) for name in self._clusters]

    def _run(self, cluster: str) -> Kubeconfig | None:
        groups = self._clusters[cluster].values()
        return self._datacenter.run_cluster(cluster, {name: each.template for each in groups for name in each.machines})

    def _record(self, cluster: str, name: str, group: SimulatedGroup | None) -> None:
        groups = self._clusters.get(cluster)
        if groups is None or groups.get(name) == group:
            return
        self._used.subtract(groups[name].machines.values() if name in groups else ())
        if group is None:
            del groups[name]
        else:
            self._used.update(group.machines.values())
            groups[name] = group
        self._save(Books(clusters=self._clusters))
        self._run(cluster)

    def _purchase(self, identity: str) -> Purchase | None:
        return next((each for each in self._purchases().reservations if each.identity == identity), None)

    def _is_reclaimed(self, purchase: Purchase) -> bool:
        return purchase.reclaim_time is not None and purchase.reclaim_time <= self._clock()

    def _available(self, purchase: Purchase) -> int:
        if purchase.state(self._clock()) != "Active":
            return 0
        return max(0, purchase.count - purchase.used_by_others - self._used[purchase.identity])

    async def read_reservation(
        self, spec: CapacityReservationSpec, clusters: Sequence[InferenceCluster]
    ) -> CapacityReservationStatus | None:
        purchase = self._purchase(spec.id)
        return self._status(purchase) if purchase and purchase.region == spec.region else None

    async def list_reservations(self, clusters: Sequence[InferenceCluster]) -> list[Listing]:
        source = clusters[0].spec.cluster
        here = (
            each
            for each in self._purchases().reservations
            if (each.provider, each.region) == (source.source, source.region)
        )
        return [Listing(each.spec, self._status(each)) for each in here]

    async def catalogue(self, region: str, project: str | None = None) -> dict[str, InstanceTypeSpec]:
        return {}

    def _status(self, purchase: Purchase) -> CapacityReservationStatus:
        return CapacityReservationStatus(
            state=purchase.state(self._clock()),
            instance_type=purchase.instance_type,
            zone=purchase.zone,
            total=purchase.count,
            available=self._available(purchase),
            used=self._used[purchase.identity],
            start_time=purchase.start_time,
            end_time=purchase.end_time,
            reclaim_time=purchase.reclaim_time,
            tags=purchase.tags,
            owner_id=purchase.owner_id or purchase.project,
            instance_match_criteria=purchase.instance_match_criteria,
        )

    async def ensure_cluster(self, cluster: InferenceCluster) -> Kubeconfig | None:
        if cluster.name not in self._clusters:
            self._clusters[cluster.name] = {}
            self._save(Books(clusters=self._clusters))
        return self._run(cluster.name)

    async def find_cluster(self, cluster: InferenceCluster) -> Kubeconfig | None:
        return self._run(cluster.name) if cluster.name in self._clusters else None

    async def delete_cluster(self, cluster: InferenceCluster) -> bool:
        if (groups := self._clusters.pop(cluster.name, None)) is not None:
            self._used.subtract(sits_in for each in groups.values() for sits_in in each.machines.values())
            self._save(Books(clusters=self._clusters))
        await self._datacenter.destroy_cluster(cluster.name)
        return True

    async def ensure_storage(self, cluster: InferenceCluster) -> Json | None:
        return {"provisioner": PROVISIONER}

    def _group(self, group: NodeGroup) -> SimulatedGroup | None:
        return self._clusters.get(group.spec.cluster_name, {}).get(group.name)

    def _set_machines(self, group: NodeGroup, machines: dict[str, str | None]) -> None:
        if known := self._group(group):
            self._record(
                group.spec.cluster_name, group.name, SimulatedGroup(template=known.template, machines=machines)
            )

    async def ensure_group(self, cluster: InferenceCluster, group: NodeGroup, of_class: InferenceClass) -> bool:
        spec, known, region = group.spec, self._group(group), cluster.spec.cluster.region or ""
        purchase = self._purchase(spec.reservation.id) if spec.reservation else None
        zone = spec.zone or PROVIDERS[cluster.spec.cluster.source].zone_in(region, "a")
        place = {labels.REGION: region, labels.ZONE: zone, labels.INSTANCE_TYPE: spec.instance_type or ""}
        template = MachineTemplate(
            instance_type=spec.instance_type or "",
            capacity={k: v for k, v in spec.capacity.items() if k not in self._purchases().missing_resources},
            labels=spec.type_labels
            | node_labels(group, of_class, block=purchase is not None and purchase.type == "CapacityBlock")
            | place,
            taints=node_taints(group, of_class),
            devices=of_class.spec.devices,
        )
        self._record(
            cluster.name, group.name, SimulatedGroup(template=template, machines=known.machines if known else {})
        )
        return True

    async def instances(self, cluster: InferenceCluster, group: NodeGroup) -> list[Instance]:
        machines: dict[str, str | None] = {}
        for name, sits_in in known.machines.items() if (known := self._group(group)) else ():
            purchase = self._purchase(sits_in) if sits_in else None
            # A block takes its machines with it. Any other reservation leaves them running, on demand.
            if not (purchase and self._is_reclaimed(purchase)):
                machines[name] = sits_in if purchase and purchase.state(self._clock()) == "Active" else None
        self._set_machines(group, machines)
        for name in [name for name, sits_in in machines.items() if not sits_in]:
            if known and (opened := self._open(group, known.template)):  # It takes in a running machine as well.
                self._set_machines(group, machines := machines | {name: opened})
        return [Instance(name, name, sits_in) for name, sits_in in machines.items()]

    async def resize(self, cluster: InferenceCluster, group: NodeGroup, size: int) -> None:
        while (known := self._group(group)) and len(known.machines) < size:
            launch = known.template.instance_type, known.template.labels[labels.ZONE], group.spec.capacity_type
            for fault in self._purchases().launch_failures:
                if fault.hits(*launch):
                    raise CloudError(fault.error, f"the simulated cloud fails to launch {launch[0]} in {launch[1]}")
            sits_in = (
                self._targeted(group, known.template) if group.spec.reservation else self._open(group, known.template)
            )
            self._set_machines(group, known.machines | {f"{group.name}-{secrets.token_hex(3)}": sits_in})
        if known is None and size:
            raise CloudError("Gone", f"node group {group.name} does not exist")

    def _targeted(self, group: NodeGroup, template: MachineTemplate) -> str:
        assert group.spec.reservation
        identity = group.spec.reservation.id
        purchase = self._purchase(identity)
        if purchase is None or purchase.state(self._clock()) != "Active" or self._is_reclaimed(purchase):
            raise CloudError("Gone", f"reservation {identity} is not active")
        if not _matches(purchase, template):
            raise CloudError("Refused", f"reservation {identity} is for {purchase.instance_type} in {purchase.zone}")
        if not self._available(purchase):
            raise CloudError("ReservationFull", f"reservation {identity} has no free slot")
        return identity

    def _open(self, group: NodeGroup, template: MachineTemplate) -> str | None:
        if group.spec.capacity_type != "on-demand" or group.spec.open_reservations == "Ignore":
            return None
        for each in self._purchases().reservations:
            is_open = each.instance_match_criteria == "open" and each.type == "OnDemand"
            if is_open and _matches(each, template) and self._available(each):
                return each.identity
        return None

    async def remove_instance(self, cluster: InferenceCluster, group: NodeGroup, instance: Instance) -> None:
        if known := self._group(group):
            self._set_machines(group, {name: each for name, each in known.machines.items() if name != instance.id})

    async def delete_group(self, cluster: InferenceCluster, group: NodeGroup) -> bool:
        self._record(cluster.name, group.name, None)
        return True


def _matches(purchase: Purchase, template: MachineTemplate) -> bool:
    return (purchase.instance_type, purchase.zone) == (template.instance_type, template.labels[labels.ZONE])
