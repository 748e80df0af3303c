"""A planned node group as a NodeGroup object."""

from operator import attrgetter

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.node_group import NodeGroup
from earmark.planner.state.node import Group
from earmark.planner.supply.offerings import Offering
from earmark.planner.supply.reservations import is_reclaimed


def node_group(group: Group) -> Json:
    """Return the group's NodeGroup, without a status. One whose offering is gone keeps the rest of its stored spec."""
    spec = _spec_of(group.offering) if group.offering else group.stored.spec.dump() if group.stored else {}
    kept = [name for name in group.stored.spec.nodes if name in group.nodes] if group.stored else []
    nodes = kept + sorted(group.nodes.keys() - kept, key=lambda name: (len(name), name))
    metadata = {"name": group.name, "labels": {labels.CLUSTER: spec["clusterName"], labels.POOL: spec["poolName"]}}
    spec |= {"size": len(nodes), "nodes": nodes}
    spec.pop("evictions", None)
    if group.evictions:
        spec["evictions"] = [
            eviction.dump() for eviction in sorted(group.evictions, key=attrgetter("node", "kind", "namespace", "name"))
        ]
    return {"apiVersion": NodeGroup.names.api_version, "kind": "NodeGroup", "metadata": metadata, "spec": spec}


def with_status(group: Group) -> Json:
    """Return the group's NodeGroup with the status that is stored, so that it can be planned again."""
    return node_group(group) | ({"status": group.stored.status.dump()} if group.stored else {})


def _spec_of(offering: Offering) -> Json:
    pool, reservation = offering.pool, offering.reservation
    spec = {
        "clusterName": offering.cluster,
        "poolName": pool.spec.name,
        "className": offering.of_class.name if offering.of_class else None,
        "instanceType": offering.instance_type,
        "zone": offering.zone,
        "capacityType": offering.capacity_type,
        "reservation": reservation and _reference_to(reservation),
        "openReservations": pool.cluster.spec.open_reservations,
        "fabric": pool.fabric,
        "labels": pool.spec.labels,
        "taints": [taint.dump() for taint in pool.spec.taints],
        "typeLabels": dict(offering.type_labels),
        "capacity": offering.capacity,
        "restricted": True if offering.namespaces is not None else None,
    }
    return {key: value for key, value in spec.items() if value is not None}


def _reference_to(reservation: CapacityReservation) -> Json:
    reference: Json = {"name": reservation.name, "id": reservation.spec.id}
    return reference | {"reclaimed": True} if is_reclaimed(reservation) else reference
