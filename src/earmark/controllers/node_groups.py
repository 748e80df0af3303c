"""NodeGroups: one machine for each node that the plan names, and no machine removed from under a replica."""

from earmark.api import labels
from earmark.api.base import Condition, Json, condition
from earmark.api.core import annotations_of, is_finished, is_ready, labels_of
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.node_group import NodeGroup, NodeStatus
from earmark.clouds.cloud import Cloud, CloudError, Instance
from earmark.controllers.connections import Connection
from earmark.controllers.context import RECHECK_SECONDS, Loop
from earmark.kube import apis
from earmark.kube.apis import Key


def bind(group: NodeGroup, instances: list[Instance], busy: set[str]) -> tuple[dict[str, Instance], list[Instance]]:
    """The machine that fills each planned node, and those left over. A machine keeps its node for life."""
    by_name = {each.node_name: each for each in instances}
    planned = set(group.spec.nodes)
    bound = {
        each.name: by_name.pop(each.node_name)
        for each in group.status.nodes
        if each.name in planned and each.node_name in by_name
    }
    spare = sorted(by_name.values(), key=lambda each: (each.node_name in busy, each.node_name))
    for node in group.spec.nodes:
        if node not in bound and spare:
            bound[node] = spare.pop()
    return bound, spare


class NodeGroups(Loop):
    workers = 8

    def watch(self) -> None:
        self.store.on([NodeGroup], lambda each: self.queue.add(each.key))
        self.store.on([InferenceClass], self._class_changed)
        self.connections.on([apis.NODES], self._node_changed)
        self.connections.on([apis.PODS, apis.RESOURCE_SLICES], self._changed_on_node)

    def _class_changed(self, stored: Stored) -> None:
        for group in self.store.all(NodeGroup):
            if group.spec.class_name == stored.name:
                self.queue.add(group.key)

    def _node_changed(self, cluster: str, node: Json) -> None:
        for group in self.store.labelled(NodeGroup, labels.CLUSTER, cluster):
            if group.labels.get(labels.POOL) == labels_of(node).get(labels.POOL):
                self.queue.add(group.key)

    def _changed_on_node(self, cluster: str, document: Json) -> None:
        connection = self.connections.get(cluster)
        if connection and (node := connection.get(apis.NODES, ("", document["spec"].get("nodeName", "")))):
            self._node_changed(cluster, node)

    async def reconcile(self, key: Key) -> float | None:
        if (group := self.store.get(NodeGroup, key)) is None:
            return None
        cluster = self.store.get(InferenceCluster, group.spec.cluster_name)
        connection = self.connections.get(group.spec.cluster_name)
        if cluster is None or connection is None:
            await self.store.report(
                group, [condition("Ready", False, "WaitingForCluster", "the cluster cannot be reached")]
            )
            return RECHECK_SECONDS
        busy = {
            pod["spec"].get("nodeName", "")
            for pod in connection.informers[apis.PODS].objects.values()
            if _is_engine(pod)
        }
        cloud = self.context.clouds.get(cluster.spec.cluster.source)
        trouble, leaving = None, list[Instance]()
        if cloud is None:
            names = [
                each["metadata"]["name"] for each in connection.labelled(apis.NODES, labels.POOL, group.spec.pool_name)
            ]
            bound, _ = bind(group, [Instance(name, name) for name in names], busy)
        else:
            try:
                trouble = await self._grow(cloud, cluster, group)
                bound, spare = bind(group, await cloud.instances(cluster, group), busy)
                leaving = await self._shrink(cloud, cluster, group, connection, bound, spare)
                if group.deleting and not (
                    bound or leaving or group.spec.nodes or await cloud.delete_group(cluster, group)
                ):
                    return cloud.poll_seconds
            except CloudError as error:
                await self.store.report(group, [condition("Ready", False, error.kind, str(error))])
                return cloud.poll_seconds
        if group.deleting and not (group.spec.nodes or leaving):
            await self.store.let_go(group)
            return None
        await self._report(group, connection, bound, leaving, trouble)
        return cloud.poll_seconds * 2 if cloud else None

    async def _grow(self, cloud: Cloud, cluster: InferenceCluster, group: NodeGroup) -> Condition | None:
        """A failure to grow must not hide the machines that there are, or stop others from being removed."""
        of_class = self.store.get(InferenceClass, group.spec.class_name)
        if of_class is None:
            return condition(
                "Ready", False, "WaitingForClass", f"InferenceClass {group.spec.class_name} cannot be read"
            )
        if group.deleting or of_class.spec.instance_type != group.spec.instance_type:
            return None
        try:
            await cloud.ensure_group(cluster, group, of_class)
            await cloud.grow(cluster, group, group.spec.size)
        except CloudError as error:
            return condition("Ready", False, error.kind, str(error))
        return None

    async def _shrink(
        self,
        cloud: Cloud,
        cluster: InferenceCluster,
        group: NodeGroup,
        connection: Connection,
        bound: dict[str, Instance],
        spare: list[Instance],
    ) -> list[Instance]:
        """Returns the spare machines that still run an engine."""
        for instance in bound.values():
            await _cordon(connection, instance.node_name, cordoned=False)
        leaving = []
        for instance in spare:
            await _cordon(connection, instance.node_name, cordoned=True)
            # Ask the API server, now that nothing more can be scheduled there: the cache may be behind.
            on_node = f"spec.nodeName={instance.node_name}"
            pods, _ = await connection.client.list(apis.PODS, labelSelector=labels.MANAGED, fieldSelector=on_node)
            if any(map(_is_engine, pods)):
                leaving.append(instance)
            else:
                await cloud.remove_instance(cluster, group, instance)
        return leaving

    async def _report(
        self,
        group: NodeGroup,
        connection: Connection,
        bound: dict[str, Instance],
        leaving: list[Instance],
        trouble: Condition | None,
    ) -> None:
        slices = connection.informers[apis.RESOURCE_SLICES].objects.values()
        with_devices = {each["spec"].get("nodeName") for each in slices if each["spec"].get("devices")}

        def status(name: str, instance: Instance) -> NodeStatus:
            node = connection.get(apis.NODES, ("", instance.node_name))
            ready = name in bound and node is not None and _takes_pods(node) and instance.node_name in with_devices
            return NodeStatus(
                name=name, node_name=instance.node_name, ready=ready, reservation_id=instance.reservation_id
            )

        names = {each.node_name: each.name for each in group.status.nodes}
        nodes = [status(name, bound[name]) for name in group.spec.nodes if name in bound]
        nodes += [status(names.get(each.node_name, each.node_name), each) for each in leaving]
        ready, size = sum(each.ready for each in nodes), group.spec.size
        message = f"{ready} of {size} nodes are ready with their devices published"
        summary = condition("Ready", ready == size, "Available" if ready == size else "WaitingForNodes", message)
        await self.store.report(group, [trouble or summary], {"nodes": [each.dump() for each in nodes], "ready": ready})


def _is_engine(pod: Json) -> bool:
    return labels.MODEL_REPLICA in labels_of(pod) and not is_finished(pod)


def _takes_pods(node: Json) -> bool:
    # A new node is tainted not-ready for a moment after it is Ready, and a pod made then would go to another node.
    waiting = any(each["key"] == "node.kubernetes.io/not-ready" for each in node["spec"].get("taints", []))
    return is_ready(node) and not waiting and labels.CORDONED not in annotations_of(node)


async def _cordon(connection: Connection, name: str, *, cordoned: bool) -> None:
    node = connection.get(apis.NODES, ("", name))
    if node and (labels.CORDONED in annotations_of(node)) != cordoned:
        note = {labels.CORDONED: "true" if cordoned else None}
        patch = {"metadata": {"annotations": note}, "spec": {"unschedulable": cordoned}}
        connection.informers[apis.NODES].remember(await connection.client.patch(apis.NODES, ("", name), patch))
