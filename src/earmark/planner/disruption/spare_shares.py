"""How the paid-for room that is left over is shared among the deployments that keep spare replicas."""

from collections import Counter

from earmark.planner.state.deployments import Deployments, DeploymentState

_IDLE_WEIGHT_OF_A_NAMESPACE = 8
"""A deployment has a weight of 1 even with no load. So that many of them gain nothing, a namespace has this in all."""


class SpareShares:
    """Ranks spares so that each deployment's are in proportion to the replicas that it needs, plus one.

    Load rises by a share of what it is, so the busier deployment is the likelier to need another replica.
    """

    def __init__(self, deployments: Deployments) -> None:
        self.deployments = [deployment for deployment in deployments.values() if deployment.demand.most_spares]
        """Those that may have spares."""
        self._in_namespace = Counter(deployment.demand.key[0] for deployment in self.deployments)

    def rank(self, deployment: DeploymentState, number: int) -> float:
        """Return the rank of a deployment's first, second or later spare. A lower one is needed more."""
        demand = deployment.demand
        idle_weight = min(1, _IDLE_WEIGHT_OF_A_NAMESPACE / max(1, self._in_namespace[demand.key[0]]))
        return (number - 0.5) / (demand.replicas + idle_weight)

    def next_rank(self, deployment: DeploymentState) -> float:
        """Return the rank that one more spare would have."""
        return self.rank(deployment, len(deployment.spares) + 1)
