"""What a pod's persistent volumes ask of its node, by the rules of kube-scheduler's VolumeBinding and VolumeZone."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.kinds import parse
from earmark.api.platform_labels import CSI_ZONES, DEPRECATED_KEYS
from earmark.api.pod_affinity import NodeTerm
from earmark.api.reasons import ConditionReason, Problem
from earmark.api.storage import (
    SELECTED_NODE,
    PersistentVolume,
    PersistentVolumeClaim,
    PodVolume,
    PodWithVolumes,
    StorageClass,
)
from earmark.matching.requirements import Need, needs_of
from earmark.planner.demand.attachments import ATTACHMENT_LIMITS
from earmark.planner.demand.constraints import ANY_NODE, NodeSelectorTerms
from earmark.planner.demand.problems import no_node, unsupported_feature
from earmark.planner.demand.referenced import P, ReferencedIndex

_SOURCES = frozenset({"persistentVolumeClaim", "ephemeral", "awsElasticBlockStore", "gcePersistentDisk"})
_VOLUME_LABELS = {
    labels.ZONE: labels.ZONE,
    labels.REGION: labels.REGION,
    DEPRECATED_KEYS[labels.ZONE]: labels.ZONE,
    DEPRECATED_KEYS[labels.REGION]: labels.REGION,
}
"""The labels of a PersistentVolume that say where it is, each with the node's label that must agree."""
_NODE_LABELS = _VOLUME_LABELS | dict.fromkeys((*CSI_ZONES.values(), "topology.efs.csi.aws.com/zone"), labels.ZONE)
"""A CSI driver labels a node only once it runs there, with the value of the well-known label."""
_NO_PROVISIONER = "kubernetes.io/no-provisioner"
_MOST_TERMS = 64


@dataclass
class Volumes:
    """What all of one pod's volumes come to."""

    terms: NodeSelectorTerms = ANY_NODE
    problem: Problem | None = None
    """Why no new node would let the pod start."""
    disks: Counter[str] = field(default_factory=Counter)
    """The volumes that its node must attach, by driver."""
    ties_to_node: bool = False
    """Its replacement might not reach its data from any other node."""
    exclusive_claims: dict[str, str] = field(default_factory=dict)
    """The claims that only one node, or only one pod, can use at a time, each with that access mode."""

    def facts(self) -> Json:
        """Return the part that equal pods share, as the JSON of `VolumeFacts`. It is empty if they ask for nothing."""
        facts: Json = self.problem._asdict() if self.problem else {}
        if self.terms != ANY_NODE:
            fields = ("key", "operator", "values")
            facts["terms"] = [[dict(zip(fields, need, strict=True)) for need in term] for term in self.terms]
        if limited := {driver: count for driver, count in self.disks.items() if driver in ATTACHMENT_LIMITS}:
            facts["disks"] = limited
        return facts


class _UnusableError(Exception):
    """A volume keeps its pod off every node, or is of a kind that is not modelled."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem


def placing_volumes(volumes: Any) -> Any:
    """Drop the volumes that bear on no placement. What is malformed is kept, for validation to report."""
    if not isinstance(volumes, list):
        return volumes
    return [volume for volume in volumes if not isinstance(volume, dict) or not _SOURCES.isdisjoint(volume)]


def volumes_of(pod: Json, referenced: ReferencedIndex) -> Volumes:
    """Resolve the volumes of a Pod, or of a template for one. Raises InvalidError."""
    metadata, spec = pod.get("metadata"), pod.get("spec")
    if not (isinstance(metadata, dict) and isinstance(spec, dict) and placing_volumes(given := spec.get("volumes"))):
        return Volumes()
    resolver = _Resolver(referenced, metadata, is_bound=bool(spec.get("nodeName")))
    for volume in parse(PodWithVolumes, {"spec": {"volumes": given}}).spec.volumes:
        try:
            resolver.add(volume)
        except _UnusableError as error:
            resolver.volumes.problem = resolver.volumes.problem or error.problem
    return resolver.volumes


class _Resolver:
    """Follows one pod's volumes to their claims, and those to their PersistentVolumes or StorageClasses."""

    def __init__(self, referenced: ReferencedIndex, metadata: Json, *, is_bound: bool) -> None:
        self._referenced, self._is_bound = referenced, is_bound
        self._namespace, self._pod_name = str(metadata.get("namespace") or "default"), str(metadata.get("name", ""))
        self.volumes = Volumes()

    def add(self, volume: PodVolume) -> None:
        if source := volume.persistent_volume_claim:
            self._add_claim(source.claim_name, self._find(PersistentVolumeClaim, self._namespace, source.claim_name))
        elif volume.ephemeral:
            # A pod that has a node is placed again only as its replacement, which gets a new claim.
            name = f"{self._pod_name}-{volume.name}"
            if not self._is_bound and (made := self._referenced.parsed(PersistentVolumeClaim, self._namespace, name)):
                self._add_claim(name, made)
            else:
                self._add_unbound(volume.ephemeral.volume_claim_template)
        elif driver := volume.in_tree_driver:
            self.volumes.disks[driver] += 1
            self.volumes.ties_to_node = True  # Nothing in the cluster says which zone such a disk is in.

    def _find(self, model: type[P], namespace: str, name: str) -> P:
        if found := self._referenced.parsed(model, namespace, name):
            return found
        self._check_readable(model.__name__)
        raise _UnusableError(no_node(f"{self._title(model.__name__, name)} does not exist"))

    def _check_readable(self, kind: str) -> None:
        if kind in self._referenced.unreadable:
            message = f"Earmark cannot read this cluster's objects of kind {kind}, so it cannot place the pod's volumes"
            raise _UnusableError(Problem(ConditionReason.UNREADABLE_KIND, message))

    def _title(self, kind: str, name: str) -> str:
        """A running pod gets no event, and a name would keep it from sharing a digest with its like."""
        return f"Its {kind}" if self._is_bound else f"Its {kind} {name[:253]}"

    def _add_claim(self, name: str, claim: PersistentVolumeClaim) -> None:
        modes = claim.spec.access_modes
        if claim.metadata.deletion_timestamp:
            raise _UnusableError(no_node(f"{self._title('PersistentVolumeClaim', name)} is being deleted"))
        if volume_name := claim.spec.volume_name:
            volume = self._find(PersistentVolume, "", volume_name)
            self._add_bound(volume)
            modes = volume.spec.access_modes or modes
        else:
            self._add_unbound(claim)
        if "ReadWriteOncePod" in claim.spec.access_modes:
            self.volumes.exclusive_claims[name] = "ReadWriteOncePod"
        elif modes == ["ReadWriteOnce"]:
            self.volumes.exclusive_claims[name] = "ReadWriteOnce"

    def _add_bound(self, volume: PersistentVolume) -> None:
        self.volumes.disks[volume.spec.in_tree_driver or volume.spec.csi.driver] += 1
        for label, node_label in _VOLUME_LABELS.items():
            if value := volume.metadata.labels.get(label):  # A regional disk's has both of its zones.
                self._require([[(node_label, "In", tuple(zone.strip() for zone in value.split("__")))]])
        if required := volume.spec.node_affinity.required:
            self._require(map(_needs_of_term, required.node_selector_terms))
        if volume.spec.local is not None and not self._names_a_host:
            raise _UnusableError(unsupported_feature("a local volume whose node affinity names no host"))
        if volume.spec.host_path is not None or self._names_a_host:
            self.volumes.ties_to_node = True

    @property
    def _names_a_host(self) -> bool:
        return any((key, test) == (labels.HOSTNAME, "In") for term in self.volumes.terms for key, test, _ in term)

    def _add_unbound(self, claim: PersistentVolumeClaim) -> None:
        name = self._default_class() if claim.class_name is None else claim.class_name
        if not name:
            message = "It has a claim with no volume and no StorageClass. Name a class, or make a PersistentVolume"
            raise _UnusableError(no_node(message))
        storage_class = self._find(StorageClass, "", name)
        if storage_class.volume_binding_mode == "Immediate":
            message = (
                f"It has a claim that is not bound yet. StorageClass {name} has volumeBindingMode Immediate, so the"
                " volume comes first, and decides the node's zone"
            )
            raise _UnusableError(no_node(message))
        if storage_class.provisioner == _NO_PROVISIONER:
            raise _UnusableError(unsupported_feature(f"which volume of StorageClass {name} an unbound claim will get"))
        self.volumes.disks[storage_class.driver] += 1
        if node_name := claim.metadata.annotations.get(SELECTED_NODE):
            self._require([[(labels.HOSTNAME, "In", (node_name,))]])
        elif topologies := storage_class.allowed_topologies:
            self._require(
                [(allowed.key, "In", tuple(allowed.values)) for allowed in topology.match_label_expressions]
                for topology in topologies
            )

    def _default_class(self) -> str | None:
        """Of several defaults Kubernetes takes the newest, and then the first by name."""
        self._check_readable("StorageClass")
        ages = {}
        for name, storage_class in self._referenced.all_parsed(StorageClass).items():
            if storage_class.is_default:
                created = storage_class.metadata.creation_timestamp
                ages[name] = -created.timestamp() if created else -math.inf
        return min(sorted(ages), key=ages.__getitem__, default=None)

    def _require(self, terms: Iterable[Iterable[Need]]) -> None:
        """Narrow the pod's nodes to those that also meet one of these terms. An empty term matches no node."""
        named = [[(_NODE_LABELS.get(key, key), test, values) for key, test, values in term] for term in terms]
        both = itertools.product(self.volumes.terms, filter(None, named))
        merged = sorted(set(filter(None, (_merged([*before, *added]) for before, added in both))))
        if not merged:
            raise _UnusableError(no_node("No node can reach all of its volumes, such as two in different zones"))
        if len(merged) > _MOST_TERMS:
            raise _UnusableError(unsupported_feature(f"volumes whose node affinities have over {_MOST_TERMS} terms"))
        self.volumes.terms = tuple(merged)


def _needs_of_term(term: NodeTerm) -> Iterator[Need]:
    """The only field that a term can test is the Node's name, which the kubelet also puts in the hostname label."""
    yield from needs_of(term.match_expressions)
    yield from ((labels.HOSTNAME, test, values) for _, test, values in needs_of(term.match_fields))


def _merged(needs: list[Need]) -> tuple[Need, ...] | None:
    """Return a term with one list of allowed values for each label, or None if some label has none left."""
    allowed: dict[str, set[str]] = {}
    for key, test, values in needs:
        if test == "In":
            allowed[key] = allowed.get(key, set(values)).intersection(values)
    if not all(allowed.values()):
        return None
    lists = {(key, "In", tuple(sorted(values))) for key, values in allowed.items()}
    return tuple(sorted(lists | {need for need in needs if need[1] != "In"}))
