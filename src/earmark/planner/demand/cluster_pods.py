"""A cluster's ordinary pods, Nodes and PodDisruptionBudgets, as far as placement is concerned."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from earmark.api import labels, quantity
from earmark.api.base import Json
from earmark.api.core import annotations_of, condition_of, is_deleting, is_finished, labels_of
from earmark.api.do_not_disrupt import FOREVER, is_node_protected, protected_until
from earmark.api.engines import Toleration
from earmark.api.node_pool import Taint
from earmark.matching.requirements import selects
from earmark.matching.taints import tolerates
from earmark.planner.demand.pod_needs import CONTAINER_FIELDS, PodNeeds, needs_for, placing_fields
from earmark.planner.demand.referenced import Referenced, indexed
from earmark.planner.demand.resizing import is_resize_infeasible, resize_status
from earmark.planner.demand.volumes import placing_volumes, volumes_of

_IGNORED_TAINTS = (
    "node.kubernetes.io/not-ready",
    "node.cloudprovider.kubernetes.io/uninitialized",
    "node.kubernetes.io/network-unavailable",
    "node.kubernetes.io/unschedulable",
    labels.RESTRICTED,
    labels.HELD,
)
"""These go once a node has started, or the planner models them in another way."""
_STATUS_FIELDS = ("phase", "conditions", "nominatedNodeName", "startTime", "resize", "resourceClaimStatuses")
CORDON = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")


@dataclass(eq=False, slots=True)
class Pod:
    """An ordinary pod: one that is neither a replica's nor a DaemonSet's. Plans share these, and never change one."""

    namespace: str
    name: str
    needs: PodNeeds
    node_name: str | None = None
    is_urgent: bool = True
    """Worth a new node. One that the scheduler has yet to try, or that is stopping, only holds room that exists."""
    is_evictable: bool = False
    """A controller would make it again somewhere that the planner can predict, and nobody has objected."""
    bound_since: datetime | None = None
    claims: tuple[str, ...] = ()
    """The ResourceClaims that it names, which other pods can name too."""
    do_not_disrupt: bool = False
    protected_until: datetime | None = None
    """When `do_not_disrupt` ends by itself, if it does."""
    is_replaceable: bool = False
    """It would be evictable if nobody objected."""
    exclusive_claims: tuple[tuple[str, str], ...] = ()
    """Its PersistentVolumeClaims that one node or one pod can use at a time, each with that access mode."""

    @property
    def key(self) -> tuple[str, str]:
        return self.namespace, self.name

    @property
    def is_terminating(self) -> bool:
        return self.node_name is not None and not self.is_urgent


class ClusterNode(NamedTuple):
    """What a Kubernetes Node says of itself."""

    labels: dict[str, str]
    taints: tuple[Taint, ...]
    allocatable: dict[str, int]
    is_cordoned: bool
    """By somebody other than Earmark."""
    do_not_disrupt: bool


class Budget(NamedTuple):
    """A PodDisruptionBudget, and how many disruptions it allows now."""

    namespace: str
    selector: Json | None
    allowed: int
    name: str = ""

    def covers(self, needs: PodNeeds) -> bool:
        return self.namespace == needs.constraints.namespace and selects(self.selector, needs.labels)


@dataclass
class ClusterPods:
    """One cluster's ordinary pods, with the objects that bear on where they can go."""

    pods: list[Pod] = field(default_factory=list)
    nodes: dict[str, ClusterNode] = field(default_factory=dict)
    budgets: list[Budget] = field(default_factory=list)
    nominated: dict[tuple[str, str], str] = field(default_factory=dict)
    """The last plan's node for each pod. Keeping to it keeps the nodes that are starting."""
    namespaces: dict[str, dict[str, str]] = field(default_factory=dict)
    """The labels of each Namespace that has been read."""
    daemon_requests: dict[str, dict[str, int]] = field(default_factory=dict)
    """By Node, what its daemons and static pods take, where files give those. A NodeGroup's status has the rest."""
    has_every_daemon: bool = True
    """Its DaemonSets were read with its Nodes. Files can hold some Nodes, and leave the DaemonSets to the status."""


def is_daemon(pod: Json) -> bool:
    """Return whether a pod belongs to its node and goes with it, as a DaemonSet's pod or a static pod does."""
    owners = pod["metadata"].get("ownerReferences")
    return isinstance(owners, list) and any(
        isinstance(owner, dict) and owner.get("kind") in ("DaemonSet", "Node") for owner in owners
    )


def is_ordinary(pod: Json) -> bool:
    """Return whether a pod is neither a replica's nor a daemon, and has not finished."""
    return not (labels.MODEL_REPLICA in labels_of(pod) or is_daemon(pod) or is_finished(pod))


def tolerates_cordon(tolerations: Iterable[Toleration]) -> bool:
    """Return whether the scheduler would put a pod on a Node that is cordoned."""
    return any(tolerates(toleration, CORDON) for toleration in tolerations)


def pod_of(document: Json, claims: Referenced, *, what_if: bool) -> Pod:
    """Digest a Pod. In a what-if, one without a node or a gate waits, whatever its status. Raises InvalidError."""
    volumes = volumes_of(document, referenced := indexed(claims))
    needs, metadata, spec = needs_for(document, referenced, volumes), document["metadata"], document["spec"]
    node_name = str(spec.get("nodeName") or "") or None
    pod = Pod(needs.constraints.namespace, str(metadata.get("name", "")), needs, node_name)
    pod.claims = tuple(filter(None, (claim.get("resourceClaimName") for claim in spec.get("resourceClaims") or ())))
    scheduled = {} if what_if else condition_of(document, "PodScheduled")
    is_waiting = scheduled.get("reason") == "Unschedulable" and not document["status"].get("nominatedNodeName")
    is_waiting = (what_if or is_waiting) and not spec.get("schedulingGates")
    pod.is_urgent = not is_deleting(document) and (bool(node_name) or is_waiting)
    pod.exclusive_claims = tuple(volumes.exclusive_claims.items())
    if until := protected_until(document):
        pod.do_not_disrupt, pod.protected_until = True, None if until == FOREVER else until
    if metadata.get("ownerReferences"):
        would_return = tolerates_cordon(needs.constraints.tolerations)
        # The replacement of a pod whose resize was refused may ask for either size.
        is_unpredictable = needs.problem or pod.claims or would_return or is_resize_infeasible(document)
        pod.is_replaceable = not (is_unpredictable or volumes.ties_to_node)
        pod.is_evictable = pod.is_replaceable and not pod.do_not_disrupt
    if node_name:
        since = scheduled.get("lastTransitionTime") or (None if what_if else metadata.get("creationTimestamp"))
        pod.bound_since = datetime.fromisoformat(since) if since else None
    return pod


def without_ended_protections(cluster_pods: ClusterPods, now: datetime) -> ClusterPods:
    """Return the pods as they are at this time. A pod is digested once, and its do-not-disrupt may end later."""
    ended = {pod for pod in cluster_pods.pods if pod.protected_until and pod.protected_until <= now}
    if not ended:
        return cluster_pods

    def unprotected(pod: Pod) -> Pod:
        is_evictable = pod.is_replaceable and not pod.needs.problem
        return replace(pod, do_not_disrupt=False, protected_until=None, is_evictable=is_evictable)

    return replace(cluster_pods, pods=[unprotected(pod) if pod in ended else pod for pod in cluster_pods.pods])


def slimmed(pod: Json) -> Json:
    """Drop what placement does not read from a pod that is not Earmark's, since all of a cluster's pods are cached."""
    if labels.MANAGED not in labels_of(pod):
        spec, status = pod["spec"], pod.get("status", {})
        pod["status"] = {name: status[name] for name in _STATUS_FIELDS if name in status} | resize_status(pod)
        pod["spec"] = placing_fields(spec, ("name", *CONTAINER_FIELDS)) | {"nodeName": spec.get("nodeName")}
        if volumes := placing_volumes(spec.get("volumes")):
            pod["spec"]["volumes"] = volumes
    return pod


def daemon_of(daemon_set: Json, referenced: Referenced | None = None) -> PodNeeds:
    """Digest the pod that a DaemonSet puts on each node. Raises InvalidError."""
    spec = daemon_set.get("spec")
    template = spec.get("template") if isinstance(spec, dict) else None
    template = template if isinstance(template, dict) else {}
    pod_labels = given.get("labels") if isinstance(given := template.get("metadata"), dict) else None
    if not pod_labels or isinstance(pod_labels, dict):
        pod_labels = (pod_labels or {}) | {labels.DAEMON_SET: str(daemon_set["metadata"].get("name", ""))}
    metadata = {"namespace": daemon_set["metadata"].get("namespace"), "labels": pod_labels}
    return needs_for({"metadata": metadata, "spec": template.get("spec")}, {} if referenced is None else referenced)


def node_of(document: Json) -> ClusterNode:
    taints = tuple(
        Taint.model_construct(key=taint["key"], value=taint.get("value"), effect=taint["effect"])
        for taint in document["spec"].get("taints") or ()
        if taint["effect"] != "PreferNoSchedule" and taint["key"] not in _IGNORED_TAINTS
    )
    allocatable = document.get("status", {}).get("allocatable", {})
    return ClusterNode(
        labels=labels_of(document),
        taints=taints,
        allocatable={name: quantity.millis(amount) for name, amount in allocatable.items()},
        is_cordoned=bool(document["spec"].get("unschedulable")) and labels.CORDONED not in annotations_of(document),
        do_not_disrupt=is_node_protected(document),
    )


def budget_of(document: Json) -> Budget:
    metadata, allowed = document["metadata"], document.get("status", {}).get("disruptionsAllowed", 0)
    return Budget(metadata["namespace"], document["spec"].get("selector"), allowed, metadata["name"])


def sharing_claims(pods: Iterable[Pod]) -> set[Pod]:
    """Return the pods that name a ResourceClaim which another pod names too."""
    claiming = [pod for pod in pods if pod.claims]
    users = Counter((pod.namespace, claim) for pod in claiming for claim in pod.claims)
    return {pod for pod in claiming if any(users[pod.namespace, claim] > 1 for claim in pod.claims)}
