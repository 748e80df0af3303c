"""What the stored NodeGroups have shown about the supply: which zones ran short, and where devices are advertised."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup
from earmark.api.node_pool import CapacityType
from earmark.api.reasons import ConditionReason
from earmark.planner.supply.catalogue import FLEX
from earmark.planner.supply.device_plugins import PLUGINS, has_no_plugin

ZonelessKey = tuple[str, str, str | None, CapacityType]
"""A cluster, one of its pools that lists no zones, an instance type and a capacity type."""


class ZonesTried(NamedTuple):
    """The zones in which a pool that lists none has node groups of one instance type and capacity type."""

    zones: tuple[str | None, ...]
    """The most promising first. None is the group without a zone, for which the driver chooses one."""
    are_short: bool
    """The last launch has failed in all of them, and in one at least for lack of capacity."""


@dataclass(frozen=True)
class LaunchHistory:
    """The little that the supply depends on in the NodeGroups. It changes only around a failure."""

    zones_tried: Mapping[ZonelessKey, ZonesTried] = field(default_factory=dict)
    without_device_plugin: frozenset[tuple[str, str]] = frozenset()
    """Each cluster and extended resource of its cloud's catalogue that nothing there would advertise."""
    earlier_labels: Mapping[tuple[str, str, str | None], dict[str, str]] = field(default_factory=dict)
    """By cluster, pool and instance type: the labels by which release 0.1 chose a type that still has nodes."""


NO_HISTORY = LaunchHistory()


def launch_history(clusters: Iterable[InferenceCluster], groups: list[NodeGroup]) -> LaunchHistory:
    """Summarise the stored groups of the clusters whose nodes Earmark launches."""
    in_clouds = [cluster for cluster in clusters if cluster.spec.cluster.cloud]
    zoneless = {(cluster.name, pool.name) for cluster in in_clouds for pool in cluster.pools if not pool.stated_zones}
    siblings: dict[ZonelessKey, list[NodeGroup]] = {}
    promised: dict[tuple[str, str], list[NodeGroup]] = {}
    for group in groups:
        spec = group.spec
        is_unusual = spec.zone or group.status.launch_failure
        if is_unusual and not spec.reservation and (spec.cluster_name, spec.pool_name) in zoneless:
            key = spec.cluster_name, spec.pool_name, spec.instance_type, spec.capacity_type
            siblings.setdefault(key, []).append(group)
        for resource in () if spec.class_name else spec.capacity.keys() & PLUGINS.keys():
            promised.setdefault((spec.cluster_name, resource), []).append(group)
    return LaunchHistory(
        {key: _zones_tried(alike) for key, alike in siblings.items()},
        frozenset(
            (cluster.name, resource)
            for cluster in in_clouds
            for resource in PLUGINS
            if has_no_plugin(cluster, resource)
            and not _is_trusted(resource, promised.get((cluster.name, resource), []))
        ),
        {
            (spec.cluster_name, spec.pool_name, spec.instance_type): spec.type_labels
            for spec in (group.spec for group in groups)
            if spec.size and spec.type_labels and FLEX not in spec.type_labels
        },
    )


def _zones_tried(groups: list[NodeGroup]) -> ZonesTried:
    """Rank the zones: those with no failure, then the oldest shortage, and last those that failed in another way."""
    failures = {group.spec.zone: group.status.launch_failure for group in groups if group.status.launch_failure}
    working = sorted({None, *(group.spec.zone for group in groups)} - failures.keys(), key=lambda zone: zone or "")
    short = {zone for zone, failure in failures.items() if failure.reason == ConditionReason.NO_CAPACITY}
    failed = sorted(failures, key=lambda zone: (zone not in short, failures[zone].retry_time, zone or ""))
    return ZonesTried((*working, *failed), are_short=bool(short) and not working)


def _is_trusted(resource: str, promised: list[NodeGroup]) -> bool:
    """A plugin can have any name, so groups that were `promised` a resource count as one until a node lacks it."""
    lacked = (group.status.unadvertised.resources if group.status.unadvertised else [] for group in promised)
    trusted = [group for group, resources in zip(promised, lacked, strict=True) if resource not in resources]
    return any(group.status.ready for group in trusted) if len(trusted) < len(promised) else bool(trusted)
