"""InferenceGateways: the proxy on its cluster, and its route table."""

from collections.abc import Iterable

from earmark import certificates
from earmark.api import labels
from earmark.api.base import Condition, Json, condition
from earmark.api.core import labels_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import Stored, kind_of
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_replica import ModelReplica
from earmark.api.model_service import ModelService
from earmark.api.route_table import KeyPair, ModelRoute, RouteTable, join_address
from earmark.controllers.cluster.clusters import proxy_condition
from earmark.controllers.routing.endpoints import backends_of, edge_address
from earmark.controllers.runtime.conditions import with_ready
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.controller import RECHECK_SECONDS, Controller
from earmark.controllers.runtime.identities import Identities
from earmark.controllers.runtime.selections import Selections
from earmark.controllers.runtime.store import Store
from earmark.errors import EarmarkError
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.workloads import proxies
from earmark.workloads.proxies import ProxySettings
from earmark.workloads.routes import callers_in, model_route

_GATHER_SECONDS, _GATHER_SECONDS_PER_ROUTE = 0.1, 0.001
_RENEW_CHECK_SECONDS = 3600.0


class Gateways(Controller):
    name = "Gateways"

    def __init__(
        self,
        store: Store,
        connections: Connections,
        identities: Identities,
        selections: Selections,
        proxy_settings: ProxySettings,
        is_local: bool,
    ) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.identities = identities
        self.selections = selections
        self.proxy_settings = proxy_settings
        self.is_local = is_local
        self._known: dict[Key, ModelRoute] = {}
        """Each service's route, until something that it is made from changes."""
        self._addresses: dict[tuple[str, str], str | None] = {}
        self.store.on([InferenceGateway], lambda _: self._add_all())
        self.store.on([InferenceGateway, InferenceCluster], self._address_changed)
        self.store.on([ModelService], lambda each: self._forget([each.key]))
        self.store.on([ModelEndpoint], lambda each: self._forget(self.selections.services_of(each)))
        self.store.on([ModelReplica], self._replica_changed)
        self.connections.on([apis.PODS, apis.SERVICES, apis.DEPLOYMENTS, apis.SECRETS], self._workload_changed)
        self.store.secrets.on_object(lambda each: self._forget([k for k in self._known if k[0] == key_of(each)[0]]))

    def _add_all(self) -> None:
        for each in self.store.everything(InferenceGateway):
            self.queue.add_after(each.key, _GATHER_SECONDS + _GATHER_SECONDS_PER_ROUTE * len(self._known))

    def _forget(self, services: Iterable[Key]) -> None:
        for each in services:
            self._known.pop(each, None)
        self._add_all()

    def _address_changed(self, stored: Stored) -> None:
        kind = kind_of(stored)
        current = self.store.stored(kind, stored.key)
        address = current.status.address if isinstance(current, InferenceGateway) else edge_address(current)
        if self._addresses.get((kind.__name__, stored.name)) != address:
            self._addresses[kind.__name__, stored.name] = address
            self._forget(list(self._known))
        elif any(each.spec.cluster_name == stored.name for each in self.store.all(InferenceGateway)):
            self._add_all()

    def _replica_changed(self, replica: Stored) -> None:
        if endpoint := self.store.stored(ModelEndpoint, replica.key):
            self._forget(self.selections.services_of(endpoint))

    def _workload_changed(self, _: str, document: Json) -> None:
        if labels_of(document).get(labels.PROXY) == "gateway":
            self._add_all()

    async def reconcile(self, key: Key) -> float | None:
        if (gateway := self.store.get(InferenceGateway, key)) is None:
            return None
        await self.store.add_finalizer(gateway)
        name = gateway.spec.cluster_name
        rivals = [each for each in self.store.all(InferenceGateway) if each.spec.cluster_name == name]
        first = min(rivals, key=lambda each: (each.metadata.creation_timestamp, each.name))
        connection, cluster = self.connections.get(name), self.store.stored(InferenceCluster, name)
        if gateway.deleting:
            if first is gateway and connection:
                await self._remove(connection)
            elif first is gateway and gateway.status.address and cluster and not cluster.deleting:
                return RECHECK_SECONDS
            await self.store.remove_finalizer(gateway)
        elif first is not gateway:
            await self._refuse(
                gateway, "ClusterAlreadyHasGateway", f"cluster {name} hosts InferenceGateway {first.name}"
            )
        elif connection is None:
            message = f"InferenceCluster {name} {'cannot be reached' if cluster else 'does not exist'}"
            await self.store.report(gateway, with_ready(condition("GatewayReady", False, "WaitingForCluster", message)))
            return RECHECK_SECONDS
        else:
            ready, fields = await self._install(gateway, connection), Json()
            if address := connection.proxy_address("gateway"):
                fields["address"] = host = join_address(*address)
                # With TLS, callers use the names on its certificates, which Earmark does not know to lead here.
                urls = {"openAI": f"http://{host}/v1", "anthropic": f"http://{host}/anthropic"}
                fields |= {} if gateway.spec.tls else {"endpoints": urls}
            await self.store.report(gateway, with_ready(ready), fields)
            return 30.0 if ready.reason == "Refused" else _RENEW_CHECK_SECONDS
        return None

    async def _refuse(self, gateway: InferenceGateway, reason: str, message: str) -> None:
        await self.store.report(gateway, with_ready(condition("GatewayReady", False, reason, message)), {})

    async def _remove(self, connection: Connection) -> None:
        parts = proxies.proxy("gateway", self.proxy_settings)
        await connection.delete([*reversed(parts), proxies.route_table("gateway", RouteTable())])

    async def _install(self, gateway: InferenceGateway, connection: Connection) -> Condition:
        last = connection.gateway_table() or RouteTable()
        (callers, no_callers), (pairs, no_pairs) = self._callers(gateway), self._certificates(gateway)
        try:
            table = RouteTable(
                models=self._routes(gateway, last),
                identity=await self.identities.renewed("gateway", last.identity),
                callers=callers,
                certificates=pairs,
                allows_loopback=self.is_local,
            )
            await connection.install([proxies.system_namespace(), *proxies.proxy("gateway", self.proxy_settings)])
            await connection.put_gateway_table(table)
        except EarmarkError as error:
            return condition("GatewayReady", False, "Refused", str(error))
        if callers == {} or no_pairs:
            return condition("GatewayReady", False, "SecretsMissing", "; ".join(filter(None, (no_callers, no_pairs))))
        running = proxy_condition(connection, "gateway", "GatewayReady", "GatewayProgrammed")
        if running.holds and not connection.has_loaded_table() and not _only_routes_differ(gateway, last, table):
            return condition("GatewayReady", False, "WaitingForGateway", "its pods are loading the new settings")
        return running.model_copy(update={"message": no_callers}) if running.holds else running

    def _callers(self, gateway: InferenceGateway) -> tuple[dict[str, str] | None, str]:
        """And what is wrong."""
        if not (gateway.spec.auth and gateway.spec.auth.api_key):
            return None, ""
        selector, secrets = gateway.spec.auth.api_key.secret_selector, self.store.secrets.objects.items()
        chosen = (
            key for key, each in secrets if key[0] == labels.SYSTEM_NAMESPACE and selector.matches(labels_of(each))
        )
        callers, unusable = callers_in(self.store.secret(*each) or {} for each in chosen)
        problems = [] if callers else [f"no Secret in {labels.SYSTEM_NAMESPACE} gives a key, so every call is refused"]
        problems += (
            [f"the keys of {', '.join(unusable[:10])} are malformed or shared, and are refused"] if unusable else []
        )
        return callers, "; ".join(problems)

    def _certificates(self, gateway: InferenceGateway) -> tuple[list[KeyPair] | None, str]:
        if gateway.spec.tls is None:
            return None, ""
        pairs, problems = [], []
        for each in gateway.spec.tls.certificate_refs:
            secret = self.store.secret(labels.SYSTEM_NAMESPACE, each.name) or {}
            if certificates.is_pair(certificate := secret.get("tls.crt", ""), key := secret.get("tls.key", "")):
                pairs.append(KeyPair(certificate=certificate, key=key))
            else:
                problems.append(f"Secret {labels.SYSTEM_NAMESPACE}/{each.name} has no matching tls.crt and tls.key")
        return pairs, "; ".join(problems)

    def _routes(self, gateway: InferenceGateway, last: RouteTable) -> list[ModelRoute]:
        routes = []
        for service in sorted(self.store.everything(ModelService), key=lambda each: each.key):
            if gateway.selects(service.labels):
                if isinstance(service, ModelService):
                    if service.key not in self._known:
                        self._known[service.key] = model_route(
                            service, backends_of(self.store, self.selections, service, self.is_local)
                        )
                    routes.append(self._known[service.key])
                else:
                    routes += [each for each in last.models if each.model == "/".join(service.key)]
        return routes


def _only_routes_differ(gateway: InferenceGateway, last: RouteTable, table: RouteTable) -> bool:
    """Routes change all day, and a gateway that was ready stays so meanwhile."""
    ready = gateway.status.condition("Ready")
    was_ready = ready is not None and ready.holds and ready.observed_generation == gateway.generation
    return was_ready and (last.callers, last.certificates) == (table.callers, table.certificates)
