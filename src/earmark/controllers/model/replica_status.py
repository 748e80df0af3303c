"""A ModelReplica's status, from its pods."""

from collections import Counter

from earmark.api import labels
from earmark.api.base import Condition, Json, condition
from earmark.api.core import annotations_of, is_deleting, is_finished, is_ready, labels_of, why_not_ready
from earmark.api.model_replica import ModelReplica, PodStatus
from earmark.api.node_group import NodeGroup
from earmark.controllers.runtime.conditions import with_ready
from earmark.controllers.runtime.connections import Connection
from earmark.kube import apis
from earmark.matching.requirements import selects
from earmark.planner.demand.shapes import pod_shape
from earmark.workloads.engines import Copy, copies_of, rank_of


def describe(
    replica: ModelReplica, groups: list[NodeGroup | None], pods: list[Json], accepted: Condition, *, routed: bool
) -> tuple[list[Condition], Json]:
    live = {
        (labels_of(e).get(labels.WORKLOAD), rank_of(e)): e for e in pods if not is_deleting(e) and not is_finished(e)
    }
    copies = [(copy, [live.get((copy.name, rank)) for rank in range(copy.size)]) for copy in copies_of(replica)]
    every = [pod for _, own in copies for pod in own]
    whole = {copy.engine.name for copy, own in copies if all(pod and is_ready(pod) for pod in own)}
    behind = [pod for pod in every if not (pod and is_ready(pod))]
    # A leader that waits for a worker is only starting, so the more telling reason is preferred.
    reasons = [f"its pod is {why_not_ready(each)}" if each else "its pod is not made yet" for each in behind]
    why = max(reasons, key=len, default="")
    unbound = [pod for pod in every if not (pod and pod["spec"].get("nodeName"))]
    if len(whole) < len(replica.spec.engines):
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
    by_engine = dict(zip((each.name for each in replica.spec.engines), groups, strict=True))
    bound = (
        _pod_status(copy, by_engine[copy.engine.name], rank, pod)
        for copy, own in copies
        for rank, pod in enumerate(own)
        if pod
    )
    statuses = [each.dump() for each in bound if each]
    return conditions, {"pods": statuses} if statuses else {}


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


def _pod_status(copy: Copy, group: NodeGroup | None, rank: int, pod: Json) -> PodStatus | None:
    member, node_name = copy.members[min(rank, 1)], pod["spec"].get("nodeName")
    if not node_name or not (planned := copy.nodes(member)):
        return None
    nodes = [each.name for each in group.status.nodes if each.node_name == node_name] if group else []
    node = next(
        (each for each in nodes if group and each in group.spec.nodes), planned[max(0, rank - 1) % len(planned)]
    )
    devices: Counter[str] = Counter()
    for request in member.device_requests or []:
        devices[request.device_class_name] += request.count
    requests = dict(pod_shape(member).resources)
    return PodStatus(
        name=pod["metadata"]["name"],
        engine=copy.engine.name,
        copy_index=copy.index,
        rank=rank,
        node=node,
        devices=dict(devices),
        requests=requests,
    )
