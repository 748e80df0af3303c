"""What a pod needs, without everything else in it. Equal pods share one digest."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import orjson

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.engines import Toleration
from earmark.api.kinds import parse
from earmark.api.node_marks import REQUIRE_ON_DEMAND
from earmark.api.pod import ClaimSpec, PodFacts, PodSpec, PodTerm
from earmark.matching.devices import SelectorError, check
from earmark.matching.requirements import Need, meets_all, needs_of
from earmark.planner.demand.shapes import PodShape, Request

Claims = Mapping[tuple[str, str, str], Json]
"""ResourceClaims and their templates, by kind, namespace and name."""

_SPEC_FIELDS = [each.alias or name for name, each in PodSpec.model_fields.items()]
_CONTAINER_FIELDS = ("resources", "ports", "restartPolicy")
_CLAIMED_VOLUMES = ("persistentVolumeClaim", "ephemeral")
_PER_POD_LABELS = (
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/job-completion-index",
)


class Rules(NamedTuple):
    """Which nodes it may use, whatever is on them."""

    namespace: str
    terms: tuple[tuple[Need, ...], ...]
    """Any one of them."""
    tolerations: tuple[Toleration, ...]


class PodSelector(NamedTuple):
    """A set of pods."""

    namespaces: tuple[str, ...] | None
    selector: tuple[Need, ...]

    def covers(self, needs: "PodNeeds") -> bool:
        return needs.rules.namespace in (self.namespaces or [needs.rules.namespace]) and meets_all(
            needs.labels, self.selector
        )


class TopologyConstraint(NamedTuple):
    selector: PodSelector
    key: str
    """The hostname's label, or the zone's."""
    skew: int | None = None
    """None for anti-affinity."""
    min_domains: int = 1
    every_zone_counts: bool = False


@dataclass(frozen=True, eq=False)
class PodNeeds:
    shape: PodShape
    rules: Rules
    labels: dict[str, str]
    limits: tuple[TopologyConstraint, ...]
    priority: int
    problem: str | None
    """What the planner cannot model."""
    order: bytes


def placing_fields(spec: Json) -> Json:
    spec = {name: spec[name] for name in _SPEC_FIELDS if name in spec}
    for name in ("containers", "initContainers"):
        spec[name] = _only(spec.get(name), _CONTAINER_FIELDS)
    if isinstance(volumes := _only(spec.get("volumes"), _CLAIMED_VOLUMES), list):
        spec["volumes"] = [dict.fromkeys(each) if isinstance(each, dict) else each for each in volumes if each]
    return spec


def needs_for(template: Json, claims: Claims) -> PodNeeds:
    """Of a Pod, or a template for one. Raises InvalidError."""
    metadata, spec = template.get("metadata"), template.get("spec")
    wanted: list[Json | None] = []
    if isinstance(metadata, dict) and isinstance(spec, dict):
        spec = placing_fields(spec)
        (marks,) = _only([metadata.get("labels")], None)
        (notes,) = _only([metadata.get("annotations")], (labels.RUNTIME_POLICY,))
        metadata = {"namespace": metadata.get("namespace") or None, "labels": marks, "annotations": notes}
        wanted = list(_claims_of(str(metadata["namespace"] or "default"), spec.get("resourceClaims"), claims))
    facts = [{"metadata": metadata, "spec": spec}, wanted]
    return _digest(orjson.dumps(facts, str, orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS))


def _only(items: object, fields: tuple[str, ...] | None) -> list[Json]:
    """Of each mapping: these fields, or all but the labels that no two pods share. What is malformed stays so."""

    def kept(item: Json) -> Json:
        return {k: v for k, v in item.items() if (k in fields if fields else k not in _PER_POD_LABELS)}

    return [kept(each) if isinstance(each, dict) else each for each in items] if isinstance(items, list) else items  # type: ignore[return-value]


def _claims_of(namespace: str, references: object, claims: Claims) -> Iterator[Json | None]:
    for each in references if isinstance(references, list) else ():
        if isinstance(each, dict) and (name := each.get("resourceClaimTemplateName")):
            yield (
                outer.get("spec")
                if isinstance(
                    outer := claims.get(("ResourceClaimTemplate", namespace, str(name)), {}).get("spec"), dict
                )
                else None
            )
        elif isinstance(each, dict):
            yield claims.get(("ResourceClaim", namespace, str(each.get("resourceClaimName"))), {}).get("spec")


@lru_cache(maxsize=16384)
def _digest(text: bytes) -> PodNeeds:
    document, wanted = orjson.loads(text)
    pod, claims = parse(PodFacts, document), [None if each is None else parse(ClaimSpec, each) for each in wanted]
    spec, resources = pod.spec, _requested(pod.spec)
    requests = tuple(
        Request(each.name, exact.count, tuple(s.cel.expression for s in exact.selectors), exact.device_class_name)
        for claim in filter(None, claims)
        for each in claim.devices.requests
        if (exact := each.exactly)
    )
    ports = {
        f"hostPort/{port.protocol}/{number}": ""
        for container in (*spec.containers, *spec.init_containers)
        for port in container.ports
        if (number := port.host_port or (spec.host_network and port.container_port))
    }
    limits = [TopologyConstraint(PodSelector(None, ((each, "Exists", ()),)), labels.HOSTNAME) for each in ports]
    return PodNeeds(
        PodShape(requests, tuple(sorted(resources.items())), resources.get("cpu", 0)),
        Rules(pod.metadata.namespace, _terms(pod), _tolerations(spec, resources)),
        pod.metadata.labels | ports,
        (*limits, *_limits(pod)),
        spec.priority,
        next(_problems(pod, claims, requests), None),
        text,
    )


def _requested(spec: PodSpec) -> dict[str, int]:
    """An init container runs beside the sidecars that started before it."""
    sidecars: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for each in spec.init_containers:
        peak |= sidecars + Counter(each.resources.requested)
        if each.restart_policy == "Always":
            sidecars += Counter(each.resources.requested)
    peak |= sum((Counter(each.resources.requested) for each in spec.containers), sidecars)
    return dict(Counter(spec.resources.limits | dict(peak) | spec.resources.requests) + Counter(spec.overhead))


def _terms(pod: PodFacts) -> tuple[tuple[Need, ...], ...]:
    common = needs_of([], pod.spec.node_selector)
    if pod.metadata.annotations.get(labels.RUNTIME_POLICY) == "require-on-demand":
        common += REQUIRE_ON_DEMAND
    if (required := pod.spec.affinity.node_affinity.required) is None:
        return (common,)
    terms = (each for each in required.node_selector_terms if each.match_expressions and not each.match_fields)
    return tuple(common + needs_of(each.match_expressions) for each in terms)


def _tolerations(spec: PodSpec, resources: dict[str, int]) -> tuple[Toleration, ...]:
    """On EKS and GKE, a pod that asks for an extended resource tolerates the taint of that name."""
    given = [(e.key, e.operator, e.value, e.effect) for e in spec.tolerations if e.effect != "PreferNoSchedule"]
    given += [(name, "Exists", "", "NoSchedule") for name in sorted(resources) if "/" in name]
    return tuple(
        Toleration.model_construct(key=key, operator=operator or "Equal", value=value, effect=effect or None)
        for key, operator, value, effect in given
    )


def _limits(pod: PodFacts) -> Iterator[TopologyConstraint]:
    def pod_selector(term: PodTerm) -> PodSelector:
        assert term.label_selector
        own, selector = pod.metadata.labels, term.label_selector
        needs = needs_of(selector.match_expressions, selector.match_labels)
        for test, keys in (("In", term.match_label_keys), ("NotIn", term.mismatch_label_keys)):
            needs += tuple((key, test, (own[key],)) for key in keys if key in own)
        named = tuple(term.namespaces or [pod.metadata.namespace])
        return PodSelector(named if term.namespace_selector is None else None, tuple(sorted(set(needs))))

    for term in pod.spec.affinity.pod_anti_affinity.required:
        if term.label_selector is not None:
            yield TopologyConstraint(pod_selector(term), term.topology_key)
    for each in pod.spec.topology_spread_constraints:
        if each.when_unsatisfiable == "DoNotSchedule" and each.label_selector is not None:
            ignoring = each.node_affinity_policy == "Ignore"
            yield TopologyConstraint(pod_selector(each), each.topology_key, each.max_skew, each.min_domains, ignoring)


def _problems(pod: PodFacts, claims: list[ClaimSpec | None], requests: tuple[Request, ...]) -> Iterator[str]:
    spec, affinity = pod.spec, pod.spec.affinity
    required = affinity.node_affinity.required
    unmodelled = {
        f"scheduler {spec.scheduler_name}": spec.scheduler_name not in ("default-scheduler", ""),
        "scheduling gates": spec.scheduling_gates,
        "required pod affinity": affinity.pod_affinity.required,
        "a node affinity by matchFields": required and all(each.match_fields for each in required.node_selector_terms),
        "the zone of a persistent volume": any(each.keys() & set(_CLAIMED_VOLUMES) for each in spec.volumes),
        "a namespaceSelector that is not empty": any(
            each.namespace_selector
            and (each.namespace_selector.match_labels or each.namespace_selector.match_expressions)
            for each in affinity.pod_anti_affinity.required
        ),
        "a device claim with constraints, alternatives or allocationMode All": any(
            claim.devices.constraints or not each.exactly or each.exactly.allocation_mode == "All"
            for claim in filter(None, claims)
            for each in claim.devices.requests
        ),
    } | {f"topology key {each.key}": each.key not in (labels.HOSTNAME, labels.ZONE) for each in _limits(pod)}
    yield from (f"Unsupported: the planner cannot model {what}" for what, found in unmodelled.items() if found)
    if (policy := pod.metadata.annotations.get(labels.RUNTIME_POLICY)) not in (None, "require-on-demand"):
        yield f"Annotation {labels.RUNTIME_POLICY} is {policy[:63]!r}, and the only policy is require-on-demand"
    if None in claims:
        yield "A ResourceClaim or ResourceClaimTemplate that it names does not exist"
    for request in requests:
        for each in request.selectors:
            try:
                check(each)
            except SelectorError as error:
                yield f"The selector of device request {request.name} is invalid: {error}"
