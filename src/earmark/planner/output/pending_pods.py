"""A cluster's pending pods by the reason that they wait, for its status."""

from earmark.api.provisioning import MAX_PENDING_ENTRIES, MAX_PENDING_NAMES, PendingPods
from earmark.api.reasons import ConditionReason, Problem
from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.plan import Plan

_NODE_PLANNED = Problem(ConditionReason.WAITING_FOR_NODES, "It has a planned node, and is not bound yet.")
_OTHER_REASONS = Problem(ConditionReason.NO_NODE, "Each pod's events say why.")
_MAX_MESSAGE = 1024


def pending_pods(plan: Plan, cluster: str) -> list[PendingPods]:
    """Return the pods that the scheduler found no node for, with the most common reason first."""
    planned = {pod: _NODE_PLANNED for pod in plan.nominated.get(cluster, ()) if pod.is_urgent and not pod.node_name}
    problems = planned | plan.left_to_others.get(cluster, {}) | plan.unschedulable.get(cluster, {})
    by_problem: dict[Problem, list[Pod]] = {}
    for pod, problem in problems.items():
        if not pod.node_name:
            by_problem.setdefault(problem, []).append(pod)
    entries = sorted(by_problem.items(), key=lambda entry: (-len(entry[1]), entry[0]))
    if len(entries) > MAX_PENDING_ENTRIES:
        last = MAX_PENDING_ENTRIES - 1
        entries[last:] = [(_OTHER_REASONS, [pod for _, pods in entries[last:] for pod in pods])]
    return [
        PendingPods(
            reason=problem.reason,
            message=problem.message[:_MAX_MESSAGE],
            count=len(pods),
            names=sorted("/".join(pod.key) for pod in pods)[:MAX_PENDING_NAMES],
        )
        for problem, pods in entries
    ]
