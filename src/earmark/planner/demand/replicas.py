"""A ModelReplica, as far as placement is concerned."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, cast, get_args

from earmark.api import labels
from earmark.api.engines import Toleration
from earmark.api.kinds import InvalidError, Unreadable, parse
from earmark.api.model_replica import ModelReplica, ModelReplicaStatus, ReplicaEngine
from earmark.planner.demand.shapes import EngineShape, PodShape, Request, engine_shapes

MoveReason = Literal["Cheaper", "MakingRoom", "NoSpareCapacity"]


class Move(NamedTuple):
    replaces: str
    reason: MoveReason


class Assignment(NamedTuple):
    """Where one engine runs."""

    pool: str
    group: str | None
    nodes: tuple[str, ...]
    """For each pod, copy by copy."""


@dataclass(eq=False, slots=True)
class Replica:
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
    """Each PodDisruptionBudget over its pods, and the disruptions that it allows."""

    @property
    def may_be_disrupted(self) -> bool:
        return all(allowed > 0 for _, allowed in self.budgets)


def replica_of(stored: ModelReplica | Unreadable) -> Replica:
    marks = stored.labels
    index = marks.get(labels.REPLICA_INDEX, "")
    replica = Replica(
        stored.namespace,
        marks.get(labels.DEPLOYMENT, ""),
        stored.name,
        int(index) if index.isdecimal() else -1,
        marks.get(labels.CLUSTER, ""),
        revision=None,
        engines=(),
        assignments=(),
        deleting=stored.deleting,
    )
    if isinstance(stored, Unreadable):
        return _from_pods(replica, stored)
    replica.cluster = stored.spec.cluster_name
    replica.revision = stored.metadata.annotations.get(labels.REVISION)
    replica.engines = engine_shapes(stored.spec.engines)
    bound = {(pod.engine, pod.copy_index, pod.rank): pod.node for pod in stored.status.pods}
    replica.assignments = tuple(_assignment(engine, bound) for engine in stored.spec.engines)
    replica.tolerations = tuple(stored.spec.engines[0].members[0].tolerations)
    if (ready := stored.status.condition("Ready")) and ready.holds:
        replica.ready, replica.ready_since = True, ready.last_transition_time
    replica.started, replica.created = bool(bound), stored.metadata.creation_timestamp
    notes = stored.metadata.annotations
    if labels.REPLACES in notes and (reason := notes.get(labels.MOVE_REASON)) in get_args(MoveReason):
        replica.move = Move(notes[labels.REPLACES], cast(MoveReason, reason))
    replica.do_not_disrupt = bool(stored.status.do_not_disrupt) or labels.says_do_not_disrupt(notes)
    budgets = stored.status.disruption_budgets.items()
    replica.budgets = tuple((f"{replica.cluster}/{replica.namespace}/{name}", allowed) for name, allowed in budgets)
    return replica


def _assignment(engine: ReplicaEngine, bound: dict[tuple[str, int, int], str]) -> Assignment:
    first = engine.members[0]
    if any(len(each.nodes) != engine.copies * each.pod_count for each in engine.members):
        return Assignment(first.node_pool_name, None, ())
    nodes: list[str] = []
    for copy in range(engine.copies):
        for member in engine.members:
            planned = member.nodes[copy * member.pod_count : (copy + 1) * member.pod_count]
            # The plan's node is a preference, and the scheduler has the last word.
            nodes += [
                bound.get((engine.name, copy, rank), each) for rank, each in enumerate(planned, member.role == "Worker")
            ]
    return Assignment(first.node_pool_name, first.node_group_name, tuple(nodes))


def _from_pods(replica: Replica, stored: Unreadable) -> Replica:
    """Without a spec to go by, count what its pods were last seen to hold."""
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
