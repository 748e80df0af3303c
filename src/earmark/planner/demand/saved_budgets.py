"""PodDisruptionBudgets from files, which may lack the status that says what they allow."""

from earmark.api.base import count_of
from earmark.api.built_in import BudgetFacts, BudgetSpec
from earmark.planner.demand.cluster_pods import Budget, Pod


def saved_budget(facts: BudgetFacts, namespace: str, name: str, pods: list[Pod]) -> Budget:
    """Digest a budget over one cluster's pods."""
    budget = Budget(namespace, facts.spec.selector.dump() if facts.spec.selector else None, 0, name)
    if (allowed := facts.status.disruptions_allowed) is None:
        allowed = _allowed(facts.spec, [pod for pod in pods if budget.covers(pod.needs)])
    return budget._replace(allowed=allowed)


def _allowed(budget: BudgetSpec, covered: list[Pod]) -> int:
    """Return the disruptions that a PodDisruptionBudget without a status allows, if every pod with a node is ready."""
    needed = 0
    if budget.max_unavailable is not None:
        needed = len(covered) - count_of(budget.max_unavailable, len(covered))
    elif budget.min_available is not None:
        needed = count_of(budget.min_available, len(covered))
    return max(0, sum(pod.node_name is not None for pod in covered) - needed)
