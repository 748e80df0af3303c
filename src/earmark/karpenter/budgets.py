"""A NodePool's `disruption`, as budgets of the cluster."""

from earmark.api.base import Json
from earmark.api.disruption import NodeBudget
from earmark.karpenter.fields import Field, Outcome, why_refused

_DEFAULT_NODES = "10%"
_CONSOLIDATING = ("WhenEmptyOrUnderutilized", "WhenUnderutilized")
"""The default policy, in v1 and in v1beta1."""


def budgets_of(spec: Field, *, is_only_pool: bool) -> list[Json]:
    """Return the budgets that hold the cluster's nodes to what a NodePool allows. Raises MalformedError."""
    disruption = spec["disruption"]
    stated = disruption["budgets"]
    budgets = [_budget(item) for item in stated.items()] if stated else [{"nodes": _DEFAULT_NODES}]
    if not is_only_pool and budgets not in ([], [{"nodes": _DEFAULT_NODES}]):
        why = "budgets are the cluster's, so these count and hold the nodes of every pool, and the smallest applies"
        stated.note(Outcome.APPROXIMATE, why, "Check disruption.budgets")
    policy, after = disruption["consolidationPolicy"], disruption["consolidateAfter"]
    policy_name, wait = policy.text(), after.text()
    if spec["replicas"]:  # Karpenter ignores both.
        return budgets
    if wait == "Never":
        return [*budgets, _ban(after, ["Empty", "Underutilized"], "is removed for being empty or underused")]
    if wait not in ("", "0s"):
        after.drop("the wait is the same for the whole fleet", "Set it with the controller's --settle")
    if policy_name == "WhenEmpty":
        budgets.append(_ban(policy, ["Underutilized"], "is emptied to save money, even onto an idle reservation"))
    elif policy_name and policy_name not in _CONSOLIDATING:
        why = "Earmark empties an underused node whenever that saves enough"
        policy.drop(why, "Set how much with the controller's --min-saving")
    return budgets


def _budget(item: Field) -> Json:
    given = {
        "nodes": item["nodes"].text() or _DEFAULT_NODES,
        "schedule": item["schedule"].text(),
        "duration": item["duration"].text(),
        "reasons": list(dict.fromkeys(reason.text() for reason in item["reasons"].items())),
    }
    budget = {name: value for name, value in given.items() if value}
    if why := why_refused(NodeBudget, budget):
        raise item.malformed(why)
    if budget["nodes"] in ("0", "0%") and "reasons" not in budget:
        why = "in Earmark this also holds back nodes that have expired"
        item.note(Outcome.APPROXIMATE, why, "To let those go, add reasons: [Drifted, Empty, Underutilized]")
    return budget


def _ban(source: Field, reasons: list[str], effect: str) -> Json:
    why = f"it becomes a budget of 0 for {' and '.join(reasons)}, so no node of any of the cluster's pools {effect}"
    source.note(Outcome.APPROXIMATE, why, "To allow that, remove the budget and mark pods do-not-disrupt")
    return {"nodes": "0", "reasons": reasons}
