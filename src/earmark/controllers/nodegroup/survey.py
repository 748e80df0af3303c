"""Gathers what the cloud's list and the caches say about a group's machines."""

from collections.abc import Container, Iterator
from dataclasses import replace
from datetime import datetime

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import annotations_of, condition_of, is_deleting, labels_of
from earmark.api.do_not_disrupt import is_node_protected, is_pod_protected
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import only
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup, NodeStatus
from earmark.clouds.cloud import Instance
from earmark.controllers.nodegroup import nodes, notices
from earmark.controllers.nodegroup.health import ClusterNodes, Health, members_of, shared_faults
from earmark.controllers.nodegroup.machines import Machine
from earmark.controllers.runtime.connections import Connection
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key, key_of


def groups_of(store: Store, cluster_name: str) -> list[NodeGroup]:
    return only(NodeGroup, store.labelled(NodeGroup, labels.CLUSTER, cluster_name))


def shared_faults_of(store: Store, cluster_name: str, cluster: ClusterNodes) -> dict[str, str]:
    """Return a cluster's unhealthy Nodes whose fault is shared, each with a description of it."""
    drivers_by_class = {
        of_class.name: frozenset(device.driver for device in of_class.spec.devices if device.claim == "DRA")
        for of_class in store.all(InferenceClass)
    }
    return shared_faults(members_of(cluster, groups_of(store, cluster_name), drivers_by_class))


def machines_of(
    store: Store,
    connection: Connection,
    group: NodeGroup,
    instances: list[Instance],
    now: datetime,
    arrived: Container[str] = (),
) -> list[Machine]:
    """Describe the machines that the cloud lists, and those that it has stopped listing while their Node is Ready.

    `arrived` names those that have just appeared in the cloud's list.
    """
    cluster = nodes.cached_nodes(connection, store.get(InferenceCluster, group.spec.cluster_name))
    statuses = {node.node_name: node for node in group.status.nodes}
    listed = {instance.node_name: instance for instance in instances}
    pods_by_node = nodes.workloads_on(connection, listed.keys() | statuses.keys())
    machines = []
    for name in sorted(listed.keys() | statuses.keys()):
        last, node, pods = statuses.get(name), cluster.nodes.get(name), pods_by_node.get(name, [])
        health = cluster.health_in(group, name)
        blocking = [pod for pod in pods if nodes.blocks_termination(pod, now)]
        if name not in listed and not (last and health.kubelet_answers and (blocking or not last.draining_since)):
            continue
        replicas = [store.stored(ModelReplica, key) for key in map(replica_key, blocking) if key]
        # Google makes a preempted machine again under its name, and the old Node may still be there.
        is_made_again = name in arrived and group.spec.capacity_type == "spot" and not pods
        machine = Machine(
            instance=listed.get(name) or Instance("", name, last.reservation_id if last else None),
            last=last,
            health=health,
            is_listed=name in listed,
            is_joining=health is not Health.HEALTHY and (is_made_again or _is_new(last, node, pods)),
            has_pods=bool(pods),
            blocking_pods=len(blocking),
            protection=next(protections(store, node, blocking, now), None),
            runs_orphans=None in replicas,
            replica_nodes=frozenset(_planned_nodes(only(ModelReplica, filter(None, replicas)))),
            has_arrived=name in arrived,
        )
        machines.append(machine)
    return machines


def with_notices(store: Store, connection: Connection, group: NodeGroup, machine: Machine, now: datetime) -> Machine:
    """Add what the cloud and others are doing to a machine that Earmark launched."""
    node, last = connection.get(apis.NODES, ("", machine.node_name)), machine.last
    is_cordoned = notices.is_cordoned_by_another(node)
    loses_a_replica = is_cordoned and any(_is_displaced(store, pod, machine) for pod in connection.all(apis.PODS))
    instance = machine.instance if machine.is_listed else None
    notice = notices.notice_of(group, instance, node, last, loses_a_replica=loses_a_replica)
    since = notices.due_since(notice, last, now)
    machine = replace(machine, notice=notice, notice_since=since, is_cordoned_by_another=is_cordoned)
    return replace(machine, protection="the cloud is working on it") if machine.is_with_the_cloud(now) else machine


def _is_displaced(store: Store, pod: Json, machine: Machine) -> bool:
    """Return whether a pod of a replica that is to stay is being deleted from a machine, or waits to return to it."""
    bound_to = pod["spec"].get("nodeName")
    if bound_to and not (bound_to == machine.node_name and is_deleting(pod)):
        return False
    replica = store.get(ModelReplica, key) if (key := replica_key(pod)) else None
    if replica is None or replica.deleting:
        return False
    is_unschedulable = condition_of(pod, "PodScheduled").get("status") == "False"
    return bool(bound_to or (is_unschedulable and machine.last and machine.last.name in _planned_nodes([replica])))


def replica_key(document: Json) -> Key | None:
    """Return the key of the ModelReplica that a pod or workload belongs to, if it belongs to one."""
    marks, owner = labels_of(document), annotations_of(document).get(labels.OWNER)
    namespace = marks.get(labels.NAMESPACE, "")
    # Anyone can copy the labels, but only Earmark makes objects in the namespace that they imply.
    is_ours = labels.MODEL_REPLICA in marks and key_of(document)[0] in labels.workload_namespaces(namespace)
    return (namespace, owner) if owner and is_ours else None


def _is_new(last: NodeStatus | None, node: Json | None, pods: list[Json]) -> bool:
    """Return whether an unhealthy machine is still starting. One that the status lacks may be old, after a restore."""
    if last:
        return bool(last.joining)
    has_fallen_silent = node is not None and condition_of(node, "Ready").get("status") == "Unknown"
    return not (pods or has_fallen_silent)


def _planned_nodes(replicas: list[ModelReplica]) -> Iterator[str]:
    for replica in replicas:
        for engine in () if replica.deleting else replica.spec.engines:
            for member in engine.members:
                yield from member.nodes or ()


def protections(store: Store, node: Json | None, pods: list[Json], now: datetime) -> Iterator[str]:
    """Yield each reason not to repair a machine. None names a pod, since a NodeGroup is read across namespaces."""
    if node and is_node_protected(node):
        yield "its Node is marked do-not-disrupt"
    for pod in pods:
        if is_deleting(pod):
            continue
        if is_pod_protected(pod, now):
            yield "it runs a pod that is marked do-not-disrupt"
        if key := replica_key(pod):
            replica = store.stored(ModelReplica, key)
            deployment = replica and store.get(ModelDeployment, (key[0], replica.labels.get(labels.DEPLOYMENT, "")))
            if deployment and labels.says_do_not_disrupt(deployment.metadata.annotations):
                yield "it runs a ModelDeployment that is marked do-not-disrupt"
        elif labels.MODEL_REPLICA not in labels_of(pod) and not pod["metadata"].get("ownerReferences"):
            yield "it runs a pod that no controller would make again"
