"""How a request reaches a backend: its endpoint, and the routes of the services that select it."""

import re
from collections.abc import Iterable, Mapping

from earmark.api.base import Json
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_replica import ModelReplica
from earmark.api.model_service import DEFAULT_MAX_HELD_REQUESTS, ModelService, milliseconds
from earmark.api.route_table import Backend, Entry, ModelRoute, split_address
from earmark.workloads.engine_pod import served_model


def backend_of(replica: Stored, edge_address: str) -> Backend:
    """Return the backend by which a gateway reaches the replica through its cluster's edge."""
    host, port = split_address(edge_address)
    return Backend(name=replica.name, host=host, port=port, model=served_model(replica))


def endpoint_of(replica: ModelReplica, cluster: InferenceCluster) -> Json:
    """Return the replica's ModelEndpoint."""
    address = (cluster.status.gateway and cluster.status.gateway.address) or ""
    host, port = split_address(address)
    metadata = {"name": replica.name, "namespace": replica.namespace, "labels": replica.labels}
    return {
        "apiVersion": ModelEndpoint.names.api_version,
        "kind": "ModelEndpoint",
        "metadata": metadata | {"ownerReferences": [replica.as_owner()]},
        "spec": {
            "origin": f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
            "api": {"schema": "OpenAI", "prefix": "/v1"},
            "model": served_model(replica),
        },
    }


def as_key(text: str) -> str | None:
    """Return the text as an API key, or None if it could not be sent in a header.

    Space around it is dropped, because a shell easily adds a final newline.
    """
    key = text.strip()
    return key if re.fullmatch(r"[!-~]{1,4096}", key) else None


def callers_in(secrets: Iterable[Mapping[str, str]]) -> tuple[dict[str, str], list[str]]:
    """Return each caller's name by its key, and the callers whose key is malformed or shared with another."""
    by_key: dict[str | None, set[str]] = {}
    for secret in secrets:
        for name, text in secret.items():
            by_key.setdefault(as_key(text), set()).add(name)
    callers = {key: min(names) for key, names in by_key.items() if key and len(names) == 1}
    refused = sorted(name for key, names in by_key.items() if key not in callers for name in names)
    return callers, refused


def model_route(
    service: ModelService, backends: Iterable[tuple[Stored, Backend]], *, is_autoscaled: bool = False
) -> ModelRoute:
    """Return the service's route over the endpoints. One that several entries match counts for the first only."""
    matched: dict[int, list[Backend]] = {}
    for endpoint, backend in sorted(backends, key=lambda pair: pair[0].name):
        if (index := service.entry_index(endpoint.labels)) is not None:
            model = service.spec.endpoints[index].adapter or backend.model or service.model
            renamed = {"model": model, "deployment": backend.deployment_name or None}
            matched.setdefault(index, []).append(
                backend if model == backend.model else backend.model_copy(update=renamed)
            )
    created = service.metadata.creation_timestamp
    return ModelRoute(
        model=service.model,
        created=int(created.timestamp()) if created else 0,
        request_timeout_ms=milliseconds(service.spec.timeouts.request),
        idle_timeout_ms=milliseconds(service.spec.timeouts.idle),
        entries=_entries(service, matched),
        paths=service.spec.paths or [],
        include_usage=service.spec.include_usage is not False,
        max_held=(service.spec.max_held_requests or DEFAULT_MAX_HELD_REQUESTS) if is_autoscaled else 0,
    )


def _entries(service: ModelService, matched: Mapping[int, list[Backend]]) -> list[Entry]:
    return [
        Entry(weight=entry.weight, priority=entry.priority, backends=matched[index])
        for index, entry in enumerate(service.spec.endpoints)
        if index in matched
    ]
