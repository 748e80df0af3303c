"""Why something is where it is, or is not."""

from collections import Counter
from collections.abc import Iterator

from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import Replica
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.disruption.candidates import why_held
from earmark.planner.output.manifests import node_group
from earmark.planner.output.report import capacity_of
from earmark.planner.plan import Plan
from earmark.planner.refusals import Refusal, counted, plural
from earmark.planner.scheduling.replicas.unplaced import refusals
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.supply.pools import selector_terms
from earmark.planner.supply.reservations import is_selected, mismatch, phase_of

_HAS_ROOM = Refusal(
    "has room now", "a replica moves once it has settled, if that empties a node and saves at least the minimum"
)
_NO_SAVING = Refusal("has room now", "but the replica adds no cost where it is")


def explain_deployment(plan: Plan, deployment: DeploymentState, only: Replica | None = None) -> Json:
    demand, unplaced = deployment.demand, plan.unplaced.get(deployment.demand.key)
    replicas = [only] if only else sorted(deployment.kept, key=lambda each: each.index)
    reserved = sum(_is_reserved(plan, each) for each in deployment.kept)
    summary = f"{len(deployment.kept)} of {demand.replicas} replicas are placed, {reserved} on reserved capacity."
    known: dict[object, list[Json]] = {}
    return {
        "summary": summary,
        "replicas": [_replica(plan, deployment, each, known) for each in replicas],
        "unplaced": None if only or not unplaced else {"count": unplaced.replicas, "reason": unplaced.message},
    }


def _is_reserved(plan: Plan, replica: Replica) -> bool:
    groups = (plan.state.groups.get(assignment.group or "") for assignment in replica.assignments)
    return bool(replica.assignments) and all(group and group.reservation_id for group in groups)


def _replica(plan: Plan, deployment: DeploymentState, replica: Replica, known: dict[object, list[Json]]) -> Json:
    places, passed_over = [], []
    for index, assignment in enumerate(replica.assignments):
        if (group := plan.state.groups.get(assignment.group or "")) is None:
            continue
        spec = node_group(group)["spec"]
        place = {"pool": spec["poolName"], "instanceType": spec.get("instanceType", "")}
        place |= capacity_of(plan, group, next(iter(assignment.nodes), "")) | {
            "nodes": list(dict.fromkeys(assignment.nodes))
        }
        places.append(place)
        if not place["reservation"] and index < len(deployment.demand.engines):
            pool = group.offering.pool if group.offering else None
            paid_for = pool is not None and plan.state.pool_nodes[pool] <= pool.minimum and not group.lapsed
            held = why_held(deployment, replica)
            if (key := (index, replica.cluster, paid_for, held)) not in known:
                has_room = Refusal("has room now", f"but {held}") if held else _NO_SAVING if paid_for else _HAS_ROOM
                known[key] = list(_passed_over(plan, deployment, replica, deployment.demand.engines[index], has_room))
            passed_over += [each for each in known[key] if each not in passed_over]
    moving = deployment.leaving.get(replica)
    return {
        "name": replica.name,
        "cluster": replica.cluster,
        "engines": places,
        "mustMove": str(moving) if moving else None,
        "notOn": passed_over,
    }


def _passed_over(
    plan: Plan, deployment: DeploymentState, replica: Replica, engine: EngineShape, has_room: Refusal
) -> Iterator[Json]:
    """Each reservation of a machine that could hold the engine, or of one that nothing describes."""
    others = deployment.clusters - Counter([replica.cluster])
    for name, reservation in plan.snapshot.supply.reservations.items():
        if _could_hold(plan, reservation, engine):
            refusal = _why_not_on(plan, reservation, deployment.demand, engine, others)
            apart = refusal is None and len(replica.assignments) > 1
            yield {
                "reservation": name,
                "reason": "has room for this engine alone" if apart else str(refusal or has_room),
            }


def _could_hold(plan: Plan, reservation: CapacityReservation, engine: EngineShape) -> bool:
    pools, wanted = plan.snapshot.supply.pools.values(), reservation.status.instance_type or ""
    machines = {each.machine for pool in pools for each in pool.offerings if each.instance_type == wanted}
    return not machines or not all(each.misfit(engine) for each in machines)


def _why_not_on(
    plan: Plan, reservation: CapacityReservation, demand: Demand, engine: EngineShape, clusters: dict[str, int]
) -> Refusal | None:
    if not (mask := plan.snapshot.supply.by_reservation.get(reservation.place, 0)):
        return _why_not_offered(plan, reservation)
    refused = list(refusals(plan.state, demand, engine, clusters, mask))
    # Where pools differ, the one that got furthest through the rules is the most telling.
    return refused[-1][1] if sum(each for each, _ in refused) == mask else None


def _why_not_offered(plan: Plan, reservation: CapacityReservation) -> Refusal:
    supply, found = plan.snapshot.supply, None
    for pool in supply.pools.values():
        if any(is_selected(reservation, term) for term in selector_terms(pool.cluster, pool.spec)):
            source = pool.cluster.spec.cluster
            problem = mismatch(reservation, source.source, source.region, pool.spec.zones, pool.instance_type)
            refusal = (
                Refusal("does not match the pool", f"{pool.name}: {problem}")
                if problem and pool.instance_type
                else pool.refusal
            )
            found = refusal if not found or pool.instance_type == reservation.status.instance_type else found
    _, inactive = phase_of(reservation, plan.now, plan.snapshot.settings.drain_lead, what_if=supply.what_if)
    unselected = Refusal(
        "no pool selects it", "add reserved to a pool's capacityTypes, and name it in reservationSelectorTerms"
    )
    return found or inactive or unselected


def explain_reservation(plan: Plan, reservation: CapacityReservation) -> Json:
    """Who is on it, and what keeps rented or waiting work off it."""
    state, identity = plan.state, reservation.place
    total = reservation.status.total
    summary = f"The plan holds {state.reserved_nodes[identity]} of its {'unknown' if total is None else total} nodes."
    kept_off: list[tuple[Refusal, int]] = []
    users = []
    for deployment in plan.deployments.values():
        demand = deployment.demand
        on_it = [
            r
            for r in deployment.kept
            if any(g and g.reservation_id == identity for g in (state.groups.get(s.group or "") for s in r.assignments))
        ]
        if on_it:
            users.append(f"{demand.name}: {plural(len(on_it), 'replica')}")
        if elsewhere := sum(not _is_reserved(plan, each) for each in deployment.kept) + max(0, deployment.missing):
            kept_off.append(
                (_why_not_on(plan, reservation, demand, demand.engines[0], deployment.clusters) or _HAS_ROOM, elsewhere)
            )
    if identity not in plan.snapshot.supply.by_reservation:
        summary += f" It is not offered: {_why_not_offered(plan, reservation)}."
    elif kept_off:
        summary += f" Replicas that are rented or waiting are kept off it by: {counted(kept_off)}."
    return {"summary": summary, "details": users}


def explain_cluster(plan: Plan, cluster: InferenceCluster) -> Json:
    state, details = plan.state, []
    for pool in (each for each in plan.snapshot.supply.pools.values() if each.cluster is cluster):
        details.append(f"pool {pool.spec.name} may have {pool.minimum} to {pool.maximum} nodes")
        if pool.problem:
            details[-1] += f": {pool.problem[1]}"
        if pool.spec.requirements:
            details[-1] += f", of {plural(len({each.instance_type for each in pool.offerings}), 'instance type')}"
        for each in (o for o in pool.offerings if pool.spec.class_name or o.reservation or o.bit & state.occupied):
            closed = next((refusal for mask, refusal in state.closures() if mask & each.bit), None)
            limit = closed or (state.why_no_room(each, 1) if not state.headroom(each) else None)
            what = " ".join(
                filter(
                    None,
                    (
                        each.instance_type,
                        each.capacity_type,
                        each.reservation.name if each.reservation else "",
                        each.zone,
                    ),
                )
            )
            room = str(limit) if limit else f"room for {state.headroom(each)} more"
            details.append(f"pool {pool.spec.name}, {what}: {plural(len(state.group(each).free), 'node')}; {room}")
    replicas = sum(each.cluster == cluster.name for each in plan.replicas)
    return {"summary": f"The plan puts {plural(replicas, 'replica')} on it.", "details": details}
