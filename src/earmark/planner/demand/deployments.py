"""A ModelDeployment, as far as placement is concerned."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from earmark.api import labels
from earmark.api.engines import Toleration
from earmark.api.model_cache import ModelCache
from earmark.api.model_deployment import CapacityPolicy, ModelDeployment, TemplateSpec
from earmark.api.model_replica import ModelReplicaSpec
from earmark.matching.devices import SelectorError, check
from earmark.planner.demand.shapes import EngineShape, engine_shapes


class Policy(NamedTuple):
    """Where a replica is allowed, whatever its size."""

    namespace: str
    cluster_labels: tuple[tuple[str, str], ...]
    tolerations: tuple[Toleration, ...]
    capacity: CapacityPolicy
    reservation: str | None
    needs_cache: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Demand:
    key: tuple[str, str]
    replicas: int
    priority: int
    min_clusters: int
    """Never more than the replicas."""
    policy: Policy
    engines: tuple[EngineShape, ...]
    revision: str
    problem: tuple[str, str] | None
    """A reason and message. While there is one, no replica is added or replaced."""
    do_not_disrupt: bool
    source: ModelDeployment

    @property
    def name(self) -> str:
        return "/".join(self.key)


def demand_of(deployment: ModelDeployment, cache: ModelCache | None = None, *, what_if: bool) -> Demand:
    spec = deployment.spec.template.spec
    replicas = 0 if deployment.deleting else deployment.spec.replicas
    selectors = [spec.cluster_selector, cache.spec.cluster_selector if cache else None]
    cluster_labels = sorted({pair for each in selectors if each for pair in each.match_labels.items()})
    placement = spec.placement
    problem = _bad_selector(spec)
    if not (problem or what_if) and (not_built := unsupported(spec)):
        problem = "Unsupported", not_built
    if not (problem or what_if) and spec.model_cache_ref and (cache is None or cache.deleting):
        problem = "ModelCacheUnresolved", f"ModelCache {spec.model_cache_ref.name} is absent, invalid or being deleted"
    pods = filter(None, (member.template.metadata for engine in spec.engines for member in engine.members))
    return Demand(
        deployment.key,
        replicas,
        placement.priority,
        min(placement.min_clusters, replicas),
        Policy(
            deployment.namespace,
            tuple(cluster_labels),
            tuple(spec.tolerations),
            placement.capacity,
            placement.reservation,
            spec.model_cache_ref is not None,
        ),
        engine_shapes(spec.engines),
        _revision(spec),
        problem,
        any(map(labels.says_do_not_disrupt, (deployment.metadata.annotations, *(each.annotations for each in pods)))),
        deployment,
    )


def unsupported(spec: TemplateSpec | ModelReplicaSpec) -> str | None:
    """What can be planned but not yet run, and what to do instead."""
    if spec.serving and spec.serving.mode == "PrefillDecode":
        return "PrefillDecode serving is not built; use mode Unified"
    if spec.serving and spec.serving.router:
        return "serving.router is not built; remove it, and the gateway balances by least request"
    return None


def _revision(spec: TemplateSpec) -> str:
    """Covers what the pods are made from. Defaults are left out, so that a new optional field restarts nothing."""
    text = spec.model_dump_json(include={"engines", "serving", "model_cache_ref"}, exclude_defaults=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _bad_selector(spec: TemplateSpec) -> tuple[str, str] | None:
    for e, engine in enumerate(spec.engines):
        for m, member in enumerate(engine.members):
            for d, request in enumerate(member.node_selector.devices if member.node_selector else []):
                for s, selector in enumerate(request.selectors):
                    try:
                        check(selector.cel)
                    except SelectorError as error:
                        path = f"spec.template.spec.engines[{e}].members[{m}].nodeSelector.devices[{d}].selectors[{s}]"
                        return "InvalidNodeSelector", f"{path}.cel: {error}"
    return None
