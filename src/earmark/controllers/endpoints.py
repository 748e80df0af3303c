"""ModelEndpoints: which of them can be routed to."""

from earmark.api import labels
from earmark.api.base import condition
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import is_owned_by
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_replica import ModelReplica
from earmark.api.route_table import Backend
from earmark.controllers.context import Loop, with_ready
from earmark.controllers.store import Store
from earmark.kube.apis import Key
from earmark.workloads.routes import backend_of


def _backend(store: Store, endpoint: ModelEndpoint) -> Backend | None:
    """From the replica and its cluster. The endpoint's own spec is a team's to edit, and could point anywhere."""
    replica = store.stored(ModelReplica, endpoint.key)
    if replica is None or not is_owned_by(endpoint, replica) or endpoint.deleting:
        return None
    cluster = store.stored(InferenceCluster, replica.labels.get(labels.CLUSTER, ""))
    document = store.document(cluster) if cluster else None  # Even one that does not parse keeps its traffic.
    address = (document or {}).get("status", {}).get("gateway", {}).get("address")
    return backend_of(replica, address) if address else None


def backends_by_namespace(store: Store) -> dict[str, list[tuple[ModelEndpoint, Backend]]]:
    backends: dict[str, list[tuple[ModelEndpoint, Backend]]] = {}
    for endpoint in store.all(ModelEndpoint):
        if backend := _backend(store, endpoint):
            backends.setdefault(endpoint.namespace, []).append((endpoint, backend))
    return backends


class Endpoints(Loop):
    def watch(self) -> None:
        self.store.on([ModelEndpoint, ModelReplica], lambda each: self.queue.add(each.key))

    async def reconcile(self, key: Key) -> None:
        if (endpoint := self.store.get(ModelEndpoint, key)) is None:
            return
        if _backend(self.store, endpoint):
            usable = condition("EndpointReady", True, "EndpointUsable")
        else:
            message = "outside backends are not built; only a ModelDeployment's own endpoints get traffic"
            usable = condition("EndpointReady", False, "Unsupported", message)
        await self.store.report(endpoint, with_ready(usable))
