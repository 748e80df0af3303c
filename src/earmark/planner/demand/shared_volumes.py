"""Pods that mount the same claim, when only one node or one pod can use it at a time.

The scheduler keeps a second pod off a ReadWriteOncePod claim. It does not know that a ReadWriteOnce volume attaches to
one node, and binds the second pod anywhere, where it never starts. A new node helps in neither case.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from earmark.planner.demand.cluster_pods import ClusterPods, Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.problems import no_node

_MESSAGES = {
    "ReadWriteOnce": (
        "It shares a ReadWriteOnce claim with another pod, and can start only on that pod's node."
        " Make room there, or use a ReadWriteMany volume"
    ),
    "ReadWriteOncePod": "Another pod has its ReadWriteOncePod claim. It can start once that pod has gone",
}


def with_shared_volumes(cluster_pods: ClusterPods) -> ClusterPods:
    """Refuse new nodes to all but one of a claim's pods, and keep those that run together from being moved apart."""
    users: dict[tuple[str, str, str], list[Pod]] = {}
    for pod in cluster_pods.pods:
        is_stopping = pod.node_name and not pod.is_urgent
        for claim, mode in () if is_stopping else pod.exclusive_claims:
            users.setdefault((pod.namespace, claim, mode), []).append(pod)
    held_back = {pod: mode for (_, _, mode), pods in users.items() if len(pods) > 1 for pod in _held_back(pods)}
    if not held_back:
        return cluster_pods

    def as_planned(pod: Pod) -> Pod:
        return replace(pod, needs=_refused(pod.needs, held_back[pod]), is_evictable=False) if pod in held_back else pod

    return replace(cluster_pods, pods=list(map(as_planned, cluster_pods.pods)))


def _held_back(pods: list[Pod]) -> Iterator[Pod]:
    """Return all the pods of a claim that is in use, or else all but the one that is to have it first."""
    if not any(pod.node_name for pod in pods):
        first = min(pods, key=lambda pod: (bool(pod.needs.problem), not pod.is_urgent, -pod.needs.priority, pod.name))
        return (pod for pod in pods if pod is not first)
    return iter(pods)


@lru_cache(maxsize=1024)
def _refused(needs: PodNeeds, mode: str) -> PodNeeds:
    return replace(needs, problem=needs.problem or no_node(_MESSAGES[mode]))
