"""Everything that a plan is made from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from earmark.api.kinds import Stored, Unreadable, kind_of, only
from earmark.api.model_cache import ModelCache
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.planner.demand.cluster_pods import ClusterPods
from earmark.planner.demand.deployments import Demand, demand_of
from earmark.planner.demand.replicas import Replica, replica_of
from earmark.planner.settings import Settings
from earmark.planner.supply.supply import SUPPLY_KINDS, Daemons, Supply

FLEET_KINDS = (*SUPPLY_KINDS, ModelDeployment, ModelReplica, ModelCache, NodeGroup)


@dataclass(frozen=True)
class Snapshot:
    supply: Supply
    demands: list[Demand]
    replicas: list[Replica]
    groups: list[NodeGroup]
    unreadable: list[Unreadable]
    settings: Settings
    by_dates: bool
    """A reservation counts as started from its start time, before the cloud has said so."""
    cluster_pods: Mapping[str, ClusterPods]
    """By cluster."""


class Snapshots:
    """Makes a Fleet from API objects, and digests again only the objects that changed since the last one.

    Objects never change in place, so identity tells them apart. Each is held while its id is in use.
    """

    def __init__(self, *, what_if: bool, settings: Settings | None = None) -> None:
        self._what_if, self._settings = what_if, settings or Settings()
        self._objects: dict[int, Stored] = {}
        self._supply = Supply([], what_if=what_if)
        self._daemons: Daemons = ()
        self._demands: dict[int, Demand] = {}
        self._replicas: dict[int, Replica] = {}
        self._others: dict[int, Stored] = {}

    def take(
        self, objects: Iterable[Stored], cluster_pods: Mapping[str, ClusterPods] | None = None, daemons: Daemons = ()
    ) -> Snapshot:
        before, self._objects = self._objects, {id(each): each for each in objects}
        gone = [before[each] for each in before.keys() - self._objects.keys()]
        new = [each for key, each in self._objects.items() if key not in before]
        for each in gone:
            for digests in (self._demands, self._replicas, self._others):
                digests.pop(id(each), None)
        for each in new:
            if kind_of(each) is ModelReplica:
                self._replicas[id(each)] = replica_of(cast(ModelReplica | Unreadable, each))
            if type(each) not in (ModelReplica, ModelDeployment):
                self._others[id(each)] = each
        by_type: dict[type, list[Any]] = {}
        for each in self._others.values():
            by_type.setdefault(type(each), []).append(each)
        if daemons != self._daemons or any(map(_is_platform, (*gone, *new))):
            self._supply = Supply(filter(_is_platform, self._others.values()), daemons, what_if=self._what_if)
            self._daemons = daemons
        caches = {each.key: each for each in by_type.get(ModelCache, [])}
        stale = self._objects.values() if only(ModelCache, (*gone, *new)) else new
        for deployment in only(ModelDeployment, stale):
            reference = deployment.spec.template.spec.model_cache_ref
            cache = caches.get((deployment.namespace, reference.name)) if reference else None
            self._demands[id(deployment)] = demand_of(deployment, cache, what_if=self._what_if)
        return Snapshot(
            self._supply,
            list(self._demands.values()),
            list(self._replicas.values()),
            by_type.get(NodeGroup, []),
            by_type.get(Unreadable, []),
            self._settings,
            by_dates=self._what_if,
            cluster_pods=cluster_pods or {},
        )


def _is_platform(stored: Stored) -> bool:
    return kind_of(stored) in SUPPLY_KINDS or (isinstance(stored, Unreadable) and stored.kind is NodeGroup)
