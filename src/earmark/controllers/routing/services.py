"""Reconciles the status of ModelServices. Their routes are written by the gateways' controller."""

from collections.abc import Iterable

from earmark.api import labels
from earmark.api.base import Condition, Json
from earmark.api.core import labels_of, routes_served
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import only
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_service import ModelService
from earmark.api.reasons import ConditionReason, Problem
from earmark.controllers.routing.autoscaled_services import autoscaled_entries, on_autoscaled_entries
from earmark.controllers.runtime.conditions import met, unmet, with_ready
from earmark.controllers.runtime.connections import Connections
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.latest import Latest
from earmark.controllers.runtime.selections import Selections
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key

_UNREACHABLE_POLL_SECONDS = 10.0


class Services(Controller):
    """The controller that reports whether a request that names a ModelService would be answered."""

    name = "Services"

    def __init__(
        self,
        store: Store,
        connections: Connections,
        selections: Selections,
        latest_left_out: Latest[list[tuple[str, Key]]],
    ) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.selections = selections
        self._loaded_routes: dict[str, frozenset[str]] = {}
        """By cluster: the routes that its gateway last served."""
        self._left_out: set[tuple[str, Key]] = set(latest_left_out.value or ())
        """Each gateway's name with each service that is past its namespace's share of it."""
        latest_left_out.subscribe(self._left_out_changed)
        store.on([ModelService], lambda service: self.queue.add(service.key))
        store.on([ModelEndpoint], lambda endpoint: self._enqueue(selections.services_of(endpoint)))
        store.on([InferenceGateway], lambda _: self._enqueue(service.key for service in store.everything(ModelService)))
        on_autoscaled_entries(store, self._enqueue)
        connections.on([apis.PODS], self._pod_changed)

    def _enqueue(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self.queue.add(key)

    def _left_out_changed(self, left_out: list[tuple[str, Key]]) -> None:
        before, self._left_out = self._left_out, set(left_out)
        self._enqueue(key for _, key in before ^ self._left_out)

    def _pod_changed(self, cluster: str, pod: Json) -> None:
        if labels_of(pod).get(labels.PROXY) != "gateway":
            return
        before = self._loaded_routes.pop(cluster, frozenset())
        if connection := self.connections.get(cluster):
            self._loaded_routes[cluster] = connection.routes("gateway")
            affected = before ^ self._loaded_routes[cluster]
        else:
            affected = before | routes_served(pod)
        for route in affected:
            namespace, _, name = route.partition("/")
            self.queue.add((namespace, name))

    def worker_pool(self, key: Key) -> None:
        return None

    async def reconcile(self, key: Key) -> float | None:
        if (service := self.store.get(ModelService, key)) is None:
            return None
        gateways = [gateway for gateway in self.store.all(InferenceGateway) if gateway.selects(service.labels)]
        listening = [gateway for gateway in gateways if gateway.status.address]
        connections = [self.connections.get(gateway.spec.cluster_name) for gateway in listening]
        carrying = sum(service.model in connection.routes("gateway") for connection in connections if connection)
        endpoints = only(ModelEndpoint, self.selections.endpoints_of(service))
        usable = [endpoint for endpoint in endpoints if endpoint.status.holds("Ready")]
        matched = {index for endpoint in usable if (index := service.entry_index(endpoint.labels)) is not None}
        autoscaled = autoscaled_entries(self.selections, service)
        problem = (
            _gateway_problem(gateways, listening)
            or self._share_problem(service, gateways)
            or _route_problem(usable, matched | autoscaled, carrying, len(listening))
        )
        if problem:
            routing = with_ready(unmet("RoutingReady", *problem))
        elif matched:
            routing = with_ready(met("RoutingReady", "RoutesAccepted"))
        else:
            message = "no replica is serving, so gateways hold its requests until autoscaling has started one"
            routing = [met(type, "HoldingRequests", message) for type in ("RoutingReady", "Ready")]
        fields = {"model": service.model, "routes": {"total": len(gateways), "ready": carrying}}
        await self.store.report(service, [*routing, _entries_matched(service, usable, matched | autoscaled)], fields)
        return None if all(connections) else _UNREACHABLE_POLL_SECONDS

    def _share_problem(self, service: ModelService, gateways: list[InferenceGateway]) -> Problem | None:
        for gateway in gateways:
            if (gateway.name, service.key) in self._left_out:
                message = (
                    f"this namespace's older services fill its share of InferenceGateway {gateway.name}; "
                    "delete some, have them select fewer endpoints, or ask for more memory for the gateway"
                )
                return Problem(ConditionReason.ROUTE_SHARE_EXCEEDED, message)
        return None


def _route_problem(usable: list[ModelEndpoint], matched: set[int], carrying: int, listening: int) -> Problem | None:
    """Return why requests would fail. `matched` has the entries that have a backend, or would have one started."""
    if not usable and not matched:
        return Problem(ConditionReason.WAITING_FOR_ROUTES, "no usable ModelEndpoint matches its selectors")
    if not matched:
        return Problem(ConditionReason.ZERO_WEIGHT, "every entry that matches a usable ModelEndpoint has weight 0")
    if carrying < listening:
        message = f"{carrying} of {listening} gateways carry its route and reach a backend"
        return Problem(ConditionReason.WAITING_FOR_ROUTES, message)
    return None


def _entries_matched(service: ModelService, usable: list[ModelEndpoint], matched: set[int]) -> Condition:
    """Return `EntriesMatched`, which names each entry that should get requests and has nowhere to send them."""
    problems = []
    for index, entry in enumerate(service.spec.endpoints):
        if entry.weight and index not in matched:
            selector = ",".join(f"{name}={value}" for name, value in entry.selector.match_labels.items())
            is_shadowed = any(entry.selector.matches(endpoint.labels) for endpoint in usable)
            cause = "matches only endpoints of earlier entries" if is_shadowed else "matches no usable ModelEndpoint"
            problems.append(f"spec.endpoints[{index}] gets no request: {selector} {cause}")
    if problems:
        return unmet("EntriesMatched", ConditionReason.NO_MATCHING_ENDPOINT, "; ".join(problems))
    return met("EntriesMatched", "Matched")


def _gateway_problem(gateways: list[InferenceGateway], listening: list[InferenceGateway]) -> Problem | None:
    if not gateways:
        return Problem(ConditionReason.NO_GATEWAY_SERVES_THIS_SERVICE, "no InferenceGateway selects it")
    if not listening:
        return Problem(ConditionReason.WAITING_FOR_GATEWAYS, "no gateway that selects it has an address")
    for gateway in listening:
        if any(condition.reason == ConditionReason.SECRETS_MISSING for condition in gateway.status.conditions):
            message = f"InferenceGateway {gateway.name} lacks its keys or certificates"
            return Problem(ConditionReason.WAITING_FOR_GATEWAYS, message)
    return None
