"""A cluster's disruption budgets, spelt as in Karpenter."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from cronsim import CronSim, CronSimError
from pydantic import Field, StringConstraints

from earmark.api.base import CountOrShare, Keyed, Model, count_of
from earmark.api.model_service import milliseconds
from earmark.api.rules import Rule

DisruptionReason = Literal["Drifted", "Expired", "Underutilized", "Empty"]

_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_CRON_VALUES = (
    "[0-5]?[0-9]",
    "[01]?[0-9]|2[0-3]",
    "0?[1-9]|[12][0-9]|3[01]",
    "0?[1-9]|1[0-2]|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)",
    "[0-7]|(?i:sun|mon|tue|wed|thu|fri|sat)",
)


def _cron_field(value: str) -> str:
    term = f"([*?]|({value})(-({value}))?)(/[1-9][0-9]?)?"
    return f"{term}(,{term})*"


_SCHEDULE = f"^({'|'.join(_MACROS)}|{' +'.join(map(_cron_field, _CRON_VALUES))})$"


class NodeBudget(Model):
    """A limit on how many of a cluster's nodes Earmark disrupts by choice at once."""

    rules = (
        Rule("has(self.schedule) == has(self.duration)", "schedule and duration go together", "duration"),
        Rule(
            f"!has(self.schedule) || self.schedule.matches('{_SCHEDULE}')",
            "must be a cron schedule of five fields, such as 0 9 * * mon-fri, or a macro such as @daily",
            "schedule",
        ),
    )

    nodes: CountOrShare = Field(description='A count such as "2", or a share such as "10%", which is rounded up.')
    schedule: Annotated[str, StringConstraints(max_length=64)] | None = Field(
        None, description="When the budget begins to apply, as a cron schedule in UTC. Absent means always."
    )
    duration: Annotated[str, StringConstraints(max_length=16, pattern=r"^([0-9]{1,4}[hm]){1,2}(0s)?$")] | None = Field(
        None, description="For how long it then applies, in hours and minutes."
    )
    reasons: Annotated[list[DisruptionReason], Field(min_length=1, max_length=4), Keyed()] | None = Field(
        None, description="Defaults to all."
    )

    def limit(self, nodes: int) -> int:
        """Return how many of this number of nodes may be disrupted at once."""
        return count_of(self.nodes, nodes)

    def applies(self, now: datetime) -> bool:
        """Return whether one of its windows is open. One whose schedule never fires counts as always open."""
        if self.duration is None:
            return True
        opened_after = now - timedelta(milliseconds=milliseconds(self.duration))
        opening = self.first_opening(opened_after)
        return opening is None or opening <= now

    def first_opening(self, after: datetime) -> datetime | None:
        """Return when its next window opens. None means never, as with 30 February or a range that runs backwards."""
        schedule = self.schedule or ""
        *dates, weekdays = _MACROS.get(schedule, schedule).replace("?", "*").split(" ")
        weekdays = re.sub(r"(?i)-(sun|0)\b", "-7", weekdays)  # Or `sat-sun` would run backwards.
        try:
            return next(CronSim(" ".join((*dates, weekdays)), after.astimezone(UTC)), None)
        except CronSimError:
            return None


class DisruptionOptions(Model):
    """Limits on the disruptions that Earmark starts by choice."""

    budgets: list[NodeBudget] | None = Field(
        None, max_length=50, description="Of those that apply, the smallest holds."
    )
