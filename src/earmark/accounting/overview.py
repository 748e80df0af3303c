"""A snapshot's money and GPUs, by reservation, cluster, namespace and model."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from earmark.accounting.fleet_view import FleetView, Node, Reservation
from earmark.api.base import Json
from earmark.planner.supply.gpus import time_text

_Users = Mapping[str, Counter[str]]
"""By node: the GPUs that each namespace holds there, even none."""


def overview(snapshot: FleetView) -> Json:
    users: dict[str, Counter[str]] = defaultdict(Counter)
    for replica in snapshot.replicas:
        for pod in replica.pods:
            users[pod.node][replica.namespace] += pod.gpus
    for pod in snapshot.pods:
        users[pod.node][pod.namespace] += pod.gpus
    reservations = list(_reservations(snapshot, users))
    rented = [each for each in snapshot.nodes if each.capacity_type != "reserved"]
    return {
        "idleHourlyCost": _sum(each["idleHourlyCost"] for each in reservations),
        "unpricedReservations": sum(each["idleHourlyCost"] is None for each in reservations),
        "onDemandHourlyCost": _sum(each.added_hourly_cost for each in rented if each.capacity_type != "spot"),
        "spotHourlyCost": _sum(each.added_hourly_cost for each in rented if each.capacity_type == "spot"),
        "rentedNodes": len(rented),
        "unpricedNodes": sum(each.added_hourly_cost is None for each in rented),
        "reservations": reservations,
        "clusters": list(_clusters(snapshot.nodes, users)),
        "namespaces": _namespaces(snapshot.nodes, users),
        "models": _models(snapshot),
    }


def _sum(amounts: Iterable[float | None]) -> float:
    return round(sum(each or 0.0 for each in amounts), 6)


def _shares(node: Node, users: _Users) -> dict[str, float]:
    """Of the node, by GPUs. One without GPUs is split evenly among the namespaces on it."""
    here = users.get(node.name, Counter())
    return {name: gpus / max(node.gpus, here.total()) if node.gpus else 1 / len(here) for name, gpus in here.items()}


def _reservations(snapshot: FleetView, users: _Users) -> Iterator[Json]:
    places = {each.name: each.id or each.name for each in snapshot.reservations}
    inside: dict[str | None, list[Node]] = defaultdict(list)
    for node in snapshot.nodes:
        inside[places.get(node.reservation or "")].append(node)
    rented = Counter(each.instance_type for each in snapshot.nodes if each.capacity_type == "on-demand")
    # Several objects can point at one reservation.
    for place, each in reversed({places[each.name]: each for each in reversed(snapshot.reservations)}.items()):
        yield _reservation(each, inside[place], users) | {"onDemandNodesOfItsType": rented[each.instance_type]}


def _reservation(each: Reservation, nodes: list[Node], users: _Users) -> Json:
    """Idle are its empty slots, and the part of our nodes in it that no pod holds."""
    busy = sum(sum(_shares(node, users).values()) for node in nodes)
    unused = round(each.idle + len(nodes) - busy, 6)
    times = {"startTime": each.start_time, "drainTime": each.drain_time, "endTime": each.end_time}
    return {
        "name": each.name,
        "instanceType": each.instance_type,
        "zone": each.zone,
        "total": each.total,
        "usedSlots": each.used,
        "emptySlots": each.idle,
        "usedNodes": round(busy, 6),
        "idleNodes": unused,
        "usedGpus": round(busy * each.gpus_per_node),
        "idleGpus": round(unused * each.gpus_per_node),
        "idleHourlyCost": None if unused and each.hourly_price is None else round(unused * (each.hourly_price or 0), 6),
        "note": each.note,
        "nowhereToGo": each.nowhere_to_go,
    } | {name: time and time_text(time) for name, time in times.items()}


def _totals(nodes: list[Node], users: _Users) -> Json:
    held: Counter[str] = Counter()
    for each in nodes:
        held.update(users.get(each.name, ()))
    return {
        "nodes": len(nodes),
        "gpus": sum(each.gpus for each in nodes),
        "users": dict(held.most_common()),
        "hourlyCost": _sum(each.added_hourly_cost for each in nodes),
        "unpricedNodes": sum(each.added_hourly_cost is None for each in nodes),
    }


def _clusters(nodes: list[Node], users: _Users) -> Iterator[Json]:
    groups: dict[str, dict[tuple[str, ...], list[Node]]] = defaultdict(lambda: defaultdict(list))
    for each in nodes:
        key = each.pool, each.instance_type or "", each.zone or "", each.capacity_type, each.reservation or ""
        groups[each.cluster][key].append(each)
    fields = "pool", "instanceType", "zone", "capacityType", "reservation"
    for name, own in sorted(groups.items()):
        every = [node for alike in own.values() for node in alike]
        yield {
            "name": name,
            "capacityTypes": dict(Counter(each.capacity_type for each in every)),
            "groups": [dict(zip(fields, key, strict=True)) | _totals(own[key], users) for key in sorted(own)],
        } | _totals(every, users)


def _namespaces(nodes: list[Node], users: _Users) -> list[Json]:
    found: dict[str, Json] = defaultdict(lambda: {"reservedGpus": 0, "rentedGpus": 0, "rentedHourlyCost": 0.0})
    for node in nodes:
        for name, share in _shares(node, users).items():
            found[name]["reservedGpus" if node.capacity_type == "reserved" else "rentedGpus"] += users[node.name][name]
            found[name]["rentedHourlyCost"] += share * (node.added_hourly_cost or 0)
    return [
        {"name": name} | e | {"rentedHourlyCost": round(e["rentedHourlyCost"], 6)} for name, e in sorted(found.items())
    ]


def _models(snapshot: FleetView) -> list[Json]:
    nodes = {each.name: each for each in snapshot.nodes}
    found: dict[tuple[str, str], Json] = defaultdict(
        lambda: {"replicas": 0, "ready": 0, "gpus": 0, "capacityTypes": Counter(), "clusters": Counter()}
    )
    for replica in snapshot.replicas:
        model = found[replica.namespace, replica.deployment]
        model["replicas"] += 1
        model["ready"] += replica.ready
        model["gpus"] += sum(each.gpus for each in replica.pods)
        model["clusters"][replica.cluster] += 1
        if kinds := {nodes[each.node].capacity_type for each in replica.pods if each.node in nodes}:
            model["capacityTypes"][min(kinds, key=lambda each: (each == "reserved", each))] += 1
    for each in snapshot.unplaced:
        if each.kind == "ModelDeployment":
            found[each.namespace or "", each.name]["replicas"] += each.count
    return [{"namespace": namespace, "name": name} | each for (namespace, name), each in sorted(found.items())]
