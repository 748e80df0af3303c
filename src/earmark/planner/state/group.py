"""The nodes of one node group, and what is free on each."""

import heapq
from collections.abc import Container
from enum import Enum

from earmark.api.node_group import NodeGroup
from earmark.planner.refusals import Refusal
from earmark.planner.supply.machines import Amounts, Machine, holds
from earmark.planner.supply.offerings import Offering


class NodePhase(Enum):
    OPEN = "takes pods"
    SHUT = "takes no more pods"
    LEAVING = "is being emptied, and counts neither as a cost nor towards its pool's size"


class Group:
    def __init__(self, name: str, machine: Machine, offering: Offering | None, stored: NodeGroup | None) -> None:
        self.name, self.machine, self.offering, self.stored = name, machine, offering, stored
        self.cluster = offering.cluster if offering else stored.spec.cluster_name if stored else ""
        self.reservation_id = offering.reservation_id if offering else None
        self.cost = offering.cost if offering else 0.0
        self.is_priced = offering is not None and offering.price is not None
        self.observed: dict[str, str | None] = {}
        """The reservation that each launched node really sits in."""
        self.free: dict[str, Amounts] = dict.fromkeys(stored.spec.nodes if stored else (), machine.capacity)
        self.rooms: dict[Amounts, dict[str, None]] = {}
        """The nodes that could take another pod, by what they have free."""
        self.frozen = False
        self.draining: Refusal | None = None
        self.lapsed: Refusal | None = None
        """Its reservation has ended, and its nodes run on at the on-demand price."""
        self.backed_off: Refusal | None = None
        self.doors: dict[str, NodePhase] = {}
        """The nodes that take no pods. Those shut as a plan begins are beyond the pool's maximum."""
        self._unused: list[tuple[bool, int, str]] = []
        self._minted = 0
        self._stored_names = frozenset(self.free)

    @property
    def most_free(self) -> int:
        return max(self.rooms)[0] if self.rooms else 0

    def sits_in(self, node: str) -> str | None:
        return self.observed.get(node, self.reservation_id)

    def is_rented(self, node: str) -> bool:
        return self.cost > 0 and not self.observed.get(node)

    def set_door(self, node: str, door: NodePhase) -> None:
        self.doors.pop(node, None)
        if door is not NodePhase.OPEN:
            self.doors[node] = door
        self.set(node, self.free[node])

    def index_rooms(self) -> None:
        for node, free in self.free.items():
            if free[0] > 0 and node not in self.doors:
                self.rooms.setdefault(free, {})[node] = None

    def set(self, node: str, free: Amounts | None) -> None:
        """None removes the node."""
        before = self.free.get(node)
        if before in self.rooms and node in (peers := self.rooms[before]):
            del peers[node]
            if not peers:
                del self.rooms[before]
        if free is None:
            del self.free[node]
            heapq.heappush(self._unused, (node not in self._stored_names, len(node), node))
            return
        self.free[node] = free
        if free[0] > 0 and node not in self.doors:
            self.rooms.setdefault(free, {})[node] = None

    def next_name(self) -> str:
        """A node that this plan emptied comes first, since its machine is still running."""
        while self._unused:
            node = heapq.heappop(self._unused)[2]
            if node not in self.free and node not in self.doors:
                return node
        while (node := f"{self.name}-{self._minted}") in self._stored_names or node in self.free or node in self.doors:
            self._minted += 1
        return node

    def tightest(self, need: Amounts, taken: Container[str] = ()) -> str | None:
        """The node that the pod would leave fullest."""
        if need[0] == 0:
            roomy = ((free, node) for node, free in self.free.items() if node not in self.doors and holds(free, need))
            return min(roomy, default=(None, None))[1]
        for free in sorted(self.rooms):
            if holds(free, need):
                for node in self.rooms[free]:
                    if node not in taken:
                        return node
        return None
