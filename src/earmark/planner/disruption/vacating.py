"""Drains reserved nodes that run only cheap ordinary pods, so that dearer work can have their slots.

Both halves start as one move. The dearer work is planned onto a new node in the slot, which keeps anything else from
taking it, and which becomes ready once the old node is empty.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.held_slots import avoiding_held_slots, closed
from earmark.planner.disruption.simulate import SLACK, Simulator, Trial
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.offering_index import offering_index_for
from earmark.planner.scheduling.pods.rounds import NewNodes
from earmark.planner.scheduling.pods.scheduler import PodScheduler
from earmark.planner.state.disruption import Disruption
from earmark.planner.state.node import Node, NodePhase, Occupant

_KINDS_TRIED, _DRAINS_TRIED = 20, 3
"""For each reservation: the kinds of node whose pods are offered other room, and how many that get it are judged."""
_RENTALS_TRIED = 8
_FEW_NODES = 100
"""In a larger cluster each trial takes too long for a plan that pods are waiting for, so only running pods give way."""

_Taker = frozenset[str]
"""The namespaces of some work that wants a slot."""
_NO_TEAM = ""


class Rental(NamedTuple):
    """Rented nodes that could be given up, with the replicas on them."""

    nodes: list[Node]
    replicas: list[Replica]
    offerings: int
    """Those that some of the work on the nodes may use."""

    @property
    def cost(self) -> float:
        return sum(node.group.cost for node in self.nodes)

    @property
    def namespaces(self) -> frozenset[str]:
        return frozenset(occupant.namespace for node in self.nodes for occupant in node.occupants)


class Vacating:
    """The search in one reservation, among one cluster's nodes. It leaves a trial for the caller to start."""

    def __init__(self, simulator: Simulator, cluster: ClusterNodes, place: str, nodes: list[Node]) -> None:
        self._simulator, self._state, self._cluster, self._place = simulator, simulator.state, cluster, place
        self.offerings = self._state.supply.by_reservation[place]
        index = offering_index_for(self._state.supply, cluster.cluster, cluster.all_needs)
        worth = {node: sum(index.value(index.size_of(pod.needs)) for pod in node.pods) for node in nodes}
        self._nodes = sorted(nodes, key=lambda node: (worth[node], node.name))
        self._least_worth = worth[self._nodes[0]]
        self._worth_when_full = max(index.value(index.sizes[node.group.machine]) for node in nodes)

    def for_rentals(self, rentals: Iterable[Rental]) -> Trial | None:
        """Try giving slots to work that is rented for, if that saves enough and the budgets allow it."""
        usable = (rental for rental in rentals if rental.offerings & self.offerings)
        dearest = sorted(usable, key=lambda rental: -rental.cost)[:_RENTALS_TRIED]
        free = int(self._state.slots(self._place))
        for size in sorted({len(rental.nodes) for rental in dearest if len(rental.nodes) > free}):
            rivals = [rental for rental in dearest if len(rental.nodes) <= size]
            most_saved = min(sum(rental.cost for rental in rivals), max(rivals[0].cost, size * self._worth_when_full))
            most_added = most_saved - self._simulator.settings.min_saving + SLACK
            if self._least_worth * (size - free) > most_added:
                continue
            mark = self._state.mark()
            avoided = [node for rental in rivals for node in rental.nodes]
            for drain, takers in self._drains(size - free, avoided, {rental.namespaces for rental in rivals}):
                allowed = [rental for rental in rivals if rental.namespaces in takers]
                if -drain.saving <= most_added and (trial := self._with_rentals(mark, drain, allowed)):
                    return trial
        return None

    def for_pods(self, scheduler: PodScheduler, pods: list[Pod]) -> Trial | None:
        """Try freeing a slot that pods with no node would then take. Placing them outweighs the added cost.

        They could not be moved aside later, so a reservation that replicas will need is left as it is.
        """
        if self._state.slots(self._place) or self._simulator.rollout.look_ahead.claims_on(self._place):
            return None
        for drain, takers in self._drains(1, [], {frozenset([pod.namespace]) for pod in pods}):
            mark, namespaces = self._state.mark(), frozenset().union(*takers)
            scheduler.reschedule([pod for pod in pods if pod.namespace in namespaces], NewNodes.CHEAPEST)
            is_taken = not self._state.slots(self._place)
            self._state.undo(mark)
            if is_taken and self._simulator.budgets.allows(drain.disruption):
                return drain
        return None

    def _drains(
        self, count: int, avoided: list[Node], takers: Collection[_Taker]
    ) -> Iterator[tuple[Trial, Collection[_Taker]]]:
        """Yield trials that each empty this many nodes, but not onto the avoided. Asking for one undoes the last.

        Each comes with those of the `takers` that may have the slots.
        """
        usable = [node for node in self._nodes if self._not_guaranteed_against([node], takers)]
        by_kind = {(node.group, frozenset(pod.needs for pod in node.pods)): node for node in reversed(usable)}
        found = 0
        for first in sorted(by_kind.values(), key=usable.index)[:_KINDS_TRIED]:
            nodes = usable[usable.index(first) :][:count]
            if found == _DRAINS_TRIED or len(nodes) < count:
                return
            if not (allowed := self._not_guaranteed_against(nodes, takers)):
                continue
            mark = self._state.mark()
            with avoiding_held_slots(self._state, self._cluster.cluster, self.offerings), closed(self._state, avoided):
                trial = self._simulator.simulate([], nodes)
            if trial:
                found += 1
                yield trial, allowed
            self._state.undo(mark)

    def _not_guaranteed_against(self, nodes: list[Node], takers: Collection[_Taker]) -> Collection[_Taker]:
        """Return the takers for which the nodes may be drained, as no other team's guarantee covers a pod there."""
        state, rules, team_in = self._state, self._state.quota_rules, self._state.quotas.team_in
        if self._place not in state.quotas.owners:
            return takers
        held: dict[Occupant, Counter[str]] = {
            pod: rules.reserved_gpus(pod, [node]) for node in nodes for pod in node.pods
        }
        mark = state.mark()
        for node in nodes:
            state.remove_pods(node)
        owners = {team_in(self._place, pod.namespace) for pod in rules.entitled_to_return(held, [_NO_TEAM])}
        state.undo(mark)
        if len(owners) != 1:
            return () if owners else takers
        return [taker for taker in takers if all(team_in(self._place, namespace) in owners for namespace in taker)]

    def _with_rentals(self, mark: int, drain: Trial, rentals: list[Rental]) -> Trial | None:
        """Move rentals into the freed slots until the whole saves enough. `mark` is from before the drain."""
        state, simulator, whole, moved = self._state, self._simulator, drain, list[Rental]()
        for rental in rentals:
            if any(set(rental.nodes) & set(other.nodes) for other in moved):
                continue
            before, occupants = state.mark(), self._occupied()
            trial = simulator.simulate(rental.replicas, rental.nodes)
            if not (trial and trial.saving > SLACK and self._occupied() != occupants):
                state.undo(before)
                continue
            whole = _together(whole, trial)
            moved.append(rental)
            if not state.slots(self._place) and simulator.is_worth(whole):
                break
        else:
            return None
        changes = state.undo(mark)
        saved_anyway = sum(map(self._saving_alone, moved))
        state.redo(changes)
        is_worth = simulator.is_worth(whole._replace(saving=whole.saving - saved_anyway))
        return whole if is_worth and simulator.budgets.allows(whole.disruption) else None

    def _saving_alone(self, rental: Rental) -> float:
        mark = self._state.mark()
        trial = self._simulator.simulate(rental.replicas, rental.nodes)
        self._state.undo(mark)
        return max(0.0, trial.saving) if trial else 0.0

    def _occupied(self) -> object:
        """Return a value that changes when work is put in the reservation."""
        groups = map(self._state.group, self._state.supply.among(self.offerings & self._state.occupied))
        return [group.free for group in groups]


def first_vacated(
    simulator: Simulator, cluster: ClusterNodes, attempt: Callable[[Vacating], Trial | None], *, may_evict: bool = True
) -> Trial | None:
    """Make an attempt in each reservation where a cluster has nodes that may be drained, until one succeeds.

    Under quotas, so may the nodes that this plan has added for pending pods, even without `may_evict`. Whether a pod
    can be rented for is known only once its team's other pods have nodes.
    """
    by_place: dict[str, list[Node]] = {}
    may_evict, nodes = may_evict and simulator.budgets.has_room(Pod), cluster.with_pods()
    may_repack = bool(simulator.state.quotas) and len(nodes) <= _FEW_NODES
    for node in nodes if may_evict or may_repack else ():
        is_allowed = may_evict if node.is_stored else may_repack
        if node.group.reservation_id and is_allowed and _may_be_vacated(simulator, node):
            by_place.setdefault(node.group.reservation_id, []).append(node)
    searches = (Vacating(simulator, cluster, place, nodes) for place, nodes in by_place.items())
    return next(filter(None, map(attempt, searches)), None)


def _may_be_vacated(simulator: Simulator, node: Node) -> bool:
    offering = node.group.offering
    if not (offering and offering.bit & simulator.lasting and node.phase is NodePhase.OPEN):
        return False
    if node.replicas or simulator.state.slots(node.group.reservation_id) == math.inf:
        return False
    if not node.is_stored:
        return not any(pod.node_name for pod in node.pods)
    return all(pod.node_name == node.node_name for pod in node.pods) and not simulator.blockers.of_pods_on(node)


def _together(first: Trial, second: Trial) -> Trial:
    one, other = first.disruption, second.disruption
    disruption = Disruption(
        other.reason,
        forced=False,
        replicas=one.replicas + other.replicas,
        pods=one.pods | other.pods,
        destinations=one.destinations | other.destinations,
        nodes=one.nodes + other.nodes,
    )
    return second._replace(
        disruption=disruption,
        placed=first.placed | second.placed,
        saving=first.saving + second.saving,
        freed=first.freed + second.freed,
    )
