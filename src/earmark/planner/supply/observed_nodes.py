"""What real Nodes have shown of each instance type. The NodeGroups' statuses remember it after the Nodes have gone."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from earmark.api import labels, quantity
from earmark.api.allocatable import boot_disk_gb
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup, NodeStatus, ObservedNode
from earmark.api.node_pool import NodePool
from earmark.planner.demand.cluster_pods import ClusterNode, ClusterPods
from earmark.planner.supply.machines import is_extended

TypeKey = tuple[str, str | None, str | None]
"""A cluster and an instance type, with the id of a reservation if its machines may have disks of their own."""

Observations = Mapping[TypeKey, Mapping[tuple[str, str], ObservedNode]]
"""For each type, by the name of a pool and its `node_settings`."""

_NOT_REQUESTED = "attachable-volumes-"
_NO_PODS = ClusterPods()


class Sighting(NamedTuple):
    """What some Nodes of one pool and type have shown."""

    cluster: str
    pool: str
    instance_type: str | None
    seen: ObservedNode
    reservation_id: str | None = None
    class_name: str | None = None


def type_key(cluster: InferenceCluster, instance_type: str | None, reservation_id: str | None) -> TypeKey:
    """Return the key of machines that are alike. On GKE, those of a reservation get whatever local SSDs it has."""
    return cluster.name, instance_type, reservation_id if cluster.spec.cluster.source == "GKE" else None


def node_settings(pool: NodePool, of_class: InferenceClass | None) -> str:
    """Digest the settings that decide what a Node of some type advertises."""
    stated = pool.model_dump_json(include={"image", "user_data", "kubelet"}, exclude_defaults=True)
    return hashlib.sha256(f"{boot_disk_gb(pool, of_class)} {stated}".encode()).hexdigest()[:16]


def is_current(node: NodeStatus) -> bool:
    """Return whether a machine was launched with the settings that a new one would get."""
    return not (node.outdated and node.outdated.reason == "Drifted")


def observation_of(node: ClusterNode, daemon_requests: Mapping[str, int]) -> ObservedNode:
    """Return what one Node shows. An amount of zero shows nothing, since a device plugin may still be starting."""
    allocatable: dict[str, int | str] = {
        name: f"{amount}m" if amount % 1000 else str(amount // 1000)
        for name, amount in node.allocatable.items()
        if amount > 0 and not name.startswith(_NOT_REQUESTED)
    }
    return ObservedNode(allocatable=allocatable, daemon_requests=dict(daemon_requests))


def combined(observations: Iterable[ObservedNode]) -> ObservedNode:
    """Return what to expect of the next Node, from what several have shown.

    Machines of one type differ a little, so the least counts. A device plugin advertises less while it starts or while
    a device is unhealthy, so there the most counts. Daemons count as far as most of the Nodes run them.
    """
    allocatable: dict[str, int | str] = {}
    totals: Counter[tuple[tuple[str, int], ...]] = Counter()
    for seen in observations:
        totals[tuple(sorted(seen.daemon_requests.items()))] += 1
        for name, amount in seen.allocatable.items():
            choose = max if is_extended(name) else min
            allocatable[name] = choose(allocatable.get(name, amount), amount, key=quantity.parse)
    usual = max(totals, key=lambda requests: (totals[requests], requests), default=())
    return ObservedNode(allocatable=dict(sorted(allocatable.items())), daemon_requests=dict(usual))


def sightings(groups: Iterable[NodeGroup], cluster_pods: Mapping[str, ClusterPods]) -> Iterator[Sighting]:
    """Yield the groups' records. Where no controller has written one, as in files, the Nodes themselves count."""
    # Files may leave out the NodeGroups, and a Node's labels then say what it is.
    ungrouped = {cluster: set(read.nodes) for cluster, read in cluster_pods.items() if not read.has_every_daemon}
    for group in groups:
        spec, seen = group.spec, group.status.observed_node
        if spec.cluster_name in ungrouped:
            ungrouped[spec.cluster_name].difference_update(node.node_name for node in group.status.nodes)
        if seen is None and (read := cluster_pods.get(spec.cluster_name, _NO_PODS)).nodes:
            seen = _seen_on(read, (node.node_name for node in group.status.nodes if is_current(node)))
        if seen:
            reservation_id = spec.reservation.id if spec.reservation else None
            yield Sighting(spec.cluster_name, spec.pool_name, spec.instance_type, seen, reservation_id, spec.class_name)
    for cluster, names in ungrouped.items():
        read = cluster_pods[cluster]
        for name in sorted(names):
            pool, instance_type = map(read.nodes[name].labels.get, (labels.POOL, labels.INSTANCE_TYPE))
            if pool and instance_type and (seen := _seen_on(read, [name])):
                yield Sighting(cluster, pool, instance_type, seen)


def _seen_on(read: ClusterPods, node_names: Iterable[str]) -> ObservedNode | None:
    registered = [name for name in node_names if name in read.nodes and read.nodes[name].allocatable]
    each_node = (observation_of(read.nodes[name], read.daemon_requests.get(name, {})) for name in registered)
    return combined(each_node) if registered else None


def observations_of(
    found: Iterable[Sighting], clusters: Iterable[InferenceCluster], classes: Iterable[InferenceClass]
) -> Observations:
    """Sort sightings by type, pool and settings, and drop those that were made under a pool's earlier settings."""
    # The Nodes of a pool that Earmark does not launch need not be alike.
    in_clouds = {cluster.name: cluster for cluster in clusters if cluster.spec.cluster.cloud}
    by_name = {of_class.name: of_class for of_class in classes}
    by_type: dict[TypeKey, dict[tuple[str, str], list[ObservedNode]]] = {}
    for sighting in found:
        if (cluster := in_clouds.get(sighting.cluster)) and (pool := cluster.pool(sighting.pool)):
            settings = node_settings(pool, by_name.get(sighting.class_name or pool.class_name or ""))
            if sighting.seen.settings in (None, settings):
                by_pool = by_type.setdefault(type_key(cluster, sighting.instance_type, sighting.reservation_id), {})
                by_pool.setdefault((pool.name, settings), []).append(sighting.seen)
    return {key: {pool: combined(seen) for pool, seen in sorted(by_pool.items())} for key, by_pool in by_type.items()}
