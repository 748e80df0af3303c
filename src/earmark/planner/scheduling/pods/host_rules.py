"""Anti-affinity and spread over hosts, as the most matches of each rule that a node may hold."""

from collections import Counter

from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.scheduling.pods.census import is_counted
from earmark.planner.scheduling.pods.filling import Caps, Host
from earmark.planner.scheduling.pods.places import Places
from earmark.planner.scheduling.pods.topology import Rule
from earmark.planner.state.node import Node


class HostRules:
    """The rules on hosts that apply in one round."""

    def __init__(self, places: Places, *, counts_hosts: bool) -> None:
        self._places, self._selectors, self._counts_hosts = places, places.cluster.selectors, counts_hosts
        self._caps: dict[PodNeeds, Caps] = {}
        self._fewest: dict[Rule, int] = {}

    def matching(self, needs: PodNeeds) -> tuple[Rule, ...]:
        return tuple(rule for rule in self._selectors.of(needs).matched if rule.is_on_host)

    def caps(self, needs: PodNeeds) -> Caps:
        """Return the most matches of each rule that such a pod's node may hold, the pod itself included."""
        if needs not in self._caps:
            held, matched, _ = self._selectors.of(needs)
            self._caps[needs] = tuple(
                (rule, rule.skew + self._fewest_on_a_host(rule) if rule.skew else int(rule in matched))
                for rule in held
                if rule.is_on_host and not rule.is_affinity and (rule.is_required or self._places.honours_preferences)
            )
        return self._caps[needs]

    def host(self, node: Node) -> Host:
        """Return the counts and limits that a node's pods put on newcomers. A spread ends once its pod is bound."""
        host, node_name = Host(), node.node_name
        alike = Counter((pod.needs, pod.node_name == node_name, pod.is_terminating) for pod in node.pods)
        for (needs, is_bound, is_terminating), count in alike.items():
            matching = (rule for rule in self.matching(needs) if is_counted(rule, is_terminating))
            caps = (
                (rule, most)
                for rule, most in self.caps(needs)
                if is_counted(rule, is_terminating) and not (rule.skew and is_bound)
            )
            host.add(matching, caps, count)
        return host

    def _fewest_on_a_host(self, rule: Rule) -> int:
        if self._counts_hosts and rule not in self._fewest:
            self._fewest[rule] = self._places.census.fewest(rule)
        return self._fewest.get(rule, 0)
