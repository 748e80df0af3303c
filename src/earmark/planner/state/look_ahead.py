"""Works out which reservations the replicas on ending ones will go to, so that other work leaves room for them.

This is an estimate in sums of devices, quick enough for every plan. It moves nothing: `disruption.handover` does that,
shortly before each drain window.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.replicas import Assignment, Replica
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.refusals import Reason, Refusal, plural
from earmark.planner.settings import HORIZON, Settings
from earmark.planner.state.deployments import Deployments
from earmark.planner.state.fleet_state import FleetState, held_by_pods
from earmark.planner.state.node import Node
from earmark.planner.supply import hard_rules
from earmark.planner.supply.calendar import Calendar
from earmark.planner.supply.machines import Amounts
from earmark.planner.supply.offerings import Offering, Pool
from earmark.planner.supply.reservations import stamp


class Claim(NamedTuple):
    """Room in a reservation that one engine of some replicas will take when they have to leave another."""

    demand: Demand
    engine: EngineShape
    replicas: int
    offering: Offering
    leaves: str
    """The name of the reservation that ends."""
    time: datetime
    """When their drain window opens."""
    rent: float | None
    """What each device would cost instead. None if they cannot all be rented."""

    @property
    def devices(self) -> int:
        return self.replicas * self.offering.machine.total(self.engine)[0]

    @property
    def refusal(self) -> Refusal:
        """What other work is told, which does not name the deployment."""
        assert self.offering.reservation
        what = f"{plural(self.devices, 'device')} of {self.offering.reservation.name} from {stamp(self.time)}"
        return Refusal(Reason.RESERVATION_KEPT, f"{what}; only work that can be moved by then may use them")


class _Estimate(NamedTuple):
    claims: dict[str, list[Claim]]
    """By the place that is claimed."""
    depended_on: dict[int, int]
    """By priority: the offerings that replicas which cannot all be rented could go to."""


class LookAhead:
    """The claims on each reservation. They are worked out when first asked for, and again after `forget`."""

    def __init__(self, state: FleetState, deployments: Deployments, calendar: Calendar, settings: Settings) -> None:
        self._state, self._supply, self._deployments = state, state.supply, deployments
        self._calendar, self._settings = calendar, settings
        self.ending = calendar.reclaimed_within(HORIZON + settings.drain_lead)
        """The offerings whose drain window opens within the horizon."""
        self._estimate: _Estimate | None = None

    def forget(self) -> None:
        self._estimate = None

    def ends_in(self, assignments: Iterable[Assignment]) -> timedelta:
        """Return the time until the cloud reclaims any of this room, which is endless if it never does."""
        places = (self._state.groups[assignment.group or ""].reservation_id for assignment in assignments)
        return min(self._calendar.reclaimed_in.get(place or "", timedelta.max) for place in places)

    def by_end(self, offerings: int) -> list[int]:
        """Split a mask by when its offerings are reclaimed, the latest first. All beyond the horizon are alike."""
        masks = {timedelta.max: offerings & ~self.ending}
        for offering in self._supply.among(offerings & self.ending):
            ends_in = self._calendar.reclaimed_in[offering.reservation_id or ""]
            masks[ends_in] = masks.get(ends_in, 0) | offering.bit
        return [masks[ends_in] for ends_in in sorted(masks, reverse=True) if masks[ends_in]]

    def claims_on(self, place: str | None) -> list[Claim]:
        return self._current().claims.get(place or "", [])

    def depended_on_above(self, priority: int) -> int:
        """Return the offerings that work of a higher priority may need, because it cannot rent."""
        mask = 0
        for its_priority, offerings in self._current().depended_on.items():
            mask |= offerings if its_priority > priority else 0
        return mask

    def overdrawn_by(self, pods: list[tuple[Node, Amounts]]) -> list[Claim]:
        """Return the claims that would be left too little room, if these pods were there and could not be moved."""
        taken: Counter[Node] = Counter()
        for node, need in pods:
            taken[node] += need[0]
        places = dict.fromkeys(node.group.reservation_id or "" for node in taken)
        overdrawn = (
            place
            for place in filter(self.claims_on, places)
            if self._spare_devices(place, lambda node: self._fixed_devices(node) + taken[node]) < 0
        )
        return [claim for place in overdrawn for claim in self.claims_on(place)]

    def has_free_room(self, place: str) -> bool:
        """Return whether a claimed reservation could meet its claims now, with no work moved aside."""
        return self._spare_devices(place, lambda node: node.group.machine.capacity[0] - node.free[0]) >= 0

    def _spare_devices(self, place: str, taken: Callable[[Node], int]) -> float:
        """Return the devices of a claimed reservation that are neither claimed nor `taken` on one of its nodes."""
        claims = self.claims_on(place)
        machine = claims[0].offering.machine
        largest_pod = max(need[0] for claim in claims for need in claim.offering.machine.needs(claim.engine))
        usable = self._state.slots(place) * (machine.capacity[0] // largest_pod * largest_pod)
        for offering in self._supply.among(self._supply.by_reservation[place] & self._state.occupied):
            for node in self._state.group(offering).nodes.values():
                usable += max(0, node.group.machine.capacity[0] - taken(node)) // largest_pod * largest_pod
        return usable - sum(claim.devices for claim in claims)

    def without_spare_nodes(self, nodes: int) -> Iterator[Claim]:
        """Yield the claims of replicas that cannot rent, on the reservations that cannot spare this many nodes."""
        for place, claims in self._current().claims.items():
            needed = [claim for claim in claims if claim.rent is None]
            if (
                needed
                and self._spare_devices(place, self._fixed_devices) < nodes * claims[0].offering.machine.capacity[0]
            ):
                yield from needed

    def _fixed_devices(self, node: Node) -> int:
        """Return the devices of a node that are taken by work which is not moved aside."""
        held = held_by_pods(node.group, node.pods)[0] if not all(pod.is_evictable for pod in node.pods) else 0
        return held + sum(self._state.held_on(node, replica)[0] for replica in filter(self._is_fixed, node.replicas))

    def _is_fixed(self, replica: Replica) -> bool:
        deployment = self._deployments.get(replica.deployment_key)
        return deployment is None or deployment.demand.do_not_disrupt or replica.do_not_disrupt

    def _current(self) -> _Estimate:
        if self._estimate is None:
            self._estimate = self._work_out()
        return self._estimate

    def _work_out(self) -> _Estimate:
        """Go through the ends in order. Replicas that claim a reservation which ends too go on from there."""
        estimate, calendar = _Estimate({}, {}), self._calendar
        engines_on = self._engines_on_ending()
        rented: Counter[Pool] = Counter()
        for place in sorted(calendar.reclaimed_in, key=calendar.reclaimed_in.__getitem__):
            if not self._supply.by_reservation.get(place, 0) & self.ending:
                continue
            by_priority = sorted(engines_on.pop(place, Counter()).items(), key=lambda item: -item[0][0].priority)
            for (demand, engine), replicas in by_priority:
                lead = self._settings.lead_for(demand.start_time)
                opens_in = max(timedelta(0), calendar.reclaimed_in[place] - lead)
                usable = hard_rules.allowed(self._supply, demand.constraints, engine)
                usable &= open_after(self._state, calendar, timedelta.max) & ~calendar.reclaimed_within(opens_in + lead)
                rent = self._rent(engine, replicas, usable, rented)
                if rent is None:
                    estimate.depended_on[demand.priority] = estimate.depended_on.get(demand.priority, 0) | usable
                time = calendar.now + opens_in
                for offering, count in self._reserved_room(engine, replicas, usable, opens_in, estimate.claims):
                    claim = Claim(demand, engine, count, offering, calendar.name_of(place), time, rent)
                    estimate.claims.setdefault(offering.reservation_id or "", []).append(claim)
                    engines_on.setdefault(offering.reservation_id or "", Counter())[demand, engine] += count
        return estimate

    def _engines_on_ending(self) -> dict[str, Counter[tuple[Demand, EngineShape]]]:
        """Count the engines on each ending reservation, apart from those that have their replacement."""
        counts: dict[str, Counter[tuple[Demand, EngineShape]]] = {}
        for offering in self._supply.among(self.ending & self._state.occupied):
            group, here = self._state.group(offering), counts.setdefault(offering.reservation_id or "", Counter())
            for replica in dict.fromkeys(replica for node in group.nodes.values() for replica in node.replicas):
                deployment = self._deployments.get(replica.deployment_key)
                if deployment and (replica not in deployment.leaving or deployment.missing > 0):
                    engines = zip(replica.assignments, deployment.demand.engines, strict=False)
                    here.update((deployment.demand, engine) for its, engine in engines if its.group == group.name)
        return counts

    def _rent(self, engine: EngineShape, replicas: int, usable: int, rented: Counter[Pool]) -> float | None:
        """Count the nodes that the engines would rent, and return a device's price. None if the pools are too small."""
        price = None
        for offering in self._supply.among(usable & self._state.growable & ~self._supply.reserved):
            machine, headroom = offering.machine, self._state.headroom(offering) - rented[offering.pool]
            if count := min(replicas, _engines_held(offering, engine, headroom * machine.capacity[0])):
                rented[offering.pool] += -(-count * machine.total(engine)[0] // machine.capacity[0])
                replicas, price = replicas - count, offering.cost / machine.capacity[0]
            if not replicas:
                return price
        return None

    def _reserved_room(
        self, engine: EngineShape, replicas: int, usable: int, opens_in: timedelta, claims: dict[str, list[Claim]]
    ) -> Iterator[tuple[Offering, int]]:
        """Yield reservations with a number of engines: first those that start in time, and of those the free ones."""

        def rank(offering: Offering) -> tuple[timedelta, bool]:
            place = offering.reservation_id or ""
            return max(opens_in, self._calendar.starts_in.get(place, opens_in)), not self._state.slots(place)

        for offering in sorted(_one_for_each_place(self._supply.among(usable & self._supply.reserved)), key=rank):
            place = offering.reservation_id or ""
            nodes = min(self._state.ceilings[place], offering.pool.maximum)
            unclaimed = nodes * offering.machine.capacity[0] - sum(claim.devices for claim in claims.get(place, ()))
            if count := min(replicas, _engines_held(offering, engine, int(unclaimed))):
                yield offering, count
                if not (replicas := replicas - count):
                    return


def open_after(state: FleetState, calendar: Calendar, duration: timedelta) -> int:
    """Return the offerings that are open now, and those that will be by then because their reservation starts."""
    starting = calendar.starting_within(duration)
    if starting & ~state.open:
        for mask, refusal in state.closures():
            starting &= -1 if refusal.reason is Reason.RESERVATION_NOT_STARTED else ~mask
    return state.open | starting


def offerings_in(state: FleetState, assignments: Iterable[Assignment]) -> int:
    """Return the mask of the offerings that the assignments use."""
    groups = filter(None, (state.groups.get(assignment.group or "") for assignment in assignments))
    return sum({group.offering.bit for group in groups if group.offering})


def _engines_held(offering: Offering, engine: EngineShape, devices: int) -> int:
    """Return how many engines this many devices hold. A gang needs a node for each of its pods."""
    machine = offering.machine
    has_nodes = devices > (machine.fewest_nodes(engine) - 1) * machine.capacity[0]
    return devices // machine.total(engine)[0] if has_nodes else 0


def _one_for_each_place(offerings: Iterable[Offering]) -> Iterable[Offering]:
    return {offering.reservation_id: offering for offering in offerings}.values()
