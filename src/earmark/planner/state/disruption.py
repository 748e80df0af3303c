"""The record of work that is leaving its nodes."""

from dataclasses import dataclass, field
from datetime import datetime

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.replicas import MoveReason, Replica
from earmark.planner.refusals import Reason, Refusal
from earmark.planner.state.node import Node

MOVE_REASONS: dict[MoveReason, Refusal] = {
    "Cheaper": Refusal(Reason.CHEAPER_ELSEWHERE),
    "MakingRoom": Refusal(Reason.MAKING_ROOM),
    "Displaced": Refusal(Reason.DISPLACED),
    "NoSpareCapacity": Refusal(Reason.BEING_REPLACED),
    "Drifted": Refusal(Reason.NODE_DRIFTED),
    "Expired": Refusal(Reason.NODE_EXPIRED),
    "Reclaimed": Refusal(Reason.RECLAIMED),
    "Guaranteed": Refusal(Reason.TO_GUARANTEED),
    "FairShare": Refusal(Reason.FAIR_SHARE),
    "NotLent": Refusal(Reason.NOT_LENT),
}
"""From the word that is stored on a replacement to the reason that users see."""


@dataclass(eq=False, slots=True)
class Disruption:
    """Replicas and pods that leave their nodes together, for one reason.

    The same record serves for a move that is only being tried, one that this plan starts, and one that an earlier plan
    started. The last kind is rebuilt from replicas' annotations and nodes' statuses, so it survives a restart.
    """

    reason: Refusal
    forced: bool
    """They have to go. Otherwise they go by choice, within the budgets, and an objection calls the move off."""
    replicas: list[Replica] = field(default_factory=list)
    pods: dict[Node, tuple[Pod, ...]] = field(default_factory=dict)
    """The running pods that will be evicted, by the node that they leave."""
    replacements: dict[Replica, Replica] = field(default_factory=dict)
    """For a move by choice. A replica that is forced out is replaced like any other that its deployment lacks."""
    destinations: dict[Replica, str] = field(default_factory=dict)
    """The cluster that each of those goes to, which is known before its replacement has been made."""
    nodes: list[Node] = field(default_factory=list)
    """The nodes that take no new work while it lasts."""
    started: datetime | None = None
    """None if it starts with this plan."""
