"""Keeps pods on the nodes that the last plan gave them, so that a starting node is not given up for another."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.scheduling.pods.allowance import Allowance
from earmark.planner.scheduling.pods.census import Census, Domain
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.packer import Packer
from earmark.planner.scheduling.pods.rounds import NewNodes, Round
from earmark.planner.scheduling.pods.topology import Rule
from earmark.planner.state.node import Node

_AS_NOMINATED = Round(NewNodes.NONE, ignores_other_nodes=True)


def keep_nominations(
    cluster: ClusterNodes, pods: Iterable[Pod], allowance: Allowance | None = None, *, takes_back: bool = False
) -> list[Pod]:
    """Put each pod on the node that the last plan gave it, if it still fits and is allowed there, and return the rest.

    The scheduler may have bound its peers elsewhere than planned. If that breaks a rule, none of its pods are kept.
    With `takes_back`, that node may be one that this plan has given up as idle.
    """
    nominated, pods, mark = cluster.cluster_pods.nominated, list(pods), cluster.state.mark()
    candidates = [pod for pod in pods if pod.key in nominated]
    while True:
        kept = _put_on_nominated_nodes(cluster, candidates, allowance, takes_back=takes_back)
        if not (broken := set(_broken_rules(cluster, kept))):
            break
        cluster.state.undo(mark)
        candidates = [pod for pod in candidates if broken.isdisjoint(_rules_to_check(cluster, pod))]
    placed = set(itertools.chain(*kept.values()))
    return sorted((pod for pod in pods if pod not in placed), key=lambda pod: pod.key)


def _put_on_nominated_nodes(
    cluster: ClusterNodes, pods: list[Pod], allowance: Allowance | None, *, takes_back: bool
) -> dict[Node, tuple[Pod, ...]]:
    by_name: dict[str, list[Pod]] = {}
    for pod in pods:
        by_name.setdefault(cluster.cluster_pods.nominated[pod.key], []).append(pod)
    kept = {}
    nodes = cluster.open_nodes() if by_name else []
    given_up = filter(cluster.may_take_back, cluster.by_node_name.values()) if takes_back and by_name else ()
    for node in itertools.chain(nodes, given_up):
        if node.name in by_name:
            before = len(node.pods)
            # Teams that split a node's price can afford it only together.
            one_by_one = None if allowance and allowance.allows_pods(node, by_name[node.name]) else allowance
            Packer(cluster, by_name[node.name], [node], _AS_NOMINATED, allowance=one_by_one).use_room()
            kept[node] = node.pods[before:]
    return kept


def _rules_to_check(cluster: ClusterNodes, pod: Pod) -> list[Rule]:
    """Return the required rules that bind a pod and depend on more than its node's other pods."""
    held, matched, _ = cluster.selectors.of(pod.needs)
    rules = (*held, *(rule for rule in matched if rule.is_anti_affinity))
    return [rule for rule in rules if rule.is_required and (rule.is_affinity or not rule.is_on_host)]


def _broken_rules(cluster: ClusterNodes, kept: dict[Node, tuple[Pod, ...]]) -> Iterator[Rule]:
    nodes_by_rule: dict[Rule, list[Node]] = {}
    for node, pods in kept.items():
        for pod in pods:
            for rule in _rules_to_check(cluster, pod):
                nodes_by_rule.setdefault(rule, []).append(node)
    if nodes_by_rule:
        census = cluster.census()
        for rule, nodes in nodes_by_rule.items():
            domains = Counter(census.domain_of(rule, node) for node in nodes)
            if not all(_is_met(census, rule, domain, pods) for domain, pods in domains.items()):
                yield rule


def _is_met(census: Census, rule: Rule, domain: Domain, pods: int) -> bool:
    """Return whether a rule allows a domain the pods that have been kept in it."""
    counts = census.counts[rule]
    if rule.is_anti_affinity:
        return domain is None or not counts.conflicts(domain)
    if domain is None:
        return False
    if rule.skew:
        return census.allows_skew(rule, domain)
    # Pods with affinity to their own kind can start a domain only while no other has a match.
    own_matches = min(pods, counts.both[domain])
    return counts.matches[domain] > own_matches or counts.matches.keys() - {None} == {domain}
