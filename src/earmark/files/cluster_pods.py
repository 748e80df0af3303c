"""Reads the ordinary pods in manifests, and what bears on them, into the planner's types."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.built_in import BudgetFacts, Labelled, NodeFacts
from earmark.api.core import labels_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import InvalidError, only, parse
from earmark.api.node_group import NodeGroup, NodeStatus
from earmark.api.workloads import POD_CLASS_KINDS, WORKLOAD_KINDS, PriorityClass, RuntimeClass, WorkloadFacts
from earmark.files.manifests import Manifests
from earmark.files.pod_classes import PodClasses
from earmark.files.unread import Unread
from earmark.files.workloads import Workload, Workloads
from earmark.planner.demand.cluster_pods import ClusterPods, Pod, daemon_of, is_ordinary, node_of, pod_of
from earmark.planner.demand.daemons import Daemons, add_daemon_pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.referenced import CLUSTER_SCOPED_KINDS, NAMESPACED_KINDS, ReferencedIndex, ReferenceKey
from earmark.planner.demand.saved_budgets import saved_budget
from earmark.planner.refusals import first_few, plural

MAX_WORKLOAD_PODS = 150_000
"""Kubernetes supports no more pods than this in a cluster."""

_NO_CLUSTER = f"label each {labels.CLUSTER} to say where it is"
_REFERENCED_KINDS = (*NAMESPACED_KINDS, *CLUSTER_SCOPED_KINDS, *POD_CLASS_KINDS)
_CLASS_MODELS = {model.__name__: model for model in (PriorityClass, RuntimeClass)}
_MAX_NAMES = 5


def read_pods(given: Manifests) -> tuple[dict[str, ClusterPods], Daemons]:
    """Digest the manifests' pods, by cluster, and their DaemonSets. What is invalid or skipped is added to them."""
    return _Reader(given).read()


class _Reader:
    """One reading of some manifests. An object's cluster is empty if it has no label that names one."""

    def __init__(self, given: Manifests) -> None:
        self._given = given
        declared = [name for kind, _, name in given.objects if kind == InferenceCluster.__name__]
        self._only_cluster = declared[0] if len(declared) == 1 else ""
        self._names = sorted({*declared, *(key[3] for key in given.workloads if key[3])})
        self._clusters = {name: ClusterPods(has_every_daemon=False) for name in self._names}
        self._referenced: dict[str, dict[ReferenceKey, Json]] = defaultdict(dict)
        self._index = cache(lambda cluster: ReferencedIndex(self._referenced[cluster]))
        self._classes: dict[str, PodClasses] = {}
        # Those without a cluster come first, so that a cluster's own object replaces one of the same name.
        self._keys = sorted(given.workloads)

    def read(self) -> tuple[dict[str, ClusterPods], Daemons]:
        for kind, namespace, name, cluster, where, document in self._of_kinds(*_REFERENCED_KINDS):
            with self._reporting(where):
                self._add_referenced((kind, namespace, name), cluster, document)
        self._classes = {name: PodClasses(self._index(name)) for name in self._names}
        workloads = self._read_workloads()
        self._add_pods(Workloads(list(workloads), self._only_cluster))
        self._add_missing_pods(workloads)
        self._warn_of_pods_elsewhere(workloads)
        self._add_nodes()
        self._add_budgets()
        daemons: list[tuple[str | None, PodNeeds]] = []
        for *_, cluster, where, document in self._of_kinds("DaemonSet"):
            with self._reporting(where):
                daemons += self._daemons(cluster, document)
        if missing := sorted({name for classes in self._classes.values() for name in classes.missing}):
            names = first_few(missing, _MAX_NAMES)
            self._given.warnings.append(f"the input lacks {names}, so pods are planned without what that adds to them")
        return {name: read for name, read in self._clusters.items() if read.pods or read.nodes}, tuple(daemons)

    def _of_kinds(self, *kinds: str) -> Iterator[tuple[str, str, str, str, str, Json]]:
        """Yield the kind, namespace, name, cluster, place in the input and document of each object of the kinds."""
        return ((*key, *self._given.workloads[key]) for key in self._keys if key[0] in kinds)

    @contextmanager
    def _reporting(self, where: str) -> Iterator[None]:
        try:
            yield
        except InvalidError as error:
            self._given.errors.append(f"{where}: {error}")

    def _skip(self, where: str, document: Json, reason: str) -> None:
        self._given.unread.append(Unread.of(where, document, reason))

    def _served(self, cluster: str) -> list[str]:
        return [cluster] if cluster else self._names

    def _add_referenced(self, key: ReferenceKey, cluster: str, document: Json) -> None:
        parse(Labelled, document)
        if model := _CLASS_MODELS.get(key[0]):
            parse(model, document)
        for served in self._served(cluster):
            self._referenced[served][key] = document
            if key[0] == "Namespace":
                own = {labels.NAMESPACE_NAME: key[2]}  # The API server gives every Namespace this label.
                self._clusters[served].namespaces[key[2]] = labels_of(document) | own
        if not cluster:
            self._referenced[""][key] = document
        if key[0].startswith("ResourceClaim"):
            # Release 0.1 found a claim whichever cluster it was labelled with.
            for name in self._names:
                self._referenced[name].setdefault(key, document)

    def _read_workloads(self) -> dict[Workload, str]:
        """Return each workload with its place in the input. StatefulSets come first, as their pods' names are fixed."""
        workloads = {}
        for kind in WORKLOAD_KINDS:
            for _, namespace, name, cluster, where, document in self._of_kinds(kind):
                try:
                    facts = parse(WorkloadFacts, document)
                except InvalidError as error:
                    self._refuse(where, document, str(error), is_labelled=bool(cluster))
                else:
                    workloads[Workload(kind, namespace, name, cluster, document, facts)] = where
        return workloads

    def _refuse(self, where: str, workload: Json, problem: str, *, is_labelled: bool) -> None:
        """Report an invalid workload. One that names no cluster may be a patch, or meant for something else."""
        if is_labelled:
            self._given.errors.append(f"{where}: {problem}")
        else:
            self._skip(where, workload, problem)

    def _add_pods(self, workloads: Workloads) -> None:
        for _, namespace, _, cluster, where, document in self._of_kinds("Pod"):
            if owner := workloads.owner_of(document, namespace, cluster):
                owner.pods.append(document)
                cluster = owner.cluster
            if not cluster:
                self._skip(where, document, _NO_CLUSTER)
            elif not isinstance(document["metadata"].get("labels", {}), dict):
                self._given.errors.append(f"{where}: metadata.labels: must be a mapping")
            elif is_ordinary(document):
                with self._reporting(where):
                    self._clusters[cluster].pods.append(self._pod(cluster, document))
            else:
                with self._reporting(where):
                    add_daemon_pod(self._clusters[cluster].daemon_requests, document)

    def _pod(self, cluster: str, document: Json) -> Pod:
        return pod_of(self._classes[cluster].admitted(document), self._index(cluster), what_if=True)

    def _add_missing_pods(self, workloads: dict[Workload, str]) -> None:
        taken: dict[tuple[str, str], set[str]] = defaultdict(set)
        for cluster, read in self._clusters.items():
            for pod in read.pods:
                taken[cluster, pod.namespace].add(pod.name)
        room = MAX_WORKLOAD_PODS
        for workload, where in workloads.items():
            if not workload.cluster:
                self._skip(where, workload.document, _NO_CLUSTER)
            elif (missing := workload.missing) > room:
                field = "parallelism" if workload.kind == "Job" else "replicas"
                limit = f"the input's workloads may add {MAX_WORKLOAD_PODS:,} pods in all"
                self._given.errors.append(f"{where}: spec.{field}: {missing:,} more pods are too many: {limit}")
            elif missing and is_ordinary(workload.pod):
                room -= missing
                self._add_pods_of(workload, where, taken[workload.cluster, workload.namespace])

    def _add_pods_of(self, workload: Workload, where: str, taken: set[str]) -> None:
        cluster, referenced, pods = workload.cluster, self._index(workload.cluster), []
        try:
            for document, names in workload.batches(taken, referenced):
                pod = self._pod(cluster, document)
                pods += [replace(pod, name=name) for name in names]
        except InvalidError as error:
            is_labelled = (workload.kind, workload.namespace, workload.name, cluster) in self._given.workloads
            self._refuse(where, workload.document, f"spec.template: {error}", is_labelled=is_labelled)
            return
        self._clusters[cluster].pods += pods
        if pods and workload.has_unknown_storage(referenced):
            self._given.warnings.append(
                f"{where}: the input lacks the StorageClass of its claims, so new volumes are taken to go in any zone"
            )
        if workload.has_unlisted_pods and any(node.has_pods for node in self._our_nodes[cluster]):
            self._given.warnings.append(
                f"{where}: its status has pods that the input lacks, and NodeGroups may count them too; add the Pods"
            )

    def _warn_of_pods_elsewhere(self, workloads: Iterable[Workload]) -> None:
        """Say why the workloads in a dump of somebody else's cluster cost nothing."""
        owned = {
            (owner.cluster, owner.namespace, str(pod["metadata"]["name"])) for owner in workloads for pod in owner.pods
        }
        for cluster, read in self._clusters.items():
            ours = {None, *(node.node_name for node in self._our_nodes[cluster])}
            if count := sum(pod.node_name not in ours and (cluster, *pod.key) in owned for pod in read.pods):
                self._given.warnings.append(
                    f"cluster {cluster}: the plan leaves {plural(count, 'running pod')} on nodes that no NodeGroup"
                    " reports, at no cost; give the workloads without their Pods to plan them anew"
                )

    @cached_property
    def _our_nodes(self) -> dict[str, list[NodeStatus]]:
        """The nodes that NodeGroups report, by cluster."""
        nodes: dict[str, list[NodeStatus]] = defaultdict(list)
        for group in only(NodeGroup, self._given.objects.values()):
            nodes[group.spec.cluster_name] += group.status.nodes
        return nodes

    def _add_nodes(self) -> None:
        for _, _, name, cluster, where, document in self._of_kinds("Node"):
            if not (cluster := cluster or self._only_cluster):
                self._skip(where, document, _NO_CLUSTER)
                continue
            with self._reporting(where):
                parse(NodeFacts, document)
                self._clusters[cluster].nodes[name] = node_of({"spec": {}} | document)

    def _add_budgets(self) -> None:
        for _, namespace, name, cluster, where, document in self._of_kinds("PodDisruptionBudget"):
            with self._reporting(where):
                facts = parse(BudgetFacts, document)
                for read in map(self._clusters.__getitem__, self._served(cluster)):
                    read.budgets.append(saved_budget(facts, namespace, name, read.pods))

    def _daemons(self, cluster: str, daemon_set: Json) -> list[tuple[str | None, PodNeeds]]:
        """Digest a DaemonSet. One for every cluster may need more in some, as each has its own LimitRanges."""
        needs = daemon_of(daemon_set, self._index(cluster))
        by_cluster = {name: daemon_of(daemon_set, self._index(name)) for name in self._served(cluster)}
        return [(cluster or None, needs)] if set(by_cluster.values()) <= {needs} else [*by_cluster.items()]
