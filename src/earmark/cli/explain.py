"""`earmark explain`: why something is where it is, or is not."""

import difflib
from collections.abc import Collection
from pathlib import Path

from earmark.api.base import Json, Resource
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Unreadable
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.cli.flags import parse_time
from earmark.cli.live import read_objects
from earmark.cli.output import capacity, complain, print_json, say
from earmark.cli.status import title
from earmark.errors import BadInputError
from earmark.files.documents import documents_in
from earmark.files.unread import unread_warnings
from earmark.files.what_if import what_if
from earmark.planner.demand.replicas import Replica
from earmark.planner.output.explain import explain_cluster, explain_deployment, explain_reservation
from earmark.planner.plan import Plan, plan
from earmark.planner.settings import Settings
from earmark.planner.snapshot import Snapshots
from earmark.planner.state.deployments import DeploymentState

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
    """Explain the target in a plan of the files, or without files in the running fleet. Return the exit status."""
    kind, namespace, name = _parse_target(target, namespace)
    errors: list[str] = []
    of_input: Json = {}
    if paths:
        given, result, _ = what_if(documents_in(paths), parse_time(at), settings)
        errors, of_input = given.errors, {"unread": [entry._asdict() for entry in given.unread]}
        for warning in unread_warnings(given.unread) if output != "json" else ():
            complain(warning, "warning")
    else:
        snapshot = Snapshots(what_if=False, settings=settings).take(read_objects(kubeconfig))
        result = plan(snapshot, parse_time(at), save=False)
    for error in errors:
        complain(error)
    data = {"kind": kind.__name__} | _explain(result, kind, namespace, name) | of_input
    if output == "json":
        print_json(data)
    else:
        if any(cluster.status.simulated for cluster in result.snapshot.supply.clusters.values()):
            say("The cloud and its machines are simulated.")
        _print(data)
    return 2 if errors else 0


def _parse_target(target: str, namespace: str | None) -> tuple[type[Resource], str | None, str]:
    """Return the kind, namespace and name in KIND/NAME or KIND/NAMESPACE/NAME. KIND may have its group after a dot."""
    word, *path = target.split("/")
    for kind, nickname in _NICKNAMES.items():
        spellings = kind.__name__.lower(), kind.names.plural, kind.names.short, nickname
        if word.lower().partition(".")[0] in spellings and len(path) in (1, 2):
            return kind, path[0] if len(path) == 2 else namespace, path[-1]
    kinds = ", ".join(kind.__name__ for kind in _NICKNAMES)
    raise BadInputError(f"{target!r} is not KIND/NAME, with a KIND of {kinds}")


def _candidates(result: Plan, kind: type[Resource]) -> dict[tuple[str, str], object]:
    """Return what the plan knows about each object of the kind, by namespace and name."""
    supply = result.snapshot.supply
    candidates: dict[tuple[str, str], object] = {}
    if kind is ModelDeployment:
        candidates.update(result.deployments)
    elif kind is ModelReplica:
        for deployment in result.deployments.values():
            candidates.update({(replica.namespace, replica.name): (deployment, replica) for replica in deployment.kept})
    elif kind is InferenceCluster:
        candidates.update({cluster.key: cluster for cluster in supply.clusters.values()})
    else:
        candidates.update({reservation.key: reservation for reservation in supply.reservations.values()})
    candidates.update({stored.key: stored for stored in result.snapshot.unreadable if stored.kind is kind})
    return candidates


def _explain(result: Plan, kind: type[Resource], namespace: str | None, name: str) -> Json:
    candidates = _candidates(result, kind)
    key = _find(candidates, kind, namespace, name)
    head = {"namespace": key[0] or None, "name": key[1]}
    match candidates[key]:
        case Unreadable(problem=problem):
            return head | {"summary": f"It is invalid, so it is left alone: {problem}"}
        case CapacityReservation() as reservation:
            return head | explain_reservation(result, reservation)
        case InferenceCluster() as cluster:
            return head | explain_cluster(result, cluster)
        case (DeploymentState() as deployment, Replica() as replica):
            return head | explain_deployment(result, deployment, replica)
    return head | explain_deployment(result, result.deployments[key])


def _find(keys: Collection[tuple[str, str]], kind: type[Resource], namespace: str | None, name: str) -> tuple[str, str]:
    """Return the key of the one object with this name. Raise BadInputError if there are several, or none."""
    namespaces = [
        its_namespace
        for its_namespace, its_name in keys
        if its_name == name and (namespace is None or its_namespace in ("", namespace))
    ]
    if len(namespaces) > 1:
        raise BadInputError(f"{kind.__name__} {name} is in namespaces {', '.join(namespaces)}; choose one with -n")
    if not namespaces:
        close = difflib.get_close_matches(name, {other for _, other in keys} - {name}, n=1)
        where = f" in namespace {namespace}" if namespace else ""
        hint = f"; did you mean {close[0]}?" if close else ""
        raise BadInputError(f"there is no {kind.__name__} {name}{where}{hint}")
    return namespaces[0], name


def _print(data: Json) -> None:
    say(f"{title(data)}: {data['summary']}")
    for line in data.get("details", []):
        say(f"  {line}")
    last_refusals = None
    for replica in data.get("replicas", []):
        name = replica["name"] + (", a spare," if replica.get("spare") else "")
        say(f"  {name} is on cluster {replica['cluster']}, {_places(replica['engines'])}")
        if replica["mustMove"]:
            say(f"    moving: {replica['mustMove']}")
        refusals = replica["notOn"]
        if refusals and refusals == last_refusals:
            say("    for the same reasons")
        elif refusals:
            last_refusals = refusals
            for refusal in refusals:
                say(f"    not on {refusal['reservation']}: {refusal['reason']}")
        elif not (replica.get("spare") or all(engine["reservation"] for engine in replica["engines"])):
            say("    no reservation is for a machine that could hold it")
    if data.get("unplaced"):
        say(f"  {data['unplaced']['reason']}")


def _places(engines: list[Json]) -> str:
    places = (f"pool {engine['pool']}, {capacity(engine['capacityType'], engine['reservation'])}" for engine in engines)
    return "; ".join(dict.fromkeys(places)) or "left alone"
