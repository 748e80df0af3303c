"""What the controller tells a gateway or an edge, through a Secret in the proxy's own cluster.

An edge's table holds only its certificate: it routes to the engine pods that it sees.
"""

import base64
import gzip
import zlib
from functools import cached_property
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, ValidationError

from earmark.api.base import Json, Observed

ProxyRole = Literal["gateway", "edge"]
ApiSchema = Literal["OpenAI", "Anthropic"]

_TABLE_KEY = "table.json.gz"


def proxy_name(role: ProxyRole) -> str:
    """The name of a proxy's Deployment, Service and Secret."""
    return f"earmark-{role}"


def certified_name(role: ProxyRole) -> str:
    return f"{role}.earmark.internal"


def replica_host(namespace: str, replica: str) -> str:
    """The Host header by which an edge knows which replica a request is for."""
    return f"{replica}.{namespace}.replica"


def join_address(host: str, port: int) -> str:
    host = f"[{host}]" if ":" in host else host
    return host if port == 80 else f"{host}:{port}"


def split_address(address: str, default_port: int = 80) -> tuple[str, int]:
    """Raises ValueError for anything but a host with an optional port."""
    parts = urlsplit(f"//{address}")
    if not parts.hostname or parts.netloc != address or parts.port == 0:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return parts.hostname, parts.port or default_port


class Outside(Observed):
    api_schema: ApiSchema = "OpenAI"
    prefix: str = "/v1"
    """Replaces `/v1` in the caller's path."""
    tls: bool = False
    key: str | None = Field(None, repr=False)


class Backend(Observed):
    name: str
    """Its ModelEndpoint's."""
    host: str
    port: int
    model: str
    """Replaces the caller's `model`."""
    outside: Outside | None = None
    """Absent for a replica, which is reached through its cluster's edge."""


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


class KeyPair(Observed):
    certificate: str
    key: str = Field(repr=False)


class Identity(KeyPair):
    """For mutual TLS between gateways and edges."""

    authorities: str


class RouteTable(Observed):
    models: list[ModelRoute] = []
    identity: Identity | None = None
    callers: dict[str, str] | None = Field(None, repr=False)
    """By key. None means open access, and empty means none."""
    certificates: list[KeyPair] | None = None
    """None means plain HTTP, and empty means that nothing is served."""
    allows_loopback: bool = False
    """For outside backends of the local fleet, where everything is on loopback."""

    @cached_property
    def endpoints(self) -> frozenset[tuple[str, str]]:
        """Its backends' ModelEndpoints, by namespace and name. Every replica that drains asks twice a second."""
        return frozenset(
            (route.model.partition("/")[0], each.name)
            for route in self.models
            for entry in route.entries
            for each in entry.backends
        )

    def as_data(self) -> dict[str, str]:
        """Compressed, since a Secret holds a megabyte."""
        packed = gzip.compress(self.model_dump_json(exclude_defaults=True).encode(), compresslevel=3, mtime=0)
        return {_TABLE_KEY: base64.b64encode(packed).decode()}


def table_in(secret: Json | None) -> RouteTable | None:
    """None if there is none that parses."""
    try:
        return RouteTable.model_validate_json(gzip.decompress(base64.b64decode((secret or {})["data"][_TABLE_KEY])))
    except (KeyError, ValidationError, ValueError, OSError, EOFError, zlib.error):
        return None
