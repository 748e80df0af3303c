"""The running pods of a cluster that another tool manages, digested for the planner."""

import dataclasses
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from pydantic import Field

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.built_in import BudgetFacts, Labelled, Metadata
from earmark.api.core import is_finished
from earmark.api.kinds import InvalidError, parse
from earmark.api.part import Part
from earmark.matching.requirements import Need
from earmark.planner.demand.cluster_pods import (
    ClusterNode,
    ClusterPods,
    Pod,
    daemon_of,
    is_daemon,
    pod_of,
    without_ended_protections,
)
from earmark.planner.demand.constraints import NodeSelectorTerms
from earmark.planner.demand.daemons import Daemons, add_daemon_pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.referenced import CLUSTER_SCOPED_KINDS, NAMESPACED_KINDS, ReferencedIndex
from earmark.planner.demand.saved_budgets import saved_budget
from earmark.planner.refusals import first_few
from earmark.planner.supply.catalogue import Catalogue
from earmark.savings.cluster import ObservedCluster
from earmark.savings.nodes import KeptReason, RunningNode

_MAX_NAMED = 3
_ACCELERATOR = re.compile(r"/(gpu|mig-|neuron|tpu|gaudi)")
_FAMILY, _GPU_MEMORY = labels.INSTANCE_FACT + "family", labels.INSTANCE_FACT + "gpu-memory"


class _Owner(Part):
    kind: str = ""
    name: str = ""


class _PodMetadata(Metadata):
    owner_references: list[_Owner] = Field(default_factory=list)


class _Envelope(Part):
    """What is read of a Pod besides its digest."""

    metadata: _PodMetadata
    spec: Json
    status: Json = Field(default_factory=dict)


@dataclasses.dataclass
class _Daemon:
    """A DaemonSet or a static pod, with the nodes that it is seen to run on."""

    template: PodNeeds | None = None
    largest: PodNeeds | None = None
    """Its running pod that requests the most, which a webhook may have made larger than the template."""
    nodes: list[RunningNode] = dataclasses.field(default_factory=list)


class RunningPods:
    """A cluster's bound pods. Making this sets aside each node of which not every pod is known."""

    def __init__(self, cluster: ObservedCluster, nodes: list[RunningNode]) -> None:
        self.unread: list[str] = []
        self.pending = 0
        self._cluster, self._nodes = cluster, {node.name: node for node in nodes}
        kinds = {*NAMESPACED_KINDS, *CLUSTER_SCOPED_KINDS}
        referenced = {key: document for key, (_, document) in cluster.objects.items() if key[0] in kinds}
        self._referenced = ReferencedIndex(referenced, cluster.unlisted_kinds)
        self._pods: list[Pod] = []
        self._daemons: dict[tuple[str, str], _Daemon] = {}
        self._seen_on: set[str] = set()
        self._namespaces: set[str] = set()
        self._read = ClusterPods()
        for (_, namespace, name), where, document in cluster.all_of("Pod"):
            self._add_pod(f"{namespace}/{name}", where, document)
        self._set_aside_if_incomplete()
        self._read_daemon_sets()
        self._read_budgets()
        self._read_namespaces()
        if absent := sorted(self._seen_on - self._nodes.keys()):
            self.unread.append(f"Pods run on {first_few(absent, _MAX_NAMED)}, which no Node in the input describes.")

    def _add_pod(self, title: str, where: str, document: Json) -> None:
        self._namespaces.add(title.partition("/")[0])
        if is_finished(document):
            return
        node_name = _text(document, "spec", "nodeName")
        if not node_name and (_text(document, "status", "phase") == "Running" or "spec" not in document):
            for unsure in self._nodes.values():
                unsure.set_aside(KeptReason.INVALID, f"{where}: spec.nodeName: missing, so it may run on any node")
            return
        if not node_name:
            self.pending += 1
            if awaited := self._nodes.get(_text(document, "status", "nominatedNodeName")):
                awaited.set_aside(KeptReason.NOT_READY, f"pod {title} is about to start on it")
            return
        node = self._nodes.get(node_name)
        self._seen_on.add(node_name)
        try:
            owners = parse(_Envelope, document).metadata.owner_references
            if node and is_daemon(document):
                self._add_daemon_pod(document, owners[0], node)
            elif node:
                self._add_ordinary_pod(title, document, node)
        except (InvalidError, TypeError, ValueError) as error:
            if node:
                node.set_aside(KeptReason.INVALID, f"{where}: {error}")

    def _add_ordinary_pod(self, title: str, document: Json, node: RunningNode) -> None:
        node.has_work = True
        self._pods.append(pod := pod_of(document, self._referenced, what_if=True))
        if pod.needs.shape.requests or pod.claims:
            node.set_aside(KeptReason.UNSUPPORTED, f"pod {title} claims devices, and no class says what the node has")
        elif pod.needs.problem:
            node.keep(KeptReason.UNSUPPORTED, f"pod {title}: {pod.needs.problem.message.removeprefix('Unsupported: ')}")
        elif not (document["metadata"].get("ownerReferences") or pod.do_not_disrupt) and pod.is_urgent:
            node.keep(KeptReason.NOT_EVICTABLE, f"pod {title} has no owner to start it again")

    def _add_daemon_pod(self, document: Json, owner: _Owner, node: RunningNode) -> None:
        """Digest it without its node affinity, which the DaemonSet controller has replaced with the node's name."""
        metadata, spec = document["metadata"], document["spec"]
        name = str(metadata["name"]).removesuffix(node.name) if owner.kind == "Node" else owner.name
        template = {"metadata": {"labels": metadata.get("labels")}, "spec": spec | {"affinity": None}}
        daemon_set = {"metadata": metadata | {"name": name}, "spec": {"template": template}}
        needs = daemon_of(daemon_set, self._referenced)
        add_daemon_pod(self._read.daemon_requests, document)
        daemon = self._daemons.setdefault((needs.constraints.namespace, name), _Daemon())
        daemon.largest = max(daemon.largest or needs, needs, key=_size)
        daemon.nodes.append(node)

    def _set_aside_if_incomplete(self) -> None:
        """Set aside the nodes whose pods the input may leave out. Where daemons run, even an empty node has pods."""
        why = self._why_incomplete()
        for node in self._nodes.values():
            lacks_daemons = node.name not in self._seen_on and (node.must_run_daemons or bool(self._daemons))
            if why or (lacks_daemons and not self._cluster.has_every_pod):
                node.set_aside(KeptReason.PODS_UNKNOWN, why or "none of its Pods is in the input, not even a daemon's")

    def _why_incomplete(self) -> str | None:
        if self._cluster.has_every_pod:
            return None
        if not self._namespaces:
            return "no Pod is in the input"
        cure = "save the Pods of every namespace, with -A"
        for kind, count in (("DaemonSet", "currentNumberScheduled"), ("PodDisruptionBudget", "currentHealthy")):
            for (_, namespace, name), _, document in self._cluster.all_of(kind):
                if namespace not in self._namespaces and _text(document, "status", count) not in ("", "0"):
                    return f"{kind} {namespace}/{name} has pods that are not in the input; {cure}"
        is_one_sided = not self._daemons or self._namespaces == {"kube-system"}
        if is_one_sided and any(node.must_run_daemons for node in self._nodes.values()):
            return f"the input has {'only the Pods of kube-system' if self._daemons else 'no daemon pods'}; {cure}"
        return None

    def _read_daemon_sets(self) -> None:
        for (_, namespace, name), where, document in self._cluster.all_of("DaemonSet"):
            try:
                needs = daemon_of(document, self._referenced)
                self._daemons.setdefault((namespace, name), _Daemon()).template = needs
            except InvalidError as error:
                self.unread.append(f"{where}: {error}. Its pods stand in for it.")

    def _read_budgets(self) -> None:
        """A budget that cannot be read may be at zero, so the pods that it could cover stay."""
        unknown: dict[str, str] = {}
        for (_, namespace, name), where, document in self._cluster.all_of("PodDisruptionBudget"):
            try:
                self._read.budgets.append(saved_budget(parse(BudgetFacts, document), namespace, name, self._pods))
            except InvalidError as error:
                unknown[namespace] = f"{where}: {error}"
        are_unlisted = "PodDisruptionBudget" in self._cluster.unlisted_kinds
        for pod in self._pods if unknown or are_unlisted else ():
            if pod.namespace in unknown:
                self._nodes[str(pod.node_name)].keep(KeptReason.INVALID, unknown[pod.namespace])
            elif are_unlisted:
                self._nodes[str(pod.node_name)].keep(
                    KeptReason.PODS_UNKNOWN, "its pods' disruption budgets are unknown"
                )

    def _read_namespaces(self) -> None:
        for (_, _, name), where, document in self._cluster.all_of("Namespace"):
            try:
                own = parse(Labelled, document).metadata.labels
                self._read.namespaces[name] = own | {labels.NAMESPACE_NAME: name}
            except InvalidError as error:
                self.unread.append(f"{where}: {error}.")

    def daemons(self, pool_names: Mapping[RunningNode, str]) -> Daemons:
        """Return the daemons. Each also runs on every node of a pool where it runs now, whatever it selects."""
        found: list[tuple[str | None, PodNeeds]] = []
        for _, daemon in sorted(self._daemons.items()):
            known = [needs for needs in (daemon.template, daemon.largest) if needs]
            pools = tuple(sorted({pool_names[node] for node in daemon.nodes if node in pool_names}))
            terms = (*known[0].constraints.terms, ((labels.NODE_POOL, "In", pools),))
            largest = max(known, key=_size)
            found.append((None, dataclasses.replace(largest, constraints=largest.constraints._replace(terms=terms))))
        return tuple(found)

    def for_planner(self, catalogue: Catalogue, now: datetime) -> ClusterPods:
        """Return the pods, each held to machines like its own, with the Nodes as far as they have been judged."""
        confined: dict[tuple[PodNeeds, NodeSelectorTerms], PodNeeds] = {}
        alike: dict[tuple[str | None, bool], NodeSelectorTerms] = {}
        pods = []
        for pod in self._pods:
            node = self._nodes[str(pod.node_name)]
            is_accelerated = any(_ACCELERATOR.search(name) for name, _ in pod.needs.shape.resources)
            if (terms := alike.get((node.name, is_accelerated))) is None:
                terms = alike[node.name, is_accelerated] = _machines_like(node, catalogue, is_accelerated)
            if (needs := confined.get((pod.needs, terms))) is None:
                own = pod.needs.constraints
                both = own._replace(terms=tuple(first + second for first in own.terms for second in terms))
                needs = confined[pod.needs, terms] = dataclasses.replace(pod.needs, constraints=both)
            pods.append(dataclasses.replace(pod, needs=needs))
        nodes = {name: _as_judged(node, catalogue) for name, node in self._nodes.items()}
        return without_ended_protections(dataclasses.replace(self._read, pods=pods, nodes=nodes), now)


def _as_judged(node: RunningNode, catalogue: Catalogue) -> ClusterNode:
    """Return a Node that tells the planner what may happen to it. It would count on devices that are yet to appear."""
    devices = filter(_ACCELERATOR.search, catalogue.listed(None, node.instance_type).spec.capacity)
    allocatable = node.registered.allocatable
    lacks_devices = bool(allocatable) and not all(map(allocatable.get, devices))
    return node.registered._replace(do_not_disrupt=bool(node.kept), is_cordoned=lacks_devices or not node.takes_pods)


def _machines_like(node: RunningNode, catalogue: Catalogue, is_accelerated: bool) -> NodeSelectorTerms:
    """Return what a pod's manifest leaves unsaid, and the node that it runs on shows to work.

    Its images may be for one architecture, it may not survive a spot notice, and its model may fill its GPU's memory.
    """
    known = catalogue.listed(None, node.instance_type).spec.labels | node.labels
    common: tuple[Need, ...] = ((labels.ARCH, "In", (known.get(labels.ARCH, ""),)),)
    if node.rented_as != "spot":
        common += ((labels.CAPACITY_TYPE, "NotIn", ("spot",)),)
    if not is_accelerated:
        return (common,)
    same_family = (*common, (_FAMILY, "In", (known.get(_FAMILY, ""),)))
    if _GPU_MEMORY not in known:
        return (same_family,)
    enough_memory = (_GPU_MEMORY, "Gte", (known[_GPU_MEMORY],))
    return same_family, (*common, enough_memory)


def _size(needs: PodNeeds) -> tuple[int, int]:
    resources = dict(needs.shape.resources)
    return resources.get("cpu", 0), resources.get("memory", 0)


def _text(document: Json, part: str, name: str) -> str:
    holder: Any = document.get(part)
    return str(holder.get(name) or "") if isinstance(holder, dict) else ""
