"""Looking ahead: which replicas would have nowhere to go when their reservation ends."""

import dataclasses
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from earmark.api.kinds import parse
from earmark.api.node_group import NodeGroup
from earmark.planner.fleet import Fleet
from earmark.planner.manifests import node_group
from earmark.planner.plan import Plan, plan
from earmark.planner.refusals import plural
from earmark.planner.reservations import drains_at, stamp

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


def carried_out(result: Plan) -> Fleet:
    """The fleet once the plan's node groups and replicas are written."""
    groups = [
        parse(NodeGroup, node_group(each) | ({"status": each.stored.status.dump()} if each.stored else {}))
        for each in result.groups
    ]
    return dataclasses.replace(result.fleet, groups=groups, replicas=result.replicas)


def stranded(result: Plan) -> Iterator[Stranded]:
    """By planning the same fleet at the opening of each drain window. With many, some are taken together."""
    ending = {
        each.place: (drains, each.name)
        for each in result.fleet.platform.reservations.values()
        if (drains := drains_at(each, result.fleet.settings.drain_lead))
        and drains <= result.now + HORIZON
        and result.ledger.reserved_nodes[each.place]
    }
    times = sorted({max(time, result.now) for time, _ in ending.values()})
    times[_MOST_PLANS - 1 :] = times[_MOST_PLANS - 1 :][-1:]
    fleet = dataclasses.replace(carried_out(result), by_dates=True) if times else result.fleet
    for time in times:
        due = {place: ending.pop(place) for place in list(ending) if ending[place][0] <= time}
        future = plan(fleet, time, save=False)
        for key, unplaced in future.unplaced.items():
            homes = [
                {future.ledger.groups[seat.group or ""].reservation_id for seat in each.seats}
                for each in future.standings[key].leaving
            ]
            for place, (drains, name) in due.items():
                if count := min(unplaced.replicas, sum(place in each for each in homes)):
                    yield Stranded(name, drains, key, count, unplaced.message)
