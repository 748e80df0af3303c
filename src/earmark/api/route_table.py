"""What the controller tells a gateway, through a ConfigMap in the gateway's own cluster.

An edge needs no table: it routes to the engine pods that it sees.
"""

from typing import Literal
from urllib.parse import urlsplit

from earmark.api.base import Observed

ProxyRole = Literal["gateway", "edge"]
TABLE_KEY = "routes.json"


def proxy_name(role: ProxyRole) -> str:
    """The name of a proxy's Deployment, Service and ConfigMap."""
    return f"earmark-{role}"


def join_address(host: str, port: int) -> str:
    host = f"[{host}]" if ":" in host else host
    return host if port == 80 else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """Raises ValueError for anything but a host with an optional port."""
    parts = urlsplit(f"//{address}")
    if not parts.hostname or parts.netloc != address:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return parts.hostname, parts.port or 80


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
    """Requests whose body names this model."""

    model: str
    created: int = 0
    request_timeout_ms: int = 300_000
    idle_timeout_ms: int = 60_000
    entries: list[Entry] = []


class RouteTable(Observed):
    models: list[ModelRoute] = []
