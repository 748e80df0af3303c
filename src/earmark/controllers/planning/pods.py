"""Pending pods: an event for each that gets no node, and a toleration for each that gets a restricted one."""

from datetime import datetime

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.node_group import NodeGroup
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.latest import Latest
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key
from earmark.planner.plan import Plan
from earmark.workloads.nodes import restriction

_REPEAT_SECONDS = 1800
"""An event lasts an hour."""


class Pods(Controller):
    name = "Pods"

    def __init__(self, store: Store, connections: Connections, clock: Clock, latest_plan: Latest[Plan]) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clock = clock
        self.latest_plan = latest_plan
        self._said: dict[str, dict[str, tuple[str, float]]] = {}
        latest_plan.subscribe(self._planned)

    def _planned(self, plan: Plan) -> None:
        for name, unplaced in plan.unplaced_pods.items():
            if unplaced or plan.nominated[name] or self._said.get(name):
                self.queue.add(("", name))

    async def reconcile(self, key: Key) -> None:
        plan, cluster = self.latest_plan.value, key[1]
        if plan is None or (connection := self.connections.get(cluster)) is None:
            return
        groups = (
            each for each in self.store.labelled(NodeGroup, labels.CLUSTER, cluster) if isinstance(each, NodeGroup)
        )
        taints = {node: taint for each in groups if (taint := restriction(each)) for node in each.spec.nodes}
        for pod, node in plan.nominated.get(cluster, {}).items():
            if node in taints and not pod.node_name and (document := connection.get(apis.PODS, pod.key)):
                await _tolerate(connection, document, taints[node])
        said, waiting = self._said.setdefault(cluster, {}), set()
        for pod, message in plan.unplaced_pods.get(cluster, {}).items():
            if (document := connection.get(apis.PODS, pod.key)) and not document["spec"].get("nodeName"):
                waiting.add(uid := document["metadata"]["uid"])
                if uid not in said or said[uid][0] != message or said[uid][1] < self.clock.monotonic():
                    await connection.client.apply(_event(document, message, self.clock.now()))
                    said[uid] = message, self.clock.monotonic() + _REPEAT_SECONDS
        self._said[cluster] = {uid: said[uid] for uid in waiting}


async def _tolerate(connection: Connection, pod: Json, taint: Json) -> None:
    toleration, present = taint | {"operator": "Equal"}, pod["spec"].get("tolerations", [])
    if toleration not in present:
        unchanged = {"resourceVersion": pod["metadata"]["resourceVersion"]}
        patch = {"metadata": unchanged, "spec": {"tolerations": [*present, toleration]}}
        connection.informers[apis.PODS].remember(await connection.client.patch(apis.PODS, apis.key_of(pod), patch))


def _event(pod: Json, message: str, now: datetime) -> Json:
    about = {"apiVersion": "v1", "kind": "Pod"} | {each: pod["metadata"][each] for each in ("namespace", "name", "uid")}
    return apis.EVENTS.new(
        (about["namespace"], labels.derived_name(about["name"], about["uid"], limit=253, digits=16)),
        involvedObject=about,
        type="Warning",
        reason="Unsupported" if message.startswith("Unsupported") else "NoNode",
        message=message[:1024],
        source={"component": "earmark"},
        lastTimestamp=f"{now:%Y-%m-%dT%H:%M:%SZ}",
    )
