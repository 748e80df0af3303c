"""Changes to a GKE cluster, one at a time. GKE refuses more than a few at once, and some beside any other."""

import asyncio
from collections import defaultdict
from typing import Any, NamedTuple

from earmark.clouds.cloud import CloudError
from earmark.clouds.gcp.failures import sort
from earmark.clouds.gcp.site import CLUSTERS, Site, troubles


class _Running(NamedTuple):
    name: str
    target: str
    """The path of the cluster or node pool that the operation changes."""


class Operations:
    """Starts GKE operations, one at a time in each cluster, and remembers those that failed."""

    def __init__(self) -> None:
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._running: dict[str, _Running] = {}
        """The operation that was last started in each cluster."""
        self._failed: dict[str, str] = {}
        """Why each target's last operation failed, until a caller has been told."""

    async def start(self, site: Site, target: str, method: str, **params: Any) -> None:
        """Start an operation on the target, or raise if the target's last one failed.

        While another operation runs in the cluster this does nothing, and the caller asks again later.
        """
        async with self._locks[site.path]:
            if running := self._running.get(site.path):
                name = f"{site.parent}/operations/{running.name}"
                operation = await site.google.find("container.projects.locations.operations.get", name=name)
                if operation and operation["status"] != "DONE":
                    return
                del self._running[site.path]
                if operation and operation.get("error"):
                    self._failed[running.target] = troubles(operation)
            if text := self._failed.pop(target, None):
                raise CloudError(sort(text), text)
            started = await site.google.call(f"{CLUSTERS}.{method}", **params)
            self._running[site.path] = _Running(started["name"], target)
