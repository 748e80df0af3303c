"""What sharing a reservation cost and gave, worked out from a record of the replicas and nodes.

It shares no code with the planner, and reads none of its totals or reasons. Every replica has the same size, so amounts
are in replicas and times are in minutes.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Seen(NamedTuple):
    """One replica at one time."""

    team: str
    name: str
    created: float
    is_serving: bool
    is_reserved: bool
    replaces: str | None = None
    """The name of the replica that it was made to take over from."""

    @property
    def identity(self):
        """A later replica may get the same name."""
        return self.team, self.name, self.created


class State(NamedTuple):
    """The fleet from one minute until the next state's."""

    minute: float
    wanted: dict[str, int]
    replicas: list[Seen]
    rented_nodes: int

    def count(self, condition):
        """Return how many replicas of each team meet a condition."""
        return Counter(replica.team for replica in self.replicas if condition(replica))

    @property
    def serving(self):
        return self.count(lambda replica: replica.is_serving)


class Sizes(NamedTuple):
    """The guarantees, which together are the whole reservation, and what can be rented."""

    guaranteed: dict[str, int]
    replicas_a_node: int = 1
    most_rented_nodes: int = 1000


@dataclass
class Totals:
    """Sums over time, in replica-minutes unless the name says otherwise."""

    rented_node_minutes: float = 0
    beyond_reservation: float = 0
    """Wanted by all teams together, and more than the reservation holds."""
    idle: float = 0
    """Reserved, and held by no replica. One that is starting holds its room."""
    fillable: float = 0
    """The lesser of what owners do not want of their guarantees, and what other teams want beyond theirs."""
    filled: float = 0
    """The part of that which those teams hold."""
    filled_and_serving: float = 0
    rented_by_owners: float = 0
    """Rented by a team in place of guaranteed room that it wants and does not hold."""
    unserved_beyond_guarantees: float = 0
    """Wanted beyond a guarantee and not serving, for any reason."""


@dataclass
class Stops:
    """The serving replicas that were removed while their team still needed them."""

    count: int = 0
    with_on_demand_open: int = 0
    lost_minutes: float = 0


@dataclass
class Waits:
    """The minutes for which each replica within a guarantee was wanted and did not serve."""

    minutes: list[float] = field(default_factory=list)
    unmet: int = 0
    """How many of those ended without a replica, because the count fell or the replay ended."""


def totals(states, sizes):
    """Add up each state for as long as it lasts. The last one marks the end."""
    total, reservation = Totals(), sum(sizes.guaranteed.values())
    for state, later in itertools.pairwise(states):
        minutes, serving = later.minute - state.minute, state.serving
        guaranteed, wanted = Counter(sizes.guaranteed), Counter(state.wanted)
        reserved = state.count(lambda replica: replica.is_reserved)
        rented = state.count(lambda replica: not replica.is_reserved)
        at_work = state.count(lambda replica: replica.is_reserved and replica.is_serving)
        beyond = wanted - guaranteed
        fillable = min((guaranteed - wanted).total(), beyond.total())
        total.rented_node_minutes += minutes * state.rented_nodes
        total.beyond_reservation += minutes * max(0, wanted.total() - reservation)
        total.idle += minutes * (reservation - reserved.total())
        total.fillable += minutes * fillable
        total.filled += minutes * min(fillable, ((reserved & wanted) - guaranteed).total())
        total.filled_and_serving += minutes * min(fillable, ((at_work & wanted) - guaranteed).total())
        total.rented_by_owners += minutes * (((wanted & guaranteed) - reserved) & (rented - beyond)).total()
        total.unserved_beyond_guarantees += minutes * (wanted - (serving | guaranteed)).total()
    return total


def owners_waits(states, sizes):
    """Time a team's Nth replica, for each N within its guarantee, from when it is wanted until N serve anywhere."""
    waits, since = Waits(), {}
    for before, state in itertools.pairwise([states[0], *states]):
        serving = state.serving
        for team, guarantee in sizes.guaranteed.items():
            for number in range(1, guarantee + 1):
                is_wanted, is_served = number <= state.wanted[team], number <= serving[team]
                if is_wanted and state is not states[-1] and (number > before.wanted[team] or not is_served):
                    since.setdefault((team, number), state.minute)
                if (team, number) in since and (is_served or not is_wanted or state is states[-1]):
                    waits.minutes.append(state.minute - since.pop((team, number)))
                    waits.unmet += not is_served
    return waits


def stops(states, sizes):
    """Count the stops, and the minutes from each until a replica serves in its place or the team needs none."""
    found, missing = Stops(), {team: [] for team in sizes.guaranteed}
    for before, state in itertools.pairwise(states):
        found.lost_minutes += (state.minute - before.minute) * sum(map(len, missing.values()))
        shortfall = Counter(state.wanted) - state.serving
        gone, arrived = _gone_and_arrived(before, state)
        for new in arrived:
            made_up_for = (stop for stop in missing[new.team] if new.created >= stop[0] or new.replaces == stop[1])
            if stop := next(made_up_for, None):
                missing[new.team].remove(stop)
        stopped = []
        for team in missing:
            own = [old for old in gone if old.team == team][: shortfall[team]]
            missing[team] = [*missing[team], *((state.minute, old.name) for old in own)][: shortfall[team]]
            stopped += own
        found.count += len(stopped)
        found.with_on_demand_open += _could_have_moved(stopped, before, state, sizes)
    return found


def moves(states):
    """Count the replicas that were made to take over from another."""
    replacements = (replica for state in states for replica in state.replicas if replica.replaces)
    return len({replica.identity for replica in replacements if replica.created >= states[0].minute})


def _gone_and_arrived(before, state):
    """Return the serving replicas that went and those that began to serve, without the two ends of a finished move."""
    earlier = {replica.identity: replica for replica in before.replicas}
    present = {replica.identity: replica for replica in state.replicas}
    served = {(replica.team, replica.name) for replica in before.replicas if replica.is_serving}
    # The record of a move is dropped when it ends, so it is read from the earlier state.
    serving = [earlier[key] for key, replica in present.items() if replica.is_serving and key in earlier]
    replaced = {(new.team, new.replaces) for new in serving}
    gone = [old for key, old in earlier.items() if old.is_serving and key not in present]
    arrived = [new for new in serving if not new.is_serving and (new.team, new.replaces) not in served]
    return [old for old in gone if (old.team, old.name) not in replaced], arrived


def _could_have_moved(stopped, before, state, sizes):
    """Return how many stopped replicas were moving, or would fit rentable room that was left or went to new work."""
    moving = {(replica.team, replica.replaces) for replica in before.replicas}
    others = sum((old.team, old.name) not in moving for old in stopped)
    rented = (replica for replica in state.replicas if not replica.is_reserved)
    taken = sum(replica.created < state.minute or replica.replaces is not None for replica in rented)
    return len(stopped) - others + min(others, max(0, sizes.most_rented_nodes * sizes.replicas_a_node - taken))
