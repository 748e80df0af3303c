"""The page's view of a running fleet."""

from datetime import UTC, datetime

from earmark.accounting.observed import observed, observed_quotas, waiting
from earmark.accounting.overview import overview
from earmark.api.base import Json
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import KINDS, only
from earmark.api.model_deployment import ModelDeployment
from earmark.kube.errors import ApiError
from earmark.kube.newer_kinds import left_out_warning
from earmark.kube.objects import Objects
from earmark.planner.settings import Settings
from earmark.planner.supply.supply import SUPPLY_KINDS, Supply

_NO_NODES = {
    "nodes": 0,
    "gpus": 0,
    "spareGpus": 0,
    "users": {},
    "hourlyCost": 0,
    "unpricedNodes": 0,
    "capacityTypes": {},
    "groups": [],
}
_NO_REPLICAS = {"ready": 0, "gpus": 0, "capacityTypes": {}, "clusters": {}}


def _wanted(deployment: ModelDeployment) -> Json:
    """Return the replicas that a deployment needs, its spares, and the autoscaler's reason if it has one."""
    decided = deployment.status.autoscaling if deployment.spec.autoscaling else None
    spare = deployment.status.replicas.spare or 0
    return {"replicas": deployment.desired_replicas, "spare": spare, "why": decided and decided.message}


class LiveFleet:
    """A dashboard source that shows the objects of a control plane, as its informers have them."""

    def __init__(self, objects: Objects, settings: Settings, *, is_local: bool) -> None:
        self._objects, self._settings, self._is_local = objects, settings, is_local
        self._changes = 0
        objects.on(KINDS, self._changed)

    def _changed(self, _: object) -> None:
        self._changes += 1

    def _problems(self) -> list[str]:
        left_out = []
        for kind, informer in self._objects.informers.items():
            code = informer.error.code if isinstance(informer.error, ApiError) else None
            if warning := left_out_warning(kind, 404 if informer.is_unserved else code):
                left_out.append(f"Not everything is shown: {warning}")
            elif not informer.synced.is_set():
                why = informer.error or "no answer yet"
                return [f"The control plane cannot be read, so this may be out of date: {why}"]
        return left_out

    def version(self) -> object:
        """Return a value that changes with any object, and each minute, since drain windows open with no event."""
        return self._changes, self._problems(), f"{datetime.now(UTC):%H%M}"

    async def view(self) -> Json:
        """Return the fleet's one page. It also lists the clusters that have no node and the models with no replica."""
        objects = list(self._objects.everything(*KINDS))
        supply = Supply(self._objects.everything(*SUPPLY_KINDS), what_if=False)
        figures = overview(observed(objects, supply, self._settings.drain_lead, datetime.now(UTC)))
        cluster_rows = {row["name"]: row for row in figures["clusters"]}
        figures["clusters"] = [
            cluster_rows.get(name, {"name": name} | _NO_NODES)
            | {"region": cluster.spec.cluster.region, "ready": cluster.is_ready()}
            for name, cluster in supply.clusters.items()
        ]
        model_rows = {(row["namespace"], row["name"]): row for row in figures["models"]}
        figures["models"] = [
            model_rows.get(deployment.key, {"namespace": deployment.namespace, "name": deployment.name} | _NO_REPLICAS)
            | _wanted(deployment)
            for deployment in sorted(only(ModelDeployment, objects), key=lambda deployment: deployment.key)
        ]
        figures["quotas"] = observed_quotas(objects)
        simulated = self._is_local or any(cluster.status.simulated for cluster in only(InferenceCluster, objects))
        page = {"kind": "fleet", "title": "Fleet", "simulated": simulated, "waiting": waiting(objects)} | figures
        return {"pages": [page], "problems": self._problems()}
