"""The required spreads of pods that got no node, which count the domains of nodes that were added for other pods."""

from earmark.planner.scheduling.pods.scheduler import PodScheduler


class PendingSpreads:
    """Those of one cluster, as they stand before its nodes are packed again."""

    def __init__(self, scheduler: PodScheduler) -> None:
        self._cluster = cluster = scheduler.nodes
        held = (rule for needs in {pod.needs for pod in scheduler.waiting} for rule in cluster.selectors.of(needs).held)
        spreads = {rule for rule in held if rule.is_required_wide_spread}
        self._domains = dict(zip(spreads, map(cluster.census().domains, spreads), strict=True)) if spreads else {}

    def have_lost_a_domain(self) -> bool:
        """Return whether a domain has gone that may have been the reason why a pod has no node."""
        census = self._cluster.census() if self._domains else None
        return census is not None and any(before - census.domains(rule) for rule, before in self._domains.items())
