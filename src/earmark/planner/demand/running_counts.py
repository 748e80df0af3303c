"""The count of an autoscaled deployment for which the autoscaler has not decided yet."""

from collections import Counter

from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import Replica


def with_running_counts(demands: list[Demand], replicas: list[Replica]) -> list[Demand]:
    """Have each such deployment keep the replicas that it runs.

    Its `autoscaling` has just been added, or a restore has left out its status. Neither says that the load has gone.
    """
    if not any(map(_is_undecided, demands)):
        return demands
    replaced = {(new.namespace, new.move.replaces) for new in replicas if new.move and not new.deleting}
    running = Counter(
        replica.deployment_key
        for replica in replicas
        if not (replica.deleting or replica.spare or replica.key in replaced)
    )
    return [_keeping(demand, running[demand.key]) if _is_undecided(demand) else demand for demand in demands]


def _is_undecided(demand: Demand) -> bool:
    deployment = demand.source
    return deployment.spec.autoscaling is not None and not (deployment.status.autoscaling or deployment.deleting)


def _keeping(demand: Demand, running: int) -> Demand:
    autoscaling = demand.source.spec.autoscaling
    return demand.scaled_to(autoscaling.bounded(running)) if autoscaling and running > demand.replicas else demand
