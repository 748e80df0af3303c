"""Why an ordinary pod runs where it does, waits, or has to leave."""

from typing import NamedTuple

from earmark.api.base import Json
from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.output.cures import cures_for_pod
from earmark.planner.output.evictions import pending_evictions, stored_evictions
from earmark.planner.output.explain_quota import TeamView
from earmark.planner.output.report import capacity_of
from earmark.planner.plan import Plan
from earmark.planner.state.node import Node
from earmark.planner.supply.gpus import gpus_of_pod


class PodInCluster(NamedTuple):
    """A pod that the plan was given."""

    cluster: str
    pod: Pod


class ReportedPod(NamedTuple):
    """A pod that the plan knows only from a status or a list of evictions, as on a control plane."""

    cluster: str
    namespace: str
    summary: str
    eviction: Json | None = None


def known_pods(plan: Plan) -> dict[tuple[str, str], PodInCluster | ReportedPod]:
    """Return every ordinary pod that anything is known of, by namespace and name."""
    pods: dict[tuple[str, str], PodInCluster | ReportedPod] = {}
    for name, cluster in plan.snapshot.supply.clusters.items():
        for pending in cluster.status.pending_pods or ():
            for namespace, _, pod_name in (key.partition("/") for key in pending.names):
                summary = f"It is pending on cluster {name}. {pending.reason}: {pending.message}"
                pods[namespace, pod_name] = ReportedPod(name, namespace, summary)
    for entry in stored_evictions(plan.snapshot.groups):
        if entry["kind"] == "Pod":
            summary = f"It runs on node {entry['nodes'][0]} of cluster {entry['cluster']}."
            pods[entry["namespace"], entry["name"]] = ReportedPod(entry["cluster"], entry["namespace"], summary, entry)
    for name, cluster_pods in plan.snapshot.cluster_pods.items():
        pods |= {pod.key: PodInCluster(name, pod) for pod in cluster_pods.pods}
    return pods


def explain_pod(plan: Plan, known: PodInCluster | ReportedPod) -> Json:
    """Say where a pod is or why it waits, and what its team's quota means for it."""
    if isinstance(known, ReportedPod):
        of_quotas, details = TeamView(plan, known.namespace).describe(None)
        return {
            "summary": known.summary,
            "cluster": known.cluster,
            "eviction": known.eviction,
            "details": details,
        } | of_quotas
    cluster, given = known
    team, quotas = TeamView(plan, given.namespace), plan.snapshot.quotas
    of_quotas, details = team.describe(given.needs.priority)
    has_gpus = gpus_of_pod(plan.snapshot.supply, given.needs.shape) > 0
    if has_gpus and quotas.is_backfill(given):
        details.append("It is backfill: its priority is negative, so a model that needs its reserved GPUs evicts it.")
    # A pod that a what-if has evicted is pending again, as another object with the same key.
    evicted = next((why for pod, why in plan.evicted.get(cluster, {}).items() if pod.key == given.key), None)
    summary, node = _whereabouts(plan, cluster, given.key)
    leaving = (entry for entry in pending_evictions(plan) if entry["kind"] == "Pod" and entry["cluster"] == cluster)
    return {
        "summary": f"It is evicted: {evicted}. {summary}" if evicted else summary,
        "cluster": cluster,
        "node": node and node.name,
        "share": team.share_of([node]) if node and has_gpus else None,
        "eviction": next((entry for entry in leaving if (entry["namespace"], entry["name"]) == given.key), None),
        "details": details,
        "wouldHelp": cures_for_pod(plan, cluster, given),
    } | of_quotas


def _whereabouts(plan: Plan, cluster: str, key: tuple[str, str]) -> tuple[str, Node | None]:
    """Return a sentence about where a pod is once the plan is carried out, and that node."""
    for problems in (plan.unschedulable, plan.left_to_others):
        if problem := next((why for pod, why in problems.get(cluster, {}).items() if pod.key == key), None):
            return f"It waits. {problem.message}", None
    nominated = next((name for pod, name in plan.nominated.get(cluster, {}).items() if pod.key == key), None)
    for node in (node for node in plan.nodes if node.group.cluster == cluster):
        if node.name == nominated if nominated else any(pod.key == key for pod in node.pods):
            capacity = capacity_of(plan, node.group, node.name)
            kind = f"in reservation {capacity['reservation']}" if capacity["reservation"] else capacity["capacityType"]
            return (
                f"It {'gets' if nominated else 'runs on'} node {node.name} of cluster {cluster}, which is {kind}.",
                node,
            )
    return f"It is on none of Earmark's nodes in cluster {cluster}, and the plan adds none for it.", None
