"""The Kubernetes side of a group's machines: whether each is usable, its labels, and emptying one that is to go."""

from collections.abc import Callable
from datetime import datetime, timedelta

from earmark.api import labels, quantity
from earmark.api.base import Json
from earmark.api.core import annotations_of, condition_of, is_deleting, is_finished, is_ready, labels_of
from earmark.api.node_group import NodeGroup
from earmark.clouds.cloud import Instance
from earmark.controllers.runtime.connections import Connection
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.kube.errors import ApiError
from earmark.planner.demand.cluster_pods import is_daemon, is_ordinary
from earmark.planner.supply.machines import is_extended
from earmark.workloads.nodes import running_labels

_STUCK_STOPPING = timedelta(minutes=1)
"""Past its grace period, a pod is waiting for a kubelet that is gone."""


def _pods(connection: Connection) -> list[Json]:
    return [each for each in connection.informers[apis.PODS].objects.values() if each["spec"].get("nodeName")]


def _occupies(pod: Json, now: datetime) -> bool:
    due = pod["metadata"].get("deletionTimestamp")
    is_stuck = due is not None and now - datetime.fromisoformat(due) > _STUCK_STOPPING
    return not (is_daemon(pod) or is_finished(pod) or is_stuck)


def busy(connection: Connection, now: datetime) -> set[str]:
    return {each["spec"]["nodeName"] for each in _pods(connection) if _occupies(each, now)}


def with_ordinary_pods(connection: Connection) -> set[str]:
    return {each["spec"]["nodeName"] for each in _pods(connection) if is_ordinary(each)}


def usable(connection: Connection, group: NodeGroup, names: set[str]) -> set[str]:
    """The Nodes that take pods and, if their class has devices, have published them."""
    if group.spec.class_name:
        slices = connection.informers[apis.RESOURCE_SLICES].objects.values()
        names = names & {each["spec"].get("nodeName") for each in slices if each["spec"].get("devices")}
    return {name for name in names if (node := connection.get(apis.NODES, ("", name))) and _takes_pods(node)}


def _takes_pods(node: Json) -> bool:
    # A new node is tainted not-ready for a moment after it is Ready, and a pod made then would go to another node.
    waiting = any(each["key"] == "node.kubernetes.io/not-ready" for each in node["spec"].get("taints", []))
    return is_ready(node) and not waiting and labels.CORDONED not in annotations_of(node)


def lacking(connection: Connection, group: NodeGroup, names: set[str], ready_before: datetime) -> list[str] | None:
    """The promised resources that a Node which has had the time does not advertise. None if it is too soon to say."""
    promised = [name for name, amount in group.spec.capacity.items() if is_extended(name) and quantity.parse(amount)]
    overdue, is_sure = set[str](), False
    for node in filter(None, (connection.get(apis.NODES, ("", each)) for each in names)):
        has, since = node["status"].get("allocatable", {}), condition_of(node, "Ready").get("lastTransitionTime")
        missing = {each for each in promised if not quantity.parse(has.get(each, 0))}
        if not missing or (since and datetime.fromisoformat(since) < ready_before):
            overdue, is_sure = overdue | missing, True
    return sorted(overdue) if is_sure else None


async def mark(connection: Connection, group: NodeGroup, instance: Instance, *, cordoned: bool) -> None:
    """Its capacity labels follow where the machine really sits."""
    key = "", instance.node_name
    if (node := connection.get(apis.NODES, key)) is None:
        return
    wanted = running_labels(group, instance.reservation_id, labels_of(node))
    patch: Json = {"metadata": {"labels": {k: v for k, v in wanted.items() if labels_of(node).get(k) != v}}}
    if (labels.CORDONED in annotations_of(node)) != cordoned:
        patch["metadata"]["annotations"] = {labels.CORDONED: "true" if cordoned else None}
        patch["spec"] = {"unschedulable": cordoned}
    if patch["metadata"]["labels"] or "spec" in patch:
        connection.informers[apis.NODES].remember(await connection.client.patch(apis.NODES, key, patch))


async def empty(connection: Connection, node_name: str, has_somewhere: Callable[[Key], bool], now: datetime) -> bool:
    """Evicts the ordinary pods whose next node is ready. Returns whether the cordoned node is empty."""
    # Ask the API server, now that nothing more can be scheduled there: the cache may be behind.
    pods, _ = await connection.client.list(apis.PODS, fieldSelector=f"spec.nodeName={node_name}")
    for pod in pods:
        if is_ordinary(pod) and not is_deleting(pod) and has_somewhere(key_of(pod)):
            eviction = apis.EVICTIONS.new(key_of(pod), deleteOptions={"preconditions": {"uid": pod["metadata"]["uid"]}})
            try:
                await connection.client.request("POST", apis.PODS.path(*key_of(pod), "eviction"), eviction)
            except ApiError as error:
                if error.code not in (404, 409, 429, 500):  # Gone, replaced, or held by one or several budgets.
                    raise
    return not any(_occupies(pod, now) for pod in pods)
