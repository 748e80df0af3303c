"""Everything that a plan is made from."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

from earmark.api.base import Resource
from earmark.api.kinds import Stored, Unreadable, kind_of, only
from earmark.api.model_cache import ModelCache
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.planner.demand import Demand, demand_of
from earmark.planner.platform import PLATFORM_KINDS, Platform
from earmark.planner.replicas import Replica, replica_of
from earmark.planner.reservations import DEFAULT_DRAIN_LEAD

FLEET_KINDS = (*PLATFORM_KINDS, ModelDeployment, ModelReplica, ModelCache, NodeGroup)


@dataclass(frozen=True)
class Fleet:
    platform: Platform
    demands: list[Demand]
    replicas: list[Replica]
    groups: list[NodeGroup]
    unreadable: list[Unreadable]
    drain_lead: timedelta = DEFAULT_DRAIN_LEAD


class Snapshots:
    """Makes a Fleet from API objects, and digests again only the objects that changed since the last one."""

    def __init__(self, *, what_if: bool, drain_lead: timedelta = DEFAULT_DRAIN_LEAD) -> None:
        self._what_if, self._drain_lead = what_if, drain_lead
        self._declared: list[Stored] = []
        self._platform = Platform([], what_if=what_if)
        self._demands: dict[tuple[str, str], tuple[ModelCache | None, Demand]] = {}
        self._replicas: dict[tuple[str, str], tuple[object, Replica]] = {}

    def take(self, objects: Iterable[Stored]) -> Fleet:
        by_kind: dict[type[Resource], list[Stored]] = {}
        unreadable = []
        for each in objects:
            by_kind.setdefault(kind_of(each), []).append(each)
            if isinstance(each, Unreadable):
                unreadable.append(each)
        declared = [each for kind in PLATFORM_KINDS for each in by_kind.get(kind, [])]
        declared += [each for each in unreadable if each.kind is NodeGroup]
        if set(map(id, declared)) != set(map(id, self._declared)):
            self._declared, self._platform = declared, Platform(declared, what_if=self._what_if)
        caches = {each.key: each for each in only(ModelCache, by_kind.get(ModelCache, []))}
        deployments = only(ModelDeployment, by_kind.get(ModelDeployment, []))
        self._demands = {each.key: self._demand(each, caches) for each in deployments}
        self._replicas = {each.key: self._replica(each) for each in by_kind.get(ModelReplica, [])}
        return Fleet(
            self._platform,
            [demand for _, demand in self._demands.values()],
            [replica for _, replica in self._replicas.values()],
            only(NodeGroup, by_kind.get(NodeGroup, [])),
            unreadable,
            self._drain_lead,
        )

    def _demand(
        self, deployment: ModelDeployment, caches: dict[tuple[str, str], ModelCache]
    ) -> tuple[ModelCache | None, Demand]:
        reference = deployment.spec.template.spec.model_cache_ref
        cache = caches.get((deployment.namespace, reference.name)) if reference else None
        known = self._demands.get(deployment.key)
        if known and known[0] is cache and known[1].source is deployment:
            return known
        return cache, demand_of(deployment, cache, what_if=self._what_if)

    def _replica(self, stored: Stored) -> tuple[object, Replica]:
        known = self._replicas.get(stored.key)
        if known and known[0] is stored:
            return known
        assert isinstance(stored, ModelReplica | Unreadable)
        return stored, replica_of(stored)
