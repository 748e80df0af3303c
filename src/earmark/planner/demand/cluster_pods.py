"""A cluster's own pods and Nodes, as far as placement is concerned."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from earmark.api import labels, quantity
from earmark.api.base import Json
from earmark.api.core import annotations_of, condition_of, is_deleting, is_finished, labels_of
from earmark.api.node_pool import Taint
from earmark.matching.taints import tolerates
from earmark.planner.demand.pod_needs import Claims, PodNeeds, needs_for, placing_fields

_WHILE_STARTING = (
    "node.kubernetes.io/not-ready",
    "node.cloudprovider.kubernetes.io/uninitialized",
    "node.kubernetes.io/network-unavailable",
    "node.kubernetes.io/unschedulable",
    labels.RESTRICTED,
)
_STATUS_FIELDS = ("phase", "conditions", "nominatedNodeName")
_CORDON = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")


@dataclass(eq=False, slots=True)
class Pod:
    namespace: str
    name: str
    needs: PodNeeds
    node_name: str | None = None
    is_urgent: bool = True
    """Worth a new node. One that the scheduler has yet to try, or that is stopping, only holds room that exists."""
    is_evictable: bool = False
    """A controller would make it again, and nobody has objected."""
    bound_since: datetime | None = None
    claims: tuple[str, ...] = ()
    """The ResourceClaims that it names, which other pods can name too."""

    @property
    def key(self) -> tuple[str, str]:
        return self.namespace, self.name


class ClusterNode(NamedTuple):
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    allocatable: dict[str, int]
    is_cordoned: bool
    do_not_disrupt: bool


class Budget(NamedTuple):
    namespace: str
    selector: Json | None
    allowed: int


@dataclass
class ClusterPods:
    pods: list[Pod] = field(default_factory=list)
    nodes: dict[str, ClusterNode] = field(default_factory=dict)
    budgets: list[Budget] = field(default_factory=list)
    nominated: dict[tuple[str, str], str] = field(default_factory=dict)
    """The last plan's node for each pod. Keeping to it keeps the nodes that are starting."""


def is_daemon(pod: Json) -> bool:
    """Or a static pod. Each belongs to its node, and goes with it."""
    owners = pod["metadata"].get("ownerReferences")
    return isinstance(owners, list) and any(
        isinstance(e, dict) and e.get("kind") in ("DaemonSet", "Node") for e in owners
    )


def is_ordinary(pod: Json) -> bool:
    return not (labels.MODEL_REPLICA in labels_of(pod) or is_daemon(pod) or is_finished(pod))


def pod_of(document: Json, claims: Claims, *, what_if: bool) -> Pod:
    """Raises InvalidError."""
    needs, metadata, spec = needs_for(document, claims), document["metadata"], document["spec"]
    pod = Pod(needs.rules.namespace, str(metadata.get("name", "")), needs, str(spec.get("nodeName") or "") or None)
    pod.claims = tuple(filter(None, (each.get("resourceClaimName") for each in spec.get("resourceClaims") or ())))
    scheduled = {} if what_if else condition_of(document, "PodScheduled")
    is_waiting = scheduled.get("reason") == "Unschedulable" and not document["status"].get("nominatedNodeName")
    pod.is_urgent = not is_deleting(document) and (what_if or bool(pod.node_name) or is_waiting)
    if pod.node_name:
        would_return = any(tolerates(each, _CORDON) for each in needs.rules.tolerations)
        is_held = labels.says_do_not_disrupt(annotations_of(document)) or needs.problem or pod.claims or would_return
        pod.is_evictable = bool(metadata.get("ownerReferences")) and not is_held
        since = scheduled.get("lastTransitionTime") or (None if what_if else metadata.get("creationTimestamp"))
        pod.bound_since = datetime.fromisoformat(since) if since else None
    return pod


def slimmed(pod: Json) -> Json:
    """A cluster's pods are all cached, so those that are not Earmark's keep only what placement reads."""
    if labels.MANAGED not in labels_of(pod):
        pod["status"] = {name: each for name, each in pod.get("status", {}).items() if name in _STATUS_FIELDS}
        pod["spec"] = placing_fields(pod["spec"]) | {"nodeName": pod["spec"].get("nodeName")}
    return pod


def daemon_of(daemon_set: Json) -> PodNeeds:
    """Raises InvalidError."""
    spec = daemon_set.get("spec")
    template = spec.get("template") if isinstance(spec, dict) else None
    namespace = {"namespace": daemon_set["metadata"].get("namespace")}
    return needs_for({"metadata": namespace, "spec": template.get("spec") if isinstance(template, dict) else None}, {})


def node_of(document: Json) -> ClusterNode:
    given = (each for each in document["spec"].get("taints") or () if each["effect"] != "PreferNoSchedule")
    return ClusterNode(
        labels_of(document),
        tuple(
            Taint.model_construct(key=each["key"], value=each.get("value"), effect=each["effect"])
            for each in given
            if each["key"] not in _WHILE_STARTING
        ),
        {name: quantity.millis(each) for name, each in document.get("status", {}).get("allocatable", {}).items()},
        bool(document["spec"].get("unschedulable")) and labels.CORDONED not in annotations_of(document),
        labels.says_do_not_disrupt(annotations_of(document)),
    )


def budget_of(document: Json) -> Budget:
    allowed = document.get("status", {}).get("disruptionsAllowed", 0)
    return Budget(document["metadata"]["namespace"], document["spec"].get("selector"), allowed)


def sharing_claims(pods: Iterable[Pod]) -> set[Pod]:
    named = [each for each in pods if each.claims]
    users = Counter((each.namespace, claim) for each in named for claim in each.claims)
    return {each for each in named if any(users[each.namespace, claim] > 1 for claim in each.claims)}
