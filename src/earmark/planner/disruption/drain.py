"""Finds new nodes for the ordinary pods on nodes that have to go, or that an earlier plan chose to empty."""

import contextlib

from earmark.api.reasons import ConditionReason
from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.held_slots import avoiding_held_slots, spare_slots
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.scheduling.pods.rounds import NewNodes
from earmark.planner.scheduling.pods.scheduler import PodScheduler
from earmark.planner.state.disruption import MOVE_REASONS, Disruption
from earmark.planner.state.node import Node, NodePhase


class Drain:
    """Keeps one disruption for each node whose pods are leaving. A node stays in the plan until they all have room."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._disruptions: dict[Node, Disruption] = {}

    def resume(self, scheduler: PodScheduler) -> None:
        """Put the pods of drains that are under way on nodes that exist, some of which were launched for them."""
        nominated = scheduler.nodes.cluster_pods.nominated
        for node in self._going(scheduler):
            if node.phase is NodePhase.DRAINING or any(pod.key in nominated for pod in node.pods):
                self._empty(node, NewNodes.NONE)

    def finish(self, scheduler: PodScheduler) -> None:
        """Add nodes for all other pods that have to leave theirs."""
        for node in self._going(scheduler):
            self._empty(node, NewNodes.CHEAPEST)

    def has_work(self, scheduler: PodScheduler) -> bool:
        """Return whether some of a cluster's pods have yet to find other nodes."""
        return bool(self._going(scheduler))

    def _going(self, scheduler: PodScheduler) -> list[Node]:
        going = (node for node in scheduler.nodes.with_pods() if node.must_go or node.phase is NodePhase.DRAINING)
        return sorted((node for node in going if not node.group.frozen), key=lambda node: node.name)

    def _empty(self, node: Node, new_nodes: NewNodes) -> None:
        simulator = self._simulator
        if not all(map(self._is_being_replaced, node.replicas)):
            return  # The node stays for that replica, so new nodes for its pods would only sit idle.
        if not node.must_go and any(simulator.blockers.objection(pod, node) for pod in node.pods):
            return
        if self._keeps_its_slot(node, new_nodes):
            return
        if (disruption := self._disruptions.get(node)) is None:
            disruption = self._disruptions[node] = self._disruption_of(node)
            simulator.pod_moves.append(disruption)
        mark = simulator.state.mark()
        simulator.state.set_phase(node, NodePhase.DRAINING)  # Its name must not go to the node that replaces it.
        is_reserved = node.group.reservation_id is not None
        with avoiding_held_slots(simulator.state, node.group.cluster) if is_reserved else contextlib.nullcontext():
            has_moved = simulator.move_pods(disruption, [node], new_nodes)
        if not has_moved:
            simulator.state.undo(mark)

    def _keeps_its_slot(self, node: Node, new_nodes: NewNodes) -> bool:
        """Return whether to call off the drain of a reserved node that does not have to go.

        Nothing is rented to free a slot that nobody waits for. Work that does wait gets other capacity instead, once
        the node group reports that its drain is blocked.
        """
        state, group = self._simulator.state, node.group
        if node.must_go or node.outdated:
            return False
        if not (group.reservation_id and group.offering and group.offering.bit & state.open):
            return False
        if spare_slots(state, group.cluster)[group.reservation_id] >= 0:
            return new_nodes is not NewNodes.NONE
        drained = group.stored.status.condition("NodesDrained") if group.stored else None
        return drained is not None and drained.reason == ConditionReason.DRAIN_BLOCKED

    def _is_being_replaced(self, replica: Replica) -> bool:
        deployment = self._simulator.deployments.get(replica.deployment_key)
        return deployment is not None and replica in deployment.leaving and deployment.missing <= 0

    def _disruption_of(self, node: Node) -> Disruption:
        """Describe a node's drain. It began with its cordon, or before that with the move of its replicas."""
        deployments = self._simulator.deployments
        starts = [deployments[replica.deployment_key].leaving[replica].started for replica in node.replicas]
        starts.append(node.status.draining_since if node.status else None)
        return Disruption(
            node.must_go or MOVE_REASONS[node.outdated.reason if node.outdated else "Cheaper"],
            forced=node.must_go is not None,
            pods={node: node.pods},
            started=min(filter(None, starts), default=None),
        )
