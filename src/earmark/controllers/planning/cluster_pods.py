"""Each cluster's ordinary pods and Nodes, digested for the planner as they change."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import labels_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import InvalidError
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.planner.demand.cluster_pods import ClusterPods, Pod, budget_of, daemon_of, is_ordinary, node_of, pod_of
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.plan import Plan
from earmark.planner.supply.supply import Daemons

log = logging.getLogger(__name__)

_CLAIMS = (apis.RESOURCE_CLAIMS, apis.RESOURCE_CLAIM_TEMPLATES)


class ClusterPodsReader:
    def __init__(self, store: Store, connections: Connections, on_change: Callable[[], object]) -> None:
        self._store, self._connections, self._on_change = store, connections, on_change
        self._known: dict[str, tuple[ClusterPods, list[PodNeeds]]] = {}
        self._pods: dict[str, dict[Key, tuple[Json, Pod]]] = {}
        self._stale: set[str] = set()
        watched = (apis.PODS, apis.NODES, apis.DAEMON_SETS, apis.DISRUPTION_BUDGETS, *_CLAIMS)
        connections.on(watched, self._changed)

    def _changed(self, cluster: str, document: Json) -> None:
        kind, connection = document["kind"], self._connections.get(cluster)
        if labels.MODEL_REPLICA in labels_of(document) or (kind == "Pod" and not is_ordinary(document)):
            return
        self._stale.add(cluster)
        if kind == "Pod" and (name := document["spec"].get("nodeName")):
            node = connection and connection.get(apis.NODES, ("", name))
            if node and labels.POOL in labels_of(node):
                self._on_change()
        elif kind in ("Pod", "DaemonSet"):
            self._on_change()

    def take(self, last_plan: Plan | None = None) -> tuple[dict[str, ClusterPods], Daemons]:
        """A cluster that cannot be reached keeps what was last seen of it."""
        names = sorted(each.name for each in self._store.everything(InferenceCluster))
        for name in names:
            if (connection := self._connections.get(name)) and (name in self._stale or name not in self._known):
                self._stale.discard(name)
                self._known[name] = self._read(name, connection)
        self._known = {name: self._known[name] for name in names if name in self._known}
        self._pods = {name: self._pods[name] for name in self._known}
        last = last_plan.nominated if last_plan else {}
        populations = {
            name: replace(each, nominated={pod.key: node for pod, node in last.get(name, {}).items()})
            for name, (each, _) in self._known.items()
        }
        return populations, tuple((name, each) for name, (_, daemons) in self._known.items() for each in daemons)

    def _read(self, cluster: str, connection: Connection) -> tuple[ClusterPods, list[PodNeeds]]:
        def every(api: apis.Api) -> list[Json]:
            return list(connection.informers[api].objects.values())

        claims = {(api.kind, *key_of(each)): each for api in _CLAIMS for each in every(api)}
        before, pods, daemons = self._pods.get(cluster, {}), {}, []
        for each in filter(is_ordinary, every(apis.PODS)):
            last = before.get(key := key_of(each))
            try:
                is_same = last and last[0] is each and not each["spec"].get("resourceClaims")
                pods[key] = last if last and is_same else (each, pod_of(each, claims, what_if=False))
            except InvalidError as error:
                log.debug("pod is left out cluster=%s name=%s problem=%s", cluster, "/".join(key), error)
        self._pods[cluster] = pods
        for each in sorted(every(apis.DAEMON_SETS), key=key_of):
            with contextlib.suppress(InvalidError):
                daemons.append(daemon_of(each))
        nodes = {each["metadata"]["name"]: node_of(each) for each in every(apis.NODES)}
        budgets = [budget_of(each) for each in every(apis.DISRUPTION_BUDGETS)]
        return ClusterPods([pod for _, pod in pods.values()], nodes, budgets), daemons
