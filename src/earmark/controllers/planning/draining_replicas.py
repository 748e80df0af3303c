"""Keeps a deadline on each deleted replica whose GPUs other work has a right to. No I/O.

A plan counts a replica's room as free once it removes the replica. On a cluster its pods stay until their last request
has ended, and for as long as their team's grace period says. Only an entry in `spec.evictions` puts an end to that.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta

from earmark.api.base import Json
from earmark.api.capacity_quota import DEFAULT_RECLAIM_TIME
from earmark.api.node_group import Eviction, EvictionReason
from earmark.planner.demand.replicas import Replica
from earmark.planner.plan import Plan
from earmark.planner.refusals import Reason
from earmark.planner.state.node import Node, Occupant
from earmark.planner.state.usage import place_of
from earmark.planner.supply.quotas import Quota


def list_draining_replicas(plan: Plan) -> None:
    """Add entries for them to a plan that is not written yet. An entry lasts until its replica has gone."""
    draining = _draining(plan)
    for group in plan.groups if draining else ():
        for entry in (group.stored.spec.evictions or ()) if group.stored else ():
            if entry.kind == "ModelReplica" and (entry.namespace, entry.name) in draining:
                _add(group.evictions, entry)
    for node, replicas in draining_by_node(plan).items():
        for replica, reason, time_allowed in _in_the_way(plan, node, replicas):
            deadline = (plan.now + time_allowed).replace(microsecond=0)
            names: Json = {"namespace": replica.namespace, "name": replica.name, "node": node.name}
            _add(node.group.evictions, Eviction(kind="ModelReplica", reason=reason, deadline=deadline, **names))


def draining_by_node(plan: Plan) -> dict[Node, list[Replica]]:
    """Return the deleted replicas that may still have pods on each of a plan's nodes."""
    by_node: defaultdict[Node, list[Replica]] = defaultdict(list)
    for replica in _draining(plan).values():
        for node in plan.state.nodes_of([replica]) if replica.started else ():
            by_node[node].append(replica)
    return by_node


def _draining(plan: Plan) -> dict[tuple[str, str], Replica]:
    deleted = (replica for replica in plan.snapshot.replicas if replica.deleting)
    return {replica.key: replica for replica in (*deleted, *plan.removed)}


def _add(entries: list[Eviction], new: Eviction) -> None:
    """Add an entry, unless the replica has one for that node. Its deadline is then the first that it was given."""
    identity = new.kind, new.namespace, new.name, new.node
    if all((entry.kind, entry.namespace, entry.name, entry.node) != identity for entry in entries):
        entries.append(new)


def _in_the_way(plan: Plan, node: Node, draining: list[Replica]) -> Iterator[tuple[Replica, EvictionReason, timedelta]]:
    """Yield those of a node's draining replicas that are preempted, or whose GPUs a guarantee's owner waits for."""
    owners = _waiting_owners(plan, node, draining)
    for replica in draining:
        team = plan.snapshot.quotas.team_in(place_of(node) or "", replica.namespace)
        if times := [owner.source.spec.reclaim_time for owner in owners if owner is not team]:
            yield replica, "Reclaimed", min(times)
        elif replica in plan.removed and plan.removed[replica].reason is Reason.PREEMPTED:
            yield replica, "Preempted", DEFAULT_RECLAIM_TIME


def _waiting_owners(plan: Plan, node: Node, draining: list[Replica]) -> set[Quota]:
    """Return the quotas whose guarantees cover work on a node that cannot start beside the draining replicas."""
    quotas, usage, place = plan.snapshot.quotas, plan.state.usage, place_of(node)
    if place is None or place not in quotas.owners:
        return set()
    if sum(usage.gpus_on(node, one) for one in (*node.occupants, *draining)) <= usage.gpus_per_node(node.group):
        return set()
    waiting: tuple[Occupant, ...] = (
        *(replica for replica in node.replicas if not (replica.ready or replica in plan.spares)),
        *(pod for pod in node.pods if pod.node_name != node.node_name),
    )
    covered = (one for one in waiting if plan.state.quota_rules.is_within_guarantee(one, node))
    return {team for one in covered if isinstance(team := quotas.team_in(place, one.namespace), Quota)}
