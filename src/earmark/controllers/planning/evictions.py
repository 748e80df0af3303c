"""Carries out each NodeGroup's `spec.evictions` on its cluster. A replica that is listed is removed by the planner."""

import asyncio
import logging
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from earmark.api.base import Json
from earmark.api.core import is_deleting
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.node_group import Eviction, NodeGroup
from earmark.controllers.nodegroup import nodes
from earmark.controllers.nodegroup.hold_pods import is_hold_pod
from earmark.controllers.nodegroup.survey import groups_of
from earmark.controllers.planning.claimed_gpus import has_pods_to_keep_off
from earmark.controllers.planning.eviction_events import pod_notice
from earmark.controllers.planning.hold_taints import HoldTaints, Listed, hold_on
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.controller import RECHECK_SECONDS, Controller
from earmark.controllers.runtime.deadlines import delete_promptly, ends_promptly, last_grace_seconds
from earmark.controllers.runtime.events import event, record
from earmark.controllers.runtime.latest import Latest
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.planner.demand.cluster_pods import is_ordinary
from earmark.planner.plan import Plan

log = logging.getLogger(__name__)

_BATCH_SECONDS = 0.1
_POLL_SECONDS = 1.0
"""While a node is held. A look that finds nothing to do sends no request."""
_RETRY_TIME = timedelta(seconds=5)
"""Between two requests to evict a pod that a PodDisruptionBudget holds."""


@dataclass
class _Progress:
    """What has been done about one listed pod."""

    notice: str = ""
    asked_at: datetime | None = None


@dataclass
class _Cluster:
    """What is remembered of a cluster while it has a held node."""

    held: HoldTaints
    pods: dict[Key, _Progress] = field(default_factory=dict)


class PlannedEvictions(Controller):
    """The controller that holds each node which work has to leave, and then evicts the ordinary pods that are listed.

    Its key is a cluster's. It needs no cloud, so it goes on while one fails.
    """

    name = "PlannedEvictions"

    def __init__(self, store: Store, connections: Connections, clock: Clock, latest_plan: Latest[Plan]) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clock = clock
        self.latest_plan = latest_plan
        self._clusters: dict[str, _Cluster] = {}
        store.on([NodeGroup], self._group_changed)
        connections.on([apis.NODES], self._node_changed)
        connections.on([apis.PODS], self._pod_changed)
        latest_plan.subscribe(self._planned)

    def _group_changed(self, group: Stored) -> None:
        if isinstance(group, NodeGroup) and group.spec.evictions:
            self.queue.add(("", group.spec.cluster_name))

    def _node_changed(self, cluster: str, node: Json) -> None:
        if hold_on(node):
            self.queue.add_after(("", cluster), _BATCH_SECONDS)

    def _pod_changed(self, cluster: str, pod: Json) -> None:
        if (cluster in self._clusters and not pod["spec"].get("nodeName")) or is_hold_pod(pod):
            self.queue.add_after(("", cluster), _BATCH_SECONDS)

    def _planned(self, plan: Plan) -> None:
        groups = (group for group in plan.groups if group.evictions or has_pods_to_keep_off(plan, group))
        for cluster in {*self._clusters, *(group.cluster for group in groups)}:
            self.queue.add(("", cluster))

    async def reconcile(self, key: Key) -> float | None:
        _, name = key
        if (connection := self.connections.get(name)) is None:
            self._clusters.pop(name, None)
            return RECHECK_SECONDS if self.store.stored(InferenceCluster, name) else None
        cluster = self._clusters.setdefault(name, _Cluster(HoldTaints(self.store, name)))
        listed = self._listed(name)
        if not (held := cluster.held.observe(connection, listed, self.latest_plan.value)):
            del self._clusters[name]
            return None
        keys = ((entry.namespace, entry.name) for entries in listed.values() for entry in entries)
        cluster.pods = {key: cluster.pods.get(key, _Progress()) for key in keys}
        steps = (self._reconcile_node(connection, cluster, node, listed) for node in held)
        for outcome in await asyncio.gather(*steps, return_exceptions=True):  # One that fails holds up no other.
            if outcome:
                raise outcome
        return _POLL_SECONDS

    def _listed(self, cluster: str) -> Listed:
        """Return the stored entries, but for those of a group that the planner leaves alone and so cannot withdraw."""
        plan, listed = self.latest_plan.value, Listed()
        for group in groups_of(self.store, cluster):
            planned = plan.state.groups.get(group.name) if plan else None
            if group.spec.evictions and not (planned and planned.frozen):
                node_names = {node.name: node.node_name for node in group.status.nodes}
                for entry in group.spec.evictions:
                    if entry.node in node_names:
                        listed.setdefault(node_names[entry.node], []).append(entry)
        return listed

    async def _reconcile_node(self, connection: Connection, cluster: _Cluster, name: str, listed: Listed) -> None:
        await cluster.held.reconcile(connection, name)
        # A new leader evicts only once it has planned, since the work that waited may have gone meanwhile.
        if self.latest_plan.value is None or not cluster.held.is_in_force(name, self.clock.now()):
            return
        for entry in listed.get(name, ()):
            pod = connection.get(apis.PODS, (entry.namespace, entry.name)) if entry.kind == "Pod" else None
            if pod and pod["spec"].get("nodeName") == name and is_ordinary(pod):
                await cluster.held.keep_off(connection, name, pod)
                await self._evict(connection, entry, pod, cluster.pods[key_of(pod)])

    async def _evict(self, connection: Connection, entry: Eviction, pod: Json, progress: _Progress) -> None:
        """Take the next step for one pod: tell it, ask for its eviction once that is due, and delete it at the end."""
        now = self.clock.now()
        if ends_promptly(pod, now):
            return
        if (notice := pod_notice(entry, now)) != progress.notice:
            about = {"apiVersion": "v1", "kind": "Pod"} | pod
            await record(connection.client, event(about, "Warning", entry.reason, notice, now, occasion="eviction"))
            progress.notice, progress.asked_at = notice, None
        if progress.asked_at and now - progress.asked_at < _RETRY_TIME:  # A new stage has a new notice.
            return
        if now >= entry.deadline:
            await _stop(connection, pod)
        elif entry.is_due and not is_deleting(pod):
            await nodes.evict(connection.client, pod)
        progress.asked_at = now


async def _stop(connection: Connection, cached: Json) -> None:
    """Stop a pod that is past its deadline. Eviction is tried first, since a Job can tell that from a failure."""
    pod = await connection.client.get(apis.PODS, key_of(cached))  # The cache does not have its grace period.
    if pod and pod["metadata"]["uid"] == cached["metadata"]["uid"]:
        await nodes.evict(connection.client, pod, gracePeriodSeconds=last_grace_seconds(pod))
        await delete_promptly(connection.client, pod)
        log.info("pod stopped at its deadline namespace=%s name=%s", *key_of(pod))
