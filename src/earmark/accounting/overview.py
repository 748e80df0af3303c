"""A fleet's money and GPUs, by reservation, cluster, namespace and model."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from earmark.accounting.fleet_view import FleetView, Node, Reservation
from earmark.api.base import Json
from earmark.planner.supply.gpus import time_text

_Holders = Mapping[str, Counter[str]]
"""For each node, the GPUs that each namespace holds there. A namespace whose pods hold none is present with zero."""

_GROUP_FIELDS = "pool", "instanceType", "zone", "capacityType", "reservation"


def overview(snapshot: FleetView) -> Json:
    """Return the hourly figures that the dashboard shows, the metrics export and `earmark report` adds up."""
    holders = _holders(snapshot)
    reservations = list(_reservations(snapshot, holders))
    rented = [node for node in snapshot.nodes if node.capacity_type != "reserved"]
    return {
        "idleHourlyCost": _sum_known(row["idleHourlyCost"] for row in reservations),
        "unpricedReservations": sum(row["idleHourlyCost"] is None for row in reservations),
        "onDemandHourlyCost": _sum_known(node.added_hourly_cost for node in rented if node.capacity_type != "spot"),
        "spotHourlyCost": _sum_known(node.added_hourly_cost for node in rented if node.capacity_type == "spot"),
        "rentedNodes": len(rented),
        "unpricedNodes": sum(node.added_hourly_cost is None for node in rented),
        "reservations": reservations,
        "clusters": list(_clusters(snapshot.nodes, holders)),
        "namespaces": _namespaces(snapshot.nodes, holders),
        "models": _models(snapshot),
    }


def _holders(fleet: FleetView) -> _Holders:
    holders: dict[str, Counter[str]] = defaultdict(Counter)
    for replica in fleet.replicas:
        for pod in replica.pods:
            holders[pod.node][replica.namespace] += pod.gpus
    for pod in (*fleet.pods, *fleet.running_pods):
        holders[pod.node][pod.namespace] += pod.gpus
    return holders


def _sum_known(amounts: Iterable[float | None]) -> float:
    return round(sum(amount or 0.0 for amount in amounts), 6)


def _shares(node: Node, holders: _Holders) -> dict[str, float]:
    """Return each namespace's share of the node, by GPUs. A node without GPUs is split evenly among those on it."""
    held = holders.get(node.name, Counter())
    if not node.gpus:
        return {namespace: 1 / len(held) for namespace in held}
    whole = max(node.gpus, held.total())
    return {namespace: gpus / whole for namespace, gpus in held.items()}


def _reservations(fleet: FleetView, holders: _Holders) -> Iterator[Json]:
    places = {reservation.name: reservation.id or reservation.name for reservation in fleet.reservations}
    nodes_inside: dict[str | None, list[Node]] = defaultdict(list)
    for node in fleet.nodes:
        nodes_inside[places.get(node.reservation or "")].append(node)
    on_demand = Counter(node.instance_type for node in fleet.nodes if node.capacity_type == "on-demand")
    # Several objects can point at one reservation. It is counted once, under the first of them.
    by_place: dict[str, Reservation] = {}
    for reservation in fleet.reservations:
        by_place.setdefault(places[reservation.name], reservation)
    for place, reservation in by_place.items():
        row = _reservation(reservation, nodes_inside[place], holders)
        yield row | {"onDemandNodesOfItsType": on_demand[reservation.instance_type]}


def _reservation(reservation: Reservation, nodes: list[Node], holders: _Holders) -> Json:
    """Return a reservation's row. Idle are its empty slots, and the part of our nodes in it that no pod holds."""
    used_nodes = sum(sum(_shares(node, holders).values()) for node in nodes)
    idle_nodes = round(reservation.idle + len(nodes) - used_nodes, 6)
    price = reservation.hourly_price
    times = {"startTime": reservation.start_time, "drainTime": reservation.drain_time, "endTime": reservation.end_time}
    return {
        "name": reservation.name,
        "instanceType": reservation.instance_type,
        "zone": reservation.zone,
        "total": reservation.total,
        "usedSlots": reservation.used,
        "emptySlots": reservation.idle,
        "usedNodes": round(used_nodes, 6),
        "idleNodes": idle_nodes,
        "usedGpus": round(used_nodes * reservation.gpus_per_node),
        "idleGpus": round(idle_nodes * reservation.gpus_per_node),
        "idleHourlyCost": None if idle_nodes and price is None else round(idle_nodes * (price or 0), 6),
        "note": reservation.note,
        "nowhereToGo": reservation.nowhere_to_go,
    } | {field: time and time_text(time) for field, time in times.items()}


def _totals(nodes: list[Node], holders: _Holders) -> Json:
    held: Counter[str] = Counter()
    for node in nodes:
        held.update(holders.get(node.name, ()))
    return {
        "nodes": len(nodes),
        "gpus": sum(node.gpus for node in nodes),
        "users": dict(held.most_common()),
        "hourlyCost": _sum_known(node.added_hourly_cost for node in nodes),
        "unpricedNodes": sum(node.added_hourly_cost is None for node in nodes),
    }


def _clusters(nodes: list[Node], holders: _Holders) -> Iterator[Json]:
    groups_by_cluster: dict[str, dict[tuple[str, ...], list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in nodes:
        key = node.pool, node.instance_type or "", node.zone or "", node.capacity_type, node.reservation or ""
        groups_by_cluster[node.cluster][key].append(node)
    for name, groups in sorted(groups_by_cluster.items()):
        cluster_nodes = [node for group in groups.values() for node in group]
        rows = [dict(zip(_GROUP_FIELDS, key, strict=True)) | _totals(groups[key], holders) for key in sorted(groups)]
        capacity_types = Counter(node.capacity_type for node in cluster_nodes)
        yield {"name": name, "capacityTypes": dict(capacity_types), "groups": rows} | _totals(cluster_nodes, holders)


def _namespaces(nodes: list[Node], holders: _Holders) -> list[Json]:
    rows: dict[str, Json] = defaultdict(lambda: {"reservedGpus": 0, "rentedGpus": 0, "rentedHourlyCost": 0.0})
    for node in nodes:
        gpus_field = "reservedGpus" if node.capacity_type == "reserved" else "rentedGpus"
        for namespace, share in _shares(node, holders).items():
            rows[namespace][gpus_field] += holders[node.name][namespace]
            rows[namespace]["rentedHourlyCost"] += share * (node.added_hourly_cost or 0)
    for row in rows.values():
        row["rentedHourlyCost"] = round(row["rentedHourlyCost"], 6)
    return [{"name": namespace} | row for namespace, row in sorted(rows.items())]


def _models(fleet: FleetView) -> list[Json]:
    nodes = {node.name: node for node in fleet.nodes}
    rows: dict[tuple[str, str], Json] = defaultdict(
        lambda: {"replicas": 0, "ready": 0, "gpus": 0, "capacityTypes": Counter(), "clusters": Counter()}
    )
    for replica in fleet.replicas:
        row = rows[replica.namespace, replica.deployment]
        row["replicas"] += 1
        row["ready"] += replica.ready
        row["gpus"] += sum(pod.gpus for pod in replica.pods)
        row["clusters"][replica.cluster] += 1
        if capacity_types := {nodes[pod.node].capacity_type for pod in replica.pods if pod.node in nodes}:
            # A replica counts as reserved only if all of its nodes are.
            row["capacityTypes"][min(capacity_types - {"reserved"}, default="reserved")] += 1
    for unplaced in fleet.unplaced:
        if unplaced.kind == "ModelDeployment":
            rows[unplaced.namespace or "", unplaced.name]["replicas"] += unplaced.count
    return [{"namespace": namespace, "name": name} | row for (namespace, name), row in sorted(rows.items())]
