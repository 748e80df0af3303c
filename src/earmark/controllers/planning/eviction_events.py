"""What a team is told when its work has to leave for another's. No message names the other team. No I/O."""

from datetime import datetime

from earmark.api.node_group import Eviction, EvictionReason
from earmark.planner.demand.replicas import Replica
from earmark.planner.plan import Plan
from earmark.planner.refusals import Reason
from earmark.planner.supply.reservations import stamp

_CAUSES: dict[EvictionReason, str] = {
    "Reclaimed": "its GPUs were borrowed, and a team that is guaranteed them needs them back",
    "Backfill": "its priority is negative, and a model needs its reserved GPUs",
    "NotReserved": "it is backfill that may not rent, and its node's reservation has ended",
    "Preempted": "work of a higher priority needs its GPUs",
}
_OF_REMOVALS: dict[Reason, EvictionReason] = {Reason.RECLAIMED: "Reclaimed", Reason.PREEMPTED: "Preempted"}

Notice = tuple[EvictionReason, str]
"""The reason and the message of an Event."""


def pod_notice(entry: Eviction, now: datetime) -> str:
    """Return the message for a listed pod, which changes as its eviction goes on."""
    cause, deadline = _CAUSES[entry.reason], stamp(entry.deadline)
    if now >= entry.deadline:
        return f"The pod is stopped, because {cause}. Its deadline was {deadline}."
    if entry.is_due:
        return f"The pod is being evicted, because {cause}. It is stopped at {deadline} if it is still running."
    return f"The pod has to leave its node, because {cause}. It is stopped at {deadline} at the latest."


def move_notice(plan: Plan, replacement: Replica) -> Notice | None:
    """Return what to say of a new replica, if it takes over from one that has to leave for other work."""
    if replacement.move and (entry := _entry_of(plan, replacement.namespace, replacement.move.replaces)):
        return entry.reason, (
            f"Replica {entry.name} is moving, because {_CAUSES[entry.reason]}."
            f" It serves until replica {replacement.name} does, or until {stamp(entry.deadline)}."
        )
    return None


def removal_notice(plan: Plan, replica: Replica) -> Notice | None:
    """Return what to say of a replica that is removed, if that is for other work and no replacement serves yet."""
    if (reason := _OF_REMOVALS.get(plan.removed[replica].reason)) is None:
        return None
    deployment = plan.deployments.get(replica.deployment_key)
    kept = deployment.kept if deployment else ()
    if any(other.ready and other.move and other.move.replaces == replica.name for other in kept):
        return None
    return reason, f"Replica {replica.name} is stopped, because {_CAUSES[reason]}."


def _entry_of(plan: Plan, namespace: str, name: str) -> Eviction | None:
    entries = (entry for group in plan.groups for entry in group.evictions if entry.kind == "ModelReplica")
    return next((entry for entry in entries if (entry.namespace, entry.name) == (namespace, name)), None)
