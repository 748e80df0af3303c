"""Finds the pending pods that go first, because their team is guaranteed GPUs that it does not use."""

from collections import Counter

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.scheduling.pods.allowance import Allowance
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.offering_index import offering_index_for
from earmark.planner.supply.quotas import Quota


def with_unused_guarantee(cluster: ClusterNodes, pods: list[Pod]) -> list[Pod]:
    """Return the pods that ask for GPUs, of the teams that use less than some guarantee."""
    if not cluster.state.quotas.owners:
        return []
    unused = cluster.state.quota_rules.unused_guarantees
    owners = {namespace for namespace in {pod.namespace for pod in pods} if any(unused(namespace))}
    return [pod for pod in pods if pod.namespace in owners and cluster.gpus_of(pod.needs)]


def owners_pods(allowance: Allowance, pods: list[Pod]) -> list[Pod]:
    """Return those of them that leave enough of a limit on GPUs for their team's pods of a higher priority."""
    cluster, state = allowance.cluster, allowance.cluster.state
    if not (owned := [] if allowance.is_move else with_unused_guarantee(cluster, pods)):
        return []
    index = offering_index_for(state.supply, cluster.cluster, {pod.needs for pod in owned})
    by_priority: dict[int, list[Pod]] = {}
    for pod in owned:
        by_priority.setdefault(state.quotas.priority_of(pod), []).append(pod)
    first, wanted = list[Pod](), Counter[Quota]()
    for _, equals in sorted(by_priority.items(), reverse=True):
        before = wanted.copy()
        for pod in equals:
            gpus, quotas = cluster.gpus_of(pod.needs), state.quotas.of(pod.namespace)
            if all(state.usage.total(quota).gpus + before[quota] + gpus <= quota.max_gpus for quota in quotas):
                first.append(pod)
                if index.allowed(pod.needs) & state.growable:
                    wanted.update(dict.fromkeys(quotas, gpus))
    return first
