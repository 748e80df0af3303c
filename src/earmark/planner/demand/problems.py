"""The two ways in which something in a pod can keep the planner from finding it a node."""

from earmark.api.reasons import ConditionReason, Problem


def unsupported_feature(what: str) -> Problem:
    return Problem(ConditionReason.UNSUPPORTED, f"Unsupported: the planner cannot model {what}")


def no_node(message: str) -> Problem:
    """Return the problem of a pod that no new node would help."""
    return Problem(ConditionReason.NO_NODE, message)
