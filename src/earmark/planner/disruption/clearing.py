"""Finds room for a replica on offerings that are full, by working out which occupants would have to go, and where.

It works in a preview of the state, in which moves take no time. The caller undoes the preview and starts the moves.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.replicas import Assignment, Replica
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.disruption.held_slots import closed, kept_closed
from earmark.planner.disruption.in_the_way import InTheWay, NodeEviction, Requester, nodes_in
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.scheduling.pods.rounds import NewNodes
from earmark.planner.scheduling.replicas.attempt import barred
from earmark.planner.scheduling.replicas.greedy import assign_best
from earmark.planner.state.node import Node, NodePhase, Occupant
from earmark.planner.supply.offerings import Offering

_OPTIONS_TRIED, _CLUSTERS_TRIED = 6, 16
_NODES_COMPARED = 100
"""A team at its cost limit may find movable work on most reserved nodes, so it chooses among about this many."""
_LONGEST_CHAIN = 2
"""A displaced replica may displace others in turn, and those must find free room."""


@dataclass
class Room:
    """The room that one replica takes in the preview, and what has to happen to other work first."""

    assignments: list[Assignment] = field(default_factory=list)
    moved: dict[Replica, list[Assignment]] = field(default_factory=dict)
    """Each displaced replica, with the room that it takes instead."""
    drained: dict[Node, int] = field(default_factory=dict)
    """The nodes that are given up because their ordinary pods are in the way, each with the offerings they go to."""
    preempted: list[Replica] = field(default_factory=list)
    leaving: dict[Occupant, Node] = field(default_factory=dict)
    """All that leaves this room, each with one of its nodes. It lacks what those displace in turn."""
    entitled: dict[Occupant, str] = field(default_factory=dict)
    """Those of them that a guarantee covers, which only move within its reservation."""
    onward: list["Room"] = field(default_factory=list)
    """The rooms that other victims have to leave first, for those."""
    evictions: list[NodeEviction] = field(default_factory=list)
    stand_in: Replica | None = None
    """What the quotas count in the room while the preview lasts."""


class Clearing:
    """A search for occupants to displace."""

    def __init__(self, simulator: Simulator, destinations: int) -> None:
        """Displaced work goes only to the offerings in `destinations`."""
        self._destinations = destinations & simulator.lasting
        self._simulator, self._state, self._supply = simulator, simulator.state, simulator.state.supply
        self._in_the_way = InTheWay(simulator, self._destinations)
        self._is_ranking_stale = False

    def take_room(
        self, engines: Sequence[EngineShape], masks: Sequence[int], requester: Requester, chain: int = _LONGEST_CHAIN
    ) -> Room | None:
        """Take room for a replica by the option that stops the least work, and then adds the least cost."""
        state, options, cost_before = self._state, [], self._state.cost
        if requester.victims and chain == _LONGEST_CHAIN:
            if self._is_ranking_stale and self._in_the_way.is_thorough:
                self._in_the_way.rank_afresh()
            self._in_the_way.skip_used_up()
            self._is_ranking_stale = True
        for within, first in self._options(engines, masks, requester):
            self._simulator.between_steps()
            mark = state.mark()
            room = self._try(engines, [mask & within for mask in masks], requester, chain, first)
            cost, changes = state.cost, state.undo(mark)
            if room:
                options.append((self._rank(room, cost - cost_before, engines, requester), room, changes))
                if requester.victims and not self._is_news(room):
                    break
        if not options:
            return None
        _, room, changes = min(options, key=lambda option: option[0])
        state.redo(changes)
        self._is_ranking_stale = any(eviction.loss.is_news for eviction in room.evictions)
        return room

    def _is_news(self, room: Room) -> bool:
        """Return whether a room has new victims. Another owner's new replica is one, though it does not run yet."""
        has_new_victims = any(eviction.loss.is_news for eviction in room.evictions)
        return has_new_victims or any(map(self._simulator.rollout.is_new, room.entitled))

    def _rank(
        self, room: Room, cost: float, engines: Sequence[EngineShape], requester: Requester
    ) -> tuple[object, ...]:
        if (victims := requester.victims) is None:
            return self._in_the_way.priorities_of(room.preempted), round(cost, 6), len(room.moved)
        losses = [eviction.loss for eviction in room.evictions]
        pods = (one for one in room.leaving if isinstance(one, Pod) and not victims.is_going(one))
        useful = sum(
            self._in_the_way.useful_devices(one.node, one.occupants, engines[0].most_devices, victims)
            for one in room.evictions
        )
        stopped = self._in_the_way.priorities_of(
            (*room.preempted, *pods, *(old for on in room.onward for old in on.preempted))
        )
        is_news, held = self._is_news(room), sum(loss.held for loss in losses)
        return is_news, stopped, held, bool(room.entitled), round(cost / max(1, useful), 6), losses

    def _options(
        self, engines: Sequence[EngineShape], masks: Sequence[int], requester: Requester
    ) -> Sequence[tuple[int, NodeEviction | None]]:
        """Return a few offerings, each with the eviction to begin with. Several engines get whole clusters instead."""
        if len(engines) == 1:
            return [
                (offering.bit, first) for offering, first in self._cheapest_to_clear(engines[0], masks[0], requester)
            ]
        clusters = (mask for mask in self._supply.by_cluster.values() if all(mask & usable for usable in masks))
        return [(mask, None) for mask in clusters][:_CLUSTERS_TRIED]

    def _cheapest_to_clear(
        self, engine: EngineShape, mask: int, requester: Requester
    ) -> list[tuple[Offering, NodeEviction]]:
        """Return the best few evictions on the offerings, of which no two take the same work off one offering."""
        by_kind: dict[object, tuple[Offering, NodeEviction]] = {}
        has_cost_limit = self._simulator.rollout.admission.rent_left(requester.rights_of) < math.inf
        only_moves = requester.victims is None or requester.victims.only_moves
        enough = self._in_the_way.examined + _NODES_COMPARED if has_cost_limit and only_moves else math.inf
        simple = 0
        for offering in self._supply.among(mask):
            if simple >= _OPTIONS_TRIED and self._in_the_way.examined > enough:
                break
            for eviction in itertools.islice(self._in_the_way.evictions(offering, engine, requester), _OPTIONS_TRIED):
                work = frozenset((replica.deployment_key, replica.preemptible) for replica in eviction.replicas)
                kind = offering, work, bool(eviction.pods)
                if kind not in by_kind or (requester.victims and eviction.loss < by_kind[kind][1].loss):
                    by_kind[kind] = offering, eviction
                simple += not (eviction.loss.without_room or eviction.loss.preempted)
                if requester.victims and self._is_good_enough(eviction):
                    break
        return sorted(by_kind.values(), key=lambda option: option[1].loss)[:_OPTIONS_TRIED]

    def _is_good_enough(self, eviction: NodeEviction) -> bool:
        """Return whether to try no further node: its victims are chosen, or they can move and many are needed."""
        loss = eviction.loss
        return not (loss.without_room or (loss.is_news and (loss.preempted or self._in_the_way.is_thorough)))

    def _try(
        self,
        engines: Sequence[EngineShape],
        masks: list[int],
        requester: Requester,
        chain: int,
        first: NodeEviction | None,
    ) -> Room | None:
        """Take room for every engine, and then for all that this displaces. The caller undoes a failure."""
        state, room = self._state, Room()
        for engine, mask in zip(engines, masks, strict=True):
            if len(engines) > 1 and (spot := assign_best(state, [engine], [mask], {})):
                room.assignments += spot.assignments
                continue
            options = [(self._supply.first(mask), first)] if first else self._cheapest_to_clear(engine, mask, requester)
            if not (
                cleared := next(filter(None, (self._clear(*option, engine, requester) for option in options)), None)
            ):
                return None
            room.assignments.append(cleared[0])
            room.evictions += cleared[1]
        room.leaving = {one: eviction.node for eviction in room.evictions for one in eviction.occupants}
        drains = [eviction for eviction in room.evictions if eviction.pods and not requester.victims]
        if state.quotas and not self._respects_guarantees(room, engines, requester):
            return None
        displaced = [replica for replica in room.leaving if isinstance(replica, Replica)]
        # The new replica's nodes are still in use while the displaced work starts elsewhere.
        with closed(state, nodes_in(self._simulator, room.assignments)):
            for replica in sorted(displaced, key=lambda one: (one not in room.entitled, self._hardest_first(one))):
                if not self._find_other_room(replica, room, requester, chain):
                    return None
            with state.open_only(self._destinations):
                return room if all(self._reschedule(drain, room) for drain in drains) else None

    def _respects_guarantees(self, room: Room, engines: Sequence[EngineShape], requester: Requester) -> bool:
        """Note the work that must stay in its reservation, count the requester's, and return whether both can be."""
        state, rules, victims = self._state, self._state.quota_rules, requester.victims
        held = {one: self._in_the_way.protected_gpus(one, node, requester) for one, node in room.leaving.items()}
        room.entitled = rules.entitled_to_return(held, [requester.rights_of])
        for occupant in room.entitled:
            if isinstance(occupant, Pod) or (victims and victims.is_held(occupant, room.leaving[occupant])):
                return False
        # The caller has seen to the limit on GPUs, which is the same wherever the replica goes.
        charge = dataclasses.replace(state.usage.charge_for(room.assignments, engines), gpus=0)
        if rules.refusal(requester.namespace, charge, self._simulator.rollout.admission.credit(requester.replaces)):
            return False
        room.stand_in = Replica.stand_in(requester.namespace, engines, room.assignments)
        state.add_replica(room.stand_in)
        return True

    def _reschedule(self, eviction: NodeEviction, room: Room) -> bool:
        """Find other nodes for an eviction's ordinary pods, and return whether all have one."""
        scheduler = self._simulator.schedulers.get(eviction.node.group.cluster)
        if scheduler is None or not scheduler.reschedule(eviction.pods, NewNodes.CHEAPEST):
            return False
        groups = {node.group for node in scheduler.nodes.with_pods() if any(pod in eviction.pods for pod in node.pods)}
        room.drained[eviction.node] = sum(group.offering.bit for group in groups if group.offering)
        return True

    def _hardest_first(self, replica: Replica) -> tuple[object, ...]:
        demand = self._simulator.deployments[replica.deployment_key].demand
        return replica.preemptible, -demand.priority, -demand.devices, replica.key

    def _find_other_room(self, replica: Replica, room: Room, requester: Requester, chain: int) -> bool:
        """Record where a displaced replica goes: to free room, to the room of others, or if it may, nowhere."""
        victims, place = requester.victims, room.entitled.get(replica)
        if victims and victims.is_going(replica) and not place:
            return True
        if victims is None or victims.can_move(replica):
            # It runs on all its nodes until its replacement serves, including those that the requester does not need.
            with kept_closed(self._state, nodes_in(self._simulator, replica.assignments)):
                has_room = self._move(replica, room, requester, chain)
            if has_room:
                return True
        if may_preempt := not place and self._in_the_way.may_preempt(replica, requester):
            room.preempted.append(replica)
        return may_preempt

    def _move(self, replica: Replica, room: Room, requester: Requester, chain: int) -> bool:
        state, deployment = self._state, self._simulator.deployments[replica.deployment_key]
        demand, clusters = deployment.demand, deployment.clusters - Counter([replica.cluster])
        within = self._supply.by_reservation[room.entitled[replica]] if replica in room.entitled else -1
        masks = [mask & ~barred(state, demand, clusters) for mask in self._in_the_way.masks(deployment)]
        masks = [mask & within or mask * (len(masks) > 1) for mask in masks]
        admission, mark = self._simulator.rollout.admission, state.mark()
        spot, refused = admission.assign(demand, masks, clusters, replica)
        if spot:
            room.moved[replica] = list(spot.assignments)
            if state.quotas:
                state.add_replica(Replica.stand_in(replica.namespace, demand.engines, spot.assignments))
            return True
        namespace = replica.namespace if state.quotas.of(replica.namespace) else ""
        onward = requester._replace(preempts_below=None, namespace=namespace, replaces=replica)
        if replica in room.entitled:
            onward = onward._replace(displaced_by=requester.rights_of)
        elif requester.victims:
            others = requester.victims.for_the_displaced
            onward = Requester(others.may_take, None, namespace, others, replaces=replica)
        masks = [mask & self._supply.reserved for mask in masks] if refused else masks
        if chain > 1 and (other := self.take_room(demand.engines, masks, onward, chain - 1)):
            room.moved |= {replica: other.assignments} | other.moved
            room.drained |= other.drained
            room.onward += [other] if replica in room.entitled else []
            return True
        state.undo(mark)
        return False

    def _clear(
        self, offering: Offering, first: NodeEviction, engine: EngineShape, requester: Requester
    ) -> tuple[Assignment, list[NodeEviction]] | None:
        """Evict from one node after another until the engine fits, and then leave out the evictions not needed."""
        state, mark, evictions = self._state, self._state.mark(), list[NodeEviction]()
        most = 2 * len(engine.pods) * engine.copies + 1
        for eviction in itertools.chain([first], self._in_the_way.evictions(offering, engine, requester)):
            self._evict([eviction], requester)
            evictions.append(eviction)
            if len(evictions) == most or self._fits(offering, engine):
                break
        is_enough = self._fits(offering, engine)
        state.undo(mark)
        if not is_enough:
            return None
        for eviction in evictions[-2::-1]:
            others = [other for other in evictions if other is not eviction]
            self._evict(others, requester)
            evictions = others if self._fits(offering, engine) else evictions
            state.undo(mark)
        self._evict(evictions, requester)
        assignment = state.assign(offering, engine)
        assert assignment
        return assignment, evictions

    def _fits(self, offering: Offering, engine: EngineShape) -> bool:
        mark = self._state.mark()
        fits = self._state.assign(offering, engine) is not None
        self._state.undo(mark)
        return fits

    def _evict(self, evictions: list[NodeEviction], requester: Requester) -> None:
        for eviction in evictions:
            for replica in eviction.replicas:
                if any(replica in node.replicas for node in self._state.nodes_of([replica])):
                    self._state.remove_replica(replica)
            if eviction.pods:
                if not requester.victims:
                    self._state.set_phase(eviction.node, NodePhase.DRAINING)
                self._state.remove_pods(eviction.node, eviction.pods)
