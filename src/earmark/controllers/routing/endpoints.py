"""ModelEndpoints: which of them can be routed to."""

import re

from earmark.api import labels
from earmark.api.base import Condition, condition
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import Stored, Unreadable, is_owned_by
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_replica import ModelReplica
from earmark.api.model_service import ModelService
from earmark.api.origins import split_origin, why_forbidden
from earmark.api.route_table import Backend, Outside, split_address
from earmark.controllers.runtime.conditions import with_ready
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.selections import Selections
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key, key_of
from earmark.workloads.routes import as_key, backend_of


def _unusable(reason: str, message: str) -> Condition:
    return condition("EndpointReady", False, reason, message)


def edge_address(cluster: Stored | None) -> str | None:
    if isinstance(cluster, Unreadable):  # Even so, it keeps its traffic.
        return str(cluster.document.get("status", {}).get("gateway", {}).get("address", "")) or None
    return cluster.status.gateway.address if isinstance(cluster, InferenceCluster) and cluster.status.gateway else None


def _backend(store: Store, endpoint: Stored, is_local: bool) -> Backend | Condition:
    """A replica's comes from the replica and its cluster, since the endpoint's own spec is a team's to edit."""
    replica = store.stored(ModelReplica, endpoint.key)
    if endpoint.deleting:
        return _unusable("Deleting", "")
    if replica and is_owned_by(endpoint, replica):
        address = edge_address(store.stored(InferenceCluster, replica.labels.get(labels.CLUSTER, "")))
        return backend_of(replica, address) if address else _unusable("WaitingForCluster", "its edge has no address")
    return _outside(store, endpoint, is_local) if isinstance(endpoint, ModelEndpoint) else _unusable("Invalid", "")


def _outside(store: Store, endpoint: ModelEndpoint, is_local: bool) -> Backend | Condition:
    spec, key = endpoint.spec, None
    try:
        tls, host, port = split_origin(spec.origin)
    except ValueError:
        return _unusable("InvalidURL", "spec.origin is not a host with a port from 1 to 65535")
    if not re.fullmatch(r"(/(?!\.\.?(/|$))[-\w.~%:@+=,]*)+", spec.api.prefix, re.ASCII):
        return _unusable("InvalidURL", "spec.api.prefix must be a plain path, such as /openai/v1")
    ours = [edge_address(each) for each in store.everything(InferenceCluster)]
    ours += [each.status.address for each in store.all(InferenceGateway)]
    if what := why_forbidden(host, port, [split_address(each) for each in ours if each], allows_loopback=is_local):
        return _unusable("ForbiddenOrigin", f"spec.origin points at {what}")
    if spec.credential and spec.credential.api_key:
        named = spec.credential.api_key.secret_ref
        if (key := as_key((store.secret(endpoint.namespace, named.name) or {}).get(named.key, ""))) is None:
            return _unusable("CredentialMissing", f"Secret {named.name} in this namespace has no usable {named.key}")
    outside = Outside(api_schema=spec.api.api_schema, prefix=spec.api.prefix, tls=tls, key=key)
    return Backend(name=endpoint.name, host=host, port=port, model=spec.model or "", outside=outside)


def backends_of(
    store: Store, selections: Selections, service: ModelService, is_local: bool
) -> list[tuple[Stored, Backend]]:
    found = ((each, _backend(store, each, is_local)) for each in selections.endpoints_of(service))
    return [(endpoint, backend) for endpoint, backend in found if isinstance(backend, Backend)]


class Endpoints(Controller):
    name = "Endpoints"

    def __init__(self, store: Store, is_local: bool) -> None:
        super().__init__()
        self.store = store
        self.is_local = is_local
        self._outside: set[Key] = set()
        self.store.on([ModelEndpoint, ModelReplica], lambda each: self.queue.add(each.key))
        self.store.on([InferenceCluster, InferenceGateway], lambda _: self._add_outside())
        self.store.secrets.on_object(lambda each: self._add_outside(key_of(each)[0]))

    def _add_outside(self, namespace: str | None = None) -> None:
        for each in self._outside:
            if namespace in (None, each[0]):
                self.queue.add(each)

    def worker_pool(self, key: Key) -> None:
        return None

    async def reconcile(self, key: Key) -> None:
        self._outside.discard(key)
        if (endpoint := self.store.get(ModelEndpoint, key)) is None:
            return
        found = _backend(self.store, endpoint, self.is_local)
        if isinstance(found, Condition) or found.outside:
            self._outside.add(key)
        usable = found if isinstance(found, Condition) else condition("EndpointReady", True, "EndpointUsable")
        await self.store.report(endpoint, with_ready(usable))
