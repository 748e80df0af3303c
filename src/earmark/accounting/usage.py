"""The fleet's running totals.

They are kept as the totals at one moment and the rates since then. So they need writing only when a rate changes, and
they go on counting, as the bill does, while no controller runs.
"""

from collections import Counter
from datetime import datetime
from typing import Literal

from pydantic import ValidationError

from earmark.api import labels
from earmark.api.base import Json, Observed, Time
from earmark.errors import EarmarkError
from earmark.planner.supply.gpus import time_text

KEY = labels.SYSTEM_NAMESPACE, "earmark-usage"
"""Of the ConfigMap."""

QUANTITIES = {
    "reservations": ("usedGpuHours", "idleGpuHours", "usedNodeHours", "idleNodeHours", "idleCost", "unpricedNodeHours"),
    "namespaces": ("reservedGpuHours", "rentedGpuHours", "rentedCost"),
    "fleet": ("onDemandCost", "spotCost", "unpricedNodeHours"),
}

_FIELD, _OTHERS = "usage.json", "(others)"
_MOST_METERS = 1500
"""Of each sort, since a ConfigMap holds a megabyte."""


class Meter(Observed):
    totals: dict[str, float] = {}
    rates: dict[str, float] = {}
    """Per hour."""
    until: Time | None = None

    def read(self, since: datetime, now: datetime) -> dict[str, float]:
        hours = max(0.0, (min(now, self.until or now) - since).total_seconds() / 3600)
        names = sorted(self.totals.keys() | self.rates.keys())
        return {name: round(self.totals.get(name, 0) + hours * self.rates.get(name, 0), 9) for name in names}


Meters = dict[str, dict[str, Meter]]
"""By sort and name."""


class Usage(Observed):
    format_version: Literal[1]
    started: Time
    as_of: Time
    meters: Meters = {}

    def as_data(self) -> dict[str, str]:
        return {_FIELD: self.model_dump_json(exclude_defaults=True)}


def usage_in(config_map: Json | None) -> Usage | None:
    if config_map is None:
        return None
    try:
        return Usage.model_validate_json(config_map.get("data", {}).get(_FIELD, ""), strict=False)
    except ValidationError:
        problem = "is damaged, or from a later version of Earmark; delete it to count from zero"
        raise EarmarkError(f"ConfigMap {'/'.join(KEY)} {problem}") from None


def rates_of(overview: Json) -> Meters:
    def meter(sort: str, *rates: float | None, until: str | None = None) -> Meter:
        stated = {name: float(each) for name, each in zip(QUANTITIES[sort], rates, strict=True) if each}
        return Meter(rates=stated, until=datetime.fromisoformat(until) if until and stated else None)

    return {
        "reservations": {
            each["name"]: meter(
                "reservations",
                *(each[field] for field in ("usedGpus", "idleGpus", "usedNodes", "idleNodes", "idleHourlyCost")),
                each["idleNodes"] * (each["idleHourlyCost"] is None),
                until=each["endTime"],
            )
            for each in overview["reservations"]
        },
        "namespaces": {
            each["name"]: meter("namespaces", each["reservedGpus"], each["rentedGpus"], each["rentedHourlyCost"])
            for each in overview["namespaces"]
        },
        "fleet": {
            "": meter("fleet", *(overview[e] for e in ("onDemandHourlyCost", "spotHourlyCost", "unpricedNodes")))
        },
    }


def advanced(last: Usage | None, rates: Meters, now: datetime) -> Usage:
    """The same object if no rate has changed."""
    last = last or Usage(format_version=1, started=now, as_of=now)
    now, meters = max(now, last.as_of), dict[str, dict[str, Meter]]()
    for sort, current in rates.items():
        totals = {name: each.read(last.as_of, now) for name, each in last.meters.get(sort, {}).items()}
        names = sorted(totals.keys() | current.keys())
        meters[sort] = _bounded(
            {e: current.get(e, Meter()).model_copy(update={"totals": totals.get(e, {})}) for e in names}
        )
    is_same = last.meters and _running(meters) == _running(last.meters)
    return last if is_same else last.model_copy(update={"as_of": now, "meters": meters})


def _running(meters: Meters) -> object:
    return {(sort, name): (e.rates, e.until) for sort, own in meters.items() for name, e in own.items() if e.rates}


def _bounded(meters: dict[str, Meter]) -> dict[str, Meter]:
    """The smallest are counted together, those that have stopped first."""
    ranked = sorted(meters, key=lambda e: (e == _OTHERS, not meters[e].rates, -sum(meters[e].totals.values()), e))
    if len(ranked) <= _MOST_METERS:
        return meters
    totals, rates = Counter[str](), Counter[str]()
    for name in ranked[_MOST_METERS - 1 :]:
        totals.update(meters[name].totals)
        rates.update(meters.pop(name).rates)
    return meters | {_OTHERS: Meter(totals=dict(totals), rates={name: round(e, 6) for name, e in rates.items()})}


def totals_of(usage: Usage, now: datetime) -> Json:
    """What `earmark report -o json` prints."""

    def rows(sort: str) -> list[Json]:
        readings = ((name, each.read(usage.as_of, now)) for name, each in usage.meters.get(sort, {}).items())
        return [{"name": name} | {each: read.get(each, 0.0) for each in QUANTITIES[sort]} for name, read in readings]

    reservations, fleet = rows("reservations"), next(iter(rows("fleet")), {})
    return {
        "from": time_text(usage.started),
        "to": time_text(max(now, usage.as_of)),
        "idleCost": round(sum(each["idleCost"] for each in reservations), 9),
        **{each: fleet.get(each, 0.0) for each in QUANTITIES["fleet"]},
        "reservations": reservations,
        "namespaces": rows("namespaces"),
    }
