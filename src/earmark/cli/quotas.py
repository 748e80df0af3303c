"""The table of quotas, and the lines about evictions and priorities, that `plan` and `status` print."""

from collections.abc import Iterable
from datetime import datetime

from earmark.api.base import Json
from earmark.cli.output import dollars, print_table, say
from earmark.planner.refusals import first_few, plural
from earmark.planner.supply.reservations import stamp

_MAX_NAMES = 3
_NOUNS = {"ModelDeployment": "deployment", "ModelReplica": "replica", "Pod": "pod"}


def print_quotas(quotas: list[Json]) -> None:
    """Print each quota's GPUs and rent. A figure that no controller has written yet is a dash."""
    headings = ("quota", "guaranteed", "used", "borrowed", "lent", "rented", "spare", "cost/h", "limits")
    print_table(headings, map(_quota_row, quotas), optional=["spare", "limits"])


def _quota_row(quota: Json) -> list[object]:
    gpus, cost = quota["limits"]["gpus"], quota["limits"]["hourlyCost"]
    limits = [
        gpus is not None and plural(gpus, "GPU"),
        cost is not None and f"{dollars(cost)}/h",
        quota["maxPriority"] is not None and f"priority {quota['maxPriority']}",
        not quota["lend"] and "does not lend",
    ]
    return [
        *(quota[field] for field in ("name", "guaranteed", "used", "borrowed", "lent", "rented")),
        quota["spare"] or None,
        None if quota["used"] is None else dollars(quota["hourlyCost"]),
        ", ".join(limit for limit in limits if limit),
    ]


def print_evicted(pods: list[Json]) -> None:
    for (reason,), what in _alike((pod | {"kind": "Pod"} for pod in pods), "reason"):
        say(f"Evicted: {what}: {reason}")


def print_pending_evictions(evictions: list[Json]) -> None:
    for (deadline, reason), what in _alike(evictions, "deadline", "reason"):
        say(f"Must leave by {stamp(datetime.fromisoformat(deadline))}: {what}: {reason}")


def print_capped_priorities(capped: list[Json]) -> None:
    for (asked, ceiling, quota), what in _alike(capped, "priority", "countsAs", "quota"):
        say(f"Priority {asked} counts as {ceiling}, the maxPriority of quota {quota}: {what}")


def _alike(entries: Iterable[Json], *fields: str) -> list[tuple[tuple[str, ...], str]]:
    """Group objects by their kind and some fields. Return each group's values of those, and a phrase that names it."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for entry in entries:
        key = _NOUNS[entry["kind"]], *(entry[field] for field in fields)
        groups.setdefault(key, []).append(f"{entry['namespace']}/{entry['name']}")
    return [
        (key[1:], f"{plural(len(names), key[0])} ({first_few(names, _MAX_NAMES)})") for key, names in groups.items()
    ]
