"""Reads the ordinary pods in manifests, and what bears on them, into the planner's types."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from earmark.api.base import Json
from earmark.api.built_in import BudgetFacts, Labelled, NodeFacts
from earmark.api.core import labels_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import InvalidError, parse
from earmark.files.manifests import Manifests
from earmark.planner.demand.cluster_pods import ClusterPods, budget_of, daemon_of, is_ordinary, node_of, pod_of
from earmark.planner.demand.daemons import Daemons
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.referenced import CLUSTER_SCOPED_KINDS, NAMESPACED_KINDS, ReferencedIndex
from earmark.planner.refusals import plural


def read_pods(given: Manifests) -> tuple[dict[str, ClusterPods], Daemons]:
    """Digest the manifests' Pods, by cluster, and their DaemonSets. What is invalid is added to their errors."""
    return _Reader(given).read()


class _Reader:
    """One reading of some manifests. An object's cluster is empty if it has no label that names one."""

    def __init__(self, given: Manifests) -> None:
        self._given = given
        self._declared = [name for kind, _, name in given.objects if kind == InferenceCluster.__name__]
        self._names = sorted({*self._declared, *(key[3] for key in given.workloads if key[3])})
        self._clusters = {name: ClusterPods(has_every_daemon=False) for name in self._names}
        self._referenced: dict[str, dict[tuple[str, str, str], Json]] = defaultdict(dict)
        self._index = cache(lambda cluster: ReferencedIndex(self._referenced[cluster]))

    def read(self) -> tuple[dict[str, ClusterPods], Daemons]:
        daemons: list[tuple[str | None, PodNeeds]] = []
        unlabelled = {"Pod": 0, "Node": 0}
        # Those without a cluster come first, so that a cluster's own object replaces one of the same name.
        entries = sorted(self._given.workloads.items())
        for (kind, namespace, name, cluster), (where, document) in entries:
            if kind in NAMESPACED_KINDS or kind in CLUSTER_SCOPED_KINDS:
                with self._reporting(where):
                    self._add_referenced((kind, namespace, name), cluster, document)
        for (kind, namespace, name, cluster), (where, document) in entries:
            with self._reporting(where):
                if kind == "Node" and not cluster and len(self._declared) == 1:
                    cluster = self._declared[0]
                if kind in unlabelled and not cluster:
                    unlabelled[kind] += 1
                elif kind == "Pod" and is_ordinary(document):
                    self._clusters[cluster].pods.append(pod_of(document, self._index(cluster), what_if=True))
                elif kind == "DaemonSet":
                    daemons += self._daemons(cluster, document)
                elif kind == "Node":
                    parse(NodeFacts, node := _without_nulls(document))
                    self._clusters[cluster].nodes[name] = node_of({"spec": {}} | node)
                elif kind == "PodDisruptionBudget":
                    parse(BudgetFacts, document := _without_nulls(document))
                    budget = budget_of(document | {"metadata": {"namespace": namespace, "name": name}})
                    for served in self._served(cluster):
                        self._clusters[served].budgets.append(budget)
        for kind, count in unlabelled.items():
            if count:
                self._given.warnings.append(
                    f"{plural(count, kind)} skipped: label each modelplane.ai/cluster to say where it is"
                )
        return {name: read for name, read in self._clusters.items() if read.pods or read.nodes}, tuple(daemons)

    @contextmanager
    def _reporting(self, where: str) -> Iterator[None]:
        try:
            yield
        except InvalidError as error:
            self._given.errors.append(f"{where}: {error}")

    def _served(self, cluster: str) -> list[str]:
        return [cluster] if cluster else self._names

    def _add_referenced(self, key: tuple[str, str, str], cluster: str, document: Json) -> None:
        parse(Labelled, document := _without_nulls(document))
        for served in self._served(cluster):
            self._referenced[served][key] = document
            if key[0] == "Namespace":
                # The API server gives every Namespace this label.
                self._clusters[served].namespaces[key[2]] = labels_of(document) | {
                    "kubernetes.io/metadata.name": key[2]
                }
        if not cluster:
            self._referenced[""][key] = document
        if key[0].startswith("ResourceClaim"):
            # Release 0.1 found a claim whichever cluster it was labelled with.
            for name in self._names:
                self._referenced[name].setdefault(key, document)

    def _daemons(self, cluster: str, daemon_set: Json) -> list[tuple[str | None, PodNeeds]]:
        """Digest a DaemonSet. One for every cluster may need more in some, as each has its own LimitRanges."""
        needs = daemon_of(daemon_set, self._index(cluster))
        by_cluster = {name: daemon_of(daemon_set, self._index(name)) for name in self._served(cluster)}
        return [(cluster or None, needs)] if set(by_cluster.values()) <= {needs} else [*by_cluster.items()]


def _without_nulls(value: Any) -> Any:
    """Return a document without its null fields, as the API server would store it."""
    if isinstance(value, dict):
        return {key: _without_nulls(field) for key, field in value.items() if field is not None}
    return value
