"""The ledger as a plan finds it: the node groups that exist, and which offerings are open now."""

import math
from collections import Counter
from datetime import datetime

from earmark.api.node_group import NodeGroup
from earmark.planner.refusals import Refusal
from earmark.planner.snapshot import Snapshot
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.group import Group, NodePhase
from earmark.planner.supply.offerings import NO_MACHINE, Pool
from earmark.planner.supply.reservations import Phase, ceiling, phase_of, stamp
from earmark.planner.supply.supply import Supply

Phases = dict[str, tuple[Phase, Refusal | None]]


def build_state(snapshot: Snapshot, now: datetime, emptying: set[str]) -> FleetState:
    """Its nodes are all empty, and it has not been started. Moves under way are emptying some of them."""
    supply = snapshot.supply
    phases = {
        name: phase_of(each, now, snapshot.settings.drain_lead, what_if=snapshot.by_dates)
        for name, each in supply.reservations.items()
    }
    groups = [_group(supply, each, phases, now) for each in sorted(snapshot.groups, key=lambda each: each.name)]
    ceilings = _ceilings(supply, groups, now)
    _withdraw_unlaunched(groups, ceilings)
    _mark_surplus(groups, emptying)
    return FleetState(
        supply, {each.name: each for each in groups}, ceilings, _closed(snapshot, groups, phases, ceilings)
    )


def _group(supply: Supply, stored: NodeGroup, phases: Phases, now: datetime) -> Group:
    def place_of(cloud_id: str | None) -> str | None:
        return cloud_id and supply.places.get(cloud_id, cloud_id)

    def phase_at(place: str | None) -> tuple[Phase, Refusal | None]:
        aliases = supply.aliases.get(place or "")
        return phases[aliases[0].name] if aliases else (Phase.UNKNOWN if place else Phase.OPEN, None)

    spec, offering = stored.spec, supply.by_identity.get(stored.spec.identity)
    if offering and offering.group_name != stored.name:
        offering = None
    group = Group(stored.name, offering.machine if offering else NO_MACHINE, offering, stored)
    group.reservation_id = place_of(spec.reservation.id if spec.reservation else None)
    phase, refusal = (
        phases[offering.reservation.name] if offering and offering.reservation else phase_at(group.reservation_id)
    )
    for node in stored.status.nodes:
        place = place_of(node.reservation_id)
        group.observed[node.name] = None if place and phase_at(place)[0] is Phase.LAPSED else place
    if phase is Phase.LAPSED:
        price = supply.price(group.cluster, spec.instance_type, "on-demand")
        group.lapsed, group.reservation_id, group.is_priced = refusal, None, price is not None
        group.cost = supply.cost(price, group.machine)
    if (failure := stored.status.launch_failure) and now < failure.retry_time:
        what = (
            f"{spec.cluster_name}/{spec.pool_name} {spec.reservation.name if spec.reservation else spec.capacity_type}"
        )
        group.backed_off = Refusal("launch failed", f"{what}: {failure.message}; next try {stamp(failure.retry_time)}")
    if (
        supply.is_unknown(spec.cluster_name, spec.pool_name, None if offering else spec.instance_type)
        or phase is Phase.UNKNOWN
    ):
        group.frozen = True
    elif stored.deleting:
        group.draining = Refusal("node group being deleted", stored.name)
    elif phase is Phase.DRAINING:
        group.draining = refusal
    elif offering is None:
        group.draining = Refusal("no longer offered", f"pool {spec.cluster_name}/{spec.pool_name} changed")
    return group


def _ceilings(supply: Supply, groups: list[Group], now: datetime) -> dict[str, float]:
    launched: Counter[str] = Counter()
    strays: Counter[str] = Counter()
    for group in groups:
        for sits_in in group.observed.values():
            if place := group.reservation_id or sits_in:
                launched[place] += 1
                strays[place] += not group.reservation_id  # An on-demand node in an open reservation.
    ceilings: dict[str, float] = {}
    for place, aliases in supply.aliases.items():
        counts = (ceiling(each, launched[place], now) for each in aliases)
        lowest = min((count for count in counts if count is not None), default=math.inf)
        ceilings[place] = max(0, lowest - strays[place])
    return ceilings


def _withdraw_unlaunched(groups: list[Group], ceilings: dict[str, float]) -> None:
    """Their launch failed or must not happen, or someone else took slots that an earlier plan counted on."""
    held: Counter[str | None] = Counter()
    for group in groups:
        held[group.reservation_id] += len(group.free)

    def withdraw(group: Group, limit: float) -> None:
        for node in reversed(list(group.free)) if held[group.reservation_id] > limit and not group.frozen else ():
            if held[group.reservation_id] > limit and node not in group.observed:
                group.set(node, None)
                held[group.reservation_id] -= 1

    for group in groups:
        was_seen = group.stored and group.stored.status.conditions
        if group.backed_off or (was_seen and (group.draining or group.lapsed)):
            withdraw(group, -1)
    for group in reversed(groups):
        if not group.draining:
            withdraw(group, ceilings.get(group.reservation_id or "", math.inf))


def _mark_surplus(groups: list[Group], emptying: set[str]) -> None:
    """When a pool's maximum is lowered, its newest nodes on its dearest offerings go."""
    counts: Counter[Pool] = Counter()
    counted = [(group.offering, group) for group in groups if group.offering and not group.draining]
    for offering, group in sorted(counted, key=lambda each: (each[1].cost, each[0].bit)):
        nodes = [each for each in group.free if not (each in emptying and group.is_rented(each))]
        group.doors = dict.fromkeys(nodes[max(0, offering.pool.maximum - counts[offering.pool]) :], NodePhase.SHUT)
        counts[offering.pool] += len(nodes)


def _closed(
    snapshot: Snapshot, groups: list[Group], phases: Phases, ceilings: dict[str, float]
) -> list[tuple[int, Refusal]]:
    supply, closed = snapshot.supply, []
    for name, reservation in supply.reservations.items():
        mask, refusal = supply.by_reservation.get(reservation.place, 0), phases[name][1]
        if refusal:
            closed.append((mask, refusal))
        elif ceilings[reservation.place] == math.inf:
            may_fall_back = sum(each.bit for each in supply.among(mask) if not each.pool.reserved_only)
            closed.append((may_fall_back, Refusal("reservation's size unknown", f"{name} has no status.total")))
        if reservation.deleting:
            selected = sum(each.bit for each in supply.among(mask) if not each.pool.spec.strict)
            closed.append((selected, Refusal("reservation being deleted", name)))
    for name, mask in supply.by_cluster.items():
        if supply.clusters[name].deleting:
            closed.append((mask, Refusal("cluster being deleted", name)))
    closed += [(group.offering.bit, group.draining) for group in groups if group.offering and group.draining]
    return closed
