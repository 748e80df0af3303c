"""`earmark status`: the fleet at a glance."""

from collections import Counter

from earmark.accounting.observed import waiting
from earmark.api import labels
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import Stored, only
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.model_service import ModelService
from earmark.api.node_group import NodeGroup
from earmark.cli.output import capacity, print_table, say


def summarise(objects: list[Stored], *, local: bool) -> Json:
    capacities: dict[tuple[str, str], Counter[str]] = {}
    for replica in only(ModelReplica, objects):
        if replica.status.capacity_type and not replica.deleting:
            key = replica.namespace, replica.labels.get(labels.DEPLOYMENT, "")
            capacities.setdefault(key, Counter())[replica.status.capacity_type] += 1
    facts = ("state", "instanceType", "zone", "used", "available", "total", "endTime")
    return {
        "simulated": local or any(each.status.simulated for each in only(InferenceCluster, objects)),
        "reservations": [
            {"name": each.name} | {fact: each.status.dump().get(fact) for fact in facts}
            for each in only(CapacityReservation, objects)
        ],
        "nodeGroups": [
            {
                "name": each.name,
                "cluster": each.spec.cluster_name,
                "pool": each.spec.pool_name,
                "instanceType": each.spec.instance_type,
                "zone": each.spec.zone,
                "capacityType": each.spec.capacity_type,
                "reservation": each.spec.reservation and each.spec.reservation.name,
                "inReservations": sum(bool(node.reservation_id) for node in each.status.nodes),
                "size": each.spec.size,
                "ready": each.status.ready,
            }
            for each in only(NodeGroup, objects)
        ],
        "models": [
            {
                "namespace": each.namespace,
                "name": each.name,
                "desired": each.spec.replicas,
                "placed": each.status.replicas.total,
                "ready": each.status.replicas.ready,
                "capacityTypes": dict(capacities.get(each.key, Counter()).most_common()),
            }
            for each in only(ModelDeployment, objects)
        ],
        "services": [
            {"model": each.model, "ready": each.status.holds("Ready")} for each in only(ModelService, objects)
        ],
        "gateways": [
            {
                "name": each.name,
                "url": each.status.endpoints and each.status.endpoints.open_ai,
                "ready": each.status.holds("Ready"),
            }
            for each in only(InferenceGateway, objects)
        ],
        "waiting": waiting(objects),
    }


def print_status(data: Json) -> None:
    if data["simulated"]:
        say("The cloud and its machines are simulated.")
        say()
    print_table(
        ("reservation", "state", "type", "zone", "used", "ends"),
        (
            (
                e["name"],
                e["state"],
                e["instanceType"],
                e["zone"],
                None if e["total"] is None else f"{e['used']} of {e['total']}",
                e["endTime"] or ("never" if e["total"] is not None else None),
            )
            for e in data["reservations"]
        ),
    )
    print_table(
        ("node group", "cluster", "type", "zone", "capacity", "ready"),
        (
            (
                e["name"],
                e["cluster"],
                e["instanceType"],
                e["zone"],
                capacity(e["capacityType"], e["reservation"]) + _strays(e),
                f"{e['ready']} of {e['size']}",
            )
            for e in data["nodeGroups"]
        ),
    )
    print_table(
        ("model", "ready", "replicas"),
        (
            (
                f"{e['namespace']}/{e['name']}",
                f"{e['ready']} of {e['desired']}",
                ", ".join(f"{count} {on}" for on, count in e["capacityTypes"].items()),
            )
            for e in data["models"]
        ),
    )
    print_table(("gateway", "url"), ((each["name"], each["url"]) for each in data["gateways"]))
    print_table(
        ("waiting", "reason", "message"), ((title(each), each["reason"], each["message"]) for each in data["waiting"])
    )
    if not data["waiting"]:
        say(
            "Nothing is waiting."
            if data["nodeGroups"] or data["models"]
            else "Nothing runs yet. `earmark demo` deploys an example."
        )


def _strays(group: Json) -> str:
    if group["reservation"]:
        return f", {outside} now on-demand" if (outside := group["ready"] - group["inReservations"]) > 0 else ""
    return f", {group['inReservations']} in open reservations" if group["inReservations"] else ""


def title(entry: Json) -> str:
    return f"{entry['kind']} {'/'.join(filter(None, (entry['namespace'], entry['name'])))}"
