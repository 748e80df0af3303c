"""Builds the conditions that controllers report."""

from earmark.api.base import Condition, condition
from earmark.api.reasons import ConditionReason


def met(type: str, reason: str, message: str = "") -> Condition:
    """Return a condition that holds."""
    return condition(type, True, reason, message)


def unmet(type: str, reason: ConditionReason, message: str = "") -> Condition:
    """Return a condition that does not hold. Its reason is typed, so that the manual is sure to explain it."""
    return condition(type, False, reason.value, message)


def with_ready(*conditions: Condition) -> list[Condition]:
    """Return the conditions followed by `Ready`, which repeats the first of them that does not hold."""
    first_unmet = next((candidate for candidate in conditions if not candidate.holds), None)
    return [*conditions, first_unmet.named("Ready") if first_unmet else met("Ready", "Available")]
