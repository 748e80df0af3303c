"""Load replayed through a policy and the planner."""

import dataclasses
import gc
from datetime import timedelta

import pytest

from earmark.autoscaling.policies import Policy, earmark_policy, hpa_policy, scheduled_policy
from earmark.autoscaling.replay import TICK, replay
from earmark.files.manifests import Manifests
from earmark.planner.settings import Settings
from earmark.planner.snapshot import Snapshots
from earmark.planner.state.node import Node
from earmark.planner.timeline import Moment, Playback
from tests import builders as b

RENTED = [b.machine(price=6), b.cluster("east", b.pool())]
SHARED = [b.machine(gpus=4, price=6), b.cluster("east", b.pool())]
RESERVED = [b.machine(price=6), b.cluster("east", b.reserved_first())]


def minute(number):
    return b.NOW + timedelta(minutes=number)


def replayed(documents, load, policy, **options):
    """`load` is that of team/model, by minute."""
    given = Manifests()
    given.add("test", list(b.flattened(documents)))
    assert not given.errors
    snapshot = dataclasses.replace(Snapshots(what_if=True).take(given.objects.values()), settings=Settings())
    return replay(snapshot, {"team/model": [(minute(at), its) for at, its in load.items()]}, policy, **options)


def counts(by_minute):
    return scheduled_policy(lambda _, now: by_minute[max(at for at in by_minute if minute(at) <= now)])


def changes(outcome, read=lambda state: state.counts["team/model"].ready):
    """A figure, by each minute in which it changed."""
    found, last = {}, None
    for state in outcome.states:
        if read(state) != last:
            found[(state.time - b.NOW) / timedelta(minutes=1)] = last = read(state)
    return found


def costs(outcome):
    return changes(outcome, lambda state: state.hourly_cost)


def with_starts(deployment, seconds):
    return deployment | {"status": {"starts": [{"replica": "earlier", "readyAt": b.stamp(), "seconds": seconds}]}}


@pytest.mark.parametrize("policy", [earmark_policy(), hpa_policy()])
def test_a_flat_load_is_served_from_the_start_at_a_flat_cost(policy):
    outcome = replayed([RENTED, b.autoscaled()], {0: 40, 120: 40}, policy)
    assert (changes(outcome), costs(outcome)) == ({0: 3}, {0: 18})
    assert (outcome.added_cost(), outcome.delay()) == (36, (80, 0))


def test_a_node_costs_from_its_launch_and_serves_ten_minutes_later():
    outcome = replayed([RENTED, b.autoscaled()], {0: 16, 10: 32, 60: 32}, counts({0: 1, 10: 2}))
    assert (changes(outcome), costs(outcome)) == ({0: 1, 20: 2}, {0: 6, 10: 12})
    assert outcome.added_cost() == pytest.approx(11)
    assert outcome.delay().share == pytest.approx(16 * 10 / (16 * 10 + 32 * 50))


def test_a_running_node_is_quicker_and_a_launching_one_is_waited_for():
    outcome = replayed([SHARED, b.autoscaled()], {0: 0, 60: 0}, counts({0: 0, 5: 1, 7: 2, 14: 3, 30: 4}))
    assert changes(outcome) == {0: 0, 15: 2, 17: 3, 33: 4}


def test_an_empty_reserved_slot_is_as_slow_as_a_rented_node():
    outcome = replayed([RESERVED, b.reservation(), b.autoscaled()], {0: 0, 30: 0}, counts({0: 1, 5: 2}))
    assert (changes(outcome), costs(outcome)) == ({0: 1, 15: 2}, {0: 0})


@pytest.mark.parametrize(
    ("learned", "options", "expected"),
    [
        (120, {}, {0: 0, 7: 1, 32: 2}),
        (120, {"new_node": 15, "running_node": 1}, {0: 0, 20: 1, 31: 2}),
        (None, {"new_node": 2}, {0: 0, 7: 1, 32: 2}),
        (None, {"running_node": 12}, {0: 0, 17: 1, 42: 2}),
    ],
)
def test_start_times_come_from_the_options_then_the_status_then_the_defaults(learned, options, expected):
    deployment = with_starts(b.autoscaled(), learned) if learned else b.autoscaled()
    options = {name: timedelta(minutes=minutes) for name, minutes in options.items()}
    assert changes(replayed([SHARED, deployment], {0: 0, 60: 0}, counts({0: 0, 5: 1, 30: 2}), **options)) == expected


def test_the_autoscaler_sees_the_longest_of_the_last_five_starts():
    seen, wanted = {}, {0: 0, 1: 1, 30: 2, 40: 6, 50: 7}

    def scale(now, _load, capacity, _existing):
        seen.setdefault(capacity.start_time / timedelta(minutes=1), now)
        return wanted[max(at for at in wanted if minute(at) <= now)]

    fleet = [b.machine(gpus=8), b.cluster("east", b.pool()), b.autoscaled()]
    replayed(fleet, {0: 0, 60: 0}, Policy(lambda *_: scale, keeps_spares=False), new_node=timedelta(minutes=20))
    assert seen == {10: minute(0), 20: minute(21.25), 3: minute(43.25)}


def test_a_warm_up_can_be_left_out_and_replicas_can_hold_more_than_their_target():
    outcome = replayed([RENTED, b.autoscaled()], {0: 32, 30.1: 20, 60: 20}, counts({0: 1}))
    scored = outcome.part(minute(40), outcome.end)
    assert (scored.added_cost(), scored.delay().share) == pytest.approx((2, 4 / 20))
    assert outcome.delay(20).delayed == pytest.approx(12 * 30.1 / 60)


def test_no_load_is_no_delay():
    assert replayed([RENTED, b.autoscaled()], {0: 0, 10: 0}, hpa_policy()).delay().share == 0


def test_work_moves_onto_a_reservation_that_starts_during_the_replay():
    later = b.reservation(state="Scheduled", startTime=b.stamp(minutes=20))
    outcome = replayed([RESERVED, later, b.autoscaled()], {0: 16, 60: 16}, hpa_policy())
    assert costs(outcome) == {0: 6, 30: 0}
    assert outcome.delay().share == 0


def test_replicas_stop_serving_when_the_cloud_reclaims_their_block():
    only_reserved = [b.machine(), b.cluster("east", b.strict("bought"))]
    block = b.reservation(block=True, reclaimTime=b.stamp(minutes=60))
    outcome = replayed([only_reserved, block, b.autoscaled()], {0: 16, 120: 16}, earmark_policy())
    assert [ready for at, ready in changes(outcome).items() if at >= 60] == [0]
    assert outcome.delay().share == pytest.approx(0.5)
    assert outcome.states[-1].unplaced[0]["count"] == 1


def test_requests_between_two_ticks_start_a_model():
    outcome = replayed([RENTED, b.autoscaled()], {0: 0, 5.05: 3, 5.15: 0, 8: 0}, earmark_policy())
    assert costs(outcome) == {0: 0, 5.25: 6}


def test_a_plan_at_every_tick_would_change_nothing(monkeypatch):
    large = [b.machine(gpus=4, price=6), b.cluster("east", b.reserved_first())]
    fleet = [large, b.reservation(count=1), b.autoscaled(most=20), b.autoscaled("other", least=1, gpus=2)]
    load = {0: 16, 5: 150, 20: 90, 30: 200, 45: 40, 70: 0}
    sparing, moments = replayed(fleet, load, earmark_policy()), Playback.moments
    monkeypatch.setattr(Playback, "moments", lambda self, last: [*moments(self, last), Moment(last.now + TICK, "")])
    eager = replayed(fleet, load, earmark_policy())
    assert len(eager.states) > 4 * len(sparing.states)
    assert (changes(sparing), costs(sparing)) == (changes(eager), costs(eager))


def test_a_deployment_without_autoscaling_keeps_its_count():
    outcome = replayed([RENTED, b.deployment(replicas=2)], {0: 0, 10: 64, 20: 0}, earmark_policy())
    assert (changes(outcome), outcome.delay().share) == ({0: 2}, 0.5)


def test_old_plans_are_freed_without_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        before = sum(isinstance(found, Node) for found in gc.get_objects())
        replayed([RENTED, b.autoscaled()], {0: 0, 300: 0}, counts({at: 5 + at % 2 for at in range(0, 300, 15)}))
        assert sum(isinstance(found, Node) for found in gc.get_objects()) - before < 20
    finally:
        gc.enable()


@pytest.mark.parametrize(("within", "annotations"), [("7m", None), ("50m", {"karpenter.sh/do-not-disrupt": "true"})])
def test_a_borrowers_deadline_needs_no_plan_at_every_tick(monkeypatch, within, annotations):
    def history():
        outcome = replayed(fleet, {0: 16, 5: 48, 60: 48}, hpa_policy())
        return changes(outcome, lambda state: (state.counts, state.hourly_cost, state.teams))

    borrower = b.with_pod(b.deployment("other", 3, "other"), annotations=annotations)
    quota = b.quota(guaranteed={"bought": 4}, reclaimWithin=within)
    fleet, moments = [RESERVED, b.reservation(count=4), quota, borrower, b.autoscaled(least=1)], Playback.moments
    sparing = history()
    monkeypatch.setattr(Playback, "moments", lambda self, last: [*moments(self, last), Moment(last.now + TICK, "")])
    assert sparing == history()
    assert len(sparing) > 3
