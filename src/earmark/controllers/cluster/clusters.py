"""InferenceClusters: made or found, connected to, and given an edge."""

from collections.abc import Mapping

from earmark.api import labels
from earmark.api.base import Condition, Json, condition
from earmark.api.core import is_deleting, is_ready, labels_of, why_not_ready
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import CacheStatus, EdgeStatus, InferenceCluster, PoolStatus
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import Stored, only
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.api.route_table import ProxyRole, RouteTable, join_address, table_in
from earmark.clouds.cloud import Cloud, CloudError
from earmark.clouds.ownership import cluster_name
from earmark.controllers.capacity.catalogues import Catalogues
from earmark.controllers.capacity.discovery import discover
from earmark.controllers.cluster.access import PING_SECONDS, connect
from earmark.controllers.cluster.device_drivers import DeviceDrivers
from earmark.controllers.cluster.policies import ensure_runtime_policy, remove_policies
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.clouds import Clouds
from earmark.controllers.runtime.conditions import with_ready
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.controller import RECHECK_SECONDS, Controller
from earmark.controllers.runtime.identities import Identities
from earmark.controllers.runtime.in_use import cluster_users, deletion_blocked
from earmark.controllers.runtime.latest import Latest
from earmark.controllers.runtime.store import Store
from earmark.errors import EarmarkError
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.kube.errors import KubeError
from earmark.kube.helm import HelmError
from earmark.planner.plan import Plan
from earmark.workloads import proxies
from earmark.workloads.caches import STORAGE_CLASS
from earmark.workloads.device_drivers import Chart
from earmark.workloads.proxies import ProxySettings

_PING, _LOOK_SECONDS = "ping", 60.0
_NEVER_REACHED = ("DriverNotInstalled", "NoCredentials")


def proxy_condition(connection: Connection, role: ProxyRole, type: str, reason: str) -> Condition:
    pods = connection.proxy_pods(role)
    if not any(map(is_ready, pods)):
        return condition(
            type, False, "Installing", f"the {role}'s pod is {why_not_ready(pods[0]) if pods else 'not made yet'}"
        )
    if not connection.proxy_address(role):
        return condition(type, False, "Installing", f"the {role}'s load balancer has no address yet")
    return condition(type, True, reason)


class Clusters(Controller):
    name = "Clusters"

    def __init__(
        self,
        store: Store,
        connections: Connections,
        clouds: Clouds,
        clock: Clock,
        identities: Identities,
        proxy_settings: ProxySettings,
        charts: Mapping[str, Chart],
        latest_plan: Latest[Plan],
    ) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clouds = clouds
        self.clock = clock
        self.identities = identities
        self.proxy_settings = proxy_settings
        self.charts = charts
        self.latest_plan = latest_plan
        self._platform: object = None
        self._planned: dict[tuple[str, str], object] = {}
        self._catalogues, self._drivers = Catalogues(self.store), DeviceDrivers(self.charts, self.clock)
        self.store.on([InferenceCluster], lambda each: self.queue.add(each.key))
        self.store.on([ModelReplica, InferenceGateway], self._user_changed)
        self.store.secrets.on_object(self._secret_changed)
        self.store.on([NodeGroup], lambda each: self.queue.add(("", each.labels.get(labels.CLUSTER, ""))))
        self.connections.on([apis.PODS, apis.SERVICES, apis.DEPLOYMENTS], self._workload_changed)
        latest_plan.subscribe(self._platform_changed)

    def _user_changed(self, _: Stored) -> None:
        for each in self.store.everything(InferenceCluster):
            if each.deleting:
                self.queue.add(each.key)

    def _secret_changed(self, secret: Json) -> None:
        for each in self.store.all(InferenceCluster) if key_of(secret)[0] == labels.SYSTEM_NAMESPACE else ():
            source = each.spec.cluster
            if key_of(secret)[1] == (source.existing.secret_ref.name if source.existing else source.credentials):
                self.queue.add(each.key)

    def _workload_changed(self, cluster: str, document: Json) -> None:
        if labels_of(document).get(labels.PROXY) == "edge":
            self.queue.add(("", cluster))

    def _platform_changed(self, plan: Plan) -> None:
        if (platform := plan.snapshot.supply) is not self._platform:
            before, self._platform = self._planned, platform
            self._planned = {
                key: (
                    each.cluster.uid,
                    each.cluster.generation,
                    each.problem,
                    platform.classes.get(each.spec.class_name or ""),
                )
                for key, each in platform.pools.items()
            }
            for key in (key for key, each in self._planned.items() if before.get(key) != each):
                self.queue.add(("", key[0]))

    async def _ping(self, name: str) -> float | None:
        """Often, and cheaply. Anything more waits for a change, or for the next whole look."""
        answers, connection = await self.connections.answers(name), self.connections.get(name)
        if (cluster := self.store.get(InferenceCluster, name)) is None:
            return None
        policies = connection.policy_conditions.values() if connection else ()
        is_stale = any(cluster.status.holds(each.type) != each.holds for each in policies)
        is_stale |= connection is None if cluster.is_ready() else answers
        if is_stale:
            self.queue.add(cluster.key)
        return PING_SECONDS

    async def reconcile(self, key: Key) -> float | None:
        if key[0] == _PING:
            return await self._ping(key[1])
        self.queue.add_after((_PING, key[1]), PING_SECONDS)
        cluster = self.store.stored(InferenceCluster, key)
        if cluster is None:
            await self.connections.close(key[1])
        if not isinstance(cluster, InferenceCluster):
            return None
        users = cluster_users(self.store, cluster.name) if cluster.deleting else []
        if cluster.deleting and not users:
            return await self._delete(cluster)
        await self.store.add_finalizer(cluster)
        cloud = await self._cloud(cluster)
        real = cloud if cloud and not cloud.simulated else None
        # Before the cluster is ready, so that its first replicas already find its reservations.
        notes = await discover(self.store, cluster, cloud)
        running = await connect(self.store, self.connections, self.clouds, cluster)
        groups = only(NodeGroup, self.store.labelled(NodeGroup, labels.CLUSTER, cluster.name))
        names = {each.class_name for each in cluster.pools} | {each.spec.class_name for each in groups}
        classes = [each for each in self.store.all(InferenceClass) if each.name in names]
        found: Json = {"schedulable_pools": self._pools(cluster), "simulated": True if cloud and not real else None}
        storage = cluster.own_storage_class or STORAGE_CLASS
        found["cache"] = CacheStatus(storage_class_name=storage) if cluster.has_cache_storage else None
        if real and running.reason not in _NEVER_REACHED:
            catalogue, read = await self._catalogues.read(real, cluster, groups)
            found, notes = found | {"cloud_name": cluster_name(cluster), "catalogue": catalogue}, [*notes, read]
        installed = [condition("BackendReady", False, "WaitingForCluster")]
        if running.holds and (connection := self.connections.get(cluster.name)):
            if cloud:
                await ensure_runtime_policy(connection)
            installed = [await self._install_edge(connection)]
            installed[:0] = [await self._drivers.ensure(connection.client, cluster, classes)] if real else []
            notes += [each for _, each in sorted(connection.policy_conditions.items())]
            if address := connection.proxy_address("edge"):
                found["gateway"] = EdgeStatus(address=join_address(*address))
        conditions = with_ready(running, self._pools_ready(cluster, found["schedulable_pools"]), *installed) + notes
        conditions += [deletion_blocked(users)] if users else []
        await self.store.report(cluster, conditions, cluster.status.model_copy(update=found).dump())
        if cloud and not running.holds:
            return cloud.poll_seconds / 4 if cloud.simulated else cloud.poll_seconds
        if not (running.holds and installed[-1].holds):
            return PING_SECONDS
        return cloud.poll_seconds * 4 if cloud else _LOOK_SECONDS

    async def _cloud(self, cluster: InferenceCluster) -> Cloud | None:
        try:
            return None if cluster.unsupported else await self.clouds.of_cluster(cluster)
        except CloudError:  # `connect` says why.
            return None

    async def _install_edge(self, connection: Connection) -> Condition:
        try:
            await connection.install([proxies.system_namespace(), *proxies.proxy("edge", self.proxy_settings)])
            current = table_in(connection.table_secret("edge"))
            identity = await self.identities.renewed("edge", current.identity if current else None)
            await connection.apply([proxies.route_table("edge", RouteTable(identity=identity))])
        except EarmarkError as error:
            return condition("BackendReady", False, "Installing", str(error))
        return proxy_condition(connection, "edge", "BackendReady", "BackendHealthy")

    def _pools(self, cluster: InferenceCluster) -> list[PoolStatus]:
        planned = self.latest_plan.value.snapshot.supply.pools if self.latest_plan.value else {}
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

    async def _take_down(self, cluster: InferenceCluster) -> tuple[str, str] | None:
        """Returns what it is waiting for."""
        cloud = None if cluster.unsupported else await self.clouds.of_cluster(cluster)
        if not (cloud and cloud.simulated):
            await connect(self.store, self.connections, self.clouds, cluster, make=False)
            if connection := self.connections.get(cluster.name):
                # First, since a load balancer outlives its cluster, and then keeps the network from being deleted.
                await connection.delete(
                    [*reversed(proxies.proxy("edge", self.proxy_settings)), proxies.route_table("edge", RouteTable())]
                )
                balanced = await connection.client.list(
                    apis.SERVICES, labels.SYSTEM_NAMESPACE, labelSelector=labels.PROXY
                )
                if any(map(is_deleting, balanced[0])):
                    return "Deleting", "its load balancers are being removed"
                # So does a cache's volume.
                if claims := list(connection.informers[apis.VOLUME_CLAIMS].objects.values()):
                    await connection.delete([*connection.informers[apis.JOBS].objects.values(), *claims])
                volumes = (await connection.client.list(apis.VOLUMES))[0]
                if claims or any(each["spec"].get("storageClassName") == STORAGE_CLASS for each in volumes):
                    return "Deleting", "its caches' volumes are being removed"
                await remove_policies(connection)
                if cluster.adopts:
                    await self._drivers.remove(connection.client, cluster)
        await self.connections.close(cluster.name)
        if cloud and not await cloud.delete_cluster(cluster):
            return "Deleting", "the cloud is removing what Earmark made"
        return None

    async def _delete(self, cluster: InferenceCluster) -> float | None:
        try:
            waiting = await self._take_down(cluster)
        except CloudError as error:
            nothing_made = error.kind in _NEVER_REACHED and not cluster.status.cloud_name
            waiting = None if nothing_made else (error.kind, str(error))
        except (KubeError, HelmError) as error:
            waiting = "Deleting", str(error)
        if waiting:
            await self.store.report(cluster, [condition("Deleting", True, *waiting)])
            cloud = await self._cloud(cluster)
            return cloud.poll_seconds if cloud else RECHECK_SECONDS
        for group in self.store.labelled(NodeGroup, labels.CLUSTER, cluster.name):
            await self.store.delete(group)
            await self.store.remove_finalizer(group)
        await self.store.remove_finalizer(cluster)
        return None
