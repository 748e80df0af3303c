"""When a decision is worth a write of `status.autoscaling`, and how it is worded.

The status is written seldom, so its message says when it was true.
"""

from datetime import datetime, timedelta

from earmark.api.autoscaling import AutoscalingStatus
from earmark.api.model_deployment import ModelDeployment
from earmark.api.reasons import ConditionReason
from earmark.autoscaling.decision import Decision, ScalingReason
from earmark.autoscaling.load import UNROUTED_MINUTES, Load
from earmark.planner.supply.gpus import time_text

WATCHING_LOAD = "WatchingLoad"
"""The reason while the load is known, but has not been for long enough to give up a replica."""

_UNTIL_PROBLEM = timedelta(seconds=45)
"""Longer than a new leader waits for the gateways' reports, so that a restart causes no write."""
_UNTIL_BELOW_MAXIMUM = timedelta(minutes=1)
_UNTIL_OTHER_REASON = timedelta(minutes=10)

_NO_SIGNAL = ConditionReason.LOAD_UNKNOWN, ConditionReason.NOT_ROUTED


def explained(decision: Decision, load: Load, *, has_risen: bool) -> tuple[str, str]:
    """Return the reason and the message for a decision, with what only the controller knows about the load."""
    why_risen = f"{decision.message} " if has_risen else ""
    if not load.is_routed:
        return ConditionReason.NOT_ROUTED.value, why_risen + (
            "No InferenceGateway offers a ModelService that leads to it, so it gets no requests and goes to "
            f"minReplicas after {UNROUTED_MINUTES}m and scaleDownAfter. Add the service or the gateway."
        )
    if load.unknown:
        message = f"{why_risen}The count can rise but not fall, because {load.unknown}."
        return ConditionReason.LOAD_UNKNOWN.value, message
    if decision.reason is ScalingReason.LOAD_UNKNOWN:
        return WATCHING_LOAD, decision.message
    return decision.reason.value, decision.message


def replicas_ignored(deployment: ModelDeployment) -> str | None:
    """Say that `spec.replicas` has no effect, if the deployment is autoscaled and that is not at its default."""
    if deployment.spec.autoscaling is None or deployment.spec.replicas == 1:
        return None
    return (
        f"spec.replicas ({deployment.spec.replicas}) is ignored while spec.autoscaling is set, and so are kubectl "
        "scale and any HPA. Change minReplicas and maxReplicas instead, or remove spec.autoscaling."
    )


def change_text(before: int, after: int) -> str:
    """Return the words for a change of count, which the status and the event share."""
    return f"Scaled from {before} to {after}"


def status_of(
    stored: AutoscalingStatus | None, before: int, replicas: int, why: tuple[str, str], now: datetime
) -> AutoscalingStatus:
    """Return the status, without its history, for a count that was `before` until now."""
    reason, message = why
    if replicas != before:
        opening, changed_at = f"{change_text(before, replicas)} at {time_text(now)}.", now.replace(microsecond=0)
        return AutoscalingStatus(
            replicas=replicas, reason=reason, message=f"{opening} {message}", changed_at=changed_at
        )
    return AutoscalingStatus(
        replicas=replicas,
        reason=reason,
        message=f"As of {time_text(now)}: {message}",
        changed_at=stored.changed_at if stored else None,
    )


class ReasonTimer:
    """Says when a stored reason has been wrong for long enough to be replaced, although the count is the same.

    Under a noisy load reasons come and go, and one that keeps coming back is left as it is.
    """

    def __init__(self) -> None:
        self._reason: str | None = None
        self._since: datetime | None = None
        self._wrong_since: datetime | None = None

    def is_due(self, stored: str, reason: str, now: datetime, *, is_near_maximum: bool = False) -> bool:
        """Note the reason for this moment's decision, and return whether it should replace the stored one.

        `is_near_maximum` says that noise alone could take the load past what `maxReplicas` holds.
        """
        stored, reason = _alike(stored), _alike(reason)
        if is_near_maximum and (stored, reason) == (ScalingReason.MAX_REPLICAS, ScalingReason.LOAD):
            reason = stored
        if self._since is None or reason != self._reason:
            self._reason, self._since = reason, now
        if reason == stored:
            self._wrong_since = None
            return False
        self._wrong_since = self._wrong_since or now
        if reason in _NO_SIGNAL:
            return now - self._since >= _UNTIL_PROBLEM
        if stored in _NO_SIGNAL or reason == ScalingReason.MAX_REPLICAS:
            return True
        if stored == ScalingReason.MAX_REPLICAS:
            return now - self._wrong_since >= _UNTIL_BELOW_MAXIMUM
        return now - self._since >= _UNTIL_OTHER_REASON


def _alike(reason: str) -> str:
    """Return one reason for those between which noise alone chooses."""
    is_of_recent_load = reason in (
        ScalingReason.RECENT_PEAK,
        ScalingReason.RISING_LOAD,
        ScalingReason.SWINGING_LOAD,
        ScalingReason.MIN_REPLICAS,
    )
    return ScalingReason.LOAD if is_of_recent_load else reason
