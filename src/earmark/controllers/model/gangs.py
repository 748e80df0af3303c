"""Restarts a gang of StatefulSets together, which a LeaderWorkerSet does by itself."""

import hashlib
from datetime import datetime, timedelta

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import annotations_of, is_deleting, is_ready
from earmark.controllers.runtime.clock import SYSTEM_CLOCK
from earmark.controllers.runtime.connections import Connection
from earmark.kube import apis

_START_TIME = timedelta(minutes=5)
"""A gang that has never been whole is restarted no more often, so that its pods' own reasons can be seen."""


def _restarts(pod: Json) -> int:
    return sum(each["restartCount"] for each in pod["status"].get("containerStatuses") or ())


def membership(pods: list[Json]) -> str:
    """It changes when any pod is replaced or restarts."""
    lives = sorted((each["metadata"]["uid"], _restarts(each)) for each in pods if not is_deleting(each))
    return hashlib.sha256(repr(lives).encode()).hexdigest()[:16]


def broken(pods: list[Json], now: datetime) -> list[Json]:
    """The pods to delete. Each was stamped with its gang's membership when that was first whole."""
    living = [each for each in pods if not is_deleting(each)]
    if stamped := [each for each in living if labels.GANG in annotations_of(each)]:
        return [each for each in stamped if annotations_of(each)[labels.GANG] != membership(pods)]
    made = [datetime.fromisoformat(each["metadata"]["creationTimestamp"]) for each in living]
    is_stuck = any(map(_restarts, living)) and not all(map(is_ready, living)) and now - min(made) > _START_TIME
    return living if is_stuck else []


async def keep_together(connection: Connection, pods: list[Json], size: int, now: datetime | None = None) -> bool:
    """Returns whether the gang stands."""
    if doomed := broken(pods, now or SYSTEM_CLOCK.now()):
        await connection.delete(doomed)
    elif len(pods) == size and all(map(is_ready, pods)):
        stamp = {"metadata": {"annotations": {labels.GANG: membership(pods)}}}
        for each in (each for each in pods if labels.GANG not in annotations_of(each)):
            connection.informers[apis.PODS].remember(await connection.client.patch(apis.PODS, apis.key_of(each), stamp))
    return not doomed
