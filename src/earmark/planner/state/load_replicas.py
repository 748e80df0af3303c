"""Puts the stored replicas on their nodes, and decides which of them may stay there."""

from itertools import chain
from operator import attrgetter, sub

from earmark.matching.taints import first_untolerated
from earmark.planner.demand.constraints import ENGINE_TOLERATIONS
from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import Assignment, Replica
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.refusals import Reason, Refusal
from earmark.planner.snapshot import Snapshot
from earmark.planner.state.deployments import Deployments, DeploymentState
from earmark.planner.state.disruption import MOVE_REASONS, Disruption
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.node import Node
from earmark.planner.supply import hard_rules
from earmark.planner.supply.calendar import Calendar, early_window
from earmark.planner.supply.machines import Amounts, Machine

_Needs = dict[tuple[Machine, int], Amounts]
"""What an engine's one pod takes of a machine, or nothing if it does not fit. The key has the engine's quick `id`."""


def load_replicas(
    snapshot: Snapshot, state: FleetState, moving: dict[Replica, Replica], calendar: Calendar | None = None
) -> tuple[Deployments, list[Replica]]:
    """Add the snapshot's replicas to a new state and start it.

    Returns the state of each deployment, and the orphans: replicas whose deployment is absent or cannot be read,
    which are left alone. `moving` holds the replacement of each replica that an earlier plan chose to move.
    With a `calendar`, a deployment that starts slowly also leaves the reservations that end within its own drain lead.
    """
    deployments = {demand.key: DeploymentState(demand) for demand in sorted(snapshot.demands, key=attrgetter("key"))}
    orphans = []
    for replica in snapshot.replicas:
        if deployment := deployments.get((replica.namespace, replica.deployment)):
            deployment.existing.append(replica)
        elif not replica.deleting:
            orphans.append(replica)
            _occupy(state, replica)
    settings, needs = snapshot.settings, _Needs()
    for deployment in deployments.values():
        if calendar and (lead := settings.lead_for(deployment.demand.start_time)) > settings.drain_lead:
            deployment.kept_off += ((calendar.reclaimed_within(lead) & state.open, early_window(lead)),)
        if deployment.existing:
            _classify(state, deployment, needs)
    overcommitted = {node for node in state.nodes() if min(node.free) < 0}
    state.start()
    for deployment in deployments.values():
        for replica in (*deployment.unassigned, *deployment.lost):
            state.remove_replica(replica)
        if overcommitted:
            _withdraw_unstarted(state, deployment, overcommitted)
    for old, new in sorted(moving.items(), key=lambda pair: pair[0].name):
        deployment = deployments.get(old.deployment_key)
        is_current = deployment and (old in deployment.staying or (_is_reclaimed(new) and old in deployment.outdated))
        if deployment and is_current and new in deployment.staying:
            _resume_move(state, deployment, old, new)
    for deployment in deployments.values():  # By now a replica that is moving counts once.
        if deployment.demand.min_clusters > 1:
            _spread_over_clusters(state, deployment)
    for deployment in deployments.values() if state.quotas else ():
        count_replacements(state, deployment)
    state.quota_rules.start()
    return deployments, sorted(orphans, key=attrgetter("key"))


def count_replacements(state: FleetState, deployment: DeploymentState) -> None:
    """Have the quotas count each of a deployment's replicas and its replacement once. Call it after every change."""
    if state.quotas and (deployment.leaving or deployment.outdated):
        replaced = set(deployment.replaced)
        for old in (*deployment.leaving, *deployment.outdated):
            state.usage.set_replaced(old, state.nodes_of([old]), old in replaced)


def is_movable(state: FleetState, replica: Replica) -> bool:
    """Return whether enough is known about a replica and its node groups to remove it."""
    groups = [state.groups.get(assignment.group or "") for assignment in replica.assignments]
    return replica.readable and all(group and not group.frozen for group in groups)


def _occupy(state: FleetState, replica: Replica) -> bool:
    """Put a replica on those of its nodes that exist, and return whether all of them do."""
    has_all_nodes = True
    for assignment, engine in zip(replica.assignments, replica.engines, strict=True):
        pods = state.pods_of(assignment, engine)
        has_all_nodes &= assignment.group in state.groups and len(pods) == len(assignment.nodes)
        for node, need in pods:
            node.free = tuple(map(sub, node.free, need))
            if replica not in node.replicas:
                node.replicas += (replica,)
    return has_all_nodes


def _occupy_if_plain(state: FleetState, replica: Replica, permitted: int, needs: _Needs) -> bool:
    """Do the same the short way, for nearly every replica of a large fleet: one pod, with no cause to move."""
    if len(replica.assignments) != 1 or len((assignment := replica.assignments[0]).nodes) != 1:
        return False
    group, engine = state.groups.get(assignment.group or ""), replica.engines[0]
    if not (group and (offering := group.offering) and permitted >> offering.position & 1):
        return False
    if (node := group.nodes.get(assignment.nodes[0])) is None or node.forced_out:
        return False
    if (need := needs.get(key := (group.machine, id(engine)))) is None:
        need = needs[key] = () if group.machine.misfit(engine) else group.machine.needs(engine)[0]
    if group.draining or group.lapsed or offering.pool.spec.taints or not need:
        return False
    node.free = tuple(map(sub, node.free, need))
    node.replicas += (replica,)
    return True


def _classify(state: FleetState, deployment: DeploymentState, needs: _Needs) -> None:
    """Put each of a deployment's replicas on its nodes, and in the collection that says what becomes of it."""
    demand = deployment.demand
    permitted = hard_rules.allowed(state.supply, demand.constraints, running=True)
    for offerings, _ in deployment.kept_off:
        permitted &= ~offerings
    deployment.existing.sort(key=attrgetter("index", "name"))
    for replica in deployment.existing:
        if replica.deleting:
            continue
        if replica.revision == demand.revision and _occupy_if_plain(state, replica, permitted, needs):
            deployment.staying.append(replica)
        elif not _occupy(state, replica):
            _classify_without_nodes(state, deployment, replica)
        elif not is_movable(state, replica):
            deployment.staying.append(replica)
        elif reason := _why_leave(state, deployment, replica, permitted):
            deployment.force_out(replica, reason)
        elif replica.revision not in (demand.revision, None) or _lacks_new_toleration(state, demand, replica):
            deployment.outdated.append(replica)
        else:
            deployment.staying.append(replica)


def _classify_without_nodes(state: FleetState, deployment: DeploymentState, replica: Replica) -> None:
    pools = (assignment.pool for assignment in replica.assignments)
    if not replica.readable or any(state.supply.is_unknown(replica.cluster, pool) for pool in pools):
        deployment.staying.append(replica)
    elif all(assignment.group in state.groups for assignment in replica.assignments):
        deployment.lost.append(replica)
    else:
        deployment.unassigned.append(replica)


def _why_leave(state: FleetState, deployment: DeploymentState, replica: Replica, permitted: int) -> Refusal | None:
    """Return why a replica cannot stay where it is, by the last of its engines that has a reason."""
    for assignment, engine in zip(replica.assignments[::-1], replica.engines[::-1], strict=True):
        if reason := _why_engine_leaves(state, deployment, replica, assignment, engine, permitted):
            return reason
    return None


def _why_engine_leaves(
    state: FleetState,
    deployment: DeploymentState,
    replica: Replica,
    assignment: Assignment,
    engine: EngineShape,
    permitted: int,
) -> Refusal | None:
    group, constraints = state.groups[assignment.group or ""], deployment.demand.constraints
    if group.draining or not group.offering:
        return group.draining
    if not permitted & group.offering.bit:
        refusals = chain(hard_rules.refusals(state.supply, constraints, running=True), deployment.kept_off)
        return next(refusal for mask, refusal in refusals if mask & group.offering.bit)
    if group.lapsed and (constraints.reservation or constraints.capacity == "RequireReserved"):
        return group.lapsed
    if forced_out := next(filter(None, (group.nodes[name].forced_out for name in assignment.nodes)), None):
        return forced_out
    return None if replica.started or replica.ready else group.machine.misfit(engine)


def _lacks_new_toleration(state: FleetState, demand: Demand, replica: Replica) -> bool:
    """Return whether its pool has a taint that its deployment tolerates, but that its own pods would not."""
    for assignment in replica.assignments:
        offering = state.groups[assignment.group or ""].offering
        taints = offering.pool.spec.taints if offering else []
        is_tolerated = not first_untolerated(taints, demand.constraints.pod_tolerations)
        if is_tolerated and first_untolerated(taints, (*replica.tolerations, *ENGINE_TOLERATIONS)):
            return True
    return False


def _spread_over_clusters(state: FleetState, deployment: DeploymentState) -> None:
    """Force out as many replicas that share a cluster as it takes to reach `minClusters`."""
    demand, clusters = deployment.demand, deployment.clusters
    if len(clusters) >= demand.min_clusters:
        return
    excess = clusters.total() - len(clusters) - (demand.replicas - demand.min_clusters)
    for replicas in (deployment.outdated, deployment.staying):
        for replica in reversed(replicas.copy()):
            if excess > 0 and clusters[replica.cluster] > 1 and is_movable(state, replica):
                excess -= 1
                clusters[replica.cluster] -= 1
                replicas.remove(replica)
                deployment.force_out(replica, Refusal(Reason.TOO_FEW_CLUSTERS, f"minClusters is {demand.min_clusters}"))


def _withdraw(state: FleetState, deployment: DeploymentState, replica: Replica) -> None:
    deployment.staying.remove(replica)
    deployment.lost.append(replica)
    state.remove_replica(replica)


def _withdraw_unstarted(state: FleetState, deployment: DeploymentState, overcommitted: set[Node]) -> None:
    """Withdraw replicas that have not started from nodes whose room another pod has taken meanwhile."""
    for replica in reversed(deployment.staying.copy()):
        is_withdrawable = not (replica.started or replica.ready) and is_movable(state, replica)
        if is_withdrawable and any(node in overcommitted and min(node.free) < 0 for node in state.nodes_of([replica])):
            _withdraw(state, deployment, replica)


def _is_reclaimed(new: Replica) -> bool:
    return new.move is not None and new.move.reason == "Reclaimed"


def _resume_move(state: FleetState, deployment: DeploymentState, old: Replica, new: Replica) -> None:
    """Go on with a move that an earlier plan began, unless a do-not-disrupt annotation has since called it off.

    One on an ordinary pod does so too, if the move was to save money and would now empty no node.
    """
    assert new.move
    is_marked = (old.do_not_disrupt or deployment.demand.do_not_disrupt) and not _is_reclaimed(new)
    rented = [node for node in state.nodes_of([old]) if node.is_rented]
    is_pointless = bool(rented) and all(any(pod.do_not_disrupt for pod in node.pods) for node in rented)
    if (is_marked or (is_pointless and new.move.reason == "Cheaper")) and is_movable(state, new):
        _withdraw(state, deployment, new)
    else:
        disruption = Disruption(MOVE_REASONS[new.move.reason], forced=False, replicas=[old], started=new.created)
        disruption.replacements[old], disruption.destinations[old] = new, new.cluster
        deployment.begin_move(old, disruption)
