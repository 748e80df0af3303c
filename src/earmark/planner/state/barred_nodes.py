"""Where a pod that seems to fit would not be bound: beside some daemons, and where its like have waited in vain."""

import hashlib
from collections.abc import Iterable
from datetime import datetime

from earmark.api.node_group import UnboundPods
from earmark.api.platform_labels import ZONE_KEYS
from earmark.planner.demand.cluster_pods import ClusterNode
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.pod_topology import Namespaces
from earmark.planner.refusals import Reason, Refusal
from earmark.planner.state.node import Group, Node
from earmark.planner.supply.filters import NodeFilter, NodeTraits, Refused
from earmark.planner.supply.offerings import Offering, Pool
from earmark.planner.supply.reservations import stamp
from earmark.planner.supply.supply import Supply

_TYPES_TRIED = 2
"""Once new nodes of this many types have not taken a pod, the cause is taken to be their pool's."""
_CLASH = Refusal(Reason.DAEMON_CONFLICT, "one on each node holds its host port, or anti-affinity keeps them apart")


def digest_of(needs: PodNeeds) -> str:
    """Return the name under which a NodeGroup's status records such pods."""
    return hashlib.sha256(needs.order).hexdigest()[:16]


def registered_traits(offering: Offering, registered: ClusterNode) -> NodeTraits:
    """Return a Node's labels and taints as they will be once its type's are on it, and its startup taints are off."""
    placed = {key: offering.labels[key] for key in ZONE_KEYS if key in offering.labels}
    taints = offering.pool.lasting_taints(registered.taints)
    return NodeTraits(offering.type_labels | placed | registered.labels, taints)


def unexpected_obstacle(supply: Supply, offering: Offering, registered: ClusterNode, needs: PodNeeds) -> str | None:
    """Name the taint or the label that keeps such a pod off one of an offering's Nodes, if one does."""
    one_node = NodeFilter({1: offering}, supply.reservations, {1: registered_traits(offering, registered)})
    return next((str(refusal) for mask, refusal in one_node.refusals(needs.constraints) if mask), None)


class BarredNodes:
    """The offerings and the nodes of one cluster that are closed to some kinds of pod."""

    def __init__(
        self, supply: Supply, cluster: str, groups: Iterable[Group], namespaces: Namespaces, now: datetime
    ) -> None:
        self._supply, self._cluster, self._namespaces = supply, cluster, namespaces
        self._unbound: dict[str, list[tuple[Offering, UnboundPods]]] = {}
        for group in groups:
            if group.offering and group.stored:
                for record in group.stored.unbound_pods(now):
                    self._unbound.setdefault(record.digest, []).append((group.offering, record))
        self._masks: dict[PodNeeds, int] = {}

    def offerings(self, needs: PodNeeds) -> int:
        """Return the mask of the offerings that such a pod is kept off."""
        if needs not in self._masks:
            self._masks[needs] = 0
            for mask, _ in self.refusals(needs):
                self._masks[needs] |= mask
        return self._masks[needs]

    def nodes(self, needs: PodNeeds, nodes: list[Node]) -> int:
        """Return the mask of the nodes that such a pod is kept off, in which a node's bit is its position.

        While a pod stays pending, the scheduler is turning down every node that is in use, and not only the plan's.
        """
        offerings, has_waited = self.offerings(needs), bool(self._records(needs))
        return sum(
            1 << position
            for position, node in enumerate(nodes if offerings or has_waited else ())
            if (node.group.offering and node.group.offering.bit & offerings) or (has_waited and _is_in_use(node))
        )

    def refusals(self, needs: PodNeeds) -> Refused:
        """Yield the offerings that such a pod is kept off, and why."""
        if clashing := self._supply.clashing(self._cluster, needs, self._namespaces):
            yield clashing, _CLASH
        by_pool: dict[Pool, dict[str | None, UnboundPods]] = {}
        for offering, record in self._records(needs):
            if record.on_new_node:
                by_pool.setdefault(offering.pool, {})[offering.instance_type] = record
        for pool, by_type in by_pool.items():
            tried = sum(offering.bit for offering in pool.offerings if offering.instance_type in by_type)
            first = min(by_type.values(), key=lambda record: record.retry_time)
            cause = first.cause or "see the pod's FailedScheduling event"
            detail = f"a new node of pool {pool.spec.name} did not take it: {cause}; next try {stamp(first.retry_time)}"
            yield (
                tried if len(by_type) < _TYPES_TRIED else self._supply.by_pool[pool],
                Refusal(Reason.NOT_BOUND, detail),
            )

    def _records(self, needs: PodNeeds) -> list[tuple[Offering, UnboundPods]]:
        return self._unbound.get(digest_of(needs), []) if self._unbound else []


def _is_in_use(node: Node) -> bool:
    return node.status is not None and not node.is_new
