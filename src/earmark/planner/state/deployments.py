"""What is already running: charged to the ledger, and sorted into what stays and what must go."""

from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter, sub

from earmark.matching.taints import first_untolerated
from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import Replica
from earmark.planner.refusals import Refusal, counted, plural
from earmark.planner.snapshot import Snapshot
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply import hard_rules

_BY_CHOICE = {
    "Cheaper": Refusal("cheaper elsewhere"),
    "MakingRoom": Refusal("making room for work that waits or is dearer"),
    "NoSpareCapacity": Refusal("being replaced"),
}


@dataclass(eq=False, slots=True)
class DeploymentState:
    """One deployment's replicas."""

    demand: Demand
    existing: list[Replica] = field(default_factory=list)
    """As the plan found them, even those being deleted. Their names are taken."""
    staying: list[Replica] = field(default_factory=list)
    outdated: list[Replica] = field(default_factory=list)
    """Made from an older template."""
    leaving: dict[Replica, Refusal] = field(default_factory=dict)
    unseated: list[Replica] = field(default_factory=list)
    """On a pool but on no node that is known: written by Modelplane, or given to `plan` without their NodeGroups."""
    lost: list[Replica] = field(default_factory=list)
    """Their node was withdrawn, or taken by another pod, before they started."""
    replacements: dict[Replica, Replica] = field(default_factory=dict)
    """Of the leaving replicas that move by choice."""

    @property
    def kept(self) -> list[Replica]:
        return [*self.staying, *self.outdated, *self.leaving]

    @property
    def missing(self) -> int:
        return self.demand.replicas - len(self.staying) - len(self.outdated)

    @property
    def is_settled(self) -> bool:
        return not (self.missing or self.outdated or self.leaving or self.unseated or self.lost)

    @property
    def rollout(self) -> tuple[str, str] | None:
        """A condition's reason and message, while replicas are being replaced."""
        if any(each.move and each.move.reason == "NoSpareCapacity" and not each.ready for each in self.staying):
            left = plural(len(self.leaving) + len(self.outdated), "more replica")
            how = "so replicas are replaced one at a time, each stopped before its replacement starts"
            return "ReplacingInPlace", f"There is no spare capacity, {how}; {left} to go."
        if self.leaving:
            why = counted((each, 1) for each in self.leaving.values())
            return "Moving", f"{plural(len(self.leaving), 'replica')} will move once a replacement serves: {why}."
        if self.outdated:
            old = plural(len(self.outdated), "replica")
            return "RollingOut", f"{old} of an older template will be replaced as room allows."
        return None

    def begin_move(self, old: Replica, new: Replica) -> None:
        assert new.move
        self.staying.remove(old)
        self.replacements[old], self.leaving[old] = new, _BY_CHOICE[new.move.reason]

    @property
    def clusters(self) -> Counter[str]:
        return Counter(each.cluster for each in (*self.staying, *self.outdated))


def load_replicas(
    snapshot: Snapshot, state: FleetState, moving: dict[Replica, Replica]
) -> tuple[list[DeploymentState], list[Replica]]:
    """Also returns the replicas whose deployment is absent or unreadable, which are left alone."""
    deployments = {each.key: DeploymentState(each) for each in sorted(snapshot.demands, key=lambda each: each.key)}
    orphans = []
    for replica in snapshot.replicas:
        if deployment := deployments.get((replica.namespace, replica.deployment)):
            deployment.existing.append(replica)
        elif not replica.deleting:
            orphans.append(replica)
            _charge(state, replica)
    for deployment in deployments.values():
        if deployment.existing:
            _sort_out(state, deployment)
    overcommitted = {
        node for group in state.groups.values() if min(map(min, set(group.free.values())), default=0) < 0
        for node, free in group.free.items() if min(free) < 0
    }  # fmt: skip
    state.start()
    for deployment in deployments.values():
        for replica in (*deployment.unseated, *deployment.lost):
            release(state, replica)
        if overcommitted:
            _give_way(state, deployment, overcommitted)
    for old, new in sorted(moving.items(), key=lambda pair: pair[0].name):
        deployment = deployments.get((old.namespace, old.deployment))
        if deployment and old in deployment.staying and new in deployment.staying:
            if (old.do_not_disrupt or deployment.demand.do_not_disrupt) and is_movable(state, new):  # Called off.
                deployment.staying.remove(new)
                deployment.lost.append(new)
                release(state, new)
            else:
                deployment.begin_move(old, new)
    return list(deployments.values()), sorted(orphans, key=lambda each: (each.namespace, each.name))


def release(state: FleetState, replica: Replica) -> None:
    for assignment, engine in zip(replica.assignments, replica.engines, strict=True):
        state.release(assignment, engine)


def _charge_if_plain(state: FleetState, replica: Replica, permitted: int) -> bool:
    """The short way for nearly every replica of a large fleet: one pod, on a node that gives it no cause to move."""
    if len(replica.assignments) != 1 or len((assignment := replica.assignments[0]).nodes) != 1:
        return False
    group, node, engine = state.groups.get(assignment.group or ""), assignment.nodes[0], replica.engines[0]
    if not (group and (offering := group.offering) and permitted & offering.bit and node in group.free):
        return False
    if group.draining or group.lapsed or group.doors or offering.pool.spec.taints or group.machine.misfit(engine):
        return False
    group.free[node] = tuple(map(sub, group.free[node], group.machine.needs(engine)[0]))
    return True


def _charge(state: FleetState, replica: Replica) -> bool:
    """Returns whether all of its nodes exist."""
    whole = True
    for assignment, engine in zip(replica.assignments, replica.engines, strict=True):
        if (group := state.groups.get(assignment.group or "")) is None:
            whole = False
            continue
        free = group.free
        for node, need in zip(assignment.nodes, group.machine.needs(engine) * engine.copies, strict=False):
            if node in free:
                free[node] = tuple(map(sub, free[node], need))
            else:
                whole = False
    return whole


def _sort_out(state: FleetState, deployment: DeploymentState) -> None:
    supply, demand = state.supply, deployment.demand
    permitted = hard_rules.allowed(supply, demand.policy, running=True)
    deployment.existing.sort(key=attrgetter("index", "name"))
    for replica in deployment.existing:
        if replica.deleting:
            continue
        if replica.revision == demand.revision and _charge_if_plain(state, replica, permitted):
            deployment.staying.append(replica)
            continue
        if not _charge(state, replica):
            if not replica.readable or any(
                supply.is_unknown(replica.cluster, each.pool) for each in replica.assignments
            ):
                deployment.staying.append(replica)
            elif all(each.group in state.groups for each in replica.assignments):
                deployment.lost.append(replica)
            else:
                deployment.unseated.append(replica)
            continue
        refusal, outdated = None, replica.revision not in (demand.revision, None)
        for assignment, engine in zip(replica.assignments, replica.engines, strict=True):
            group = state.groups[assignment.group or ""]
            if group.frozen or not replica.readable:
                refusal, outdated = None, False
                break
            if group.draining or not (offering := group.offering):
                refusal = group.draining
            elif not permitted & offering.bit:
                refused = hard_rules.refusals(supply, demand.policy, running=True)
                refusal = next(why for mask, why in refused if mask & offering.bit)
            elif group.lapsed and (demand.policy.reservation or demand.policy.capacity == "RequireReserved"):
                refusal = group.lapsed
            elif group.doors.keys() & assignment.nodes:
                refusal = Refusal("pool over its maximum", f"{offering.pool.name} may have {offering.pool.maximum}")
            elif not replica.started and not replica.ready and (misfit := group.machine.misfit(engine)):
                refusal = misfit
            elif taints := offering.pool.spec.taints:
                tolerated = not first_untolerated(taints, demand.policy.tolerations)
                outdated |= tolerated and bool(first_untolerated(taints, replica.tolerations))
        if refusal:
            deployment.leaving[replica] = refusal
        else:
            (deployment.outdated if outdated else deployment.staying).append(replica)
    if demand.min_clusters > 1:
        _unbunch(state, deployment)


def _unbunch(state: FleetState, deployment: DeploymentState) -> None:
    demand, clusters = deployment.demand, deployment.clusters
    if len(clusters) >= demand.min_clusters:
        return
    excess = clusters.total() - len(clusters) - (demand.replicas - demand.min_clusters)
    for members in (deployment.outdated, deployment.staying):
        for replica in reversed(members.copy()):
            if excess > 0 and clusters[replica.cluster] > 1 and is_movable(state, replica):
                excess -= 1
                clusters[replica.cluster] -= 1
                members.remove(replica)
                deployment.leaving[replica] = Refusal("too few clusters", f"minClusters is {demand.min_clusters}")


def is_movable(state: FleetState, replica: Replica) -> bool:
    groups = [state.groups.get(assignment.group or "") for assignment in replica.assignments]
    return replica.readable and all(group and not group.frozen for group in groups)


def _give_way(state: FleetState, deployment: DeploymentState, overcommitted: set[str]) -> None:
    for replica in reversed(deployment.staying.copy()):
        if not replica.started and is_movable(state, replica):
            nodes = [
                (assignment.group or "", node)
                for assignment in replica.assignments
                for node in assignment.nodes
                if node in overcommitted
            ]
            if any(min(state.groups[group].free.get(node, (0,))) < 0 for group, node in nodes):
                deployment.staying.remove(replica)
                deployment.lost.append(replica)
                release(state, replica)
