"""Finds room for a replica on offerings that are full, by working out which occupants would have to go, and where.

It works in a preview of the state, in which moves take no time. `handover` undoes the preview and starts the moves.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import add, sub
from typing import NamedTuple

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.replicas import Assignment, Replica
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.disruption.candidates import least_rent
from earmark.planner.disruption.held_slots import closed
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.scheduling.pods.rounds import NewNodes
from earmark.planner.scheduling.replicas.attempt import barred
from earmark.planner.scheduling.replicas.greedy import assign_best
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.node import Node, NodePhase, Occupant
from earmark.planner.supply.machines import Amounts, holds
from earmark.planner.supply.offerings import Offering

_OPTIONS_TRIED, _CLUSTERS_TRIED = 6, 16
_LONGEST_CHAIN = 2
"""A displaced replica may displace others in turn, and those must find free room."""
_NODES_EXAMINED = 20_000
"""The bound on one search. The next plan goes further, since moves under way need no search."""


class Requester(NamedTuple):
    """What the replica that needs room may ask of others."""

    may_move: Callable[[Occupant, Node], bool]
    preempts_below: int | None = None
    """A preemptible replica of a lower priority than this is stopped if it has nowhere to go."""


@dataclass
class Room:
    """The room that one replica takes in the preview, and what has to happen to other work first."""

    assignments: list[Assignment] = field(default_factory=list)
    moved: dict[Replica, list[Assignment]] = field(default_factory=dict)
    """Each displaced replica, with the room that it takes instead."""
    drained: list[Node] = field(default_factory=list)
    """The nodes that are given up, because their ordinary pods are in the way."""
    preempted: list[Replica] = field(default_factory=list)


class _Eviction(NamedTuple):
    """Occupants that would leave one node. A lower rank is better."""

    node: Node
    replicas: tuple[Replica, ...]
    pods: tuple[Pod, ...]
    without_room: int
    """How many of the replicas have no free room anywhere, and so would have to displace others."""
    preempted: list[int]
    """The priorities of those that have none either, but may be stopped. The highest is first."""
    rent: float

    @property
    def rank(self) -> tuple[int, list[int], float, int]:
        return self.without_room, self.preempted, self.rent, len(self.replicas) + len(self.pods)


class Clearing:
    """A search for occupants to displace. It ranks nodes once, so it suits a preview that only fills up."""

    def __init__(self, simulator: Simulator, destinations: int) -> None:
        """Displaced work goes only to the offerings in `destinations`."""
        self._destinations = destinations & simulator.lasting
        self._simulator, self._state, self._supply = simulator, simulator.state, simulator.state.supply
        self._nodes_left = _NODES_EXAMINED
        self._rents: dict[tuple[DeploymentState, str | None], float] = {}
        self._ranked: dict[tuple[Offering, Amounts, Requester], list[Node]] = {}

    def take_room(
        self, engines: Sequence[EngineShape], masks: Sequence[int], requester: Requester, chain: int = _LONGEST_CHAIN
    ) -> Room | None:
        """Take room for a replica by the option that preempts the fewest replicas, and then adds the least cost."""
        state, options = self._state, []
        for within, first in self._options(engines, masks, requester):
            self._simulator.between_steps()
            mark = state.mark()
            room = self._try(engines, [mask & within for mask in masks], requester, chain, first)
            cost, changes = round(state.cost, 6), state.undo(mark)
            if room:
                options.append(((self._priorities_of(room.preempted), cost, len(room.moved)), room, changes))
        if not options:
            return None
        _, room, changes = min(options, key=lambda option: option[0])
        state.redo(changes)
        return room

    def _priorities_of(self, replicas: Iterable[Replica]) -> list[int]:
        """Return the replicas' priorities, highest first, so that a lower list is the lesser loss."""
        deployments = (self._simulator.deployments[replica.deployment_key] for replica in replicas)
        return sorted((deployment.demand.priority for deployment in deployments), reverse=True)

    def _options(
        self, engines: Sequence[EngineShape], masks: Sequence[int], requester: Requester
    ) -> Sequence[tuple[int, _Eviction | None]]:
        """Return a few offerings, each with the eviction to begin with. Several engines get whole clusters instead."""
        if len(engines) == 1:
            return [
                (offering.bit, first) for offering, first in self._cheapest_to_clear(engines[0], masks[0], requester)
            ]
        clusters = (mask for mask in self._supply.by_cluster.values() if all(mask & usable for usable in masks))
        return [(mask, None) for mask in clusters][:_CLUSTERS_TRIED]

    def _cheapest_to_clear(
        self, engine: EngineShape, mask: int, requester: Requester
    ) -> list[tuple[Offering, _Eviction]]:
        """Return the best few evictions on the offerings, of which no two take the same work off one offering."""
        by_kind: dict[object, tuple[Offering, _Eviction]] = {}
        for offering in self._supply.among(mask):
            for eviction in itertools.islice(self._evictions(offering, engine, requester), _OPTIONS_TRIED):
                work = frozenset((replica.deployment_key, replica.preemptible) for replica in eviction.replicas)
                by_kind.setdefault((offering, work, bool(eviction.pods)), (offering, eviction))
        return sorted(by_kind.values(), key=lambda option: option[1].rank)[:_OPTIONS_TRIED]

    def _try(
        self,
        engines: Sequence[EngineShape],
        masks: list[int],
        requester: Requester,
        chain: int,
        first: _Eviction | None,
    ) -> Room | None:
        """Take room for every engine, and then for all that this displaces. The caller undoes a failure."""
        state, room, evictions = self._state, Room(), list[_Eviction]()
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
            evictions += cleared[1]
        room.drained = [eviction.node for eviction in evictions if eviction.pods]
        displaced = list(dict.fromkeys(replica for eviction in evictions for replica in eviction.replicas))
        # The new replica's nodes are still in use while the displaced work starts elsewhere.
        with closed(state, nodes_in(self._simulator, room.assignments)):
            for replica in sorted(displaced, key=self._hardest_first):
                if not self._find_other_room(replica, room, requester, chain):
                    return None
            with state.open_only(self._destinations):
                return room if all(self._reschedule(eviction) for eviction in evictions if eviction.pods) else None

    def _reschedule(self, eviction: _Eviction) -> bool:
        """Find other nodes for an eviction's ordinary pods, and return whether all have one."""
        scheduler = self._simulator.schedulers.get(eviction.node.group.cluster)
        return scheduler is not None and scheduler.reschedule(eviction.pods, NewNodes.CHEAPEST)

    def _masks(self, deployment: DeploymentState) -> list[int]:
        return [mask & self._destinations for mask in self._simulator.masks(deployment)]

    def _hardest_first(self, replica: Replica) -> tuple[object, ...]:
        demand = self._simulator.deployments[replica.deployment_key].demand
        return replica.preemptible, -demand.priority, -demand.devices, replica.key

    def _find_other_room(self, replica: Replica, room: Room, requester: Requester, chain: int) -> bool:
        """Record where a displaced replica goes: to free room, to the room of others, or if it may, nowhere."""
        deployment = self._simulator.deployments[replica.deployment_key]
        demand, clusters = deployment.demand, deployment.clusters - Counter([replica.cluster])
        masks = [mask & ~barred(self._state, demand, clusters) for mask in self._masks(deployment)]
        if spot := assign_best(self._state, demand.engines, masks, clusters):
            room.moved[replica] = list(spot.assignments)
            return True
        onward = requester._replace(preempts_below=None)
        if chain > 1 and (other := self.take_room(demand.engines, masks, onward, chain - 1)):
            room.moved |= {replica: other.assignments} | other.moved
            room.drained += other.drained
            return True
        if may_preempt := self._may_preempt(replica, requester):
            room.preempted.append(replica)
        return may_preempt

    def _may_preempt(self, replica: Replica, requester: Requester) -> bool:
        """One that this plan has only just added is not marked yet, and is as good as not placed."""
        if requester.preempts_below is None or not (replica.preemptible or self._simulator.rollout.is_new(replica)):
            return False
        return self._simulator.deployments[replica.deployment_key].demand.priority < requester.preempts_below

    def _clear(
        self, offering: Offering, first: _Eviction, engine: EngineShape, requester: Requester
    ) -> tuple[Assignment, list[_Eviction]] | None:
        """Evict from one node after another until the engine fits, and then leave out the evictions not needed."""
        state, mark, evictions = self._state, self._state.mark(), list[_Eviction]()
        most = 2 * len(engine.pods) * engine.copies + 1
        for eviction in itertools.chain([first], self._evictions(offering, engine, requester)):
            self._evict(eviction)
            evictions.append(eviction)
            if len(evictions) == most or self._fits(offering, engine):
                break
        is_enough = self._fits(offering, engine)
        state.undo(mark)
        if not is_enough:
            return None
        for eviction in evictions[-2::-1]:
            others = [other for other in evictions if other is not eviction]
            self._evict(*others)
            evictions = others if self._fits(offering, engine) else evictions
            state.undo(mark)
        self._evict(*evictions)
        assignment = state.assign(offering, engine)
        assert assignment
        return assignment, evictions

    def _fits(self, offering: Offering, engine: EngineShape) -> bool:
        mark = self._state.mark()
        fits = self._state.assign(offering, engine) is not None
        self._state.undo(mark)
        return fits

    def _evict(self, *evictions: _Eviction) -> None:
        for eviction in evictions:
            for replica in eviction.replicas:
                if any(replica in node.replicas for node in self._state.nodes_of([replica])):
                    self._state.remove_replica(replica)
            if eviction.pods:
                self._state.set_phase(eviction.node, NodePhase.DRAINING)
                self._state.remove_pods(eviction.node)

    def _evictions(self, offering: Offering, engine: EngineShape, requester: Requester) -> Iterator[_Eviction]:
        """Yield what would leave each node, the cheapest node first. Each answer is for the state as it is by then."""
        largest = max(offering.machine.needs(engine))
        most_on_a_node = min(engine.copies, offering.machine.capacity[0] // largest[0])
        for pods in range(1, most_on_a_node + 1):
            need = tuple(pods * amount for amount in largest)
            if (key := (offering, need, requester)) not in self._ranked:
                found = (self._eviction(node, offering, need, requester) for node in self._in_the_way_of(offering))
                self._ranked[key] = [one.node for one in sorted(filter(None, found), key=lambda one: one.rank)]
            yield from filter(None, (self._eviction(node, offering, need, requester) for node in self._ranked[key]))

    def _in_the_way_of(self, offering: Offering) -> Iterator[Node]:
        """Yield an offering's nodes, and those of other groups that use up its reservation or its pool."""
        sharing = offering.bit
        if offering.reservation and self._state.slots(offering.reservation_id) < offering.pool.maximum:
            sharing |= self._supply.by_reservation[offering.reservation_id]
        if not self._state.pool_headroom(offering.pool):
            sharing |= self._supply.by_pool[offering.pool]
        for other in self._supply.among(sharing & self._state.occupied):
            yield from self._state.group(other).nodes.values()

    def _eviction(self, node: Node, offering: Offering, need: Amounts, requester: Requester) -> _Eviction | None:
        """Return the cheapest occupants whose going leaves room for a pod. None if there is room, or can be none.

        A node of another group is of use only once it is gone. So is one whose ordinary pods are in the way, since
        those leave only by a drain.
        """
        self._nodes_left -= 1
        is_own = node.group.offering is offering
        if self._nodes_left < 0 or not node.is_planned or node.phase is not NodePhase.OPEN:
            return None
        if is_own and holds(node.free, need):
            return None
        movable = [replica for replica in node.replicas if requester.may_move(replica, node)]
        chosen = self._least_to_take_off(node, movable, need, requester) if is_own else None
        if chosen is None:
            are_pods_movable = not node.has_unlisted_pods and all(requester.may_move(pod, node) for pod in node.pods)
            if len(movable) < len(node.replicas) or not (are_pods_movable and node.occupants):
                return None
            if is_own and not node.pods:
                return None
        replicas, pods = (movable, node.pods) if chosen is None else (chosen, ())
        without_room = [replica for replica in replicas if self._rent(replica) == math.inf]
        preempted = self._priorities_of(replica for replica in without_room if self._may_preempt(replica, requester))
        rent = sum(filter(math.isfinite, map(self._rent, replicas)))
        return _Eviction(node, tuple(replicas), pods, len(without_room) - len(preempted), preempted, rent)

    def _least_to_take_off(
        self, node: Node, movable: list[Replica], need: Amounts, requester: Requester
    ) -> list[Replica] | None:
        """Take replicas off a node, the cheapest for their devices first, and then put back each that fits."""
        held = {replica: self._state.held_on(node, replica) for replica in movable}
        free, chosen = node.free, []

        def rank(replica: Replica) -> tuple[object, ...]:
            rent, devices = self._rent(replica), held[replica][0]
            loss = (
                (not self._may_preempt(replica, requester), self._priorities_of([replica])) if rent == math.inf else ()
            )
            return rent / max(1, devices), loss, -devices

        for replica in sorted(movable, key=rank):
            if not holds(free, need):
                free = tuple(map(add, free, held[replica]))
                chosen.append(replica)
        if not holds(free, need):
            return None
        for replica in chosen[::-1]:
            if holds(with_it := tuple(map(sub, free, held[replica])), need):
                free = with_it
                chosen.remove(replica)
        return chosen

    def _rent(self, replica: Replica) -> float:
        """Estimate what a replica adds elsewhere: nothing on paid-for room, and infinity if there is no room."""
        deployment, state = self._simulator.deployments[replica.deployment_key], self._state
        if (key := (deployment, replica.assignments[0].group)) not in self._rents:
            own = state.groups[key[1] or ""].offering
            self._rents[key] = sum(
                0
                if mask & (state.with_room(engine.most_devices) & ~(own.bit if own else 0))
                or mask & state.growable & self._supply.reserved
                else least_rent(self._supply, engine, mask & state.growable)
                for engine, mask in zip(deployment.demand.engines, self._masks(deployment), strict=True)
            )
        return self._rents[key]


def nodes_in(simulator: Simulator, assignments: Sequence[Assignment]) -> list[Node]:
    """Return the nodes that the assignments name, each once, whether or not the plan has them now."""
    groups = simulator.state.groups
    return list({groups[one.group or ""].known[name]: None for one in assignments for name in one.nodes})
