"""What an ordinary pod needs, without everything else in it. Equal pods share one digest."""

import json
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
from earmark.api.reasons import Problem
from earmark.matching.requirements import needs_of
from earmark.planner.demand.attachments import attachment_limits
from earmark.planner.demand.constraints import Constraints, NodeSelectorTerms
from earmark.planner.demand.device_claims import claim_specs_of, device_requests, unmodelled_claims
from earmark.planner.demand.host_ports import host_ports
from earmark.planner.demand.limit_ranges import with_default_requests
from earmark.planner.demand.pod_topology import (
    PER_POD_LABELS,
    NodePreference,
    TopologyConstraint,
    node_preferences,
    topology_constraints,
    unmodelled_topology,
)
from earmark.planner.demand.problems import no_node
from earmark.planner.demand.problems import unsupported_feature as unsupported_feature
from earmark.planner.demand.referenced import Referenced, indexed
from earmark.planner.demand.resizing import with_held_requests
from earmark.planner.demand.shapes import PodShape, peak_requests
from earmark.planner.demand.volumes import Volumes, volumes_of

_SPEC_FIELDS = [field.alias or name for name, field in PodSpec.model_fields.items()]
CONTAINER_FIELDS = ("resources", "ports", "restartPolicy")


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
    preferred_nodes: tuple[NodePreference, ...] = ()

    @property
    def rules(self) -> Constraints:
        """The name that `constraints` had in release 0.1."""
        return self.constraints


def placing_fields(spec: Json, container_fields: tuple[str, ...] = CONTAINER_FIELDS) -> Json:
    """Return only those fields of a pod's spec that its digest is made from."""
    spec = {name: spec[name] for name in _SPEC_FIELDS if name in spec}
    for name in ("containers", "initContainers"):
        spec[name] = _items_with(spec.get(name), container_fields)
    return spec


def needs_for(template: Json, claims: Referenced, volumes: Volumes | None = None) -> PodNeeds:
    """Digest a Pod, or a template for one, with the objects that it refers to. Raises InvalidError.

    A caller that has resolved the pod's `volumes` already passes them in.
    """
    metadata, spec, referenced = template.get("metadata"), template.get("spec"), indexed(claims)
    if not (isinstance(metadata, dict) and isinstance(spec, dict)):
        return _shared_digest({"metadata": metadata, "spec": spec}, [])
    namespace, spec = str(metadata.get("namespace") or "default"), placing_fields(with_held_requests(template))
    facts = {
        "metadata": {
            "namespace": metadata.get("namespace") or None,
            "labels": _filtered(metadata.get("labels"), lambda key: key not in PER_POD_LABELS),
            "annotations": _filtered(metadata.get("annotations"), lambda key: key == labels.RUNTIME_POLICY),
        },
        "spec": spec if _is_admitted(template) else with_default_requests(spec, namespace, referenced),
    }
    if of_volumes := (volumes or volumes_of(template, referenced)).facts():
        facts["volumes"] = of_volumes
    return _shared_digest(facts, list(claim_specs_of(template, namespace, referenced)))


def record_of(needs: PodNeeds) -> str:
    """Return a digest as JSON that refers to no other object: the pod's template, with the specs of its `claims`."""
    template, claim_specs = orjson.loads(needs.order)
    return orjson.dumps(template | ({"claims": claim_specs} if claim_specs else {})).decode()


def needs_of_record(record: Json) -> PodNeeds:
    """Return the digest that `record_of` was given, from its parsed JSON. Raises InvalidError."""
    template, claim_specs = {name: part for name, part in record.items() if name != "claims"}, record.get("claims")
    return _shared_digest(template, claim_specs if isinstance(claim_specs, list) else [])


def _shared_digest(template: Json, claim_specs: list[Json | None]) -> PodNeeds:
    try:
        text = orjson.dumps([template, claim_specs], str, orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError:  # A file may hold a number beyond 64 bits, which the slower encoder takes.
        text = json.dumps([template, claim_specs], default=str, skipkeys=True).encode()
    return _digest(text)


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


@lru_cache(maxsize=16384)
def _digest(text: bytes) -> PodNeeds:
    document, claim_specs = orjson.loads(text)
    pod = parse(PodFacts, document)
    claims = [None if claim_spec is None else parse(ClaimSpec, claim_spec) for claim_spec in claim_specs]
    spec, resources = pod.spec, _requested(pod.spec)
    requests, own_terms = tuple(device_requests(filter(None, claims))), _terms(pod)
    terms = tuple(own + needs_of(of_volumes) for own in own_terms for of_volumes in pod.volumes.terms)
    tolerations = _tolerations(spec, resources)
    port_labels, port_limits = host_ports(spec)
    disk_labels, disk_limits = attachment_limits(pod.volumes.disks)
    return PodNeeds(
        shape=PodShape(requests, tuple(sorted(resources.items())), resources.get("cpu", 0)),
        constraints=Constraints(pod.metadata.namespace, tolerations=tolerations, terms=terms),
        labels=pod.metadata.labels | port_labels | disk_labels,
        limits=(*port_limits, *disk_limits, *topology_constraints(pod, own_terms, tolerations)),
        priority=spec.priority,
        problem=next(_problems(pod, claims), None),
        order=text,
        preferred_nodes=node_preferences(pod),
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
    yield from unmodelled_claims(filter(None, claims))
    yield from unmodelled_topology(pod)


def _problems(pod: PodFacts, claims: list[ClaimSpec | None]) -> Iterator[Problem]:
    yield from map(unsupported_feature, _unmodelled_features(pod, claims))
    if (policy := pod.metadata.annotations.get(labels.RUNTIME_POLICY)) not in (None, "require-on-demand"):
        message = f"Annotation {labels.RUNTIME_POLICY} is {policy[:63]!r}, and the only policy is require-on-demand"
        yield no_node(message)
    if None in claims:
        yield no_node("A ResourceClaim or ResourceClaimTemplate that it names does not exist")
    if pod.volumes.reason:
        yield Problem(pod.volumes.reason, pod.volumes.message)
