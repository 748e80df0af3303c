"""Decides the count of each autoscaled ModelDeployment, and writes it to `status.autoscaling`."""

import logging
import math
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from earmark.api.autoscaling import Autoscaling, AutoscalingStatus
from earmark.api.base import Json
from earmark.api.model_deployment import ModelDeployment
from earmark.api.reasons import ConditionReason
from earmark.autoscaling.decision import Capacity, decide
from earmark.autoscaling.history import LoadHistory
from earmark.autoscaling.load import Load
from earmark.autoscaling.status import ReasonTimer, change_text, explained, replicas_ignored, status_of
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.events import event, record
from earmark.controllers.runtime.latest import Latest
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.planner.plan import Plan
from earmark.planner.state.deployments import DeploymentState

log = logging.getLogger(__name__)

_DECIDE_SECONDS, _SOONEST_SECONDS = 15.0, 1.0
_LOADS_HOLD_FOR = timedelta(seconds=60)
"""They are read every few seconds, unless the control plane is down or reading them fails."""
_SAVE_HISTORY_EVERY = timedelta(hours=4)


@dataclass
class _Tracked:
    """What is remembered of one autoscaled deployment."""

    uid: str
    history: LoadHistory
    spec: Autoscaling
    spec_replicas: int
    saved_at: datetime
    reasons: ReasonTimer = field(default_factory=ReasonTimer)


class Autoscaler(Controller):
    """The controller that records each autoscaled deployment's load, and sets its count when the decision changes."""

    name = "Autoscaler"

    def __init__(
        self, store: Store, clock: Clock, latest_plan: Latest[Plan], latest_loads: Latest[dict[Key, Load]]
    ) -> None:
        super().__init__()
        self.store = store
        self.clock = clock
        self.latest_plan = latest_plan
        self.latest_loads = latest_loads
        self._tracked: dict[Key, _Tracked] = {}
        self._awaiting_plan: set[Key] = set()
        self._loads_read_at = clock.now()
        store.on([ModelDeployment], lambda deployment: self.queue.add(deployment.key))
        latest_loads.subscribe_with_previous(self._loads_changed)
        latest_plan.subscribe(self._planned)

    def _loads_changed(self, before: dict[Key, Load] | None, loads: dict[Key, Load]) -> None:
        self._loads_read_at = self.clock.now()
        for key in self._tracked:
            if before is None or before.get(key) != loads.get(key):
                self.queue.add(key)

    def _planned(self, _: Plan) -> None:
        while self._awaiting_plan:
            self.queue.add(self._awaiting_plan.pop())

    def worker_pool(self, key: Key) -> None:
        return None

    async def reconcile(self, key: Key) -> float | None:
        deployment = self.store.get(ModelDeployment, key)
        if deployment is None or deployment.deleting or (spec := deployment.spec.autoscaling) is None:
            self._tracked.pop(key, None)
            if deployment and not deployment.deleting and deployment.status.autoscaling:
                await self._write(deployment, None)
            return None
        now, tracked = self.clock.now(), self._track(deployment, spec)
        if (load := self._load_of(key, now)) is None:
            return _DECIDE_SECONDS
        tracked.history.record(now, load.requests, is_complete=load.unknown is None)
        plan = self.latest_plan.value
        planned = plan.deployments.get(key) if plan else None
        if planned is None or planned.demand.source.uid != deployment.uid:
            self._awaiting_plan.add(key)
            return _DECIDE_SECONDS
        replicas = await self._decide(deployment, spec, tracked, planned, load)
        if tracked.spec_replicas != deployment.spec.replicas:
            tracked.spec_replicas = deployment.spec.replicas
            if ignored := replicas_ignored(deployment):
                await self._send_event(deployment, "Warning", ConditionReason.REPLICAS_IGNORED, ignored)
        soonest = spec.scale_down_delay.total_seconds() / 4 if replicas > spec.min_replicas else math.inf
        return min(max(soonest, _SOONEST_SECONDS), _DECIDE_SECONDS)

    def _track(self, deployment: ModelDeployment, spec: Autoscaling) -> _Tracked:
        tracked = self._tracked.get(deployment.key)
        if tracked is None or tracked.uid != deployment.uid:
            stored, now = deployment.status.autoscaling, self.clock.now()
            history = LoadHistory(stored.history if stored else None)
            tracked = _Tracked(deployment.uid, history, spec, deployment.spec.replicas, now)
            self._tracked[deployment.key] = tracked
        return tracked

    def _load_of(self, key: Key, now: datetime) -> Load | None:
        load = (self.latest_loads.value or {}).get(key)
        if load and now - self._loads_read_at > _LOADS_HOLD_FOR:
            return Load(unknown="the controller has not read the gateways' reports lately")
        return load

    async def _decide(
        self, deployment: ModelDeployment, spec: Autoscaling, tracked: _Tracked, planned: DeploymentState, load: Load
    ) -> int:
        """Decide on a count, write it if that is due, and return it."""
        now, stored = self.clock.now(), deployment.status.autoscaling
        # The stored count is the last decision, which a plan may not have seen yet.
        before = stored.replicas if stored else planned.demand.replicas
        capacity = Capacity(spec.bounded(before), planned.demand.expected_start, len(planned.spares))
        decision = decide(spec, tracked.history, capacity, now)
        reason, message = explained(decision, load, has_risen=decision.replicas > before)
        recent = tracked.history.recent
        is_near_maximum = recent.mean + recent.noise > spec.max_replicas * spec.target_concurrency
        is_reason_due = not stored or tracked.reasons.is_due(
            stored.reason, reason, now, is_near_maximum=is_near_maximum
        )
        if is_reason_due or decision.replicas != before or spec != tracked.spec:
            status = status_of(stored, before, decision.replicas, (reason, message), now)
            await self._write(deployment, _with_history(status, tracked.history))
            tracked.spec, tracked.saved_at, tracked.reasons = spec, now, ReasonTimer()
        elif stored and now - tracked.saved_at >= _SAVE_HISTORY_EVERY:
            if tracked.history.saved() != stored.history:
                await self._write(deployment, _with_history(stored, tracked.history))
            tracked.saved_at = now
        if decision.replicas != before:
            await self._announce(deployment, before, decision.replicas, message)
        return decision.replicas

    async def _announce(self, deployment: ModelDeployment, before: int, after: int, why: str) -> None:
        log.info("count changed namespace=%s name=%s from=%d to=%d", *deployment.key, before, after)
        reason = "ScaledUp" if after > before else "ScaledDown"
        await self._send_event(deployment, "Normal", reason, f"{change_text(before, after)}. {why}")

    async def _write(self, deployment: ModelDeployment, status: Json | None) -> None:
        patch = {"metadata": {"uid": deployment.uid}, "status": {"autoscaling": status}}
        await self.store.patch(deployment, patch, "status")

    async def _send_event(self, deployment: ModelDeployment, type: str, reason: str, message: str) -> None:
        if document := self.store.document(deployment):
            occasion = document["metadata"]["resourceVersion"] + reason
            await record(self.store.client, event(document, type, reason, message, self.clock.now(), occasion))


def _with_history(status: AutoscalingStatus, history: LoadHistory) -> Json:
    return status.dump() | {"history": history.saved()}
