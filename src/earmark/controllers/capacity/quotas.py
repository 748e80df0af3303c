"""Reconciles the status of CapacityQuotas."""

from earmark.api.base import Condition
from earmark.api.capacity_quota import CapacityQuota
from earmark.api.kinds import Unreadable
from earmark.api.reasons import ConditionReason, Problem
from earmark.controllers.runtime.conditions import met, unmet, with_ready
from earmark.controllers.runtime.controller import FLEET_KEY, Controller
from earmark.controllers.runtime.latest import Latest
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.kube.errors import ApiError
from earmark.planner.output.quota_problems import NOTICES, quota_problems
from earmark.planner.output.quotas import quota_statuses
from earmark.planner.plan import Plan

_BATCH_SECONDS = 0.5
"""Plans that follow each other closely cause one write of each status."""


class CapacityQuotas(Controller):
    """The controller that writes each CapacityQuota's status from the latest plan.

    One team's figures depend on the others', so its one key is the fleet's.
    """

    name = "CapacityQuotas"

    def __init__(self, store: Store, latest_plan: Latest[Plan]) -> None:
        super().__init__()
        self.store = store
        self.latest_plan = latest_plan
        latest_plan.subscribe(lambda _: self.queue.add_after(FLEET_KEY, _BATCH_SECONDS))

    async def reconcile(self, key: Key) -> None:
        if (plan := self.latest_plan.value) is None:
            return
        statuses, problems = quota_statuses(plan), quota_problems(plan)
        planned = {quota.name: quota for quota in statuses}
        refusal: ApiError | None = None
        for stored in list(self.store.everything(CapacityQuota)):
            quota = planned.get(stored.name)
            try:
                if isinstance(stored, Unreadable):  # The plan leaves it out, so its last figures no longer hold.
                    await self.store.report(stored, [unmet("Ready", ConditionReason.INVALID, stored.problem)], {})
                elif quota and isinstance(stored, CapacityQuota) and quota.source.spec == stored.spec:
                    await self.store.report(stored, _conditions(problems[quota]), statuses[quota].dump())
            except ApiError as error:  # It holds up no other quota.
                refusal = error
        if refusal:
            raise refusal


def _conditions(problems: dict[str, Problem | None]) -> list[Condition]:
    """Return the conditions that make a quota `Ready`, then that one, and then those that only give notice."""
    by_type = {type: unmet(type, *problem) if problem else met(type, type) for type, problem in problems.items()}
    notices = [by_type.pop(type) for type in problems if type in NOTICES]
    return [*with_ready(*by_type.values()), *notices]
