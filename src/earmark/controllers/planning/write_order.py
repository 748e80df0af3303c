"""Which of a plan's writes must be accepted before which others. No I/O.

Two kinds of dependency exist. Room is given up before it is given out: a slot, a place in a pool, a node group under
the cloud's quota, or room on a node. And work is given its new place before it loses the old one. When a plan replaces
work in place, the two form a cycle. The old work then goes first, but only after a dry run of its replacement.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

from earmark.planner.demand.replicas import Replica
from earmark.planner.plan import Plan
from earmark.planner.state.node import Group


@dataclass(frozen=True)
class ApplyGroup:
    """The write that makes a NodeGroup, or changes its nodes."""

    group: Group
    is_dry_run: bool = False


@dataclass(frozen=True)
class ApplyReplica:
    """The write that makes a ModelReplica, or gives it nodes."""

    replica: Replica
    is_dry_run: bool = False


@dataclass(frozen=True)
class DeleteGroup:
    """The write that deletes a NodeGroup which has no nodes."""

    group: Group


@dataclass(frozen=True)
class DeleteReplica:
    """The write that deletes a ModelReplica."""

    replica: Replica


@dataclass(frozen=True)
class RecordBackoffs:
    """The write that stores a deployment's back-offs in its status."""

    deployment: tuple[str, str]


@dataclass(frozen=True)
class Barrier:
    """A step that writes nothing, through which many writes wait for many others without an edge for every pair."""

    subject: Hashable


Write = ApplyGroup | ApplyReplica | DeleteGroup | DeleteReplica | RecordBackoffs | Barrier
Prerequisites = dict[Write, set[Write]]


def write_order(plan: Plan, changed: list[Group], unused: list[Group]) -> Prerequisites:
    """Return every write of a plan with those that it depends on, in a graph that has no cycle.

    `changed` are the groups whose spec differs from the stored one, and `unused` are those to delete.
    """
    writes: list[Write] = [
        *map(ApplyGroup, changed),
        *map(ApplyReplica, plan.written),
        *map(DeleteReplica, plan.removed),
        *map(DeleteGroup, unused),
        *map(RecordBackoffs, _with_changed_backoffs(plan)),
    ]
    order: Prerequisites = defaultdict(set, {write: set() for write in writes})
    if not order:
        return order
    for write, prerequisite in (*_room_on_nodes(plan, changed), *_room_under_limits(plan, changed, unused)):
        order[write].add(prerequisite)
    for group in set(unused).intersection(changed):
        order[DeleteGroup(group)].add(ApplyGroup(group))
    for replica in plan.written:
        order[_replicas_written(replica)].add(ApplyReplica(replica))
    for replica in plan.removed:  # A failed replica is the only other record that its deployment has to wait.
        if replica.start_failure and (record := RecordBackoffs(replica.deployment_key)) in order:
            order[DeleteReplica(replica)].add(record)
    _add_replacements(order, [*_replacements(plan, changed), *_evictions(plan, changed)])
    return order


def _with_changed_backoffs(plan: Plan) -> Iterator[tuple[str, str]]:
    for key, deployment in plan.deployments.items():
        if list(deployment.demand.backoffs) != deployment.demand.source.status.start_backoffs:
            yield key


def _replicas_written(replica: Replica) -> Barrier:
    return Barrier(("deployment", replica.namespace, replica.deployment))


def _stored_nodes(group: Group) -> set[str]:
    return set(group.stored.spec.nodes if group.stored else ())


def _planned_nodes(group: Group) -> set[str]:
    return set(group.nodes)


def _added_nodes(groups: list[Group]) -> dict[str, Group]:
    return {node: group for group in groups for node in _planned_nodes(group) - _stored_nodes(group)}


def _dropped_nodes(groups: list[Group]) -> dict[str, Group]:
    return {node: group for group in groups for node in _stored_nodes(group) - _planned_nodes(group)}


def _nodes_of(replica: Replica) -> set[str]:
    return {node for assignment in replica.assignments for node in assignment.nodes}


def _room_on_nodes(plan: Plan, changed: list[Group]) -> Iterator[tuple[Write, Write]]:
    """Yield each write with one that it needs: a node exists before its replicas come, and until they have gone."""
    added, dropped = _added_nodes(changed), _dropped_nodes(changed)
    leaving: defaultdict[str, list[Replica]] = defaultdict(list)
    for replica in plan.removed:
        for node in _nodes_of(replica):
            leaving[node].append(replica)
            if node in dropped:
                yield ApplyGroup(dropped[node]), DeleteReplica(replica)
    for replica in plan.written:
        for node in _nodes_of(replica):
            if node in added:
                yield ApplyReplica(replica), ApplyGroup(added[node])
            for old in leaving.get(node, ()):
                if _replicas_written(old) != _replicas_written(replica):  # Its own deployment's go after it is written.
                    yield ApplyReplica(replica), DeleteReplica(old)


def _limits(plan: Plan, group: Group) -> Iterator[tuple[Barrier, float]]:
    """Yield each limit on nodes that a group counts against, with the room that the plan leaves under it."""
    if group.reservation_id:
        is_known = group.reservation_id in plan.state.ceilings
        yield Barrier(("reservation", group.reservation_id)), plan.state.slots(group.reservation_id) if is_known else 0
    if group.offering and not group.draining:
        yield Barrier(("pool", group.offering.pool)), plan.state.pool_headroom(group.offering.pool)


def _room_under_limits(plan: Plan, changed: list[Group], unused: list[Group]) -> Iterator[tuple[Write, Write]]:
    """Yield each write with one that it needs, wherever growth would exceed a limit if a shrink were refused."""
    room: dict[Barrier, float] = {}
    freeing: defaultdict[Barrier, Counter[Write]] = defaultdict(Counter)
    taking: defaultdict[Barrier, list[Write]] = defaultdict(list)
    for group in changed:
        planned, stored = _planned_nodes(group), _stored_nodes(group)
        for limit, room_left in _limits(plan, group):
            room[limit] = room_left
            if len(planned) < len(stored):
                freeing[limit][ApplyGroup(group)] = len(stored) - len(planned)
            elif planned - stored:  # Even at the same size, the new machine starts while the old one drains.
                taking[limit].append(ApplyGroup(group))
        if group.stored is None:
            taking[Barrier(("quota", group.cluster))].append(ApplyGroup(group))
    kept_empty = Counter(group.cluster for group in plan.groups if not _planned_nodes(group))
    for group in unused:
        quota = Barrier(("quota", group.cluster))
        room[quota] = plan.state.spare_groups(group.cluster) - kept_empty[group.cluster]
        freeing[quota][DeleteGroup(group)] = 1
    for limit, freed in freeing.items():
        if freed.total() > room[limit]:
            yield from ((limit, write) for write in freed)
            yield from ((write, limit) for write in taking[limit])


def _replacements(plan: Plan, changed: list[Group]) -> Iterator[tuple[Write, Write]]:
    """Yield each write that takes a place away from running work, with one that gives the work its next place."""
    with_new_replicas = {_replicas_written(replica) for replica in plan.written}
    for replica in plan.removed:
        if _replicas_written(replica) in with_new_replicas:
            yield DeleteReplica(replica), _replicas_written(replica)
    added = _added_nodes(changed)
    losing = {
        (group.cluster, node.node_name): group
        for name, group in _dropped_nodes(changed).items()
        for node in (group.stored.status.nodes if group.stored else ())
        if node.name == name
    }
    for cluster, nominated in plan.nominated.items():
        for pod, node in nominated.items():
            source, destination = losing.get((cluster, pod.node_name or "")), added.get(node)
            if source and destination and source is not destination:
                yield ApplyGroup(source), ApplyGroup(destination)


def _evictions(plan: Plan, changed: list[Group]) -> Iterator[tuple[Write, Write]]:
    """Yield each removal of a replica that is evicted, with the write that has its GPUs held for other work."""
    removed = {replica.key: replica for replica in plan.removed}
    for group in changed:
        for entry in group.evictions:
            if entry.kind == "ModelReplica" and (replica := removed.get((entry.namespace, entry.name))):
                yield DeleteReplica(replica), ApplyGroup(group)


def _add_replacements(order: Prerequisites, replacements: Iterable[tuple[Write, Write]]) -> None:
    """Make each removal wait for its replacement, or for a dry run of it where the replacement needs the removal."""
    for removal, replacement in dict.fromkeys(replacements):
        needed = _needed_by(order, replacement)
        if removal not in needed:
            order[removal].add(replacement)
            continue
        for write in needed:
            if isinstance(write, ApplyGroup | ApplyReplica):
                dry_run = replace(write, is_dry_run=True)
                order[dry_run] = set()
                order[removal].add(dry_run)


def _needed_by(order: Prerequisites, write: Write) -> set[Write]:
    """Return a write and all that it depends on, directly or not."""
    needed, unvisited = {write}, [write]
    while unvisited:
        found = order[unvisited.pop()] - needed
        needed |= found
        unvisited += found
    return needed
