"""Moves of replicas that earlier plans began by choice. The new replica's annotations are their only record."""

from collections.abc import Container, Iterable

from earmark.planner.demand.replicas import REPLACING, Replica


def under_way(replicas: list[Replica]) -> dict[Replica, Replica]:
    """Return the replacement of each replica that has one."""
    replacing = {(new.deployment_key, new.move.replaces): new for new in replicas if new.move and not new.deleting}
    if not replacing:
        return {}
    pairs = ((old, replacing.get((old.deployment_key, old.name))) for old in replicas if not old.deleting)
    return {old: new for old, new in pairs if new}


def has_made_room(moving: dict[Replica, Replica], removed: Container[Replica]) -> bool:
    """Return whether a replica that was moving to make room for other work has now gone."""
    return any(
        old in removed and new.move and new.move.reason in ("MakingRoom", "FairShare") for old, new in moving.items()
    )


def being_replaced(moving: dict[Replica, Replica]) -> set[str]:
    """Return the names of the nodes that replicas are leaving because one was outdated, even if it no longer is."""
    return nodes_of(old for old, new in moving.items() if new.move and new.move.reason in REPLACING)


def nodes_of(replicas: Iterable[Replica]) -> set[str]:
    """Return the names of the replicas' nodes."""
    return {node for replica in replicas for assignment in replica.assignments for node in assignment.nodes}


def emptied_by(moving: dict[Replica, Replica], replicas: list[Replica]) -> set[str]:
    """Return the names of the nodes that will have no replica once the moves are over."""
    others = (replica for replica in replicas if replica not in moving and not replica.deleting)
    return nodes_of(moving) - nodes_of(others) if moving else set()
