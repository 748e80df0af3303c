"""Writes a plan as NodeGroups and ModelReplicas, and remembers which replicas the API server refuses."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Iterable, Iterator
from graphlib import TopologicalSorter
from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.kinds import parse
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup, NodeGroupSpec
from earmark.api.reasons import ConditionReason, Problem
from earmark.controllers.planning.eviction_events import Notice, move_notice, removal_notice
from earmark.controllers.planning.write_order import (
    ApplyGroup,
    ApplyReplica,
    DeleteGroup,
    DeleteReplica,
    RecordBackoffs,
    Write,
    write_order,
)
from earmark.controllers.runtime.events import event, record
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.kube.errors import ApiError, KubeError
from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import REPLACING, Replica
from earmark.planner.output import manifests
from earmark.planner.plan import Plan
from earmark.planner.snapshot import Snapshot
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.moves import nodes_of
from earmark.planner.state.node import Group

log = logging.getLogger(__name__)

_WRITES_AT_ONCE = 8


class _Refusal(NamedTuple):
    """A replica that the API server would not take."""

    generation: int
    """Of its deployment."""
    document: Json
    message: str


class PlanWriter:
    """Turns plans into writes to the control plane."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._refused: dict[Key, _Refusal] = {}
        """By deployment."""
        self._as_stored: dict[str, tuple[NodeGroupSpec, Json]] = {}
        """By node group: a stored spec, and the document that it was found to equal."""
        self._labelled: dict[Key, object] = {}
        """By deployment: what its replicas' labels were last checked against."""
        self._placements: object = None

    async def retry_refused(self) -> None:
        """Forget each refusal whose deployment has changed, or whose replica a dry run now accepts."""
        for key, (generation, document, _) in list(self._refused.items()):
            deployment = self.store.get(ModelDeployment, key)
            try:
                if deployment and deployment.generation == generation:
                    await self.store.client.apply(document, dry_run=True)
                del self._refused[key]
            except ApiError:
                continue

    def without_refused(self, fleet: Snapshot) -> Snapshot:
        """Mark the deployments whose replicas are refused, as by a ResourceQuota, so that no node is kept for them."""
        demands = [
            dataclasses.replace(demand, problem=Problem(ConditionReason.REPLICA_REFUSED, refusal.message))
            if (refusal := self._refused.get(demand.key))
            else demand
            for demand in fleet.demands
        ]
        return dataclasses.replace(fleet, demands=demands)

    async def carry_out(self, result: Plan) -> bool:
        """Write a plan, and return whether all of it was accepted. A write that fails stops only what depends on it."""
        unused = [result.state.groups[name] for name in _unused_group_names(result)]
        changed = [group for group in (*result.groups, *unused) if not group.frozen and self._differs(group)]
        prerequisites = write_order(result, changed, unused)
        order = TopologicalSorter(prerequisites)
        order.prepare()
        accepted = 0
        while ready := order.get_ready():  # A write that is never marked as done keeps its dependants from being ready.
            outcomes = await _gather(self._perform(result, write) for write in ready)
            order.done(*(write for write, is_accepted in zip(ready, outcomes, strict=True) if is_accepted))
            accepted += sum(outcomes)
        await _gather(self._relabel(result))
        return accepted == len(prerequisites)

    async def _perform(self, result: Plan, write: Write) -> None:
        match write:
            case ApplyGroup(group, is_dry_run):
                await self._write_group(group, dry_run=is_dry_run)
            case ApplyReplica(replica, is_dry_run):
                await self._write_replica(result, replica, dry_run=is_dry_run)
            case DeleteGroup(group):
                if group.stored:
                    await self.store.delete(group.stored)
            case DeleteReplica(replica):
                if stored := self.store.stored(ModelReplica, replica.key):
                    await self.store.delete(stored)
                    reason = result.removed[replica].reason.value
                    log.info("replica removed namespace=%s name=%s reason=%r", *replica.key, reason)
                    await self._announce(replica, "Warning", removal_notice(result, replica))
            case RecordBackoffs(key):
                await self._write_backoffs(result.deployments[key].demand)

    async def _write_backoffs(self, demand: Demand) -> None:
        status = {"startBackoffs": [backoff.dump() for backoff in demand.backoffs] or None}
        await self.store.patch(demand.source, {"metadata": {"uid": demand.source.uid}, "status": status}, "status")
        log.info("start back-offs recorded namespace=%s name=%s count=%d", *demand.key, len(demand.backoffs))

    def _differs(self, group: Group) -> bool:
        """Return whether a group must be written. Parsing is slow, so a spec that was found equal is remembered."""
        spec = manifests.node_group(group)["spec"]
        if group.stored and (
            self._as_stored.get(group.name) == (group.stored.spec, spec)
            or parse(NodeGroupSpec, spec) == group.stored.spec
        ):
            self._as_stored[group.name] = group.stored.spec, spec
            return False
        self._as_stored.pop(group.name, None)
        return True

    async def _write_group(self, group: Group, *, dry_run: bool) -> None:
        document, stored = manifests.node_group(group), group.stored
        if stored:  # The write then fails, where it would otherwise bring back a group that has just been deleted.
            document["metadata"]["uid"] = stored.uid
        is_finalized = stored is not None and stored.deleting and labels.FINALIZER not in stored.metadata.finalizers
        if not is_finalized:
            document["metadata"]["finalizers"] = [labels.FINALIZER]
        if dry_run:
            await self.store.client.apply(document, dry_run=True)
        else:
            await self.store.apply(NodeGroup, document)
            # An apply leaves a field that another manager owns too, as the tool that restored a backup does.
            if not group.evictions and (applied := self.store.get(NodeGroup, group.name)) and applied.spec.evictions:
                await self.store.patch(applied, {"spec": {"evictions": None}})
            log.info("node group sized name=%s size=%d", group.name, document["spec"]["size"])

    async def _write_replica(self, result: Plan, replica: Replica, *, dry_run: bool) -> None:
        document, demand = manifests.model_replica(result, replica), result.written[replica].demand
        document["metadata"]["finalizers"] = [labels.FINALIZER]
        try:
            if dry_run:
                await self.store.client.apply(document, dry_run=True)
                return
            if any(stored.name == replica.name for stored in result.written[replica].existing):
                await self.store.apply(ModelReplica, document)
            else:  # This fails if the name has been taken since the snapshot. The next plan then chooses another.
                await self.store.create(ModelReplica, document)
        except ApiError as error:
            if error.is_invalid or error.code == 403:
                self._refused[demand.key] = _Refusal(demand.source.generation, document, str(error))
            raise
        log.info("replica placed namespace=%s name=%s cluster=%s", replica.namespace, replica.name, replica.cluster)
        await self._announce(replica, "Normal", move_notice(result, replica))

    async def _announce(self, replica: Replica, type: str, notice: Notice | None) -> None:
        """Record an Event about a replica on its deployment, which outlasts it."""
        deployment = self.store.get(ModelDeployment, replica.deployment_key) if notice else None
        if notice and deployment and (document := self.store.document(deployment)):
            now = self.store.clock.now()
            await record(self.store.client, event(document, type, *notice, now, f"{replica.name}/{type}/{now}"))

    def _relabel(self, result: Plan) -> Iterable[Awaitable[None]]:
        """Yield the patches to replicas that stay, skipping each deployment that is as it was at the last check."""
        placements = [(name, cluster.spec.placement) for name, cluster in result.snapshot.supply.clusters.items()]
        before = self._labelled if placements == self._placements else {}
        self._labelled, self._placements = {}, placements
        for key, deployment in result.deployments.items():
            inputs = deployment.demand, deployment.existing, deployment.spares
            patches = [] if before.get(key) == inputs else list(self._patches(result, deployment))
            yield from (self.store.patch(replica, patch) for replica, patch in patches)
            if not patches:
                self._labelled[key] = inputs

    def _patches(self, result: Plan, deployment: DeploymentState) -> Iterator[tuple[ModelReplica, Json]]:
        """Yield the changes that are made in place: labels, which steer services, and the marks of moves and spares."""
        existing = {replica.name for replica in deployment.existing}
        for replica in deployment.kept:
            stored = self.store.get(ModelReplica, (replica.namespace, replica.name))
            if stored and replica.cluster in result.snapshot.supply.clusters and replica not in result.written:
                if stored.labels != (wanted := manifests.replica_labels(result, deployment.demand, replica)):
                    yield stored, {"metadata": {"labels": dict.fromkeys(stored.labels) | wanted}}
                elif stored.is_spare != (is_spare := replica in result.spares):
                    yield stored, {"metadata": {"annotations": {labels.SPARE: "true" if is_spare else None}}}
                elif _has_ended_its_move(replica, existing):
                    yield stored, {"metadata": {"annotations": dict.fromkeys((labels.REPLACES, labels.MOVE_REASON))}}


def _has_ended_its_move(replica: Replica, existing: set[str]) -> bool:
    """Return whether a move's record can go. A gang that left outdated nodes keeps it, to return before other work."""
    if not (replica.move and replica.ready) or replica.move.replaces in existing:
        return False
    return not (replica.move.reason in REPLACING and len(nodes_of([replica])) > 1)


def _unused_group_names(result: Plan) -> list[str]:
    kept = {group.name for group in result.groups}
    return [stored.name for stored in result.snapshot.groups if stored.name not in kept]


async def _gather(writes: Iterable[Awaitable[None]]) -> list[bool]:
    """Make the writes, a few at a time, and return whether each was accepted. One that is refused stops no other."""
    outcomes: dict[int, bool] = {}
    pending = enumerate(writes)

    async def work() -> None:
        for index, write in pending:
            try:
                await write
                outcomes[index] = True
            except KubeError as error:
                log.warning("write failed error=%s", error)
                outcomes[index] = False

    await asyncio.gather(*(work() for _ in range(_WRITES_AT_ONCE)))
    return [outcomes[index] for index in range(len(outcomes))]
