"""The only work of a controller process that does not lead."""

from earmark.api.inference_cluster import InferenceCluster
from earmark.controllers.cluster.access import connect
from earmark.controllers.runtime.clouds import Clouds
from earmark.controllers.runtime.connections import Connections
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key

_RECONNECT_SECONDS = 15.0


class Standby(Controller):
    """The controller that keeps a standby connected to every cluster, so that it takes over with full caches."""

    name = "Standby"

    def __init__(self, store: Store, connections: Connections, clouds: Clouds) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clouds = clouds
        store.on([InferenceCluster], lambda cluster: self.queue.add(cluster.key))

    async def reconcile(self, key: Key) -> float | None:
        _, name = key
        if (cluster := self.store.get(InferenceCluster, name)) is None:
            await self.connections.close(name)
            return None
        await connect(self.store, self.connections, self.clouds, cluster, make=False)
        return _RECONNECT_SECONDS
