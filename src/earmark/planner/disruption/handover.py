"""Makes room for replicas that have none, and keeps room for the work whose drain window is about to open.

Every plan works this out afresh, in a preview of the state in which the moves under way are over. A displacement that
an earlier plan started is therefore found to be enough, and nothing but the moves themselves has to be stored.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import NamedTuple

from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import Assignment, MoveReason, Replica
from earmark.planner.disruption.clearing import Clearing, Room
from earmark.planner.disruption.held_nodes import HeldNodes
from earmark.planner.disruption.in_the_way import Requester, nodes_in
from earmark.planner.disruption.pods_without_room import PodWithoutRoom, pods_without_room
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.refusals import PREEMPTED, Reason
from earmark.planner.scheduling.replicas.attempt import Attempt, PendingReplicas, Placed
from earmark.planner.scheduling.replicas.greedy import assign_best, fill, hardest_first, place_one
from earmark.planner.scheduling.replicas.placing import place
from earmark.planner.settings import Settings
from earmark.planner.state.deployments import Deployments, DeploymentState
from earmark.planner.state.load_replicas import is_movable
from earmark.planner.state.look_ahead import offerings_in, open_after
from earmark.planner.state.node import Node, NodePhase, Occupant

_ENDS = (Reason.RESERVATION_DRAINING, Reason.RESERVATION_ENDED)


class _Need(NamedTuple):
    """Why some replicas of one deployment need room."""

    deployment: DeploymentState
    window_opens_in: timedelta
    """Zero if they need it now."""
    must_move: bool
    """They run, and have to leave. Otherwise they only wait."""
    may_preempt: bool
    """What they leave is a reservation that ends. No team can bring that about by changing its deployment."""


class _Displacement(NamedTuple):
    """Room that other work has to leave."""

    room: Room
    reason: MoveReason
    has_deadline: bool
    """What needs the room has to move, so the fleet's budget does not hold the displaced work back."""
    need: _Need | None = None
    """None if the room is for an ordinary pod."""


def handover_lead(deployments: Deployments, settings: Settings) -> timedelta:
    """Return how long before a drain window other work is moved aside: the longest drain lead of any deployment."""
    starts = filter(None, (deployment.demand.start_time for deployment in deployments.values()))
    return settings.lead_for(max(starts, default=None))


class Handover:
    """The step of a plan that displaces work. The room that it holds stays closed to other work until `release`."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._state, self._rollout = simulator, simulator.state, simulator.rollout
        self._calendar, self._settings = simulator.calendar, simulator.settings
        self._lead = handover_lead(simulator.deployments, simulator.settings)
        self._held = HeldNodes(simulator)
        self._held_for_pods: list[Node] = []
        self.making_room_for: set[DeploymentState] = set()

    def run(self, *, displace: bool, save: bool) -> bool:
        """Hold room for the replicas that will soon move, and return whether any work was displaced.

        With `displace` it searches for room for replicas that would have none. With `save` it also has cheap work give
        a reservation up to replicas that would otherwise be rented at a higher price.
        """
        self.release()
        soon = self._moving_soon()
        needs = dict(self._needs(soon, with_missing=displace))
        pods = list(pods_without_room(self._simulator, self._lead))
        if not (needs or pods):
            return False
        self._simulator.count_under_way()
        state, mark, open_now = self._state, self._state.mark(), self._state.open
        waits = [need.window_opens_in for need in needs.values()] + [pod.needed_in for pod in pods]
        self._preview(soon, pods, max(waits))
        assignments, displacements = self._find_room(needs, displace=displace, save=save)
        of_pods = list(self._find_room_for_pods(pods, displace=displace))
        state.undo(mark)
        state.open = open_now
        self.making_room_for |= {displacement.need.deployment for displacement in displacements if displacement.need}

        outcomes = list(map(self._preempt, displacements))
        displacements += (_displacement_for(room, must_move=pod.leaves is not None) for pod, room in of_pods)
        self._hold([*assignments, *(assignment for _, room in of_pods for assignment in room.assignments)])
        due = [assignment for pod, room in of_pods if not pod.needed_in for assignment in room.assignments]
        self._held_for_pods = nodes_in(self._simulator, due)
        outcomes += map(self._start, displacements)
        for displacement in displacements:  # Slots that drains have freed, and the room of moves that have to wait.
            waiting = (room for old, room in displacement.room.moved.items() if self._is_staying(old))
            self._hold([*displacement.room.assignments, *(assignment for room in waiting for assignment in room)])
        return any(outcomes)

    def release(self) -> None:
        self._held.release()

    def release_to_pods(self, cluster: str) -> None:
        """Open only the nodes that were held for those of a cluster's ordinary pods that need them now."""
        self._held.release(node for node in self._held_for_pods if node.group.cluster == cluster)

    @property
    def held_for_pods(self) -> list[Node]:
        return self._held_for_pods

    def _moving_soon(self) -> dict[Replica, timedelta]:
        """Return the replicas whose handover has begun, each with the time until its drain window opens."""
        state, soon = self._state, {}
        for offering in state.supply.among(self._calendar.reclaimed_within(2 * self._lead) & state.occupied):
            reclaimed_in = self._calendar.reclaimed_in[offering.reservation_id or ""]
            for replica in (replica for node in state.group(offering).nodes.values() for replica in node.replicas):
                deployment = self._simulator.deployments.get(replica.deployment_key)
                if deployment and replica not in deployment.leaving and is_movable(state, replica):
                    opens_in = reclaimed_in - self._settings.lead_for(deployment.demand.start_time)
                    if opens_in <= self._lead:
                        soon[replica] = max(timedelta(0), opens_in)
        return soon

    def _needs(self, soon: dict[Replica, timedelta], *, with_missing: bool) -> Iterator[tuple[PendingReplicas, _Need]]:
        for deployment in self._rollout.unsettled if with_missing else ():
            has_cost_limit = self._rollout.admission.rent_left(deployment.demand.key[0]) < math.inf
            if has_cost_limit and self._simulator.is_large_and_new:
                continue
            if pending := self._rollout.pending(deployment):
                reasons = {disruption.reason.reason for disruption in deployment.leaving.values() if disruption.forced}
                yield pending, _Need(deployment, timedelta(0), bool(reasons), not reasons.isdisjoint(_ENDS))
        together: dict[_Need, list[Replica]] = {}
        for replica, opens_in in soon.items():
            need = _Need(self._deployment_of(replica), opens_in, must_move=True, may_preempt=True)
            together.setdefault(need, []).append(replica)
        for need, replicas in together.items():
            deployment, opens_in = need.deployment, need.window_opens_in
            if not deployment.demand.problem:
                masks = self._rollout.masks_after(deployment, opens_in)
                others = deployment.clusters - Counter(replica.cluster for replica in replicas)
                yield PendingReplicas(deployment.demand, len(replicas), masks, others), need

    def _preview(self, soon: dict[Replica, timedelta], pods: list[PodWithoutRoom], duration: timedelta) -> None:
        """Put the state as it will be when the windows open: moves are over, and the nodes that end do not count."""
        state = self._state
        for deployment in self._simulator.deployments.values():
            for old, disruption in deployment.leaving.items():
                if old in disruption.replacements or deployment.missing <= 0:
                    state.remove_replica(old)
        for node in (*state.nodes_of(soon), *(pod.leaves for pod in pods if pod.leaves)):
            if node.group.reservation_id in self._calendar.reclaimed_in:
                state.set_phase(node, NodePhase.DRAINING)
        state.open = open_after(state, self._calendar, duration)

    def _find_room(
        self, needs: dict[PendingReplicas, _Need], *, displace: bool, save: bool
    ) -> tuple[list[Assignment], list[_Displacement]]:
        """Place the replicas in the preview. Return the room that they take, and what must be displaced for that."""
        state, mark = self._state, self._state.mark()
        attempt = Attempt(state, list(needs))
        if not displace:
            fill(attempt)
            return _assignments(attempt), []
        for placed in place(state, list(needs)):
            attempt.add(placed)
        largest_first = sorted(hardest_first(needs), key=lambda one: (-one.demand.priority, not needs[one].must_move))
        displacements = list(self._for_the_missing(attempt, largest_first, needs))
        # Replicas that were placed together may have split up the room that a more important one could have had.
        smallest_first = sorted(largest_first, key=lambda one: (-one.demand.priority, one.demand.devices))
        for order in dict.fromkeys(map(tuple, (largest_first, smallest_first))) if attempt.placed else ():
            if not (loss := self._loss(attempt, displacements)):
                break
            changes, in_turn = state.undo(mark), Attempt(state, list(needs))
            others = list(self._for_the_missing(in_turn, order, needs))
            if self._loss(in_turn, others) < loss:
                attempt, displacements = in_turn, others
            else:
                state.undo(mark)
                state.redo(changes)
        if save and self._settings.budget:
            displacements += self._instead_of_renting(attempt, needs)
        return _assignments(attempt), displacements

    def _find_room_for_pods(
        self, pods: list[PodWithoutRoom], *, displace: bool
    ) -> Iterator[tuple[PodWithoutRoom, Room]]:
        """Place ordinary pods in what the replicas have left of the preview, and yield each that gets room."""
        clearing, failed = self._clearing(), set[object]()
        for pod in pods:
            requester = Requester(self._has_no_objection if pod.leaves else self._may_move_for_pending_pod)
            if (kind := (pod.engine, pod.offerings, requester)) in failed:
                continue
            if spot := assign_best(self._state, [pod.engine], [pod.offerings], {}):
                yield pod, Room(list(spot.assignments))
            elif displace and (room := clearing.take_room([pod.engine], [pod.offerings], requester)):
                yield pod, room
            else:
                failed.add(kind)

    def _loss(self, attempt: Attempt, displacements: list[_Displacement]) -> list[int]:
        """Return the priority of each replica that would be without room, highest first. A lower list is better."""
        missing = (pending.demand for pending, count in attempt.missing.items() for _ in range(count))
        preempted = (self._deployment_of(old).demand for one in displacements for old in one.room.preempted)
        return sorted((demand.priority for demand in (*missing, *preempted)), reverse=True)

    def _clearing(self) -> Clearing:
        """Start a search that moves no work onto a reservation whose own handover has begun."""
        return Clearing(self._simulator, ~self._calendar.reclaimed_within(self._lead + self._settings.drain_lead))

    def _for_the_missing(
        self, attempt: Attempt, order: Iterable[PendingReplicas], needs: dict[PendingReplicas, _Need]
    ) -> Iterator[_Displacement]:
        """Place the replicas that have no room yet one by one, and displace work where none is free.

        The limit on the search holds for all but the replicas that have to move now.
        """
        clearing, failed = self._clearing(), set[object]()
        for pending in order:
            need, demand = needs[pending], pending.demand
            may_move = self._has_no_objection if need.must_move else self._may_move_by_choice
            requester = Requester(may_move, demand.priority if need.may_preempt else None, self._team_of(demand))
            if self._state.quota_rules.binds(demand.key[0]):
                requester = requester._replace(replaces=need.deployment.next_replaced)
            while attempt.missing[pending]:
                masks = tuple(mask & ~attempt.barred(pending) for mask in pending.masks)
                if (kind := (demand.engines, masks, requester)) in failed:
                    break
                if place_one(attempt, pending):
                    continue
                is_due = need.must_move and not need.window_opens_in
                if not is_due and self._simulator.must_stop_searching():
                    break
                if room := clearing.take_room(demand.engines, masks, requester):
                    attempt.add(self._placed(pending, room))
                    yield _displacement_for(room, must_move=need.must_move)._replace(need=need)
                else:
                    failed.add(kind)

    def _instead_of_renting(self, attempt: Attempt, needs: dict[PendingReplicas, _Need]) -> Iterator[_Displacement]:
        """Give reserved room to the replicas that the preview has rented for, wherever cheaper work can leave it."""
        state, reserved, clearing = self._state, self._state.supply.reserved, self._clearing()
        rented = {placed: cost for placed in attempt.placed if (cost := self._price_of_nodes(placed))}
        failed: set[object] = set()
        for placed in sorted(rented, key=lambda placed: -rented[placed]):
            pending, need = placed.pending, needs[placed.pending]
            kind = pending.demand.engines, pending.masks
            if kind in failed or not need.window_opens_in or self._simulator.must_stop_searching():
                continue
            mark, cost_before = state.mark(), state.cost
            attempt.withdraw(placed)
            freed = cost_before - state.cost
            masks = [mask & reserved & ~attempt.barred(pending) for mask in pending.masks]
            requester = Requester(self._may_move_by_choice, None, self._team_of(pending.demand))
            room = clearing.take_room(pending.demand.engines, masks, requester) if freed else None
            if room and self._simulator.saves_enough(cost_before - state.cost, freed):
                attempt.add(self._placed(pending, room))
                yield _Displacement(room, "MakingRoom", has_deadline=True)
            else:
                state.undo(mark)
                attempt.add(placed)
                failed |= {kind} if freed else set()

    def _team_of(self, demand: Demand) -> str:
        """Return a requester's namespace. One without a quota is left out, so that all such teams share a search."""
        return demand.key[0] if self._state.quotas.of(demand.key[0]) else ""

    def _price_of_nodes(self, placed: Placed) -> float:
        return sum(node.group.cost for node in nodes_in(self._simulator, placed.assignments))

    def _placed(self, pending: PendingReplicas, room: Room) -> Placed:
        return Placed(pending, self._state.groups[room.assignments[0].group or ""].cluster, tuple(room.assignments))

    def _has_no_objection(self, occupant: Occupant, node: Node) -> bool:
        """Return whether an occupant may be displaced for a replica that must move, however lately it came."""
        return self._can_be_replaced(occupant) and not self._simulator.blockers.against_displacing(occupant, node)

    def _may_move_by_choice(self, occupant: Occupant, node: Node) -> bool:
        is_allowed = self._settings.budget > 0 and self._can_be_replaced(occupant)
        return is_allowed and (self._rollout.is_new(occupant) or not self._simulator.blockers.blocker(occupant, node))

    def _may_move_for_pending_pod(self, occupant: Occupant, node: Node) -> bool:
        """Only replicas do here. `pod_consolidation` has other pods give a slot up to it."""
        return isinstance(occupant, Replica) and self._may_move_by_choice(occupant, node)

    def _can_be_replaced(self, occupant: Occupant) -> bool:
        if not isinstance(occupant, Replica):
            return occupant.is_evictable
        deployment = self._simulator.deployments.get(occupant.deployment_key)
        is_known = deployment is not None and not deployment.demand.problem and is_movable(self._state, occupant)
        has_just_moved = occupant.move is not None and self._rollout.is_new(occupant)
        return is_known and self._is_staying(occupant) and not has_just_moved

    def _deployment_of(self, replica: Replica) -> DeploymentState:
        return self._simulator.deployments[replica.deployment_key]

    def _is_staying(self, replica: Replica) -> bool:
        return replica in self._deployment_of(replica).staying

    def _hold(self, assignments: list[Assignment]) -> None:
        self.hold(nodes_in(self._simulator, assignments))

    def hold(self, nodes: Iterable[Node]) -> None:
        """Close nodes until `release`."""
        self._held.hold(nodes)

    def _preempt(self, displacement: _Displacement) -> bool:
        """Stop the preemptible replicas, if the one that needs their room needs it now and then fits at once."""
        need, room = displacement.need, displacement.room
        if need is None or need.window_opens_in or not room.preempted or not all(map(self._is_staying, room.preempted)):
            return False
        state, mark, pending = self._state, self._state.mark(), self._rollout.pending(need.deployment)
        for replica in room.preempted:
            state.remove_replica(replica)
        if not (pending and (placed := place_one(Attempt(state, [pending]), pending))):
            state.undo(mark)
            return False
        for replica in room.preempted:
            self._rollout.record_removal(self._deployment_of(replica), replica, PREEMPTED)
            self._rollout.reconsider(self._deployment_of(replica))
        self._rollout.add(need.deployment, placed.cluster, placed.assignments)
        return True

    def _start(self, displacement: _Displacement) -> bool:
        """Start each of a displacement's moves whose destination is free now, and return whether there was one.

        The fleet's budget takes them as one move.
        """
        state, room, has_started = self._state, displacement.room, False
        moving = len(room.moved) + sum(len(node.replicas) for node in room.drained)
        if not (displacement.has_deadline or self._simulator.budgets.has_room(Replica, moving)):
            return False
        for node, of_pods in room.drained.items():
            # Left to choose, they could take back the place in the pool that their going is to free.
            within = of_pods | offerings_in(state, (one for old in node.replicas for one in room.moved.get(old, ())))
            same_reservation = (
                state.supply.by_reservation[node.group.reservation_id] if node.group.reservation_id else 0
            )
            if node.is_planned and node.pods and all(map(self._is_staying, node.replicas)):
                has_started |= self._held.move(
                    list(node.replicas), [node], within & ~same_reservation, displacement.reason
                )
        for old, assignments in reversed(room.moved.items()):
            if self._is_staying(old):
                has_started |= self._held.move([old], [], offerings_in(state, assignments), displacement.reason)
        return has_started


def _displacement_for(room: Room, *, must_move: bool) -> _Displacement:
    """Return the displacement for work that would otherwise have no room."""
    return _Displacement(room, "Displaced" if must_move else "MakingRoom", has_deadline=must_move)


def _assignments(attempt: Attempt) -> list[Assignment]:
    return [assignment for placed in attempt.placed for assignment in placed.assignments]
