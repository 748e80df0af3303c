"""The whole decision, step by step."""

from dataclasses import dataclass
from datetime import datetime

from earmark.planner.fleet import Fleet
from earmark.planner.groups import Group
from earmark.planner.ledger import Ledger
from earmark.planner.opening import open_ledger
from earmark.planner.placing import place
from earmark.planner.reasons import why_unplaced
from earmark.planner.replicas import Replica
from earmark.planner.standing import Standing, take_stock
from earmark.planner.turnover import Turnover


@dataclass(frozen=True)
class Unplaced:
    replicas: int
    reason: str
    message: str


@dataclass(frozen=True)
class Plan:
    fleet: Fleet
    now: datetime
    ledger: Ledger
    groups: list[Group]
    """Every node group that should exist."""
    standings: dict[tuple[str, str], Standing]
    strays: list[Replica]
    """Left alone, because their deployment is absent or cannot be read."""
    written: dict[Replica, Standing]
    removed: list[Replica]
    unplaced: dict[tuple[str, str], Unplaced]

    @property
    def replicas(self) -> list[Replica]:
        return [replica for each in self.standings.values() for replica in each.kept] + self.strays

    @property
    def added_hourly_cost(self) -> float:
        return sum(len(each.free) * (self.price(each) or 0) for each in self.groups)

    def price(self, group: Group) -> float | None:
        if group.offering or not group.stored:
            return group.offering.price if group.offering else None
        return self.fleet.platform.price(
            group.cluster, group.stored.spec.instance_type, group.stored.spec.capacity_type
        )


def plan(fleet: Fleet, now: datetime) -> Plan:
    ledger = open_ledger(fleet, now)
    standings, strays = take_stock(fleet, ledger)
    unsettled = [each for each in standings if not each.is_settled]
    turnover = Turnover(ledger)
    ledger.remove_idle_nodes()
    for standing in unsettled:
        turnover.reseat(standing)
        turnover.retire(standing)
    while _advance(ledger, turnover, unsettled):
        unsettled = [each for each in unsettled if not each.is_settled]
    ledger.keep_minimums()
    return Plan(
        fleet,
        now,
        ledger,
        _groups_to_keep(ledger),
        {each.demand.key: each for each in standings},
        strays,
        turnover.written,
        turnover.removed,
        _unplaced(ledger, unsettled),
    )


def _advance(ledger: Ledger, turnover: Turnover, unsettled: list[Standing]) -> bool:
    """One round. What it frees may let another round do more."""
    ledger.remove_idle_nodes()
    ledger.keep_minimums(reserved_only=True)
    wants = {want: each for each in unsettled if (want := turnover.want(each))}
    placed = place(ledger, list(wants))
    for each in sorted(placed, key=lambda each: ledger.groups[each.seats[0].group or ""].reservation_id is None):
        turnover.add(wants[each.want], each.cluster, each.seats)
    changed = bool(placed)
    for standing in unsettled:
        if standing.leaving or standing.outdated:
            changed |= turnover.retire(standing)
            while turnover.roll(standing):
                turnover.retire(standing)
                changed = True
    return changed


def _groups_to_keep(ledger: Ledger) -> list[Group]:
    """An empty group stays while the quota allows, because a cloud takes minutes to make one."""
    kept = []
    spare = {name: 0 if each.deleting else ledger.spare_groups(name) for name, each in ledger.platform.clusters.items()}
    for _, group in sorted(ledger.groups.items()):
        if group.free or group.frozen:
            kept.append(group)
        elif group.stored and not group.draining and spare[group.cluster] > 0:
            spare[group.cluster] -= 1
            kept.append(group)
    return kept


def _unplaced(ledger: Ledger, standings: list[Standing]) -> dict[tuple[str, str], Unplaced]:
    unplaced: dict[tuple[str, str], Unplaced] = {}
    known: dict[object, Unplaced] = {}
    for standing in standings:
        demand, clusters = standing.demand, standing.clusters
        if (missing := standing.missing) <= 0:
            continue
        spread = (demand.key,) if demand.min_clusters > 1 else ()
        if (key := (demand.policy, demand.engines, demand.problem, missing, spread)) not in known:
            known[key] = Unplaced(missing, *why_unplaced(ledger, demand, clusters, missing))
        unplaced[demand.key] = known[key]
    return unplaced
