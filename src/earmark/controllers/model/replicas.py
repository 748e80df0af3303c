"""ModelReplicas: their workloads on the cluster, and an endpoint for as long as they serve."""

from collections.abc import Callable

from earmark.api import labels
from earmark.api.base import Condition, Json, condition
from earmark.api.core import annotations_of, is_deleting, labels_of
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored, Unreadable, is_owned_by
from earmark.api.model_cache import ModelCache
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.model import replica_status
from earmark.controllers.model.draining import drain
from earmark.controllers.model.gangs import keep_together
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.controller import RECHECK_SECONDS, Controller
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.kube.errors import ApiError
from earmark.planner.demand.deployments import unsupported
from earmark.workloads import engines
from earmark.workloads.engine_pod import owner_label
from earmark.workloads.routes import endpoint_of

_DRAIN_POLL_SECONDS = 0.5
_RUNNERS = (apis.DEPLOYMENTS, apis.STATEFUL_SETS, apis.LEADER_WORKER_SETS)
_WORKLOADS = (*_RUNNERS, apis.SERVICES, apis.RESOURCE_CLAIM_TEMPLATES)


class Replicas(Controller):
    name = "Replicas"

    def __init__(self, store: Store, connections: Connections, clock: Clock) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clock = clock
        self._marks: dict[str, object] = {}
        """What each Node last said that its replicas' status repeats."""
        self.store.on([ModelReplica, ModelEndpoint], lambda each: self.queue.add(each.key))
        self.store.on([InferenceCluster], lambda each: self._add_all(each.name))
        self.store.on([NodeGroup], lambda each: self._add_all(each.labels.get(labels.CLUSTER, ""), only_waiting=True))
        self.connections.on([apis.PODS, *_WORKLOADS], self._workload_changed)
        self.store.on([ModelCache], self._cache_changed)
        self.connections.on([apis.DISRUPTION_BUDGETS], self._budget_changed)
        self.connections.on([apis.NODES], self._node_changed)

    def _cache_changed(self, cache: Stored) -> None:
        for each in cache.status.clusters if isinstance(cache, ModelCache) else ():
            self._add_all(each.name, only_waiting=True)

    def _add_owners(self, cluster: str, of: Callable[[Json], bool]) -> None:
        if connection := self.connections.get(cluster):
            for pod in filter(of, connection.informers[apis.PODS].objects.values()):
                self._workload_changed(cluster, pod)

    def _budget_changed(self, cluster: str, budget: Json) -> None:
        self._add_owners(cluster, lambda pod: key_of(pod)[0] == key_of(budget)[0])

    def _node_changed(self, cluster: str, node: Json) -> None:
        name, uid = node["metadata"]["name"], node["metadata"]["uid"]
        marks = labels_of(node).get(labels.RESERVATION_ID), labels.says_do_not_disrupt(annotations_of(node))
        if self._marks.get(uid) != marks:
            self._marks[uid] = marks
            self._add_owners(cluster, lambda pod: pod["spec"].get("nodeName") == name)
        if (connection := self.connections.get(cluster)) and not connection.get(apis.NODES, ("", name)):
            del self._marks[uid]

    def _add_all(self, cluster: str, *, only_waiting: bool = False) -> None:
        for each in self.store.labelled(ModelReplica, labels.CLUSTER, cluster):
            if not (only_waiting and isinstance(each, ModelReplica) and each.status.holds("Ready")):
                self.queue.add(each.key)

    def _workload_changed(self, cluster: str, document: Json) -> None:
        if labels_of(document).get(labels.PROXY) == "edge":
            self._add_all(cluster, only_waiting=True)
        elif owner := annotations_of(document).get(labels.OWNER):
            self.queue.add((labels_of(document).get(labels.NAMESPACE, ""), owner))

    def worker_pool(self, key: Key) -> str | None:
        return replica.labels.get(labels.CLUSTER) if (replica := self.store.stored(ModelReplica, key)) else None

    async def reconcile(self, key: Key) -> float | None:
        if (replica := self.store.stored(ModelReplica, key)) is None:
            return None
        if replica.deleting:
            return await self._delete(replica)
        if isinstance(replica, Unreadable):
            return None
        if problem := unsupported(replica.spec):
            await self.store.report(replica, [condition("Ready", False, "Unsupported", problem)])
            return None
        await self.store.add_finalizer(replica)
        cluster = self.store.get(InferenceCluster, replica.spec.cluster_name)
        connection = self.connections.get(replica.spec.cluster_name)
        if cluster is None or connection is None:
            # Its endpoint stays: a gateway may well reach a cluster that the control plane cannot.
            message = f"cluster {replica.spec.cluster_name} cannot be reached"
            await self.store.report(replica, [condition("Ready", False, "WaitingForCluster", message)])
            return RECHECK_SECONDS
        groups = [self.store.get(NodeGroup, each.members[0].node_group_name or "") for each in replica.spec.engines]
        is_new = not (replica.status.holds("ModelAccepted") or _workloads(connection, replica))
        accepted = await self._deploy(replica, cluster, connection, groups)
        if is_new and accepted.holds:  # Its pods are about to appear, and each status is a write.
            return RECHECK_SECONDS
        pods = await self._standing_pods(replica, connection)
        routed = cluster.status.gateway and "/".join(key) in connection.routes("edge")
        conditions, fields = replica_status.describe(replica, groups, pods, accepted, routed=bool(routed))
        fields |= replica_status.surroundings(groups, pods, connection)
        serving = next(each for each in conditions if each.type == "ModelServing")
        await self._publish(replica, cluster, serving)
        await self.store.report(replica, conditions, fields)
        return None if conditions[-1].holds else 30.0

    async def _deploy(
        self, replica: ModelReplica, cluster: InferenceCluster, connection: Connection, groups: list[NodeGroup | None]
    ) -> Condition:
        own_nodes, documents = cluster.spec.cluster.source != "Existing", list[Json]()
        running = [each for api in _RUNNERS for each in _owned(connection, api, replica)]
        if not running and (waiting := self._cache_wait(replica)):
            return condition("ModelAccepted", False, "WaitingForCache", waiting)
        by_engine = dict(zip((each.name for each in replica.spec.engines), groups, strict=True))
        for copy in engines.copies_of(replica):
            present, group = (
                [e for e in running if labels_of(e).get(labels.WORKLOAD) == copy.name],
                by_engine[copy.engine.name],
            )
            ready = {each.name: each.node_name for each in group.status.nodes if each.ready} if group else {}
            planned = {each.role: copy.nodes(each) for each in copy.members}
            # A pod made before its node would take another's devices. A changed hint would restart the pod.
            if not present and not all(
                nodes and (ready.keys() >= set(nodes) or not own_nodes) for nodes in planned.values()
            ):
                state = group.status.condition("Ready") if group else None
                why = f": {state.message}" if state and not state.holds else ""
                return condition("ModelAccepted", False, "WaitingForNodes", f"its node is not ready{why}")
            hints: dict[str, list[str]] = {
                role: [ready[each] for each in nodes if each in ready] for role, nodes in planned.items()
            }
            as_set = (
                present[0]["kind"] == "LeaderWorkerSet" if present else apis.LEADER_WORKER_SETS in connection.informers
            )
            hints |= {role: nodes for each in present for role, nodes in each["hints"].items()}
            documents += copy.workloads(hints, own_nodes=own_nodes, as_set=as_set)
        try:
            await connection.apply([engines.namespace_for(replica.namespace), *documents])
        except ApiError as error:
            if not (error.is_invalid or error.code == 403):
                raise
            return condition("ModelAccepted", False, "Refused", f"the cluster refused its workload: {error}")
        wanted = {(each["kind"], key_of(each)) for each in documents}
        await connection.delete(e for e in _workloads(connection, replica) if (e["kind"], key_of(e)) not in wanted)
        return condition("ModelAccepted", True, "Accepted")

    def _cache_wait(self, replica: ModelReplica) -> str | None:
        if (named := replica.spec.model_cache_ref) is None:
            return None
        cache = self.store.get(ModelCache, (replica.namespace, named.name))
        here = (
            next((each for each in cache.status.clusters if each.name == replica.spec.cluster_name), None)
            if cache
            else None
        )
        state = ": ".join(filter(None, (here.phase, here.message))) if here else "not on its cluster yet"
        return None if here and here.phase == "Ready" else f"ModelCache {named.name} is {state}"

    async def _standing_pods(self, replica: ModelReplica, connection: Connection) -> list[Json]:
        """Without those of a gang that is being restarted."""
        pods = _owned(connection, apis.PODS, replica)
        stateful = {labels_of(each)[labels.WORKLOAD] for each in _owned(connection, apis.STATEFUL_SETS, replica)}
        for copy in (each for each in engines.copies_of(replica) if each.name in stateful) if stateful else ():
            own = [each for each in pods if labels_of(each).get(labels.WORKLOAD) == copy.name]
            if not await keep_together(connection, own, copy.size, self.clock.now()):
                pods = [each for each in pods if each not in own]
        return pods

    async def _publish(self, replica: ModelReplica, cluster: InferenceCluster, serving: Condition) -> None:
        present = self.store.stored(ModelEndpoint, replica.key)
        if present and not is_owned_by(present, replica):
            return
        if serving.holds or (present and serving.reason == "WaitingForRouting"):
            wanted = endpoint_of(replica, cluster)
            document = self.store.document(present) if present else None
            if not document or (labels_of(document), document["spec"]) != (labels_of(wanted), wanted["spec"]):
                await self.store.apply(ModelEndpoint, wanted)
        elif present:
            await self.store.delete(present)

    async def _delete(self, replica: Stored) -> float | None:
        if (endpoint := self.store.stored(ModelEndpoint, replica.key)) and is_owned_by(endpoint, replica):
            await self.store.delete(endpoint)
        name = (
            replica.spec.cluster_name if isinstance(replica, ModelReplica) else replica.labels.get(labels.CLUSTER, "")
        )
        if connection := self.connections.get(name):
            if isinstance(replica, ModelReplica) and _waits_for_cluster(replica):
                await self.store.report(replica, [condition("Ready", False, "Deleting", "its pods are being removed")])
            if not await drain(
                self.store,
                self.connections,
                connection,
                replica,
                _owned(connection, apis.PODS, replica),
                self.clock.now(),
            ):
                return _DRAIN_POLL_SECONDS
            workloads = _workloads(connection, replica)
            await connection.delete(each for each in workloads if not is_deleting(each))
            if workloads or _owned(connection, apis.PODS, replica):
                return RECHECK_SECONDS
        elif (cluster := self.store.stored(InferenceCluster, name)) and not _given_up(cluster):
            message = f"its pods cannot be removed until cluster {name} can be reached, or is deleted"
            await self.store.report(replica, [condition("Ready", False, "WaitingForCluster", message)])
            return RECHECK_SECONDS
        await self.store.remove_finalizer(replica)
        return None


def _waits_for_cluster(replica: ModelReplica) -> bool:
    return (ready := replica.status.condition("Ready")) is not None and ready.reason == "WaitingForCluster"


def _given_up(cluster: Stored) -> bool:
    return isinstance(cluster, InferenceCluster) and cluster.deleting and not cluster.is_ready()


def _owned(connection: Connection, api: apis.Api, replica: Stored) -> list[Json]:
    found = connection.labelled(api, labels.MODEL_REPLICA, owner_label(*replica.key))
    return [each for each in found if each["metadata"]["namespace"] == labels.workload_namespace(replica.namespace)]


def _workloads(connection: Connection, replica: Stored) -> list[Json]:
    return [each for api in _WORKLOADS for each in _owned(connection, api, replica)]
