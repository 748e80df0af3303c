"""Places new replicas in the free room of shared reservations: owners first, and then borrowers in turn."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from earmark.planner.demand.deployments import Demand
from earmark.planner.disruption.borrowing import Borrowing
from earmark.planner.disruption.claims import can_rent
from earmark.planner.disruption.rollout import Rollout
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply.quotas import Quota


class Waiting(NamedTuple):
    """A deployment that lacks replicas, with what decides its turn."""

    deployment: DeploymentState
    masks: tuple[int, ...]
    gpus: int
    """Of one replica."""
    rent: float
    """The least that one replica would be charged on rented nodes. Infinite if the pools cannot rent for them all."""


class Sharing:
    """The step before the optimiser, which knows nothing of teams and gets the room that is left."""

    def __init__(self, state: FleetState, rollout: Rollout) -> None:
        self._state, self._rollout, self._admission = state, rollout, rollout.admission
        self._supply, self._usage, self._quotas = state.supply, state.usage, state.quotas
        self._borrowing = Borrowing(state)
        self._is_scarce = False
        """Whether some replicas will get no room at all, so that priority decides before anything else."""

    def waiting(self) -> list[Waiting]:
        """Return the deployments that lack replicas and may use a reservation, in the order of their need for one."""
        state, found, rents = self._state, [], dict[object, tuple[int, float]]()
        devices = usable = 0
        for deployment in self._rollout.unsettled:
            demand = deployment.demand
            if deployment.to_place <= 0 or demand.problem:
                continue
            masks = self._rollout.masks(deployment)
            if (kind := (demand.engines, masks, demand.replicas)) not in rents:
                rent = self._admission.least_rent(demand.engines, masks) if can_rent(state, demand, masks) else math.inf
                rents[kind], usable = (self._admission.gpus_of(demand.engines, masks), rent), usable | masks[0]
            devices += deployment.to_place * demand.devices
            if all(masks) and any(mask & self._supply.reserved for mask in masks):
                found.append(Waiting(deployment, masks, *rents[kind]))
        self._is_scarce = bool(found) and devices > self._rentable_devices(usable)
        return sorted(found, key=lambda one: (self.need(one), -one.gpus))

    def _rentable_devices(self, usable: int) -> int:
        rented = usable & self._state.growable & ~self._supply.reserved
        cheapest = (self._supply.first(mask & rented) for mask in self._supply.by_pool.values() if mask & rented)
        return sum(self._state.headroom(offering) * offering.machine.capacity[0] for offering in cheapest)

    def need(self, waiting: Waiting) -> tuple[int, bool, int, float]:
        """Rank a deployment: those that cannot rent come first, by priority, and then the dearest to rent for."""
        deployment = waiting.deployment
        demand = deployment.demand
        if waiting.rent < math.inf and waiting.rent * deployment.to_place <= self._admission.rent_left(demand.key[0]):
            return -demand.priority * self._is_scarce, True, 0, -round(waiting.rent / max(1, demand.devices), 6)
        return -demand.priority * self._is_scarce, False, -demand.priority, 0

    def within_guarantees(self, demand: Demand, masks: tuple[int, ...]) -> Iterator[tuple[Quota, tuple[int, ...], int]]:
        """Yield each guarantee that covers more such replicas: its quota, their masks there, and how many."""
        for place, quota, unused in self._state.quota_rules.unused_guarantees(demand.key[0]):
            in_place = self._supply.by_reservation.get(place, 0)
            gpus = self._admission.gpus_of(demand.engines, [mask & in_place for mask in masks])
            if 0 < gpus <= unused and self._state.quota_rules.could_free(place, gpus):
                yield quota, preferring(masks, in_place), unused // gpus

    def place_owners(self, waiting: list[Waiting]) -> None:
        """Give replicas the free room that their teams are guaranteed."""
        for one in waiting:
            for _, masks, count in self.within_guarantees(one.deployment.demand, one.masks):
                self._rollout.add_greedily(one.deployment, masks, min(count, one.deployment.to_place))
        for one in waiting:
            self._place_partly_covered(one)

    def _place_partly_covered(self, one: Waiting) -> None:
        """Give the rest of a guarantee to a replica that cannot rent, if the team's rented work would take it.

        That work would be moved aside for the replica, and would then take the room again.
        """
        for place, quota, unused in list(self._state.quota_rules.unused_guarantees(one.deployment.demand.key[0])):
            total, offerings = self._usage.total(quota), self._supply.by_reservation.get(place, 0)
            if unused < one.gpus and total.gpus > total.reserved.total() and self._cannot_rent_now(one):
                self._rollout.add_greedily(one.deployment, tuple(mask & offerings for mask in one.masks), 1)

    def _cannot_rent_now(self, one: Waiting) -> bool:
        """Return whether a deployment still lacks a replica for which no rented room is open to it."""
        if one.deployment.to_place <= 0:
            return False
        mark, rented = self._state.mark(), [mask & ~self._supply.reserved for mask in one.masks]
        spot, _ = self._admission.assign(one.deployment.demand, rented, one.deployment.clusters)
        self._state.undo(mark)
        return spot is None

    def place_borrowers(self, waiting: list[Waiting]) -> None:
        """Share out the free room of each shared reservation that cannot hold all the replicas that want it."""
        # `claims.around_claims` decides where replicas go that could not be moved aside later.
        is_ending = bool(self._rollout.look_ahead.ending & self._state.occupied)
        by_namespace: dict[str, list[Waiting]] = {}
        for one in waiting:
            if one.deployment.to_place > 0 and not (is_ending and one.deployment.demand.do_not_disrupt):
                by_namespace.setdefault(one.deployment.demand.key[0], []).append(one)
        wanted = Counter[tuple[int, ...]]()
        for one in (one for own in by_namespace.values() for one in own):
            wanted[one.masks] += one.gpus * one.deployment.to_place
        for place in self._quotas.owners if wanted else ():
            offerings = self._supply.by_reservation.get(place, 0)
            if not offerings & (self._state.growable | self._state.with_room(1)):
                continue
            gpus = sum(gpus for masks, gpus in wanted.items() if any(mask & offerings for mask in masks))
            if place in self._quotas.not_lending or (len(by_namespace) > 1 and gpus > self._usage.idle_in(place)):
                self._share_out(place, offerings, by_namespace)

    def _share_out(self, place: str, offerings: int, by_namespace: dict[str, list[Waiting]]) -> None:
        """Add one replica after another. Of equal needs, that of the team that has borrowed least comes first."""
        without_room, shared = set[object](), self._borrowing.type_of(place)

        def kind_of(one: Waiting) -> object:
            demand = one.deployment.demand
            is_own = demand.min_clusters > 1 or self._state.quota_rules.binds(demand.key[0])
            return one.deployment if is_own else (demand.engines, one.masks)

        def turn_of(namespace: str) -> tuple[tuple[object, ...], Waiting] | None:
            may_fit = min(self._usage.idle_in(place), self._state.quota_rules.open_to(namespace, place))
            for one in by_namespace[namespace]:
                is_usable = any(mask & offerings for mask in one.masks) and one.deployment.to_place > 0
                if is_usable and (one.gpus <= may_fit or len(one.masks) > 1) and kind_of(one) not in without_room:
                    borrowed = shared.share(namespace)
                    return (self.need(one), borrowed, -one.deployment.demand.priority, namespace), one
            return None

        queue = [(turn[0], namespace) for namespace in by_namespace if (turn := turn_of(namespace))]
        heapq.heapify(queue)
        while queue and offerings & (self._state.growable | self._state.with_room(1)):
            queued_as, namespace = heapq.heappop(queue)
            if (turn := turn_of(namespace)) and turn[0] <= queued_as:
                one = turn[1]
                if not self._rollout.add_greedily(one.deployment, preferring(one.masks, offerings), 1):
                    without_room.add(kind_of(one))
                turn = turn_of(namespace)
            if turn:
                heapq.heappush(queue, (turn[0], namespace))


def preferring(masks: tuple[int, ...], offerings: int) -> tuple[int, ...]:
    """Confine a replica's engines to some offerings, apart from those that can use none of them."""
    return tuple(mask & offerings or mask for mask in masks)
