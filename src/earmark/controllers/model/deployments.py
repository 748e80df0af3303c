"""Reconciles the status of ModelDeployments. Their replicas are created and deleted by the planning controller."""

from collections.abc import Iterator, Sequence

from earmark.api import labels
from earmark.api.base import Condition, Json
from earmark.api.kinds import Stored, Unreadable, only
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.reasons import ConditionReason, Problem
from earmark.autoscaling.status import replicas_ignored
from earmark.controllers.model.progress import failure_of, progress_deadline, why_stuck
from earmark.controllers.model.start_times import latest_starts
from earmark.controllers.runtime.conditions import met, unmet, with_ready
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.latest import Latest, on_each_change
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.planner.forecast import Stranded
from earmark.planner.plan import Plan
from earmark.planner.refusals import plural
from earmark.planner.state.backoffs import backoff_problem
from earmark.planner.state.deployments import DeploymentState

_BATCH_SECONDS = 0.3
"""Replicas that change together cause one write of their deployment's status."""


class Deployments(Controller):
    """The controller that writes each ModelDeployment's status from the latest plan and from its replicas."""

    name = "Deployments"

    def __init__(self, store: Store, latest_plan: Latest[Plan], latest_stranded: Latest[list[Stranded]]) -> None:
        super().__init__()
        self.store = store
        self.latest_plan = latest_plan
        self.latest_stranded = latest_stranded
        self._planned_inputs: dict[Key, object] = {}
        """By deployment: the parts of the last plan that its status is made from."""
        store.on([ModelDeployment], lambda deployment: self.queue.add(deployment.key))
        store.on([ModelReplica], self._replica_changed)
        latest_plan.subscribe(self._planned)
        on_each_change(latest_stranded, lambda stranded: self.queue.add(stranded.deployment))

    def _replica_changed(self, replica: Stored) -> None:
        self.queue.add_after((replica.namespace, replica.labels.get(labels.DEPLOYMENT, "")), _BATCH_SECONDS)

    def _planned(self, plan: Plan) -> None:
        before, self._planned_inputs = self._planned_inputs, {}
        for key, planned in plan.deployments.items():
            inputs = (
                _version(planned.demand.source),
                planned.demand.replicas,
                len(planned.kept),
                [spare.name for spare in planned.spares],
                _scheduling_problem(plan, planned),
                planned.rollout,
                planned.demand.revision_not_passed,
                planned.demand.backoffs,
            )
            self._planned_inputs[key] = inputs
            if before.get(key) != inputs:
                self.queue.add(key)

    def worker_pool(self, key: Key) -> None:
        return None

    async def reconcile(self, key: Key) -> float | None:
        deployment, plan = self.store.get(ModelDeployment, key), self.latest_plan.value
        if deployment is None or plan is None:
            return None
        planned = plan.deployments.get(key)
        if planned is None or _version(planned.demand.source) != _version(deployment):
            return None  # The next plan will bring it back here.
        stored = (self.store.stored(ModelReplica, (replica.namespace, replica.name)) for replica in planned.kept)
        replicas = [replica for replica in stored if replica and not replica.deleting]
        spare_names = {spare.name for spare in planned.spares}
        needed = [replica for replica in replicas if replica.name not in spare_names]
        spares = [replica for replica in replicas if replica.name in spare_names]
        if deployment.spec.autoscaling and planned.demand.replicas == 0:
            conditions = _scaled_to_zero(len(spares))
        else:
            conditions = with_ready(
                *_readiness(planned.demand.replicas, needed, spares, _scheduling_problem(plan, planned))
            )
        stuck, seconds_left = self._progress(deployment, planned, replicas)
        conditions += self._notes(deployment, planned, stuck)
        counts = {"total": len(replicas), "ready": sum(_holds(replica, "Ready") for replica in replicas)}
        if deployment.spec.autoscaling:
            counts["spare"] = len(spares)
        fields: Json = {"replicas": counts, "selector": f"{labels.DEPLOYMENT}={deployment.name}"}
        if starts := latest_starts(deployment, only(ModelReplica, replicas)):
            fields["starts"] = [start.dump() for start in starts]
        await self.store.report(deployment, conditions, fields, leave=("startBackoffs", "autoscaling"))
        return seconds_left

    def _progress(
        self, deployment: ModelDeployment, planned: DeploymentState, replicas: Sequence[Stored]
    ) -> tuple[Problem | None, float | None]:
        """Return why the deployment is stuck, if it is, and the seconds until a deadline that is still ahead."""
        staying = {replica.name for replica in planned.staying}
        current = [replica for replica in only(ModelReplica, replicas) if replica.name in staying]
        # A replica that is planned but not yet stored is a step of the rollout.
        has_outdated = bool(planned.outdated) and len(current) == len(staying)
        deadline, now = progress_deadline(deployment, current, has_outdated=has_outdated), self.store.clock.now()
        stuck = why_stuck(deployment, current, planned.rollout, is_overdue=deadline is not None and deadline <= now)
        if planned.is_held_by_backoff:
            stuck = backoff_problem(planned.demand)
        return stuck, (deadline - now).total_seconds() if deadline and deadline > now else None

    def _notes(
        self, deployment: ModelDeployment, planned: DeploymentState, stuck: Problem | None
    ) -> Iterator[Condition]:
        """Yield the conditions that do not count towards `Ready`."""
        yield unmet("Progressing", *stuck) if stuck else met("Progressing", "NotStuck")
        if stuck and planned.outdated:
            yield unmet("ReplicasCurrent", *stuck)
        elif rollout := planned.rollout:
            yield unmet("ReplicasCurrent", *rollout)
        else:
            yield met("ReplicasCurrent", "Current")
        if backoff := backoff_problem(planned.demand):
            yield unmet("ReplicasStartable", *backoff)
        if deployment.spec.template.spec.model_cache_ref:
            problem = planned.demand.problem
            if problem and problem.reason is ConditionReason.MODEL_CACHE_UNRESOLVED:
                yield unmet("ModelCacheResolved", *problem)
            else:
                yield met("ModelCacheResolved", "ModelCacheResolved")
        if autoscaling := _autoscaling_condition(deployment):
            yield autoscaling
        if warning := planned.demand.revision_not_passed:
            yield unmet("ModelRevisionPassed", *warning)
        if stranded := [entry for entry in self.latest_stranded.value or () if entry.deployment == deployment.key]:
            yield unmet("CapacityAhead", ConditionReason.NOWHERE_TO_GO, " ".join(map(str, stranded)))


def _version(deployment: ModelDeployment) -> object:
    """Return what tells two versions apart. After a restore of etcd, one generation can stand for two specs."""
    return deployment.uid, deployment.generation, deployment.spec


def _scheduling_problem(plan: Plan, planned: DeploymentState) -> Problem | None:
    unplaced = plan.unplaced.get(planned.demand.key)
    return Problem(unplaced.reason, unplaced.message) if unplaced else planned.demand.problem


def _autoscaling_condition(deployment: ModelDeployment) -> Condition | None:
    """Return `Autoscaling`, which repeats the autoscaler's status, and is false when the count cannot follow load."""
    if not (deployment.spec.autoscaling and (decided := deployment.status.autoscaling)):
        return None
    message = " ".join(filter(None, (decided.message, replicas_ignored(deployment))))
    if decided.reason in (ConditionReason.LOAD_UNKNOWN, ConditionReason.NOT_ROUTED, ConditionReason.MAX_REPLICAS):
        return unmet("Autoscaling", ConditionReason(decided.reason), message)
    return met("Autoscaling", decided.reason or "Load", message)


def _scaled_to_zero(spares: int) -> list[Condition]:
    """Return the conditions, with `Ready`, of an autoscaled deployment that needs no replica."""
    then = f"it keeps {plural(spares, 'spare')}" if spares else "a request waits at the gateway while a replica starts"
    return [*_readiness(0, [], [], None), met("Ready", "ScaledToZero", f"Its load needs no replica; {then}.")]


def _readiness(
    desired: int, replicas: Sequence[Stored], spares: Sequence[Stored], scheduling_problem: Problem | None
) -> list[Condition]:
    """Return the conditions that together make a deployment `Ready`. A spare counts only in its favour."""
    if desired == 0:
        return [met(type, "NoReplicasDesired") for type in ("ReplicasScheduled", "ReplicasReady", "ReplicasServing")]
    if scheduling_problem:
        scheduled = unmet("ReplicasScheduled", *scheduling_problem)
    else:
        scheduled = met("ReplicasScheduled", "ReplicasCreated")

    if any(_holds(replica, "ModelServing") for replica in (*replicas, *spares)):
        why_short = ConditionReason.DEGRADED
        serving = met("ReplicasServing", "Serving")
    else:
        why_short = ConditionReason.MODEL_STARTING if replicas else ConditionReason.NO_REPLICAS_SCHEDULED
        serving = unmet("ReplicasServing", why_short)

    unready = [replica for replica in replicas if not _holds(replica, "Ready")]
    ready_count = len(replicas) - len(unready)
    ready_count += min(sum(_holds(spare, "Ready") for spare in spares), max(desired - ready_count, 0))
    message = f"{ready_count} of {desired} replicas are ready"
    failure = next(filter(None, map(failure_of, only(ModelReplica, unready))), None)
    if unready and (detail := failure.message if failure else _why_unready(unready[0])):
        message += f"; {detail}"
    if ready_count >= desired:
        return [scheduled, met("ReplicasReady", "AllReplicasReady", message), serving]
    return [scheduled, unmet("ReplicasReady", why_short, message), serving]


def _holds(replica: Stored, type: str) -> bool:
    return isinstance(replica, ModelReplica) and replica.status.holds(type)


def _why_unready(replica: Stored) -> str | None:
    if isinstance(replica, Unreadable):
        return f"{replica.name} is invalid and was left alone: {replica.problem}"
    ready = replica.status.condition("Ready")
    return f"{replica.name}: {ready.message}" if ready and ready.message else None
