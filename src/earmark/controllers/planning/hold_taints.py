"""Holds a node's GPUs, with a taint, for the work that they are being freed for.

A Job or a ReplicaSet makes a new pod as soon as one is evicted. Without the taint, the scheduler would bind that pod to
the freed GPUs before the waiting work's pod exists, and the eviction would be repeated for ever.
"""

import logging
import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import is_deleting
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import Eviction
from earmark.controllers.model.replica_workloads import owned
from earmark.controllers.nodegroup import nodes
from earmark.controllers.runtime.connections import Connection
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key
from earmark.planner.plan import Plan
from earmark.planner.state.node import Node

log = logging.getLogger(__name__)

_BINDING_TIME = timedelta(minutes=2)
"""How long a node is held, once its GPUs are free, for work that is planned onto it and is not bound yet."""
_SCHEDULER_LAG = timedelta(seconds=1)
"""The scheduler watches Nodes and pods apart, so it could see a pod go before it sees the taint."""

Listed = dict[str, list[Eviction]]
"""The entries of a cluster's NodeGroups, by the name of their Kubernetes Node."""


def hold_on(node: Json) -> Json | None:
    """Return a Node's taint `labels.HELD`, if it has one."""
    return next((taint for taint in node["spec"].get("taints") or () if taint["key"] == labels.HELD), None)


@dataclass
class _Hold:
    """What is remembered of one held Node. After a restart it starts again, which only holds the node for longer."""

    needed_at: datetime
    """When work that has to leave was last seen."""
    in_force_at: datetime
    alongside: frozenset[Key] = frozenset()
    """All the work that had to leave the cluster's nodes when this one's last did."""


class HoldTaints:
    """Adds and removes one cluster's taints, and gives tolerations to the pods that the plan means for held nodes."""

    def __init__(self, store: Store, cluster: str) -> None:
        self._store, self._cluster = store, cluster
        self._holds: dict[str, _Hold] = {}
        """By Node."""
        self._listed: Listed = {}
        self._leaving: frozenset[Key] = frozenset()
        self._planned: tuple[Plan | None, dict[str, Node]] = None, {}
        """A plan, and its nodes in this cluster by the name of their Node."""

    def observe(self, connection: Connection, listed: Listed) -> list[str]:
        """Take note of the entries, and return the Nodes that are held or are to be."""
        self._listed = listed
        self._leaving = frozenset((entry.namespace, entry.name) for entries in listed.values() for entry in entries)
        found = {
            name
            for (_, name), node in connection.informers[apis.NODES].objects.items()
            if name in listed or hold_on(node)
        }
        self._holds = {name: hold for name, hold in self._holds.items() if name in found}
        return sorted(found)

    def is_in_force(self, name: str, now: datetime) -> bool:
        """Return whether the scheduler can be taken to know that a Node is held."""
        return name in self._holds and now >= self._holds[name].in_force_at

    async def reconcile(self, connection: Connection, name: str, plan: Plan | None) -> None:
        """Bring one Node's taint, and the tolerations of the pods that are meant for it, up to date."""
        if (node := connection.get(apis.NODES, ("", name))) is None:
            return
        now, listed, leaving = self._store.clock.now(), self._listed, self._leaving
        if (taint := hold_on(node)) is None:
            self._holds.pop(name, None)
            if name not in listed:
                return
            # With a value of its own, it is not tolerated by a pod that was meant for another node or an earlier hold.
            taint = {"key": labels.HELD, "value": secrets.token_hex(4), "effect": "NoSchedule"}
            await nodes.set_taint(connection, node, labels.HELD, taint)
            self._holds[name] = _Hold(now, self._store.clock.now() + _SCHEDULER_LAG)
            log.info("node held cluster=%s node=%s", self._cluster, name)
        hold = self._holds.setdefault(name, _Hold(now, now))
        if name in listed:
            hold.alongside = leaving
        # A replica of several nodes is placed only once the last of them is free.
        is_needed = name in listed or bool(plan and plan.unplaced and not hold.alongside.isdisjoint(leaving))
        if is_needed:
            hold.needed_at = now
        pending, is_awaited = self._awaited(connection, plan, name) if plan else ([], True)
        if is_needed or (is_awaited and now < hold.needed_at + _BINDING_TIME):
            for pod in pending:
                await nodes.tolerate(connection, pod, taint)
        else:
            await nodes.set_taint(connection, node, labels.HELD, None)
            log.info("node no longer held cluster=%s node=%s", self._cluster, name)

    def _awaited(self, connection: Connection, plan: Plan, name: str) -> tuple[list[Json], bool]:
        """Return the pending pods that the plan means for a Node, and whether any pod, made or not, is awaited."""
        if (node := self._planned_nodes(plan).get(name)) is None:
            return [], False
        # The NodeGroups are written before their plan is published, so this may be the plan before.
        are_more_to_come = any(entry.node == node.name for entry in node.group.evictions)
        nominated = plan.nominated.get(self._cluster, {})
        pods = [connection.get(apis.PODS, pod.key) for pod in node.pods if pod in nominated]
        for replica in dict.fromkeys(node.replicas):
            stored = self._store.get(ModelReplica, replica.key)
            if stored and not stored.deleting:
                made = [pod for pod in owned(connection, stored, apis.PODS) if not is_deleting(pod)]
                are_more_to_come |= len(made) < sum(len(assignment.nodes) for assignment in replica.assignments)
                pods += made
        pending = [pod for pod in pods if pod and not (pod["spec"].get("nodeName") or is_deleting(pod))]
        return pending, are_more_to_come or bool(pending)

    def _planned_nodes(self, plan: Plan) -> dict[str, Node]:
        if self._planned[0] is not plan:
            groups = (group for group in plan.groups if group.cluster == self._cluster)
            self._planned = plan, {node.node_name: node for group in groups for node in group.nodes.values()}
        return self._planned[1]
