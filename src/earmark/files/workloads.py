"""The pods that Deployments, ReplicaSets, StatefulSets and Jobs want, beyond those that the input already holds."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from earmark.api.base import Json
from earmark.api.core import is_deleting, is_finished
from earmark.api.workloads import ClaimTemplate, WorkloadFacts
from earmark.matching.requirements import selects
from earmark.planner.demand.referenced import ReferencedIndex

_JOB_IS_OVER = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")


class Batch(NamedTuple):
    """Pods that differ only in their names."""

    document: Json
    names: list[str]


@dataclass(eq=False)
class Workload:
    """One of these objects, with the Pods of it that the input holds."""

    kind: str
    namespace: str
    name: str
    cluster: str
    """Empty if the input does not say."""
    document: Json
    facts: WorkloadFacts
    pods: list[Json] = field(default_factory=list)
    owner: "Workload | None" = None
    """The Deployment that answers for a ReplicaSet's pods."""

    def selects(self, document: Json) -> bool:
        found = document["metadata"].get("labels")
        return isinstance(found, dict) and selects(self._selector, {key: str(value) for key, value in found.items()})

    @cached_property
    def _selector(self) -> Json | None:
        return self.facts.spec.selector.dump() if self.facts.spec.selector else None

    @property
    def missing(self) -> int:
        """How many more pods its controller would make now. For a StatefulSet it is the most that it could."""
        if self.owner or is_deleting(self.document):
            return 0
        if self.kind == "StatefulSet":
            return self.facts.spec.replicas
        wanted = self._wanted_by_job() if self.kind == "Job" else self.facts.spec.replicas
        return max(0, wanted - sum(not (is_finished(pod) or is_deleting(pod)) for pod in self.pods))

    def _wanted_by_job(self) -> int:
        spec, status = self.facts.spec, self.facts.status
        if spec.suspend or any(
            found.type in _JOB_IS_OVER and str(found.status) == "True" for found in status.conditions
        ):
            return 0
        done = sum(is_finished(pod) and pod["status"]["phase"] == "Succeeded" for pod in self.pods)
        succeeded = max(status.succeeded, done)
        if spec.completions is None:  # After one success, those that run finish and no more start.
            return min(spec.parallelism, status.active) if succeeded else spec.parallelism
        return min(spec.parallelism, spec.completions - succeeded)

    @property
    def has_unlisted_pods(self) -> bool:
        """Whether its status says that it has pods, and the input holds none of them."""
        return bool(self.facts.status.replicas or self.facts.status.active) and not self.pods

    @cached_property
    def pod(self) -> Json:
        """The pod that it makes, without a name or a StatefulSet's claims."""
        template = self.facts.spec.template
        added = dict.fromkeys(("job-name", "batch.kubernetes.io/job-name"), self.name) if self.kind == "Job" else {}
        metadata = {
            "namespace": self.namespace,
            "labels": added | template.metadata.labels,
            "annotations": template.metadata.annotations,
            "ownerReferences": [{"kind": self.kind, "name": self.name, "controller": True}],
        }
        return {"metadata": metadata, "spec": template.spec}

    def batches(self, taken: set[str], referenced: ReferencedIndex) -> Iterator[Batch]:
        """Yield its missing pods, and add their names to those that are `taken` in its namespace."""
        start, missing = self.facts.spec.ordinals.start, self.missing
        numbers = range(start, start + missing) if self.kind == "StatefulSet" else itertools.count()
        free = (name for number in numbers if (name := f"{self.name}-{number}") not in taken)
        names = list(itertools.islice(free, missing))
        taken.update(names)
        claims = referenced.all_of("PersistentVolumeClaim", self.namespace)
        templates = [template.metadata.name for template in self.facts.spec.volume_claim_templates]
        by_claims: dict[tuple[str | None, ...], list[str]] = {}
        for name in names:
            existing = (claim if (claim := f"{template}-{name}") in claims else None for template in templates)
            by_claims.setdefault(tuple(existing), []).append(name)
        for own_claims, alike in by_claims.items():
            yield Batch(self._with_claims(own_claims, referenced), alike)

    def _with_claims(self, existing: tuple[str | None, ...], referenced: ReferencedIndex) -> Json:
        """Return its pod with a volume for each claim template. A new claim binds as an ephemeral volume's does."""
        volumes, templates = self.pod["spec"].get("volumes") or [], self.facts.spec.volume_claim_templates
        if not (templates and isinstance(volumes, list)):
            return self.pod
        names = [template.metadata.name for template in templates]
        volumes = [volume for volume in volumes if not (isinstance(volume, dict) and volume.get("name") in names)]
        for name, template, claim in zip(names, templates, existing, strict=True):
            if claim:
                volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim}})
            elif _is_class_known(template, referenced):
                volumes.append({"name": name, "ephemeral": {"volumeClaimTemplate": template.dump()}})
        return self.pod | {"spec": self.pod["spec"] | {"volumes": volumes}}

    def has_unknown_storage(self, referenced: ReferencedIndex) -> bool:
        return not all(_is_class_known(template, referenced) for template in self.facts.spec.volume_claim_templates)


def _is_class_known(template: ClaimTemplate, referenced: ReferencedIndex) -> bool:
    """Return whether the input has a claim's StorageClass or, if it names none, some that could be the default."""
    name, classes = template.spec.get("storageClassName"), referenced.all_of("StorageClass")
    return str(name) in classes if name else bool(classes)


class Workloads:
    """Finds the workload that answers for a Pod or a ReplicaSet."""

    def __init__(self, workloads: list[Workload], default_cluster: str) -> None:
        """Also gives a cluster to each workload that names none: its Deployment's, or else the default."""
        self._by_name: dict[tuple[str, str, str], list[Workload]] = {}
        self._by_kind: dict[tuple[str, str], list[Workload]] = {}
        for workload in workloads:
            if workload.kind != "ReplicaSet":
                workload.cluster = workload.cluster or default_cluster
            self._by_name.setdefault((workload.kind, workload.namespace, workload.name), []).append(workload)
            self._by_kind.setdefault((workload.kind, workload.namespace), []).append(workload)
        for replica_set in (workload for workload in workloads if workload.kind == "ReplicaSet"):
            owner = self._controller(replica_set.document, replica_set.namespace, replica_set.cluster, "Deployment")
            if owner and owner.kind == "Deployment":
                replica_set.owner = owner
            replica_set.cluster = replica_set.cluster or (owner.cluster if owner else default_cluster)

    def owner_of(self, pod: Json, namespace: str, cluster: str) -> Workload | None:
        """Return the workload that counts a Pod as one of its own. The Pod's cluster is empty if it names none."""
        found = self._controller(pod, namespace, cluster, "ReplicaSet")
        return found and (found.owner or found)

    def _controller(self, document: Json, namespace: str, cluster: str, adopter: str) -> Workload | None:
        """Return an object's owner or, if it has none, the workload of the kind `adopter` that would adopt it."""
        references = document["metadata"].get("ownerReferences")
        owners = [owner for owner in references if isinstance(owner, dict)] if isinstance(references, list) else []
        candidates: list[Workload] = []
        for owner in owners:
            kind, name = str(owner.get("kind")), str(owner.get("name"))
            candidates += self._by_name.get((kind, namespace, name), [])
            if kind == "ReplicaSet" and not candidates:
                # It is not in the input. A Deployment gives its ReplicaSets its own name and a hash.
                named = self._by_name.get(("Deployment", namespace, name.rpartition("-")[0]), [])
                candidates += named or self._selecting("Deployment", namespace, document)
        if not owners:
            candidates = self._selecting(adopter, namespace, document)
        here = [workload for workload in candidates if not cluster or workload.cluster == cluster]
        return here[0] if len({workload.cluster for workload in here}) == 1 else None

    def _selecting(self, kind: str, namespace: str, document: Json) -> list[Workload]:
        return [workload for workload in self._by_kind.get((kind, namespace), ()) if workload.selects(document)]
