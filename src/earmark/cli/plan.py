"""`earmark plan`: a what-if from manifests."""

from collections import Counter
from pathlib import Path

import yaml

from earmark.api.base import Json
from earmark.audit.prices import HOURS_PER_MONTH
from earmark.cli.flags import parse_time
from earmark.cli.output import capacity, complain, dollars, print_json, print_table, say
from earmark.files.documents import documents_in
from earmark.files.manifests import Manifests
from earmark.files.what_if import what_if
from earmark.planner.output import manifests
from earmark.planner.plan import Plan
from earmark.planner.refusals import plural
from earmark.planner.settings import Settings


def run(paths: list[Path], at: str | None, settings: Settings, output: str) -> int:
    planned = what_if(documents_in(paths), parse_time(at), settings)
    given, result, data = planned.given, planned.plan, planned.report()
    if output == "json":
        print_json(data)
    else:
        if output == "manifests":
            _print_manifests(given, result)
        else:
            _print_tables(data)
        for warning in data["warnings"]:
            complain(warning, "warning")
    for error in given.errors:
        complain(error)
    return 2 if given.errors else 0


def _print_manifests(given: Manifests, result: Plan) -> None:
    groups = [
        manifests.node_group(each) | ({"status": each.stored.status.dump()} if each.stored else {})
        for each in result.groups
    ]
    replicas = [
        manifests.model_replica(result, each)
        if each in result.written
        else given.document("ModelReplica", each.namespace, each.name)
        for each in result.replicas
    ]
    print(
        yaml.dump_all([*groups, *replicas], Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False),
        end="",
    )


def _print_tables(data: Json) -> None:
    nodes = {each["name"]: each for each in data["nodes"]}
    placed: Counter[tuple[str, ...]] = Counter()
    new: Counter[tuple[str, ...]] = Counter()
    for replica in data["replicas"]:
        homes = [nodes[pod["node"]] for pod in replica["pods"] if pod["node"] in nodes]
        row = (
            f"{replica['namespace']}/{replica['deployment']}",
            replica["cluster"],
            ", ".join(dict.fromkeys(each["pool"] for each in homes)),
            ", ".join(dict.fromkeys(capacity(each["capacityType"], each["reservation"]) for each in homes)),
        )
        placed[row] += 1
        new[row] += replica["new"]
    print_table(
        ("model", "cluster", "pool", "capacity", "replicas", "new"),
        ((*row, count, new[row]) for row, count in placed.items()),
    )
    pods = Counter(
        (each["cluster"], each["namespace"], *(nodes[each["node"]][f] for f in ("pool", "capacityType", "reservation")))
        for each in data["pods"]
    )
    print_table(
        ("pods of namespace", "cluster", "pool", "capacity", "pods"),
        ((namespace, cluster, pool, capacity(*on), count) for (cluster, namespace, pool, *on), count in pods.items()),
    )
    alike = {(each["nodeGroup"], each["reservation"]): each for each in data["nodes"]}
    sizes = Counter((each["nodeGroup"], each["reservation"]) for each in data["nodes"])
    print_table(
        ("cluster", "pool", "type", "zone", "capacity", "nodes", "added/h"),
        (
            (
                *(each[field] for field in ("cluster", "pool", "instanceType", "zone")),
                capacity(each["capacityType"], each["reservation"]),
                sizes[group],
                dollars(each["addedHourlyCost"] and each["addedHourlyCost"] * sizes[group]),
            )
            for group, each in alike.items()
        ),
    )
    print_table(
        ("reservation", "type", "zone", "used", "ends", "note"),
        (
            (each["name"], each["instanceType"], each["zone"], _use(each), each["endTime"], each["note"])
            for each in data["reservations"]
        ),
    )
    by_reason: dict[str, list[str]] = {}
    for each in data["unplaced"]:
        by_reason.setdefault(each["reason"], []).append(f"{each['namespace']}/{each['name']}")
    for reason, names in by_reason.items():
        say(f"Does not fit: {', '.join(names[:5])}{f' and {len(names) - 5} more' if names[5:] else ''}: {reason}")
    removed = Counter((f"{each['namespace']}/{each['deployment']}", each["reason"]) for each in data["removed"])
    for (model, reason), count in removed.items():
        say(f"Goes: {plural(count, 'running replica')} of {model}: {reason}")
    hourly, unpriced = data["addedHourlyCost"], sum(each["addedHourlyCost"] is None for each in data["nodes"])
    without = f", without {plural(unpriced, 'node')} of unknown price" if unpriced else ""
    say(f"Added cost: ${hourly:,.2f} an hour, ${hourly * HOURS_PER_MONTH:,.0f} a month{without}.")


def _use(reservation: Json) -> str:
    used, slots, total = (reservation[each] for each in ("used", "slots", "total"))
    others = f" ({total - slots} not free for us)" if total and slots is not None and slots < total else ""
    return f"{used} of {next((each for each in (total, slots) if each is not None), '?')}{others}"
