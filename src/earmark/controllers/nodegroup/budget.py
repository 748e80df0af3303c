"""The bound on a cluster's repairs. No I/O."""

from collections.abc import Iterable
from datetime import datetime

from earmark.api.node_group import NodeGroup
from earmark.planner.settings import Settings

_STUCK_AFTER_REPAIR_TIMES = 3
"""A repair that cannot finish, as in a full reservation, must not keep every other from starting for ever."""


class RepairBudget:
    """The repairs under way in one cluster, across node groups that are reconciled concurrently.

    A repair counts from its start until its planned node is ready again. The NodeGroups' statuses record repairs, but
    only once a write has gone through, and only while the old machine exists, so each start is also remembered here.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started: dict[str, datetime] = {}
        """By the plan's name for the node."""

    def claim(self, node: str, groups: Iterable[NodeGroup], now: datetime) -> bool:
        """Count a repair of this planned node as started, unless the budget is used up. Return whether it may start."""
        machines = [machine for group in groups for machine in group.status.nodes]
        repair_time = self._settings.repair_time
        self._started = {name: since for name, since in self._started.items() if now - since <= repair_time}
        under_way = set(self._started)
        for machine in machines:
            if machine.repair and now - machine.repair.since <= repair_time * _STUCK_AFTER_REPAIR_TIMES:
                under_way.add(machine.repair.node)
        if len(under_way - {node}) >= self._settings.at_once(len(machines)):
            return False
        self._started[node] = now
        return True

    def release(self, ready_nodes: Iterable[str]) -> None:
        """Forget the repairs of planned nodes that are ready again."""
        for node in ready_nodes:
            self._started.pop(node, None)
