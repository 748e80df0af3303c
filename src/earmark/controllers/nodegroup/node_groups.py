"""NodeGroups: one machine for each node that the plan names, and no machine removed from under a replica."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

from earmark.api import labels
from earmark.api.base import Condition, Json, condition
from earmark.api.core import is_ready, labels_of
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored, only
from earmark.api.node_group import LaunchFailure, NodeGroup, NodeStatus
from earmark.clouds.cloud import Cloud, CloudError, Instance
from earmark.controllers.nodegroup import nodes
from earmark.controllers.nodegroup.machines import JOIN_TIME, bind, failure_after, overdue, unadvertised_after
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.clouds import Clouds
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.controller import RECHECK_SECONDS, Controller
from earmark.controllers.runtime.latest import Latest
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key
from earmark.planner.plan import Plan
from earmark.planner.settings import Settings
from earmark.planner.supply.gpus import gpus_of_pod
from earmark.workloads.nodes import plain_class

_NOT_THE_LAUNCH = ("NoCredentials", "DriverNotInstalled")


@dataclass
class _Found:
    bound: dict[str, Instance] = field(default_factory=dict)
    leaving: list[Instance] = field(default_factory=list)
    """Spare machines that still run a pod."""
    trouble: Condition | None = None
    failure: LaunchFailure | None = None

    @property
    def node_names(self) -> set[str]:
        return {each.node_name for each in self.bound.values()}


class NodeGroups(Controller):
    name = "NodeGroups"

    def __init__(
        self,
        store: Store,
        connections: Connections,
        clouds: Clouds,
        clock: Clock,
        settings: Settings,
        latest_plan: Latest[Plan],
    ) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clouds = clouds
        self.clock = clock
        self.settings = settings
        self.latest_plan = latest_plan
        self.store.on([NodeGroup], lambda each: self.queue.add(each.key))
        self.store.on([InferenceClass], self._class_changed)
        self.connections.on([apis.NODES], self._node_changed)
        self.connections.on([apis.PODS, apis.RESOURCE_SLICES], self._changed_on_node)

    def _class_changed(self, stored: Stored) -> None:
        for group in self.store.all(NodeGroup):
            if group.spec.class_name == stored.name:
                self.queue.add(group.key)

    def _node_changed(self, cluster: str, node: Json, *, unless_settled: bool = False) -> None:
        marks = labels_of(node)
        for group in self.store.labelled(NodeGroup, labels.CLUSTER, cluster):
            ours = group.labels.get(labels.POOL) == marks.get(labels.POOL)
            if ours and marks.get(labels.NODE_GROUP, group.name) == group.name:
                settled = (
                    isinstance(group, NodeGroup) and group.status.ready == len(group.status.nodes) == group.spec.size
                )
                if not (unless_settled and settled):
                    self.queue.add(group.key)

    def _changed_on_node(self, cluster: str, document: Json) -> None:
        connection = self.connections.get(cluster)
        if connection and (node := connection.get(apis.NODES, ("", document["spec"].get("nodeName") or ""))):
            # Each look costs calls to the cloud, and pods come and go all day.
            self._node_changed(cluster, node, unless_settled=document["kind"] == "Pod")

    def worker_pool(self, key: Key) -> str | None:
        return group.spec.cluster_name if (group := self.store.get(NodeGroup, key)) else None

    async def reconcile(self, key: Key) -> float | None:
        if (group := self.store.get(NodeGroup, key)) is None:
            return None
        cluster = self.store.get(InferenceCluster, group.spec.cluster_name)
        connection = self.connections.get(group.spec.cluster_name)
        if cluster is None or connection is None:
            waiting = condition("Ready", False, "WaitingForCluster", "the cluster cannot be reached")
            await self.store.report(group, [waiting])
            return RECHECK_SECONDS
        now, cloud = self.clock.now(), None
        try:
            if cloud := await self.clouds.of_cluster(cluster):
                found = await self._size(cloud, cluster, group, connection, now)
            else:
                names = [
                    each["metadata"]["name"]
                    for each in connection.labelled(apis.NODES, labels.POOL, group.spec.pool_name)
                ]
                found = _Found(bind(group, [Instance(name, name) for name in names], nodes.busy(connection, now))[0])
            if group.deleting and not (group.spec.nodes or found.leaving):
                if cloud and not await cloud.delete_group(cluster, group):
                    return cloud.poll_seconds
                await self.store.remove_finalizer(group)
                return None
        except CloudError as error:
            await self.store.report(group, [condition("Ready", False, error.kind, str(error))])
            return cloud.poll_seconds if cloud else RECHECK_SECONDS
        await self._report(group, connection, found, now)
        is_settled = len(found.bound) == group.spec.size and not found.leaving  # Its Nodes will tell of most changes.
        return cloud.poll_seconds * (4 if is_settled else 1) if cloud else None

    async def _size(
        self, cloud: Cloud, cluster: InferenceCluster, group: NodeGroup, connection: Connection, now: datetime
    ) -> _Found:
        found = _Found(failure=group.status.launch_failure)
        error = await self._launch(cloud, cluster, group, found, now)
        found.bound, spare = bind(group, await cloud.instances(cluster, group), nodes.busy(connection, now))
        if error and len(found.bound) < group.spec.size and self._is_final(error, group):
            found.failure = failure_after(found.failure, error.kind, str(error), now)
        unready = found.node_names - nodes.usable(connection, group, found.node_names)
        registered = {name: is_ready(node) for (_, name), node in connection.informers[apis.NODES].objects.items()}
        broken = overdue(group, unready, registered, now)
        for name, instance in list(found.bound.items()):
            if instance.node_name in broken:
                await cloud.remove_instance(cluster, group, found.bound.pop(name))
                message = f"machine {instance.id} was no ready Node with devices for {JOIN_TIME.seconds // 60} minutes"
                found.failure = failure_after(found.failure, "NodeNotReady", message, now)
            else:
                await nodes.mark(connection, group, instance, cordoned=False)
        for instance in spare:
            await nodes.mark(connection, group, instance, cordoned=True)
            if await nodes.empty(
                connection, instance.node_name, self._has_somewhere(cluster.name, instance.node_name), now
            ):
                await cloud.remove_instance(cluster, group, instance)
            else:
                found.leaving.append(instance)
        return found

    def _has_somewhere(self, cluster: str, node_name: str) -> Callable[[Key], bool]:
        """Whether the plan saw a pod on this Node and chose to move it, and the node that it has in mind is ready."""
        groups = only(NodeGroup, self.store.labelled(NodeGroup, labels.CLUSTER, cluster))
        ready = {node.name for each in groups for node in each.status.nodes if node.ready}
        nominated = self.latest_plan.value.nominated.get(cluster, {}) if self.latest_plan.value else {}
        return {pod.key for pod, node in nominated.items() if pod.node_name == node_name and node in ready}.__contains__

    async def _launch(
        self, cloud: Cloud, cluster: InferenceCluster, group: NodeGroup, found: _Found, now: datetime
    ) -> CloudError | None:
        """A failure to grow must not hide the machines that there are, or stop others from being removed."""
        name, source = group.spec.class_name, cluster.spec.cluster.source
        of_class = self.store.get(InferenceClass, name) if name else plain_class(group, source)
        if of_class is None:
            message = f"InferenceClass {group.spec.class_name} cannot be read"
            found.trouble = condition("Ready", False, "WaitingForClass", message)
            return None
        backed_off = found.failure is not None and now < found.failure.retry_time
        retired = group.deleting or of_class.spec.instance_type != group.spec.instance_type
        try:
            if (
                retired
                or not (group.spec.size or group.status.nodes)
                or await cloud.ensure_group(cluster, group, of_class)
            ):
                await cloud.resize(cluster, group, 0 if backed_off or retired else group.spec.size)
        except CloudError as error:
            found.trouble = condition("Ready", False, error.kind, str(error))
            return error
        return None

    def _is_final(self, error: CloudError, group: NodeGroup) -> bool:
        """Whether to give up on this offering for now. A slot that our own node is freeing is worth the wait."""
        if error.kind == "ReservationFull" and group.spec.reservation:
            peers = (each for each in self.store.all(NodeGroup) if each.spec.reservation)
            sharing = (
                each
                for each in peers
                if each.spec.reservation and each.spec.reservation.id == group.spec.reservation.id
            )
            return not any(node.name not in each.spec.nodes for each in sharing for node in each.status.nodes)
        return not error.is_passing and error.kind not in _NOT_THE_LAUNCH

    def _pod_gpus(self, cluster: str) -> dict[str, dict[str, int]]:
        """By Node and namespace."""
        held: dict[str, dict[str, int]] = {}
        if (plan := self.latest_plan.value) and (population := plan.snapshot.cluster_pods.get(cluster)):
            for pod in population.pods:
                here = held.setdefault(pod.node_name or "", {})
                here[pod.namespace] = here.get(pod.namespace, 0) + gpus_of_pod(plan.snapshot.supply, pod.needs.shape)
        return held

    async def _report(self, group: NodeGroup, connection: Connection, found: _Found, now: datetime) -> None:
        bound, before = found.bound, {each.node_name: each for each in group.status.nodes}
        usable, lodged = nodes.usable(connection, group, found.node_names), nodes.with_ordinary_pods(connection)
        held = self._pod_gpus(group.spec.cluster_name) if lodged else {}

        def status(name: str, instance: Instance) -> NodeStatus:
            last, ready = before.get(instance.node_name), instance.node_name in usable
            since = None if ready else (last and last.unready_since) or now.replace(microsecond=0)
            return NodeStatus(
                name=name,
                node_name=instance.node_name,
                ready=ready,
                reservation_id=instance.reservation_id,
                unready_since=since,
                has_pods=instance.node_name in lodged or None,
                pod_gpus=held.get(instance.node_name, {}),
            )

        statuses = [status(name, bound[name]) for name in group.spec.nodes if name in bound]
        statuses += [status(before[n].name if (n := each.node_name) in before else n, each) for each in found.leaving]
        ready, size, failure = sum(each.ready for each in statuses), group.spec.size, found.failure
        fields: Json = {"nodes": [each.dump() for each in statuses], "ready": ready}
        message = f"{ready} of {size} nodes are ready with their devices published"
        summary = condition("Ready", ready == size, "Available" if ready == size else "WaitingForNodes", message)
        if failure and now < failure.retry_time:
            summary = condition(
                "Ready",
                False,
                failure.reason,
                f"{failure.message}; tried again after {failure.retry_time:%H:%M:%S} UTC",
            )
        if failure and (
            now < failure.retry_time or ready <= group.status.ready
        ):  # A new node ends the run of failures.
            fields["launchFailure"] = failure.dump()
        lacking = nodes.lacking(connection, group, usable, now - self.settings.settling_time)
        conditions = [found.trouble or summary]
        if unadvertised := unadvertised_after(group.status.unadvertised, lacking, now):
            fields["unadvertised"] = unadvertised.dump()
            message = (
                f"its nodes do not advertise {', '.join(unadvertised.resources)}, so none is launched for that until"
                f" {unadvertised.retry_time:%H:%M} UTC; install its device plugin, and delete this NodeGroup once empty"
            )
            conditions.append(condition("ResourcesAdvertised", False, "NotAdvertised", message))
        await self.store.report(group, conditions, fields)
