"""A plan as data for people and programs: what `earmark plan -o json` prints."""

import math
from collections import Counter
from collections.abc import Iterator

from earmark.api.base import Json
from earmark.planner.demand.deployments import unsupported
from earmark.planner.demand.replicas import Replica
from earmark.planner.forecast import Stranded, stranded
from earmark.planner.output.manifests import node_group
from earmark.planner.plan import Plan
from earmark.planner.refusals import plural
from earmark.planner.state.group import Group
from earmark.planner.supply.gpus import gpus_of_node, gpus_of_pod, reservation_facts
from earmark.planner.supply.machines import Fit
from earmark.planner.supply.reservations import Phase, phase_of


def report(plan: Plan) -> Json:
    ending = list(stranded(plan))
    return {
        "nodes": [node for group in plan.groups for node in _nodes(plan, group)],
        "replicas": [
            _replica(plan, each) for each in sorted(plan.replicas, key=lambda r: (r.namespace, r.deployment, r.index))
        ],
        "removed": [
            {"namespace": each.namespace, "deployment": each.deployment, "name": each.name, "reason": str(why)}
            for each, why in plan.removed.items()
        ],
        "pods": [
            {"namespace": pod.namespace, "name": pod.name, "cluster": cluster, "node": node}
            | {"gpus": gpus_of_pod(plan.snapshot.supply, pod.needs.shape)}
            for cluster, nominated in plan.nominated.items()
            for pod, node in sorted(nominated.items(), key=lambda each: each[0].key)
        ],
        "unplaced": [
            {"namespace": namespace, "name": name, "count": each.replicas, "reason": each.message}
            for (namespace, name), each in plan.unplaced.items()
        ]
        + [
            {"namespace": pod.namespace, "name": pod.name, "count": 1, "reason": reason, "kind": "Pod"}
            for unplaced in plan.unplaced_pods.values()
            for pod, reason in sorted(unplaced.items(), key=lambda each: each[0].key)
        ],
        "reservations": list(_reservations(plan, ending)),
        "warnings": list(dict.fromkeys(_warnings(plan, ending))),
        "addedHourlyCost": round(plan.added_hourly_cost, 6),
    }


def _nodes(plan: Plan, group: Group) -> Iterator[Json]:
    spec = node_group(group)["spec"]
    common = {
        "cluster": spec["clusterName"],
        "pool": spec["poolName"],
        "nodeGroup": group.name,
        "instanceType": spec.get("instanceType", ""),
        "zone": spec.get("zone", ""),
        "gpus": gpus_of_node(plan.snapshot.supply, group.cluster, spec.get("className"), spec.get("instanceType")),
    }
    for node in spec["nodes"]:
        yield {"name": node} | common | capacity_of(plan, group, node) | {"addedHourlyCost": plan.price(group, node)}


def capacity_of(plan: Plan, group: Group, node: str) -> Json:
    """By where its machine really sits, which need not be what its group asked for."""
    asked = group.offering.capacity_type if group.offering else group.stored and group.stored.spec.capacity_type
    if (place := group.sits_in(node)) is None:
        return {"capacityType": "spot" if asked == "spot" else "on-demand", "reservation": None}
    own = group.offering.reservation if group.offering and place == group.reservation_id else None
    named = own or next(iter(plan.snapshot.supply.aliases.get(place, ())), None)
    return {"capacityType": "reserved", "reservation": named.name if named else place}


def _replica(plan: Plan, replica: Replica) -> Json:
    deployment = plan.deployments.get((replica.namespace, replica.deployment))
    existed = deployment is None or any(each.name == replica.name for each in deployment.existing)
    return {
        "namespace": replica.namespace,
        "deployment": replica.deployment,
        "name": replica.name,
        "cluster": replica.cluster,
        "new": not existed,
        "pods": list(_pods(plan, replica)),
    }


def _pods(plan: Plan, replica: Replica) -> Iterator[Json]:
    for assignment, engine in zip(replica.assignments, replica.engines, strict=True):
        group = plan.state.groups.get(assignment.group or "")
        for node, pod in zip(assignment.nodes, engine.pods * engine.copies, strict=False):
            if group and isinstance(fit := group.machine.fit(pod), Fit):
                met = zip(pod.requests, fit.devices, strict=True)
                yield {"node": node, "gpus": sum(request.devices for request, device in met if device.is_gpu)}
            else:
                yield {"node": node, "gpus": gpus_of_pod(plan.snapshot.supply, pod)}


def _reservations(plan: Plan, ending: list[Stranded]) -> Iterator[Json]:
    supply = plan.snapshot.supply
    used = Counter(group.sits_in(node) for group in plan.groups for node in group.free)
    for name, each in supply.reservations.items():
        phase, refusal = phase_of(each, plan.now, plan.snapshot.settings.drain_lead, what_if=supply.what_if)
        slots = plan.state.ceilings[each.place] + max(0, used[each.place] - plan.state.reserved_nodes[each.place])
        unselected = None if each.place in supply.by_reservation else "no pool can use it"
        is_billed = (phase is Phase.OPEN or each.status.state == "Active") and slots < math.inf
        is_billed &= not (each.status.end_time and each.status.end_time <= plan.now)
        yield reservation_facts(supply, each, plan.snapshot.settings.drain_lead) | {
            "used": used[each.place],
            "slots": None if slots == math.inf else int(slots),
            "idle": max(0, int(slots) - used[each.place]) if is_billed else 0,
            "note": refusal.rule if refusal else unselected,
            "nowhereToGo": any(one.reservation == name for one in ending),
        }


def _warnings(plan: Plan, ending: list[Stranded]) -> Iterator[str]:
    supply = plan.snapshot.supply
    for pool in supply.pools.values():
        if pool.problem:
            yield f"pool {pool.name}: {pool.problem[0]}: {pool.problem[1]}"
        elif (short := pool.minimum - plan.state.pool_nodes[pool]) > 0:
            yield f"pool {pool.name} is {plural(short, 'node')} short of its minimum of {pool.minimum}"
        if pool.spec.capacity_block:
            yield f"pool {pool.name}: capacityBlock is an older spelling that still works; prefer reservationRef"
        for each in pool.offerings:
            if each.price is None and each.instance_type and (pool.spec.class_name or each.bit & plan.state.occupied):
                field = "spotPrice" if each.capacity_type == "spot" else "price"
                yield (
                    f"{each.instance_type} has no {each.capacity_type} price, so it ranks last and is left out of the"
                    f" added cost; set spec.{field} on an InstanceType of that name"
                )
    for name, reservation in supply.reservations.items():
        if plan.state.ceilings[reservation.place] == math.inf and reservation.status.state in (None, "Active"):
            yield (
                f"reservation {name} has no status.total or status.available: it is taken to be large enough for"
                " pools that are reserved only, and other pools do not use it"
            )
    for group in plan.groups:
        if group.lapsed and group.free:
            yield f"{group.lapsed}: {plural(len(group.free), 'node')} of {group.name} now cost the on-demand price"
        if group.backed_off:
            yield str(group.backed_off)
    yield from (f"{'/'.join(each.deployment)}: {each}" for each in ending)
    for name, outcome in sorted(supply.overlays.items()):
        if outcome.conflict or not outcome.types:
            yield f"NodeOverlay {name} " + (
                f"is dropped: Conflict: {outcome.conflict}" if outcome.types else "matches no instance type"
            )
    for deployment in plan.deployments.values():
        demand = deployment.demand
        if rollout := deployment.rollout:
            yield f"{demand.name}: {rollout[1]}"
        if demand.problem and demand.key not in plan.unplaced:
            yield f"{demand.name}: {demand.problem[1]}"
        if demand.source.spec.template.spec.placement.min_clusters > demand.replicas > 0:
            yield f"{demand.name}: minClusters is more than its {plural(demand.replicas, 'replica')}"
    not_built = Counter(filter(None, (unsupported(each.source.spec.template.spec) for each in plan.snapshot.demands)))
    for problem, count in sorted(not_built.items()):
        yield f"{plural(count, 'deployment')} can be planned but not yet run: {problem}"
    if plan.orphans:
        yield f"{plural(len(plan.orphans), 'replica')} without a readable ModelDeployment stay where they are"
