"""Whose GPUs waiting work may take: borrowers', backfill pods', or those of a lower priority.

Each right runs one way only, and a guarantee holds against all three, so no two workloads displace each other in turn.
"""

from collections.abc import Container
from datetime import timedelta
from functools import cached_property
from typing import Self

from earmark.api.capacity_quota import DEFAULT_RECLAIM_TIME
from earmark.api.node_group import EvictionReason
from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.refusals import Reason
from earmark.planner.scheduling.pods.offering_index import offering_index_for
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.load_replicas import is_movable
from earmark.planner.state.node import Node, Occupant
from earmark.planner.state.usage import place_of
from earmark.planner.supply.quotas import Quota

OccupantKey = tuple[str, str, str, str]
"""The cluster, kind, namespace and name of an occupant."""


def key_of(occupant: Occupant, node: Node) -> OccupantKey:
    return node.group.cluster, "Pod" if isinstance(occupant, Pod) else "ModelReplica", *occupant.key


class Victims:
    """The replicas that may be moved aside for any work that needs room. Subclasses add work that may be stopped."""

    reason: EvictionReason = "Preempted"
    time_allowed: timedelta = DEFAULT_RECLAIM_TIME
    """How long a victim has to leave."""
    for_quota: str | None = None
    """The name of the owner that waits for them, if one does."""

    def __init__(self, simulator: Simulator, notified: Container[OccupantKey]) -> None:
        """The `notified` occupants have a deadline from an earlier plan."""
        self._simulator, self._state, self._notified = simulator, simulator.state, notified
        self.devices_wanted = 0
        """By all the replicas that still wait. Freeing more than this is no gain."""

    def wanting(self, devices: int) -> Self:
        """Set the devices that are wanted, and return the victims."""
        self.devices_wanted = devices
        return self

    def may_take(self, occupant: Occupant, node: Node) -> bool:
        """Return whether an occupant's room may be taken, by a move or otherwise."""
        if not (isinstance(occupant, Replica) and self._is_known(occupant, node)):
            return False
        return self.is_going(occupant) or (self.can_move(occupant) and not self.is_held(occupant, node))

    def may_stop(self, occupant: Occupant) -> bool:
        """Return whether one whose room may be taken is stopped if it has nowhere to go."""
        return False

    @property
    def only_moves(self) -> bool:
        return type(self) is Victims

    @cached_property
    def for_the_displaced(self) -> "Victims":
        """Whose room a victim may take in turn. It is one object, so that a search ranks the nodes once."""
        return Victims(self._simulator, self._notified)

    def can_move(self, replica: Replica) -> bool:
        deployment = self.deployment_of(replica)
        return not (deployment.demand.problem or replica in deployment.leaving)

    def is_going(self, occupant: Occupant) -> bool:
        """Return whether it needs no other room, because it is leaving anyway or does not run yet."""
        if isinstance(occupant, Pod):
            return occupant.is_terminating or not occupant.node_name
        is_new = self._simulator.rollout.is_new(occupant) and self.may_stop(occupant)
        return is_new or occupant in self.deployment_of(occupant).leaving

    def is_notified(self, occupant: Occupant, node: Node) -> bool:
        return key_of(occupant, node) in self._notified

    def is_held(self, occupant: Occupant, node: Node) -> bool:
        """Return whether do-not-disrupt or a PodDisruptionBudget covers it. Having no owner protects no pod."""
        blockers = self._simulator.blockers
        if (objection := blockers.objection(occupant, node)) and objection.reason is not Reason.NOT_EVICTABLE:
            return True
        return blockers.exhausted_budget(occupant, node) is not None

    def priority_of(self, occupant: Occupant) -> int:
        if isinstance(occupant, Pod):
            return self._state.quotas.priority_of(occupant)
        return self.deployment_of(occupant).demand.priority

    def reluctance(self, occupant: Occupant, node: Node) -> tuple[float, ...]:
        """Rank equal victims: of the team that borrows most, the lowest priority, least missed, and the newest."""
        place, quotas = place_of(node), self._state.quotas
        borrowed = (
            self._state.usage.borrowed(place, quotas.team_in(place, occupant.namespace)) if place and quotas else 0
        )
        if isinstance(occupant, Pod):
            is_missed, since = not occupant.is_replaceable, occupant.bound_since
        else:
            is_missed, since = occupant.ready, occupant.created
        return -borrowed, self.priority_of(occupant), is_missed, -since.timestamp() if since else 0

    def deployment_of(self, replica: Replica) -> DeploymentState:
        return self._simulator.deployments[replica.deployment_key]

    def _is_known(self, occupant: Occupant, node: Node) -> bool:
        """Return whether enough is known about an occupant to remove it, and it is no stand-in of a preview."""
        if node.group.frozen:
            return False
        if isinstance(occupant, Pod):
            scheduler = self._simulator.schedulers.get(node.group.cluster)
            return scheduler is not None and scheduler.is_managed and occupant.node_name in (None, node.node_name)
        is_deployed = occupant.deployment_key in self._simulator.deployments
        return bool(occupant.name) and is_deployed and is_movable(self._state, occupant)

    def _has_gpus(self, occupant: Occupant, node: Node) -> bool:
        return self._state.usage.gpus_on(node, occupant) > 0


class Borrowers(Victims):
    """Other teams' work, for an owner within its guarantee. Nothing holds it back for longer than the quota says."""

    reason = "Reclaimed"

    def __init__(
        self, simulator: Simulator, notified: Container[OccupantKey], owner: Quota, *, frees_pools: bool = True
    ) -> None:
        """With `frees_pools`, work on other nodes is in the way too, where its pool's maximum keeps a slot empty."""
        super().__init__(simulator, notified)
        self._owner, self._frees_pools, self.time_allowed = owner, frees_pools, owner.source.spec.reclaim_time
        self.for_quota = owner.name

    def may_take(self, occupant: Occupant, node: Node) -> bool:
        if not self._is_known(occupant, node):
            return False
        if not self._is_of_another_team(occupant, node):
            return isinstance(occupant, Pod) and occupant.is_terminating
        if self.is_going(occupant) or self._has_gpus(occupant, node):
            return True
        return self._simulator.blockers.against_displacing(occupant, node) is None

    def may_stop(self, occupant: Occupant) -> bool:
        return True

    def _is_of_another_team(self, occupant: Occupant, node: Node) -> bool:
        quotas, place = self._state.quotas, node.group.reservation_id
        if place is not None and place in self._owner.guaranteed:
            return quotas.team_in(place, occupant.namespace) is not self._owner
        return self._frees_pools and self._owner not in quotas.of(occupant.namespace)


class LowerPriority(Victims):
    """Work of a lower priority, for a deployment that preempts. Other replicas may only be moved."""

    def __init__(self, simulator: Simulator, notified: Container[OccupantKey], priority: int) -> None:
        super().__init__(simulator, notified)
        self._priority = priority

    def may_take(self, occupant: Occupant, node: Node) -> bool:
        if not (self._is_known(occupant, node) and self.may_stop(occupant)):
            return super().may_take(occupant, node)
        return self.is_going(occupant) or not self.is_held(occupant, node)

    def may_stop(self, occupant: Occupant) -> bool:
        return self.priority_of(occupant) < self._priority


class Backfill(LowerPriority):
    """Pods of a negative priority, for any model of a higher one."""

    reason = "Backfill"

    def may_take(self, occupant: Occupant, node: Node) -> bool:
        return self.may_stop(occupant) and super().may_take(occupant, node)

    def may_stop(self, occupant: Occupant) -> bool:
        return isinstance(occupant, Pod) and self._state.quotas.is_backfill(occupant) and super().may_stop(occupant)


class Unreserved(Victims):
    """Backfill pods that may not rent, on nodes whose reservation has ended."""

    reason = "NotReserved"

    def may_take(self, occupant: Occupant, node: Node) -> bool:
        quotas, supply = self._state.quotas, self._state.supply
        if not (isinstance(occupant, Pod) and occupant.node_name and quotas.is_backfill(occupant)):
            return False
        if not (self._is_known(occupant, node) and self._has_gpus(occupant, node)) or self.is_held(occupant, node):
            return False
        allowed = offering_index_for(supply, node.group.cluster, [occupant.needs]).filter.allowed(
            occupant.needs.constraints
        )
        return not allowed & ~supply.reserved or any(
            not quota.max_hourly_cost for quota in quotas.of(occupant.namespace)
        )
