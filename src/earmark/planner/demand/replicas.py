"""A ModelReplica, as far as placement is concerned."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple, cast, get_args

from earmark.api import labels
from earmark.api.engines import Toleration
from earmark.api.kinds import InvalidError, Unreadable, parse
from earmark.api.model_replica import ModelReplica, ModelReplicaStatus, ReplicaEngine, StartFailure
from earmark.planner.demand.shapes import EngineShape, PodShape, Request, engine_shapes

MoveReason = Literal[
    "Cheaper",
    "MakingRoom",
    "Displaced",
    "NoSpareCapacity",
    "Drifted",
    "Expired",
    "Reclaimed",
    "Guaranteed",
    "FairShare",
    "NotLent",
]
"""These words are stored in annotations."""
REPLACING = ("Drifted", "Expired")
"""The reasons of the moves that empty an outdated node."""


class Move(NamedTuple):
    """The record, on a new replica, of which replica it takes over from and why."""

    replaces: str
    reason: MoveReason


class Assignment(NamedTuple):
    """Where one engine of a replica runs."""

    pool: str
    group: str | None
    nodes: tuple[str, ...]
    """The node of each pod, copy by copy."""


@dataclass(eq=False, slots=True)
class Replica:
    """One replica of a deployment, either stored or newly planned. Plans share these, and never change a stored one."""

    namespace: str
    deployment: str
    name: str
    index: int
    cluster: str
    revision: str | None
    """None on a replica that another controller wrote, which is taken to be current."""
    engines: tuple[EngineShape, ...]
    assignments: tuple[Assignment, ...]
    tolerations: tuple[Toleration, ...] = ()
    ready: bool = False
    started: bool = False
    """The scheduler has bound a pod of it."""
    deleting: bool = False
    readable: bool = True
    created: datetime | None = None
    ready_since: datetime | None = None
    move: Move | None = None
    do_not_disrupt: bool = False
    budgets: tuple[tuple[str, int], ...] = ()
    """Each PodDisruptionBudget over its pods as CLUSTER/NAMESPACE/NAME, and the disruptions that it allows."""
    unrouted: str | None = None
    """Why some gateway has no route to it yet, although it serves. Until all do, it takes the place of no other."""
    impaired: bool = False
    """It is not ready and gateways still send it requests, as when one copy is down or its cluster did not answer."""
    has_served: bool = False
    start_failure: StartFailure | None = None
    moved_at: tuple[datetime, ...] = ()
    """When it and the replicas that it took over from were last moved by choice, the latest last."""
    preemptible: bool = False
    """It was placed where work of a higher priority was known to need the room later."""
    spare: bool = False
    """The last plan made or kept it as a spare. `DeploymentState.spares` has the present plan's."""

    @classmethod
    def stand_in(cls, namespace: str, engines: Sequence[EngineShape], assignments: Sequence[Assignment]) -> "Replica":
        """Return a replica without a name, which quotas count while a trial has taken room for work not yet made."""
        return cls(namespace, "", "", -1, "", None, tuple(engines), tuple(assignments))

    @property
    def key(self) -> tuple[str, str]:
        return self.namespace, self.name

    @property
    def deployment_key(self) -> tuple[str, str]:
        return self.namespace, self.deployment

    @property
    def may_be_disrupted(self) -> bool:
        """Whether every PodDisruptionBudget over its pods allows a disruption."""
        return all(allowed > 0 for _, allowed in self.budgets)

    @property
    def seats(self) -> tuple[Assignment, ...]:
        """The name that `assignments` had in release 0.1."""
        return self.assignments


def replica_of(stored: ModelReplica | Unreadable) -> Replica:
    """Digest a stored ModelReplica, even one that no longer parses."""
    index = stored.labels.get(labels.REPLICA_INDEX, "")
    replica = Replica(
        namespace=stored.namespace,
        deployment=stored.labels.get(labels.DEPLOYMENT, ""),
        name=stored.name,
        index=int(index) if index.isdecimal() else -1,
        cluster=stored.labels.get(labels.CLUSTER, ""),
        revision=None,
        engines=(),
        assignments=(),
        deleting=stored.deleting,
    )
    if isinstance(stored, Unreadable):
        return _from_pod_statuses(replica, stored)
    annotations = stored.metadata.annotations
    bound = {(pod.engine, pod.copy_index, pod.rank): pod.node for pod in stored.status.pods}
    replica.cluster, replica.revision = stored.spec.cluster_name, annotations.get(labels.REVISION)
    replica.engines = engine_shapes(stored.spec.engines)
    replica.assignments = tuple(_assignment(engine, bound) for engine in stored.spec.engines)
    replica.tolerations = tuple(stored.spec.engines[0].members[0].tolerations)
    replica.started, replica.created = bool(bound), stored.metadata.creation_timestamp
    replica.has_served, replica.start_failure = stored.status.has_served, stored.status.start_failure
    if (ready := stored.status.condition("Ready")) and ready.holds:
        replica.ready, replica.ready_since = True, ready.last_transition_time
    else:
        replica.impaired = stored.status.is_in_routes
    if (routed := stored.status.condition("ModelRouted")) and not routed.holds:
        replica.unrouted = routed.message or routed.reason
    if labels.REPLACES in annotations and (reason := annotations.get(labels.MOVE_REASON)) in get_args(MoveReason):
        replica.move = Move(annotations[labels.REPLACES], cast(MoveReason, reason))
    if labels.MOVED_AT in annotations:
        replica.moved_at = _times_in(annotations[labels.MOVED_AT])
    replica.preemptible = annotations.get(labels.PREEMPTIBLE) == "true"
    replica.spare = stored.is_spare
    replica.do_not_disrupt = bool(stored.status.do_not_disrupt) or labels.says_do_not_disrupt(annotations)
    budgets = stored.status.disruption_budgets.items()
    replica.budgets = tuple((f"{replica.cluster}/{replica.namespace}/{name}", allowed) for name, allowed in budgets)
    return replica


def _times_in(annotation: str) -> tuple[datetime, ...]:
    """Parse a list of times. One that somebody has spoilt counts as empty."""
    try:
        return tuple(sorted(datetime.fromisoformat(text).astimezone(UTC) for text in annotation.split(",")))
    except (ValueError, OverflowError):
        return ()


def _assignment(engine: ReplicaEngine, bound: dict[tuple[str, int, int], str]) -> Assignment:
    """Return where an engine's pods are. The plan's node is a preference, so the node that a pod is `bound` to wins."""
    first = engine.members[0]
    if any(len(member.nodes) != engine.copies * member.pod_count for member in engine.members):
        return Assignment(first.node_pool_name, None, ())
    nodes: list[str] = []
    for copy in range(engine.copies):
        for member in engine.members:
            planned = member.nodes[copy * member.pod_count : (copy + 1) * member.pod_count]
            first_rank = 1 if member.role == "Worker" else 0
            nodes += [bound.get((engine.name, copy, rank), node) for rank, node in enumerate(planned, first_rank)]
    return Assignment(first.node_pool_name, first.node_group_name, tuple(nodes))


def _from_pod_statuses(replica: Replica, stored: Unreadable) -> Replica:
    """Fill in a replica that has no spec to go by, from what its pods were last seen to hold."""
    replica.readable, replica.started = False, True
    try:
        pods = parse(ModelReplicaStatus, stored.document.get("status", {})).pods
    except InvalidError:
        pods = []
    for pod in pods:
        requests = tuple(Request(name, count, (), name) for name, count in sorted(pod.devices.items()))
        shape = PodShape(requests, tuple(sorted(pod.requests.items())), pod.requests.get("cpu", 0))
        replica.engines += (EngineShape((shape,)),)
        replica.assignments += (Assignment("", pod.node.rpartition("-")[0], (pod.node,)),)
    return replica
