"""Holds a node's GPUs, with a taint, for the work that they are being freed for.

A Job or a ReplicaSet makes a new pod as soon as one is evicted. Without the taint, the scheduler would bind that pod to
the freed GPUs before the waiting work's pod exists, and the eviction would be repeated for ever.
"""

import itertools
import logging
import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import is_deleting
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import Eviction
from earmark.controllers.model.replica_workloads import owned
from earmark.controllers.nodegroup import nodes
from earmark.controllers.nodegroup.hold_pods import hold_pod, is_hold_pod, tolerates_any_hold
from earmark.controllers.planning.claimed_gpus import ClaimedNodes
from earmark.controllers.runtime.connections import Connection
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.planner.demand.cluster_pods import is_ordinary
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
    """When work that has to leave, or that must be kept off, was last seen."""
    in_force_at: datetime
    alongside: frozenset[Key] = frozenset()
    """All the work that had to leave the cluster's nodes when this one's last did."""


class _Awaited(NamedTuple):
    """The work that a plan means for one node, and that is not bound yet."""

    pending: list[Json]
    """The pods that may be bound now."""
    is_more_to_come: bool


class HoldTaints:
    """Adds and removes one cluster's taints, and gives tolerations to the pods that the plan means for held nodes."""

    def __init__(self, store: Store, cluster: str) -> None:
        self._store, self._cluster = store, cluster
        self._holds: dict[str, _Hold] = {}
        """By Node."""
        self._claimed_nodes = ClaimedNodes(cluster)
        self._listed: Listed = {}
        self._leaving: frozenset[Key] = frozenset()
        self._claimed: set[str] = set()
        self._plan: Plan | None = None
        self._planned: dict[str, Node] = {}
        """That plan's nodes in this cluster, by the name of their Node."""

    def observe(self, connection: Connection, listed: Listed, plan: Plan | None) -> list[str]:
        """Take note of the entries and the plan, and return the Nodes that are held or are to be."""
        present = {name: node for (_, name), node in connection.informers[apis.NODES].objects.items()}
        held = {name for name, node in present.items() if hold_on(node)}
        self._holds = {name: hold for name, hold in self._holds.items() if name in held}
        self._listed = listed
        # The NodeGroups are written before their plan is published, so the latest plan may still have other entries.
        groups = [group for group in plan.groups if group.cluster == self._cluster] if plan else []
        entries = itertools.chain(*listed.values(), *(group.evictions for group in groups))
        self._leaving = frozenset((entry.namespace, entry.name) for entry in entries)
        if plan:
            self._claimed = self._claimed_nodes.to_hold(plan, held, self._store.clock.now())
        if plan and plan is not self._plan:
            self._plan, self._planned = plan, {node.node_name: node for one in groups for node in one.nodes.values()}
        with_hold_pods = (pod["spec"]["nodeName"] for pod in _hold_pods(connection))
        return sorted(present.keys() & {*held, *listed, *self._claimed, *with_hold_pods})

    def is_in_force(self, name: str, now: datetime) -> bool:
        """Return whether the scheduler can be taken to know that a Node is held."""
        return name in self._holds and now >= self._holds[name].in_force_at

    async def reconcile(self, connection: Connection, name: str) -> None:
        """Bring one Node's taint, and the tolerations of the pods that are meant for it, up to date."""
        if (node := connection.get(apis.NODES, ("", name))) is None:
            return
        now, is_listed = self._store.clock.now(), name in self._listed
        if (taint := hold_on(node)) is None:
            if not (is_listed or name in self._claimed):
                await connection.delete(_hold_pods(connection, name))
                return
            # With a value of its own, it is not tolerated by a pod that was meant for another node or an earlier hold.
            taint = {"key": labels.HELD, "value": secrets.token_hex(4), "effect": "NoSchedule"}
            await nodes.set_taint(connection, node, labels.HELD, taint)
            self._holds[name] = _Hold(now, self._store.clock.now() + _SCHEDULER_LAG)
            log.info("node held cluster=%s node=%s", self._cluster, name)
        hold = self._holds.setdefault(name, _Hold(now, now))
        if is_listed:
            hold.alongside = self._leaving
        # A replica of several nodes is placed only once the last of them is free.
        has_free_devices = name in self._planned and self._planned[name].free[0] > 0
        waits_for_others = has_free_devices and not hold.alongside.isdisjoint(self._leaving)
        if is_needed := is_listed or waits_for_others or name in self._claimed:
            hold.needed_at = now
        pending, is_more_to_come = self._awaited(connection, name)
        stays = is_needed or (bool(pending or is_more_to_come) and now < hold.needed_at + _BINDING_TIME)
        could_be_repelled = (pod for pod in pending if is_ordinary(pod) and tolerates_any_hold(pod))
        if not stays or (not is_listed and any(could_be_repelled)):
            await connection.delete(_hold_pods(connection, name))
        if stays:
            for pod in pending:
                await nodes.tolerate(connection, pod, taint)
        else:
            await nodes.set_taint(connection, node, labels.HELD, None)
            log.info("node no longer held cluster=%s node=%s", self._cluster, name)

    async def keep_off(self, connection: Connection, name: str, evicted: Json) -> None:
        """Make sure that the successors of a pod that is about to be evicted will not be bound to its Node."""
        if tolerates_any_hold(evicted) and (node := connection.get(apis.NODES, ("", name))):
            pod = hold_pod(node, evicted)
            if connection.get(apis.PODS, key_of(pod)) is None:
                connection.informers[apis.PODS].remember(await connection.client.apply(pod))

    def _awaited(self, connection: Connection, name: str) -> _Awaited:
        if self._plan is None or (node := self._planned.get(name)) is None:
            return _Awaited([], is_more_to_come=self._plan is None)
        is_more_to_come = any(entry.node == node.name for entry in node.group.evictions)
        nominated = [pod for pod in node.pods if pod in self._plan.nominated.get(self._cluster, ())]
        allowed = [pod for pod in nominated if not self._claimed_nodes.must_wait(pod, node)]
        is_more_to_come |= len(allowed) < len(nominated)
        pods = [connection.get(apis.PODS, pod.key) for pod in allowed]
        for replica in dict.fromkeys(node.replicas):
            stored = self._store.get(ModelReplica, replica.key)
            if stored and not stored.deleting:
                made = [pod for pod in owned(connection, stored, apis.PODS) if not is_deleting(pod)]
                is_more_to_come |= len(made) < sum(len(assignment.nodes) for assignment in replica.assignments)
                pods += made
        pending = [pod for pod in pods if pod and not (pod["spec"].get("nodeName") or is_deleting(pod))]
        return _Awaited(pending, is_more_to_come)


def _hold_pods(connection: Connection, node: str | None = None) -> list[Json]:
    pods = filter(is_hold_pod, connection.labelled(apis.PODS, labels.HELD, "true"))
    return [pod for pod in pods if pod["spec"]["nodeName"] and node in (None, pod["spec"]["nodeName"])]
