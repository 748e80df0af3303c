"""Searches for savings among the nodes that run only ordinary pods."""

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.offering_index import offering_index_for
from earmark.planner.scheduling.pods.scheduler import NewNodes
from earmark.planner.state.node import Node, NodePhase

_MOST_MOVES = 20
"""For each cluster in one plan."""
_SINGLE_TRIALS = 20
_MERGE_SIZES = (6, 4, 3, 2)


def consolidate_pods(simulator: Simulator, cluster: ClusterNodes, *, may_evict: bool) -> None:
    """Give up rented nodes whose pods fit elsewhere for less.

    Nodes that this plan added can be packed again at no cost to anyone. Those that run pods need `may_evict`.
    """
    for _ in range(_MOST_MOVES):
        trials = _trials(cluster, _candidates(simulator, cluster, may_evict))
        if not any(_move(simulator, nodes, new_nodes) for nodes, new_nodes in trials):
            return


def _candidates(simulator: Simulator, cluster: ClusterNodes, may_evict: bool) -> list[Node]:
    """Return the rented nodes whose pods may all move, the one that costs the most beyond their worth first."""
    may_evict = may_evict and simulator.budgets.has_room(Pod)
    nodes = [
        node
        for node in cluster.with_pods()
        if node.is_rented and node.phase is NodePhase.OPEN and not (node.replicas or node.group.frozen)
        if not node.is_stored or (may_evict and not simulator.blockers.of_pods_on(node))
    ]
    if not nodes:
        return []
    index = offering_index_for(cluster.state.supply, cluster.cluster, cluster.all_needs)
    worth = {needs: index.value(index.size_of(needs)) for needs in cluster.all_needs}
    return sorted(nodes, key=lambda node: (sum(worth[pod.needs] for pod in node.pods) - node.group.cost, node.name))


def _trials(cluster: ClusterNodes, ranked: list[Node]) -> list[tuple[list[Node], NewNodes]]:
    """Return the moves to try in order: emptying one node, and then merging several into one."""
    state = cluster.state
    stored = [node for node in ranked if node.is_stored]
    nodes = ranked[: _SINGLE_TRIALS if stored else _MERGE_SIZES[0]]
    reserved = state.supply.reserved & state.supply.by_cluster.get(cluster.cluster, 0)
    if reserved & (state.growable | state.occupied):  # Even a full node is worth moving there, so try one of each kind.
        by_kind = {(node.group, node.pods[0].needs): node for node in stored if node not in nodes}
        nodes += list(by_kind.values())[:_SINGLE_TRIALS]
    singles = [([node], NewNodes.CHEAPEST) for node in (nodes if stored else nodes[:1])]
    return singles + [(nodes[:size], NewNodes.AT_MOST_ONE) for size in _MERGE_SIZES if size <= len(nodes)]


def _move(simulator: Simulator, nodes: list[Node], new_nodes: NewNodes) -> bool:
    """Start emptying the nodes if that saves enough and the budgets allow it. Returns whether it did."""
    mark = simulator.state.mark()
    trial = simulator.simulate([], nodes, new_nodes=new_nodes)
    if trial and simulator.is_worth(trial) and simulator.budgets.allows(trial.disruption):
        simulator.start(trial)
        return True
    simulator.state.undo(mark)
    return False
