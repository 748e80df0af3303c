"""The sharing benchmark's measures, on records and loads that are small enough to work out."""

import numpy as np

from benchmarks.sharing import CLOSED, EVICTION, MOVES, Scenario, read_counts, replay, sizes_for
from benchmarks.sharing_measures import Seen, Sizes, State, Stops, Totals, Waits, moves, owners_waits, stops, totals

SIZES = Sizes({"owner": 1, "borrower": 1})
QUIET, BUSY = {"owner": 0, "borrower": 2}, {"owner": 1, "borrower": 2}
OWN, LENT = (Seen("borrower", name, -60, is_serving=True, is_reserved=True) for name in ("own", "lent"))


def starting(team, name, created, *, is_reserved, replaces=None):
    return Seen(team, name, created, False, is_reserved, replaces)


def serving(replica):
    return replica._replace(is_serving=True, replaces=None)


def evicted():
    """The borrower starts again under the same name."""
    owners, again = starting("owner", "a", 10, is_reserved=True), starting("borrower", "lent", 10, is_reserved=False)
    return [
        State(0, QUIET, [OWN, LENT], 0),
        State(10, BUSY, [OWN, owners, again], 1),
        State(13, BUSY, [OWN, serving(owners), again], 1),
        *(State(minute, BUSY, [OWN, serving(owners), serving(again)], 1) for minute in (20, 30)),
    ]


def test_an_eviction_is_a_stop_that_lasts_until_the_replica_serves_again():
    assert stops(evicted(), SIZES) == Stops(count=1, with_on_demand_open=1, lost_minutes=10)
    assert owners_waits(evicted(), SIZES) == Waits([3])
    assert totals(evicted(), SIZES) == Totals(
        rented_node_minutes=20,
        beyond_reservation=20,
        fillable=10,
        filled=10,
        filled_and_serving=10,
        unserved_beyond_guarantees=10,
    )


def test_a_move_is_no_stop_even_while_the_team_is_short():
    more = BUSY | {"borrower": 3}
    new = starting("borrower", "new", 10, is_reserved=False, replaces="lent")
    owners = starting("owner", "a", 20, is_reserved=True)
    states = [
        State(0, QUIET, [OWN, LENT], 0),
        State(10, more, [OWN, LENT, new], 1),
        State(20, more, [OWN, serving(new), owners], 1),
        *(State(minute, more, [OWN, serving(new), serving(owners)], 1) for minute in (23, 30)),
    ]
    assert (stops(states, SIZES), moves(states), owners_waits(states, SIZES)) == (Stops(), 1, Waits([13]))


def test_a_stop_with_nothing_to_rent_lasts_until_the_count_falls():
    owners, fewer = serving(starting("owner", "a", 10, is_reserved=True)), BUSY | {"borrower": 1}
    states = [State(0, QUIET, [OWN, LENT], 0), State(10, BUSY, [OWN, owners], 0)]
    states += [State(minute, fewer, [OWN, owners], 0) for minute in (35, 60)]
    assert stops(states, SIZES._replace(most_rented_nodes=0)) == Stops(count=1, lost_minutes=25)


def test_on_demand_is_open_to_a_stopped_replica_unless_others_had_or_moved_into_all_of_it():
    one_node, quiet = SIZES._replace(most_rented_nodes=1), State(0, QUIET, [OWN, LENT], 0)
    assert stops(evicted(), one_node).with_on_demand_open == 1
    new = starting("borrower", "new", 10, is_reserved=False, replaces="own")
    assert stops([quiet, State(10, BUSY, [OWN, new], 1)], one_node) == Stops(count=1)
    too_slow = [State(10, BUSY, [OWN, LENT, new], 1), State(15, BUSY, [LENT, new], 1)]
    assert stops([quiet, *too_slow], one_node) == Stops(count=1, with_on_demand_open=1)


def test_scaling_down_is_no_stop_and_a_wait_that_is_never_met_still_counts():
    waiting, fewer = {"owner": 1, "borrower": 1}, {"owner": 0, "borrower": 1}
    states = [State(0, QUIET, [OWN, LENT], 0), State(10, waiting, [OWN], 0), State(30, fewer, [OWN], 0)]
    states += [State(minute, waiting, [OWN], 0) for minute in (40, 45)]
    assert (stops(states, SIZES), owners_waits(states, SIZES)) == (Stops(), Waits([20, 5], unmet=2))
    assert totals(states, SIZES).idle == 35


def test_counts_fall_a_step_late_and_guarantees_fill_whole_nodes(tmp_path):
    (path := tmp_path / "clients.csv").write_text("minute,client_1,client_2\n0,7.5,0\n10,0.1,0\n20,0,0.1\n30,0,0\n")
    counts = read_counts(path)
    assert {team: its.tolist() for team, its in counts.items()} == {"client-1": [4, 4, 1, 0], "client-2": [0, 0, 1, 1]}
    assert sizes_for(counts, Scenario()).guaranteed == {"client-1": 2, "client-2": 1}
    assert sizes_for(counts, Scenario(replicas_a_node=4)).guaranteed == {"client-1": 3, "client-2": 1}


def test_the_three_ways_through_the_planner():
    # The owner is quiet for an hour, and then wants its replica for an hour. Starts take 10 minutes, or 3 if reserved.
    counts, found = {"owner": np.repeat([0, 1], 6), "borrower": np.repeat(2, 12)}, {}
    for way in (CLOSED, EVICTION, MOVES):
        states = replay(counts, SIZES, way, 2, 12)
        total, lost = totals(states, SIZES), stops(states, SIZES).lost_minutes
        found[way] = total.rented_node_minutes, total.idle, total.filled, owners_waits(states, SIZES).minutes, lost
    assert found == {CLOSED: (100, 40, 0, [3], 0), EVICTION: (60, 0, 40, [3], 10), MOVES: (60, 0, 40, [13], 0)}
