"""An index of which ModelServices select which ModelEndpoints, so that no controller compares every pair."""

from collections import defaultdict

from earmark.api import labels
from earmark.api.base import Selector
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_service import ModelService
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key


def _index_label(selector: Selector) -> tuple[str, str]:
    """Return one label that the selector requires, under which it is indexed."""
    return min(selector.match_labels.items())


class Selections:
    """The index from services to endpoints and back, kept current from the store's events."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._services: dict[tuple[str, str, str], set[Key]] = defaultdict(set)
        """By namespace, label name and label value."""
        store.on([ModelService], self._service_changed)

    def _service_changed(self, service: Stored) -> None:
        if not isinstance(service, ModelService):
            return
        is_current = self._store.stored(ModelService, service.key) is service
        for entry in service.spec.endpoints:
            index_key = service.namespace, *_index_label(entry.selector)
            if is_current:
                self._services[index_key].add(service.key)
            else:
                self._services[index_key].discard(service.key)
                if not self._services[index_key]:
                    del self._services[index_key]

    def services_of(self, endpoint: Stored) -> set[Key]:
        """Return the keys of the services that select an endpoint, and perhaps of some that do not."""
        services: set[Key] = set()
        for name, value in endpoint.labels.items():
            services.update(self._services.get((endpoint.namespace, name, value), ()))
        return services

    def selecting(self, endpoint: Stored) -> list[ModelService]:
        """Return the services that send requests to an endpoint, or to a replica, which has the same labels."""
        services = filter(None, (self._store.get(ModelService, key) for key in self.services_of(endpoint)))
        return [service for service in services if service.entry_index(endpoint.labels) is not None]

    def endpoints_of(self, service: ModelService) -> list[Stored]:
        """Return the endpoints that a service selects, each once."""
        by_name = {
            endpoint.name: endpoint
            for entry in service.spec.endpoints
            for endpoint in self._store.labelled(ModelEndpoint, *_index_label(entry.selector))
            if endpoint.namespace == service.namespace and entry.selector.matches(endpoint.labels)
        }
        return list(by_name.values())

    def deployments_of(self, service: ModelService) -> dict[int, list[ModelDeployment]]:
        """Return, by the index of a service's entry, the deployments whose first replica would get its requests.

        They need not have any replica now.
        """
        selectors = [entry.selector.match_labels for entry in service.spec.endpoints]
        if all(labels.DEPLOYMENT in selector for selector in selectors):
            names = sorted({selector[labels.DEPLOYMENT] for selector in selectors})
            candidates = [self._store.get(ModelDeployment, (service.namespace, name)) for name in names]
        else:
            candidates = [found for found in self._store.all(ModelDeployment) if found.namespace == service.namespace]
        by_entry: dict[int, list[ModelDeployment]] = {}
        for deployment in (found for found in candidates if found and not found.deleting):
            indexes = {service.entry_index(possible) for possible in self._possible_labels(deployment, selectors)}
            for index in sorted(index for index in indexes if index is not None):
                by_entry.setdefault(index, []).append(deployment)
        return by_entry

    def _possible_labels(self, deployment: ModelDeployment, selectors: list[dict[str, str]]) -> list[dict[str, str]]:
        """Return the labels of a deployment's first replica on each cluster, or just once if no selector cares."""
        anywhere, cluster_selector = (
            deployment.replica_labels("", {}, 0),
            deployment.spec.template.spec.cluster_selector,
        )
        if all(key in anywhere and key != labels.CLUSTER for selector in selectors for key in selector):
            return [anywhere]
        required = cluster_selector.match_labels if cluster_selector else {}
        return [
            deployment.replica_labels(cluster.name, cluster.spec.placement.metadata.labels, 0)
            for cluster in self._store.all(InferenceCluster)
            if required.items() <= cluster.labels.items()
        ]
