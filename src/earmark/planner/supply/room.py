"""The room on each offering's nodes: the type's capacity, corrected for its pool, its daemons and its real Nodes."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping

from earmark.api import labels, quantity
from earmark.api.allocatable import (
    OVERHEADS,
    Allocatable,
    Capacity,
    Disk,
    NodeOverhead,
    boot_disk_gb,
    default_kubelet,
    less_huge_pages,
)
from earmark.api.node_group import ObservedNode
from earmark.planner.demand.daemons import Daemons, daemon_set_name, scheduling_constraints
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.supply.filters import NodeFilter
from earmark.planner.supply.machines import Machine, demand_of, is_extended, is_gpu_resource
from earmark.planner.supply.observed_nodes import Observations, TypeKey, node_settings, type_key
from earmark.planner.supply.offerings import Offering, Pool

_LOCAL_SSD_GB = f"{labels.INSTANCE_FACT}local-nvme"
_GKE_TYPE_WITH_SSDS = re.compile(r"a2-ultragpu|a[34]x?-|z3-|.*lssd")
_MOUNTS_LOCAL_SSDS = re.compile(r"raid0|raid10|local-disks|mdadm", re.IGNORECASE)
"""Matches the user data that puts the kubelet's directory on an EC2 instance's own disks."""
_SIZE_LABELS = {"cpu": f"{labels.INSTANCE_FACT}cpu", "memory": f"{labels.INSTANCE_FACT}memory", "ephemeral-storage": ""}
"""Types are taken to lose as much of a resource as each other if they agree in this label."""


def size_nodes(pools: Iterable[Pool], daemons: Daemons, observations: Observations) -> None:
    """Give each offering its daemons, its capacity and its machine. Equal machines are one object."""
    by_cluster: dict[str, list[Pool]] = {}
    for pool in pools:
        by_cluster.setdefault(pool.cluster.name, []).append(pool)
    machines: dict[Hashable, Machine] = {}
    for cluster, its_pools in by_cluster.items():
        if its_daemons := [needs for where, needs in daemons if where in (None, cluster)]:
            _select_daemons([offering for pool in its_pools for offering in pool.offerings], its_daemons)
        for pool in its_pools:
            _size_pool(pool, observations, machines)


def _select_daemons(offerings: list[Offering], daemons: list[PodNeeds]) -> None:
    """Give each offering the daemons for which the DaemonSet controller may make a pod on its nodes."""
    by_bit = {1 << position: offering for position, offering in enumerate(offerings)}
    node_filter = NodeFilter(by_bit, reservations={})  # Access lists do not keep node agents away.
    selections = [(node_filter.possibly_allowed(scheduling_constraints(needs)), needs) for needs in daemons]
    for bit, offering in by_bit.items():
        offering.daemons = tuple(needs for mask, needs in selections if mask & bit)


def _size_pool(pool: Pool, observations: Observations, machines: dict[Hashable, Machine]) -> None:
    alike: dict[Hashable, list[Offering]] = {}
    for offering in pool.offerings:
        alike.setdefault((_type_of(offering), offering.daemons, *offering.capacity.items()), []).append(offering)
    samples = [offerings[0] for offerings in alike.values()]
    for sample in samples:
        _estimate(sample)
    observed = {sample: seen for sample in samples if observations and (seen := _observed(sample, observations))}
    shortfalls = _Shortfalls()
    for sample, seen in observed.items():
        estimate = _room(sample)
        _correct(sample, seen)
        shortfalls.add(sample, estimate - _room(sample))
    for sample, *others in alike.values():
        if observed and sample not in observed:
            sample.overhead = dict(Counter(sample.overhead) + shortfalls.expected_of(sample))
        sample.machine = _machine(sample, machines)
        for other in others:
            other.capacity, other.allocatable, other.machine = sample.capacity, sample.allocatable, sample.machine
            other.daemons, other.overhead = sample.daemons, sample.overhead


def _machine(offering: Offering, machines: dict[Hashable, Machine]) -> Machine:
    name = offering.of_class.name if offering.of_class else offering.instance_type or ""
    shapes = tuple(needs.shape for needs in offering.daemons if _takes_devices(needs))
    sizes = tuple(sorted(offering.allocatable.items())), tuple(sorted(offering.overhead.items()))
    if (key := (name, bool(offering.of_class), sizes, shapes)) not in machines:
        machines[key] = Machine(name, offering.devices, offering.allocatable, offering.overhead, shapes)
    return machines[key]


def _takes_devices(needs: PodNeeds) -> bool:
    return bool(needs.shape.requests) or any(amount and is_extended(name) for name, amount in needs.shape.resources)


def _estimate(offering: Offering) -> None:
    """Work out what the offering's Nodes will advertise, and what its daemons will take of that."""
    pool, listed = offering.pool, offering.listed
    offering.daemons = tuple(needs for needs in offering.daemons if _can_run(needs, offering))
    offering.overhead = _requests_of(offering.daemons)
    if cloud := OVERHEADS.get(pool.cluster.spec.cluster.source):
        kubelet, listed_daemons = pool.spec.kubelet or default_kubelet(), _listed_share(cloud, offering.daemons)
        allocatable = Allocatable(cloud, kubelet, listed.spec, listed.stated.capacity, listed_daemons)
        offering.capacity = offering.capacity | allocatable.capacity(_disk_of(offering))
    offering.capacity = offering.allocatable = less_huge_pages(offering.capacity, listed.stated.capacity)


def _can_run(daemon: PodNeeds, offering: Offering) -> bool:
    """Return whether a node has the devices that a daemon asks for. If not, its pod stays pending and takes nothing."""
    if not _takes_devices(daemon):
        return True
    machine = Machine("", offering.devices, offering.capacity, {})
    extended = {name: amount for name, amount in daemon.shape.resources if is_extended(name)}
    has_resources = all(map(int.__ge__, machine.room(machine.capacity, list(extended)), extended.values()))
    return has_resources and machine.takes(daemon.shape._replace(resources=()))


def _requests_of(daemons: Iterable[PodNeeds]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for needs in daemons:
        total.update(demand_of(needs.shape))
    return dict(total)


def _listed_share(cloud: NodeOverhead, daemons: tuple[PodNeeds, ...]) -> Mapping[str, int]:
    """Return how much of what the catalogue sets aside for the cloud's own pods these daemons stand for."""
    own = [needs for needs in daemons if needs.constraints.namespace in cloud.daemon_namespaces]
    if cloud.core_daemon_sets and cloud.core_daemon_sets <= set(map(daemon_set_name, own)):
        return cloud.set_aside
    return _requests_of(own)


def _type_of(offering: Offering) -> TypeKey:
    reservation_id = offering.reservation.spec.id if offering.reservation else None
    return type_key(offering.pool.cluster, offering.instance_type, reservation_id)


def _disk_of(offering: Offering) -> Disk | None:
    """Return the disk that the driver would put under the kubelet, or None if that is unknown."""
    pool, local_ssds = offering.pool.spec, offering.listed.spec.labels.get(_LOCAL_SSD_GB, "")
    is_on_gke = offering.pool.cluster.spec.cluster.source == "GKE"
    if local_ssds.isdecimal() and int(local_ssds) and (is_on_gke or _MOUNTS_LOCAL_SSDS.search(pool.user_data or "")):
        return Disk(int(local_ssds), is_local_ssd=True)
    has_ssds = _GKE_TYPE_WITH_SSDS.match(offering.instance_type or "")
    may_have_ssds = offering.reservation and not pool.disk_size_gb
    return None if is_on_gke and (has_ssds or may_have_ssds) else Disk(boot_disk_gb(pool, offering.of_class))


def _observed(offering: Offering, observations: Observations) -> ObservedNode | None:
    """Return what Nodes of the offering's type and settings have shown. Another pool's may have run other daemons."""
    if not (by_pool := observations.get(_type_of(offering))):
        return None
    settings = node_settings(offering.pool.spec, offering.of_class)
    if own := by_pool.get((offering.pool.spec.name, settings)):
        return own
    other = next((seen for (_, its_settings), seen in by_pool.items() if its_settings == settings), None)
    basic = {name: amount for name, amount in other.allocatable.items() if not is_extended(name)} if other else {}
    return ObservedNode(allocatable=basic) if basic else None


def _correct(offering: Offering, seen: ObservedNode) -> None:
    """Put a real Node's figures in the place of the estimate."""
    offering.allocatable = offering.capacity | dict(_real_amounts(offering, seen))
    offering.overhead = dict(Counter(offering.overhead) | Counter(seen.daemon_requests))


def _real_amounts(offering: Offering, seen: ObservedNode) -> Iterator[tuple[str, int | str]]:
    listed, expected = offering.listed, offering.capacity
    from_overlays: Capacity = {
        name: amount for name, amount in expected.items() if is_extended(name) and name not in listed.spec.capacity
    }
    stated = from_overlays | listed.stated.capacity
    for name, amount in seen.allocatable.items():
        if name in stated:  # The platform team may be keeping room back on purpose.
            amount = min(amount, stated[name], key=quantity.parse)
        if is_gpu_resource(name) and name in expected:  # A Node leaves out a GPU that has failed.
            amount = max(amount, expected[name], key=quantity.parse)
        yield name, amount


def _room(offering: Offering) -> Counter[str]:
    """Return what is left for pods of each resource that nodes lose to the system, in thousandths."""
    names = (name for name in _SIZE_LABELS if name in offering.allocatable)
    return Counter(
        {name: quantity.millis(offering.allocatable[name]) - offering.overhead.get(name, 0) for name in names}
    )


class _Shortfalls:
    """By how much a pool's real Nodes have fallen short of the estimates.

    A cloud sells a dozen types of each size. Once two have fallen short, the others are not tried one by one.
    """

    def __init__(self) -> None:
        self._by_size: dict[tuple[str, str | None], dict[str | None, int]] = {}

    def add(self, offering: Offering, shortfall: Counter[str]) -> None:
        for size in self._sizes(offering):
            self._by_size.setdefault(size, {})[offering.instance_type] = shortfall[size[0]]

    def expected_of(self, offering: Offering) -> Counter[str]:
        seen = ((size[0], self._by_size.get(size, {})) for size in self._sizes(offering))
        return Counter({resource: min(by_type.values()) for resource, by_type in seen if len(by_type) > 1})

    @staticmethod
    def _sizes(offering: Offering) -> list[tuple[str, str | None]]:
        return [(resource, offering.listed.spec.labels.get(label)) for resource, label in _SIZE_LABELS.items()]
