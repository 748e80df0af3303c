"""What still runs on a cluster that the control plane has forgotten, or is about to delete."""

import re
from datetime import datetime

from earmark.api import labels
from earmark.api.base import Condition, Json
from earmark.api.core import is_deleting, is_ready, labels_of
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.api.reasons import ConditionReason, Problem
from earmark.controllers.nodegroup.nodes import blocks_termination
from earmark.controllers.nodegroup.survey import groups_of, replica_key
from earmark.controllers.runtime.conditions import unmet
from earmark.controllers.runtime.connections import Connection
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.planner.refusals import plural
from earmark.workloads.access import SYSTEM_NAMESPACES

_RUNNERS = (apis.DEPLOYMENTS, apis.STATEFUL_SETS, apis.LEADER_WORKER_SETS)


def left_over(store: Store, connection: Connection) -> Condition | None:
    """Return `ResourcesTracked`, if machines or workloads run whose objects are gone, as after a restore of etcd.

    Earmark removes neither, since an object that is missing is no order to delete anything.
    """
    group_names = {labels_of(node).get(labels.NODE_GROUP) for node in connection.all(apis.NODES) if is_ready(node)}
    lost_groups = sorted(name for name in group_names if name and store.stored(NodeGroup, name) is None)
    runners = (runner for api in _RUNNERS if api in connection.informers for runner in connection.all(api))
    replica_keys = {replica_key(runner) for runner in runners if not is_deleting(runner)}
    # Counted and not named: whoever may read a cluster may not be allowed into those namespaces.
    lost_replicas = sum(store.stored(ModelReplica, key) is None for key in replica_keys if key)
    found = [f"the machines of node group {name}" for name in lost_groups]
    found += [f"the workloads of {plural(lost_replicas, 'replica')}"] if lost_replicas else []
    message = f"these still run, but the control plane has no object for them: {'; '.join(found)}"
    return unmet("ResourcesTracked", ConditionReason.LEFT_OVER, message) if found else None


def _is_a_teams(pod: Json) -> bool:
    """Return whether a pod is someone's work. Agents, and Earmark's own proxies and downloads, go with the cluster."""
    marks = labels_of(pod)
    is_earmarks_own = labels.MANAGED in marks and labels.MODEL_REPLICA not in marks
    return not (is_earmarks_own or re.match(SYSTEM_NAMESPACES, pod["metadata"]["namespace"]))


async def pods_in_the_way(
    store: Store, cluster_name: str, connection: Connection | None, now: datetime
) -> Problem | None:
    """Return why a running cluster's machines must not be deleted along with it yet, if they must not."""
    if connection is None:
        had_pods = any(node.has_pods for group in groups_of(store, cluster_name) for node in group.status.nodes)
        message = "it cannot be reached, and pods ran on Earmark's nodes when it was last seen"
        return Problem(ConditionReason.IN_USE, message) if had_pods else None
    nodes, _ = await connection.client.list(apis.NODES, labelSelector=labels.NODE_GROUP)
    ours = {node["metadata"]["name"] for node in nodes}
    pods, _ = await connection.client.list(apis.PODS)
    running = sum(
        pod["spec"].get("nodeName") in ours and blocks_termination(pod, now) and _is_a_teams(pod) for pod in pods
    )
    message = f"Deletion waits for {plural(running, 'pod')} on the nodes that have the label {labels.NODE_GROUP}."
    return Problem(ConditionReason.IN_USE, message) if running else None
