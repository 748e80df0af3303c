"""A ModelReplica's status, from its pods."""

from collections import Counter

from earmark.api import labels
from earmark.api.base import Condition, Json, condition
from earmark.api.core import annotations_of, is_deleting, is_finished, is_ready, labels_of, why_not_ready
from earmark.api.model_replica import ModelReplica, PodStatus, ReplicaEngine
from earmark.api.node_group import NodeGroup
from earmark.controllers.connections import Connection
from earmark.controllers.context import with_ready
from earmark.kube import apis
from earmark.matching.requirements import selects
from earmark.planner.shapes import pod_shape
from earmark.workloads.engines import workload_name


def describe(
    replica: ModelReplica, groups: list[NodeGroup | None], pods: list[Json], accepted: Condition, *, routed: bool
) -> tuple[list[Condition], Json]:
    live = {labels_of(each)[labels.WORKLOAD]: each for each in pods if not is_deleting(each) and not is_finished(each)}
    copies = [
        [live.get(workload_name(replica.name, engine.name, copy)) for copy in range(engine.copies)]
        for engine in replica.spec.engines
    ]
    every = [pod for engine in copies for pod in engine]
    behind = [pod for pod in every if not (pod and is_ready(pod))]
    why = "" if not behind else f"its pod is {why_not_ready(behind[0])}" if behind[0] else "its pod is not made yet"
    unbound = [pod for pod in every if not (pod and pod["spec"].get("nodeName"))]
    if not all(any(pod and is_ready(pod) for pod in engine) for engine in copies):
        serving = condition("ModelServing", False, "ModelStarting", why)
    elif not routed:
        serving = condition("ModelServing", False, "WaitingForRouting", "the cluster's edge has no route to it yet")
    else:
        serving = condition("ModelServing", True, "Serving")
    conditions = with_ready(
        accepted,
        condition(
            "ModelPodsScheduled",
            not unbound,
            "WaitingForPods" if unbound else "AllPodsScheduled",
            why if unbound else "",
        ),
        serving,
        condition("ModelReady", not behind, "Degraded" if behind else "AllCopiesReady", why)
        if serving.holds
        else serving.named("ModelReady"),
    )
    fields: Json = {
        "pods": [
            status.dump()
            for engine, group, of_engine in zip(replica.spec.engines, groups, copies, strict=True)
            for copy, pod in enumerate(of_engine)
            if pod and (status := _pod_status(engine, group, copy, pod))
        ],
    }
    return conditions, {name: value for name, value in fields.items() if value}


def surroundings(groups: list[NodeGroup | None], pods: list[Json], connection: Connection) -> Json:
    """What its nodes really are, and what holds it in place."""
    nodes = list(filter(None, (connection.get(apis.NODES, ("", each["spec"].get("nodeName", ""))) for each in pods)))
    specs = [each.spec for each in groups if each]
    names = {each.reservation.id.rpartition("/")[2]: each.reservation.name for each in specs if each.reservation}
    really = [labels_of(each) for each in nodes if labels.NODE_GROUP in labels_of(each)]
    kinds = {each.get(labels.CAPACITY_TYPE, "") for each in really} or {each.capacity_type for each in specs}
    inside = {each[labels.RESERVATION_ID] for each in really if labels.RESERVATION_ID in each} if really else names
    fields = {
        "capacityType": ",".join(sorted(kinds)),
        "reservation": ",".join(sorted(names.get(each, each) for each in inside)),
        "doNotDisrupt": any(labels.says_do_not_disrupt(annotations_of(each)) for each in (*pods, *nodes)),
        "disruptionBudgets": {
            key[1]: budget.get("status", {}).get("disruptionsAllowed", 0)
            for key, budget in connection.informers[apis.DISRUPTION_BUDGETS].objects.items()
            if any(
                apis.key_of(pod)[0] == key[0] and selects(budget["spec"].get("selector"), labels_of(pod))
                for pod in pods
            )
        },
    }
    return {name: value for name, value in fields.items() if value}


def _pod_status(engine: ReplicaEngine, group: NodeGroup | None, copy: int, pod: Json) -> PodStatus | None:
    member, node_name = engine.members[0], pod["spec"].get("nodeName")
    if not node_name or not member.nodes:
        return None
    nodes = [each.name for each in group.status.nodes if each.node_name == node_name] if group else []
    node = next((each for each in nodes if group and each in group.spec.nodes), member.nodes[copy % len(member.nodes)])
    devices: Counter[str] = Counter()
    for request in member.device_requests or []:
        devices[request.device_class_name] += request.count
    requests = dict(pod_shape(member).resources)
    return PodStatus(
        name=pod["metadata"]["name"],
        engine=engine.name,
        copy_index=copy,
        node=node,
        devices=dict(devices),
        requests=requests,
    )
