"""Builds the conditions that controllers report."""

from earmark.api.base import Condition, condition  # noqa: TID251
from earmark.api.reasons import ConditionReason
from earmark.clouds.cloud import CloudError


def met(type: str, reason: str, message: str = "") -> Condition:
    """Return a condition that holds."""
    return condition(type, True, reason, message)


def unmet(type: str, reason: ConditionReason, message: str = "") -> Condition:
    """Return a condition that does not hold. Its reason is typed, so that the manual is sure to explain it."""
    return condition(type, False, reason.value, message)


def unmet_by_cloud(type: str, error: CloudError) -> Condition:
    """Return a condition that does not hold because a call to a cloud failed."""
    return unmet(type, ConditionReason(error.kind), str(error))


def deletion_waits(reason: ConditionReason, message: str) -> Condition:
    """Return the `Deleting` condition, which is the only one that reports trouble by holding."""
    return condition("Deleting", True, reason.value, message)


def with_ready(*conditions: Condition) -> list[Condition]:
    """Return the conditions followed by `Ready`, which repeats the first of them that does not hold."""
    first_unmet = next((candidate for candidate in conditions if not candidate.holds), None)
    return [*conditions, first_unmet.named("Ready") if first_unmet else met("Ready", "Available")]
