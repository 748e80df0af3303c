"""The work that gives its GPUs up to other work in a plan, as data."""

from collections.abc import Iterable, Iterator, Mapping

from earmark.api.base import Json
from earmark.api.node_group import Eviction, EvictionReason, NodeGroup
from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.plan import Plan
from earmark.planner.refusals import Reason, Refusal
from earmark.planner.supply.gpus import gpus_of_pod, time_text
from earmark.planner.supply.supply import Supply

_REASONS: dict[EvictionReason, Reason] = {
    "Reclaimed": Reason.RECLAIMED,
    "Backfill": Reason.BACKFILL_GAVE_WAY,
    "NotReserved": Reason.BACKFILL_MAY_NOT_RENT,
    "Preempted": Reason.PREEMPTED,
}
"""From the word that is stored in a NodeGroup to the reason that users see."""
GAVE_WAY = frozenset(_REASONS.values())
"""The reasons for which running work goes because other work needs its GPUs."""


def evicted_pods(supply: Supply, evicted: Mapping[str, Mapping[Pod, Refusal]]) -> Iterator[Json]:
    """Yield the running pods that are evicted, given by cluster."""
    for cluster, pods in sorted(evicted.items()):
        for pod in sorted(pods, key=lambda pod: pod.key):
            yield {
                "namespace": pod.namespace,
                "name": pod.name,
                "cluster": cluster,
                "node": pod.node_name,
                "gpus": gpus_of_pod(supply, pod.needs.shape),
                "reason": str(pods[pod]),
            }


def pending_evictions(plan: Plan) -> list[Json]:
    """Return the replicas and pods that still have to leave once the plan is written, the soonest first."""
    return _rows((group.cluster, eviction) for group in plan.groups for eviction in group.evictions)


def stored_evictions(groups: Iterable[NodeGroup]) -> list[Json]:
    """Return the same as the last plan wrote it."""
    return _rows((group.spec.cluster_name, eviction) for group in groups for eviction in group.spec.evictions or ())


def _rows(evictions: Iterable[tuple[str, Eviction]]) -> list[Json]:
    """Return a row for each replica or pod, from evictions with their clusters. A gang has one for each node."""
    rows: dict[tuple[str, ...], Json] = {}
    for cluster, eviction in sorted(evictions, key=lambda pair: (pair[1].deadline, pair[1].namespace, pair[1].name)):
        row = {
            "kind": eviction.kind,
            "namespace": eviction.namespace,
            "name": eviction.name,
            "cluster": cluster,
            "nodes": [],
            "reason": str(_REASONS[eviction.reason]),
            "deadline": time_text(eviction.deadline),
        }
        rows.setdefault((cluster, eviction.kind, eviction.namespace, eviction.name), row)["nodes"].append(eviction.node)
    return list(rows.values())
