"""Works out every deployment's load from the gateways' reports."""

from collections.abc import Iterator
from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import labels_of
from earmark.api.gateway_load import LOADS, LoadReport
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import Stored, Unreadable, is_endpoint_of_replica, kind_of
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_service import ModelService
from earmark.api.reasons import ConditionReason
from earmark.autoscaling.load import UNROUTED_MINUTES, Availability, Entry, Load, requests_by_deployment
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.connections import Connections
from earmark.controllers.runtime.controller import FLEET_KEY, Controller
from earmark.controllers.runtime.latest import Latest, Output
from earmark.controllers.runtime.selections import Selections
from earmark.controllers.runtime.store import Store
from earmark.controllers.scaling.reports import ReportReader
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.planner.plan import Plan

_BATCH_SECONDS = 0.05
_RECHECK_SECONDS = 5.0
"""No event says that a report has gone stale, or that a cluster cannot be reached."""
_REST_PER_SECOND_OF_WORK, _LONGEST_REST_SECONDS = 20, 1.0


class _Routes(NamedTuple):
    """What the specs say about where requests go."""

    entries: dict[str, list[Entry]]
    """By a service's NAMESPACE/NAME."""
    behind: dict[str, set[Key]]
    """By gateway: the deployments that its services lead to."""


class Loads(Controller):
    """The controller that publishes the load of every deployment, autoscaled or not. It writes nothing."""

    name = "Loads"

    def __init__(
        self,
        store: Store,
        connections: Connections,
        selections: Selections,
        clock: Clock,
        latest_plan: Latest[Plan],
        latest_loads: Output[dict[Key, Load]],
    ) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.selections = selections
        self.clock = clock
        self.latest_plan = latest_plan
        self.latest_loads = latest_loads
        self._readers: dict[str, ReportReader] = {}
        """By cluster."""
        self._specs: dict[tuple[type, Key], object] = {}
        self._entries: dict[str, dict[str, list[Entry]]] = {}
        """By namespace and service, until something in that namespace changes."""
        self._routes: _Routes | None = None
        self._unrouted_since: dict[str, float] = {}
        """By a deployment's uid."""
        self._rest_seconds = 0.0
        store.on([ModelDeployment, ModelService, InferenceGateway, InferenceCluster], self._changed)
        store.on([ModelEndpoint], self._endpoint_changed)
        connections.on([apis.CONFIG_MAPS, apis.PODS], self._workload_changed)

    def _enqueue(self) -> None:
        self.queue.add_after(FLEET_KEY, _BATCH_SECONDS + self._rest_seconds)

    def _changed(self, stored: Stored) -> None:
        identity = kind_of(stored), stored.key
        before = self._specs.pop(identity, None)
        if current := self.store.stored(*identity):
            self._specs[identity] = current.uid, current.deleting, current.labels, vars(current).get("spec")
        if before != self._specs.get(identity):
            self._forget_routes(stored.namespace)

    def _endpoint_changed(self, endpoint: Stored) -> None:
        if not is_endpoint_of_replica(endpoint):
            self._forget_routes(endpoint.namespace)

    def _forget_routes(self, namespace: str) -> None:
        self._routes = None
        if namespace:
            self._entries.pop(namespace, None)
        else:
            self._entries.clear()
        self._enqueue()

    def _workload_changed(self, _: str, document: Json) -> None:
        if key_of(document) == LOADS or labels_of(document).get(labels.PROXY) == "gateway":
            self._enqueue()

    async def reconcile(self, key: Key) -> float:
        started, deployments = self.clock.monotonic(), self.store.all(ModelDeployment)
        routes = self._routes = self._routes or self._find_routes()
        autoscaled = {deployment.key for deployment in deployments if deployment.spec.autoscaling}
        reports, routed, unknown = self._read_gateways(routes, autoscaled)
        reported = (pair for report in reports for pair in report.services.items())
        requests = requests_by_deployment(reported, routes.entries, self._availability(deployments, autoscaled))
        unreadable = dict(self._unreadable())
        unrouted_before, self._unrouted_since, loads = self._unrouted_since, {}, {}
        for deployment in deployments:
            invalid = unreadable.get("") or unreadable.get(deployment.namespace)
            why_unknown, is_routed = invalid or unknown.get(deployment.key), bool(invalid) or deployment.key in routed
            if not is_routed:
                # A service or a gateway that is deleted is often about to be applied again.
                since = self._unrouted_since[deployment.uid] = unrouted_before.get(deployment.uid, started)
                why_unknown = "nothing leads to it" if started - since < 60 * UNROUTED_MINUTES else None
            loads[deployment.key] = Load(requests.get(deployment.key, 0), why_unknown, is_routed)
        self.latest_loads.publish(loads)
        self._rest_seconds = min(_REST_PER_SECOND_OF_WORK * (self.clock.monotonic() - started), _LONGEST_REST_SECONDS)
        return _RECHECK_SECONDS

    def _find_routes(self) -> _Routes:
        gateways = self.store.all(InferenceGateway)
        routes = _Routes({}, {gateway.name: set() for gateway in gateways})
        for service in self.store.all(ModelService):
            of_namespace = self._entries.setdefault(service.namespace, {})
            if service.name not in of_namespace:
                of_namespace[service.name] = self._entries_of(service)
            entries = routes.entries[service.model] = of_namespace[service.name]
            for gateway in gateways:
                if gateway.selects(service.labels):
                    routes.behind[gateway.name].update(key for entry in entries for key in entry.deployments)
        return routes

    def _entries_of(self, service: ModelService) -> list[Entry]:
        deployments = self.selections.deployments_of(service)
        outside = [
            service.entry_index(endpoint.labels)
            for endpoint in self.selections.endpoints_of(service)
            if isinstance(endpoint, ModelEndpoint) and endpoint.status.holds("Ready")
            if not is_endpoint_of_replica(endpoint)
        ]
        return [
            Entry(
                entry.priority, entry.weight, tuple(one.key for one in deployments.get(index, ())), outside.count(index)
            )
            for index, entry in enumerate(service.spec.endpoints)
            if entry.weight
        ]

    def _read_gateways(
        self, routes: _Routes, autoscaled: set[Key]
    ) -> tuple[list[LoadReport], set[Key], dict[Key, str]]:
        """Return the reports, the deployments that a gateway leads to, and why the load of some is incomplete."""
        reports: dict[str, list[LoadReport]] = {}
        routed: set[Key] = set()
        unknown: dict[Key, str] = {}
        readers, self._readers = self._readers, {}
        for gateway in sorted(filter(self._is_hosted, self.store.all(InferenceGateway)), key=lambda one: one.name):
            cluster, behind = gateway.spec.cluster_name, routes.behind[gateway.name]
            missing: str | None = f"is on cluster {cluster}, which cannot be reached"
            if connection := self.connections.get(cluster):
                reader = self._readers[cluster] = readers.setdefault(cluster, ReportReader(self.clock))
                reading = reader.read(connection, are_renewed=not behind.isdisjoint(autoscaled))
                if not (reading.has_pods or gateway.status.address):
                    continue
                reports[cluster], missing = reading.reports, reading.missing
            routed |= behind
            if missing:
                unknown = dict.fromkeys(behind, f"InferenceGateway {gateway.name} {missing}") | unknown
        return [report for of_cluster in reports.values() for report in of_cluster], routed, unknown

    def _is_hosted(self, gateway: InferenceGateway) -> bool:
        """Return whether a gateway may have pods. One that can never start must not hold every count for good."""
        ready = gateway.status.condition("Ready")
        is_refused = ready is not None and ready.reason == ConditionReason.CLUSTER_ALREADY_HAS_GATEWAY
        return not is_refused and self.store.stored(InferenceCluster, gateway.spec.cluster_name) is not None

    def _unreadable(self) -> Iterator[tuple[str, str]]:
        """Yield the namespace, if any, of each object that may lead anywhere in it, and the words for that."""
        for stored in self.store.everything(InferenceGateway, ModelService):
            if isinstance(stored, Unreadable):
                yield stored.namespace, f"{stored.kind.__name__} {stored.name} is invalid, and may lead to it"

    def _availability(self, deployments: list[ModelDeployment], autoscaled: set[Key]) -> Availability:
        serving = {one.key for one in deployments if one.status.replicas and one.status.replicas.ready}
        stuck = set()
        if plan := self.latest_plan.value:
            for key in autoscaled - serving:
                planned = plan.deployments.get(key)
                if planned and planned.demand.replicas and (not planned.kept or planned.is_held_by_backoff):
                    stuck.add(key)
        return Availability(serving, autoscaled - stuck, stuck)
