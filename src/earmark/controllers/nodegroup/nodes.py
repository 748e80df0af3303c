"""The Kubernetes side of a group's machines: reading their Nodes and pods, cordoning them, and evicting."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from datetime import datetime, timedelta

from earmark.api import labels, quantity
from earmark.api.base import Json
from earmark.api.core import annotations_of, condition_of, is_deleting, is_finished, is_ready, labels_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import InvalidError
from earmark.api.node_group import NodeGroup, ObservedNode
from earmark.clouds.cloud import Instance
from earmark.controllers.nodegroup.health import ClusterNodes, Health
from earmark.controllers.nodegroup.hold_pods import is_hold_pod
from earmark.controllers.runtime.clock import SYSTEM_CLOCK
from earmark.controllers.runtime.connections import Connection
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.kube.client import Client
from earmark.kube.errors import ApiError
from earmark.planner.demand.cluster_pods import ClusterNode, is_daemon, is_ordinary, node_of
from earmark.planner.demand.daemons import add_daemon_pod
from earmark.planner.supply.machines import is_extended
from earmark.planner.supply.observed_nodes import observation_of
from earmark.workloads.nodes import running_labels

_STUCK_STOPPING = timedelta(minutes=1)
"""A pod that is this far past its grace period is waiting for a finalizer, or for a kubelet that is gone."""

_BINDING_DELAY = timedelta(seconds=5)
"""How long after a cordon the scheduler may still bind a pod. It decides from a cache, and nothing checks again."""

_EVICTION_REFUSALS = (404, 409, 429, 500)
"""The pod is gone, has been replaced, or is held by one or by several PodDisruptionBudgets."""


def is_workload(pod: Json) -> bool:
    """Return whether a pod has work to do that does not simply end with its node."""
    return not (is_daemon(pod) or is_finished(pod))


def blocks_termination(pod: Json, now: datetime) -> bool:
    """Return whether the node must wait for this pod before its machine is removed."""
    deadline = pod["metadata"].get("deletionTimestamp")
    is_stuck = deadline is not None and now - datetime.fromisoformat(deadline) > _STUCK_STOPPING
    return is_workload(pod) and not is_stuck


def _cached(connection: Connection, api: apis.Api) -> Iterable[Json]:
    return connection.informers[api].objects.values()


def _bound_pods(connection: Connection) -> list[Json]:
    return [pod for pod in _cached(connection, apis.PODS) if pod["spec"].get("nodeName")]


def workloads_on(connection: Connection, node_names: set[str]) -> dict[str, list[Json]]:
    """Return the cached pods of these Nodes, without daemons and finished pods."""
    pods = defaultdict(list)
    for pod in _cached(connection, apis.PODS):
        if (node_name := pod["spec"].get("nodeName")) in node_names and is_workload(pod):
            pods[node_name].append(pod)
    return pods


def busy(connection: Connection, now: datetime | None = None) -> set[str]:
    """Return the names of the Nodes that run a pod which blocks termination."""
    now = now or SYSTEM_CLOCK.now()
    return {pod["spec"]["nodeName"] for pod in _bound_pods(connection) if blocks_termination(pod, now)}


def with_ordinary_pods(connection: Connection) -> set[str]:
    return {pod["spec"]["nodeName"] for pod in _bound_pods(connection) if is_ordinary(pod)}


def _cluster_nodes(
    connection: Connection, nodes: Iterable[Json], slices: Iterable[Json], cluster: InferenceCluster | None
) -> ClusterNodes:
    specs = (resource_slice["spec"] for resource_slice in slices)
    with_devices = frozenset(spec.get("nodeName") for spec in specs if spec.get("devices"))
    return ClusterNodes(
        {node["metadata"]["name"]: node for node in nodes}, with_devices, cluster, connection.serves_dra
    )


def cached_nodes(connection: Connection, cluster: InferenceCluster | None = None) -> ClusterNodes:
    nodes, slices = _cached(connection, apis.NODES), _cached(connection, apis.RESOURCE_SLICES)
    return _cluster_nodes(connection, nodes, slices, cluster)


async def live_nodes(connection: Connection, cluster: InferenceCluster) -> ClusterNodes:
    """Read every Node and ResourceSlice from the API server."""
    nodes, _ = await connection.client.list(apis.NODES)
    slices = (await connection.client.list(apis.RESOURCE_SLICES))[0] if connection.serves_dra else []
    return _cluster_nodes(connection, nodes, slices, cluster)


async def cordon(client: Client, node: Json, now: datetime) -> Json | None:
    """Cordon a Node if it needs that. Return it as it then is, or None if it has gone."""
    patch = cordon_patch(node, now, cordoned=True)
    return await client.patch(apis.NODES, key_of(node), patch) if patch else node


async def live_pods(connection: Connection, node_name: str) -> list[Json]:
    """Read a Node's pods from the API server."""
    pods, _ = await connection.client.list(apis.PODS, fieldSelector=f"spec.nodeName={node_name}")
    return pods


def contact_with(connection: Connection) -> Hashable:
    """Return a value that changes whenever the cluster's Nodes or devices have been out of sight."""
    return connection, *(connection.informers[api].interruptions for api in (apis.NODES, apis.RESOURCE_SLICES))


def usable(connection: Connection, group: NodeGroup, names: set[str]) -> set[str]:
    """Return those of the named Nodes that are healthy, and that Earmark has not cordoned."""
    cluster = cached_nodes(connection)
    healthy = (name for name in names if cluster.health_in(group, name) is Health.HEALTHY)
    return {name for name in healthy if labels.CORDONED not in annotations_of(cluster.nodes[name])}


def lacking(connection: Connection, group: NodeGroup, names: set[str], ready_before: datetime) -> list[str] | None:
    """Return the promised resources that the named Nodes do not advertise, or None if it is too soon to say.

    A Node that lacks a resource counts only if it was Ready before the given time, since its plugin may be starting.
    """
    promised = [name for name, amount in group.spec.capacity.items() if is_extended(name) and quantity.parse(amount)]
    lacked, is_sure = set[str](), False
    for node in filter(None, (connection.get(apis.NODES, ("", name)) for name in names)):
        allocatable = node["status"].get("allocatable", {})
        ready_since = condition_of(node, "Ready").get("lastTransitionTime")
        missing = {resource for resource in promised if not quantity.parse(allocatable.get(resource, 0))}
        if not missing or (ready_since and datetime.fromisoformat(ready_since) < ready_before):
            lacked, is_sure = lacked | missing, True
    return sorted(lacked) if is_sure else None


def read_node(connection: Connection, name: str) -> ClusterNode | None:
    node = connection.get(apis.NODES, ("", name))
    return node_of(node) if node else None


def observe(connection: Connection, names: set[str]) -> dict[str, ObservedNode]:
    """Return what each of the named Nodes shows of its room, apart from any whose kubelet has reported none."""
    daemon_requests: dict[str, dict[str, int]] = {}
    for pod in _cached(connection, apis.PODS) if names else ():
        if pod["spec"].get("nodeName") in names and not is_hold_pod(pod):
            with contextlib.suppress(InvalidError):
                add_daemon_pod(daemon_requests, pod)
    registered = ((name, read_node(connection, name)) for name in names)
    return {
        name: observation_of(node, daemon_requests.get(name, {}))
        for name, node in registered
        if node and node.allocatable
    }


def cordon_patch(node: Json, now: datetime, *, cordoned: bool) -> Json:
    """Return the patch that cordons or uncordons a Node, or an empty one. Someone else's cordon is left as it is."""
    is_open, has_our_cordon = not node["spec"].get("unschedulable"), labels.CORDONED in annotations_of(node)
    is_needed = is_open if cordoned else has_our_cordon
    marks = {labels.CORDONED: "true", labels.CORDONED_AT: now.isoformat()}
    annotations = marks if cordoned else dict.fromkeys(marks)
    return {"metadata": {"annotations": annotations}, "spec": {"unschedulable": cordoned}} if is_needed else {}


def cordoned_at(node: Json) -> datetime | None:
    """Return when Earmark cordoned a Node, or None if the cordon is somebody else's or an earlier release's."""
    try:
        time = datetime.fromisoformat(annotations_of(node)[labels.CORDONED_AT])
    except (KeyError, ValueError):
        return None
    return time if time.tzinfo else None


def takes_no_pods(node: Json, now: datetime) -> bool:
    """Return whether a Node is cordoned, and has been for long enough that no binding to it is still on its way."""
    if not node["spec"].get("unschedulable"):
        return False
    since = cordoned_at(node)
    return since is None or now - since >= _BINDING_DELAY or not is_ready(node)


async def mark(
    connection: Connection, group: NodeGroup, instance: Instance, now: datetime | None = None, *, cordoned: bool
) -> None:
    """Cordon or uncordon a machine's Node, keep Cluster Autoscaler off it, and label it with where it really sits."""
    key = "", instance.node_name
    if (node := connection.get(apis.NODES, key)) is None:
        return
    patch, present = cordon_patch(node, now or SYSTEM_CLOCK.now(), cordoned=cordoned), labels_of(node)
    wanted = running_labels(group, instance.reservation_id, present)
    if changed := {label: value for label, value in wanted.items() if present.get(label) != value}:
        patch.setdefault("metadata", {})["labels"] = changed
    if labels.SCALE_DOWN_DISABLED not in annotations_of(node):
        patch.setdefault("metadata", {}).setdefault("annotations", {})[labels.SCALE_DOWN_DISABLED] = "true"
    if patch:
        connection.informers[apis.NODES].remember(await connection.client.patch(apis.NODES, key, patch))


async def set_taint(connection: Connection, node: Json, key: str, taint: Json | None) -> None:
    """Give a Node this taint in place of any with the key, or with None only remove those."""
    others = [other for other in node["spec"].get("taints") or () if other["key"] != key]
    await _replace_list(connection, apis.NODES, node, "taints", [*others, taint] if taint else others)


async def tolerate(connection: Connection, pod: Json, taint: Json) -> None:
    """Add a toleration of the taint to a pod, unless it has that one."""
    toleration, tolerations = taint | {"operator": "Equal"}, pod["spec"].get("tolerations", [])
    if toleration not in tolerations:
        await _replace_list(connection, apis.PODS, pod, "tolerations", [*tolerations, toleration])


async def _replace_list(connection: Connection, api: apis.Api, cached: Json, field: str, items: list[Json]) -> None:
    """Replace a list in an object's spec. This fails if the object has changed, so that no other writer's is lost."""
    if_unchanged = {"resourceVersion": cached["metadata"]["resourceVersion"]}
    await connection.patch(api, key_of(cached), {"metadata": if_unchanged, "spec": {field: items}})


async def evict(client: Client, pod: Json, **options: object) -> None:
    """Ask for a pod's eviction, with these DeleteOptions. A refusal is no error, since the caller looks again."""
    options |= {"preconditions": {"uid": pod["metadata"]["uid"]}}
    eviction = apis.EVICTIONS.new(key_of(pod), deleteOptions=options)
    try:
        await client.request("POST", apis.PODS.path(*key_of(pod), "eviction"), eviction)
    except ApiError as error:
        if error.code not in _EVICTION_REFUSALS:
            raise


async def empty(
    connection: Connection,
    node_name: str,
    has_somewhere: Callable[[Key], bool],
    now: datetime | None = None,
    *,
    replicas_too: bool = False,
) -> bool:
    """Evict a cordoned Node's ordinary pods that have somewhere to go, and return whether it was already empty."""
    pods = await live_pods(connection, node_name)  # The cache may be behind.
    for pod in filter(is_workload if replicas_too else is_ordinary, pods):
        if not is_deleting(pod) and has_somewhere(key_of(pod)):
            await evict(connection.client, pod)
    return not any(blocks_termination(pod, now or SYSTEM_CLOCK.now()) for pod in pods)
