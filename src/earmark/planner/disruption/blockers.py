"""What keeps a replica or an ordinary pod from being moved by choice. None of it holds back work that has to go."""

from datetime import UTC, datetime, timedelta

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.budgets import Budgets, Covering
from earmark.planner.refusals import Reason, Refusal
from earmark.planner.settings import MOVES_PER_DAY, Settings
from earmark.planner.state.deployments import Deployments, DeploymentState
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.node import Node, Occupant
from earmark.planner.supply.reservations import stamp

_DAY = timedelta(days=1)

_MARKED = Refusal(Reason.DO_NOT_DISRUPT, "it is marked do-not-disrupt")
_NODE_MARKED = Refusal(Reason.DO_NOT_DISRUPT, "its node is marked do-not-disrupt")
_NOT_EVICTABLE = Refusal(Reason.NOT_EVICTABLE, "it has no owner, or the planner cannot tell where it would run next")
_NOT_SETTLED = Refusal(Reason.NOT_SETTLED, "it has not run for the settling time")
_MOVED_TOO_OFTEN = Refusal(Reason.MOVED_TOO_OFTEN, f"it has moved by choice {MOVES_PER_DAY} times within a day")
_LEFT_ALONE = Refusal(Reason.LEFT_ALONE, "too little is known about it")


class Blockers:
    """The one check that every occupant must pass before it is moved by choice."""

    def __init__(
        self, state: FleetState, deployments: Deployments, budgets: Budgets, settings: Settings, now: datetime
    ) -> None:
        self._state, self._deployments, self._budgets = state, deployments, budgets
        self._now, self._settled_before = now, now - settings.settling_time

    def blocker(self, occupant: Occupant, node: Node) -> Refusal | None:
        """Return why an occupant of a node must stay there for now, or None if it may move."""
        return (
            self.against_displacing(occupant, node)
            or self._budgets.nodes.ban(node.group.cluster, "Underutilized")
            or (None if self._is_settled(occupant, node) else _NOT_SETTLED)
            or (_MOVED_TOO_OFTEN if self._has_moved_too_often(occupant) else None)
        )

    def against_displacing(self, occupant: Occupant, node: Node) -> Refusal | None:
        """Return what its owner has done to keep an occupant in place, even where another replica needs the room."""
        return self.objection(occupant, node) or self.exhausted_budget(occupant, node)

    def exhausted_budget(self, occupant: Occupant, node: Node) -> Refusal | None:
        return _exhausted_budget(self._budgets.covering(occupant, node.group.cluster))

    def objection(self, occupant: Occupant, node: Node) -> Refusal | None:
        """Return a lasting reason against moving an occupant, which also calls off a move that is under way."""
        if node.group.frozen:
            return _LEFT_ALONE
        if node.registered and node.registered.do_not_disrupt:
            return _NODE_MARKED
        if isinstance(occupant, Replica):
            deployment = self._deployments.get((occupant.namespace, occupant.deployment))
            if deployment is None or not occupant.readable:
                return _LEFT_ALONE
            return _MARKED if occupant.do_not_disrupt or deployment.demand.do_not_disrupt else None
        if occupant.node_name and occupant.is_urgent and not occupant.is_evictable:
            return _MARKED if occupant.do_not_disrupt else _NOT_EVICTABLE
        return None

    def of_pods_on(self, node: Node) -> Refusal | None:
        """Return why not all of a node's ordinary pods may move, or None if they may or it has none."""
        if node.has_unlisted_pods:
            return _LEFT_ALONE
        return next(filter(None, (self.blocker(pod, node) for pod in node.pods)), None) if node.pods else None

    def _has_moved_too_often(self, occupant: Occupant) -> bool:
        if not (isinstance(occupant, Replica) and occupant.moved_at) or occupant in self._state.assumed_settled:
            return False
        return (time := next_move_at(occupant)) is not None and self._now < time

    def _is_settled(self, occupant: Occupant, node: Node) -> bool:
        if occupant in self._state.assumed_settled:
            return True
        if isinstance(occupant, Pod):
            is_running, since = occupant.node_name == node.node_name and occupant.is_urgent, occupant.bound_since
        else:
            is_running, since = occupant.ready, occupant.ready_since
        return is_running and (since is None or since <= self._settled_before)


def next_move_at(replica: Replica) -> datetime | None:
    """Return when a replica that has used up a day's moves by choice may have another."""
    if len(replica.moved_at) < MOVES_PER_DAY:
        return None
    return min(replica.moved_at[-MOVES_PER_DAY], datetime.max.replace(tzinfo=UTC) - _DAY) + _DAY


def why_held(deployment: DeploymentState, replica: Replica, now: datetime | None = None) -> str | None:
    """Say what a user has done to keep a replica from being moved by choice, or that it has moved too often."""
    is_marked = deployment.demand.do_not_disrupt or replica.do_not_disrupt
    refusal = _MARKED if is_marked else _exhausted_budget(replica.budgets)
    if not refusal and now and (time := next_move_at(replica)) and now < time:
        return f"{_MOVED_TOO_OFTEN.detail}, and may again from {stamp(time)}"
    return refusal.detail if refusal else None


def _exhausted_budget(budgets: Covering) -> Refusal | None:
    for name, allowed in budgets:
        if allowed < 1:
            detail = f"PodDisruptionBudget {name.rpartition('/')[2]} allows no disruption"
            return Refusal(Reason.DISRUPTION_BUDGET, detail)
    return None
