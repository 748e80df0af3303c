"""InferenceClusters: made or found, connected to, and given an edge."""

import asyncio
import base64
import contextlib

from earmark.api import labels
from earmark.api.base import Condition, Json, condition
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.core import is_ready, labels_of, why_not_ready
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import EdgeStatus, ExistingCluster, InferenceCluster, PoolStatus
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import Stored
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.api.route_table import ProxyRole, join_address
from earmark.clouds.cloud import CloudError
from earmark.controllers.connections import Connection
from earmark.controllers.context import Loop, no_driver, with_ready
from earmark.controllers.in_use import cluster_users, deletion_blocked
from earmark.kube import apis, kubeconfig
from earmark.kube.apis import Key
from earmark.kube.errors import KubeconfigError, KubeError
from earmark.kube.informer import all_synced
from earmark.planner.plan import Plan
from earmark.planner.pools import implied_reservations
from earmark.workloads import proxies

_PING_SECONDS = 5.0
_SYNC_SECONDS = 5.0


def proxy_condition(connection: Connection, role: ProxyRole, type: str, reason: str) -> Condition:
    pods = connection.proxy_pods(role)
    if not any(map(is_ready, pods)):
        return condition(
            type, False, "Installing", f"the {role}'s pod is {why_not_ready(pods[0]) if pods else 'not made yet'}"
        )
    if not connection.proxy_address(role):
        return condition(type, False, "Installing", f"the {role}'s load balancer has no address yet")
    return condition(type, True, reason)


class Clusters(Loop):
    workers = 16

    def watch(self) -> None:
        self._planned: object = None
        self.store.on([InferenceCluster], lambda each: self.queue.add(each.key))
        self.store.on([ModelReplica, InferenceGateway], self._user_changed)
        self.store.on([NodeGroup], lambda each: self.queue.add(("", each.labels.get(labels.CLUSTER, ""))))
        self.connections.on([apis.PODS, apis.SERVICES, apis.DEPLOYMENTS], self._workload_changed)
        self.context.after_plan.append(self._platform_changed)

    def _user_changed(self, _: Stored) -> None:
        for each in self.store.everything(InferenceCluster):
            if each.deleting:
                self.queue.add(each.key)

    def _workload_changed(self, cluster: str, document: Json) -> None:
        if labels_of(document).get(labels.PROXY) == "edge":
            self.queue.add(("", cluster))

    def _platform_changed(self, plan: Plan) -> None:
        if plan.fleet.platform is not self._planned:
            self._planned = plan.fleet.platform
            for name in plan.fleet.platform.clusters:
                self.queue.add(("", name))

    async def reconcile(self, key: Key) -> float | None:
        cluster = self.store.stored(InferenceCluster, key)
        if cluster is None:
            await self.connections.close(key[1])
        if not isinstance(cluster, InferenceCluster):
            return None
        users = cluster_users(self.store, cluster.name) if cluster.deleting else []
        if cluster.deleting and not users:
            return await self._delete(cluster)
        await self.store.hold(cluster)
        await self._describe_blocks(cluster)
        running = await self._connect(cluster)
        edge = condition("BackendReady", False, "WaitingForCluster")
        status = cluster.status.model_copy(update={"schedulable_pools": self._pools(cluster)})
        if running.holds and (connection := self.connections.get(cluster.name)):
            edge = await self._install_edge(connection)
            if address := connection.proxy_address("edge"):
                status = status.model_copy(update={"gateway": EdgeStatus(address=join_address(*address))})
        cloud = self.context.clouds.get(cluster.spec.cluster.source)
        fields = status.dump() | ({"simulated": True} if cloud and cloud.simulated else {})
        conditions = with_ready(running, self._pools_ready(cluster, status.schedulable_pools), edge)
        await self.store.report(cluster, conditions + ([deletion_blocked(users)] if users else []), fields)
        return min(cloud.poll_seconds, _PING_SECONDS) / 4 if cloud and not running.holds else _PING_SECONDS

    async def _describe_blocks(self, cluster: InferenceCluster) -> None:
        known = {each.spec.id for each in self.store.all(CapacityReservation)}
        for document in implied_reservations([cluster], known):
            if self.store.stored(CapacityReservation, apis.key_of(document)) is None:
                await self.store.apply(CapacityReservation, document)

    async def _connect(self, cluster: InferenceCluster) -> Condition:
        def not_ready(reason: str, message: object) -> Condition:
            return condition("ClusterReady", False, reason, str(message))

        source = cluster.spec.cluster
        cloud = self.context.clouds.get(source.source)
        if cluster.unsupported or not (cloud or source.source == "Existing"):
            return not_ready("Unsupported", cluster.unsupported or no_driver(source.source))
        if source.source == "Existing" and source.existing and source.existing.identity_secret_ref:
            return not_ready("Unsupported", "identitySecretRef is not built; use a kubeconfig that works by itself")
        try:
            config = await (cloud.ensure_cluster(cluster) if cloud else self._kubeconfig(source.existing))
        except CloudError as error:
            # A cloud's API can fail while the cluster itself is well.
            return (
                await self._probe(known)
                if (known := self.connections.get(cluster.name))
                else not_ready(error.kind, error)
            )
        except KubeconfigError as error:
            await self.connections.close(cluster.name)
            return not_ready("InvalidKubeconfig", error)
        if config is None:
            return not_ready("Provisioning", "the cluster is starting")
        return await self._probe(await self.connections.open(cluster.name, config))

    async def _probe(self, connection: Connection) -> Condition:
        try:
            await connection.client.ping()
        except KubeError as error:
            connection.reachable = False
            return condition("ClusterReady", False, "Unreachable", str(error))
        connection.reachable = True
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(all_synced(connection.informers.values()), _SYNC_SECONDS)
        if behind := next((each for each in connection.informers.values() if not each.synced.is_set()), None):
            needs = " (Earmark needs Kubernetes 1.34 or later)" if "resource.k8s.io" in behind.api.api_version else ""
            message = f"cannot list {behind.api.plural}{needs}: {behind.error or 'no answer yet'}"
            return condition("ClusterReady", False, "Unreachable", message)
        return condition("ClusterReady", True, "ClusterRunning")

    async def _kubeconfig(self, existing: ExistingCluster | None) -> kubeconfig.Kubeconfig:
        assert existing
        reference = existing.secret_ref
        where = f"Secret {labels.SYSTEM_NAMESPACE}/{reference.name}"
        secret = await self.store.client.get(apis.SECRETS, (labels.SYSTEM_NAMESPACE, reference.name))
        if secret is None or reference.key not in secret.get("data", {}):
            raise KubeconfigError(f"{where} has no key {reference.key}" if secret else f"{where} does not exist")
        try:
            return kubeconfig.parse(base64.b64decode(secret["data"][reference.key]))
        except KubeconfigError as error:
            raise KubeconfigError(f"{where}: {error}") from None

    async def _install_edge(self, connection: Connection) -> Condition:
        try:
            await connection.install([proxies.system_namespace(), *proxies.proxy("edge", self.context.proxies)])
        except KubeError as error:
            return condition("BackendReady", False, "Installing", str(error))
        return proxy_condition(connection, "edge", "BackendReady", "BackendHealthy")

    def _pools(self, cluster: InferenceCluster) -> list[PoolStatus]:
        planned = self.context.plan.fleet.platform.pools if self.context.plan else {}
        groups = self.store.labelled(NodeGroup, labels.CLUSTER, cluster.name)
        statuses = []
        for spec in cluster.pools:
            pool, of_class = (
                planned.get((cluster.name, spec.name)),
                self.store.get(InferenceClass, spec.class_name or ""),
            )
            current = pool and pool.cluster.generation == cluster.generation
            reason, message = (pool.problem or (None, None)) if pool and current else ("Planning", "not planned yet")
            own = [each for each in groups if isinstance(each, NodeGroup) and each.spec.pool_name == spec.name]
            statuses.append(
                PoolStatus(
                    name=spec.name,
                    nodes=spec.bounds[1],
                    observed_nodes=sum(len(each.status.nodes) for each in own),
                    devices=of_class.spec.devices if of_class else [],
                    reason=reason,
                    message=message,
                )
            )
        return statuses

    def _pools_ready(self, cluster: InferenceCluster, pools: list[PoolStatus]) -> Condition:
        if troubled := [each for each in pools if each.reason]:
            message = "; ".join(f"pool {each.name}: {each.message}" for each in troubled)
            return condition("PoolsReady", False, troubled[0].reason or "", message)
        blocks = [each.name for each in cluster.pools if each.capacity_block]
        warning = (
            f"pool {', '.join(blocks)}: capacityBlock is an older spelling; prefer reservationRef" if blocks else ""
        )
        return condition("PoolsReady", True, "Available", warning)

    async def _delete(self, cluster: InferenceCluster) -> float | None:
        if cloud := self.context.clouds.get(cluster.spec.cluster.source):
            await self.connections.close(cluster.name)
            try:
                gone, progress = await cloud.delete_cluster(cluster), condition("Deleting", True, "Deleting")
            except CloudError as error:
                gone, progress = False, condition("Deleting", True, error.kind, str(error))
            if not gone:
                await self.store.report(cluster, [progress])
                return cloud.poll_seconds
        elif connection := self.connections.get(cluster.name):
            await connection.delete(reversed(proxies.proxy("edge", self.context.proxies)))
        for group in self.store.labelled(NodeGroup, labels.CLUSTER, cluster.name):
            await self.store.delete(group)
            await self.store.let_go(group)
        await self.store.let_go(cluster)
        return None
