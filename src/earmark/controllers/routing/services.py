"""A ModelService's status: whether a request that names it would be answered."""

from collections.abc import Iterable

from earmark.api import labels
from earmark.api.base import Json, condition
from earmark.api.core import labels_of, routes_served
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import only
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_service import ModelService
from earmark.controllers.runtime.conditions import with_ready
from earmark.controllers.runtime.connections import Connections
from earmark.controllers.runtime.controller import RECHECK_SECONDS, Controller
from earmark.controllers.runtime.selections import Selections
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key


def _refuses_all(gateway: InferenceGateway) -> bool:
    return any(each.reason == "SecretsMissing" for each in gateway.status.conditions)


class Services(Controller):
    name = "Services"

    def __init__(self, store: Store, connections: Connections, selections: Selections) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.selections = selections
        self.store.on([ModelService], lambda each: self.queue.add(each.key))
        self._served: dict[str, frozenset[str]] = {}
        """By cluster."""
        self.store.on([ModelEndpoint], lambda each: self._add(self.selections.services_of(each)))
        self.store.on([InferenceGateway], lambda _: self._add(each.key for each in self.store.everything(ModelService)))
        self.connections.on([apis.PODS], self._pod_changed)

    def _add(self, keys: Iterable[Key]) -> None:
        for each in keys:
            self.queue.add(each)

    def _pod_changed(self, cluster: str, pod: Json) -> None:
        if labels_of(pod).get(labels.PROXY) == "gateway":
            connection, before = self.connections.get(cluster), self._served.get(cluster, frozenset())
            self._served[cluster] = connection.routes("gateway") if connection else frozenset()
            changed = before ^ self._served[cluster] if connection else before | routes_served(pod)
            self._add(each.partition("/")[::2] for each in changed)

    def _carries(self, gateway: InferenceGateway, service: ModelService) -> bool:
        connection = self.connections.get(gateway.spec.cluster_name)
        return connection is not None and service.model in connection.routes("gateway")

    def worker_pool(self, key: Key) -> None:
        return None

    async def reconcile(self, key: Key) -> float | None:
        if (service := self.store.get(ModelService, key)) is None:
            return None
        selecting = [each for each in self.store.all(InferenceGateway) if each.selects(service.labels)]
        listening = [each for each in selecting if each.status.address]
        carrying = sum(self._carries(each, service) for each in listening)
        endpoints = self.selections.endpoints_of(service)
        resolved = any(each.status.holds("Ready") for each in only(ModelEndpoint, endpoints))
        if not selecting:
            reason, message = "NoGatewayServesThisService", "no InferenceGateway selects it"
        elif not listening:
            reason, message = "WaitingForGateways", "no gateway that selects it has an address"
        elif barred := next((each for each in listening if _refuses_all(each)), None):
            reason, message = "WaitingForGateways", f"InferenceGateway {barred.name} lacks its keys or certificates"
        elif not resolved:
            reason, message = "WaitingForRoutes", "no usable ModelEndpoint matches its selectors"
        elif carrying < len(listening):
            reason, message = (
                "WaitingForRoutes",
                f"{carrying} of {len(listening)} gateways carry its route and reach a backend",
            )
        else:
            reason, message = "RoutesAccepted", ""
        fields = {"model": service.model, "routes": {"total": len(selecting), "ready": carrying}}
        await self.store.report(service, with_ready(condition("RoutingReady", not message, reason, message)), fields)
        return RECHECK_SECONDS * 5 if not all(self.connections.get(e.spec.cluster_name) for e in listening) else None
