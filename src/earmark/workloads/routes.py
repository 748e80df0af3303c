"""How a request reaches a backend: its endpoint, and the routes of the services that select it."""

import re
from collections.abc import Iterable, Mapping

from earmark.api.base import Json
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_replica import ModelReplica
from earmark.api.model_service import ModelService, milliseconds
from earmark.api.route_table import Backend, Entry, ModelRoute, split_address
from earmark.workloads.engine_pod import served_model


def backend_of(replica: Stored, edge_address: str) -> Backend:
    host, port = split_address(edge_address)
    return Backend(name=replica.name, host=host, port=port, model=served_model(replica))


def endpoint_of(replica: ModelReplica, cluster: InferenceCluster) -> Json:
    address = (cluster.status.gateway and cluster.status.gateway.address) or ""
    metadata = {"name": replica.name, "namespace": replica.namespace, "labels": replica.labels}
    return {
        "apiVersion": ModelEndpoint.names.api_version,
        "kind": "ModelEndpoint",
        "metadata": metadata | {"ownerReferences": [replica.as_owner()]},
        "spec": {
            "origin": "https://{}:{}".format(*_bracketed(*split_address(address))),
            "api": {"schema": "OpenAI", "prefix": "/v1"},
            "model": served_model(replica),
        },
    }


def _bracketed(host: str, port: int) -> tuple[str, int]:
    return f"[{host}]" if ":" in host else host, port


def as_key(text: str) -> str | None:
    """None for what could not be sent in a header. A final newline is a slip of the shell's."""
    return text.strip() if re.fullmatch(r"[!-~]{1,4096}", text.strip()) else None


def callers_in(secrets: Iterable[Mapping[str, str]]) -> tuple[dict[str, str], list[str]]:
    """Each caller by key, and the callers whose key cannot be used: it is malformed, or another has it too."""
    by_key: dict[str | None, set[str]] = {}
    for secret in secrets:
        for name, text in secret.items():
            by_key.setdefault(as_key(text), set()).add(name)
    callers = {key: min(names) for key, names in by_key.items() if key and len(names) == 1}
    return callers, sorted(name for key, names in by_key.items() if key not in callers for name in names)


def model_route(service: ModelService, backends: Iterable[tuple[Stored, Backend]]) -> ModelRoute:
    """An endpoint that several entries match counts for the first only."""
    matched: dict[int, list[Backend]] = {}
    for endpoint, backend in sorted(backends, key=lambda each: each[0].name):
        for index, entry in enumerate(service.spec.endpoints):
            if entry.selector.matches(endpoint.labels):
                matched.setdefault(index, []).append(
                    backend if backend.model else backend.model_copy(update={"model": service.model})
                )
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
