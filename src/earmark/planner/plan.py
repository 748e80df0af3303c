"""The whole decision, step by step."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from earmark.planner.demand.cluster_pods import ClusterPods, Pod
from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.candidates import Candidates
from earmark.planner.disruption.consolidation import Consolidation
from earmark.planner.disruption.rollout import Rollout
from earmark.planner.refusals import Refusal
from earmark.planner.scheduling.pods.scheduler import PodScheduler, groups_by_cluster
from earmark.planner.scheduling.replicas.placing import place
from earmark.planner.scheduling.replicas.unplaced import why_unplaced
from earmark.planner.snapshot import Snapshot
from earmark.planner.state.build import build_state
from earmark.planner.state.deployments import DeploymentState, load_replicas
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.group import Group, NodePhase
from earmark.planner.state.lodging import Lodging
from earmark.planner.state.moves import emptied_by, has_made_room, nodes_of, under_way

_SAVING_ROUNDS = 50


@dataclass(frozen=True)
class Unplaced:
    replicas: int
    reason: str
    message: str


@dataclass(frozen=True)
class Plan:
    snapshot: Snapshot
    now: datetime
    state: FleetState
    groups: list[Group]
    """Every node group that should exist."""
    deployments: dict[tuple[str, str], DeploymentState]
    orphans: list[Replica]
    """Left alone, because their deployment is absent or cannot be read."""
    written: dict[Replica, DeploymentState]
    removed: dict[Replica, Refusal]
    unplaced: dict[tuple[str, str], Unplaced]
    nominated: dict[str, dict[Pod, str]]
    """By cluster: the node for each ordinary pod that waits, or whose own node is going."""
    unplaced_pods: dict[str, dict[Pod, str]]

    @property
    def replicas(self) -> list[Replica]:
        return [replica for each in self.deployments.values() for replica in each.kept] + self.orphans

    @property
    def added_hourly_cost(self) -> float:
        return sum(self.price(group, node) or 0 for group in self.groups for node in group.free)

    def price(self, group: Group, node: str) -> float | None:
        """By where its machine really sits."""
        if group.sits_in(node):
            return 0.0
        if group.offering and not group.offering.reservation:
            return group.offering.price
        assert group.stored
        spec = group.stored.spec
        return self.snapshot.supply.price(group.cluster, spec.instance_type, spec.rented_as)


def plan(
    fleet: Snapshot, now: datetime, *, save: bool = True, between_steps: Callable[[], None] = lambda: None
) -> Plan:
    """Looking for moves that save money reads every node, so the controller does not ask for it on every change.

    `between_steps` may raise, to give up a plan that is no longer wanted.
    """
    snapshot = fleet
    moving = under_way(snapshot.replicas)
    emptying = emptied_by(moving, snapshot.replicas)
    state = build_state(snapshot, now, emptying)
    housings = _housings(snapshot, state, now)
    between_steps()
    deployments, orphans = load_replicas(snapshot, state, moving)
    between_steps()
    for housing in housings:
        housing.seat_on_running_nodes()
    if emptying:
        _shut_emptying(state, emptying & nodes_of(old for each in deployments for old in each.replacements))
    unsettled = [each for each in deployments if not each.is_settled]
    rollout = Rollout(state, snapshot.settings)
    state.remove_idle_nodes()
    for deployment in unsettled:
        rollout.reseat(deployment)
        rollout.retire(deployment)
    for _ in range(_SAVING_ROUNDS):
        while _advance(state, rollout, unsettled):
            unsettled = [each for each in unsettled if not each.is_settled]
        # Room that has just been made cannot wait to be filled, or its node would be given up as idle.
        if not (snapshot.settings.budget and (save or has_made_room(moving, rollout.removed))):
            break
        lodged = {node for each in housings for node in (*each.lodging.on, *each.lodging.unseen)}
        candidates = Candidates(state, deployments, orphans, lodged, snapshot.settings, now)
        savings = Consolidation(state, rollout, candidates, snapshot.settings, now, between_steps)
        if not (savings.run() if save else savings.fill()) or not snapshot.supply.what_if:
            break
    for housing in housings:
        housing.finish(save=save)
    state.keep_minimums()
    return Plan(
        snapshot,
        now,
        state,
        _groups_to_keep(state, now),
        {each.demand.key: each for each in deployments},
        orphans,
        rollout.written,
        rollout.removed,
        _unplaced(state, unsettled),
        {each.lodging.cluster: dict(each.lodging.nominations()) for each in housings},
        {each.lodging.cluster: each.unplaced for each in housings},
    )


def _housings(snapshot: Snapshot, state: FleetState, now: datetime) -> list[PodScheduler]:
    """For the clusters that have ordinary pods."""
    names = {name for name, each in snapshot.cluster_pods.items() if each.pods}
    names |= {each.spec.cluster_name for each in snapshot.groups if any(node.has_pods for node in each.status.nodes)}
    groups = groups_by_cluster(state.groups.values()) if names else {}
    lodgings = (
        Lodging(state, each, groups.get(each, []), snapshot.cluster_pods.get(each, ClusterPods()), now)
        for each in sorted(names)
    )
    return [PodScheduler(each, snapshot.settings, now) for each in lodgings]


def _shut_emptying(state: FleetState, nodes: set[str]) -> None:
    """A new pod on one of them would undo the saving."""
    for group in state.groups.values():
        for node in sorted(nodes & group.free.keys()):
            if group.is_rented(node):
                state.set_door(group, node, NodePhase.LEAVING)


def _advance(state: FleetState, rollout: Rollout, unsettled: list[DeploymentState]) -> bool:
    """One round. What it frees may let another round do more."""
    state.remove_idle_nodes()
    state.keep_minimums(reserved_only=True)
    all_pending = {pending: each for each in unsettled if (pending := rollout.pending(each))}
    placed = place(state, list(all_pending))
    for each in sorted(placed, key=lambda each: state.groups[each.assignments[0].group or ""].reservation_id is None):
        rollout.add(all_pending[each.pending], each.cluster, each.assignments)
    changed = bool(placed)
    for deployment in unsettled:
        if deployment.leaving or deployment.outdated:
            changed |= rollout.retire(deployment)
            while rollout.roll(deployment):
                rollout.retire(deployment)
                changed = True
    return changed


def _groups_to_keep(state: FleetState, now: datetime) -> list[Group]:
    """An empty group stays while the quota allows, because a cloud takes minutes to make one."""
    kept = []
    spare = {name: 0 if each.deleting else state.spare_groups(name) for name, each in state.supply.clusters.items()}
    for _, group in sorted(state.groups.items()):
        if group.free or group.frozen or group.backed_off or (group.stored and group.stored.unadvertised(now)):
            kept.append(group)
        elif group.stored and not (group.draining or group.lapsed) and spare[group.cluster] > 0:
            spare[group.cluster] -= 1
            kept.append(group)
    return kept


def _unplaced(state: FleetState, deployments: list[DeploymentState]) -> dict[tuple[str, str], Unplaced]:
    unplaced: dict[tuple[str, str], Unplaced] = {}
    known: dict[object, Unplaced] = {}
    for deployment in deployments:
        demand, clusters = deployment.demand, deployment.clusters
        if (missing := deployment.missing) <= 0:
            continue
        spread = (demand.key,) if demand.min_clusters > 1 else ()
        if (key := (demand.policy, demand.engines, demand.problem, missing, spread)) not in known:
            known[key] = Unplaced(missing, *why_unplaced(state, demand, clusters, missing))
        unplaced[demand.key] = known[key]
    return unplaced
