"""Frees the room that a preview has found: moves and stops its victims, and gives it to the work that waits.

A victim's deadline, in its NodeGroup, is all that is stored. Each plan chooses the same victims again, because those
that are leaving or have a deadline cost nothing, and drops the deadline of one that is no longer in anybody's way.
"""

from collections import Counter
from datetime import datetime, timedelta

from earmark.api.base import Json
from earmark.api.node_group import Eviction, EvictionReason
from earmark.api.reasons import ConditionReason, Problem
from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.replicas import MoveReason, Replica
from earmark.planner.disruption.claimants import Claimant
from earmark.planner.disruption.clearing import Room
from earmark.planner.disruption.held_nodes import HeldNodes
from earmark.planner.disruption.in_the_way import nodes_in, nodes_of
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.disruption.victims import OccupantKey, Victims, key_of
from earmark.planner.refusals import PREEMPTED, Reason, Refusal
from earmark.planner.scheduling.pods.rounds import NewNodes
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.look_ahead import offerings_in
from earmark.planner.state.node import Node, Occupant
from earmark.planner.supply.reservations import stamp

_WHY: dict[EvictionReason, Refusal] = {
    "Reclaimed": Refusal(Reason.RECLAIMED, "the team that they are guaranteed to needs them"),
    "Backfill": Refusal(Reason.BACKFILL_GAVE_WAY),
    "NotReserved": Refusal(Reason.BACKFILL_MAY_NOT_RENT, "its reservation has ended"),
    "Preempted": PREEMPTED,
}
_LONGEST_WAIT_FOR_BACKFILL = timedelta(minutes=3)
"""A model that can rent waits no longer than this for a pod's grace period."""


class Evictor:
    """The evictions of one plan. The nodes that they free stay closed to other work until `release`."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._state, self._rollout = simulator, simulator.state, simulator.rollout
        self._now, self._held = simulator.calendar.now, HeldNodes(simulator)
        stored: dict[OccupantKey, Eviction] = {
            (group.cluster, eviction.kind, eviction.namespace, eviction.name): eviction
            for group in self._state.groups.values()
            if group.stored and group.stored.spec.evictions
            for eviction in group.stored.spec.evictions
        }
        self.deadlines = {key: eviction.deadline for key, eviction in stored.items()}
        """Those that earlier plans set."""
        self.promised_to = [one.quota for one in sorted(stored.values(), key=lambda one: one.deadline) if one.quota]
        """The quota that waits for each of their victims, the earliest deadline first."""
        self._notices: dict[Occupant, tuple[datetime, bool]] = {}
        self.evicted: dict[str, dict[Pod, Refusal]] = {}
        self.due_at: datetime | None = None
        """The next time at which a victim has to move or stop, or a model waits no longer."""
        self.awaited_gpus: Counter[str] = Counter()
        """By namespace: the GPUs of the work that waits for victims to leave."""

    def release(self) -> None:
        self._held.release()

    def carry_out(self, rooms: dict[Claimant, Room]) -> bool:
        """Free the rooms as far as can be done now, and place the claimants. Returns whether any victim has gone."""
        in_the_way = [one for room in rooms.values() for one in (room, *room.onward) if self._still_there(one)]
        for claimant, room in rooms.items():
            self._remove_what_can_go(claimant, room)
        waiting = {claimant: room for claimant, room in rooms.items() if not self._place(claimant, room)}
        for room in waiting.values():
            self._held.hold(nodes_in(self._simulator, room.assignments), are_awaited=True)
        for claimant, room in waiting.items():
            self._start_moves(claimant.victims, room)
        if self._simulator.to_the_end:
            self.release()
            for claimant, room in waiting.items():
                self._remove_what_can_go(claimant, room)
            for claimant, room in waiting.items():
                self._place(claimant, room)
            self.release()
        else:
            for claimant, room in waiting.items():
                for old in filter(self._has_yet_to_move, room.moved):
                    self._held.hold(nodes_in(self._simulator, room.moved[old]))
                self._wait(claimant, room)
        has_moved_back = any(one.rented and not self._has_yet_to_move(one.rented) for one in rooms)
        has_moved_aside = any(not self._has_yet_to_move(old) for room in rooms.values() for old in room.moved)
        return has_moved_back or has_moved_aside or not all(map(self._still_there, in_the_way))

    # Victims

    def _deadline(self, victims: Victims, occupant: Occupant, node: Node) -> datetime:
        new = (self._now + victims.time_allowed).replace(microsecond=0)
        return min(new, self.deadlines.get(key_of(occupant, node), new))

    def is_chosen(self, occupant: Occupant, node: Node) -> bool:
        """Return whether this plan or the last has given an occupant a deadline."""
        return occupant in self._notices or key_of(occupant, node) in self.deadlines

    def _still_there(self, room: Room) -> dict[Occupant, Node]:
        return {one: node for one, node in room.leaving.items() if node.is_planned and one in node.occupants}

    def _remove_what_can_go(self, claimant: Claimant, room: Room) -> None:
        """Withdraw work that does not run yet. Replicas that must stop serve until nothing else is in the way."""
        victims = claimant.victims
        for onward in room.onward:
            self._remove_what_can_go(claimant, onward)
        for occupant, node in self._still_there(room).items():
            if isinstance(occupant, Pod) and (self._simulator.to_the_end or not occupant.node_name):
                self._evict_in_the_plan(occupant, node, victims.reason)
            elif isinstance(occupant, Replica) and self._is_withdrawn(victims, occupant):
                self.stop(occupant, victims.reason)
        left = self._still_there(room)
        if all(self._is_stopped_now(victims, room, occupant, node) for occupant, node in left.items()):
            for replica in left:
                assert isinstance(replica, Replica)
                self.stop(replica, victims.reason)

    def _is_withdrawn(self, victims: Victims, replica: Replica) -> bool:
        """Return whether a replica is only planned and may be stopped, or replaces one that still runs."""
        is_only_planned = self._rollout.is_new(replica) and victims.may_stop(replica)
        return is_only_planned or replica in victims.deployment_of(replica).replacements.values()

    def _is_stopped_now(self, victims: Victims, room: Room, occupant: Occupant, node: Node) -> bool:
        if isinstance(occupant, Pod) or not self._has_deadline(victims, room, occupant, node):
            return False
        if self._deadline(victims, occupant, node) <= self._now:
            return True
        if self._simulator.to_the_end:
            return occupant not in room.moved
        return occupant in room.preempted and not self._is_spared(victims, occupant, node)

    def _is_spared(self, victims: Victims, replica: Replica, node: Node) -> bool:
        """Return whether a replica that is not moving runs until its deadline: it is protected or irreplaceable."""
        return victims.is_held(replica, node) or victims.deployment_of(replica).demand.problem is not None

    def _has_deadline(self, victims: Victims, room: Room, occupant: Occupant, node: Node) -> bool:
        """Return whether a victim is stopped in the end. One that only moves within its own guarantee never is."""
        if occupant in room.entitled or not victims.may_stop(occupant):
            return False
        if isinstance(occupant, Pod) or not (new := victims.deployment_of(occupant).replacements.get(occupant)):
            return True
        is_covered = (self._state.quota_rules.is_within_guarantee(new, own) for own in self._state.nodes_of([new]))
        return victims.is_notified(occupant, node) or not any(is_covered)

    def stop(self, replica: Replica, reason: EvictionReason) -> None:
        """Remove a replica. A move to it is called off, and otherwise its deployment lacks one."""
        deployment = self._simulator.deployments[replica.deployment_key]
        self._rollout.call_off_move_to(deployment, replica)
        self._rollout.remove(deployment, replica, _WHY[reason])
        self._rollout.reconsider(deployment)

    def evict(self, victims: Victims, pod: Pod, node: Node) -> bool:
        """Evict a pod without finding it another node first. Returns whether its room is free at once."""
        if is_free := self._simulator.to_the_end or not pod.node_name:
            self._evict_in_the_plan(pod, node, victims.reason)
        else:
            self._notify_once(victims, pod, node, may_move=False)
        return is_free

    def _evict_in_the_plan(self, pod: Pod, node: Node, reason: EvictionReason) -> None:
        """Make a pod pending again: one that is only nominated, or in a what-if any."""
        self._state.remove_pods(node, [pod])
        if pod.is_urgent:
            self._simulator.schedulers[node.group.cluster].requeue(pod)
            if pod.node_name:
                self.evicted.setdefault(node.group.cluster, {})[pod] = _WHY[reason]

    def _start_moves(self, victims: Victims, room: Room) -> None:
        """Start each move whose destination is free. A replica that is marked do-not-disrupt goes as late as it can."""
        for onward in room.onward:
            self._start_moves(victims, onward)
        for old, assignments in reversed(room.moved.items()):
            if any(old in onward.moved for onward in room.onward):
                continue
            deployment, node = victims.deployment_of(old), room.leaving.get(old)
            if not self._has_yet_to_move(old):
                continue
            is_borrower = node is not None and victims.reason == "Reclaimed" and old not in room.entitled
            if node and is_borrower and self._simulator.blockers.objection(old, node):
                latest_start = self._deadline(victims, old, node) - 2 * deployment.demand.expected_start
                if not self._has_come(latest_start):
                    continue
            within = offerings_in(self._state, assignments)
            if not self._held.move([old], [], within, "Reclaimed" if is_borrower else "Displaced") and is_borrower:
                # Its destination is another victim's room, and waiting for that could take it past its deadline.
                self._held.move([old], [], -1, "Reclaimed")

    def _has_yet_to_move(self, replica: Replica) -> bool:
        deployment = self._simulator.deployments[replica.deployment_key]
        return replica in deployment.staying or replica in deployment.outdated

    def _has_come(self, time: datetime) -> bool:
        """Return whether a time has been reached, and if not, note that a plan is needed then."""
        if time <= self._now or self._simulator.to_the_end:
            return True
        self.due_at = min(time, self.due_at or time)
        return False

    def _notify_once(
        self, victims: Victims, occupant: Occupant, node: Node, *, may_move: bool = True
    ) -> tuple[datetime, bool]:
        """Record a victim's deadline. Returns that, and whether it has begun to leave."""
        if occupant not in self._notices:
            self._notices[occupant] = self._notify(victims, occupant, node, may_move=may_move)
        return self._notices[occupant]

    def _notify(self, victims: Victims, occupant: Occupant, node: Node, *, may_move: bool) -> tuple[datetime, bool]:
        deadline = self._deadline(victims, occupant, node)
        is_overdue = self._has_come(deadline)
        if isinstance(occupant, Pod):
            is_leaving, is_due = self._prepare_pod(victims, occupant, node) if may_move else (True, True)
            if (is_due or is_overdue) and occupant.is_urgent:
                self.evicted.setdefault(node.group.cluster, {})[occupant] = _WHY[victims.reason]
        else:
            is_due, is_leaving = (
                False,
                not (self._has_yet_to_move(occupant) and self._is_spared(victims, occupant, node)),
            )
        _, kind, namespace, name = key_of(occupant, node)
        common: Json = {
            "kind": kind,
            "namespace": namespace,
            "name": name,
            "reason": victims.reason,
            "deadline": deadline,
            "quota": victims.for_quota,
        }
        common["is_due"] = (kind == "Pod" and (is_due or is_overdue)) or None
        for own in nodes_of(self._simulator, occupant, node):
            own.group.evictions.append(Eviction.model_construct(**common, node=own.name))
        return deadline, is_leaving

    def _prepare_pod(self, victims: Victims, pod: Pod, node: Node) -> tuple[bool, bool]:
        """Find another node for a pod, unless it is backfill. Returns whether it leaves, and whether it goes now."""
        if pod.is_terminating:
            return True, True
        if victims.is_held(pod, node):
            return False, False
        if self._state.quotas.is_backfill(pod) or not pod.is_evictable:
            return True, True
        scheduler, mark = self._simulator.schedulers[node.group.cluster], self._state.mark()
        self._state.usage.set_replaced(pod, [node], is_replaced=True)
        with self._state.open_only(self._simulator.lasting):
            has_room = scheduler.reschedule([pod], NewNodes.CHEAPEST)
        others = [other for other in scheduler.nodes.with_pods() if pod in other.pods and other is not node]
        if not (has_room and others):
            self._state.undo(mark)
            self._state.usage.set_replaced(pod, [node], is_replaced=False)
            return True, True
        self._held.hold(others)
        return True, others[0].status is not None and others[0].status.ready

    # Claimants

    def _place(self, claimant: Claimant, room: Room) -> bool:
        """Give a claimant its room if that is free now, and return whether it is."""
        if self._still_there(room):
            return False
        within = offerings_in(self._state, room.assignments)
        if claimant.pod:
            pod, scheduler = claimant.pod
            return scheduler.place_within(pod, within)
        assert claimant.deployment
        if (old := claimant.rented) is None:
            return self._rollout.add_greedily(claimant.deployment, tuple(mask & within for mask in claimant.masks), 1)
        if not self._has_yet_to_move(old):
            return True
        reason: MoveReason = "Guaranteed" if claimant.victims.reason == "Reclaimed" else "Cheaper"
        is_serving = self._state.is_ready(old) or self._simulator.to_the_end
        return is_serving and self._held.move([old], [], within, reason)

    def _wait(self, claimant: Claimant, room: Room) -> None:
        """Notify the victims, and keep the claimant from renting unless it would wait long."""
        victims, latest, is_soon = claimant.victims, self._now, True
        there = ((one, *pair) for one in (room, *room.onward) for pair in self._still_there(one).items())
        for one, occupant, node in there:
            if self._has_deadline(victims, one, occupant, node):
                deadline, is_leaving = self._notify_once(victims, occupant, node)
                latest, is_soon = max(latest, deadline), is_soon and is_leaving
                if victims.reason == "Backfill":
                    is_soon &= not self._has_come(deadline - victims.time_allowed + _LONGEST_WAIT_FOR_BACKFILL)
        when = f"by {stamp(latest)} at the latest" if latest > self._now else "other work is leaving them"
        refusal, deployment = Refusal(Reason.BEING_FREED, when), claimant.deployment
        if claimant.pod:
            pod, scheduler = claimant.pod
            scheduler.defer(pod, Problem(ConditionReason.WAITING_FOR_GPUS, f"It waits: {refusal}."))
        elif deployment and not claimant.rented:
            if self._may_rent_meanwhile(deployment, is_soon=is_soon):
                deployment.being_freed += (refusal,)
                return
            deployment.awaited += (refusal,)
        if claimant.pod:
            self.awaited_gpus[claimant.namespace] += scheduler.nodes.gpus_of(pod.needs)
        elif not claimant.rented:
            self.awaited_gpus[claimant.namespace] += self._state.usage.charge_for(
                room.assignments, claimant.engines
            ).gpus

    def _may_rent_meanwhile(self, deployment: DeploymentState, *, is_soon: bool) -> bool:
        """Return whether a replica should run elsewhere until its room is free. It then has to be able to move back."""
        if deployment.missing <= 0:
            return False
        if any(disruption.forced for disruption in deployment.leaving.values()):
            return True
        return not is_soon and self._simulator.settings.budget > 0 and not deployment.demand.do_not_disrupt
