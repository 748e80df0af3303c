"""A fleet whose large machines can be had only in Capacity Blocks, and a reader of its timeline."""

import itertools
from collections import Counter
from datetime import datetime, timedelta

from earmark.files.documents import Document
from earmark.files.what_if import what_if
from earmark.planner.settings import Settings
from tests import builders as b


def block(name, starts, ends, count=1, of="large"):
    """Its start and end are in hours from now."""
    dates = {"startTime": b.stamp(hours=starts), "endTime": b.stamp(hours=ends)}
    state = {"state": "Scheduled", "available": 0} if starts > 0 else {}
    return b.reservation(name, count, of, block=True, **dates, **state)


def large_pool(most=10):
    return b.reserved_first("large", most=most) | {"capacityTypes": ["reserved"]}


def marked(deployment):
    return deployment | {"metadata": deployment["metadata"] | {"annotations": {"earmark.dev/do-not-disrupt": "true"}}}


def started_in(deployment, minutes):
    return deployment | {"status": {"starts": [{"replica": "gone", "readyAt": b.stamp(), "seconds": minutes * 60}]}}


MACHINES = b.machine("small", 1, price=1), b.machine("large", 8, price=55, memory="80Gi")
EAST = b.cluster("east", large_pool(), b.pool())
THIS_WEEK, NEXT_WEEK = block("this-week", -1, 48), block("next-week", 24, 200)
WINDOW = b.NOW + timedelta(hours=48, minutes=-70)
"""When the drain window of this week's block opens."""
BIG, SMALL = b.deployment("big", gpus=8, memory="80Gi", priority=1000), b.deployment("small")


class Timeline:
    """What `earmark plan --until` gives for the next three days."""

    def __init__(self, *documents, hours=72, settings=None):
        documents, settings = list(b.flattened(documents)), settings or Settings()
        planned = what_if([Document("test", document) for document in documents], b.NOW, settings)
        assert not planned.given.errors
        self._until = b.NOW + timedelta(hours=hours)
        played = planned.timeline(self._until, settings)
        self.entries, self.cost = played["timeline"], played["totalAddedCost"]
        self._demands = planned.plan.snapshot.demands

    @classmethod
    def of(cls, planned):
        """The timeline of a fleet that runs as it was planned."""
        declared = [document for key, document in planned.given.items() if key[0] not in ("NodeGroup", "ModelReplica")]
        return cls(declared, planned.state())

    @property
    def highest_hourly_cost(self):
        return max(entry["addedHourlyCost"] for entry in self.entries)

    def homes(self, deployment):
        """The reservations that a deployment's new replicas go to, in order and without repeats. None is rented."""
        places = (
            _reservation(entry, replica)
            for entry in self.entries
            for replica in _replicas(entry, deployment)
            if replica["new"] or entry is self.entries[0]
        )
        return [place for place, _ in itertools.groupby(places)]

    def first_on(self, deployment, reservation):
        return next(
            _time(entry)
            for entry in self.entries
            if any(_reservation(entry, replica) == reservation for replica in _replicas(entry, deployment))
        )

    def at_end(self, deployment):
        return Counter(_reservation(self.entries[-1], replica) for replica in _replicas(self.entries[-1], deployment))

    @property
    def minutes_short(self):
        """The replica-minutes that each deployment lacks. One made after the first entry needs its start time."""
        short = Counter()
        for demand in self._demands:
            ready_at = {}
            for entry, end in zip(self.entries, [*map(_time, self.entries[1:]), self._until], strict=True):
                start, own = _time(entry), _replicas(entry, demand.key[1])
                delay = demand.expected_start * (entry is not self.entries[0])
                ready_at |= {one["name"]: start + delay for one in own if one["new"] or one["name"] not in ready_at}
                times = sorted([ready_at[one["name"]] for one in own] + [end] * demand.replicas)
                for time in times[: demand.replicas]:
                    short[demand.key[1]] += max(timedelta(0), min(time, end) - start) / timedelta(minutes=1)
        return dict(+short)


def _time(entry):
    return datetime.fromisoformat(entry["at"])


def _replicas(entry, deployment):
    return [replica for replica in entry["replicas"] if replica["deployment"] == deployment]


def _reservation(entry, replica):
    return next(node["reservation"] for node in entry["nodes"] if node["name"] == replica["pods"][0]["node"])
