"""Looking ahead: which replicas would have nowhere to go when their reservation ends."""

import dataclasses
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from earmark.api.kinds import parse
from earmark.api.node_group import NodeGroup
from earmark.planner.output.manifests import node_group
from earmark.planner.plan import Plan, plan
from earmark.planner.refusals import plural
from earmark.planner.snapshot import Snapshot
from earmark.planner.supply.reservations import drains_at, stamp

HORIZON = timedelta(days=7)

_MOST_PLANS = 8


class Stranded(NamedTuple):
    reservation: str
    drains_at: datetime
    deployment: tuple[str, str]
    replicas: int
    why: str

    def __str__(self) -> str:
        when = f"must leave reservation {self.reservation} from {stamp(self.drains_at)}"
        return f"{plural(self.replicas, 'replica')} {when}, and would have nowhere to go. {self.why}"


def carried_out(result: Plan) -> Snapshot:
    """The fleet once the plan's node groups and replicas are written."""
    groups = [
        parse(NodeGroup, node_group(each) | ({"status": each.stored.status.dump()} if each.stored else {}))
        for each in result.groups
    ]
    return dataclasses.replace(result.snapshot, groups=groups, replicas=result.replicas)


def stranded(result: Plan) -> Iterator[Stranded]:
    """By planning the same fleet at the opening of each drain window. With many, some are taken together."""
    ending = {
        each.place: (drains, each.name)
        for each in result.snapshot.supply.reservations.values()
        if (drains := drains_at(each, result.snapshot.settings.drain_lead))
        and drains <= result.now + HORIZON
        and result.state.reserved_nodes[each.place]
    }
    times = sorted({max(time, result.now) for time, _ in ending.values()})
    times[_MOST_PLANS - 1 :] = times[_MOST_PLANS - 1 :][-1:]
    snapshot = dataclasses.replace(carried_out(result), by_dates=True) if times else result.snapshot
    for time in times:
        due = {place: ending.pop(place) for place in list(ending) if ending[place][0] <= time}
        future = plan(snapshot, time, save=False)
        for key, unplaced in future.unplaced.items():
            homes = [
                {future.state.groups[assignment.group or ""].reservation_id for assignment in each.assignments}
                for each in future.deployments[key].leaving
            ]
            for place, (drains, name) in due.items():
                if count := min(unplaced.replicas, sum(place in each for each in homes)):
                    yield Stranded(name, drains, key, count, unplaced.message)
