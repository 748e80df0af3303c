"""A NodeOverlay's status, from the latest plan."""

from datetime import UTC, datetime

from earmark.api.base import condition
from earmark.api.instance_type import NodeOverlay
from earmark.api.node_group import NodeGroup
from earmark.controllers.runtime.context import Controller, with_ready
from earmark.kube.apis import Key
from earmark.planner.plan import Plan
from earmark.planner.refusals import plural


class Overlays(Controller):
    name = "Overlays"

    def watch(self) -> None:
        self.context.after_plan.append(self._planned)

    def _planned(self, plan: Plan) -> None:
        for name in plan.snapshot.supply.overlays:
            self.queue.add(("", name))

    async def reconcile(self, key: Key) -> None:
        overlay, plan, now = self.store.get(NodeOverlay, key), self.context.plan, datetime.now(UTC)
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
