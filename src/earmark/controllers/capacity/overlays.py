"""A NodeOverlay's status, from the latest plan."""

from earmark.api.base import condition
from earmark.api.instance_type import NodeOverlay
from earmark.api.node_group import NodeGroup
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.conditions import with_ready
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.latest import Latest
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.planner.plan import Plan
from earmark.planner.refusals import plural


class Overlays(Controller):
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
        overlay, plan, now = self.store.get(NodeOverlay, key), self.latest_plan.value, self.clock.now()
        outcome = plan.snapshot.supply.overlays.get(key[1]) if plan else None
        if overlay is None or outcome is None or outcome.spec != overlay.spec:
            return
        matched = f"It matches {plural(outcome.types, 'instance type')}."
        reason = "Conflict" if outcome.conflict else "Valid"
        conditions = [condition("ValidationSucceeded", not outcome.conflict, reason, outcome.conflict or matched)]
        for group in sorted(self.store.all(NodeGroup), key=lambda each: each.name):
            if lacking := sorted(overlay.spec.capacity.keys() & group.unadvertised(now)):
                message = (
                    f"nodes of NodeGroup {group.name} do not advertise {', '.join(lacking)}; install its device plugin"
                )
                conditions.append(condition("ResourcesAdvertised", False, "NotAdvertised", message))
                break
        await self.store.report(overlay, with_ready(*conditions), {"matchedTypes": outcome.types})
