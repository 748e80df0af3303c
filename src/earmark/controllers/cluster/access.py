"""Gets from an InferenceCluster to a connection that can be trusted, or to the reason why there is none."""

import asyncio
import base64
import contextlib
import dataclasses

from earmark.api import labels
from earmark.api.base import Condition
from earmark.api.inference_cluster import ExistingCluster, InferenceCluster
from earmark.api.reasons import ConditionReason
from earmark.clouds.cloud import Cloud, CloudError
from earmark.clouds.exec_plugins import TokenRequest, token_request
from earmark.controllers.runtime.clouds import Clouds
from earmark.controllers.runtime.conditions import met, unmet, unmet_by_cloud
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.store import Store
from earmark.kube import apis, kubeconfig
from earmark.kube.client import Client
from earmark.kube.errors import KubeconfigError, KubeError, ThrottledError
from earmark.kube.informer import all_synced

PING_SECONDS = 5.0

_SYNC_SECONDS = 5.0
_CLUSTER_READY = "ClusterReady"


async def cloud_if_usable(clouds: Clouds, cluster: InferenceCluster) -> Cloud | None:
    """Return the cluster's cloud, or None if it has none or that cannot be opened. `connect` reports why not."""
    try:
        return None if cluster.unsupported else await clouds.of_cluster(cluster)
    except CloudError:
        return None


async def connect(
    store: Store, connections: Connections, clouds: Clouds, cluster: InferenceCluster, *, make: bool = True
) -> Condition:
    """Connect to a cluster, and return its `ClusterReady` condition. With `make`, its cloud creates it if need be."""
    source = cluster.spec.cluster
    if cluster.unsupported:
        return unmet(_CLUSTER_READY, ConditionReason.UNSUPPORTED, cluster.unsupported)
    if source.source == "Existing" and source.existing and source.existing.identity_secret_ref:
        advice = "use a kubeconfig that works by itself, or adopt the cluster with cluster.eks.name or cluster.gke.name"
        return unmet(_CLUSTER_READY, ConditionReason.UNSUPPORTED, f"identitySecretRef is not built; {advice}")
    try:
        if cloud := await clouds.of_cluster(cluster):
            config = await (cloud.ensure_cluster(cluster) if make else cloud.find_cluster(cluster))
        else:
            stored = await _read_kubeconfig(store.client, source.existing)
            config = _without_missing_plugin(stored, clouds, source.credentials)
    except CloudError as error:
        # A cloud's API can fail while the cluster itself is well.
        connection = connections.get(cluster.name)
        return await _probe(connection) if connection else unmet_by_cloud(_CLUSTER_READY, error)
    except KubeconfigError as error:
        await connections.close(cluster.name)
        return unmet(_CLUSTER_READY, ConditionReason.INVALID_KUBECONFIG, str(error))
    if config is None:
        await connections.close(cluster.name)
        return unmet(_CLUSTER_READY, ConditionReason.PROVISIONING, "the cluster is starting")
    return await _probe(await connections.open(cluster.name, config))


async def _probe(connection: Connection) -> Condition:
    """Check that the cluster answers, and give its caches a few seconds to sync."""
    try:
        await connection.client.ping()
        await connection.look_for(apis.LEADER_WORKER_SETS)
    except KubeError as error:
        # While a server is only busy, what the last probe found stands. Each cache bounds its own trust.
        if not (isinstance(error, ThrottledError) and connection.reachable):
            connection.reachable = False
            return unmet(_CLUSTER_READY, ConditionReason.UNREACHABLE, str(error))
    connection.reachable = True
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SYNC_SECONDS):
            await all_synced(connection.informers.values())
            await connection.referenced.until_tried()
    for informer in connection.informers.values():
        if not informer.synced.is_set():
            message = f"cannot list {informer.api.plural}: {informer.error or 'no answer yet'}"
            return unmet(_CLUSTER_READY, ConditionReason.UNREACHABLE, message)
    return met(_CLUSTER_READY, "ClusterRunning")


async def _read_kubeconfig(client: Client, existing: ExistingCluster | None) -> kubeconfig.Kubeconfig:
    assert existing
    reference = existing.secret_ref
    where = f"Secret {labels.SYSTEM_NAMESPACE}/{reference.name}"
    secret = await client.get(apis.SECRETS, (labels.SYSTEM_NAMESPACE, reference.name))
    if secret is None:
        raise KubeconfigError(f"{where} does not exist")
    if reference.key not in secret.get("data", {}):
        raise KubeconfigError(f"{where} has no key {reference.key}")
    try:
        return kubeconfig.parse(base64.b64decode(secret["data"][reference.key]))
    except KubeconfigError as error:
        raise KubeconfigError(f"{where}: {error}") from None


@dataclasses.dataclass(frozen=True)
class _DriverTokens:
    """Tokens from a cloud's driver. Two that make the same tokens are equal, so that a connection is kept."""

    clouds: Clouds
    credentials: str
    request: TokenRequest

    async def __call__(self) -> tuple[str, float]:
        cloud = await self.clouds.open(self.request.provider, self.credentials)
        return await cloud.cluster_token(self.request)


def _without_missing_plugin(config: kubeconfig.Kubeconfig, clouds: Clouds, credentials: str) -> kubeconfig.Kubeconfig:
    """Return the kubeconfig, with a driver in place of an exec plugin that is not installed. Raise if none can be."""
    if config.plugin is None or config.plugin.is_installed:
        return config
    if (request := token_request(config.plugin, config.server)) is None:
        raise KubeconfigError(
            f"the controller's image lacks the exec plugin {config.plugin.command[0]}, and Earmark does the work of"
            " only the usual EKS and GKE commands; use a kubeconfig with a service account's token (docs/install.md)"
        )
    return dataclasses.replace(config, plugin=None, tokens=_DriverTokens(clouds, credentials, request))
