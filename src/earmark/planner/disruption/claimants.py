"""Work that may take the room of other work, and the preview in which that room is found."""

from collections import Counter
from dataclasses import dataclass

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.replicas import Assignment, Replica
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.disruption.clearing import Clearing, Room
from earmark.planner.disruption.in_the_way import Requester, nodes_in
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.disruption.victims import Victims
from earmark.planner.scheduling.pods.scheduler import PodScheduler
from earmark.planner.scheduling.replicas.attempt import barred
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.node import Node


@dataclass(frozen=True, eq=False)
class Claimant:
    """One replica or pending pod that may take others' room."""

    namespace: str
    engines: tuple[EngineShape, ...]
    masks: tuple[int, ...]
    victims: Victims
    deployment: DeploymentState | None = None
    rented: Replica | None = None
    """The replica that would move there. Without one, a new replica is added."""
    pod: tuple[Pod, PodScheduler] | None = None


class Preview:
    """Takes room for one claimant after another, and remembers the rooms that somebody has to leave."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._state, self._admission = simulator, simulator.state, simulator.rollout.admission
        self.rooms: dict[Claimant, Room] = {}
        self._being_freed: set[Node] = set()
        self._clearings: dict[Victims, Clearing] = {}
        self._clusters: dict[DeploymentState, Counter[str]] = {}
        self._failed: set[object] = set()

    def take(
        self, claimant: Claimant, *, otherwise: tuple[int, ...] = (), ceiling: float = 0, is_contested: bool = False
    ) -> bool:
        """Find room for a replica, and return whether there is any.

        Nobody is displaced for one that has free room at no more than the ceiling, there or on the offerings in
        `otherwise`. It is then placed as usual, unless the room `is_contested` by work that would take it first.
        """
        deployment, old = claimant.deployment, claimant.rented
        assert deployment
        demand = deployment.demand
        clusters = self._clusters.setdefault(deployment, deployment.clusters) - Counter([old.cluster] if old else ())
        avoided = barred(self._state, demand, clusters)
        masks = tuple(mask & ~avoided for mask in claimant.masks)
        if (kind := (claimant.namespace, claimant.engines, masks, otherwise, claimant.victims)) in self._failed:
            return False
        replaces = old or deployment.next_replaced
        for within, is_claimed in ((masks, is_contested), ([mask & ~avoided for mask in otherwise], False)):
            if within and (spot := self._admission.assign(demand, within, clusters, replaces, ceiling)[0]):
                room = Room(list(spot.assignments))
                self._state.add_replica(Replica.stand_in(claimant.namespace, claimant.engines, room.assignments))
                if is_claimed or not self._being_freed.isdisjoint(nodes_in(self._simulator, room.assignments)):
                    self.rooms[claimant] = room
                break
        else:
            reserved = tuple(mask & self._state.supply.reserved for mask in masks)
            # The best few options may all be rented nodes that a limit on cost rules out.
            tried = (self._clear(claimant, within, replaces) for within in dict.fromkeys((masks, reserved)))
            if (cleared := next(filter(None, tried), None)) is None:
                self._failed.add(kind)
                return False
            room = self._keep(claimant, cleared)
        self._clusters[deployment] = clusters + Counter([self._state.groups[room.assignments[0].group or ""].cluster])
        return True

    def take_for_pod(self, claimant: Claimant) -> bool:
        """Find room for a pending pod. The pod scheduler has the last word, since it knows the pod's neighbours."""
        assert claimant.pod
        (pod, scheduler), state = claimant.pod, self._state
        if (kind := (pod.needs, claimant.masks)) in self._failed:
            return False
        mark, room = state.mark(), Room()
        if not (node := scheduler.try_within(pod, claimant.masks[0])):
            room = self._clear(claimant, claimant.masks) or room
            if room.stand_in:
                state.remove_replica(room.stand_in)
            node = scheduler.try_within(pod, claimant.masks[0]) if room.assignments else None
        if node is None or node.group.offering is None:
            state.undo(mark)
            self._failed.add(kind)
            return False
        room.assignments = [Assignment(node.group.offering.pool.spec.name, node.group.name, (node.name,))]
        self._keep(claimant, room)
        return True

    def _clear(self, claimant: Claimant, masks: tuple[int, ...], replaces: Replica | None = None) -> Room | None:
        """Take room from victims. Each kind has a search of its own, so that no team uses up the bound on another's."""
        victims = claimant.victims
        if victims not in self._clearings:
            self._clearings[victims] = Clearing(self._simulator, self._state.supply.everything)
        requester = Requester(victims.may_take, None, claimant.namespace, victims, replaces=replaces)
        return self._clearings[victims].take_room(claimant.engines, masks, requester) if all(masks) else None

    def _keep(self, claimant: Claimant, room: Room) -> Room:
        self.rooms[claimant] = room
        self._being_freed.update(
            room.leaving.values(), nodes_in(self._simulator, room.assignments) if room.leaving else ()
        )
        return room
