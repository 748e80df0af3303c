"""Which replicas come and go, and when. One that must move goes only once its replacement serves."""

import dataclasses
import itertools
from collections import Counter

from earmark.api import labels
from earmark.planner.demand.replicas import Assignment, Move, MoveReason, Replica
from earmark.planner.refusals import Refusal
from earmark.planner.scheduling.replicas.attempt import PendingReplicas, Placed, barred
from earmark.planner.scheduling.replicas.greedy import assign_best
from earmark.planner.settings import Settings
from earmark.planner.state.deployments import DeploymentState, is_movable, release
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply import hard_rules


class Rollout:
    def __init__(self, state: FleetState, settings: Settings) -> None:
        self._state, self._supply, self._settings = state, state.supply, settings
        self.written: dict[Replica, DeploymentState] = {}
        """New replicas, and those given nodes."""
        self.removed: dict[Replica, Refusal] = {}
        self._next_index: dict[DeploymentState, int] = {}
        self._taken: dict[DeploymentState, set[int | str]] = {}

    def masks(self, deployment: DeploymentState, *, running: bool = False) -> tuple[int, ...]:
        demand = deployment.demand
        return tuple(
            hard_rules.allowed(self._supply, demand.policy, engine, running=running) & self._state.open
            for engine in demand.engines
        )

    def pending(self, deployment: DeploymentState) -> PendingReplicas | None:
        if deployment.missing <= 0 or deployment.demand.problem:
            return None
        return PendingReplicas(deployment.demand, deployment.missing, self.masks(deployment), deployment.clusters)

    def add(self, deployment: DeploymentState, cluster: str, assignments: tuple[Assignment, ...]) -> Replica:
        demand = deployment.demand
        if deployment not in self._taken:
            self._taken[deployment] = {mark for each in deployment.existing for mark in (each.index, each.name)}
            self._taken[deployment] |= {each.move.replaces for each in deployment.existing if each.move}
        for index in itertools.count(self._next_index.get(deployment, 0)):
            name = labels.replica_name(demand.key[1], cluster, index)
            if index not in self._taken[deployment] and name not in self._taken[deployment]:
                break
        self._next_index[deployment] = index + 1
        self._taken[deployment].add(name)
        replica = Replica(
            *demand.key, name, index, cluster, demand.revision, demand.engines, assignments, demand.policy.tolerations
        )
        deployment.staying.append(replica)
        self.written[replica] = deployment
        return replica

    def replace(self, deployment: DeploymentState, old: Replica, placed: Placed, reason: MoveReason) -> Replica:
        """Begins a move by choice. In a what-if it also ends it, and the caller releases the old seats."""
        new = self.add(deployment, placed.cluster, placed.assignments)
        new.move = Move(old.name, reason)
        deployment.begin_move(old, new)
        if self._supply.what_if:
            new.move = None
            self._remove(deployment, old)
        return new

    def _remove(self, deployment: DeploymentState, replica: Replica) -> None:
        why = deployment.leaving.pop(
            replica, Refusal("older template" if replica in deployment.outdated else "scaled down")
        )
        for members in (deployment.staying, deployment.outdated):
            if replica in members:
                members.remove(replica)
        deployment.replacements.pop(replica, None)
        if self.written.pop(replica, None) is None or replica.name in {each.name for each in deployment.existing}:
            self.removed[replica] = why

    def _is_ready(self, replica: Replica) -> bool:
        return replica.ready or self._supply.what_if

    def reseat(self, deployment: DeploymentState) -> None:
        """Give nodes to replicas that have none, where they are. One that cannot stay there is placed afresh."""
        self.removed |= dict.fromkeys(deployment.lost, Refusal("withdrawn before it served"))
        demand = deployment.demand
        for replica in deployment.unseated:
            if demand.problem:
                deployment.staying.append(dataclasses.replace(replica, assignments=(), engines=()))
                continue
            found = None
            if replica.revision in (demand.revision, None) and len(replica.assignments) == len(demand.engines):
                pools = [
                    self._supply.pools.get((replica.cluster, assignment.pool)) for assignment in replica.assignments
                ]
                in_pool = [self._supply.by_pool.get(pool, 0) if pool else 0 for pool in pools]
                masks = [a & b for a, b in zip(in_pool, self.masks(deployment, running=True), strict=True)]
                groups = {assignment.group for assignment in replica.assignments}
                same = sum(each.bit for each in self._supply.among(sum(set(in_pool))) if each.group_name in groups)
                found = assign_best(self._state, demand.engines, [mask & same for mask in masks], {})
                found = found or assign_best(self._state, demand.engines, masks, {})
            if found:
                seated = dataclasses.replace(
                    replica, revision=demand.revision, engines=demand.engines, assignments=found[2]
                )
                deployment.staying.append(seated)
                self.written[seated] = deployment
            else:
                self.removed[replica] = Refusal("no room on its pool")
        deployment.unseated, deployment.lost = [], []

    def retire(self, deployment: DeploymentState) -> bool:
        """Remove what the deployment no longer needs. Returns whether anything went."""
        before = len(deployment.kept)
        for choose in (self._least_needed, self._first_to_go):
            while victim := choose(deployment):
                if self._is_ready(victim) and self._serving(deployment) <= deployment.demand.replicas:
                    break
                self._remove(deployment, victim)
                release(self._state, victim)
        return len(deployment.kept) != before

    def _serving(self, deployment: DeploymentState) -> int:
        return sum(map(self._is_ready, deployment.kept))

    def _first_to_go(self, deployment: DeploymentState) -> Replica | None:
        """Of those that are being replaced."""
        if len(deployment.kept) <= deployment.demand.replicas:
            return None
        clusters, old = Counter(each.cluster for each in deployment.kept), [*deployment.leaving, *deployment.outdated]
        waiting = {
            each
            for each, new in deployment.replacements.items()
            if new in deployment.staying
            and self._is_ready(each)
            and not (self._is_ready(new) and each.may_be_disrupted)
        }
        return min(
            (each for each in old if each not in waiting),
            key=lambda each: (self._is_ready(each), each in deployment.outdated, -clusters[each.cluster]),
            default=None,
        )

    def _least_needed(self, deployment: DeploymentState) -> Replica | None:
        if len(deployment.staying) <= deployment.demand.replicas:
            return None
        clusters = Counter(each.cluster for each in deployment.staying)
        spare_clusters = len(clusters) > deployment.demand.min_clusters
        none_to_spare = self._serving(deployment) <= deployment.demand.replicas

        def rank(replica: Replica) -> tuple[object, ...]:
            dispensable = spare_clusters or clusters[replica.cluster] > 1
            harmless = none_to_spare and not self._is_ready(replica)
            order = not replica.ready, clusters[replica.cluster], replica.index
            return dispensable, harmless, *self._expense(replica), *order

        return max((each for each in deployment.staying if each.readable), key=rank, default=None)

    def _expense(self, replica: Replica) -> tuple[float, float]:
        """Its share of what its nodes cost, and its share of what runs on them."""
        cost = candidates = 0.0
        for assignment, engine in zip(replica.assignments, replica.engines, strict=True):
            if (group := self._state.groups.get(assignment.group or "")) and (offering := group.offering):
                rented = self._state.pool_nodes[offering.pool] > offering.pool.minimum
                for node, need in zip(assignment.nodes, group.machine.needs(engine) * engine.copies, strict=False):
                    share = need[0] / max(1, group.machine.capacity[0] - group.free.get(node, (0,))[0])
                    cost, candidates = cost + share * group.cost * rented * group.is_rented(node), candidates + share
        return round(cost, 6), candidates

    def roll(self, deployment: DeploymentState) -> bool:
        """Replace one more replica of an older template, beside it if there is room. Returns whether it did.

        Without spare capacity the new replica takes the old one's place, as it does for one that must move.
        """
        demand, state = deployment.demand, self._state
        stuck = (
            [each for each in deployment.leaving if each not in deployment.replacements]
            if deployment.missing > 0
            else []
        )
        if demand.problem or not (deployment.outdated or stuck) or len(deployment.staying) >= demand.replicas:
            return False
        starting = sum(not self._is_ready(each) and is_movable(state, each) for each in deployment.staying)
        extra = len(deployment.staying) + len(deployment.outdated) - demand.replicas
        candidates = sorted([*deployment.outdated, *stuck], key=self._is_ready)
        if deployment.outdated and self._is_ready(candidates[0]) and extra >= 0:
            if max(starting, extra) >= self._settings.at_once(demand.replicas):
                return False
            if found := self._seat_instead_of(deployment, deployment.outdated[: extra + 1]):
                self.add(deployment, *found)
                return True
        tried = set()
        for old in candidates:
            home = tuple(assignment.group for assignment in old.assignments)
            if home in tried or (self._is_ready(old) and (starting or extra > 0)):
                continue
            tried.add(home)
            mark = state.mark()
            release(state, old)
            if found := self._seat_instead_of(deployment, [old] if old in deployment.outdated else []):
                self._remove(deployment, old)
                new = self.add(deployment, *found)
                new.move = Move(old.name, "NoSpareCapacity") if old.ready and not self._supply.what_if else None
                return True
            state.undo(mark)
        return False

    def _seat_instead_of(
        self, deployment: DeploymentState, old: list[Replica]
    ) -> tuple[str, tuple[Assignment, ...]] | None:
        clusters = deployment.clusters - Counter(each.cluster for each in old)
        masks = [mask & ~barred(self._state, deployment.demand, clusters) for mask in self.masks(deployment)]
        found = assign_best(self._state, deployment.demand.engines, masks, clusters)
        return found[1:] if found else None
