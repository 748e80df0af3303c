"""Reads each cluster's ordinary pods, Nodes and DaemonSets into the planner's types."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import labels_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import InvalidError
from earmark.controllers.cluster.daemon_sets import daemon_sets_of
from earmark.controllers.cluster.referenced import CLAIM_KINDS, referenced_of, unreadable_kinds
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.planner.demand.cluster_pods import ClusterPods, Pod, budget_of, is_ordinary, node_of, pod_of
from earmark.planner.demand.daemons import Daemons
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.referenced import RecordingIndex, ReferenceKey, lookups_finding
from earmark.planner.plan import Plan

log = logging.getLogger(__name__)


class _ParsedPod(NamedTuple):
    """A pod, with the cached document that it was parsed from and what was looked up for it."""

    document: Json
    pod: Pod
    lookups: tuple[ReferenceKey, ...]


_ParsedPods = dict[Key, _ParsedPod]


class _Reading(NamedTuple):
    """What was last read of one cluster. Plans on other threads may hold its parts, so none is ever changed."""

    cluster_pods: ClusterPods
    daemons: list[PodNeeds]
    parsed_pods: _ParsedPods
    node_documents: dict[str, Json]
    connection_id: int
    unreadable_kinds: frozenset[str]
    awaited: frozenset[ReferenceKey]
    """What was looked up for pending pods and DaemonSets. A change to any of it is worth a new plan."""


class ClusterPodsReader:
    """Keeps what the planner needs from each workload cluster, and reads a cluster again only after it has changed.

    It calls `on_change` for the changes that are worth a new plan.
    """

    def __init__(self, store: Store, connections: Connections, on_change: Callable[[], object]) -> None:
        self._store = store
        self._connections = connections
        self._on_change = on_change
        self._readings: dict[str, _Reading] = {}
        self._changed_clusters: set[str] = set()
        self._outdated_lookups: dict[str, set[ReferenceKey]] = {}
        self.version = 0
        """Rises whenever a cluster is read again."""
        connections.on([apis.PODS, apis.NODES, apis.DAEMON_SETS, apis.DISRUPTION_BUDGETS], self._changed)
        connections.on(CLAIM_KINDS, self._referenced_changed)
        connections.on_referenced(self._referenced_changed)

    def _referenced_changed(self, cluster: str, document: Json) -> None:
        if labels.MODEL_REPLICA in labels_of(document) or (last := self._readings.get(cluster)) is None:
            return
        lookups = lookups_finding((document["kind"], *key_of(document)))
        self._outdated_lookups.setdefault(cluster, set()).update(lookups)
        self._changed_clusters.add(cluster)
        if document["kind"] == apis.NAMESPACES.kind or not last.awaited.isdisjoint(lookups):
            self._on_change()

    def _changed(self, cluster: str, document: Json) -> None:
        is_pod = document["kind"] == apis.PODS.kind
        if labels.MODEL_REPLICA in labels_of(document) or (is_pod and not is_ordinary(document)):
            return
        self._changed_clusters.add(cluster)
        if document["kind"] == apis.DAEMON_SETS.kind or (is_pod and self._is_pending_or_in_a_pool(cluster, document)):
            self._on_change()

    def _is_pending_or_in_a_pool(self, cluster: str, pod: Json) -> bool:
        if not (node_name := pod["spec"].get("nodeName")):
            return True
        connection = self._connections.get(cluster)
        node = connection.get(apis.NODES, ("", node_name)) if connection else None
        return node is not None and labels.POOL in labels_of(node)

    def take(self, last_plan: Plan | None = None) -> tuple[dict[str, ClusterPods], Daemons]:
        """Return each cluster's pods, with the nodes that the last plan nominated for them, and every DaemonSet.

        A cluster that cannot be reached keeps what was last seen of it.
        """
        names = sorted(cluster.name for cluster in self._store.everything(InferenceCluster))
        self._readings = {name: reading for name in names if (reading := self._current_reading(name))}
        pods_by_cluster = {}
        for name, reading in self._readings.items():
            nominated = last_plan.nominated.get(name, {}) if last_plan else {}
            by_key = {pod.key: node for pod, node in nominated.items()}
            pods_by_cluster[name] = replace(reading.cluster_pods, nominated=by_key)
        daemons = tuple((name, daemon) for name, reading in self._readings.items() for daemon in reading.daemons)
        return pods_by_cluster, daemons

    def _current_reading(self, cluster: str) -> _Reading | None:
        last, connection = self._readings.get(cluster), self._connections.get(cluster)
        if connection is None:
            return last
        unreadable = unreadable_kinds(connection)
        # A new connection sends no event for what was deleted before it was opened, nor does a kind that is denied.
        is_continued = last is not None and (last.connection_id, last.unreadable_kinds) == (connection.id, unreadable)
        if is_continued and cluster not in self._changed_clusters:
            return last
        self._changed_clusters.discard(cluster)
        self.version += 1
        referenced, outdated = referenced_of(connection), self._outdated_lookups.pop(cluster, set())
        reusable = last.parsed_pods if last and is_continued else {}
        parsed_pods = _parse_pods(cluster, connection, referenced, reusable, outdated)
        daemons = list(daemon_sets_of(connection, referenced).values())
        pending = (parsed.lookups for parsed in parsed_pods.values() if not parsed.pod.node_name)
        awaited = frozenset(referenced.take_lookups()).union(*pending)
        documents = {node["metadata"]["name"]: node for node in connection.all(apis.NODES)}
        nodes = {
            name: last.cluster_pods.nodes[name] if last and last.node_documents.get(name) is node else node_of(node)
            for name, node in documents.items()
        }
        budgets = [budget_of(budget) for budget in connection.all(apis.DISRUPTION_BUDGETS)]
        cluster_pods = ClusterPods([parsed.pod for parsed in parsed_pods.values()], nodes, budgets)
        cluster_pods.namespaces = {name: labels_of(found) for name, found in referenced.all_of("Namespace").items()}
        return _Reading(cluster_pods, daemons, parsed_pods, documents, connection.id, unreadable, awaited)


def _parse_pods(
    cluster: str, connection: Connection, referenced: RecordingIndex, last: _ParsedPods, outdated: set[ReferenceKey]
) -> _ParsedPods:
    """Parse the ordinary pods. One is reused if neither it nor anything that was looked up for it has changed."""
    parsed: _ParsedPods = {}
    for document in filter(is_ordinary, connection.all(apis.PODS)):
        key = key_of(document)
        if (before := last.get(key)) and before.document is document and outdated.isdisjoint(before.lookups):
            parsed[key] = before
            continue
        try:
            parsed[key] = _ParsedPod(document, pod_of(document, referenced, what_if=False), referenced.take_lookups())
        except InvalidError as error:
            log.debug("pod is left out cluster=%s name=%s problem=%s", cluster, "/".join(key), error)
    return parsed
