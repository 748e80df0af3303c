"""Acts on the plan for ordinary pods that are pending."""

from typing import NamedTuple

from earmark.api import labels
from earmark.api.kinds import only
from earmark.api.node_group import NodeGroup
from earmark.controllers.nodegroup.nodes import tolerate
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.events import event
from earmark.controllers.runtime.latest import Latest
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key
from earmark.planner.plan import Plan
from earmark.workloads.nodes import restriction

_REPEAT_SECONDS = 1800
"""An event lasts an hour, so it is written again before that."""


class _SentEvent(NamedTuple):
    message: str
    repeat_at: float


class Pods(Controller):
    """The controller that gives an event to each pod that gets no node.

    It also adds a toleration to each pod whose node is in a restricted reservation. Its key is a cluster's.
    """

    name = "Pods"

    def __init__(self, store: Store, connections: Connections, clock: Clock, latest_plan: Latest[Plan]) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clock = clock
        self.latest_plan = latest_plan
        self._sent: dict[str, dict[str, _SentEvent]] = {}
        """By cluster and the pod's uid."""
        latest_plan.subscribe(self._planned)

    def _planned(self, plan: Plan) -> None:
        for cluster, unplaced in plan.unschedulable.items():
            if unplaced or plan.nominated[cluster] or self._sent.get(cluster):
                self.queue.add(("", cluster))

    async def reconcile(self, key: Key) -> None:
        _, cluster = key
        plan, connection = self.latest_plan.value, self.connections.get(cluster)
        if plan and connection:
            await self._add_tolerations(plan, cluster, connection)
            await self._send_events(plan, cluster, connection)

    async def _add_tolerations(self, plan: Plan, cluster: str, connection: Connection) -> None:
        groups = only(NodeGroup, self.store.labelled(NodeGroup, labels.CLUSTER, cluster))
        taints = {node: taint for group in groups if (taint := restriction(group)) for node in group.spec.nodes}
        for pod, node in plan.nominated.get(cluster, {}).items():
            if node in taints and not pod.node_name and (document := connection.get(apis.PODS, pod.key)):
                await tolerate(connection, document, taints[node])

    async def _send_events(self, plan: Plan, cluster: str, connection: Connection) -> None:
        sent = self._sent.setdefault(cluster, {})
        still_pending = set()
        for pod, problem in plan.unschedulable.get(cluster, {}).items():
            document = connection.get(apis.PODS, pod.key)
            if document is None or document["spec"].get("nodeName"):
                continue
            uid = document["metadata"]["uid"]
            still_pending.add(uid)
            last = sent.get(uid)
            if last is None or last.message != problem.message or self.clock.monotonic() > last.repeat_at:
                pod_document = {"apiVersion": "v1", "kind": "Pod"} | document
                await connection.client.apply(event(pod_document, "Warning", *problem, self.clock.now()))
                sent[uid] = _SentEvent(problem.message, self.clock.monotonic() + _REPEAT_SECONDS)
        self._sent[cluster] = {uid: sent[uid] for uid in still_pending}
