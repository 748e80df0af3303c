"""From an InferenceCluster to a connection that can be trusted, or to the reason why there is none."""

import asyncio
import base64
import contextlib

from earmark.api import labels
from earmark.api.base import Condition, condition
from earmark.api.inference_cluster import ExistingCluster, InferenceCluster
from earmark.clouds.cloud import CloudError
from earmark.controllers.runtime.clouds import Clouds
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.store import Store
from earmark.kube import apis, kubeconfig
from earmark.kube.client import Client
from earmark.kube.errors import KubeconfigError, KubeError
from earmark.kube.informer import all_synced

PING_SECONDS = 5.0

_SYNC_SECONDS = 5.0


def _not_ready(reason: str, message: object) -> Condition:
    return condition("ClusterReady", False, reason, str(message))


async def connect(
    store: Store, connections: Connections, clouds: Clouds, cluster: InferenceCluster, *, make: bool = True
) -> Condition:
    source = cluster.spec.cluster
    if cluster.unsupported:
        return _not_ready("Unsupported", cluster.unsupported)
    if source.source == "Existing" and source.existing and source.existing.identity_secret_ref:
        cure = "use a kubeconfig that works by itself, or adopt the cluster with cluster.eks.name or cluster.gke.name"
        return _not_ready("Unsupported", f"identitySecretRef is not built; {cure}")
    try:
        if cloud := await clouds.of_cluster(cluster):
            config = await (cloud.ensure_cluster(cluster) if make else cloud.find_cluster(cluster))
        else:
            config = await _kubeconfig(store.client, source.existing)
    except CloudError as error:
        # A cloud's API can fail while the cluster itself is well.
        known = connections.get(cluster.name)
        return await _probe(known) if known else _not_ready(error.kind, error)
    except KubeconfigError as error:
        await connections.close(cluster.name)
        return _not_ready("InvalidKubeconfig", error)
    if config is None:
        await connections.close(cluster.name)
        return _not_ready("Provisioning", "the cluster is starting")
    return await _probe(await connections.open(cluster.name, config))


async def _probe(connection: Connection) -> Condition:
    try:
        await connection.client.ping()
        await connection.look_for(apis.LEADER_WORKER_SETS)
    except KubeError as error:
        connection.reachable = False
        return _not_ready("Unreachable", error)
    connection.reachable = True
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(all_synced(connection.informers.values()), _SYNC_SECONDS)
    if behind := next((each for each in connection.informers.values() if not each.synced.is_set()), None):
        needs = " (Earmark needs Kubernetes 1.34 or later)" if "resource.k8s.io" in behind.api.api_version else ""
        return _not_ready("Unreachable", f"cannot list {behind.api.plural}{needs}: {behind.error or 'no answer yet'}")
    return condition("ClusterReady", True, "ClusterRunning")


async def _kubeconfig(client: Client, existing: ExistingCluster | None) -> kubeconfig.Kubeconfig:
    assert existing
    reference = existing.secret_ref
    where = f"Secret {labels.SYSTEM_NAMESPACE}/{reference.name}"
    secret = await client.get(apis.SECRETS, (labels.SYSTEM_NAMESPACE, reference.name))
    if secret is None or reference.key not in secret.get("data", {}):
        raise KubeconfigError(f"{where} has no key {reference.key}" if secret else f"{where} does not exist")
    try:
        return kubeconfig.parse(base64.b64decode(secret["data"][reference.key]))
    except KubeconfigError as error:
        raise KubeconfigError(f"{where}: {error}") from None
