"""How much each team borrows of the shared reservations, and which of its replicas may make way for another team."""

from collections import Counter
from collections.abc import Sequence

from earmark.planner.demand.replicas import Replica
from earmark.planner.scheduling.replicas.attempt import PendingReplicas
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply.quotas import Team, guarantee_of


class SharedType:
    """The shared reservations of one instance type. Shares are compared across them, since their GPUs are alike."""

    def __init__(self, state: FleetState, places: list[str]) -> None:
        self._state, self._usage, self._quotas = state, state.usage, state.quotas
        self.places = places
        self.offerings = sum(state.supply.by_reservation[place] for place in places)
        self._used = {place: state.usage.used_in(place) for place in places}

    def team_of(self, namespace: str) -> Team:
        return self._quotas.team_in(self.places[0], namespace)

    def share(self, namespace: str) -> int:
        """Return the GPUs that a namespace's team borrows in these reservations."""
        usage, quotas, team = self._usage, self._quotas.of(namespace), self.team_of(namespace)
        if len(quotas) > 1:
            return sum(max(0, usage.borrowed(place, self._quotas.team_in(place, namespace))) for place in self.places)
        usage.used_in(self.places[0])  # This brings the counts of them all up to date.
        guaranteed = quotas[0].guaranteed.items() if quotas else ()
        covered = sum(min(gpus, self._used[place][team]) for place, gpus in guaranteed if place in self._used)
        return sum([used.get(team, 0) for used in self._used.values()]) - covered

    def turn(self, namespace: str) -> int:
        """Return a team's share, or -1 while a reservation has room and the team a guarantee there that is unused."""
        state = self._state
        unused = (place for place, _, _ in state.quota_rules.unused_guarantees(namespace) if place in self.places)
        has_room = state.growable | state.with_room(1)
        return -1 if any(state.supply.by_reservation[place] & has_room for place in unused) else self.share(namespace)


class Borrowing:
    """The shared reservations of one plan. It is false if there is none."""

    def __init__(self, state: FleetState) -> None:
        self._state, self._usage, self._quotas = state, state.usage, state.quotas
        by_type: dict[str | None, list[str]] = {}
        for place in sorted(state.quotas.owners):
            if offerings := state.supply.by_reservation.get(place):
                by_type.setdefault(state.supply.first(offerings).instance_type, []).append(place)
        self.types = [SharedType(state, places) for places in by_type.values()]
        self.offerings = sum(shared.offerings for shared in self.types)

    def __bool__(self) -> bool:
        return bool(self.types)

    def type_of(self, place: str) -> SharedType:
        return next(shared for shared in self.types if place in shared.places)

    def held_by(self, replica: Replica) -> Counter[str]:
        """Return a replica's GPUs in each shared reservation."""
        return self._state.quota_rules.reserved_gpus(replica, self._state.nodes_of([replica]))

    def may_make_way(self, replica: Replica, others: Sequence[Replica], own_team: Team | None = None) -> bool:
        """Return whether a replica may leave with some others, and its team still use all of its guarantees.

        A team that fell short of one would take the room back. A guarantee does not hold against its `own_team`.
        """
        team_in = self._quotas.team_in
        if not self._quotas.of(replica.namespace):
            return True
        for place, gpus in self.held_by(replica).items():
            team = team_in(place, replica.namespace)
            if gpus and team is not own_team and guarantee_of(team, place):
                gone = sum(self.held_by(other)[place] for other in others if team_in(place, other.namespace) is team)
                if gone + gpus > self._usage.borrowed(place, team):
                    return False
        return True

    def least_first(self, queue: list[PendingReplicas]) -> list[PendingReplicas]:
        """Sort replicas that move together: the largest pods first, and then the team that has borrowed least."""

        def rank(pending: PendingReplicas) -> tuple[int, int]:
            usable = (shared for shared in self.types if any(mask & shared.offerings for mask in pending.masks))
            largest = max(engine.most_devices for engine in pending.demand.engines)
            return -largest, sum(shared.share(pending.demand.key[0]) for shared in usable)

        is_mixed = self.types and len({pending.demand.key[0] for pending in queue}) > 1
        return sorted(queue, key=rank) if is_mixed else queue
