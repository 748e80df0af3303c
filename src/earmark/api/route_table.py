"""What the controller tells a gateway or an edge, through a ConfigMap in that proxy's own cluster."""

from typing import Literal

from earmark.api.base import Observed

ProxyRole = Literal["gateway", "edge"]
TABLE_KEY = "routes.json"


def proxy_name(role: ProxyRole) -> str:
    """The name of a proxy's Deployment, Service and ConfigMap."""
    return f"earmark-{role}"


class Backend(Observed):
    host: str
    port: int
    prefix: str
    """Replaces `/v1` in the caller's path."""
    model: str
    """Replaces the caller's `model`."""


class Entry(Observed):
    weight: int = 1
    priority: int = 0
    backends: list[Backend]


class ModelRoute(Observed):
    """At a gateway: requests whose body names this model."""

    model: str
    created: int = 0
    request_timeout_ms: int = 300_000
    idle_timeout_ms: int = 60_000
    entries: list[Entry] = []


class ReplicaRoute(Observed):
    """At an edge: requests under `/<namespace>/<name>/`, which go to the replica's ready pods."""

    namespace: str
    name: str
    port: int

    @property
    def path(self) -> str:
        return f"{self.namespace}/{self.name}"


class RouteTable(Observed):
    models: list[ModelRoute] = []
    replicas: list[ReplicaRoute] = []
