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
"""The namespace and name of the ConfigMap that holds the totals."""

QUANTITIES = {
    "reservations": (
        *("usedGpuHours", "idleGpuHours", "usedNodeHours", "idleNodeHours", "idleCost", "unpricedNodeHours"),
        *("spareGpuHours", "spareNodeHours", "spareCost"),
    ),
    "namespaces": ("reservedGpuHours", "rentedGpuHours", "rentedCost", "spareGpuHours"),
    "fleet": ("onDemandCost", "spotCost", "unpricedNodeHours"),
}
"""What each sort of meter counts. Hours are used, spare or idle, but `spareCost` is a part of `idleCost`."""

_FIELD, _OTHERS = "usage.json", "(others)"
_MOST_METERS = 1500
"""The limit for each sort of meter, since a ConfigMap holds only a megabyte."""


class Meter(Observed):
    """The totals of one reservation, one namespace or the fleet, and the rates at which they grow."""

    totals: dict[str, float] = {}
    rates: dict[str, float] = {}
    """What each total gains in an hour."""
    until: Time | None = None
    """When the rates stop, as they do at a reservation's end."""

    def read(self, since: datetime, now: datetime) -> dict[str, float]:
        """Return the totals at `now`, given that the stored totals are those at `since`."""
        hours = max(0.0, (min(now, self.until or now) - since).total_seconds() / 3600)
        names = sorted(self.totals.keys() | self.rates.keys())
        return {name: round(self.totals.get(name, 0) + hours * self.rates.get(name, 0), 9) for name in names}


Meters = dict[str, dict[str, Meter]]
"""Meters by sort, and then by name."""


class Usage(Observed):
    """The contents of the ConfigMap: every meter, with its totals as they were at `as_of`."""

    format_version: Literal[1]
    started: Time
    as_of: Time
    meters: Meters = {}

    def as_data(self) -> dict[str, str]:
        """Return the ConfigMap's `data`."""
        return {_FIELD: self.model_dump_json(exclude_defaults=True)}


def usage_in(config_map: Json | None) -> Usage | None:
    """Return the usage that the ConfigMap holds, or None if it does not exist yet."""
    if config_map is None:
        return None
    try:
        return Usage.model_validate_json(config_map.get("data", {}).get(_FIELD, ""), strict=False)
    except ValidationError:
        problem = "is damaged, or from a later version of Earmark; delete it to count from zero"
        raise EarmarkError(f"ConfigMap {'/'.join(KEY)} {problem}") from None


def _meter(rates: dict[str, float | None], until: str | None = None) -> Meter:
    running = {quantity: float(rate) for quantity, rate in rates.items() if rate}
    return Meter(rates=running, until=datetime.fromisoformat(until) if until and running else None)


def _reservation_meter(row: Json) -> Meter:
    rates = {
        "usedGpuHours": row["usedGpus"],
        "idleGpuHours": row["idleGpus"],
        "usedNodeHours": row["usedNodes"],
        "idleNodeHours": row["idleNodes"],
        "idleCost": row["idleHourlyCost"],
        "unpricedNodeHours": row["idleNodes"] + row["spareNodes"] if row["idleHourlyCost"] is None else 0,
        "spareGpuHours": row["spareGpus"],
        "spareNodeHours": row["spareNodes"],
        "spareCost": row["spareHourlyCost"],
    }
    return _meter(rates, until=row["endTime"])


def _namespace_meter(row: Json) -> Meter:
    gpus = {"reservedGpuHours": row["reservedGpus"], "rentedGpuHours": row["rentedGpus"]}
    return _meter(gpus | {"rentedCost": row["rentedHourlyCost"], "spareGpuHours": row["spareGpus"]})


def rates_of(overview: Json) -> Meters:
    """Return meters that have the overview's hourly figures as their rates, and no totals."""
    fleet = {
        "onDemandCost": overview["onDemandHourlyCost"],
        "spotCost": overview["spotHourlyCost"],
        "unpricedNodeHours": overview["unpricedNodes"],
    }
    return {
        "reservations": {row["name"]: _reservation_meter(row) for row in overview["reservations"]},
        "namespaces": {row["name"]: _namespace_meter(row) for row in overview["namespaces"]},
        "fleet": {"": _meter(fleet)},
    }


def advanced(last: Usage | None, rates: Meters, now: datetime) -> Usage:
    """Return the usage with its totals brought up to `now` and the new rates, or `last` itself if no rate changed."""
    last = last or Usage(format_version=1, started=now, as_of=now)
    now = max(now, last.as_of)
    meters: Meters = {}
    for sort, current in rates.items():
        totals = {name: meter.read(last.as_of, now) for name, meter in last.meters.get(sort, {}).items()}
        updated = {
            name: current.get(name, Meter()).model_copy(update={"totals": totals.get(name, {})})
            for name in sorted(totals.keys() | current.keys())
        }
        meters[sort] = _bounded(updated)
    is_same = last.meters and _running_rates(meters) == _running_rates(last.meters)
    return last if is_same else last.model_copy(update={"as_of": now, "meters": meters})


def _running_rates(meters: Meters) -> object:
    return {
        (sort, name): (meter.rates, meter.until)
        for sort, by_name in meters.items()
        for name, meter in by_name.items()
        if meter.rates
    }


def _bounded(meters: dict[str, Meter]) -> dict[str, Meter]:
    """Return at most the limit of meters. Beyond it, those that have stopped and then the smallest become one."""
    if len(meters) <= _MOST_METERS:
        return meters

    def rank(name: str) -> tuple[bool, bool, float, str]:
        return name == _OTHERS, not meters[name].rates, -sum(meters[name].totals.values()), name

    totals, rates = Counter[str](), Counter[str]()
    for name in sorted(meters, key=rank)[_MOST_METERS - 1 :]:
        merged = meters.pop(name)
        totals.update(merged.totals)
        rates.update(merged.rates)
    rounded: dict[str, float] = {quantity: round(rate, 6) for quantity, rate in rates.items()}
    return meters | {_OTHERS: Meter(totals=dict(totals), rates=rounded)}


def totals_of(usage: Usage, now: datetime) -> Json:
    """Return the totals at `now`, as `earmark report -o json` prints them."""

    def rows(sort: str) -> list[Json]:
        found: list[Json] = []
        for name, meter in usage.meters.get(sort, {}).items():
            totals = meter.read(usage.as_of, now)
            found.append({"name": name} | {quantity: totals.get(quantity, 0.0) for quantity in QUANTITIES[sort]})
        return found

    reservations, fleet = rows("reservations"), next(iter(rows("fleet")), {})
    return {
        "from": time_text(usage.started),
        "to": time_text(max(now, usage.as_of)),
        **{cost: round(sum(row[cost] for row in reservations), 9) for cost in ("idleCost", "spareCost")},
        **{quantity: fleet.get(quantity, 0.0) for quantity in QUANTITIES["fleet"]},
        "reservations": reservations,
        "namespaces": rows("namespaces"),
    }
