"""One deployment's replicas, sorted into those that stay and those that go."""

from collections import Counter
from dataclasses import dataclass, field

from earmark.api.reasons import ConditionReason, Problem
from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import Replica
from earmark.planner.refusals import Refusal, counted, plural
from earmark.planner.state.backoffs import backoff_problem
from earmark.planner.state.disruption import Disruption

KeptOff = tuple[tuple[int, Refusal], ...]
"""Masks of open offerings that take no new replica of one deployment because of what comes later, each with why."""


@dataclass(eq=False, slots=True)
class DeploymentState:
    """A deployment's replicas while a plan is being made. Each is in one of the collections after `existing`."""

    demand: Demand
    existing: list[Replica] = field(default_factory=list)
    """As the plan found them, even those being deleted. Their names are taken."""
    staying: list[Replica] = field(default_factory=list)
    outdated: list[Replica] = field(default_factory=list)
    """Made from an older template."""
    leaving: dict[Replica, Disruption] = field(default_factory=dict)
    """They serve on until a replacement does."""
    unassigned: list[Replica] = field(default_factory=list)
    """On a pool but on no node that is known: written by Modelplane, or given to `plan` without their NodeGroups."""
    lost: list[Replica] = field(default_factory=list)
    """Their node was withdrawn, or taken by another pod, before they started."""
    spares: list[Replica] = field(default_factory=list)
    """Beyond what it needs. The last step of a plan fills this, with the room that all other work has left."""
    kept_off: KeptOff = ()
    over_limit: int = 0
    """How many of the replicas that it asks for are beyond its team's limit on GPUs."""
    refused: KeptOff = ()
    """The offerings that a quota closes to the replicas that it lacks."""
    awaited: tuple[Refusal, ...] = ()
    """One entry for each replica that waits for room which other work is leaving, and so is placed nowhere else."""
    being_freed: tuple[Refusal, ...] = ()
    """The same for room that would take long to free, so that the replica may run elsewhere meanwhile."""

    @property
    def wanted(self) -> int:
        """How many replicas it is to have, without spares."""
        return self.demand.replicas - self.over_limit

    @property
    def kept(self) -> list[Replica]:
        """The replicas that exist once the plan is written."""
        return [*self.staying, *self.outdated, *self.leaving, *self.spares]

    @property
    def missing(self) -> int:
        """How many more replicas it needs. This is negative while it has too many."""
        return self.demand.replicas - self.over_limit - len(self.staying) - len(self.outdated)

    @property
    def to_place(self) -> int:
        return self.missing - len(self.awaited)

    @property
    def is_settled(self) -> bool:
        """Whether it has all its replicas, and none has to change."""
        return not (self.missing or self.outdated or self.leaving or self.unassigned or self.lost)

    @property
    def takes_new_spares(self) -> bool:
        """Whether the replicas that it needs are in order. A spare of a new template would outrun its rollout."""
        return not (self.missing or self.over_limit or self.outdated or self.demand.problem or self.demand.backoffs)

    @property
    def is_held_by_backoff(self) -> bool:
        """Whether it has a back-off and wants more replicas, and none is starting where it has no back-off."""
        if not self.demand.backoffs or len(self.staying) >= self.wanted:
            return False
        clusters = {backoff.cluster for backoff in self.demand.backoffs}
        return None in clusters or all(new.has_served or new.cluster in clusters for new in self.staying)

    @property
    def replacements(self) -> dict[Replica, Replica]:
        """The replacement of each replica that is leaving by choice."""
        return {old: new for old, disruption in self.leaving.items() if (new := disruption.replacements.get(old))}

    @property
    def to_replace(self) -> list[Replica]:
        """The replicas that are forced out or outdated. Any new replica takes the place of one of them."""
        return [*(old for old, disruption in self.leaving.items() if disruption.forced), *self.outdated]

    @property
    def replaced(self) -> list[Replica]:
        """The leaving and outdated replicas for which a new one has been placed."""
        old = self.to_replace
        return [*self.replacements, *old[: max(0, len(old) + len(self.staying) - self.wanted)]]

    @property
    def next_replaced(self) -> Replica | None:
        """The replica whose place one more new replica would take."""
        old = self.to_replace if self.leaving or self.outdated else []
        return old[index] if 0 <= (index := len(old) + len(self.staying) - self.wanted) < len(old) else None

    @property
    def clusters(self) -> Counter[str]:
        """How many replicas it will have on each cluster once the leaving ones have gone."""
        return Counter(replica.cluster for replica in (*self.staying, *self.outdated))

    @property
    def rollout(self) -> Problem | None:
        """Why its replicas are not current, while any are being replaced."""
        has_old_replicas = len(self.kept) - len(self.spares) > self.wanted or self.outdated
        causes = (new.unrouted for new in self.staying if new.ready and new.unrouted)
        if has_old_replicas and (cause := next(causes, None)):
            return Problem(ConditionReason.WAITING_FOR_GATEWAY, f"Its old replicas serve on: {cause}.")
        if self.outdated and self.is_held_by_backoff:
            return backoff_problem(self.demand)
        if any(new.move and new.move.reason == "NoSpareCapacity" and not new.ready for new in self.staying):
            left = plural(len(self.leaving) + len(self.outdated), "more replica")
            how = "so replicas are replaced one at a time, each stopped before its replacement starts"
            return Problem(ConditionReason.REPLACING_IN_PLACE, f"There is no spare capacity, {how}; {left} to go.")
        if self.leaving:
            why = counted((disruption.reason, 1) for disruption in self.leaving.values())
            message = f"{plural(len(self.leaving), 'replica')} will move once a replacement serves: {why}."
            return Problem(ConditionReason.MOVING, message)
        if self.outdated:
            message = f"{plural(len(self.outdated), 'replica')} of an older template will be replaced as room allows."
            return Problem(ConditionReason.ROLLING_OUT, message)
        return None

    def force_out(self, replica: Replica, reason: Refusal) -> None:
        """Record that a replica, which is in no other collection, has to go."""
        self.leaving[replica] = Disruption(reason, forced=True, replicas=[replica])

    def begin_move(self, old: Replica, disruption: Disruption) -> None:
        """Record that a staying or outdated replica now leaves by choice."""
        (self.outdated if old in self.outdated else self.staying).remove(old)
        self.leaving[old] = disruption


Deployments = dict[tuple[str, str], DeploymentState]
"""By namespace and name."""
