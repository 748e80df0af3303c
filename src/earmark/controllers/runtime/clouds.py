"""Finds the cloud that a cluster or a reservation belongs to."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from earmark.api.inference_cluster import InferenceCluster
from earmark.clouds.cloud import Cloud

OpenCloud = Callable[[str, str], Awaitable[Cloud]]
"""Opens a cloud, given its provider and the name of the Secret with its credentials. It may raise a CloudError."""


@dataclass(frozen=True)
class Clouds:
    """The clouds that this control plane can use."""

    open: OpenCloud

    async def of_cluster(self, cluster: InferenceCluster) -> Cloud | None:
        """Return the cluster's cloud, or None if Earmark does not launch the cluster's machines."""
        source = cluster.spec.cluster
        return await self.open(source.source, source.credentials) if source.cloud else None
