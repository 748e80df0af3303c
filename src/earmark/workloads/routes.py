"""How a request reaches a replica: its endpoint, and the routes of the services that select it."""

from collections.abc import Iterable, Mapping

from earmark.api.base import Json
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_replica import ModelReplica
from earmark.api.model_service import ModelService, milliseconds
from earmark.api.route_table import Backend, Entry, ModelRoute, split_address
from earmark.workloads.engines import served_model


def prefix_of(replica: Stored) -> str:
    return f"/{replica.namespace}/{replica.name}/v1"


def backend_of(replica: Stored, edge_address: str) -> Backend:
    host, port = split_address(edge_address)
    return Backend(host=host, port=port, prefix=prefix_of(replica), model=served_model(replica))


def endpoint_of(replica: ModelReplica, cluster: InferenceCluster) -> Json:
    address = (cluster.status.gateway and cluster.status.gateway.address) or ""
    backend = backend_of(replica, address)
    metadata = {"name": replica.name, "namespace": replica.namespace, "labels": replica.labels}
    return {
        "apiVersion": ModelEndpoint.names.api_version,
        "kind": "ModelEndpoint",
        "metadata": metadata | {"ownerReferences": [replica.as_owner()]},
        "spec": {
            "origin": f"http://{address}",
            "api": {"schema": "OpenAI", "prefix": backend.prefix},
            "model": backend.model,
        },
    }


def model_route(service: ModelService, backends: Iterable[tuple[ModelEndpoint, Backend]]) -> ModelRoute:
    """An endpoint that several entries match counts for the first only."""
    matched: dict[int, list[Backend]] = {}
    for endpoint, backend in sorted(backends, key=lambda each: each[0].name):
        for index, entry in enumerate(service.spec.endpoints):
            if entry.selector.matches(endpoint.metadata.labels):
                matched.setdefault(index, []).append(backend)
                break
    created = service.metadata.creation_timestamp
    return ModelRoute(
        model=service.model,
        created=int(created.timestamp()) if created else 0,
        request_timeout_ms=milliseconds(service.spec.timeouts.request),
        idle_timeout_ms=milliseconds(service.spec.timeouts.idle),
        entries=_entries(service, matched),
    )


def _entries(service: ModelService, matched: Mapping[int, list[Backend]]) -> list[Entry]:
    return [
        Entry(weight=entry.weight, priority=entry.priority, backends=matched[index])
        for index, entry in enumerate(service.spec.endpoints)
        if index in matched
    ]
