"""The whole decision, step by step."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from earmark.planner.fleet import Fleet
from earmark.planner.groups import Door, Group
from earmark.planner.ledger import Ledger
from earmark.planner.moves import emptied_by, has_made_room, nodes_of, under_way
from earmark.planner.occupancy import Occupancy
from earmark.planner.opening import open_ledger
from earmark.planner.placing import place
from earmark.planner.pods.housing import Housing, groups_by_cluster
from earmark.planner.pods.lodging import Lodging
from earmark.planner.pods.population import Pod, Population
from earmark.planner.reasons import why_unplaced
from earmark.planner.refusals import Refusal
from earmark.planner.replicas import Replica
from earmark.planner.savings import Savings
from earmark.planner.standing import Standing, take_stock
from earmark.planner.turnover import Turnover

_SAVING_ROUNDS = 50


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
    removed: dict[Replica, Refusal]
    unplaced: dict[tuple[str, str], Unplaced]
    nominated: dict[str, dict[Pod, str]]
    """By cluster: the node for each ordinary pod that waits, or whose own node is going."""
    unplaced_pods: dict[str, dict[Pod, str]]

    @property
    def replicas(self) -> list[Replica]:
        return [replica for each in self.standings.values() for replica in each.kept] + self.strays

    @property
    def added_hourly_cost(self) -> float:
        return sum(self.price(group, node) or 0 for group in self.groups for node in group.free)

    def price(self, group: Group, node: str) -> float | None:
        """By where its machine really sits."""
        if group.sits_in(node):
            return 0.0
        if group.offering and not group.offering.reservation:
            return group.offering.price
        assert group.stored
        spec = group.stored.spec
        return self.fleet.platform.price(group.cluster, spec.instance_type, spec.rented_as)


def plan(fleet: Fleet, now: datetime, *, save: bool = True, between_steps: Callable[[], None] = lambda: None) -> Plan:
    """Looking for moves that save money reads every node, so the controller does not ask for it on every change.

    `between_steps` may raise, to give up a plan that is no longer wanted.
    """
    moving = under_way(fleet.replicas)
    emptying = emptied_by(moving, fleet.replicas)
    ledger = open_ledger(fleet, now, emptying)
    housings = _housings(fleet, ledger, now)
    between_steps()
    standings, strays = take_stock(fleet, ledger, moving)
    between_steps()
    for housing in housings:
        housing.seat_on_running_nodes()
    if emptying:
        _shut_emptying(ledger, emptying & nodes_of(old for each in standings for old in each.replacements))
    unsettled = [each for each in standings if not each.is_settled]
    turnover = Turnover(ledger, fleet.settings)
    ledger.remove_idle_nodes()
    for standing in unsettled:
        turnover.reseat(standing)
        turnover.retire(standing)
    for _ in range(_SAVING_ROUNDS):
        while _advance(ledger, turnover, unsettled):
            unsettled = [each for each in unsettled if not each.is_settled]
        # Room that has just been made cannot wait to be filled, or its node would be given up as idle.
        if not (fleet.settings.budget and (save or has_made_room(moving, turnover.removed))):
            break
        lodged = {node for each in housings for node in (*each.lodging.on, *each.lodging.unseen)}
        occupancy = Occupancy(ledger, standings, strays, lodged, fleet.settings, now)
        savings = Savings(ledger, turnover, occupancy, fleet.settings, now, between_steps)
        if not (savings.run() if save else savings.fill()) or not fleet.platform.what_if:
            break
    for housing in housings:
        housing.finish(save=save)
    ledger.keep_minimums()
    return Plan(
        fleet,
        now,
        ledger,
        _groups_to_keep(ledger, now),
        {each.demand.key: each for each in standings},
        strays,
        turnover.written,
        turnover.removed,
        _unplaced(ledger, unsettled),
        {each.lodging.cluster: dict(each.lodging.nominations()) for each in housings},
        {each.lodging.cluster: each.unplaced for each in housings},
    )


def _housings(fleet: Fleet, ledger: Ledger, now: datetime) -> list[Housing]:
    """For the clusters that have ordinary pods."""
    names = {name for name, each in fleet.populations.items() if each.pods}
    names |= {each.spec.cluster_name for each in fleet.groups if any(node.has_pods for node in each.status.nodes)}
    groups = groups_by_cluster(ledger.groups.values()) if names else {}
    lodgings = (
        Lodging(ledger, each, groups.get(each, []), fleet.populations.get(each, Population()), now)
        for each in sorted(names)
    )
    return [Housing(each, fleet.settings, now) for each in lodgings]


def _shut_emptying(ledger: Ledger, nodes: set[str]) -> None:
    """A new pod on one of them would undo the saving."""
    for group in ledger.groups.values():
        for node in sorted(nodes & group.free.keys()):
            if group.is_rented(node):
                ledger.set_door(group, node, Door.LEAVING)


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


def _groups_to_keep(ledger: Ledger, now: datetime) -> list[Group]:
    """An empty group stays while the quota allows, because a cloud takes minutes to make one."""
    kept = []
    spare = {name: 0 if each.deleting else ledger.spare_groups(name) for name, each in ledger.platform.clusters.items()}
    for _, group in sorted(ledger.groups.items()):
        if group.free or group.frozen or group.backed_off or (group.stored and group.stored.unadvertised(now)):
            kept.append(group)
        elif group.stored and not (group.draining or group.lapsed) and spare[group.cluster] > 0:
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
