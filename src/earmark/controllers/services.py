"""A ModelService's status: whether a request that names it would be answered."""

from earmark.api import labels
from earmark.api.base import Json, condition
from earmark.api.core import labels_of
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_service import ModelService
from earmark.controllers.context import Loop, with_ready
from earmark.kube import apis
from earmark.kube.apis import Key


def _refuses_all(gateway: InferenceGateway) -> bool:
    return any(each.reason == "SecretsMissing" for each in gateway.status.conditions)


class Services(Loop):
    def watch(self) -> None:
        self.store.on([ModelService], lambda each: self.queue.add(each.key))
        self.store.on([ModelEndpoint], lambda each: self._add_all(each.namespace))
        self.store.on([InferenceGateway], lambda _: self._add_all())
        self.connections.on([apis.PODS], self._pod_changed)

    def _add_all(self, namespace: str | None = None) -> None:
        for each in self.store.everything(ModelService):
            if namespace in (None, each.namespace):
                self.queue.add(each.key)

    def _pod_changed(self, _: str, pod: Json) -> None:
        if labels_of(pod).get(labels.PROXY) == "gateway":
            self._add_all()

    def _carries(self, gateway: InferenceGateway, service: ModelService) -> bool:
        connection = self.connections.get(gateway.spec.cluster_name)
        return connection is not None and connection.serves("gateway", service.model)

    def lane(self, key: Key) -> None:
        return None

    async def reconcile(self, key: Key) -> None:
        if (service := self.store.get(ModelService, key)) is None:
            return
        selecting = [each for each in self.store.all(InferenceGateway) if each.selects(service.labels)]
        listening = [each for each in selecting if each.status.address]
        carrying = sum(self._carries(each, service) for each in listening)
        resolved = any(
            entry.selector.matches(each.labels)
            for each in self.store.all(ModelEndpoint)
            if each.namespace == service.namespace and each.status.holds("Ready")
            for entry in service.spec.endpoints
        )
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
