"""InferenceGateways: the proxy on its cluster, and its route table."""

from earmark.api import labels
from earmark.api.base import Condition, Json, condition
from earmark.api.core import labels_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import Unreadable
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_service import ModelService
from earmark.api.route_table import TABLE_KEY, ModelRoute, RouteTable, join_address, proxy_name
from earmark.controllers.clusters import proxy_condition
from earmark.controllers.connections import Connection
from earmark.controllers.context import RECHECK_SECONDS, Loop, with_ready
from earmark.controllers.endpoints import backends_by_namespace
from earmark.kube import apis
from earmark.kube.apis import Key
from earmark.kube.errors import ApiError
from earmark.workloads import proxies
from earmark.workloads.routes import model_route


class Gateways(Loop):
    def watch(self) -> None:
        self.store.on([InferenceGateway, InferenceCluster, ModelService, ModelEndpoint], lambda _: self._add_all())
        self.connections.on([apis.PODS, apis.SERVICES, apis.DEPLOYMENTS, apis.CONFIG_MAPS], self._workload_changed)

    def _add_all(self) -> None:
        for each in self.store.everything(InferenceGateway):
            self.queue.add(each.key)

    def _workload_changed(self, _: str, document: Json) -> None:
        if labels_of(document).get(labels.PROXY) == "gateway":
            self._add_all()

    async def reconcile(self, key: Key) -> float | None:
        if (gateway := self.store.get(InferenceGateway, key)) is None:
            return None
        await self.store.hold(gateway)
        name = gateway.spec.cluster_name
        rivals = [each for each in self.store.all(InferenceGateway) if each.spec.cluster_name == name]
        first = min(rivals, key=lambda each: (each.metadata.creation_timestamp, each.name))
        connection, cluster = self.connections.get(name), self.store.stored(InferenceCluster, name)
        if gateway.deleting:
            if first is gateway and connection:
                await self._remove(connection)
            elif first is gateway and gateway.status.address and cluster and not cluster.deleting:
                return RECHECK_SECONDS
            await self.store.let_go(gateway)
        elif first is not gateway:
            await self._refuse(
                gateway, "ClusterAlreadyHasGateway", f"cluster {name} hosts InferenceGateway {first.name}"
            )
        elif gateway.spec.auth or gateway.spec.tls:
            # Serving in the open what was meant to be protected would be worse than not serving.
            if connection and connection.labelled(apis.DEPLOYMENTS, labels.PROXY, "gateway"):
                await self._remove(connection)
            message = "auth and tls are not built, so it does not serve; remove them and put your own proxy in front"
            await self._refuse(gateway, "Unsupported", message)
        elif connection is None:
            message = f"InferenceCluster {name} {'cannot be reached' if cluster else 'does not exist'}"
            await self.store.report(gateway, with_ready(condition("GatewayReady", False, "WaitingForCluster", message)))
            return RECHECK_SECONDS
        else:
            ready, fields = await self._install(gateway, connection), {}
            if address := connection.proxy_address("gateway"):
                fields = {
                    "address": join_address(*address),
                    "endpoints": {"openAI": f"http://{join_address(*address)}/v1"},
                }
            await self.store.report(gateway, with_ready(ready), fields)
            return 30.0 if ready.reason == "Refused" else None
        return None

    async def _refuse(self, gateway: InferenceGateway, reason: str, message: str) -> None:
        await self.store.report(gateway, with_ready(condition("GatewayReady", False, reason, message)), {})

    async def _remove(self, connection: Connection) -> None:
        await connection.delete(
            [*reversed(proxies.proxy("gateway", self.context.proxies)), proxies.route_table(RouteTable())]
        )

    async def _install(self, gateway: InferenceGateway, connection: Connection) -> Condition:
        try:
            await connection.install([proxies.system_namespace(), *proxies.proxy("gateway", self.context.proxies)])
            await connection.apply([proxies.route_table(self._table(gateway, connection))])
        except ApiError as error:
            return condition("GatewayReady", False, "Refused", str(error))
        return proxy_condition(connection, "gateway", "GatewayReady", "GatewayProgrammed")

    def _table(self, gateway: InferenceGateway, connection: Connection) -> RouteTable:
        backends, routes = backends_by_namespace(self.store), []
        for service in sorted(self.store.everything(ModelService), key=lambda each: each.key):
            if gateway.selects(service.labels):
                if isinstance(service, ModelService):
                    routes.append(model_route(service, backends.get(service.namespace, [])))
                elif isinstance(service, Unreadable):
                    routes += _as_last_written(connection, "/".join(service.key))
        return RouteTable(models=routes)


def _as_last_written(connection: Connection, model: str) -> list[ModelRoute]:
    written = connection.get(apis.CONFIG_MAPS, (labels.SYSTEM_NAMESPACE, proxy_name("gateway"))) or {}
    table = RouteTable.model_validate_json(written.get("data", {}).get(TABLE_KEY, "{}"))
    return [each for each in table.models if each.model == model]
