"""Measures how long replicas take to start. The planner opens drain windows and prices moves by these times.

Only a start that was watched from beginning to end, and in which nothing failed, is measured. A missing figure costs
little, since another start will give one. A wrong one would count until five more replicas had started.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from earmark.api.base import Condition, Json
from earmark.api.model_deployment import STARTS_KEPT, ModelDeployment, ReplicaStart
from earmark.api.model_replica import ModelReplica, Start
from earmark.api.reasons import ConditionReason
from earmark.controllers.model.pod_failures import PODS_HEALTHY
from earmark.controllers.runtime.clock import Clock
from earmark.kube.apis import Key

_LONGEST_GAP = timedelta(minutes=2)
"""A starting replica is reconciled twice a minute, so a gap longer than this is an outage."""


@dataclass
class _Timer:
    """One replica's start, as far as it has been watched."""

    uid: str
    created_at: datetime
    seen_at: datetime
    result: Start | None = None
    """Kept until the stored replica has it, since the write may fail or the cache may lag."""


class StartTimes:
    """The timers of the starting replicas. They are kept in memory, so a start that spans a restart is not measured."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._timers: dict[Key, _Timer] = {}

    def begin(self, replica: ModelReplica) -> None:
        """Start the timer of a replica that has no workloads, unless something has been reported of it already."""
        created_at = replica.metadata.creation_timestamp
        if created_at and not replica.status.conditions:
            self._timers[replica.key] = _Timer(replica.uid, created_at, seen_at=created_at)

    def forget(self, key: Key) -> None:
        """Stop the timer of a replica that is gone or cannot be observed."""
        self._timers.pop(key, None)

    def observe(
        self, replica: ModelReplica, conditions: list[Condition], pods: list[Json], *, is_failing: bool
    ) -> Start | None:
        """Return the replica's `status.start`, given its pods and the conditions about to be reported."""
        timer = self._timers.get(replica.key)
        if replica.status.start or timer is None or timer.uid != replica.uid:
            self.forget(replica.key)
            return replica.status.start
        if timer.result:
            return timer.result
        now, by_type = self._clock.now().replace(microsecond=0), {condition.type: condition for condition in conditions}
        if is_failing or now - timer.seen_at > _LONGEST_GAP or _is_held_up(by_type, pods):
            self.forget(replica.key)
            return None
        timer.seen_at = now
        if by_type["Ready"].holds:
            # The creation time is by the API server's clock, which may be ahead.
            timer.result = Start(ready_at=now, seconds=max(0, int((now - timer.created_at).total_seconds())))
        return timer.result


def _is_held_up(conditions: dict[str, Condition], pods: list[Json]) -> bool:
    """Return whether the start includes a wait that the next one should not: a failure, or a cache's download."""
    containers = (container for pod in pods for container in pod["status"].get("containerStatuses", ()))
    return (
        PODS_HEALTHY in conditions
        or conditions["ModelAccepted"].reason == ConditionReason.WAITING_FOR_CACHE
        or any(container["restartCount"] for container in containers)
    )


def latest_starts(deployment: ModelDeployment, replicas: Iterable[ModelReplica]) -> list[ReplicaStart]:
    """Return the deployment's `status.starts`: the latest of those that it has and those of its replicas."""
    starts = {(start.ready_at, start.replica): start for start in deployment.status.starts or ()}
    for replica in replicas:
        if start := replica.status.start:
            entry = ReplicaStart(replica=replica.name, ready_at=start.ready_at, seconds=start.seconds)
            starts[start.ready_at, replica.name] = entry
    return [starts[key] for key in sorted(starts)[-STARTS_KEPT:]]
