"""`earmark explain`: why something is where it is, or is not."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from earmark.api.base import Json, Resource
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Unreadable
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.cli.flags import parse_time
from earmark.cli.live import read_objects
from earmark.cli.output import capacity, complain, print_json, say
from earmark.errors import BadInputError
from earmark.files.documents import documents_in
from earmark.files.what_if import what_if
from earmark.planner.demand.replicas import Replica
from earmark.planner.output.explain import explain_cluster, explain_deployment, explain_reservation
from earmark.planner.plan import Plan, plan
from earmark.planner.settings import Settings
from earmark.planner.snapshot import Snapshots
from earmark.planner.state.deployments import DeploymentState

T = TypeVar("T")

_NICKNAMES: dict[type[Resource], str] = {
    ModelDeployment: "deployment",
    ModelReplica: "replica",
    CapacityReservation: "reservation",
    InferenceCluster: "cluster",
}


def run(
    target: str,
    namespace: str | None,
    paths: list[Path],
    kubeconfig: Path | None,
    at: str | None,
    settings: Settings,
    output: str,
) -> int:
    kind, namespace, name = _parse_target(target, namespace)
    errors: list[str] = []
    if paths:
        given, result, _ = what_if(documents_in(paths), parse_time(at), settings)
        errors = given.errors
    else:
        fleet = Snapshots(what_if=False, settings=settings).take(read_objects(kubeconfig))
        result = plan(fleet, parse_time(at), save=False)
    for error in errors:
        complain(error)
    data = {"kind": kind.__name__} | _explain(result, kind, namespace, name)
    if output == "json":
        print_json(data)
    else:
        if any(each.status.simulated for each in result.snapshot.supply.clusters.values()):
            say("The cloud and its machines are simulated.")
        _print(data)
    return 2 if errors else 0


def _parse_target(target: str, namespace: str | None) -> tuple[type[Resource], str | None, str]:
    word, *path = target.split("/")
    for kind, nickname in _NICKNAMES.items():
        spellings = kind.__name__.lower(), kind.names.plural, kind.names.short, nickname
        if word.lower().partition(".")[0] in spellings and len(path) in (1, 2):
            return kind, path[0] if len(path) == 2 else namespace, path[-1]
    raise BadInputError(
        f"{target!r} is not KIND/NAME, with a KIND of {', '.join(each.__name__ for each in _NICKNAMES)}"
    )


def _explain(result: Plan, kind: type[Resource], namespace: str | None, name: str) -> Json:
    platform = result.snapshot.supply
    candidates: dict[tuple[str, str], object] = {}
    if kind is ModelDeployment:
        candidates.update(result.deployments)
    elif kind is ModelReplica:
        candidates.update({(r.namespace, r.name): (s, r) for s in result.deployments.values() for r in s.kept})
    else:
        candidates.update(
            {
                each.key: each
                for each in (platform.clusters if kind is InferenceCluster else platform.reservations).values()
            }
        )
    candidates.update({each.key: each for each in result.snapshot.unreadable if each.kind is kind})
    key = _find(candidates, kind, namespace, name)
    head = {"namespace": key[0] or None, "name": key[1]}
    match candidates[key]:
        case Unreadable(problem=problem):
            return head | {"summary": f"It is invalid, so it is left alone: {problem}"}
        case CapacityReservation() as reservation:
            return head | explain_reservation(result, reservation)
        case InferenceCluster() as cluster:
            return head | explain_cluster(result, cluster)
        case (DeploymentState() as standing, Replica() as replica):
            return head | explain_deployment(result, standing, replica)
    return head | explain_deployment(result, result.deployments[key])


def _find(
    candidates: Mapping[tuple[str, str], T], kind: type[Resource], namespace: str | None, name: str
) -> tuple[str, str]:
    found = [key for key in candidates if key[1] == name and (namespace is None or key[0] in ("", namespace))]
    if len(found) > 1:
        raise BadInputError(
            f"{kind.__name__} {name} is in namespaces {', '.join(key[0] for key in found)}; choose one with -n"
        )
    if not found:
        close = difflib.get_close_matches(name, {key[1] for key in candidates} - {name}, n=1)
        where = f" in namespace {namespace}" if namespace else ""
        raise BadInputError(
            f"there is no {kind.__name__} {name}{where}" + (f"; did you mean {close[0]}?" if close else "")
        )
    return found[0]


def _print(data: Json) -> None:
    say(f"{data['kind']} {'/'.join(filter(None, (data['namespace'], data['name'])))}: {data['summary']}")
    for line in data.get("details", []):
        say(f"  {line}")
    explained = None
    for replica in data.get("replicas", []):
        places = (
            f"pool {each['pool']}, {capacity(each['capacityType'], each['reservation'])}" for each in replica["engines"]
        )
        where = "; ".join(dict.fromkeys(places)) or "left alone"
        say(f"  {replica['name']} is on cluster {replica['cluster']}, {where}")
        if replica["mustMove"]:
            say(f"    moving: {replica['mustMove']}")
        if replica["notOn"] and replica["notOn"] == explained:
            say("    for the same reasons")
        elif replica["notOn"]:
            explained = replica["notOn"]
            for each in replica["notOn"]:
                say(f"    not on {each['reservation']}: {each['reason']}")
        elif not all(each["reservation"] for each in replica["engines"]):
            say("    no reservation is for a machine that could hold it")
    if data.get("unplaced"):
        say(f"  {data['unplaced']['reason']}")
