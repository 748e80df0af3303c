"""Plans the fleet whenever anything changes, and writes the result as NodeGroups and ModelReplicas."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Awaitable, Iterable
from datetime import UTC, datetime

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import parse
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup, NodeGroupSpec
from earmark.controllers.context import Loop
from earmark.controllers.populations import Populations
from earmark.kube.apis import Key
from earmark.kube.errors import ApiError, KubeError
from earmark.planner import manifests
from earmark.planner.fleet import FLEET_KINDS, Fleet, Snapshots
from earmark.planner.groups import Group
from earmark.planner.plan import Plan, plan
from earmark.planner.replicas import Replica

log = logging.getLogger(__name__)

_FLEET = ("", "fleet")
_GATHER_SECONDS = 0.2
"""Lets the objects of one `kubectl apply` arrive before any of them is planned."""
_GATHER_PODS_SECONDS = 1.0
"""Pods that are planned together get fewer and larger nodes."""
_FIRST_READ_SECONDS = 10.0
_WRITES_AT_ONCE = 8


class Planning(Loop):
    def watch(self) -> None:
        self._snapshots = Snapshots(what_if=False, settings=self.context.settings)
        self._save_after = 0.0
        self._populations = Populations(self.context, lambda: self.queue.add_after(_FLEET, _GATHER_PODS_SECONDS))
        self._started = time.monotonic()
        self._refused: dict[Key, tuple[int, Json, str]] = {}
        """By deployment: its generation, a replica that the API server would not take, and why."""
        self._unread_since: dict[str, float] = {}
        self.store.on(FLEET_KINDS, lambda _: self.queue.add_after(_FLEET, _GATHER_SECONDS))

    async def reconcile(self, key: Key) -> float:
        if self._awaiting_first_read():
            return _GATHER_SECONDS
        await self._retry_refused()
        fleet = self._without_refused(
            self._snapshots.take(self.store.everything(*FLEET_KINDS), *self._populations.take())
        )
        save = self._is_time_to_save()
        result = await asyncio.to_thread(plan, fleet, datetime.now(UTC), save=save)
        complete = await self._carry_out(result)
        self.context.plan = result
        for handler in self.context.after_plan:
            handler(result)
        return max(0.0, self._save_after - time.monotonic()) if complete else 1.0

    def _is_time_to_save(self) -> bool:
        """On a timer, and while room is being made, so that the node is filled before it is given up as idle."""
        standings = self.context.plan.standings.values() if self.context.plan else ()
        moves = (new.move for each in standings for new in each.replacements.values())
        if time.monotonic() < self._save_after and not any(each and each.reason == "MakingRoom" for each in moves):
            return False
        self._save_after = time.monotonic() + self.context.tick_seconds
        return True

    def _awaiting_first_read(self) -> bool:
        """Until a new reservation's tags are known no pool selects it, and its work would go to rented nodes."""
        now = time.monotonic()
        if now - self._started < _FIRST_READ_SECONDS:  # Nodes that are starting for pods not yet seen would look idle.
            running = (each for each in self.store.all(InferenceCluster) if each.is_ready())
            if not all(self.connections.get(each.name) for each in running):
                return True
        unread = [each.uid for each in self.store.all(CapacityReservation) if each.status.state is None]
        self._unread_since = {uid: self._unread_since.get(uid, now) for uid in unread}
        return any(now - since < _FIRST_READ_SECONDS for since in self._unread_since.values())

    async def _retry_refused(self) -> None:
        for key, (generation, document, _) in list(self._refused.items()):
            deployment = self.store.get(ModelDeployment, key)
            try:
                if deployment and deployment.generation == generation:
                    await self.store.client.apply(document, dry_run=True)
                del self._refused[key]
            except ApiError:
                continue

    def _without_refused(self, fleet: Fleet) -> Fleet:
        """No node is kept up for a replica that cannot be created, such as one over a ResourceQuota."""
        demands = [
            dataclasses.replace(each, problem=("ReplicaRefused", self._refused[each.key][2]))
            if each.key in self._refused
            else each
            for each in fleet.demands
        ]
        return dataclasses.replace(fleet, demands=demands)

    async def _carry_out(self, result: Plan) -> bool:
        """Nodes come before the replicas that name them, and a replica's replacement before its removal."""
        groups = [each for each in result.groups if not each.frozen]
        groups.sort(key=_grows)  # A slot is given up before it is given out.
        outcomes = await _gather(self._write_group(each) for each in groups if not _grows(each))
        kept = {each.name for each in result.groups}
        unused = [each for each in result.fleet.groups if each.name not in kept]
        emptied = await _gather(self._write_group(result.ledger.groups[each.name]) for each in unused)
        outcomes += await _gather(self._write_group(each) for each in groups if _grows(each))
        failed = {group.name for group, written in zip(groups, outcomes, strict=True) if not written}
        seated = [each for each in result.written if not any(seat.group in failed for seat in each.seats)]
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
        if group.stored and parse(NodeGroupSpec, document["spec"]) == group.stored.spec:
            return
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
        """Labels steer services, and change in place. The record of a move goes once the move is over."""
        for standing in result.standings.values():
            for replica in standing.kept:
                stored = self.store.get(ModelReplica, (replica.namespace, replica.name))
                if stored and replica.cluster in result.fleet.platform.clusters and replica not in result.written:
                    wanted = manifests.replica_labels(result, standing.demand, replica)
                    if stored.labels != wanted:
                        yield self.store.patch(stored, {"metadata": {"labels": dict.fromkeys(stored.labels) | wanted}})
                    elif (
                        replica.move
                        and replica.ready
                        and all(r.name != replica.move.replaces for r in standing.existing)
                    ):
                        over = dict.fromkeys((labels.REPLACES, labels.MOVE_REASON))
                        yield self.store.patch(stored, {"metadata": {"annotations": over}})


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
