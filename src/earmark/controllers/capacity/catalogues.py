"""Reads the cloud's facts about the instance types that a cluster's pools use, for the cluster's status."""

from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Condition
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import MAX_CATALOGUE, InferenceCluster
from earmark.api.instance_type import InstanceType, InstanceTypeSpec
from earmark.api.node_group import NodeGroup
from earmark.api.reasons import ConditionReason
from earmark.clouds.cloud import Cloud, CloudError
from earmark.clouds.records import UNREADABLE
from earmark.controllers.runtime.conditions import met, unmet
from earmark.controllers.runtime.store import Store
from earmark.planner.supply.catalogue import Catalogue
from earmark.planner.supply.pool_requirements import could_choose

_RETRY_SECONDS = 300


def entries_for(
    cluster: InferenceCluster,
    groups: list[NodeGroup],
    classes: list[InferenceClass],
    declared: Catalogue,
    clouds: dict[str, InstanceTypeSpec],
) -> dict[str, InstanceTypeSpec]:
    """Choose the entries of the cloud's catalogue, `clouds`, that the cluster's status holds.

    The types in use come first. Then come those that a pool's requirements could choose, as many as fit. Those go
    without their fallback zones, which matter only once a launch has failed.
    """
    class_names = {pool.class_name for pool in cluster.pools}
    wanted = [of_class.spec.instance_type for of_class in classes if of_class.name in class_names]
    wanted += [group.spec.instance_type for group in groups]
    in_use = set(wanted)
    wanted += _choosable_types(cluster, declared, clouds)
    entries = {name: clouds[name].shortened() for name in list(dict.fromkeys(wanted))[:MAX_CATALOGUE] if name in clouds}
    for unused in entries.keys() - in_use:
        entries[unused] = entries[unused].model_copy(update={"fallback_zones": None})
    for of_class in classes:
        if (name := of_class.spec.instance_type) in entries:
            entries[name] = _as_used_by(of_class, entries[name])
    return entries


def _choosable_types(cluster: InferenceCluster, declared: Catalogue, listed: dict[str, InstanceTypeSpec]) -> list[str]:
    """Name the instance types that meet the requirements of any pool, the cheapest first."""
    pools = [pool for pool in cluster.pools if pool.requirements]
    if not pools:
        return []
    entries = (declared.over(name, spec) for name, spec in listed.items())
    choosable = [entry for entry in entries if any(could_choose(pool, entry) for pool in pools)]
    choosable.sort(key=lambda entry: (float(entry.spec.price or "inf"), entry.name))
    return [entry.name for entry in choosable if entry.name]


def _as_used_by(of_class: InferenceClass, entry: InstanceTypeSpec) -> InstanceTypeSpec:
    gke = of_class.spec.provisioning.gke if of_class.spec.provisioning else None
    if gke and gke.accelerator and labels.GKE_ACCELERATOR not in entry.labels:
        # GPUs attached to a plain machine are not in its price.
        entry = entry.model_copy(update={"price": None, "spot_price": None})
    return entry.without_gpu_resource()  # A class's GPUs are claimed through DRA.


async def _ask(cloud: Cloud, cluster: InferenceCluster) -> dict[str, InstanceTypeSpec]:
    """Return the catalogue of the cluster's region. An answer that cannot be read is a CloudError too."""
    source = cluster.spec.cluster
    try:
        return await cloud.catalogue(source.region or "", source.gke.project if source.gke else None)
    except UNREADABLE as error:
        raise CloudError(
            "Unavailable", f"the cloud's catalogue has a form that Earmark cannot read: {error!r}"
        ) from error


class _Failure(NamedTuple):
    cloud: Cloud
    """New credentials give a new driver, which is tried at once."""
    retry_at: float
    condition: Condition


class Catalogues:
    """Reads each cluster's catalogue, and waits five minutes before it asks again after a failure."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._failures: dict[str, _Failure] = {}
        """By the cluster's uid."""
        self._zone_ids: dict[str, dict[str, str] | None] = {}
        """By the cluster's name."""

    def zone_ids(self, cluster: InferenceCluster) -> dict[str, str] | None:
        """Return the cluster's `status.zoneIds`, as of the last time that its catalogue could be read."""
        return self._zone_ids.get(cluster.name, cluster.status.zone_ids)

    async def read(
        self, cloud: Cloud, cluster: InferenceCluster, groups: list[NodeGroup]
    ) -> tuple[dict[str, InstanceTypeSpec], Condition]:
        """Return the cluster's catalogue and the `CatalogueRead` condition. After a failure, the last one stays."""
        failure = self._failures.get(cluster.uid)
        if failure and failure.cloud is cloud and self._store.clock.monotonic() < failure.retry_at:
            return cluster.status.catalogue, failure.condition
        try:
            listed = await _ask(cloud, cluster)
        except CloudError as error:
            message = f"{error}; an InstanceType can set a price instead"
            unread = unmet("CatalogueRead", ConditionReason(error.kind), message)
            self._failures[cluster.uid] = _Failure(cloud, self._store.clock.monotonic() + _RETRY_SECONDS, unread)
            return cluster.status.catalogue, unread
        self._failures.pop(cluster.uid, None)
        self._zone_ids[cluster.name] = next((spec.zone_ids for spec in listed.values()), None)
        classes, declared = self._store.all(InferenceClass), Catalogue(self._store.all(InstanceType))
        return entries_for(cluster, groups, classes, declared, listed), met("CatalogueRead", "Read")
