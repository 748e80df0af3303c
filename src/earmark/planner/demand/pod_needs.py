"""What an ordinary pod needs, without everything else in it. Equal pods share one digest."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import orjson

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.engines import Toleration
from earmark.api.kinds import parse
from earmark.api.node_marks import REQUIRE_ON_DEMAND
from earmark.api.pod import ClaimSpec, PodFacts, PodSpec
from earmark.api.reasons import ConditionReason, Problem
from earmark.matching.requirements import needs_of
from earmark.planner.demand.constraints import Constraints, NodeSelectorTerms
from earmark.planner.demand.limit_ranges import with_default_requests
from earmark.planner.demand.pod_topology import (
    PodSelector,
    TopologyConstraint,
    topology_constraints,
    unmodelled_topology,
)
from earmark.planner.demand.referenced import Referenced, indexed
from earmark.planner.demand.shapes import PodShape, Request, peak_requests

_SPEC_FIELDS = [field.alias or name for name, field in PodSpec.model_fields.items()]
_CONTAINER_FIELDS = ("resources", "ports", "restartPolicy")
_CLAIMED_VOLUMES = ("persistentVolumeClaim", "ephemeral")
_PER_POD_LABELS = (
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/job-completion-index",
)
"""No two pods share these, so keeping them would make every pod a kind of its own."""


@dataclass(frozen=True, eq=False)
class PodNeeds:
    """Everything about a pod that decides where it can run."""

    shape: PodShape
    constraints: Constraints
    labels: dict[str, str]
    limits: tuple[TopologyConstraint, ...]
    priority: int
    problem: Problem | None
    """Why the planner cannot find it a node, such as a feature that it does not model."""
    order: bytes
    """The JSON that it was digested from, which also gives kinds of pod a stable order."""

    @property
    def rules(self) -> Constraints:
        """The name that `constraints` had in release 0.1."""
        return self.constraints


def unsupported_feature(what: str) -> Problem:
    return Problem(ConditionReason.UNSUPPORTED, f"Unsupported: the planner cannot model {what}")


def placing_fields(spec: Json) -> Json:
    """Return only those fields of a pod's spec that placement reads."""
    spec = {name: spec[name] for name in _SPEC_FIELDS if name in spec}
    for name in ("containers", "initContainers"):
        spec[name] = _items_with(spec.get(name), _CONTAINER_FIELDS)
    if isinstance(volumes := _items_with(spec.get("volumes"), _CLAIMED_VOLUMES), list):
        spec["volumes"] = [
            dict.fromkeys(volume) if isinstance(volume, dict) else volume for volume in volumes if volume
        ]
    return spec


def needs_for(template: Json, claims: Referenced) -> PodNeeds:
    """Digest a Pod, or a template for one, with the objects that it refers to. Raises InvalidError."""
    metadata, spec = template.get("metadata"), template.get("spec")
    claim_specs: list[Json | None] = []
    if isinstance(metadata, dict) and isinstance(spec, dict):
        namespace, spec = metadata.get("namespace") or None, placing_fields(spec)
        if not _is_admitted(template):
            spec = with_default_requests(spec, str(namespace or "default"), indexed(claims))
        metadata = {
            "namespace": namespace,
            "labels": _filtered(metadata.get("labels"), lambda key: key not in _PER_POD_LABELS),
            "annotations": _filtered(metadata.get("annotations"), lambda key: key == labels.RUNTIME_POLICY),
        }
        claim_specs = list(_claim_specs(str(namespace or "default"), spec.get("resourceClaims"), claims))
    return _shared_digest({"metadata": metadata, "spec": spec}, claim_specs)


def record_of(needs: PodNeeds) -> str:
    """Return a digest as JSON that refers to no other object: the pod's template, with the specs of its `claims`."""
    template, claim_specs = orjson.loads(needs.order)
    return orjson.dumps(template | ({"claims": claim_specs} if claim_specs else {})).decode()


def needs_of_record(record: Json) -> PodNeeds:
    """Return the digest that `record_of` was given, from its parsed JSON. Raises InvalidError."""
    template, claim_specs = {name: part for name, part in record.items() if name != "claims"}, record.get("claims")
    return _shared_digest(template, claim_specs if isinstance(claim_specs, list) else [])


def _shared_digest(template: Json, claim_specs: list[Json | None]) -> PodNeeds:
    return _digest(orjson.dumps([template, claim_specs], str, orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS))


def _is_admitted(pod: Json) -> bool:
    """Return whether an API server has stored the pod, and so has already given it its namespace's defaults."""
    status = pod.get("status")
    has_phase = isinstance(status, dict) and "phase" in status
    return has_phase or any(map(pod["metadata"].get, ("uid", "resourceVersion", "creationTimestamp")))


def _filtered(mapping: Any, keep: Callable[[str], bool]) -> Any:
    """Drop a mapping's other keys. Anything else is returned as it is, for validation to report."""
    return {key: value for key, value in mapping.items() if keep(key)} if isinstance(mapping, dict) else mapping


def _items_with(items: Any, fields: tuple[str, ...]) -> Any:
    return [_filtered(item, fields.__contains__) for item in items] if isinstance(items, list) else items


def _claim_specs(namespace: str, references: object, claims: Referenced) -> Iterator[Json | None]:
    """Yield the spec of each claim that a pod refers to, or None for one that does not exist."""
    for reference in references if isinstance(references, list) else ():
        if not isinstance(reference, dict):
            continue
        if name := reference.get("resourceClaimTemplateName"):
            template = claims.get(("ResourceClaimTemplate", namespace, str(name)), {}).get("spec")
            yield template.get("spec") if isinstance(template, dict) else None
        else:
            yield claims.get(("ResourceClaim", namespace, str(reference.get("resourceClaimName"))), {}).get("spec")


@lru_cache(maxsize=16384)
def _digest(text: bytes) -> PodNeeds:
    document, claim_specs = orjson.loads(text)
    pod = parse(PodFacts, document)
    claims = [None if claim_spec is None else parse(ClaimSpec, claim_spec) for claim_spec in claim_specs]
    spec, resources = pod.spec, _requested(pod.spec)
    requests = tuple(
        Request(
            request.name,
            exact.count,
            tuple(selector.cel.expression for selector in exact.selectors),
            exact.device_class_name,
        )
        for claim in filter(None, claims)
        for request in claim.devices.requests
        if (exact := request.exactly)
    )
    # A host port is modelled as a label of the pod, and anti-affinity on the host to that label.
    port_labels = {
        f"hostPort/{port.protocol}/{number}": ""
        for container in (*spec.containers, *spec.init_containers)
        for port in container.ports
        if (number := port.host_port or (spec.host_network and port.container_port))
    }
    port_limits = (
        TopologyConstraint(PodSelector(None, ((key, "Exists", ()),)), labels.HOSTNAME) for key in port_labels
    )
    return PodNeeds(
        shape=PodShape(requests, tuple(sorted(resources.items())), resources.get("cpu", 0)),
        constraints=Constraints(pod.metadata.namespace, tolerations=_tolerations(spec, resources), terms=_terms(pod)),
        labels=pod.metadata.labels | port_labels,
        limits=(*port_limits, *topology_constraints(pod)),
        priority=spec.priority,
        problem=next(_problems(pod, claims), None),
        order=text,
    )


def _requested(spec: PodSpec) -> dict[str, int]:
    """Return the pod's peak requests, with its own resources and its overhead."""
    init_containers = ((init.resources.requested, init.restart_policy) for init in spec.init_containers)
    peak = +Counter(peak_requests(init_containers, (container.resources.requested for container in spec.containers)))
    return dict(Counter(spec.resources.limits | dict(peak) | spec.resources.requests) + Counter(spec.overhead))


def _terms(pod: PodFacts) -> NodeSelectorTerms:
    """Merge the pod's node selector and runtime policy into each term of its required node affinity."""
    common = needs_of([], pod.spec.node_selector)
    if pod.metadata.annotations.get(labels.RUNTIME_POLICY) == "require-on-demand":
        common += REQUIRE_ON_DEMAND
    if (required := pod.spec.affinity.node_affinity.required) is None:
        return (common,)
    terms = (term for term in required.node_selector_terms if term.match_expressions and not term.match_fields)
    return tuple(common + needs_of(term.match_expressions) for term in terms)


def _tolerations(spec: PodSpec, resources: dict[str, int]) -> tuple[Toleration, ...]:
    """Return the pod's tolerations. EKS and GKE add one for the taint of each extended resource that it requests."""
    fields = [
        (toleration.key, toleration.operator, toleration.value, toleration.effect)
        for toleration in spec.tolerations
        if toleration.effect != "PreferNoSchedule"
    ]
    fields += [(name, "Exists", "", "NoSchedule") for name in sorted(resources) if "/" in name]
    return tuple(
        Toleration.model_construct(key=key, operator=operator or "Equal", value=value, effect=effect or None)
        for key, operator, value, effect in fields
    )


def _unmodelled_features(pod: PodFacts, claims: list[ClaimSpec | None]) -> Iterator[str]:
    spec, affinity = pod.spec, pod.spec.affinity
    if spec.scheduler_name not in ("default-scheduler", ""):
        yield f"scheduler {spec.scheduler_name}"
    if spec.scheduling_gates:
        yield "scheduling gates"
    required = affinity.node_affinity.required
    if required and all(term.match_fields for term in required.node_selector_terms):
        yield "a node affinity by matchFields"
    if any(volume.keys() & set(_CLAIMED_VOLUMES) for volume in spec.volumes):
        yield "the zone of a persistent volume"
    for claim in filter(None, claims):
        for request in claim.devices.requests:
            if claim.devices.constraints or not request.exactly or request.exactly.allocation_mode == "All":
                yield "a device claim with constraints, alternatives or allocationMode All"
    yield from unmodelled_topology(pod)


def _problems(pod: PodFacts, claims: list[ClaimSpec | None]) -> Iterator[Problem]:
    yield from map(unsupported_feature, _unmodelled_features(pod, claims))
    if (policy := pod.metadata.annotations.get(labels.RUNTIME_POLICY)) not in (None, "require-on-demand"):
        message = f"Annotation {labels.RUNTIME_POLICY} is {policy[:63]!r}, and the only policy is require-on-demand"
        yield Problem(ConditionReason.NO_NODE, message)
    if None in claims:
        yield Problem(ConditionReason.NO_NODE, "A ResourceClaim or ResourceClaimTemplate that it names does not exist")
