"""Spare replicas, which run on devices that are paid for and that nothing else needs.

A plan begins by removing them, so no other step sees one: they can neither keep a node nor stand in the way of any
work. Its last step puts back those whose room is still free, and adds new ones.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.disruption.spare_shares import SpareShares
from earmark.planner.refusals import Reason, Refusal
from earmark.planner.scheduling.replicas.greedy import Spot, assign_best
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.load_replicas import is_movable
from earmark.planner.state.look_ahead import offerings_in
from earmark.planner.state.node import Node, NodePhase

MOST_NEW_SPARES = 32
"""For one live plan, so that a team's next change does not wait behind their writes."""

_CLEARLY_MORE_NEEDED = 1.25
"""A spare gives way to another only if its rank is this many times higher, or each change of load would restart one."""
_GAVE_WAY = Refusal(Reason.SPARE_GAVE_WAY, "its room is needed, is being given up, or is no longer paid for")
_GAVE_WAY_TO_A_SPARE = Refusal(Reason.SPARE_GAVE_WAY, "a deployment with fewer spares for its load needs the room")


class SpareReplicas:
    """The first and the last step of a plan."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._state, self._rollout = simulator, simulator.state, simulator.rollout
        self._shares = SpareShares(simulator.deployments)
        self._left_alone: dict[DeploymentState, list[Replica]] = {}
        """The spares in node groups of which too little is known. They keep their room."""
        self._outdated: set[Replica] = set()
        """The spares of an older template. They stay until the needed replicas are current, and are then replaced."""

    # The first step

    def set_aside(self) -> None:
        """Remove the spares, but for those that a deployment now needs or that might serve it better."""
        with_spares = list(self._with_spares())
        # A spare that replaced a rented replica could take back the room that replica was moved out of.
        is_room_sought = bool(with_spares) and any(other.missing > 0 for other in self._simulator.deployments.values())
        for deployment in with_spares:
            spares = sorted((replica for replica in deployment.staying if replica.spare), key=self._best_first)
            wanted = self._wanted(deployment, spares, may_save=not is_room_sought)
            for number, replica in enumerate((replica for replica in spares if replica not in wanted), start=1):
                if number <= deployment.demand.most_spares and self._is_left_alone(replica):
                    deployment.staying.remove(replica)
                    self._left_alone.setdefault(deployment, []).append(replica)
                    continue
                for node in self._state.nodes_of([replica]):
                    node.worth_to_spares = max(node.worth_to_spares, 1 / self._shares.rank(deployment, number))
                self._rollout.remove(deployment, replica)
            outdated = sorted((replica for replica in deployment.outdated if replica.spare), key=self._best_first)
            for replica in outdated[::-1][: max(0, -deployment.missing)]:
                self._rollout.remove(deployment, replica, Refusal(Reason.SCALED_DOWN))
                self._outdated.add(replica)

    def _with_spares(self) -> Iterator[DeploymentState]:
        for deployment in self._simulator.deployments.values():
            if deployment.missing < 0 and any(replica.spare for replica in deployment.existing):
                yield deployment

    def _is_left_alone(self, replica: Replica) -> bool:
        cluster = self._state.supply.clusters.get(replica.cluster)
        return not (is_movable(self._state, replica) or (cluster and cluster.deleting))

    def _best_first(self, replica: Replica) -> tuple[object, ...]:
        return not self._state.is_routed(replica), not replica.ready, self._is_rented(replica), replica.index

    def _is_rented(self, replica: Replica) -> bool:
        return any(node.is_rented for node in self._state.nodes_of([replica]))

    def _wanted(self, deployment: DeploymentState, spares: list[Replica], *, may_save: bool) -> set[Replica]:
        """Return the spares that make up the deployment's count, and those that may take a replica's place.

        A spare that serves may replace a replica that does not, that shares a cluster against `minClusters`, or with
        `may_save` one that is rented. The deployment then has too many, and the rollout chooses which of them go.
        """
        demand, is_routed = deployment.demand, self._state.is_routed
        needed = [replica for replica in deployment.staying if not replica.spare]
        wanted = spares[: max(0, demand.replicas - len(needed))]
        serving = [spare for spare in spares[len(wanted) :] if is_routed(spare) and is_movable(self._state, spare)]
        not_serving = sum(not is_routed(replica) for replica in needed)
        wanted += serving[:not_serving]
        if may_save and (reserved := [spare for spare in serving[not_serving:] if not self._is_rented(spare)]):
            rented = [replica for replica in needed if is_routed(replica) and self._is_rented(replica)]
            wanted += reserved[: len(rented)] if all(map(self._may_move, rented)) else ()
        if len(clusters := {replica.cluster for replica in (*needed, *wanted)}) < demand.min_clusters:
            wanted += {replica.cluster: replica for replica in serving if replica.cluster not in clusters}.values()
        return set(wanted)

    def _may_move(self, replica: Replica) -> bool:
        simulator = self._simulator
        if not simulator.settings.budget or simulator.budgets.nodes.ban(replica.cluster, "Underutilized"):
            return False
        return not any(simulator.blockers.against_displacing(replica, node) for node in self._state.nodes_of([replica]))

    # The last step

    def place(self, *, may_displace: bool, most_new: float) -> None:
        """Fill the paid-for room that is left. With `may_displace`, also even out the deployments' shares."""
        if not self._shares.deployments:
            return
        state = self._state
        state.keep_minimums()
        for node in list(self._nodes_wanted_for_other_work()):
            if node.phase is NodePhase.OPEN:
                state.set_phase(node, NodePhase.CLOSED)
        allowed = self._in_clouds() & ~self._being_deleted()
        self._put_back_all(allowed)
        withheld, state.withheld = state.withheld, state.supply.everything & ~self._reserved_of_known_size()
        with state.open_only(allowed):
            self._add_new(may_displace=may_displace, most_new=most_new)
        state.withheld = withheld

    def _nodes_wanted_for_other_work(self) -> Iterator[Node]:
        """Yield the nodes that replicas are being moved off, and those where another autoscaler's pods would fit."""
        for deployment in self._simulator.deployments.values():
            yield from self._state.nodes_of(deployment.replacements) if deployment.leaving else ()
        for scheduler in self._simulator.schedulers.values():
            yield from scheduler.nodes_for_others()

    def _reserved_of_known_size(self) -> int:
        by_reservation, ceilings = self._state.supply.by_reservation, self._state.ceilings
        return sum(by_reservation.get(place, 0) for place, nodes in ceilings.items() if nodes < math.inf)

    def _in_clouds(self) -> int:
        """Return the offerings whose nodes Earmark launches. Elsewhere a spare might keep another tool's node alive."""
        supply = self._state.supply
        return sum(mask for name, mask in supply.by_cluster.items() if supply.clusters[name].spec.cluster.cloud)

    def _being_deleted(self) -> int:
        """Return the offerings of the clusters and reservations whose deletion would wait for a spare."""
        mask = 0
        for offerings, refusal in self._state.closures():
            if refusal.reason in (Reason.CLUSTER_BEING_DELETED, Reason.RESERVATION_BEING_DELETED):
                mask |= offerings
        return mask

    def _put_back_all(self, allowed: int) -> None:
        """Take back the removal of each replica that was scaled down, the most needed first, on these offerings."""
        removed, ranked = self._rollout.removed, []
        for deployment in self._shares.deployments:
            deployment.spares += self._left_alone.get(deployment, ())
            surplus = [
                old for old in deployment.existing if old in removed and removed[old].reason is Reason.SCALED_DOWN
            ]
            surplus.sort(key=lambda replica: (not replica.ready, not replica.spare, replica.index))
            ranked += [(self._shares.rank(deployment, n), deployment, old) for n, old in enumerate(surplus, start=1)]
        for _, deployment, replica in sorted(ranked, key=lambda entry: entry[0]):
            if len(deployment.spares) >= deployment.demand.most_spares:
                continue
            if replica in self._outdated and not (deployment.outdated or deployment.demand.problem):
                removed[replica] = Refusal(Reason.OLDER_TEMPLATE)
            elif not offerings_in(self._state, replica.assignments) & ~allowed and self._put_back(replica):
                deployment.spares.append(replica)
                del removed[replica]
            elif replica.spare:
                removed[replica] = _GAVE_WAY

    def _put_back(self, replica: Replica) -> bool:
        """Give a removed replica its own room again, if all of that is free and paid for."""
        state, mark = self._state, self._state.mark()
        for assignment, engine in zip(replica.assignments, replica.engines, strict=True):
            if (group := state.groups.get(assignment.group or "")) is None or group.offering is None:
                state.undo(mark)
                return False
            for name, need in zip(assignment.nodes, group.machine.needs(engine) * engine.copies, strict=False):
                node = group.known.get(name)
                if not (node and self._may_hold_spares(node) and state.take_room(group.offering, need, node)):
                    state.undo(mark)
                    return False
        state.add_replica(replica)
        return True

    def _may_hold_spares(self, node: Node) -> bool:
        """Return whether other work keeps a node, or it can be kept for nothing. An outdated one is let go."""
        if node.phase is not NodePhase.OPEN:
            return False
        if node.is_planned:
            return True
        group = node.group
        is_reserved = group.reservation_id and node.reservation
        if not (is_reserved and group.offering) or self._state.is_at_limit(group.offering):
            return False
        budgets = self._simulator.budgets.nodes
        if node.outdated and not budgets.refusal(group.cluster, node.outdated.reason, [node]):
            budgets.count([node])
            self._state.set_phase(node, NodePhase.CLOSED)
            return False
        return True

    def _add_new(self, *, may_displace: bool, most_new: float) -> None:
        """Give one spare after another to the deployment that needs it most, until none has room."""
        deployments = [deployment for deployment in self._shares.deployments if deployment.takes_new_spares]
        self._close_nodes_outside_their_reservation()
        for find in (self._free_spot, self._spot_of_less_needed) if may_displace else (self._free_spot,):
            queue = [self._entry(deployment, position) for position, deployment in enumerate(deployments)]
            heapq.heapify(queue)
            without_room: set[object] = set()
            while queue and most_new > 0:
                deployment = deployments[position := heapq.heappop(queue)[-1]]
                demand, masks = deployment.demand, self._simulator.masks(deployment)
                kind = demand.engines, masks
                if kind in without_room or len(deployment.spares) >= demand.most_spares:
                    continue
                if spot := find(deployment, masks):
                    self._rollout.add_spare(deployment, spot.cluster, spot.assignments)
                    heapq.heappush(queue, self._entry(deployment, position))
                    most_new -= 1
                else:
                    without_room.add(kind)

    def _entry(self, deployment: DeploymentState, position: int) -> tuple[float, int, int]:
        return self._shares.next_rank(deployment), -deployment.demand.priority, position

    def _close_nodes_outside_their_reservation(self) -> None:
        """Keep new spares from taking back a machine that is billed although its group is a reserved one."""
        for group in self._state.groups.values():
            for node in group.known.values() if group.reservation_id else ():
                if not (node.reservation or node.is_planned):
                    self._state.set_phase(node, NodePhase.CLOSED)

    def _free_spot(self, deployment: DeploymentState, masks: tuple[int, ...]) -> Spot | None:
        clusters = Counter(replica.cluster for replica in deployment.kept)
        return assign_best(self._state, deployment.demand.engines, masks, clusters)

    def _spot_of_less_needed(self, deployment: DeploymentState, masks: tuple[int, ...]) -> Spot | None:
        """Take room from the spares that are clearly needed less, and stop only those that are then in the way."""
        self._simulator.between_steps()
        state, mark = self._state, self._state.mark()
        displaced: list[tuple[DeploymentState, Replica]] = []
        for owner, replica in self._less_needed(self._shares.next_rank(deployment), masks):
            state.remove_replica(replica)
            displaced.append((owner, replica))
            if spot := self._free_spot(deployment, masks):
                break
        else:
            state.undo(mark)
            return None
        for owner, replica in reversed(displaced):
            if not self._put_back(replica):
                owner.spares.remove(replica)
                self._rollout.removed[replica] = _GAVE_WAY_TO_A_SPARE
        return spot

    def _less_needed(self, rank: float, masks: tuple[int, ...]) -> list[tuple[DeploymentState, Replica]]:
        """Return the running spares on these offerings whose rank is clearly above this one, the least needed first."""
        state, found = self._state, []
        for owner in self._shares.deployments:
            usable = (
                replica
                for replica in reversed(owner.spares)
                if replica not in self._rollout.written and is_movable(state, replica)
                if any(mask & offerings_in(state, replica.assignments) for mask in masks)
            )
            ranks = (self._shares.rank(owner, number) for number in range(len(owner.spares), 0, -1))
            above = takewhile(lambda its_rank: its_rank > _CLEARLY_MORE_NEEDED * rank, ranks)
            found += [(its_rank, owner, replica) for its_rank, replica in zip(above, usable, strict=False)]
        return [(owner, replica) for _, owner, replica in sorted(found, key=lambda entry: -entry[0])]
