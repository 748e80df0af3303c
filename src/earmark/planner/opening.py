"""The ledger as a plan finds it: the node groups that exist, and which offerings are open now."""

import math
from collections import Counter
from datetime import datetime

from earmark.api.node_group import NodeGroup
from earmark.planner.fleet import Fleet
from earmark.planner.groups import Group
from earmark.planner.ledger import Ledger
from earmark.planner.platform import Platform
from earmark.planner.pools import NO_MACHINE, Pool
from earmark.planner.refusals import Refusal
from earmark.planner.reservations import Phase, ceiling, phase_of

Phases = dict[str, tuple[Phase, Refusal | None]]


def open_ledger(fleet: Fleet, now: datetime) -> Ledger:
    """Its nodes are all empty, and it has not been started."""
    platform = fleet.platform
    phases = {
        name: phase_of(each, now, fleet.drain_lead, what_if=platform.what_if)
        for name, each in platform.reservations.items()
    }
    groups = {each.name: _group(platform, each, phases) for each in sorted(fleet.groups, key=lambda each: each.name)}
    ceilings = _ceilings(platform, list(groups.values()), now)
    _withdraw_unlaunched(list(groups.values()), ceilings)
    _mark_surplus(list(groups.values()))
    return Ledger(platform, groups, ceilings, _closed(fleet, list(groups.values()), phases, ceilings))


def _group(platform: Platform, stored: NodeGroup, phases: Phases) -> Group:
    spec = stored.spec
    reservation_id = spec.reservation.id if spec.reservation else None
    offering = platform.by_identity.get(spec.identity)
    if offering and offering.group_name != stored.name:
        offering = None
    group = Group(stored.name, offering.pool.machine if offering else NO_MACHINE, offering, stored)
    known = [offering.reservation] if offering else platform.aliases.get(reservation_id or "", [None])
    phase, refusal = phases[known[0].name] if known[0] else (Phase.UNKNOWN if reservation_id else Phase.OPEN, None)
    if platform.is_unknown(spec.cluster_name, spec.pool_name) or phase is Phase.UNKNOWN:
        group.frozen = True
    elif stored.deleting:
        group.draining = Refusal("node group being deleted", stored.name)
    elif phase is Phase.DRAINING:
        group.draining = refusal
    elif offering is None:
        group.draining = Refusal("no longer offered", f"pool {spec.cluster_name}/{spec.pool_name} changed")
    return group


def _ceilings(platform: Platform, groups: list[Group], now: datetime) -> dict[str, float]:
    launched: Counter[str] = Counter()
    strays: Counter[str] = Counter()
    for group in groups:
        for node in group.stored.status.nodes if group.stored else ():
            if reservation_id := group.reservation_id or node.reservation_id:
                launched[reservation_id] += 1
                strays[reservation_id] += not group.reservation_id  # An on-demand node in an open reservation.
    ceilings: dict[str, float] = {}
    for reservation_id, aliases in platform.aliases.items():
        counts = (ceiling(each, launched[reservation_id], now) for each in aliases)
        lowest = min((count for count in counts if count is not None), default=math.inf)
        ceilings[reservation_id] = max(0, lowest - strays[reservation_id])
    return ceilings


def _withdraw_unlaunched(groups: list[Group], ceilings: dict[str, float]) -> None:
    """Someone else took slots that an earlier plan counted on."""
    held: Counter[str | None] = Counter()
    for group in groups:
        held[group.reservation_id] += len(group.free)
    for group in reversed(groups):
        limit = ceilings.get(group.reservation_id or "", math.inf)
        if held[group.reservation_id] > limit and group.stored and not group.frozen and not group.draining:
            launched = {node.name for node in group.stored.status.nodes}
            for node in reversed(group.stored.spec.nodes):
                if held[group.reservation_id] > limit and node not in launched:
                    group.set(node, None)
                    held[group.reservation_id] -= 1


def _mark_surplus(groups: list[Group]) -> None:
    """When a pool's maximum is lowered, its newest nodes on its dearest offerings go."""
    counts: Counter[Pool] = Counter()
    counted = [(group.offering, group) for group in groups if group.offering and not group.draining]
    for offering, group in sorted(counted, key=lambda each: each[0].bit):
        kept = max(0, offering.pool.maximum - counts[offering.pool])
        counts[offering.pool] += len(group.free)
        if len(group.free) > kept:
            group.surplus = set(list(group.free)[kept:])


def _closed(fleet: Fleet, groups: list[Group], phases: Phases, ceilings: dict[str, float]) -> list[tuple[int, Refusal]]:
    platform, closed = fleet.platform, []
    for name, reservation in platform.reservations.items():
        mask, refusal = platform.by_reservation.get(reservation.spec.id, 0), phases[name][1]
        if refusal:
            closed.append((mask, refusal))
        elif ceilings[reservation.spec.id] == math.inf:
            may_fall_back = sum(each.bit for each in platform.among(mask) if not each.pool.reserved_only)
            closed.append((may_fall_back, Refusal("reservation's size unknown", f"{name} has no status.total")))
        if reservation.deleting:
            selected = sum(each.bit for each in platform.among(mask) if not each.pool.spec.strict)
            closed.append((selected, Refusal("reservation being deleted", name)))
    for name, mask in platform.by_cluster.items():
        if platform.clusters[name].deleting:
            closed.append((mask, Refusal("cluster being deleted", name)))
    closed += [(group.offering.bit, group.draining) for group in groups if group.offering and group.draining]
    return closed
