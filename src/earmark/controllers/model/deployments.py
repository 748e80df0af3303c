"""A ModelDeployment's status, from the latest plan and its replicas."""

from earmark.api import labels
from earmark.api.base import Condition, condition
from earmark.api.kinds import Stored, Unreadable
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.controllers.runtime.conditions import with_ready
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.latest import Latest, on_each_change
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.planner.forecast import Stranded
from earmark.planner.plan import Plan
from earmark.planner.state.deployments import DeploymentState

_GATHER_SECONDS = 0.3


class Deployments(Controller):
    name = "Deployments"

    def __init__(self, store: Store, latest_plan: Latest[Plan], latest_stranded: Latest[list[Stranded]]) -> None:
        super().__init__()
        self.store = store
        self.latest_plan = latest_plan
        self.latest_stranded = latest_stranded
        self._seen: dict[Key, object] = {}
        self.store.on([ModelDeployment], lambda each: self.queue.add(each.key))
        self.store.on(
            [ModelReplica],
            lambda each: self.queue.add_after(
                (each.namespace, each.labels.get(labels.DEPLOYMENT, "")), _GATHER_SECONDS
            ),
        )
        latest_plan.subscribe(self._planned)
        on_each_change(latest_stranded, lambda each: self.queue.add(each.deployment))

    def _planned(self, plan: Plan) -> None:
        seen, self._seen = self._seen, {}
        for key, each in plan.deployments.items():
            source = each.demand.source
            self._seen[key] = source.uid, source.generation, len(each.kept), _scheduled(plan, each), _current(each)
            if seen.get(key) != self._seen[key]:
                self.queue.add(key)

    def worker_pool(self, key: Key) -> None:
        return None

    async def reconcile(self, key: Key) -> None:
        deployment, plan = self.store.get(ModelDeployment, key), self.latest_plan.value
        if deployment is None or plan is None or (standing := plan.deployments.get(key)) is None:
            return
        if (standing.demand.source.uid, standing.demand.source.generation) != (deployment.uid, deployment.generation):
            return
        found = (self.store.stored(ModelReplica, (each.namespace, each.name)) for each in standing.kept)
        replicas = [each for each in found if each and not each.deleting]
        ready = sum(_holds(each, "Ready") for each in replicas)
        if deployment.spec.replicas == 0:
            conditions = [
                condition(f"Replicas{each}", True, "NoReplicasDesired") for each in ("Scheduled", "Ready", "Serving")
            ]
        else:
            serving = any(_holds(each, "ModelServing") for each in replicas)
            waiting = "ModelStarting" if replicas else "NoReplicasScheduled"
            whole = ready >= deployment.spec.replicas
            why = next((_why_waiting(each) for each in replicas if not _holds(each, "Ready")), "")
            message = f"{ready} of {deployment.spec.replicas} replicas are ready{why}"
            conditions = [
                condition("ReplicasScheduled", *_scheduled(plan, standing)),
                condition(
                    "ReplicasReady", whole, "AllReplicasReady" if whole else "Degraded" if serving else waiting, message
                ),
                condition("ReplicasServing", serving, "Serving" if serving else waiting),
            ]
        current: list[Condition] = [condition("ReplicasCurrent", *_current(standing))]
        if deployment.spec.template.spec.model_cache_ref:
            problem = (
                standing.demand.problem if standing.demand.problem and "Cache" in standing.demand.problem[0] else None
            )
            current.append(condition("ModelCacheResolved", not problem, *problem or ["ModelCacheResolved"]))
        if ending := " ".join(str(each) for each in self.latest_stranded.value or () if each.deployment == key):
            current.append(condition("CapacityAhead", False, "NowhereToGo", ending))
        await self.store.report(
            deployment, with_ready(*conditions) + current, {"replicas": {"total": len(replicas), "ready": ready}}
        )


def _holds(replica: Stored, type: str) -> bool:
    return isinstance(replica, ModelReplica) and replica.status.holds(type)


def _why_waiting(replica: Stored) -> str:
    if isinstance(replica, Unreadable):
        return f"; {replica.name} is invalid and was left alone: {replica.problem}"
    ready = replica.status.condition("Ready")
    return f"; {replica.name}: {ready.message}" if ready and ready.message else ""


def _scheduled(plan: Plan, standing: DeploymentState) -> tuple[bool, str, str]:
    if unplaced := plan.unplaced.get(standing.demand.key):
        return False, unplaced.reason, unplaced.message
    return (False, *standing.demand.problem) if standing.demand.problem else (True, "ReplicasCreated", "")


def _current(standing: DeploymentState) -> tuple[bool, str, str]:
    return (False, *turnover) if (turnover := standing.rollout) else (True, "Current", "")
