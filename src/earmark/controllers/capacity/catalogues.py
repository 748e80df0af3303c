"""The cloud's facts about the instance types that a cluster's pools use, for the cluster's status."""

from earmark.api import labels
from earmark.api.base import Condition, Json, condition
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import MAX_CATALOGUE, InferenceCluster
from earmark.api.instance_type import InstanceType, InstanceTypeSpec
from earmark.api.node_group import NodeGroup
from earmark.clouds.cloud import Cloud, CloudError
from earmark.controllers.runtime.store import Store
from earmark.planner.supply.catalogue import Catalogue
from earmark.planner.supply.pools import could_choose

_RETRY_SECONDS = 300


def entries_for(
    cluster: InferenceCluster,
    groups: list[NodeGroup],
    classes: list[InferenceClass],
    declared: Catalogue,
    clouds: dict[str, InstanceTypeSpec],
) -> dict[str, InstanceTypeSpec]:
    """The types in use, and as many as fit of those that a pool's requirements could choose, the cheapest first."""
    named = {each.class_name for each in cluster.pools}
    wanted = [each.spec.instance_type for each in classes if each.name in named] + [
        e.spec.instance_type for e in groups
    ]
    if choosing := [each for each in cluster.pools if each.requirements]:
        listed = (declared.over(name, each) for name, each in clouds.items())
        chosen = [each for each in listed if any(could_choose(pool, each) for pool in choosing)]
        wanted += [each.name for each in sorted(chosen, key=lambda e: (float(e.spec.price or "inf"), e.name))]
    entries = {name: clouds[name] for name in list(dict.fromkeys(wanted))[:MAX_CATALOGUE] if name in clouds}
    for each in classes:
        if (name := each.spec.instance_type) in entries:
            gke, entry = each.spec.provisioning.gke if each.spec.provisioning else None, entries[name]
            # Its GPUs are claimed through DRA, and no device plugin advertises them.
            changes: Json = {"capacity": {k: v for k, v in entry.capacity.items() if k != labels.NVIDIA_GPU}}
            if gke and gke.accelerator and labels.GKE_ACCELERATOR not in entry.labels:
                changes |= {"price": None, "spot_price": None}  # GPUs attached to a plain machine are not in its price.
            entries[name] = entry.model_copy(update=changes)
    return entries


class Catalogues:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._failed: dict[tuple[int, str], tuple[float, Condition]] = {}

    async def read(
        self, cloud: Cloud, cluster: InferenceCluster, groups: list[NodeGroup]
    ) -> tuple[dict[str, InstanceTypeSpec], Condition]:
        """After a failure, what was last known stays."""
        source = cluster.spec.cluster
        if (failed := self._failed.get((id(cloud), cluster.uid))) and self._store.clock.monotonic() < failed[0]:
            return cluster.status.catalogue, failed[1]
        try:
            catalogue = await cloud.catalogue(source.region or "", source.gke.project if source.gke else None)
        except CloudError as error:
            failure = condition("CatalogueRead", False, error.kind, f"{error}; an InstanceType can set a price instead")
            self._failed[id(cloud), cluster.uid] = self._store.clock.monotonic() + _RETRY_SECONDS, failure
            return cluster.status.catalogue, failure
        classes, declared = self._store.all(InferenceClass), Catalogue(self._store.all(InstanceType))
        return entries_for(cluster, groups, classes, declared, catalogue), condition("CatalogueRead", True, "Read")
