"""Which ModelServices select which ModelEndpoints, without comparing every pair."""

from collections import defaultdict

from earmark.api.base import Selector
from earmark.api.kinds import Stored
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_service import ModelService
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key


def _label(selector: Selector) -> tuple[str, str]:
    """One that it needs, by which it is looked up."""
    return min(selector.match_labels.items())


class Selections:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._services: dict[tuple[str, str, str], set[Key]] = defaultdict(set)
        store.on([ModelService], self._changed)

    def _changed(self, service: Stored) -> None:
        is_current = self._store.stored(ModelService, service.key) is service
        for entry in service.spec.endpoints if isinstance(service, ModelService) else ():
            keys = self._services[place := (service.namespace, *_label(entry.selector))]
            (keys.add if is_current else keys.discard)(service.key)
            if not keys:
                del self._services[place]

    def services_of(self, endpoint: Stored) -> set[Key]:
        """Some of them may not select it."""
        return {key for each in endpoint.labels.items() for key in self._services.get((endpoint.namespace, *each), ())}

    def endpoints_of(self, service: ModelService) -> list[Stored]:
        found = {
            each.name: each
            for entry in service.spec.endpoints
            for each in self._store.labelled(ModelEndpoint, *_label(entry.selector))
            if each.namespace == service.namespace and entry.selector.matches(each.labels)
        }
        return list(found.values())
