"""Packs pending and moving pods within their teams' quotas, and says which rule refuses a pod."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.scheduling.pods.allowance import Allowance
from earmark.planner.scheduling.pods.batches import pack
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.nominations import keep_nominations
from earmark.planner.scheduling.pods.owners import owners_pods
from earmark.planner.scheduling.pods.rounds import NewNodes, Preferences
from earmark.planner.state.node import Node, NodePhase
from earmark.planner.state.usage import Charge, place_of
from earmark.planner.supply.filters import Refused


def allowance_for(cluster: ClusterNodes, pods: Iterable[Pod]) -> Allowance | None:
    """Return the quotas for pending pods, or None if no quota has a say in where they go."""
    state = cluster.state
    if not state.quotas:
        return None
    has_say = (
        state.quota_rules.binds(needs.constraints.namespace) or (state.quotas.owners and cluster.gpus_of(needs))
        for needs in {pod.needs for pod in pods}
    )
    return Allowance(cluster) if any(has_say) else None


def allowance_for_move(cluster: ClusterNodes, pods: list[Pod], *, waives_cost: bool) -> Allowance | None:
    """Return the quotas for pods that have been taken off their nodes. Those that never ran count as pending."""
    if (allowance := allowance_for(cluster, pods)) is None or not any(pod.node_name for pod in pods):
        return allowance
    left_behind: Counter[str] = Counter()
    for pod in pods if cluster.state.quotas.not_lending else ():
        if (node := cluster.by_node_name.get(pod.node_name or "")) and (place := place_of(node)):
            left_behind[place] += cluster.gpus_of(pod.needs)
    return Allowance(cluster, is_move=True, left_behind=left_behind, waives_cost=waives_cost)


def pack_pending(cluster: ClusterNodes, pods: list[Pod], new_nodes: NewNodes) -> list[Pod]:
    """Place as many pending pods as the quotas allow, and return those that are left."""
    return _within(cluster, pods, new_nodes, Preferences.AFTER_PAID_ROOM, allowance_for(cluster, pods))


def pack_guaranteed(cluster: ClusterNodes, pods: list[Pod], new_nodes: NewNodes) -> list[Pod]:
    """Give pending pods only the GPUs that their teams are guaranteed, and return those that are left."""
    allowance = Allowance(cluster, only_guaranteed=True)
    owned = owners_pods(allowance, pods)
    others = keep_nominations(cluster, owned, allowance, takes_back=new_nodes is not NewNodes.NONE)
    placed = set(owned).difference(pack(cluster, others, new_nodes.without_renting, allowance=allowance))
    return [pod for pod in pods if pod not in placed]


@contextlib.contextmanager
def keeping_room(cluster: ClusterNodes, pods: list[Pod]) -> Iterator[None]:
    """Keep other pods out of the room that later steps will give to these pods, or to those that are being evicted.

    That is the room which the last plan gave them, and what their teams are guaranteed.
    """
    state, nominated = cluster.state, cluster.cluster_pods.nominated
    names = {nominated.get((one.namespace, one.name)) for one in cluster.evictions if one.kind == "Pod"}
    destinations = [node for node in cluster.open_nodes() if node.name in names] if names else []
    for node in destinations:
        state.set_phase(node, NodePhase.CLOSED)
    left = keep_nominations(cluster, pods, allowance_for(cluster, pods))
    placed = set(pods).difference(pack_guaranteed(cluster, left, NewNodes.NONE))
    yield
    for node in cluster.with_pods() if placed else ():
        if not placed.isdisjoint(node.pods):
            state.remove_pods(node, placed)
            if not node.is_planned:
                state.add_idle(node)
    for node in destinations:
        state.set_phase(node, NodePhase.OPEN)


def pack_moved(
    cluster: ClusterNodes, pods: list[Pod], new_nodes: NewNodes, preferences: Preferences, allowance: Allowance | None
) -> list[Pod]:
    """Place pods that have been taken off their nodes, and return those that are left.

    Teams that split a node's price can afford it only together, so a packing that ignores the quotas is tried first.
    """
    state, mark = cluster.state, cluster.state.mark()
    left = pack(cluster, pods, new_nodes, preferences)
    if allowance is None:
        return left
    filled = {node: on_node for node, *_, on_node in state.undo(mark)}
    if all(_add_if_allowed(allowance, node, list(on_node[len(node.pods) :])) for node, on_node in filled.items()):
        return left
    state.undo(mark)
    return _within(cluster, pods, new_nodes, preferences, allowance)


def _add_if_allowed(allowance: Allowance, node: Node, pods: list[Pod]) -> bool:
    if is_allowed := allowance.allows_pods(node, pods):
        allowance.cluster.state.add_pods(node, pods)
    return is_allowed


def _within(
    cluster: ClusterNodes, pods: list[Pod], new_nodes: NewNodes, preferences: Preferences, allowance: Allowance | None
) -> list[Pod]:
    """Pack until no more is allowed. A team's share of a node falls when others join it, which frees some dollars."""
    left = pack(cluster, pods, new_nodes, preferences, allowance)
    while allowance and new_nodes is not NewNodes.AT_MOST_ONE and len(left) < len(pods) and may_change(cluster, left):
        pods, left = left, pack(cluster, left, new_nodes, preferences, allowance)
    return left


def may_change(cluster: ClusterNodes, pods: Iterable[Pod]) -> bool:
    """Return whether a quota's answer to some of these pods depends on how other pods are packed."""
    quotas = cluster.state.quotas
    for pod in within_gpu_limits(cluster, list({pod.needs: pod for pod in pods}.values())) if quotas else ():
        has_cost_limit = any(0 < quota.max_hourly_cost < math.inf for quota in quotas.of(pod.namespace))
        if has_cost_limit or (cluster.state.quota_rules.binds(pod.namespace) and pod.needs.limits):
            return True
    return False


def within_gpu_limits(cluster: ClusterNodes, pods: list[Pod]) -> list[Pod]:
    """Return the pending pods of which each alone would keep its team within its limits on GPUs."""
    if not cluster.state.quotas:
        return pods
    left = Allowance(cluster).within_gpu_limit
    return [pod for pod in pods if cluster.gpus_of(pod.needs) <= max(0, left(pod.namespace))]


def quota_refusals(cluster: ClusterNodes, needs: PodNeeds, usable: int) -> Refused:
    """Yield what the quotas have against such a pod on the offerings that it could otherwise use."""
    state, namespace, gpus = cluster.state, needs.constraints.namespace, cluster.gpus_of(needs)
    if not state.quota_rules.binds(namespace):
        return
    if over_gpu_limit := state.quota_rules.refusal(namespace, Charge(gpus)):
        yield over_gpu_limit
    if rented := usable & state.growable & ~state.supply.costing_at_most(0) & ~state.supply.unpriced:
        cheapest = state.supply.first(rented)
        share = gpus / max(gpus, cluster.gpus_per_node(cheapest)) if gpus else 1
        if over_cost_limit := state.quota_rules.refusal(namespace, Charge(hourly_cost=cheapest.cost * share)):
            yield over_cost_limit
    yield from state.quota_rules.closed_to(namespace, gpus)
