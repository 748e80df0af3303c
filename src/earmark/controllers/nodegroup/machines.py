"""Which machine fills which of a NodeGroup's nodes, and when a launch counts as failed. No I/O."""

from datetime import datetime, timedelta

from earmark.api.node_group import LaunchFailure, NodeGroup, Unadvertised
from earmark.clouds.cloud import Instance

JOIN_TIME = timedelta(minutes=20)
"""For a machine to be a ready Node with its devices published. The largest take over ten minutes."""

_FIRST_BACK_OFF = timedelta(minutes=1)
_LONGEST_BACK_OFF = timedelta(minutes=30)
_DISTRUST = timedelta(hours=1)


def bind(group: NodeGroup, instances: list[Instance], busy: set[str]) -> tuple[dict[str, Instance], list[Instance]]:
    """The machine that fills each planned node, and those left over. A machine keeps its node for life."""
    by_name = {each.node_name: each for each in instances}
    planned = set(group.spec.nodes)
    bound = {
        each.name: by_name.pop(each.node_name)
        for each in group.status.nodes
        if each.name in planned and each.node_name in by_name
    }
    spare = sorted(by_name.values(), key=lambda each: (each.node_name in busy, each.node_name))
    for node in group.spec.nodes:
        if node not in bound and spare:
            bound[node] = spare.pop()
    return bound, spare


def overdue(group: NodeGroup, unready: set[str], registered: dict[str, bool], now: datetime) -> set[str]:
    """The Nodes that have been absent or unready for so long that their machines should be replaced.

    `registered` says whether each of the cluster's Nodes is Ready. When most are not, the machines are not the cause.
    """
    if sum(not ready for ready in registered.values()) > max(1, len(registered) // 2):
        unready = unready - registered.keys()
    since = {each.node_name: each.unready_since for each in group.status.nodes}
    return {name for name in unready if now - (since.get(name) or now) > JOIN_TIME}


def unadvertised_after(last: Unadvertised | None, lacking: list[str] | None, now: datetime) -> Unadvertised | None:
    """It outlives the node that showed it, or the next plan would launch another."""
    current = last if last and now < last.retry_time else None
    if lacking is None or (current and current.resources == lacking):
        return current
    return Unadvertised(resources=lacking, retry_time=now.replace(microsecond=0) + _DISTRUST) if lacking else None


def failure_after(last: LaunchFailure | None, reason: str, message: str, now: datetime) -> LaunchFailure:
    """Each failure in a row doubles the wait. One during the wait is the same failure, heard again."""
    if last and now < last.retry_time:
        return last
    count = last.count + 1 if last and now < last.retry_time + _LONGEST_BACK_OFF else 1
    wait = min(_FIRST_BACK_OFF * 2 ** min(count - 1, 10), _LONGEST_BACK_OFF)
    return LaunchFailure(reason=reason, message=message, count=count, retry_time=now.replace(microsecond=0) + wait)
