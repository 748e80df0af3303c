"""Checks that a move which only saves money leaves every pod's affinity, spread and preferences as well met as now."""

from collections import Counter
from collections.abc import Iterable, Iterator
from operator import gt, le

from earmark.matching.requirements import meets_all
from earmark.matching.taints import first_untolerated
from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.scheduling.pods.census import Census, Domain, traits_of
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.offering_index import offering_index_for
from earmark.planner.scheduling.pods.topology import Rule
from earmark.planner.state.node import Node
from earmark.planner.supply.machines import PODS, demand_of


class Neighbours:
    """How well the rules that concern some nodes' pods are met. Make it before the pods are taken off the nodes."""

    def __init__(self, cluster: ClusterNodes, nodes: list[Node]) -> None:
        self._cluster = cluster
        self._homes = {pod: node for node in nodes for pod in node.pods if not pod.is_terminating}
        concerned = map(cluster.selectors.of, {pod.needs for pod in self._homes})
        rules = {rule for held, matched, _ in concerned for rule in (*held, *matched)}
        self._rules = [rule for rule in rules if not (rule.is_required and rule.is_anti_affinity)]
        spreads = [rule for rule in self._rules if rule.skew and not rule.is_on_host]
        self._domains = dict(zip(spreads, map(cluster.census().domains, spreads), strict=True)) if spreads else {}
        """A spread is not met by giving up the last node of a domain."""
        self._faults = self._faults_now()
        self._preferred = _preferred_weights(self._homes)
        self._kinds_of_node = (
            cluster.census().kinds_of_node()
            if any(rule.is_required_wide_spread for rule in cluster.selectors.rules)
            else None
        )
        self._is_unknown = any(self._may_be_required(pod, node) for pod, node in self._homes.items() if pod.node_name)

    def are_kept(self) -> bool:
        """Return whether the plan as it stands, with the pods on their next nodes, meets every rule as well."""
        if self._is_unknown or any(map(gt, self._faults_now(), self._faults)):
            return False
        if self._strands_waiting_pods():
            return False
        required = [rule for rule in self._rules if rule.is_affinity and rule.is_required]
        if not (required or self._preferred):
            return True
        homes = {pod: node for node in self._cluster.with_pods() for pod in node.pods if pod in self._homes}
        return _preferred_weights(homes) >= self._preferred and all(self._is_sure(rule, homes) for rule in required)

    def _strands_waiting_pods(self) -> bool:
        """Return whether the move opens a domain that breaks the spread of a pod which has yet to be bound."""
        cluster = self._cluster
        if self._kinds_of_node is None or (census := cluster.census()).kinds_of_node() <= self._kinds_of_node:
            return False
        waiting = {
            (rule, census.domain_of(rule, node))
            for node in cluster.with_pods()
            for pod in node.pods
            if pod.node_name != node.node_name and not pod.is_terminating
            for rule in cluster.selectors.of(pod.needs).held
            if rule.is_required_wide_spread
        }
        return not all(census.allows_skew(rule, domain) for rule, domain in waiting)

    def _may_be_required(self, pod: Pod, node: Node) -> bool:
        """Return whether a pod in the same domain has a required affinity of which it is not known whom it selects."""
        for rule in self._cluster.selectors.of(pod.needs).undecided:
            if rule.is_affinity and rule.is_required:
                census = self._cluster.census()
                if census.counts[rule].holders[census.domain_of(rule, node)]:
                    return True
        return False

    def _faults_now(self) -> list[int]:
        if not self._rules:
            return []
        census = self._cluster.census()
        return [_faults(census, rule, self._domains.get(rule, ())) for rule in self._rules]

    def _is_sure(self, rule: Rule, homes: dict[Pod, Node]) -> bool:
        """Return whether a required affinity will hold wherever the scheduler binds the evicted pods.

        Nothing draws an evicted match to the pods that require it. So where those rely on such matches alone, the
        scheduler must have no other domain to put them in. And a pod that has to join a host must not compete for it
        with pods that were meant for another.
        """
        census, selectors = self._cluster.census(), self._cluster.selectors
        has_to_join = rule.is_on_host and any(pod.node_name and rule in selectors.of(pod.needs).held for pod in homes)
        if has_to_join and len(set(homes.values())) > 1:
            return False
        evicted: dict[Domain, list[Pod]] = {}
        for pod, node in homes.items():
            if pod.node_name and rule in selectors.of(pod.needs).matched:
                evicted.setdefault(census.domain_of(rule, node), []).append(pod)
        counts = census.counts[rule]
        for domain, pods in evicted.items():
            is_alone = len(pods) == counts.holders[domain] == counts.both[domain] == 1
            if is_alone or not counts.holders[domain] or counts.matches[domain] > len(pods):
                continue
            if counts.both[domain]:  # Each would wait for the others, which still run in the old domain.
                if any(census.domain_of(rule, self._homes[pod]) != domain for pod in pods):
                    return False
            elif all(set(self._domains_with_room(rule, needs)) - {domain} for needs in {pod.needs for pod in pods}):
                return False
        return True

    def _domains_with_room(self, rule: Rule, needs: PodNeeds) -> Iterator[Domain]:
        """Yield the domain of each node, Earmark's or not, that the scheduler could give such a pod."""
        cluster, census = self._cluster, self._cluster.census()
        index, nodes = offering_index_for(cluster.state.supply, cluster.cluster, [needs]), cluster.open_nodes()
        size, allowed = index.size_of(needs), cluster.filter_for(nodes).allowed(needs.constraints)
        for position, node in enumerate(nodes):
            if allowed >> position & 1 and all(map(le, size, cluster.room(node, index.dimensions))):
                yield census.domain_of(rule, node)
        used = {name: Counter(demand_of(needs.shape)) for name in cluster.other_nodes}
        for pod in cluster.on_other_nodes:
            used.get(pod.node_name or "", Counter()).update(demand_of(pod.needs.shape))
        for name, other in cluster.other_nodes.items():
            is_selected = any(meets_all(other.labels, term) for term in needs.constraints.terms)
            is_open = not (other.is_cordoned or first_untolerated(other.taints, needs.constraints.tolerations))
            fits = all(amount <= other.allocatable.get(key, 0) for key, amount in used[name].items() if key != PODS)
            if is_selected and is_open and fits:
                yield name if rule.is_on_host else other.labels.get(rule.key)


def _faults(census: Census, rule: Rule, former_domains: Iterable[Domain]) -> int:
    """Return how far a rule is from being met, in pods or in pairs of pods."""
    counts = census.counts[rule]
    if not counts.holders:
        return 0
    if rule.skew:
        return census.excess_skew(rule, former_domains) + counts.holders[None]
    holders = {domain: count for domain, count in counts.holders.items() if domain is not None}
    if rule.is_anti_affinity:
        return sum(map(counts.conflicts, holders))
    unmet = (count if not counts.matches[domain] else 0 for domain, count in holders.items())
    alone = (counts.both[domain] == counts.matches[domain] == 1 for domain in holders)
    return counts.holders[None] + sum(unmet) + sum(alone)


def _preferred_weights(homes: dict[Pod, Node]) -> Counter[PodNeeds]:
    """Return, for each kind of pod, the total weight of the terms of preferred node affinity that their nodes meet."""
    weights = Counter[PodNeeds]()
    for pod, node in homes.items():
        for weight, needs in pod.needs.preferred_nodes:
            if meets_all(traits_of(node).labels, needs):
                weights[pod.needs] += weight
    return weights
