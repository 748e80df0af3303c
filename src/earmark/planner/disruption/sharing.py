"""Places new replicas in the free room of shared reservations: owners first, and then borrowers in turn."""

import heapq
import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from functools import reduce
from operator import or_
from typing import NamedTuple

from earmark.planner.demand.deployments import Demand
from earmark.planner.disruption.borrowing import Borrowing, SharedType
from earmark.planner.disruption.claims import can_rent
from earmark.planner.disruption.rollout import Rollout
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply.quotas import Quota, Team

_PASSES_FOR_COST_LIMITS = 3


class Waiting(NamedTuple):
    """A deployment that lacks replicas, with what decides its turn."""

    deployment: DeploymentState
    masks: tuple[int, ...]
    usable: int
    """The reserved offerings that any of its engines may use."""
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
        self._shares: dict[SharedType, dict[Team, int]] = {}
        """What each team borrows, for as long as only `_share_out` adds replicas."""
        self._lacking: list[Waiting] = []
        """What `waiting` found, with the deployments that can only rent."""
        self._rent_ahead: dict[DeploymentState, float] = {}
        """What the deployments that have first call on its team's cost limit would be charged."""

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
            if all(masks):
                found.append(Waiting(deployment, masks, reduce(or_, masks) & self._supply.reserved, *rents[kind]))
        self._lacking, found = found, [one for one in found if one.usable]
        self._is_scarce = bool(found) and devices > self._rentable_devices(usable)
        self._spend_cost_limits()
        return self._in_order(found)

    def _in_order(self, waiting: Iterable[Waiting]) -> list[Waiting]:
        lacking = (one for one in waiting if one.deployment.to_place > 0)
        return sorted(lacking, key=lambda one: (self.need(one), -one.gpus))

    def _spend_cost_limits(self, without_room: Container[DeploymentState] = ()) -> None:
        """Set each cost limit aside for the replicas that have to rent, and then for the cheapest to rent for."""

        def turn(one: Waiting) -> tuple[bool, float]:
            return bool(one.usable) and one.deployment not in without_room, one.rent / max(1, one.gpus)

        ahead, self._rent_ahead = dict[Quota, float](), {}
        for one in sorted((one for one in self._lacking if one.deployment.to_place > 0), key=turn):
            deployment, namespace = one.deployment, one.deployment.demand.key[0]
            if one.rent <= self._admission.rent_left(namespace) < math.inf:
                quotas = self._quotas.with_cost_limit[namespace]
                self._rent_ahead[deployment] = max(ahead.get(quota, 0) for quota in quotas)
                ahead |= {quota: ahead.get(quota, 0) + one.rent * deployment.to_place for quota in quotas}

    def _can_rent(self, waiting: Waiting) -> bool:
        deployment = waiting.deployment
        rent = self._rent_ahead.get(deployment, 0) + waiting.rent * deployment.to_place
        return waiting.rent < math.inf and rent <= self._admission.rent_left(deployment.demand.key[0])

    def _rentable_devices(self, usable: int) -> int:
        rented = usable & self._state.growable & ~self._supply.reserved
        cheapest = (self._supply.first(mask & rented) for mask in self._supply.by_pool.values() if mask & rented)
        return sum(self._state.headroom(offering) * offering.machine.capacity[0] for offering in cheapest)

    def need(self, waiting: Waiting) -> tuple[int, bool, int, float]:
        """Rank a deployment: those that cannot rent come first, by priority, and then the dearest to rent for."""
        demand = waiting.deployment.demand
        if self._can_rent(waiting):
            return -demand.priority * self._is_scarce, True, 0, -round(waiting.rent / max(1, demand.devices), 6)
        return -demand.priority * self._is_scarce, False, -demand.priority, 0

    def within_guarantees(self, demand: Demand, masks: tuple[int, ...]) -> Iterator[tuple[Quota, tuple[int, ...], int]]:
        """Yield each guarantee that covers more such replicas: its quota, their masks there, and how many."""
        for place, quota, unused in self._state.quota_rules.unused_guarantees(demand.key[0]):
            in_place = self._supply.by_reservation.get(place, 0)
            gpus = self._admission.gpus_of(demand.engines, [mask & in_place for mask in masks])
            if 0 < gpus <= unused and self._state.quota_rules.could_free(place, gpus):
                yield quota, preferring(masks, in_place), unused // gpus

    def place_owners(self, waiting: list[Waiting], promised_to: list[str]) -> list[Waiting]:
        """Give replicas the free room that their teams are guaranteed, and return `waiting` in the owners' order.

        Each quota in `promised_to` first gets one replica. An owner that asked later would otherwise take the room that
        was freed for it, and its wait would begin again.
        """
        contested, by_quota = self._contested(self._wanted_in(waiting, self._quotas.owners)), dict[str, list[Waiting]]()
        for one in waiting if promised_to else ():
            for quota in self._quotas.of(one.deployment.demand.key[0]):
                by_quota.setdefault(quota.name, []).append(one)
        for name in promised_to:
            for one in (one for one in by_quota.get(name, ()) if one.deployment.to_place > 0):
                covered = self.within_guarantees(one.deployment.demand, one.masks)
                if any(self._add(one.deployment, masks, 1, contested) for _, masks, _ in covered):
                    break
        first = [one for name in dict.fromkeys(promised_to) for one in by_quota.get(name, ())]
        waiting = list({one.deployment: one for one in (*first, *waiting)}.values())
        for one in waiting:
            for _, masks, count in self.within_guarantees(one.deployment.demand, one.masks):
                self._add(one.deployment, masks, min(count, one.deployment.to_place), contested)
        for one in waiting:
            self._place_partly_covered(one)
        return waiting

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
        waiting = [one for one in waiting if not (is_ending and one.deployment.demand.do_not_disrupt)]
        tried = set[DeploymentState]()
        # Those that find no room will rent what the limit allows, which leaves less for the rest of their team.
        for _ in range(0 if self._is_scarce else _PASSES_FOR_COST_LIMITS):
            self._spend_cost_limits(tried)
            unable = [one for one in waiting if not (one.deployment in tried or self._can_rent(one))]
            if not any(map(self._may_rent_only_some, unable := self._in_order(unable))):
                break
            self._share(unable, filter(None, self._supply.by_reservation), against=waiting)
            tried.update(one.deployment for one in unable)
        waiting = self._in_order(waiting)
        self._share(waiting, self._quotas.owners, against=waiting)

    def _may_rent_only_some(self, unable: Waiting) -> bool:
        """Return whether the optimiser would take a deployment to be free to rent, and give its room to others."""
        return unable.rent < math.inf and self._admission.rent_left(unable.deployment.demand.key[0]) > 0

    def _share(self, waiting: list[Waiting], places: Iterable[str], *, against: list[Waiting]) -> None:
        """Share out those of some reservations that are not lent, or that all who wait would overfill."""
        by_namespace: dict[str, list[Waiting]] = {}
        for one in waiting:
            by_namespace.setdefault(one.deployment.demand.key[0], []).append(one)
        contested = self._contested(wanted_in := self._wanted_in(against, places))
        self._shares = {}
        has_rivals = len(by_namespace) > 1 or len(waiting) < len(against)
        # Replicas that can use many reservations first fill those that few others can.
        for place in sorted(wanted_in, key=wanted_in.__getitem__):
            if place in self._quotas.not_lending or (has_rivals and self._supply.by_reservation[place] & contested):
                self._share_out(place, by_namespace, contested)

    def _wanted_in(self, waiting: list[Waiting], places: Iterable[str]) -> dict[str, int]:
        """Return the GPUs of the replicas that could use each of some reservations, if it has room."""
        wanted, has_room = Counter[int](), self._state.growable | self._state.with_room(1)
        for one in waiting:
            wanted[one.usable] += one.gpus * max(0, one.deployment.to_place)
        return {
            place: sum(gpus for usable, gpus in wanted.items() if usable & offerings)
            for place in (places if wanted else ())
            if (offerings := self._supply.by_reservation.get(place, 0)) & has_room
        }

    def _contested(self, wanted_in: dict[str, int]) -> int:
        """Return the offerings of the reservations that cannot hold what is wanted of them."""
        short = (place for place, gpus in wanted_in.items() if gpus > self._usage.idle_in(place))
        return sum(self._supply.by_reservation[place] for place in short)

    def _add(self, deployment: DeploymentState, masks: tuple[int, ...], count: int, contested: int) -> bool:
        """Add up to this many replicas, and return whether all have room.

        In a contested reservation they fill the nodes in use first. Spreading them over clusters would leave no whole
        node for a large replica.
        """
        left, add = deployment.to_place - count, self._rollout.add_greedily
        while deployment.to_place > left:
            pairs = zip(deployment.demand.engines, masks, strict=True)
            in_use = tuple(
                (mask & contested and mask & self._state.with_room(engine.most_devices)) or mask
                for engine, mask in pairs
            )
            if not (add(deployment, in_use, 1) or (in_use != masks and add(deployment, masks, 1))):
                return False
        return True

    def _share_out(self, place: str, by_namespace: dict[str, list[Waiting]], contested: int) -> None:
        """Add one replica after another. Of equal needs, that of the team that has borrowed least comes first."""
        state, offerings = self._state, self._supply.by_reservation[place]
        without_room: set[object] = set()
        shared = self._borrowing.type_of(place) if place in self._quotas.owners else SharedType(state, [place])
        shares = self._shares.setdefault(shared, {})

        def kind_of(one: Waiting) -> object:
            demand = one.deployment.demand
            is_own = demand.min_clusters > 1 or state.quota_rules.binds(demand.key[0])
            return one.deployment if is_own else (demand.engines, one.masks)

        def turn_of(namespace: str, idle: float) -> tuple[tuple[object, ...], Waiting] | None:
            may_fit = min(idle, state.quota_rules.open_to(namespace, place))
            for one in by_namespace[namespace]:
                is_usable = one.usable & offerings and (one.gpus <= may_fit or len(one.masks) > 1)
                if is_usable and one.deployment.to_place > 0 and not (without_room and kind_of(one) in without_room):
                    if (team := shared.team_of(namespace)) not in shares:
                        shares[team] = shared.share(namespace)
                    return (self.need(one), shares[team], -one.deployment.demand.priority, namespace), one
            return None

        idle = self._usage.idle_in(place)
        queue = [(turn[0], namespace) for namespace in by_namespace if (turn := turn_of(namespace, idle))]
        heapq.heapify(queue)
        while queue and offerings & (state.growable | state.with_room(1)):
            queued_as, namespace = heapq.heappop(queue)
            if (turn := turn_of(namespace, idle)) and turn[0] <= queued_as:
                deployment = turn[1].deployment
                if not self._add(deployment, preferring(turn[1].masks, offerings), 1, contested):
                    without_room.add(kind_of(turn[1]))
                elif deployment.to_place <= 0:
                    by_namespace[namespace].remove(turn[1])
                shares.pop(shared.team_of(namespace))
                turn = turn_of(namespace, idle := self._usage.idle_in(place))
            if turn:
                heapq.heappush(queue, (turn[0], namespace))


def preferring(masks: tuple[int, ...], offerings: int) -> tuple[int, ...]:
    """Confine a replica's engines to some offerings, apart from those that can use none of them."""
    return tuple(mask & offerings or mask for mask in masks)
