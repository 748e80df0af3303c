"""The offerings and open nodes that one batch of pods can go to, divided by topology domain."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from earmark.planner.demand.constraints import Constraints
from earmark.planner.demand.pod_topology import NodePreference
from earmark.planner.refusals import Reason
from earmark.planner.scheduling.pods.census import Census, Domain
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.filling import Kind
from earmark.planner.scheduling.pods.offering_index import Floats, OfferingIndex
from earmark.planner.scheduling.pods.rounds import NewNodes, Round
from earmark.planner.scheduling.pods.topology import Rule
from earmark.planner.state.node import Node
from earmark.planner.supply.filters import NodeFilter, selected_by
from earmark.planner.supply.machines import Size
from earmark.planner.supply.masks import positions_in

_PREFERRED = "preferred"
"""The domain of the nodes that meet a term of preferred node affinity."""


class Cell(NamedTuple):
    """The offerings and open nodes, as masks, that are in the same domain of each of several rules."""

    domains: tuple[Domain, ...]
    offerings: int
    nodes: int


class Places:
    """Answers where there is room before any pod of the batch is placed. A node's bit is its position in the list."""

    def __init__(
        self, cluster: ClusterNodes, index: OfferingIndex, nodes: list[Node], round_: Round, free: int
    ) -> None:
        """The `free` offerings are those that can grow at no cost."""
        self.cluster, self.index, self._nodes, self._free = cluster, index, nodes, free
        self.node_filter = cluster.filter_for(nodes)
        self.honours_preferences = round_.honours_preferences
        self.may_rent = round_.new_nodes in (NewNodes.CHEAPEST, NewNodes.AT_MOST_ONE)
        self.growable = 0 if round_.new_nodes is NewNodes.NONE else cluster.state.growable
        """The offerings of which this round, or one that follows it, may add a node."""
        self.buyable = self.growable if self.may_rent else self.growable & free
        """Those of which this round may."""
        self._cells: dict[object, list[Cell]] = {}
        self._pods_fitting: dict[Size, tuple[list[int], int]] = {}

    @cached_property
    def census(self) -> Census:
        return self.cluster.census()

    def offered(self, kind: Kind) -> int:
        """Return the offerings whose domains a kind should spread over, although they may have no node yet.

        A pending pod is bound as soon as the nodes that exist allow it, but a running one can wait for a new node.
        """
        return self.cluster.state.growable if kind.pods[0].node_name else self.growable

    def can_rent(self, cell: Cell) -> bool:
        return bool(cell.offerings & self.buyable & ~self._free)

    def least_cost(self, offerings: int) -> float:
        return self.cluster.state.supply.first(offerings).cost

    def holds(self, size: Size, offerings: int, nodes: int) -> bool:
        """Return whether any of the offerings or open nodes has room for a size."""
        return bool(offerings & self.growable & self.index.holding(size) or (nodes and nodes & self._fitting(size)[1]))

    def nodes_with_room(self, kind: Kind) -> int:
        return kind.nodes and kind.nodes & self._fitting(kind.size)[1]

    def nodes_matching(self, rule: Rule) -> int:
        """Return the open nodes that run a match of a rule on hosts."""
        return sum(self._bits.get(name, 0) for name in self.census.counts[rule].matches)

    def paid_for(self, kind: Kind, cell: Cell) -> int:
        """Return at most how many of a kind's pods a cell's open nodes and free slots would hold."""
        state, total, most = self.cluster.state, 0, kind.most_on_host
        for offering in state.supply.among(cell.offerings & self._free & self.growable):
            sizes = zip(self.index.sizes[offering.machine], kind.size, strict=True)
            total += state.headroom(offering) * min(most, *(free // need for free, need in sizes if need))
        for position in positions_in(cell.nodes):
            if total >= len(kind.pods):
                break
            total += min(most, self._fitting(kind.size)[0][position])
        return total

    def cells(self, rules: tuple[Rule, ...], preferences: tuple[NodePreference, ...] = ()) -> list[Cell]:
        """Divide the places by their domain of each rule, and then by whether they meet each preference."""
        if (cells := self._cells.get((rules, preferences))) is None:
            cells = [Cell((), self.index.everything, self.node_filter.everything)]
            for parts in (*map(self._by_domain, rules), *map(self._by_preference, preferences)):
                cells = [
                    Cell((*cell.domains, *part.domains), cell.offerings & part.offerings, cell.nodes & part.nodes)
                    for cell in cells
                    for part in parts
                    if cell.offerings & part.offerings or cell.nodes & part.nodes
                ]
            self._cells[rules, preferences] = cells
        return cells

    def _by_domain(self, rule: Rule) -> list[Cell]:
        offerings, nodes = _masks_by_domain(rule, self.index.filter), _masks_by_domain(rule, self.node_filter)
        if rule.is_required and rule.is_anti_affinity and self.cluster.is_set_at_launch(rule):
            offerings[None] = nodes[None] = 0  # They are in some domain, and nobody knows which.
        domains = (*sorted(domain for domain in {*offerings, *nodes} if domain is not None), None)
        return [Cell((domain,), offerings.get(domain, 0), nodes.get(domain, 0)) for domain in domains]

    def _by_preference(self, preference: NodePreference) -> list[Cell]:
        offerings = self.index.filter.label_index.meeting(preference.needs)
        nodes = self.node_filter.label_index.meeting(preference.needs)
        return [Cell((_PREFERRED,), offerings, nodes), Cell((None,), ~offerings, ~nodes)]

    @cached_property
    def _bits(self) -> dict[Domain, int]:
        return {node.name: 1 << position for position, node in enumerate(self._nodes)}

    @cached_property
    def _rooms(self) -> Floats:
        return np.array([self.cluster.room(node, self.index.dimensions) for node in self._nodes], dtype=np.float64)

    def _fitting(self, size: Size) -> tuple[list[int], int]:
        """Return how many pods of a size fit each open node, and the nodes that one fits."""
        if size not in self._pods_fitting:
            needed = np.array(size, dtype=np.float64)
            pods = np.min(self._rooms[:, needed > 0] // needed[needed > 0], axis=1).astype(np.int64)
            mask = int.from_bytes(np.packbits(pods > 0, bitorder="little").tobytes(), "little")
            self._pods_fitting[size] = pods.tolist(), mask
        return self._pods_fitting[size]


def _masks_by_domain(rule: Rule, members: NodeFilter) -> dict[Domain, int]:
    counted = selected_by(rule.counted_nodes, members.label_index)
    if (tolerations := rule.constraint.tolerations) is not None:
        for mask, refusal in members.refusals(Constraints("", tolerations=tolerations)):
            counted &= ~mask if refusal.reason is Reason.TAINT_NOT_TOLERATED else -1
    by_value = members.label_index.by_value(rule.key)
    masks = {value: mask & counted for value, mask in by_value.items()}
    return masks | {None: by_value.get(None, 0) | (members.everything & ~counted)}
