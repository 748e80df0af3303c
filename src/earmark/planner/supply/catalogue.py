"""What is known of instance types: the cloud's catalogue first, and an InstanceType with the last word."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from earmark.api import labels, quantity
from earmark.api.expected_labels import ExpectedLabels, Unknown
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.instance_type import DETAILED_FACTS, InstanceType, InstanceTypeSpec
from earmark.api.node_marks import fact_labels, name_facts
from earmark.api.providers import EKS, PROVIDERS

FLEX = f"{labels.INSTANCE_FACT}capability-flex"
"""Every type has this label, so a NodeGroup without it was written by release 0.1."""

_UNLISTED = InstanceTypeSpec()
_ON_EVERY_EC2_TYPE = f"{labels.INSTANCE_FACT}encryption-in-transit-supported"
_NOT_RECORDED = dict.fromkeys(
    (labels.INSTANCE_FACT + name for name in DETAILED_FACTS),
    Unknown("the catalogue was saved by an older release; run `earmark catalog` again", exists=False),
)


class Listed(NamedTuple):
    """One instance type, as the cloud and the platform team together describe it."""

    name: str | None
    spec: InstanceTypeSpec
    """Before overlays, with the labels that its name and size imply."""
    stated: InstanceTypeSpec
    """What an InstanceType says, which no overlay replaces."""
    corrects: bool
    """The cloud lists the type too. Otherwise the InstanceType's price is the one that overlays adjust."""
    unknown: Mapping[str, Unknown] = {}
    """The labels that the cloud has a value for, and that its saved entry lacks."""
    is_closed: bool = False
    """The pool's requirements rule it out by a label that was not known when its nodes were launched."""

    @property
    def labels(self) -> ExpectedLabels:
        return ExpectedLabels(self.spec.labels, self.unknown)


class Catalogue:
    """Looks instance types up, merging each cluster's catalogue with the InstanceType objects."""

    def __init__(self, declared: Iterable[InstanceType]) -> None:
        self.declared = {instance_type.name: instance_type for instance_type in declared}
        self._declared_only: dict[str | None, Listed] = {}

    def names(self, cluster: InferenceCluster) -> list[str]:
        """Return the types that a pool's requirements choose from: its cloud's, or else those declared for it."""
        if cluster.status.cloud_name or cluster.status.catalogue:
            return sorted(cluster.status.catalogue)
        provider = PROVIDERS.get(cluster.spec.cluster.source)
        return [name for name in self.declared if not (provider and provider.is_foreign_type(name))]

    def listed(self, cluster: InferenceCluster | None, name: str | None) -> Listed:
        """Describe a type as it is in one cluster. A type that nobody has described has no price and no size."""
        if cluster and (from_cloud := cluster.status.catalogue.get(name or "")):
            return self.over(name, from_cloud)
        if name not in self._declared_only:
            self._declared_only[name] = self.over(name, None)
        return self._declared_only[name]

    def over(self, name: str | None, clouds: InstanceTypeSpec | None) -> Listed:
        """Lay a type's InstanceType, if it has one, over what the cloud says of it."""
        declared = self.declared.get(name or "")
        spec = (declared.spec if declared else _UNLISTED).over(clouds or _UNLISTED)
        if name:
            spec = spec.model_copy(update={"labels": _implied_labels(name, spec) | spec.labels})
        is_saved_copy = declared is not None and labels.FROM_CATALOGUE in declared.metadata.annotations
        is_of_ec2 = (clouds or is_saved_copy) and re.fullmatch(EKS.instance_type_pattern, name or "")
        unknown = _NOT_RECORDED if is_of_ec2 and _ON_EVERY_EC2_TYPE not in spec.labels else {}
        stated = declared.spec if declared and not is_saved_copy else _UNLISTED
        return Listed(name, spec, stated, clouds is not None, unknown)


def _implied_labels(name: str, spec: InstanceTypeSpec) -> dict[str, str]:
    """Return the well-known labels that follow from a type's name and size."""
    cpus, memory, gpus = (quantity.parse(spec.capacity.get(key, 0)) for key in ("cpu", "memory", labels.NVIDIA_GPU))
    facts = name_facts(name) | {"cpu": math.ceil(cpus), "memory": int(memory / 2**20), "gpu-count": int(gpus)}
    implied = {labels.ARCH: "amd64", labels.OS: "linux", labels.INSTANCE_TYPE: name, labels.TENANCY: "default"}
    implied[FLEX] = "true" if "-flex" in str(facts["family"]) else "false"
    if gpus or spec.labels.get(f"{labels.INSTANCE_FACT}gpu-manufacturer") == "nvidia":
        implied[labels.NVIDIA_PRESENT] = "true"
    return fact_labels(facts) | implied
