"""Reconciles NodeOverlays."""

from earmark.api.base import Condition
from earmark.api.instance_type import NodeOverlay
from earmark.api.node_group import NodeGroup
from earmark.api.reasons import ConditionReason
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.conditions import met, unmet, with_ready
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.latest import Latest
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.planner.plan import Plan
from earmark.planner.refusals import plural


class Overlays(Controller):
    """The controller that writes each NodeOverlay's status from the latest plan."""

    name = "Overlays"

    def __init__(self, store: Store, clock: Clock, latest_plan: Latest[Plan]) -> None:
        super().__init__()
        self.store = store
        self.clock = clock
        self.latest_plan = latest_plan
        latest_plan.subscribe(self._planned)

    def _planned(self, plan: Plan) -> None:
        for name in plan.snapshot.supply.overlays:
            self.queue.add(("", name))

    async def reconcile(self, key: Key) -> None:
        overlay, plan = self.store.get(NodeOverlay, key), self.latest_plan.value
        if overlay is None or plan is None:
            return
        outcome = plan.snapshot.supply.overlays.get(overlay.name)
        if outcome is None or outcome.spec != overlay.spec:  # The next plan will bring it back here.
            return
        if outcome.conflict:
            conditions = [unmet("ValidationSucceeded", ConditionReason.CONFLICT, outcome.conflict)]
        else:
            conditions = [met("ValidationSucceeded", "Valid", f"It matches {plural(outcome.types, 'instance type')}.")]
        if not_advertised := self._not_advertised(overlay):
            conditions.append(not_advertised)
        await self.store.report(overlay, with_ready(*conditions), {"matchedTypes": outcome.types})

    def _not_advertised(self, overlay: NodeOverlay) -> Condition | None:
        """Return a condition about the first NodeGroup whose nodes lack a resource that the overlay promises."""
        now = self.clock.now()
        for group in sorted(self.store.all(NodeGroup), key=lambda group: group.name):
            if lacking := ", ".join(sorted(overlay.spec.capacity.keys() & group.unadvertised(now))):
                message = f"nodes of NodeGroup {group.name} do not advertise {lacking}; install its device plugin"
                return unmet("ResourcesAdvertised", ConditionReason.NOT_ADVERTISED, message)
        return None
