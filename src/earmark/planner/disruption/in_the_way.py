"""Works out which occupants would have to leave each node for a pod to fit there, and which node is the cheapest."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import add, sub
from typing import NamedTuple

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.replicas import Assignment, Replica
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.disruption.candidates import least_rent
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.disruption.victims import Victims
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.fleet_state import held_by_pods
from earmark.planner.state.node import Node, NodePhase, Occupant
from earmark.planner.supply.machines import Amounts, holds
from earmark.planner.supply.offerings import Offering

_NODES_EXAMINED = 20_000
"""The bound on one search. The next plan goes further, since moves under way need no search."""
_NODES_RANKED_AFRESH = 600
"""Until this many have been examined, a search for victims ranks the nodes again for each replica."""


class Requester(NamedTuple):
    """What the work that needs room may ask of others."""

    may_move: Callable[[Occupant, Node], bool]
    preempts_below: int | None = None
    """A preemptible replica of a lower priority than this is stopped if it has nowhere to go."""
    namespace: str = ""
    """Other teams' guarantees hold against it."""
    victims: Victims | None = None
    """Who may be stopped. With these, ordinary pods leave one by one. Without, they leave only by a node's drain."""
    displaced_by: str | None = None
    """The namespace whose rights it uses instead, if it is only moving within its guarantee to make room for that."""
    replaces: Replica | None = None
    """The replica whose place it takes, and whose rent its team is then rid of."""

    @property
    def rights_of(self) -> str:
        return self.namespace if self.displaced_by is None else self.displaced_by


class Loss(NamedTuple):
    """What an eviction does to other work, the worst first. Lower is better."""

    without_room: int
    """The replicas that have no free room to go to, and so would have to displace others."""
    is_news: bool
    """Some occupant is neither leaving nor has been told to."""
    preempted: list[int]
    """The priorities of those that have no room either, but may be stopped. The highest is first."""
    held: int
    rent: float
    occupants: float
    tie_break: tuple[float, ...] = ()


class NodeEviction(NamedTuple):
    """Occupants that would leave one node."""

    node: Node
    replicas: tuple[Replica, ...]
    pods: tuple[Pod, ...]
    loss: Loss

    @property
    def occupants(self) -> tuple[Occupant, ...]:
        return *self.replicas, *self.pods


class InTheWay:
    """Ranks nodes once, so it suits a preview that only fills up."""

    def __init__(self, simulator: Simulator, destinations: int) -> None:
        """Displaced work goes only to the offerings in `destinations`."""
        self._simulator, self._state, self._supply = simulator, simulator.state, simulator.state.supply
        self._destinations = destinations
        self.examined = 0
        self._rents: dict[tuple[DeploymentState, str | None], float] = {}
        self._ranked: dict[tuple[Offering, Amounts, Requester], list[Node]] = {}

    @property
    def is_thorough(self) -> bool:
        """Whether a search for victims can still afford to weigh every node for each replica."""
        return self.examined < _NODES_RANKED_AFRESH

    def rank_afresh(self) -> None:
        """Forget the ranking, since who borrows most changes with each victim."""
        self._ranked, self._rents = {}, {}

    def skip_used_up(self) -> None:
        """Drop the best nodes for as long as they have no more to give. Call it between trials, not within one."""
        for key, ranked in self._ranked.items():
            while ranked and not (first := self._eviction(ranked[0], *key)):
                del ranked[0]
            second = self._eviction(ranked[1], *key) if len(ranked) > 1 and first and first.loss.is_news else None
            if second and not second.loss.is_news:  # Victims that are chosen already come before any new one.
                ranked.append(ranked.pop(0))

    def masks(self, deployment: DeploymentState) -> list[int]:
        """Return the offerings that each engine of a displaced replica may go to."""
        return [mask & self._destinations for mask in self._simulator.masks(deployment)]

    def may_preempt(self, replica: Replica, requester: Requester) -> bool:
        """One that this plan has only just added is not marked yet, and is as good as not placed."""
        if requester.victims:
            return requester.victims.may_stop(replica)
        if requester.preempts_below is None or not (replica.preemptible or self._simulator.rollout.is_new(replica)):
            return False
        return self._simulator.deployments[replica.deployment_key].demand.priority < requester.preempts_below

    def priorities_of(self, occupants: Iterable[Occupant]) -> list[int]:
        """Return the priorities of all but backfill pods, highest first, so that a lower list is the lesser loss."""
        deployments, quotas = self._simulator.deployments, self._state.quotas
        priorities = (
            quotas.priority_of(one) if isinstance(one, Pod) else deployments[one.deployment_key].demand.priority
            for one in occupants
            if not (isinstance(one, Pod) and quotas.is_backfill(one))
        )
        return sorted(priorities, reverse=True)

    def evictions(self, offering: Offering, engine: EngineShape, requester: Requester) -> Iterator[NodeEviction]:
        """Yield what would leave each node, the cheapest node first. Each answer is for the state as it is by then."""
        if self.examined > _NODES_EXAMINED:
            return
        largest = max(offering.machine.needs(engine))
        most_on_a_node = min(engine.copies, offering.machine.capacity[0] // largest[0]) if largest[0] else 1
        is_gang = requester.victims is not None and not engine.is_one_pod
        for pods in range(1, most_on_a_node + 1):
            need = tuple(pods * amount for amount in largest)
            if (key := (offering, need, requester)) not in self._ranked:
                nodes = self._nodes_against(
                    offering, offering.machine.fewest_nodes(engine) if is_gang else 1, requester
                )
                found = (self._eviction(node, offering, need, requester) for node in nodes)
                self._ranked[key] = [one.node for one in sorted(filter(None, found), key=lambda one: one.loss)]
            yield from filter(None, (self._eviction(node, offering, need, requester) for node in self._ranked[key]))

    def _nodes_against(self, offering: Offering, wanted: int, requester: Requester) -> Iterator[Node]:
        """Yield an offering's nodes, and those of other groups that use up its reservation or its pool."""
        sharing = offering.bit
        if offering.reservation and self._state.slots(offering.reservation_id) < offering.pool.maximum:
            sharing |= self._supply.by_reservation[offering.reservation_id]
        is_in_vain = requester.victims and not self._state.slots(offering.reservation_id)
        if self._state.pool_headroom(offering.pool) < wanted and not is_in_vain:
            sharing |= self._supply.by_pool[offering.pool]
        for other in self._supply.among(sharing & self._state.occupied):
            yield from self._state.group(other).nodes.values()

    def _eviction(self, node: Node, offering: Offering, need: Amounts, requester: Requester) -> NodeEviction | None:
        """Return the cheapest occupants whose going leaves room for a pod. None if there is room, or can be none.

        A node of another group is of use only once it is gone. So is one whose ordinary pods have to be drained.
        """
        self.examined += 1
        is_own = node.group.offering is offering
        if self.examined > _NODES_EXAMINED or not node.is_planned or node.phase is not NodePhase.OPEN:
            return None
        if is_own and holds(node.free, need):
            return None
        candidates = node.occupants if requester.victims else node.replicas
        movable = [occupant for occupant in candidates if requester.may_move(occupant, node)]
        if is_own and (options := list(self._ways_to_make_room(node, movable, need, requester))):
            return min((self._priced(node, chosen, need, requester) for chosen in options), key=lambda one: one.loss)
        if len(movable) < len(candidates) or node.has_unlisted_pods or not node.occupants:
            return None
        if is_own and (requester.victims or not node.pods):
            return None
        are_pods_movable = requester.victims or all(requester.may_move(pod, node) for pod in node.pods)
        return self._priced(node, node.occupants, need, requester) if are_pods_movable else None

    def _priced(self, node: Node, leaving: Sequence[Occupant], need: Amounts, requester: Requester) -> NodeEviction:
        replicas = tuple(one for one in leaving if isinstance(one, Replica))
        pods, victims = tuple(one for one in leaving if isinstance(one, Pod)), requester.victims
        news = [one for one in leaving if victims is None or _is_news(one, node, victims)]
        rents = {replica: self._rent(replica, requester) for replica in news if isinstance(replica, Replica)}
        stuck = [replica for replica, rent in rents.items() if rent == math.inf]
        stopped: list[Occupant] = [replica for replica in stuck if self.may_preempt(replica, requester)]
        without_room = len(stuck) - len(stopped) + len(self._entitled(node, leaving, requester))
        rent = sum(filter(math.isfinite, rents.values()))
        if victims is None:
            return NodeEviction(
                node, replicas, pods, Loss(without_room, True, self.priorities_of(stopped), 0, rent, len(news))
            )
        stopped += (pod for pod in news if isinstance(pod, Pod))
        held, useful = (
            sum(victims.is_held(one, node) for one in news),
            self.useful_devices(node, leaving, need[0], victims),
        )
        excess = max(0, sum(self._held(node, one)[0] for one in news) - useful)
        tie_break = len(news) / useful, excess, *max((victims.reluctance(one, node) for one in news), default=())
        per_device = round(rent / useful, 6), len(rents) / useful
        loss = Loss(without_room, bool(news), self.priorities_of(stopped), held, *per_device, tie_break)
        return NodeEviction(node, replicas, pods, loss)

    def useful_devices(self, node: Node, leaving: Iterable[Occupant], needed: int, victims: Victims) -> int:
        """Return how many devices the work that waits would gain on a node. One large victim may do for several."""
        if not needed:
            return 1
        free = node.free[0] + sum(self._held(node, occupant)[0] for occupant in leaving)
        return max(needed, min(free, victims.devices_wanted) // needed * needed)

    def protected_gpus(self, occupant: Occupant, node: Node, requester: Requester) -> Counter[str]:
        """Return, by place, the GPUs of a node's occupant that its team's guarantees might hold against a requester.

        A replica leaves whole, so a guarantee in another reservation does not let it keep what it has borrowed here.
        """
        nodes, place = nodes_of(self._simulator, occupant, node), node.group.reservation_id
        owner = requester.victims.for_quota if requester.victims else None
        if owner and any(quota.name == owner for quota in self._state.quotas.owners.get(place or "", ())):
            nodes = [own for own in nodes if own.group.reservation_id == place]
        return self._state.quota_rules.reserved_gpus(occupant, nodes)

    def _entitled(self, node: Node, leaving: Iterable[Occupant], requester: Requester) -> dict[Occupant, str]:
        state = self._state
        if node.group.reservation_id not in state.quotas.owners:
            return {}
        held = {one: self.protected_gpus(one, node, requester) for one in leaving}
        return state.quota_rules.entitled_to_return(held, [requester.rights_of], are_removed=False)

    def _ways_to_make_room(
        self, node: Node, movable: list[Occupant], need: Amounts, requester: Requester
    ) -> Iterator[list[Occupant]]:
        """Yield sets of occupants whose going is enough: the cheapest for their devices, and for victims others."""
        held, victims = {occupant: self._held(node, occupant) for occupant in movable}, requester.victims

        if victims and (known := [one for one in movable if not _is_news(one, node, victims)]):
            chosen = _enough(node.free, need, sorted(known, key=victims.is_going, reverse=True), held)
            if chosen and not self._entitled(node, chosen, requester):
                yield chosen
                return

        def rank(occupant: Occupant) -> tuple[object, ...]:
            if victims:
                return self._priced(node, [occupant], (held[occupant][0],), requester).loss
            assert isinstance(occupant, Replica)
            rent, devices = self._rent(occupant, requester), held[occupant][0]
            loss = (
                (not self.may_preempt(occupant, requester), self.priorities_of([occupant])) if rent == math.inf else ()
            )
            return bool(self._entitled(node, [occupant], requester)), rent / max(1, devices), loss, -devices

        ranked = self._borrowed_first(node, sorted(movable, key=rank) if len(movable) > 1 else movable, requester)
        if (chosen := _enough(node.free, need, ranked, held)) is None:
            return
        yield chosen
        if victims and len(ranked) > 1:
            by_size = {held[occupant]: occupant for occupant in reversed(ranked)}
            yield from ([one] for size, one in by_size.items() if holds(tuple(map(add, node.free, size)), need))
            yield _enough(node.free, need, sorted(ranked, key=held.__getitem__), held) or chosen

    def _borrowed_first(self, node: Node, ranked: list[Occupant], requester: Requester) -> list[Occupant]:
        """Put last the occupants that would be within their guarantee once those before them had gone."""
        state, place = self._state, node.group.reservation_id
        if place is None or place not in state.quotas.owners:
            return ranked
        taken, last = Counter[object](), set[Occupant]()
        for occupant in ranked:
            team = state.quotas.team_in(place, occupant.namespace)
            gpus = state.quota_rules.reserved_gpus(occupant, [node])[place]
            is_own = team == state.quotas.team_in(place, requester.rights_of)
            if gpus and not is_own and taken[team] >= state.usage.borrowed(place, team):
                last.add(occupant)
            taken[team] += gpus
        return sorted(ranked, key=last.__contains__)

    def _held(self, node: Node, occupant: Occupant) -> Amounts:
        return (
            held_by_pods(node.group, [occupant]) if isinstance(occupant, Pod) else self._state.held_on(node, occupant)
        )

    def _rent(self, replica: Replica, requester: Requester) -> float:
        """Estimate what a replica adds elsewhere: nothing on paid-for room, and infinity if there is no room."""
        deployment, state = self._simulator.deployments[replica.deployment_key], self._state
        if requester.victims and not requester.victims.can_move(replica):
            return math.inf
        if (key := (deployment, replica.assignments[0].group)) not in self._rents:
            own = state.groups[key[1] or ""].offering
            engines, masks = deployment.demand.engines, self.masks(deployment)
            rent = sum(
                0
                if mask & (state.with_room(engine.most_devices) & ~(own.bit if own else 0))
                or mask & state.growable & self._supply.reserved
                else least_rent(self._supply, engine, mask & state.growable)
                for engine, mask in zip(engines, masks, strict=True)
            )
            is_affordable = not (own and own.reservation) or rent <= self._rent_left(replica.namespace)
            self._rents[key] = rent if is_affordable else math.inf
        return self._rents[key]

    def _rent_left(self, namespace: str) -> float:
        return max(0.0, self._simulator.rollout.admission.rent_left(namespace)) + 1e-6


def _is_news(occupant: Occupant, node: Node, victims: Victims) -> bool:
    return not (victims.is_going(occupant) or victims.is_notified(occupant, node))


def nodes_of(simulator: Simulator, occupant: Occupant, node: Node) -> list[Node]:
    """Return all the nodes of an occupant of one node, whether or not the plan has them now."""
    return [node] if isinstance(occupant, Pod) else nodes_in(simulator, occupant.assignments)


def nodes_in(simulator: Simulator, assignments: Sequence[Assignment]) -> list[Node]:
    """Return the nodes that the assignments name, each once, whether or not the plan has them now."""
    groups = simulator.state.groups
    return list({groups[one.group or ""].known[name]: None for one in assignments for name in one.nodes})


def _enough(
    free: Amounts, need: Amounts, ranked: list[Occupant], held: dict[Occupant, Amounts]
) -> list[Occupant] | None:
    """Take occupants off a node in turn until a pod fits, and then put back each that fits too."""
    chosen = []
    for occupant in ranked:
        if not holds(free, need):
            free = tuple(map(add, free, held[occupant]))
            chosen.append(occupant)
    if not holds(free, need):
        return None
    for occupant in chosen[::-1]:
        if holds(with_it := tuple(map(sub, free, held[occupant])), need):
            free = with_it
            chosen.remove(occupant)
    return chosen
