"""Writes a plan as NodeGroups and ModelReplicas, and remembers which replicas the API server refuses."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Iterable, Iterator

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.kinds import parse
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup, NodeGroupSpec
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.kube.errors import ApiError, KubeError
from earmark.planner.demand.replicas import Replica
from earmark.planner.output import manifests
from earmark.planner.plan import Plan
from earmark.planner.snapshot import Snapshot
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.group import Group

log = logging.getLogger(__name__)

_WRITES_AT_ONCE = 8


class PlanWriter:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._refused: dict[Key, tuple[int, Json, str]] = {}
        """By deployment: its generation, a replica that the API server would not take, and why."""
        self._as_stored: dict[str, tuple[NodeGroupSpec, Json]] = {}
        """By node group: a stored spec, and the document that it was found to equal."""
        self._labelled: dict[Key, object] = {}
        """By deployment: what its replicas' labels were last checked against."""
        self._placements: object = None

    async def retry_refused(self) -> None:
        for key, (generation, document, _) in list(self._refused.items()):
            deployment = self.store.get(ModelDeployment, key)
            try:
                if deployment and deployment.generation == generation:
                    await self.store.client.apply(document, dry_run=True)
                del self._refused[key]
            except ApiError:
                continue

    def without_refused(self, fleet: Snapshot) -> Snapshot:
        """No node is kept up for a replica that cannot be created, such as one over a ResourceQuota."""
        demands = [
            dataclasses.replace(each, problem=("ReplicaRefused", self._refused[each.key][2]))
            if each.key in self._refused
            else each
            for each in fleet.demands
        ]
        return dataclasses.replace(fleet, demands=demands)

    async def carry_out(self, result: Plan) -> bool:
        """Nodes come before the replicas that name them, and a replica's replacement before its removal."""
        groups = [each for each in result.groups if not each.frozen]
        groups.sort(key=_grows)  # A slot is given up before it is given out.
        outcomes = await _gather(self._write_group(each) for each in groups if not _grows(each))
        kept = {each.name for each in result.groups}
        unused = [each for each in result.snapshot.groups if each.name not in kept]
        emptied = await _gather(self._write_group(result.state.groups[each.name]) for each in unused)
        outcomes += await _gather(self._write_group(each) for each in groups if _grows(each))
        failed = {group.name for group, written in zip(groups, outcomes, strict=True) if not written}
        seated = [each for each in result.written if not any(seat.group in failed for seat in each.assignments)]
        outcomes = await _gather(self._write_replica(result, each) for each in seated)
        written = {replica for replica, done in zip(seated, outcomes, strict=True) if done}
        stalled = {(each.namespace, each.deployment) for each in result.written if each not in written}
        gone = [
            self.store.stored(ModelReplica, (each.namespace, each.name))
            for each in result.removed
            if (each.namespace, each.deployment) not in stalled
        ]
        deleted = await _gather(self.store.delete(each) for each in (*gone, *unused) if each)
        await _gather(self._relabel(result))
        return not failed and not stalled and all(emptied) and all(deleted)

    async def _write_group(self, group: Group) -> None:
        document = manifests.node_group(group)
        if group.stored and (
            self._as_stored.get(group.name) == (group.stored.spec, document["spec"])
            or parse(NodeGroupSpec, document["spec"]) == group.stored.spec
        ):
            self._as_stored[group.name] = group.stored.spec, document["spec"]
            return
        self._as_stored.pop(group.name, None)
        if group.stored:  # Fails, where it would otherwise bring back a group that has just been deleted.
            document["metadata"]["uid"] = group.stored.uid
        if not (group.stored and group.stored.deleting and labels.FINALIZER not in group.stored.metadata.finalizers):
            document["metadata"]["finalizers"] = [labels.FINALIZER]
        await self.store.apply(NodeGroup, document)
        log.info("node group sized name=%s size=%d", group.name, document["spec"]["size"])

    async def _write_replica(self, result: Plan, replica: Replica) -> None:
        document, demand = manifests.model_replica(result, replica), result.written[replica].demand
        document["metadata"]["finalizers"] = [labels.FINALIZER]
        try:
            await self.store.apply(ModelReplica, document)
        except ApiError as error:
            if error.is_invalid or error.code == 403:
                self._refused[demand.key] = demand.source.generation, document, str(error)
            raise
        log.info("replica placed namespace=%s name=%s cluster=%s", replica.namespace, replica.name, replica.cluster)

    def _relabel(self, result: Plan) -> Iterable[Awaitable[None]]:
        placements = [(name, each.spec.placement) for name, each in result.snapshot.supply.clusters.items()]
        before = self._labelled if placements == self._placements else {}
        self._labelled, self._placements = {}, placements
        for key, standing in result.deployments.items():
            state = standing.demand, standing.existing
            patches = [] if before.get(key) == state else list(self._patches(result, standing))
            yield from (self.store.patch(*each) for each in patches)
            if not patches:
                self._labelled[key] = state

    def _patches(self, result: Plan, standing: DeploymentState) -> Iterator[tuple[ModelReplica, Json]]:
        """Labels steer services, and change in place. The record of a move goes once the move is over."""
        for replica in standing.kept:
            stored = self.store.get(ModelReplica, (replica.namespace, replica.name))
            if stored and replica.cluster in result.snapshot.supply.clusters and replica not in result.written:
                if stored.labels != (wanted := manifests.replica_labels(result, standing.demand, replica)):
                    yield stored, {"metadata": {"labels": dict.fromkeys(stored.labels) | wanted}}
                elif replica.move and replica.ready and all(r.name != replica.move.replaces for r in standing.existing):
                    yield stored, {"metadata": {"annotations": dict.fromkeys((labels.REPLACES, labels.MOVE_REASON))}}


def _grows(group: Group) -> bool:
    return len(group.free) > (group.stored.spec.size if group.stored else 0)


async def _gather(writes: Iterable[Awaitable[None]]) -> list[bool]:
    """Whether each was accepted. One that is refused stops no other."""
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
