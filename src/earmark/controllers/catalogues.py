"""The cloud's facts about the instance types that a cluster's pools use, for the cluster's status."""

import time

from earmark.api import labels
from earmark.api.base import Condition, condition
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.instance_type import InstanceTypeSpec
from earmark.clouds.cloud import Cloud, CloudError

_RETRY_SECONDS = 300


def entries_for(classes: list[InferenceClass], catalogue: dict[str, InstanceTypeSpec]) -> dict[str, InstanceTypeSpec]:
    entries = {}
    for each in classes:
        if (name := each.spec.instance_type) and (listed := catalogue.get(name)):
            gke = each.spec.provisioning.gke if each.spec.provisioning else None
            # GPUs that are attached to a plain machine are not in its price.
            attached = gke and gke.accelerator and f"{labels.INSTANCE_FACT}gpu-count" not in listed.labels
            entries[name] = listed.model_copy(update={"price": None, "spot_price": None}) if attached else listed
    return entries


class Catalogues:
    def __init__(self) -> None:
        self._failed: dict[tuple[int, str], tuple[float, Condition]] = {}

    async def read(
        self, cloud: Cloud, cluster: InferenceCluster, classes: list[InferenceClass]
    ) -> tuple[dict[str, InstanceTypeSpec], Condition]:
        """After a failure, what was last known stays."""
        source = cluster.spec.cluster
        if (failed := self._failed.get((id(cloud), cluster.uid))) and time.monotonic() < failed[0]:
            return cluster.status.catalogue, failed[1]
        try:
            catalogue = await cloud.catalogue(source.region or "", source.gke.project if source.gke else None)
        except CloudError as error:
            failure = condition("CatalogueRead", False, error.kind, f"{error}; an InstanceType can set a price instead")
            self._failed[id(cloud), cluster.uid] = time.monotonic() + _RETRY_SECONDS, failure
            return cluster.status.catalogue, failure
        return entries_for(classes, catalogue), condition("CatalogueRead", True, "Read")
