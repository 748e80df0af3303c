"""The required spreads of pending pods, which count the domains of nodes that are added or given up for other pods."""

from collections.abc import Iterable

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.scheduling.pods.scheduler import PodScheduler
from earmark.planner.scheduling.pods.topology import Rule


class PendingSpreads:
    """Those of one cluster, as they stand before its nodes are packed again."""

    def __init__(self, scheduler: PodScheduler) -> None:
        self._cluster = cluster = scheduler.nodes
        placed = self._spreads_of(pod for node in cluster.with_pods() for pod in node.pods if not pod.node_name)
        refused = self._spreads_of(scheduler.waiting)
        census = cluster.census() if placed or refused else None
        self._skews = {rule: census.excess_skew(rule) for rule in placed} if census else {}
        self._domains = {rule: census.domains(rule) for rule in refused} if census else {}

    def _spreads_of(self, pods: Iterable[Pod]) -> set[Rule]:
        held = (rule for needs in {pod.needs for pod in pods} for rule in self._cluster.selectors.of(needs).held)
        return {rule for rule in held if rule.skew and rule.is_required and not rule.is_on_host}

    def still_hold(self) -> bool:
        """Return whether the pods that have a node can still be bound. The first node of a domain can prevent that."""
        census = self._cluster.census() if self._skews else None
        return not census or all(census.excess_skew(rule) <= before for rule, before in self._skews.items())

    def have_lost_a_domain(self) -> bool:
        """Return whether a domain has gone that may have been the reason why a pod has no node."""
        census = self._cluster.census() if self._domains else None
        return census is not None and any(before - census.domains(rule) for rule, before in self._domains.items())
