"""Evens out what the borrowers of shared reservations hold, by moves that add nothing to the fleet's cost.

A team gives GPUs up only if it still borrows at least as many afterwards as the team that gets them. Every such
exchange raises the lowest of the shares that it changes, so none can lead back to an earlier state.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, takewhile
from typing import NamedTuple

from earmark.planner.demand.replicas import Replica
from earmark.planner.disruption.borrowing import SharedType
from earmark.planner.disruption.candidates import Candidate, Candidates
from earmark.planner.disruption.simulate import SLACK, Simulator, Trial
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.node import Node, NodePhase
from earmark.planner.supply.offerings import Offering
from earmark.planner.supply.quotas import Team

_FAILURES = 128
"""The search of one instance type ends after this many attempts that came to nothing."""
_GIVERS_TRIED = _RIVALS_TRIED = 3


class Exchange(NamedTuple):
    """Rented replicas that would move into a shared reservation, and the borrowers that would leave it for them."""

    shared: SharedType
    givers: list[Replica]
    """There is none if the room is free."""
    takers: list[Replica]
    """With the other work on their node, if only giving that up pays for the givers' new room."""
    before: dict[str, int]
    """The share of each namespace that takes part."""

    def shares(self) -> dict[str, int]:
        """Return what those shares are now."""
        return {namespace: self.shared.share(namespace) for namespace in self.before}

    def is_fair(self) -> bool:
        """Return whether, with the state as the exchange leaves it, some share has risen and none above a giver's."""
        after = self.shares()
        risen = [share for namespace, share in after.items() if share > self.before[namespace]]
        return bool(risen) and all(after[giver.namespace] >= max(risen) for giver in self.givers)


def newly_rented(state: FleetState, trial: Trial) -> Counter[Node]:
    """Return the rented nodes that a trial has just added for its replicas, with the devices that they take of each."""
    devices: Counter[Node] = Counter()
    for placed in trial.placed.values() if trial.saving < -SLACK else ():
        for assignment, engine in zip(placed.assignments, placed.pending.demand.engines, strict=True):
            for node, need in state.pods_of(assignment, engine):
                if node.is_rented and not node.occupants:
                    devices[node] += need[0]
    return devices


def pays_for(state: FleetState, second: Trial, rented: Counter[Node]) -> bool:
    """Return whether an exchange's second half is known to save as much, by the GPU, as each node that the first rents.

    The second half is not stored. Once the room is free, it has to outbid the givers' return to it.
    """
    given_up = {_instance_type(node) for node in state.nodes_of(second.placed) if node.phase is NodePhase.DRAINING}
    worth = saving_per_gpu(state, second)
    return all(
        (node.group.is_priced or _instance_type(node) in given_up) and node.group.cost <= worth * devices + SLACK
        for node, devices in rented.items()
    )


def _instance_type(node: Node) -> object:
    offering = node.group.offering
    return offering and (offering.instance_type, offering.capacity_type)


def shared_gpus(state: FleetState, trial: Trial) -> Counter[tuple[str, str]]:
    """Return the GPUs that a trial takes in shared reservations, by place and namespace."""
    taken = Counter[tuple[str, str]]()
    for old, placed in trial.placed.items():
        for place, gpus in state.usage.charge_for(placed.assignments, placed.pending.demand.engines).reserved.items():
            if gpus and place in state.quotas.owners:
                taken[place, old.namespace] += gpus
    return taken


def saving_per_gpu(state: FleetState, trial: Trial) -> float:
    """Return what a trial saves for each GPU that it takes in shared reservations."""
    return trial.saving / max(1, shared_gpus(state, trial).total())


def rivals_of(simulator: Simulator, candidates: Candidates, trial: Trial) -> Iterator[Candidate] | None:
    """Return the candidates that might save as much with the room that a trial takes, for teams that borrow less.

    None means that it borrows nothing, or leaves a whole node for them. Look at them once the trial is undone.
    """
    state, borrowing = simulator.state, simulator.borrowing
    taken = [key for key in shared_gpus(state, trial) if not state.supply.by_reservation[key[0]] & state.growable]
    if not taken:
        return None
    place, _ = taken[0]
    shared, offerings = borrowing.type_of(place), state.supply.by_reservation[place]
    share_of = cache(shared.share)
    share = min(share_of(namespace) for _, namespace in taken)

    def least_share(candidate: Candidate) -> int:
        return min(share_of(replica.namespace) for replica in candidate.replicas)

    def rivals() -> Iterator[Candidate]:
        dear = (candidate for candidate in candidates.ranked() if candidate.cost >= trial.saving - SLACK)
        by_kind: dict[object, Candidate] = {}
        for candidate in sorted((candidate for candidate in dear if least_share(candidate) < share), key=least_share):
            if any(candidates.could_swap_into([replica]) & offerings for replica in candidate.replicas):
                by_kind.setdefault(candidates.kind_of(candidate), candidate)
                if len(by_kind) == _RIVALS_TRIED:
                    break
        yield from by_kind.values()

    return rivals() if share else None


class FairShares:
    """One round of the search in the shared reservations of one instance type. The lowest share has each turn."""

    def __init__(
        self, simulator: Simulator, candidates: Candidates, shared: SharedType, attempt: Callable[[Exchange], bool]
    ) -> None:
        """`attempt` starts an exchange if it is fair, adds no cost and is allowed, and says whether it did."""
        self._simulator, self._state, self._candidates = simulator, simulator.state, candidates
        self._shared, self._attempt = shared, attempt
        self._namespaces: dict[Team, str] = {}
        """One namespace of each team."""
        self._shares: dict[Team, int] = {}
        self._borrowed: dict[Team, dict[Offering, deque[tuple[float, Node]]]] | None = None
        self._failed: dict[object, int] = {}
        self._failures = 0
        self._is_over = False
        self._is_room_promised = False
        """A giver has begun to leave. What the quotas count as idle from then on is its taker's."""

    def run(self, *, may_swap: bool) -> None:
        """Move rented replicas into free room, and with `may_swap` into that of teams which borrow more."""
        state = self._state
        if not (may_swap or self._shared.offerings & (state.growable | state.with_room(1))):
            return
        for offering in state.supply.among(self._shared.offerings & state.occupied):
            for node in state.group(offering).nodes.values():
                for occupant in node.occupants:
                    self._team_of(occupant.namespace)
        rented = self._rented()
        queue = [(self._shares[team], position, team) for position, team in enumerate(rented)]
        heapq.heapify(queue)
        while queue and self._simulator.budgets.has_room(Replica) and not self._must_stop():
            share, position, team = heapq.heappop(queue)
            if share != self._shares[team] or self._raise_share(team, rented[team], may_swap=may_swap):
                heapq.heappush(queue, (self._shares[team], position, team))

    def _must_stop(self) -> bool:
        return self._is_over or self._failures >= _FAILURES or self._simulator.must_stop_searching()

    def _team_of(self, namespace: str) -> Team:
        if (team := self._shared.team_of(namespace)) not in self._shares:
            self._namespaces[team], self._shares[team] = namespace, self._shared.share(namespace)
        return team

    def _rented(self) -> dict[Team, deque[Replica]]:
        """Return the rented replicas that could move in, of each team that borrows less than another.

        Those with the fewest neighbours come first, since their nodes are the nearest to being given up.
        """
        candidates, most, found = self._candidates, max(self._shares.values(), default=0), dict[Team, deque[Replica]]()
        nodes = [node for node in self._state.nodes() if node.is_rented] if most else []
        for node in sorted(nodes, key=lambda node: (len(node.replicas), node.name)):
            for replica in filter(candidates.is_movable, node.replicas):
                team = self._team_of(replica.namespace)
                if self._shares[team] < most and candidates.could_swap_into([replica]) & self._shared.offerings:
                    found.setdefault(team, deque()).append(replica)
        return found

    def _raise_share(self, team: Team, rented: deque[Replica], *, may_swap: bool) -> bool:
        """Start one exchange for a team, and return whether there was any. Each replica is tried once."""
        most = max(self._shares.values())
        while rented and self._failures < _FAILURES:
            replica = rented.popleft()
            if not (self._candidates.is_movable(replica) and self._shares[team] < self._after([replica])[team] <= most):
                continue
            if self._move_in(replica) or (may_swap and self._swap_in(team, replica)):
                return True
        return False

    def _after(self, entering: list[Replica]) -> dict[Team, int]:
        """Return their teams' shares with these replicas too. What a guarantee would cover is not borrowed."""
        gpus: Counter[Team] = Counter()
        for replica in entering:
            gpus[self._team_of(replica.namespace)] += self._gpus(replica)
        after = {}
        for team, more in gpus.items():
            unused = self._state.quota_rules.unused_guarantees(self._namespaces[team])
            covered = max((count for place, _, count in unused if place in self._shared.places), default=0)
            after[team] = self._shares[team] + max(0, more - covered)
        return after

    def _gpus(self, replica: Replica) -> int:
        return self._simulator.rollout.gpus_of(self._simulator.deployments[replica.deployment_key])

    def _move_in(self, replica: Replica) -> bool:
        state, kind = self._state, ("free", self._candidates.kind_of_replica(replica))
        has_room = self._shared.offerings & (state.growable | state.with_room(1)) and not self._is_room_promised
        if kind in self._failed or not has_room:
            return False
        if not (has_started := self._start([replica], [], [replica])):
            self._failed[kind] = 0
        return has_started

    def _swap_in(self, team: Team, replica: Replica) -> bool:
        """Swap one replica if that rents nothing, or else as many of its node's as is fair, and give the node up."""
        candidates, node = self._candidates, self._state.nodes_of([replica])[0]
        takers = list(node.replicas)
        freed = sum(emptied.group.cost for emptied in candidates.emptied_by(takers))
        if len(takers) > 1 or not freed:
            kind = candidates.kind_of_replica(replica)
            if self._swap([replica], [replica], 0, kind):
                return True
        if not (freed and all(map(candidates.is_movable, takers))):
            return False
        own = sorted((taker for taker in takers if self._team_of(taker.namespace) == team), key=self._gpus)
        kinds = node.group, len(node.pods), frozenset(Counter(map(candidates.kind_of_replica, takers)).items())
        options = [own[:count] for count in range(len(own), 0, -1)]
        return any(
            self._swap(entering, takers, freed, (kinds, *map(candidates.kind_of_replica, entering)))
            for entering in ([takers, *options] if len(own) < len(takers) else options)
        )

    def _swap(self, entering: list[Replica], takers: list[Replica], freed: float, kind: object) -> bool:
        """Look for givers whose room would hold the `entering` replicas, and whose own costs no more than `freed`.

        A `kind` of swap that has failed is tried again only where it would lead to a lower share.
        """
        after = max(self._after(entering).values())
        if after >= self._failed.get(kind, math.inf) or after >= max(self._shares.values()):
            return False
        worth, passed_over = freed / max(1, sum(map(self._gpus, entering))), set[object]()
        for _ in range(_GIVERS_TRIED):
            if not (givers := self._givers(entering, after, worth, passed_over)):
                break
            if self._start(entering, givers, takers):
                return True
            passed_over.update(map(self._candidates.kind_of_replica, givers))
        self._failed[kind] = after
        return False

    def _givers(self, entering: list[Replica], after: int, worth: float, passed_over: set[object]) -> list[Replica]:
        """Choose replicas to make room, of the teams that borrow most, at no more than `worth` for each device."""
        candidates, borrowing, shares = self._candidates, self._simulator.borrowing, self._shares

        def share_left(replica: Replica, others: Sequence[Replica]) -> int:
            team = self._team_of(replica.namespace)
            gone = (other for other in (*others, replica) if self._team_of(other.namespace) == team)
            return shares[team] - sum(borrowing.held_by(other).total() for other in gone)

        def choose(movable: list[Replica], others: list[Replica]) -> Replica | None:
            able = [
                replica
                for replica in movable
                if candidates.price_per_device(replica) <= worth + SLACK and share_left(replica, others) >= after
                if candidates.kind_of_replica(replica) not in passed_over and borrowing.may_make_way(replica, others)
            ]
            return max(able, key=lambda replica: share_left(replica, others), default=None)

        richer = sorted((team for team in shares if shares[team] > after), key=lambda team: -shares[team])
        held = [(team, self._nodes_held().get(team, {})) for team in richer]
        allowed, has_searched = candidates.could_swap_into(entering), False
        for offering in dict.fromkeys(offering for _, own in held for offering in own if offering.bit & allowed):
            cheap = (self._cheap(team, own[offering], worth) for team, own in held if offering in own)
            if first := next(nodes := _each_once(chain.from_iterable(cheap)), None):
                has_searched = True
                if givers := candidates.to_clear(offering.machine, chain([first], nodes), entering, choose):
                    return givers
        self._failures += has_searched
        return []

    def _nodes_held(self) -> dict[Team, dict[Offering, deque[tuple[float, Node]]]]:
        """Return each team's reserved nodes, by the least that a device of theirs costs to free."""
        if self._borrowed is None:
            self._borrowed = {}
            for offering in self._state.supply.among(self._shared.offerings & self._state.occupied):
                for price, node in self._candidates.cheapest_to_clear(offering):
                    for team in dict.fromkeys(self._team_of(replica.namespace) for replica in node.replicas):
                        self._borrowed.setdefault(team, {}).setdefault(offering, deque()).append((price, node))
        return self._borrowed

    def _cheap(self, team: Team, nodes: deque[tuple[float, Node]], worth: float) -> Iterator[Node]:
        """Return those of a team's nodes that may be cheap enough, and forget the first if it has nothing to give."""
        is_movable = self._candidates.is_movable
        while nodes and not any(
            is_movable(own) and self._team_of(own.namespace) == team for own in nodes[0][1].replicas
        ):
            nodes.popleft()
        return (node for _, node in takewhile(lambda entry: entry[0] <= worth + SLACK, nodes))

    def _start(self, entering: list[Replica], givers: list[Replica], takers: list[Replica]) -> bool:
        """Attempt an exchange, and bring the shares up to date. The takers count at once, even while they wait."""
        before = {name: self._shared.share(name) for name in {replica.namespace for replica in (*givers, *takers)}}
        exchange, after = Exchange(self._shared, givers, takers, before), self._after(entering)
        if not self._attempt(exchange):
            self._failures += 1
            return False
        changes = {self._team_of(name): share - before[name] for name, share in exchange.shares().items()}
        for changed, change in changes.items():
            self._shares[changed] += change
        if givers and not self._simulator.to_the_end:
            self._shares |= after
            self._is_room_promised = True
            # The rest of the node needs the givers' new room, and could take the room that another exchange frees.
            self._is_over = len(takers) > len(entering)
        return True


def _each_once(nodes: Iterable[Node]) -> Iterator[Node]:
    seen = set[Node]()
    for node in nodes:
        if node not in seen:
            seen.add(node)
            yield node
