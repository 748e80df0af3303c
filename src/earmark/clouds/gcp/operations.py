"""Changes to a GKE cluster, one at a time. GKE refuses more than a few at once, and some beside any other."""

import asyncio
from collections import defaultdict
from typing import Any

from earmark.clouds.cloud import CloudError
from earmark.clouds.gcp.failures import sort
from earmark.clouds.gcp.site import CLUSTERS, Site, troubles


class Operations:
    def __init__(self) -> None:
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._running: dict[str, tuple[str, str]] = {}
        """By cluster: an operation, and what it is for."""
        self._failed: dict[str, str] = {}

    async def start(self, site: Site, target: str, method: str, **params: Any) -> None:
        """Does nothing while another runs, and the caller asks again later. Raises if the target's last one failed."""
        async with self._locks[site.path]:
            if running := self._running.get(site.path):
                name = f"{site.parent}/operations/{running[0]}"
                operation = await site.google.find("container.projects.locations.operations.get", name=name)
                if operation and operation["status"] != "DONE":
                    return
                del self._running[site.path]
                if operation and operation.get("error"):
                    self._failed[running[1]] = troubles(operation)
            if text := self._failed.pop(target, None):
                raise CloudError(sort(text), text)
            self._running[site.path] = (await site.google.call(f"{CLUSTERS}.{method}", **params))["name"], target
