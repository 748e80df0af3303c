"""What is known of instance types: the cloud's catalogue first, and an InstanceType with the last word."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from earmark.api import labels, quantity
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.instance_type import InstanceType, InstanceTypeSpec
from earmark.api.node_marks import fact_labels, name_facts

_UNLISTED = InstanceTypeSpec()
_GOOGLE_NAME = r"[a-z]\d[a-z]?-[a-z]+(-\w+)*"


class Listed(NamedTuple):
    name: str | None
    spec: InstanceTypeSpec
    """Before overlays, with the labels that its name and size imply."""
    stated: InstanceTypeSpec
    """What an InstanceType says, which no overlay replaces."""
    corrects: bool
    """The cloud lists the type too. Otherwise the InstanceType's price is the one that overlays adjust."""


class Catalogue:
    def __init__(self, declared: Iterable[InstanceType]) -> None:
        self.declared = {each.name: each for each in declared}
        self._uncorrected: dict[str | None, Listed] = {}

    def names(self, cluster: InferenceCluster) -> list[str]:
        """The types that a pool's requirements choose from."""
        if cluster.status.cloud_name or cluster.status.catalogue:
            return sorted(cluster.status.catalogue)
        foreign = r".*\..*" if cluster.spec.cluster.source == "GKE" else _GOOGLE_NAME
        return [each for each in self.declared if not re.fullmatch(foreign, each)]

    def listed(self, cluster: InferenceCluster | None, name: str | None) -> Listed:
        if clouds := cluster.status.catalogue.get(name or "") if cluster else None:
            return self.over(name, clouds)
        if name not in self._uncorrected:
            self._uncorrected[name] = self.over(name, None)
        return self._uncorrected[name]

    def over(self, name: str | None, clouds: InstanceTypeSpec | None) -> Listed:
        declared = self.declared.get(name or "")
        is_saved_copy = declared is not None and labels.FROM_CATALOGUE in declared.metadata.annotations
        spec = (declared.spec if declared else _UNLISTED).over(clouds or _UNLISTED)
        if name:
            sizes = {each: quantity.parse(spec.capacity.get(each, 0)) for each in ("cpu", "memory", labels.NVIDIA_GPU)}
            cpus, mebibytes, gpus = sizes["cpu"], sizes["memory"] / 2**20, sizes[labels.NVIDIA_GPU]
            facts = name_facts(name) | {"cpu": -int(-cpus // 1), "memory": int(mebibytes), "gpu-count": int(gpus)}
            implied = fact_labels(facts) | {labels.ARCH: "amd64", labels.OS: "linux", labels.INSTANCE_TYPE: name}
            spec = spec.model_copy(update={"labels": implied | spec.labels})
        return Listed(name, spec, declared.spec if declared and not is_saved_copy else _UNLISTED, clouds is not None)
