"""Spare replicas, which run on devices that are paid for and that nothing else needs.

A plan begins by removing them, so no other step sees one: they can neither keep a node nor stand in the way of any
work. Its last step puts back those whose room is still free, and adds new ones.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, takewhile

from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.disruption.spare_quotas import SpareAdmission
from earmark.planner.disruption.spare_shares import SpareShares
from earmark.planner.refusals import Reason, Refusal
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.load_replicas import is_movable
from earmark.planner.state.look_ahead import offerings_in
from earmark.planner.state.node import Node, NodePhase
from earmark.planner.supply.quotas import Quota

MOST_NEW_SPARES = 32
"""For one live plan, so that a team's next change does not wait behind their writes."""

_CLEARLY_MORE_NEEDED = 1.25
"""A spare gives way to another only if its rank is this many times higher, or each change of load would restart one."""
_GAVE_WAY = Refusal(Reason.SPARE_GAVE_WAY, "its room is needed, is being given up, or is no longer paid for")
_GAVE_WAY_TO_A_SPARE = Refusal(Reason.SPARE_GAVE_WAY, "a deployment with fewer spares for its load needs the room")
_GAVE_WAY_TO_AN_OWNER = Refusal(Reason.SPARE_GAVE_WAY, "the team that is guaranteed its room has a spare for it")

_Masks = tuple[int, ...]
_Spares = list[tuple[DeploymentState, Replica]]
_Search = tuple[object, _Masks, Callable[[], _Spares]]
"""A key that is equal for searches that would fail alike, where to look, and the spares that may be displaced."""
_SearchFor = Callable[[DeploymentState], _Search | None]


class SpareReplicas:
    """The first and the last step of a plan."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._state, self._rollout = simulator, simulator.state, simulator.rollout
        self._shares = SpareShares(simulator.deployments)
        self._admission = SpareAdmission(simulator.state)
        self._by_quota: dict[Quota, list[DeploymentState]] = {}
        for deployment in self._shares.deployments:
            for quota in self._state.quotas.of(deployment.demand.key[0]):
                self._by_quota.setdefault(quota, []).append(deployment)
        self._left_alone: dict[DeploymentState, list[Replica]] = {}
        """The spares in node groups of which too little is known. They keep their room."""
        self._outdated: set[Replica] = set()
        """The spares of an older template. They stay until the needed replicas are current, and are then replaced."""

    # The first step

    def set_aside(self) -> None:
        """Remove the spares, but for those that a deployment now needs or that might serve it better."""
        with_spares = self._with_spares()
        # A spare that replaced a rented replica could take back the room that replica was moved out of.
        is_room_sought = bool(with_spares) and any(map(_seeks_room, self._simulator.deployments.values()))
        covered = self._covered(with_spares)
        if with_spares and self._state.quotas:
            self._admission.stop_counting(spare for spares in with_spares.values() for spare in spares)
            with_spares = dict(sorted(with_spares.items(), key=lambda item: -item[0].demand.priority))
        for deployment, all_spares in with_spares.items():
            spares = sorted((replica for replica in deployment.staying if replica.spare), key=self._best_first)
            wanted = self._wanted(deployment, spares, may_save=not is_room_sought)
            for number, replica in enumerate((replica for replica in spares if replica not in wanted), start=1):
                if number <= deployment.demand.most_spares and self._is_left_alone(replica):
                    deployment.staying.remove(replica)
                    self._left_alone.setdefault(deployment, []).append(replica)
                    continue
                worth = math.inf if replica in covered else 1 / self._shares.rank(deployment, number)
                for node in self._state.nodes_of([replica]):
                    node.worth_to_spares = max(node.worth_to_spares, worth)
                self._rollout.remove(deployment, replica)
            outdated = sorted((replica for replica in deployment.outdated if replica.spare), key=self._best_first)
            promoted = self._promoted(outdated, len(outdated) + min(0, deployment.missing))
            for replica in (replica for replica in outdated[::-1] if replica not in promoted):
                self._rollout.remove(deployment, replica, Refusal(Reason.SCALED_DOWN))
                self._outdated.add(replica)
            self._admission.count_rest(deployment, all_spares)

    def _with_spares(self) -> dict[DeploymentState, list[Replica]]:
        """Return the spares of each deployment that has too many replicas, or whose quotas may refuse it more."""
        has_quotas, found = bool(self._state.quotas), {}
        for deployment in self._simulator.deployments.values():
            if (deployment.missing < 0 or has_quotas) and any(replica.spare for replica in deployment.existing):
                found[deployment] = [spare for spare in (*deployment.staying, *deployment.outdated) if spare.spare]
        return found

    def _covered(self, with_spares: dict[DeploymentState, list[Replica]]) -> set[Replica]:
        """Return the spares that their teams' guarantees cover. Of a team that has more, the first ones borrow."""
        state, borrowing, covered = self._state, self._simulator.borrowing, set[Replica]()
        mark = state.mark()
        for spares in with_spares.values() if borrowing else ():
            for spare in reversed(spares):
                if not borrowing.may_make_way(spare, []):
                    covered.add(spare)
                elif state.quotas.of(spare.namespace) and borrowing.held_by(spare):
                    state.remove_replica(spare)
        state.undo(mark)
        return covered

    def _promoted(self, spares: Iterable[Replica], most: int, *, is_additional: bool = True) -> list[Replica]:
        """Return the first spares that the quotas allow as needed replicas, which from now on count as such."""
        allowed = (spare for spare in spares if self._admission.promote(spare, is_additional=is_additional))
        return list(islice(allowed, max(0, most)))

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
        wanted = self._promoted(spares, demand.replicas - len(needed))
        serving = [
            spare for spare in spares if spare not in wanted and is_routed(spare) and is_movable(self._state, spare)
        ]
        if len(needed) + len(wanted) < demand.replicas:  # Any other would be one more than the quotas allow.
            return set(wanted)
        wanted += self._promoted(serving, sum(not is_routed(replica) for replica in needed), is_additional=False)
        if may_save and (reserved := [spare for spare in serving if not (spare in wanted or self._is_rented(spare))]):
            rented = [replica for replica in needed if is_routed(replica) and self._is_rented(replica)]
            if all(map(self._may_move, rented)):
                wanted += self._promoted(reserved, len(rented), is_additional=False)
        if len(clusters := {replica.cluster for replica in (*needed, *wanted)}) < demand.min_clusters:
            elsewhere = {replica.cluster: replica for replica in serving if replica.cluster not in clusters}
            wanted += self._promoted(elsewhere.values(), len(elsewhere), is_additional=False)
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
        for deployment, replica in self._owners_first(
            [entry[1:] for entry in sorted(ranked, key=lambda entry: entry[0])]
        ):
            if len(deployment.spares) >= deployment.demand.most_spares:
                continue
            if replica in self._outdated and not (deployment.outdated or deployment.demand.problem):
                removed[replica] = Refusal(Reason.OLDER_TEMPLATE)
            elif refusal := self._admission.against_return(replica):
                removed[replica] = Refusal(Reason.SPARE_GAVE_WAY, refusal.detail) if replica.spare else removed[replica]
            elif not offerings_in(self._state, replica.assignments) & ~allowed and self._put_back(replica):
                deployment.spares.append(replica)
                del removed[replica]
            elif replica.spare:
                removed[replica] = _GAVE_WAY

    def _owners_first(self, spares: _Spares) -> Iterator[tuple[DeploymentState, Replica]]:
        """Yield the spares that a guarantee would cover beside those already put back, and then the rest."""
        later = []
        for deployment, spare in spares:
            offerings = self._simulator.borrowing and self._guaranteed_to(deployment)
            if offerings and offerings & offerings_in(self._state, spare.assignments):
                yield deployment, spare
            else:
                later.append((deployment, spare))
        yield from later

    def _guaranteed_to(self, deployment: DeploymentState) -> int:
        return self._admission.guaranteed_to(deployment.demand.key[0], self._rollout.gpus_of(deployment))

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
        while True:  # A displaced spare may leave more room than the one that displaced it takes.
            removed_before = len(self._rollout.removed)
            for search_for, why in self._searches(may_displace=may_displace):
                most_new -= self._add_in_turn(deployments, search_for, why, most_new)
            if len(self._rollout.removed) == removed_before:
                return

    def _add_in_turn(
        self, deployments: list[DeploymentState], search_for: _SearchFor, why: Refusal | None, most: float
    ) -> int:
        """Add spares by one kind of search, and return how many. Given `why`, others may be displaced for them."""
        queue = [self._entry(deployment, position) for position, deployment in enumerate(deployments)]
        heapq.heapify(queue)
        added, without_room = 0, set[object]()
        while queue and added < most:
            deployment = deployments[position := heapq.heappop(queue)[-1]]
            if len(deployment.spares) >= deployment.demand.most_spares or not (search := search_for(deployment)):
                continue
            kind, masks, in_the_way = search
            if kind in without_room:
                continue
            has_room = (added or not why) and self._add(deployment, masks)
            if has_room or (why and self._add_displacing(deployment, masks, in_the_way(), why)):
                heapq.heappush(queue, self._entry(deployment, position))
                added += 1
            else:
                without_room.add(kind)
        return added

    def _searches(self, *, may_displace: bool) -> Iterator[tuple[_SearchFor, Refusal | None]]:
        """Yield the ways to find room in their order, each with what a spare that it displaces is told, if it may."""
        if self._simulator.borrowing:
            yield self._within_guarantee, None
            if may_displace:
                yield self._within_guarantee, _GAVE_WAY_TO_AN_OWNER
        yield self._anywhere, None
        if may_displace:
            yield self._anywhere, _GAVE_WAY_TO_A_SPARE
            if self._by_quota:
                yield self._within_team, _GAVE_WAY_TO_A_SPARE

    def _within_guarantee(self, deployment: DeploymentState) -> _Search | None:
        """Look where its team leaves guaranteed GPUs idle. Every spare that borrows there may be displaced."""
        if not ((offerings := self._guaranteed_to(deployment)) and (search := self._anywhere(deployment))):
            return None
        kind, masks, _ = search
        return (kind, offerings), tuple(mask & offerings for mask in masks), lambda: self._borrowers_on(offerings)

    def _anywhere(self, deployment: DeploymentState) -> _Search | None:
        demand, quotas = deployment.demand, self._state.quotas
        namespace, masks = demand.key[0], self._simulator.lasting_masks(deployment)
        kind: object = demand.engines, masks
        if quotas:
            if self._admission.is_at_gpu_limit(namespace, self._rollout.gpus_of(deployment)):
                return None
            keeping = [quota for quota in quotas.of(namespace) if not quota.source.spec.lend]
            kind = kind, self._simulator.masks(deployment), *keeping
        return kind, masks, lambda: self._less_needed(deployment, masks, self._shares.deployments, None)

    def _within_team(self, deployment: DeploymentState) -> _Search | None:
        """Look among its own team's spares, which share its limit, and which no guarantee protects from it."""
        if not (quotas := self._state.quotas.of(deployment.demand.key[0])):
            return None
        masks, team = self._simulator.lasting_masks(deployment), quotas[0]
        kind = deployment.demand.engines, masks, quotas
        return kind, masks, lambda: self._less_needed(deployment, masks, self._by_quota[team], team)

    def _entry(self, deployment: DeploymentState, position: int) -> tuple[float, int, int]:
        return self._shares.next_rank(deployment), -deployment.demand.priority, position

    def _close_nodes_outside_their_reservation(self) -> None:
        """Keep new spares from taking back a machine that is billed although its group is a reserved one."""
        for group in self._state.groups.values():
            for node in group.known.values() if group.reservation_id else ():
                if not (node.reservation or node.is_planned):
                    self._state.set_phase(node, NodePhase.CLOSED)

    def _add(self, deployment: DeploymentState, masks: _Masks) -> bool:
        """Add a spare in free room, if there is any that the quotas allow."""
        demand, clusters = deployment.demand, Counter(replica.cluster for replica in deployment.kept)
        spot, _ = self._admission.assign(demand, self._admission.without_closed(demand, masks), clusters)
        if spot:
            self._rollout.add_spare(deployment, spot.cluster, spot.assignments)
        return spot is not None

    def _add_displacing(self, deployment: DeploymentState, masks: _Masks, in_the_way: _Spares, why: Refusal) -> bool:
        """Take room from other spares in turn until one more fits, and stop only those that are then in its way."""
        self._simulator.between_steps()
        state, mark = self._state, self._state.mark()
        displaced: _Spares = []
        for owner, replica in in_the_way:
            is_own = state.quotas.of(replica.namespace) == state.quotas.of(deployment.demand.key[0])
            if is_own or self._simulator.borrowing.may_make_way(replica, []):
                state.remove_replica(replica)
                displaced.append((owner, replica))
                if self._add(deployment, masks):
                    break
        else:
            state.undo(mark)
            return False
        for owner, replica in reversed(displaced):
            if self._admission.against_return(replica) or not self._put_back(replica):
                owner.spares.remove(replica)
                self._rollout.removed[replica] = why
        return True

    def _may_be_displaced(self, spare: Replica) -> bool:
        return spare not in self._rollout.written and is_movable(self._state, spare)

    def _less_needed(
        self, deployment: DeploymentState, masks: _Masks, owners: list[DeploymentState], team: Quota | None
    ) -> _Spares:
        """Return the running spares on these offerings whose rank is clearly above its next, the least needed first."""
        state, rank, found = self._state, self._shares.next_rank(deployment), []
        for owner in owners:
            usable = (
                replica
                for replica in reversed(owner.spares)
                if self._may_be_displaced(replica) and self._simulator.borrowing.may_make_way(replica, [], team)
                if any(mask & offerings_in(state, replica.assignments) for mask in masks)
            )
            ranks = (self._shares.rank(owner, number) for number in range(len(owner.spares), 0, -1))
            above = takewhile(lambda its_rank: its_rank > _CLEARLY_MORE_NEEDED * rank, ranks)
            found += [(its_rank, owner, replica) for its_rank, replica in zip(above, usable, strict=False)]
        return [(owner, replica) for _, owner, replica in sorted(found, key=lambda entry: -entry[0])]

    def _borrowers_on(self, offerings: int) -> _Spares:
        """Return the running spares on these offerings that no guarantee covers, the least needed first."""
        state, found = self._state, dict[Replica, DeploymentState]()
        for offering in state.supply.among(offerings & state.occupied):
            for replica in (replica for node in state.group(offering).nodes.values() for replica in node.replicas):
                owner = self._simulator.deployments.get(replica.deployment_key)
                if owner and replica in owner.spares and self._may_be_displaced(replica):
                    found[replica] = owner
        ranks = {spare: self._shares.rank(owner, owner.spares.index(spare) + 1) for spare, owner in found.items()}
        borrowing = (spare for spare in found if self._simulator.borrowing.may_make_way(spare, []))
        return [(found[spare], spare) for spare in sorted(borrowing, key=lambda spare: -ranks[spare])]


def _seeks_room(deployment: DeploymentState) -> bool:
    """Return whether a deployment lacks replicas, or is giving room to a team that has borrowed less."""
    return deployment.missing > 0 or any(
        move.reason.reason is Reason.FAIR_SHARE for move in deployment.leaving.values()
    )
