"""What is already running: charged to the ledger, and sorted into what stays and what must go."""

from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter, sub

from earmark.matching.taints import first_untolerated
from earmark.planner import hard_rules
from earmark.planner.demand import Demand
from earmark.planner.fleet import Fleet
from earmark.planner.ledger import Ledger
from earmark.planner.refusals import Refusal, counted, plural
from earmark.planner.replicas import Replica

_BY_CHOICE = {
    "Cheaper": Refusal("cheaper elsewhere"),
    "MakingRoom": Refusal("making room for work that waits or is dearer"),
    "NoSpareCapacity": Refusal("being replaced"),
}


@dataclass(eq=False, slots=True)
class Standing:
    """One deployment's replicas."""

    demand: Demand
    existing: list[Replica] = field(default_factory=list)
    """As the plan found them, even those being deleted. Their names are taken."""
    staying: list[Replica] = field(default_factory=list)
    outdated: list[Replica] = field(default_factory=list)
    """Made from an older template."""
    leaving: dict[Replica, Refusal] = field(default_factory=dict)
    unseated: list[Replica] = field(default_factory=list)
    """On a pool but on no node that is known: written by Modelplane, or given to `plan` without their NodeGroups."""
    lost: list[Replica] = field(default_factory=list)
    """Their node was withdrawn, or taken by another pod, before they started."""
    replacements: dict[Replica, Replica] = field(default_factory=dict)
    """Of the leaving replicas that move by choice."""

    @property
    def kept(self) -> list[Replica]:
        return [*self.staying, *self.outdated, *self.leaving]

    @property
    def missing(self) -> int:
        return self.demand.replicas - len(self.staying) - len(self.outdated)

    @property
    def is_settled(self) -> bool:
        return not (self.missing or self.outdated or self.leaving or self.unseated or self.lost)

    @property
    def turnover(self) -> tuple[str, str] | None:
        """A condition's reason and message, while replicas are being replaced."""
        if any(each.move and each.move.reason == "NoSpareCapacity" and not each.ready for each in self.staying):
            left = plural(len(self.leaving) + len(self.outdated), "more replica")
            how = "so replicas are replaced one at a time, each stopped before its replacement starts"
            return "ReplacingInPlace", f"There is no spare capacity, {how}; {left} to go."
        if self.leaving:
            why = counted((each, 1) for each in self.leaving.values())
            return "Moving", f"{plural(len(self.leaving), 'replica')} will move once a replacement serves: {why}."
        if self.outdated:
            old = plural(len(self.outdated), "replica")
            return "RollingOut", f"{old} of an older template will be replaced as room allows."
        return None

    def begin_move(self, old: Replica, new: Replica) -> None:
        assert new.move
        self.staying.remove(old)
        self.replacements[old], self.leaving[old] = new, _BY_CHOICE[new.move.reason]

    @property
    def clusters(self) -> Counter[str]:
        return Counter(each.cluster for each in (*self.staying, *self.outdated))


def take_stock(fleet: Fleet, ledger: Ledger, moving: dict[Replica, Replica]) -> tuple[list[Standing], list[Replica]]:
    """Also returns the replicas whose deployment is absent or unreadable, which are left alone."""
    standings = {each.key: Standing(each) for each in sorted(fleet.demands, key=lambda each: each.key)}
    strays = []
    for replica in fleet.replicas:
        if standing := standings.get((replica.namespace, replica.deployment)):
            standing.existing.append(replica)
        elif not replica.deleting:
            strays.append(replica)
            _charge(ledger, replica)
    for standing in standings.values():
        if standing.existing:
            _sort_out(ledger, standing)
    overcommitted = {
        node for group in ledger.groups.values() if min(map(min, set(group.free.values())), default=0) < 0
        for node, free in group.free.items() if min(free) < 0
    }  # fmt: skip
    ledger.start()
    for standing in standings.values():
        for replica in (*standing.unseated, *standing.lost):
            release(ledger, replica)
        if overcommitted:
            _give_way(ledger, standing, overcommitted)
    for old, new in sorted(moving.items(), key=lambda pair: pair[0].name):
        standing = standings.get((old.namespace, old.deployment))
        if standing and old in standing.staying and new in standing.staying:
            if (old.do_not_disrupt or standing.demand.do_not_disrupt) and is_movable(ledger, new):  # Called off.
                standing.staying.remove(new)
                standing.lost.append(new)
                release(ledger, new)
            else:
                standing.begin_move(old, new)
    return list(standings.values()), sorted(strays, key=lambda each: (each.namespace, each.name))


def release(ledger: Ledger, replica: Replica) -> None:
    for seat, engine in zip(replica.seats, replica.engines, strict=True):
        ledger.release(seat, engine)


def _charge_if_plain(ledger: Ledger, replica: Replica, permitted: int) -> bool:
    """The short way for nearly every replica of a large fleet: one pod, on a node that gives it no cause to move."""
    if len(replica.seats) != 1 or len((seat := replica.seats[0]).nodes) != 1:
        return False
    group, node, engine = ledger.groups.get(seat.group or ""), seat.nodes[0], replica.engines[0]
    if not (group and (offering := group.offering) and permitted & offering.bit and node in group.free):
        return False
    if group.draining or group.lapsed or group.doors or offering.pool.spec.taints or group.machine.misfit(engine):
        return False
    group.free[node] = tuple(map(sub, group.free[node], group.machine.needs(engine)[0]))
    return True


def _charge(ledger: Ledger, replica: Replica) -> bool:
    """Returns whether all of its nodes exist."""
    whole = True
    for seat, engine in zip(replica.seats, replica.engines, strict=True):
        if (group := ledger.groups.get(seat.group or "")) is None:
            whole = False
            continue
        free = group.free
        for node, need in zip(seat.nodes, group.machine.needs(engine) * engine.copies, strict=False):
            if node in free:
                free[node] = tuple(map(sub, free[node], need))
            else:
                whole = False
    return whole


def _sort_out(ledger: Ledger, standing: Standing) -> None:
    platform, demand = ledger.platform, standing.demand
    permitted = hard_rules.allowed(platform, demand.policy, running=True)
    standing.existing.sort(key=attrgetter("index", "name"))
    for replica in standing.existing:
        if replica.deleting:
            continue
        if replica.revision == demand.revision and _charge_if_plain(ledger, replica, permitted):
            standing.staying.append(replica)
            continue
        if not _charge(ledger, replica):
            if not replica.readable or any(platform.is_unknown(replica.cluster, each.pool) for each in replica.seats):
                standing.staying.append(replica)
            elif all(each.group in ledger.groups for each in replica.seats):
                standing.lost.append(replica)
            else:
                standing.unseated.append(replica)
            continue
        refusal, outdated = None, replica.revision not in (demand.revision, None)
        for seat, engine in zip(replica.seats, replica.engines, strict=True):
            group = ledger.groups[seat.group or ""]
            if group.frozen or not replica.readable:
                refusal, outdated = None, False
                break
            if group.draining or not (offering := group.offering):
                refusal = group.draining
            elif not permitted & offering.bit:
                refused = hard_rules.refusals(platform, demand.policy, running=True)
                refusal = next(why for mask, why in refused if mask & offering.bit)
            elif group.lapsed and (demand.policy.reservation or demand.policy.capacity == "RequireReserved"):
                refusal = group.lapsed
            elif group.doors.keys() & seat.nodes:
                refusal = Refusal("pool over its maximum", f"{offering.pool.name} may have {offering.pool.maximum}")
            elif not replica.started and not replica.ready and (misfit := group.machine.misfit(engine)):
                refusal = misfit
            elif taints := offering.pool.spec.taints:
                tolerated = not first_untolerated(taints, demand.policy.tolerations)
                outdated |= tolerated and bool(first_untolerated(taints, replica.tolerations))
        if refusal:
            standing.leaving[replica] = refusal
        else:
            (standing.outdated if outdated else standing.staying).append(replica)
    if demand.min_clusters > 1:
        _unbunch(ledger, standing)


def _unbunch(ledger: Ledger, standing: Standing) -> None:
    demand, clusters = standing.demand, standing.clusters
    if len(clusters) >= demand.min_clusters:
        return
    excess = clusters.total() - len(clusters) - (demand.replicas - demand.min_clusters)
    for members in (standing.outdated, standing.staying):
        for replica in reversed(members.copy()):
            if excess > 0 and clusters[replica.cluster] > 1 and is_movable(ledger, replica):
                excess -= 1
                clusters[replica.cluster] -= 1
                members.remove(replica)
                standing.leaving[replica] = Refusal("too few clusters", f"minClusters is {demand.min_clusters}")


def is_movable(ledger: Ledger, replica: Replica) -> bool:
    groups = [ledger.groups.get(seat.group or "") for seat in replica.seats]
    return replica.readable and all(group and not group.frozen for group in groups)


def _give_way(ledger: Ledger, standing: Standing, overcommitted: set[str]) -> None:
    for replica in reversed(standing.staying.copy()):
        if not replica.started and is_movable(ledger, replica):
            nodes = [(seat.group or "", node) for seat in replica.seats for node in seat.nodes if node in overcommitted]
            if any(min(ledger.groups[group].free.get(node, (0,))) < 0 for group, node in nodes):
                standing.staying.remove(replica)
                standing.lost.append(replica)
                release(ledger, replica)
