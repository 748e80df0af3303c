"""Moves that were begun by choice. The new replica's annotations are their only record."""

from collections.abc import Container, Iterable

from earmark.planner.demand.replicas import Replica


def under_way(replicas: list[Replica]) -> dict[Replica, Replica]:
    """The replacement of each replica that has one."""
    new = {(each.namespace, each.deployment, each.move.replaces): each for each in replicas if each.move}
    pairs = ((each, new.get((each.namespace, each.deployment, each.name))) for each in replicas) if new else ()
    return {
        old: replacement for old, replacement in pairs if replacement and not old.deleting and not replacement.deleting
    }


def has_made_room(moving: dict[Replica, Replica], removed: Container[Replica]) -> bool:
    return any(old in removed and new.move and new.move.reason == "MakingRoom" for old, new in moving.items())


def nodes_of(replicas: Iterable[Replica]) -> set[str]:
    return {node for each in replicas for assignment in each.assignments for node in assignment.nodes}


def emptied_by(moving: dict[Replica, Replica], replicas: list[Replica]) -> set[str]:
    """The nodes on which nothing else runs."""
    others = (each for each in replicas if each not in moving and not each.deleting)
    return nodes_of(moving) - nodes_of(others) if moving else set()
