"""A plan's decisions as API objects."""

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.model_deployment import Engine, Member
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import Assignment, Replica
from earmark.planner.demand.shapes import pod_shape
from earmark.planner.plan import Plan
from earmark.planner.state.group import Group
from earmark.planner.supply.machines import Fit, Machine
from earmark.planner.supply.offerings import Offering
from earmark.planner.supply.reservations import is_reclaimed


def node_group(group: Group) -> Json:
    """A group whose offering is gone keeps the spec that it has, less the nodes that were emptied."""
    spec = _group_spec(group.offering) if group.offering else group.stored.spec.dump() if group.stored else {}
    stored = [node for node in group.stored.spec.nodes if node in group.free] if group.stored else []
    nodes = stored + sorted(group.free.keys() - stored, key=lambda name: (len(name), name))
    metadata = {"name": group.name, "labels": {labels.CLUSTER: spec["clusterName"], labels.POOL: spec["poolName"]}}
    spec |= {"size": len(nodes), "nodes": nodes}
    return {"apiVersion": NodeGroup.names.api_version, "kind": "NodeGroup", "metadata": metadata, "spec": spec}


def _group_spec(offering: Offering) -> Json:
    pool, reservation = offering.pool, offering.reservation
    spec = {
        "clusterName": offering.cluster,
        "poolName": pool.spec.name,
        "className": offering.of_class.name if offering.of_class else None,
        "instanceType": offering.instance_type,
        "zone": offering.zone,
        "capacityType": offering.capacity_type,
        "reservation": reservation and _pointer(reservation),
        "openReservations": pool.cluster.spec.open_reservations,
        "fabric": pool.fabric,
        "labels": pool.spec.labels,
        "taints": [each.dump() for each in pool.spec.taints],
        "typeLabels": offering.listed.spec.labels,
        "capacity": offering.capacity,
        "restricted": True if offering.namespaces is not None else None,
    }
    return {key: value for key, value in spec.items() if value is not None}


def _pointer(reservation: CapacityReservation) -> Json:
    return {"name": reservation.name, "id": reservation.spec.id} | (
        {"reclaimed": True} if is_reclaimed(reservation) else {}
    )


def replica_labels(plan: Plan, demand: Demand, replica: Replica) -> dict[str, str]:
    cluster = plan.snapshot.supply.clusters.get(replica.cluster)
    return (
        demand.source.spec.template.metadata.labels
        | (cluster.spec.placement.metadata.labels if cluster else {})
        | {
            labels.DEPLOYMENT: replica.deployment,
            labels.CLUSTER: replica.cluster,
            labels.REPLICA_INDEX: str(replica.index),
        }
    )


def model_replica(plan: Plan, replica: Replica) -> Json:
    """For a replica that the plan wrote."""
    demand = plan.written[replica].demand
    deployment, template = demand.source, demand.source.spec.template.spec
    metadata: Json = {
        "name": replica.name,
        "namespace": replica.namespace,
        "labels": replica_labels(plan, demand, replica),
        "annotations": {labels.REVISION: demand.revision},
    }
    if replica.move:
        metadata["annotations"] |= {labels.REPLACES: replica.move.replaces, labels.MOVE_REASON: replica.move.reason}
    if deployment.metadata.uid:
        metadata["ownerReferences"] = [deployment.as_owner()]
    tolerations = [each.dump() for each in template.tolerations]
    spec = template.model_dump(mode="json", exclude_none=True, include={"serving", "model_cache_ref"}) | {
        "clusterName": replica.cluster,
        "engines": [
            _engine(engine, assignment, plan.state.groups[assignment.group or ""].machine, tolerations)
            for engine, assignment in zip(template.engines, replica.assignments, strict=True)
        ],
    }
    return {"apiVersion": ModelReplica.names.api_version, "kind": "ModelReplica", "metadata": metadata, "spec": spec}


def _engine(engine: Engine, assignment: Assignment, machine: Machine, tolerations: list[Json]) -> Json:
    owners = [index for index, member in enumerate(engine.members) for _ in range(member.pod_count)] * engine.copies
    members = [
        member.model_dump(mode="json", exclude_none=True, exclude={"node_selector"})
        | {"nodePoolName": assignment.pool, "nodeGroupName": assignment.group, "tolerations": tolerations}
        | {"nodes": [node for node, owner in zip(assignment.nodes, owners, strict=True) if owner == index]}
        | _claims(member, machine)
        for index, member in enumerate(engine.members)
    ]
    return engine.model_dump(mode="json", exclude_none=True, exclude={"members"}) | {"members": members}


def _claims(member: Member, machine: Machine) -> Json:
    fit = machine.fit(pod_shape(member))
    assert isinstance(fit, Fit)
    requests = member.node_selector.devices if member.node_selector else []
    claims = [
        request.dump() | {"deviceClassName": device.device_class_name}
        for request, device in zip(requests, fit.devices, strict=True)
        if device.claim == "DRA"
    ]
    return {"deviceRequests": claims} if claims else {}
