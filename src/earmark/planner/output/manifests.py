"""A plan's decisions as API objects."""

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.model_deployment import Engine, Member
from earmark.api.model_replica import ModelReplica
from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import Assignment, Replica
from earmark.planner.demand.shapes import pod_shape
from earmark.planner.plan import Plan
from earmark.planner.state.group_manifest import node_group as node_group
from earmark.planner.supply.gpus import time_text
from earmark.planner.supply.machines import Fit, Machine


def replica_labels(plan: Plan, demand: Demand, replica: Replica) -> dict[str, str]:
    """Return the labels of a planned replica's ModelReplica."""
    cluster = plan.snapshot.supply.clusters.get(replica.cluster)
    of_cluster = cluster.spec.placement.metadata.labels if cluster else {}
    return demand.source.replica_labels(replica.cluster, of_cluster, replica.index)


def model_replica(plan: Plan, replica: Replica) -> Json:
    """Return the ModelReplica of a replica that the plan wrote."""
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
    if replica.moved_at:
        metadata["annotations"][labels.MOVED_AT] = ",".join(map(time_text, replica.moved_at))
    if replica.preemptible:
        metadata["annotations"][labels.PREEMPTIBLE] = "true"
    if replica.spare:
        metadata["annotations"][labels.SPARE] = "true"
    if deployment.metadata.uid:
        metadata["ownerReferences"] = [deployment.as_owner()]
    tolerations = [toleration.dump() for toleration in template.tolerations]
    spec = template.model_dump(mode="json", exclude_none=True, include={"serving", "model_cache_ref"}) | {
        "clusterName": replica.cluster,
        "engines": [
            _engine(engine, assignment, plan.state.groups[assignment.group or ""].machine, tolerations)
            for engine, assignment in zip(template.engines, replica.assignments, strict=True)
        ],
    }
    return {"apiVersion": ModelReplica.names.api_version, "kind": "ModelReplica", "metadata": metadata, "spec": spec}


def with_spare_mark(plan: Plan, replica: Replica, document: Json) -> Json:
    """Return a stored ModelReplica, annotated as a spare if and only if the plan keeps it as one."""
    if replica.spare == (replica in plan.spares) or replica in plan.orphans:
        return document
    annotations = dict(document["metadata"].get("annotations") or {})
    if replica.spare:
        del annotations[labels.SPARE]
    else:
        annotations[labels.SPARE] = "true"
    return document | {"metadata": document["metadata"] | {"annotations": annotations}}


def _engine(engine: Engine, assignment: Assignment, machine: Machine, tolerations: list[Json]) -> Json:
    member_of_pod = [index for index, member in enumerate(engine.members) for _ in range(member.pod_count)]
    pods = list(zip(assignment.nodes, member_of_pod * engine.copies, strict=True))
    members = [
        member.model_dump(mode="json", exclude_none=True, exclude={"node_selector"})
        | {"nodePoolName": assignment.pool, "nodeGroupName": assignment.group, "tolerations": tolerations}
        | {"nodes": [node for node, owner in pods if owner == index]}
        | _claims(member, machine)
        for index, member in enumerate(engine.members)
    ]
    return engine.model_dump(mode="json", exclude_none=True, exclude={"members"}) | {"members": members}


def _claims(member: Member, machine: Machine) -> Json:
    """Return a member's `deviceRequests`, each with the device class that meets it on this machine."""
    fit = machine.fit(pod_shape(member))
    assert isinstance(fit, Fit)
    requests = member.node_selector.devices if member.node_selector else []
    claims = [
        request.dump() | {"deviceClassName": device.device_class_name}
        for request, device in zip(requests, fit.devices, strict=True)
        if device.claim == "DRA"
    ]
    return {"deviceRequests": claims} if claims else {}
