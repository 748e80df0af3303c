"""Restarts the pods of a gang together when it runs as StatefulSets. A LeaderWorkerSet does that by itself."""

import hashlib
from datetime import datetime, timedelta

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import annotations_of, is_deleting, is_ready
from earmark.controllers.runtime.clock import SYSTEM_CLOCK
from earmark.controllers.runtime.connections import Connection
from earmark.kube import apis

_START_TIME = timedelta(minutes=5)
"""A gang that has never been ready is restarted no more often than this, so that its pods' own reasons can be seen."""


def _restarts(pod: Json) -> int:
    return sum(container["restartCount"] for container in pod["status"].get("containerStatuses") or ())


def membership(pods: list[Json]) -> str:
    """Return a hash of a gang's pods, which changes when any of them is replaced or restarts."""
    members = sorted((pod["metadata"]["uid"], _restarts(pod)) for pod in pods if not is_deleting(pod))
    return hashlib.sha256(repr(members).encode()).hexdigest()[:16]


def broken(pods: list[Json], now: datetime) -> list[Json]:
    """Return the pods to delete so that their gang starts again together.

    Each pod is annotated with the gang's membership when all are first ready, and must go once that has changed.
    """
    live = [pod for pod in pods if not is_deleting(pod)]
    if annotated := [pod for pod in live if labels.GANG in annotations_of(pod)]:
        current = membership(pods)
        return [pod for pod in annotated if annotations_of(pod)[labels.GANG] != current]
    if all(map(is_ready, live)) or not any(map(_restarts, live)):
        return []
    started = min(datetime.fromisoformat(pod["metadata"]["creationTimestamp"]) for pod in live)
    return live if now - started > _START_TIME else []


async def keep_together(connection: Connection, pods: list[Json], size: int, now: datetime | None = None) -> bool:
    """Restart a broken gang, or record the membership of a ready one. Return False if it was restarted."""
    if to_delete := broken(pods, now or SYSTEM_CLOCK.now()):
        await connection.delete(to_delete)
        return False
    if len(pods) == size and all(map(is_ready, pods)):
        patch = {"metadata": {"annotations": {labels.GANG: membership(pods)}}}
        for pod in pods:
            if labels.GANG not in annotations_of(pod):
                await connection.patch(apis.PODS, apis.key_of(pod), patch)
    return True
