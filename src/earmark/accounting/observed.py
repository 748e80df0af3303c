"""The running fleet, by what the statuses say and not by what the plan wants."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

from earmark.accounting.fleet_view import FleetView, Node, Pod, Replica
from earmark.api import labels
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.kinds import Stored, Unreadable, kind_of, only, parse
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.api.node_marks import short_id
from earmark.planner.supply.gpus import gpus_of_node, reservation_facts
from earmark.planner.supply.reservations import phase_of
from earmark.planner.supply.supply import Supply

_NOTEWORTHY = (
    "Deleting",
    "ReplicasCurrent",
    "CapacityAhead",
    "AccessEnforced",
    "ReservationsListed",
    "CatalogueRead",
    "ResourcesAdvertised",
    "NodesHealthy",
    "NodesDrained",
)


def observed(objects: list[Stored], platform: Supply, drain_lead: timedelta, now: datetime) -> FleetView:
    groups = only(NodeGroup, objects)
    nodes = [node for group in groups for node in _nodes(group, platform)]
    inside = Counter(
        platform.reservations[e.reservation].place for e in nodes if e.reservation in platform.reservations
    )
    facts = [
        _reservation(each, inside[each.place], platform, drain_lead, now) for each in platform.reservations.values()
    ]
    snapshot = parse(FleetView, {"nodes": [], "replicas": [], "reservations": facts})
    snapshot.nodes = nodes
    snapshot.replicas = [_replica(each, platform) for each in only(ModelReplica, objects)]
    snapshot.pods = [
        Pod(node.name, gpus, namespace)
        for group in groups
        for node in group.status.nodes
        for namespace, gpus in node.pod_gpus.items()
    ]
    return snapshot


def _nodes(group: NodeGroup, platform: Supply) -> Iterator[Node]:
    spec, offering = group.spec, platform.by_identity.get(group.spec.identity)
    gpus = gpus_of_node(platform, spec.cluster_name, spec.class_name, spec.instance_type)
    listed = platform.price(spec.cluster_name, spec.instance_type, spec.rented_as)
    price = offering.price if offering and not offering.reservation else listed
    for each in group.status.nodes:
        name = _name_of(each.reservation_id, group, platform) if each.reservation_id else None
        capacity_type, cost = ("reserved", 0.0) if name else (spec.rented_as, price)
        yield Node(
            each.name, spec.cluster_name, spec.pool_name, capacity_type, spec.instance_type, spec.zone, name, cost, gpus
        )


def _name_of(identity: str, group: NodeGroup, platform: Supply) -> str:
    if (own := group.spec.reservation) and short_id(own.id) == short_id(identity):
        return own.name
    aliases = platform.aliases.get(platform.places.get(identity, identity))
    return aliases[0].name if aliases else identity


def _replica(replica: ModelReplica, platform: Supply) -> Replica:
    pods = [
        Pod(each.node, sum(count for name, count in each.devices.items() if name in platform.gpu_classes))
        for each in replica.status.pods
    ]
    is_ready = replica.status.holds("Ready") and not replica.deleting
    return Replica(
        replica.namespace, replica.labels.get(labels.DEPLOYMENT, ""), replica.spec.cluster_name, pods, is_ready
    )


def _reservation(each: CapacityReservation, used: int, platform: Supply, lead: timedelta, now: datetime) -> Json:
    status, (_, refusal) = each.status, phase_of(each, now, lead, what_if=False)
    # While the cloud cannot be read, the last that it said goes on counting.
    is_billed = status.state in ("Active", "Unknown") and not (status.end_time and status.end_time <= now)
    return reservation_facts(platform, each, lead) | {
        "used": used,
        "idle": max(0, (status.available or 0) + (used if status.used is None else status.used) - used) * is_billed,
        "note": refusal.rule if refusal else None if each.place in platform.by_reservation else "no pool can use it",
        "nowhereToGo": status.condition("CapacityAhead") is not None,
    }


def waiting(objects: Iterable[Stored]) -> list[Json]:
    return [
        {"kind": kind_of(each).__name__, "namespace": each.namespace or None, "name": each.name}
        | {"reason": reason, "message": message}
        for each in objects
        for reason, message in _waits(each)
    ]


def _waits(stored: Stored) -> Iterator[tuple[str, str]]:
    if isinstance(stored, Unreadable):
        yield "Invalid", stored.problem
        return
    ready = stored.status.condition("Ready")
    if isinstance(stored, ModelReplica) and not stored.deleting:  # Its deployment says it.
        return
    if ready is None or ready.observed_generation != stored.generation:
        yield "Pending", "no controller has acted on it yet"
    elif not ready.holds:
        yield ready.reason, ready.message
    for each in stored.status.conditions:
        if each.holds == (each.type == "Deleting") and each.type in _NOTEWORTHY:
            yield each.reason, each.message
