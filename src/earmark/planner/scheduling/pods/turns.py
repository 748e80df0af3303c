"""The order in which the pending pods of several clusters get nodes, where they compete under the quotas."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.under_quotas import allowance_for


class Turn(NamedTuple):
    """The pending pods that get nodes in one step."""

    only_guaranteed: bool = False
    least_priority: float = -math.inf
    below_priority: float = math.inf


ALL_PODS = Turn()


def turns(waiting: Iterable[tuple[ClusterNodes, list[Pod]]]) -> list[Turn]:
    """Return the steps for every cluster to take in turn: owners' guarantees, each priority, and then all that is left.

    A limit holds for the whole fleet, and clusters can share a reservation. One cluster alone keeps this order itself.
    """
    competing = [(cluster, pods) for cluster, pods in waiting if allowance_for(cluster, pods)]
    if len(competing) < 2:
        return [ALL_PODS]
    priorities = {cluster.state.quotas.priority_of(pod) for cluster, pods in competing for pod in pods}
    bounds = itertools.pairwise([math.inf, *sorted(priorities, reverse=True)[:-1]])
    return [Turn(only_guaranteed=True), *(Turn(False, least, below) for below, least in bounds), ALL_PODS]
