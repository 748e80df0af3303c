"""A reserved slot is held until its machine is empty, although a plan gives it out as soon as the drain begins."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator

from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.node import Node, NodePhase


def spare_slots(state: FleetState, cluster: str) -> dict[str, float]:
    """Return the slots that are really free in each reservation that a cluster uses.

    The number is negative where planned nodes wait for the slots of machines that are draining.
    """
    draining = Counter[str]()
    for group in state.groups_by_cluster.get(cluster, ()):
        if group.reservation_id and group.reservation_id in state.ceilings:
            given_up = (node for node in group.known.values() if node.is_stored and not node.is_planned)
            draining[group.reservation_id] += sum(node.phase is NodePhase.DRAINING for node in given_up)
    return {place: state.ceilings[place] - state.reserved_nodes[place] - count for place, count in draining.items()}


@contextlib.contextmanager
def closed(state: FleetState, nodes: Iterable[Node]) -> Iterator[None]:
    """Keep new work off some nodes for the length of the block."""
    were_open = [node for node in nodes if node.phase is NodePhase.OPEN]
    for node in were_open:
        state.set_phase(node, NodePhase.CLOSED)
    yield
    for node in were_open:
        if node.phase is NodePhase.CLOSED:
            state.set_phase(node, NodePhase.OPEN)


@contextlib.contextmanager
def kept_closed(state: FleetState, nodes: list[Node]) -> Iterator[None]:
    """Close nodes for the length of the block, and have those that were just given up hold their slots meanwhile."""
    given_up = [node for node in nodes if not node.is_planned and node.phase is NodePhase.OPEN]
    for node in given_up:
        state.add_idle(node)
    with closed(state, nodes):
        yield
    for node in given_up:
        state.remove_pods(node)


@contextlib.contextmanager
def avoiding_held_slots(state: FleetState, cluster: str, also_withheld: int = 0) -> Iterator[None]:
    """Keep pods off every node that cannot launch until a drain has ended.

    A pod is evicted only once its next node is ready, so one that was sent to the slot that it holds would never leave.
    """
    spare, withheld = spare_slots(state, cluster), state.withheld
    waiting = [
        node
        for group in state.groups_by_cluster.get(cluster, ())
        if spare.get(group.reservation_id or "", 0) < 0
        for node in group.nodes.values()
        if node.status is None
    ]
    state.withheld |= also_withheld
    state.withheld |= sum(state.supply.by_reservation.get(place, 0) for place, slots in spare.items() if slots < 1)
    with closed(state, waiting):
        yield
    state.withheld = withheld
