"""Why an autoscaled deployment has the number of replicas that it has."""

from collections.abc import Iterator

from earmark.api.autoscaling import Autoscaling
from earmark.planner.plan import Plan
from earmark.planner.refusals import plural
from earmark.planner.state.deployments import DeploymentState


def why_this_count(plan: Plan, deployment: DeploymentState, spec: Autoscaling) -> Iterator[str]:
    """Yield a sentence about the replicas that it needs, and one about its spares."""
    demand = deployment.demand
    needs = f"It needs {plural(demand.replicas, 'replica')}, of {spec.min_replicas} to {spec.max_replicas} allowed"
    if (status := demand.source.status.autoscaling) is None:
        yield f"{needs}. No load has been measured yet; `earmark simulate` shows how it would follow one."
    elif status.replicas != demand.replicas:
        yield f"{needs}. The autoscaler last asked for {status.replicas}."
    else:
        yield f"{needs}. {status.message}".rstrip()
    yield f"It has {plural(len(deployment.spares), 'spare replica')}: {_why_no_more_spares(plan, deployment, spec)}."


def _why_no_more_spares(plan: Plan, deployment: DeploymentState, spec: Autoscaling) -> str:
    demand, clusters = deployment.demand, plan.snapshot.supply.clusters.values()
    if spec.spare == "None":
        return "autoscaling.spare is None"
    if len(deployment.spares) >= demand.most_spares:
        return "it is at maxReplicas"
    if not deployment.takes_new_spares:
        return "none is added until the replicas that it needs are placed and current"
    if clusters and not any(cluster.spec.cluster.cloud for cluster in clusters):
        return "spares run only on EKS and GKE clusters, whose nodes Earmark launches"
    return "no other GPUs that it may use are paid for and idle, beyond other deployments' shares"
