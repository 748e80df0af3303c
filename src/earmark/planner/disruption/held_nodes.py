"""Nodes that one step of a plan keeps closed, because it is moving their work to make room for other work."""

import math
from collections.abc import Iterable

from earmark.planner.demand.replicas import MoveReason, Replica
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.state.node import Node, NodePhase


class HeldNodes:
    """They take no work until they are released."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._state = simulator, simulator.state
        self._held: dict[Node, None] = {}

    def hold(self, nodes: Iterable[Node], *, are_awaited: bool = False) -> None:
        """Close nodes. One that the plan lacks is added, if its offering may grow."""
        for node in nodes:
            offering = node.group.offering
            may_add = offering is not None and offering.bit & self._state.growable
            if node.phase is NodePhase.OPEN and (node.is_planned or may_add):
                self._state.add_pods(node, [])
                self._state.set_phase(node, NodePhase.CLOSED)
                self._held[node], node.is_awaited = None, are_awaited

    def release(self, only: Iterable[Node] | None = None) -> None:
        """Open held nodes again. An empty one stays if it runs in a reservation, since it is about to be used."""
        nodes = list(self._held) if only is None else [node for node in only if node in self._held]
        self._simulator.reopen(nodes)
        for node in nodes:
            del self._held[node]
            node.is_awaited = False
            if node.is_planned and not node.occupants and not (node.is_stored and node.reservation):
                self._state.remove_pods(node)

    def move(self, replicas: list[Replica], emptied: list[Node], within: int, reason: MoveReason) -> bool:
        """Start moving replicas to some offerings, and hold the nodes that they leave. Returns whether it did."""
        state, simulator, mark = self._state, self._simulator, self._state.mark()
        closed = [node for node in state.nodes_of(replicas) if node.phase is NodePhase.OPEN]
        for node in closed:
            state.set_phase(node, NodePhase.CLOSED)
        with state.open_only(within):
            trial = simulator.simulate(replicas, emptied, reason=reason, ceiling=math.inf)
        # A borrower is stopped in the end, so its replacement starts even while a budget would keep the old one.
        if not (trial and (reason == "Reclaimed" or simulator.budgets.pod_budgets_allow(trial.disruption))):
            state.undo(mark)
            return False
        self._held |= dict.fromkeys(closed)
        simulator.start(trial)
        for replica in replicas:
            simulator.rollout.reconsider(simulator.deployments[replica.deployment_key])
        return True
