"""The page's view of a running fleet."""

from datetime import UTC, datetime

from earmark.accounting.observed import observed, waiting
from earmark.accounting.overview import overview
from earmark.api.base import Json
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import KINDS, only
from earmark.api.model_deployment import ModelDeployment
from earmark.kube.objects import Objects
from earmark.planner.settings import Settings
from earmark.planner.supply.supply import SUPPLY_KINDS, Supply

_NO_NODES = {"nodes": 0, "gpus": 0, "users": {}, "hourlyCost": 0, "unpricedNodes": 0, "capacityTypes": {}, "groups": []}
_NO_REPLICAS = {"ready": 0, "gpus": 0, "capacityTypes": {}, "clusters": {}}


class LiveFleet:
    def __init__(self, objects: Objects, settings: Settings, *, is_local: bool) -> None:
        self._objects, self._settings, self._is_local = objects, settings, is_local
        self._changes = 0
        objects.on(KINDS, self._changed)

    def _changed(self, _: object) -> None:
        self._changes += 1

    def _problems(self) -> list[str]:
        behind = (each for each in self._objects.informers.values() if not each.synced.is_set())
        return [
            f"The control plane cannot be read, so this may be out of date: {e.error or 'no answer yet'}"
            for e in behind
        ][:1]

    def version(self) -> object:
        """Drain windows open with no event, so it changes each minute too."""
        return self._changes, self._problems(), f"{datetime.now(UTC):%H%M}"

    async def view(self) -> Json:
        objects = list(self._objects.everything(*KINDS))
        platform = Supply(self._objects.everything(*SUPPLY_KINDS), what_if=False)
        fleet = overview(observed(objects, platform, self._settings.drain_lead, datetime.now(UTC)))
        clusters, models = (
            {e["name"]: e for e in fleet["clusters"]},
            {(e["namespace"], e["name"]): e for e in fleet["models"]},
        )
        fleet["clusters"] = [
            clusters.get(name, {"name": name} | _NO_NODES)
            | {"region": each.spec.cluster.region, "ready": each.is_ready()}
            for name, each in platform.clusters.items()
        ]
        fleet["models"] = [
            models.get(each.key, {"namespace": each.namespace, "name": each.name} | _NO_REPLICAS)
            | {"replicas": each.spec.replicas}
            for each in sorted(only(ModelDeployment, objects), key=lambda each: each.key)
        ]
        simulated = self._is_local or any(each.status.simulated for each in only(InferenceCluster, objects))
        page = {"kind": "fleet", "title": "Fleet", "simulated": simulated, "waiting": waiting(objects)} | fleet
        return {"pages": [page], "problems": self._problems()}
