"""The annotations by which the owner of a pod or a Node objects to its disruption, in each autoscaler's words."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import annotations_of, labels_of

FOREVER = datetime.max.replace(tzinfo=UTC)

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})")
_LONGEST_DURATION = 64


def is_node_protected(node: Json) -> bool:
    """Return whether a Node is marked. On its own Nodes, Earmark itself has set `scale-down-disabled`."""
    annotations = annotations_of(node)
    is_kept = annotations.get(labels.SCALE_DOWN_DISABLED) == "true" and labels.NODE_GROUP not in labels_of(node)
    return is_kept or labels.says_do_not_disrupt(annotations)


def protected_until(pod: Json) -> datetime | None:
    """Return when a pod's protection ends, or None if it has none. A duration runs from the pod's start."""
    annotations = pod["metadata"].get("annotations")
    if not (annotations and isinstance(annotations, dict)):
        return None
    if labels.says_do_not_disrupt(annotations):
        return FOREVER
    if not (seconds := _longest_duration(annotations)):
        return None
    try:
        started = datetime.fromisoformat(str(pod["status"]["startTime"]))
        return started.replace(tzinfo=started.tzinfo or UTC) + timedelta(seconds=seconds)
    except (KeyError, TypeError, ValueError, OverflowError):
        return FOREVER


def is_pod_protected(pod: Json, now: datetime) -> bool:
    return (until := protected_until(pod)) is not None and now < until


def seconds_until_unprotected(pods: list[Json], now: datetime) -> float | None:
    """Return how long until the last of the pods' protections ends, or None if none is going to."""
    until = max(filter(None, map(protected_until, pods)), default=now)
    return (until - now).total_seconds() if now < until < FOREVER else None


def _longest_duration(annotations: Mapping[str, object]) -> float:
    """Read durations as Go does, such as `1h30m`. As in Karpenter, any other value counts for nothing."""
    values = (str(annotations.get(key, "")).removeprefix("+") for key in labels.DO_NOT_DISRUPT)
    durations = (value for value in values if len(value) <= _LONGEST_DURATION and not _PART.sub("", value))
    return max(
        (sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(value)) for value in durations), default=0
    )
