"""The scaling rule, played against loads whose right answer a user can work out."""

import math
import random
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from earmark.api.autoscaling import Autoscaling
from earmark.autoscaling.decision import Capacity, ScalingReason, decide
from earmark.autoscaling.history import LoadHistory

MIDNIGHT = datetime(2027, 1, 4, tzinfo=UTC)
MINUTE, HOUR, DAY = 60, 3600, 86400


class Scaler:
    """Feeds each decision back, as the controller does. Times are seconds from midnight."""

    def __init__(self, replicas=0, start=600, saved=None, **spec):
        self.spec = Autoscaling.model_validate({"minReplicas": 0, "maxReplicas": 1000} | spec)
        self.history, self.replicas, self.start = LoadHistory(saved), replicas, timedelta(seconds=start)
        self.spares = 0

    def at(self, time, load, is_complete=True):
        now = MIDNIGHT + timedelta(seconds=time)
        self.history.record(now, load, is_complete=is_complete)
        self.decision = decide(self.spec, self.history, Capacity(self.replicas, self.start, self.spares), now)
        self.replicas = self.decision.replicas
        return self.replicas

    def play(self, load_at, start, end, step=15):
        """Return the count at each time."""
        return {time: self.at(time, load_at(time)) for time in range(start, end, step)}

    def outputs(self, load_at, start, end, step=15):
        """Return all that the controller would have written."""
        return {(self.at(t, load_at(t)), self.decision, self.history.saved()) for t in range(start, end, step)}


def office_hours(night, day, days=range(100)):
    return lambda time: day if 9 * HOUR <= time % DAY < 17 * HOUR and time // DAY in days else night


def random_requests(mean, seed, lasting=10):
    """Requests that arrive at random and last for `lasting` seconds, read once a second."""
    chance, arrivals = random.Random(seed), []
    time = -lasting
    while time < 4 * HOUR:
        arrivals.append(time := time + chance.expovariate(mean / lasting))
    counts = [0] * (5 * HOUR)
    for arrival in arrivals:
        for second in range(max(math.ceil(arrival), 0), math.ceil(arrival) + lasting):
            counts[second] += 1
    return counts.__getitem__


@pytest.mark.parametrize(("load", "target"), [(0, 16), (0.001, 16), (16, 16), (16.5, 16), (48, 16), (700, 7), (3, 1)])
def test_a_steady_load_gets_exactly_what_it_needs_and_causes_no_write(load, target):
    [(replicas, decision, _)] = Scaler(targetConcurrency=target).outputs(lambda _: load, 7, 3 * DAY, 97)
    assert (replicas, decision.reason) == (math.ceil(load / target), ScalingReason.LOAD)


def test_a_load_that_has_settled_causes_no_write_on_later_days():
    scaler = Scaler()
    scaler.play(lambda time: 40 * (time > HOUR), 0, 2 * HOUR)
    assert len(scaler.outputs(lambda _: 40, 2 * HOUR, 6 * DAY, 120)) == 1


@pytest.mark.parametrize(("mean", "spread"), [(16, 2), (32, 3), (31, 6), (160, 16), (1600, 160)])
def test_noise_around_a_boundary_causes_no_write(mean, spread):
    chance, scaler = random.Random(mean), Scaler()
    scaler.play(lambda _: mean + chance.randint(-spread, spread), 0, 2 * HOUR, 5)
    outputs = scaler.outputs(lambda _: mean + chance.randint(-spread, spread), 2 * HOUR, 6 * HOUR, 5)
    assert len({saved for *_, saved in outputs}) == 1
    # The largest load's noise spans twenty replicas, and a new record for the mean may still add one.
    assert len(outputs) <= (2 if mean > 1000 else 1)
    assert mean / 16 <= scaler.replicas <= math.ceil((mean + spread) / 16)


@pytest.mark.parametrize("mean", [1, 4, 14, 16, 32, 64])
def test_requests_that_arrive_at_random_do_not_make_the_count_flap(mean):
    scaler, load_at = Scaler(), random_requests(mean, seed=mean)
    scaler.play(load_at, 0, HOUR, 1)
    assert len(scaler.outputs(load_at, HOUR, 3 * HOUR, 1)) == 1
    assert scaler.replicas <= math.ceil(mean / 16) + 1


@pytest.mark.parametrize("load", [0.01, 1])
def test_any_load_wakes_a_model_at_once(load):
    scaler = Scaler(scaleDownAfter="10s")
    for time in range(0, 600, 60):
        assert scaler.at(time, 0) == 0
        assert scaler.at(time + 1, load) == 1
        assert scaler.at(time + 2, 0) == 1


@pytest.mark.parametrize("start", [5, 180, 600, 3600])
@pytest.mark.parametrize(("before", "after"), [(0, 1), (16, 64), (16, 17), (0, 800)])
def test_a_step_is_followed_at_once_and_not_extrapolated(before, after, start):
    step = 3 * HOUR + 4 * MINUTE + 30
    counts = Scaler(start=start).play(lambda time: after if time >= step else before, 0, 6 * HOUR, 30)
    assert {count for time, count in counts.items() if time >= step} == {math.ceil(after / 16)}


@pytest.mark.parametrize("start", [180, 600, 900])
@pytest.mark.parametrize("offset", [0, 100, 345])
def test_the_queue_of_a_cold_start_is_not_extrapolated(start, offset):
    def load_at(time):
        waited = time - 2 * HOUR - offset
        return 0 if waited < 0 else 160 * waited / start if waited <= start else 8

    counts = Scaler(start=start).play(load_at, 0, 4 * HOUR, 5)
    assert (max(counts.values()), counts[4 * HOUR - 5]) == (10, 1)


@pytest.mark.parametrize(("delay", "seconds"), [("0s", 0), ("30s", 30), ("5m", 300), ("24h", DAY)])
def test_the_count_falls_after_the_delay(delay, seconds):
    scaler = Scaler(scaleDownAfter=delay, minReplicas=1)
    end = seconds + HOUR
    counts = scaler.play(lambda time: 80 * (time < end), 0, end + seconds + HOUR, 30)
    assert counts == {time: 5 if time < end + seconds else 1 for time in counts}
    assert scaler.decision.reason is ScalingReason.MIN_REPLICAS


def test_the_end_of_a_ramp_leaves_no_replica_behind():
    counts = Scaler().play(lambda time: time / 20 * (time < 2 * HOUR), 0, 3 * HOUR)
    assert counts[2 * HOUR + 285] >= 23
    assert counts[2 * HOUR + 300] == 0


@pytest.mark.parametrize("stair", [1, 60, 600])
def test_replicas_are_ahead_of_a_lasting_ramp(stair):
    def load_at(time):
        return 32 + max(time // stair * stair - HOUR, 0) * 32 / 600

    scaler = Scaler()
    counts = scaler.play(load_at, 0, 4 * HOUR)
    for time in range(HOUR + 40 * MINUTE, 4 * HOUR, 15):
        assert 0 <= counts[time] * 16 - load_at(time + 600) <= 16
    assert list(counts.values()) == sorted(counts.values())
    assert scaler.decision.reason is ScalingReason.RISING_LOAD


def test_a_load_that_keeps_swinging_has_room_for_its_usual_rise_until_it_stops():
    scaler = Scaler()
    counts = scaler.play(lambda time: 160 + 48 * (time // 600 % 2), 0, 3 * HOUR - 700)
    assert min(count for time, count in counts.items() if time >= HOUR) == 13
    assert scaler.decision.reason is ScalingReason.SWINGING_LOAD
    counts = scaler.play(lambda _: 160, 3 * HOUR - 690, 5 * HOUR)
    assert {count for time, count in counts.items() if time >= 3 * HOUR - 600} == {10}


def test_two_spikes_are_not_a_swing():
    counts = Scaler().play(lambda time: 800 if time // 600 in (12, 14) else 160, 0, 4 * HOUR)
    assert {count for time, count in counts.items() if time >= 15 * 600 + 300} == {10}


def test_a_forecast_that_spares_meet_claims_nothing_until_they_go():
    scaler = Scaler()
    scaler.play(office_hours(16, 160), 0, 2 * DAY, 120)
    scaler.spares = 9
    assert scaler.at(2 * DAY + 9 * HOUR - 600, 16) == 1
    assert scaler.at(2 * DAY + 9 * HOUR - 590, 32) == 2
    scaler.spares = 7
    assert scaler.at(2 * DAY + 9 * HOUR - 580, 32) == 10


@pytest.mark.parametrize("night", [0, 16, 48])
def test_replicas_are_ready_for_a_daily_step_from_the_second_day(night):
    counts = Scaler().play(office_hours(night, 160), 0, 3 * DAY, 60)
    for day in (DAY, 2 * DAY):
        assert counts[day + 9 * HOUR - 15 * MINUTE] == night / 16
        assert {counts[time] for time in range(day + 9 * HOUR - 600, day + 17 * HOUR + 300, 60)} == {10}
        assert counts[day + 17 * HOUR + 300] == night / 16


def test_noise_does_not_make_today_look_quieter_than_earlier_days():
    chance, mean_at = random.Random(1), office_hours(24, 160)
    counts = Scaler().play(lambda time: mean_at(time) + chance.randint(-6, 6), 0, 2 * DAY + 9 * HOUR, 60)
    assert min(counts[day + 9 * HOUR - 600] for day in (DAY, 2 * DAY)) >= 10


def test_replicas_are_ready_for_a_daily_curve():
    def load_at(time):
        return round(max(-320 * math.cos(2 * math.pi * time / DAY), 0))

    counts = Scaler().play(load_at, 0, 3 * DAY, 60)
    third_day = range(2 * DAY, 3 * DAY, 60)
    assert max(load_at(time) - 16 * min(counts[time - 600], counts[time]) for time in third_day) <= 320 * 0.02
    assert sum(counts[time] for time in third_day) < 1.15 * sum(math.ceil(load_at(time) / 16) for time in third_day)


def test_a_short_daily_spike_is_met_on_the_third_day_and_a_single_one_is_ignored():
    counts = Scaler().play(lambda time: 320 if 0 <= time % DAY - 9 * HOUR < 600 else 16, 0, 3 * DAY, 60)
    assert [counts[day * DAY + 9 * HOUR - 600] for day in range(3)] == [1, 1, 20]


def test_one_unusual_day_among_several_costs_nothing():
    counts = Scaler().play(office_hours(16, 800, days=[2]), 0, 5 * DAY, 120)
    assert {count for time, count in counts.items() if time >= 3 * DAY} == {1}


def test_a_peak_that_stops_coming_costs_half_an_hour_a_day_and_is_then_forgotten():
    counts = Scaler().play(office_hours(0, 160, days=range(4)), 0, 9 * DAY, 120)
    minutes = [2 * sum(count > 0 for time, count in counts.items() if time // DAY == day) for day in range(4, 9)]
    assert all(0 < wasted <= 30 for wasted in minutes[:3])
    assert minutes[3:] == [0, 0]


def test_monday_is_foreseen_after_a_weekend():
    counts = Scaler().play(office_hours(0, 160, days=[0, 1, 2, 3, 4, 7]), 0, 8 * DAY, 120)
    assert counts[7 * DAY + 9 * HOUR - 600] == 10


def test_a_quiet_day_does_not_follow_a_busy_days_curve():
    def load_at(time):
        return max(-640 * math.cos(2 * math.pi * time / DAY), 0) * (time < 3 * DAY)

    counts = Scaler().play(load_at, 0, 4 * DAY, 120)
    assert sum(count for time, count in counts.items() if time >= 3 * DAY) * 120 / HOUR < 4


def test_replicas_are_kept_through_a_short_daily_pause():
    counts = Scaler().play(lambda time: 0 if 0 <= time % DAY - 12 * HOUR < 20 * MINUTE else 160, 0, 3 * DAY, 60)
    assert {count for time, count in counts.items() if time >= 2 * DAY} == {10}


def test_earlier_days_survive_a_restart():
    first = Scaler()
    first.play(office_hours(0, 160), 0, 2 * DAY, 120)
    second = Scaler(saved=first.history.saved())
    assert second.at(2 * DAY + 9 * HOUR - 600, 0) == 10
    assert second.decision.reason is ScalingReason.EARLIER_DAYS
    assert second.history.saved() == first.history.saved()


def test_nothing_is_given_up_until_a_whole_delay_has_been_watched():
    scaler = Scaler(replicas=7)
    assert set(scaler.play(lambda _: 0, 0, 300).values()) == {7}
    assert scaler.decision.reason is ScalingReason.LOAD_UNKNOWN
    assert scaler.at(300, 0) == 0


@pytest.mark.parametrize("delay", ["0s", "5m"])
def test_an_incomplete_load_raises_the_count_and_never_lowers_it(delay):
    scaler = Scaler(replicas=3, scaleDownAfter=delay)
    assert scaler.at(0, 80, is_complete=False) == 5
    assert {scaler.at(time, 0, is_complete=False) for time in range(15, HOUR, 15)} == {5}
    counts = scaler.play(lambda _: 0, HOUR, 2 * HOUR)
    assert min(time for time, count in counts.items() if count == 0) == HOUR + scaler.spec.scale_down_delay.seconds


@pytest.mark.parametrize("jump", [-400 * DAY, -HOUR, -30, 10 * MINUTE, 400 * DAY])
def test_a_jump_of_the_clock_is_not_time_without_load(jump):
    scaler = Scaler()
    scaler.play(lambda _: 80, 0, HOUR)
    assert set(scaler.play(lambda _: 0, HOUR + jump, HOUR + jump + 300).values()) == {5}
    assert scaler.play(lambda _: 0, HOUR + jump + 300, HOUR + jump + 345)[HOUR + jump + 330] == 0


def test_a_history_with_no_record_changes_nothing():
    decision = decide(Scaler().spec, LoadHistory(), Capacity(4, timedelta(minutes=10)), MIDNIGHT)
    assert decision[:2] == (4, ScalingReason.LOAD_UNKNOWN)


def test_the_sentences_give_the_figures():
    scaler = Scaler(maxReplicas=4)
    scaler.at(0, 40)
    assert scaler.decision.message == "The load of 32 to 48 requests needs 3 replicas at a target of 16."
    scaler.play(lambda time: 40 * (time < 900), 15, 1000)
    assert scaler.decision.reason is ScalingReason.RECENT_PEAK
    assert "more than 32 requests in the last 5m" in scaler.decision.message
    scaler.at(1005, 500)
    assert scaler.decision.reason is ScalingReason.MAX_REPLICAS
    assert "above 64 requests, but maxReplicas is 4" in scaler.decision.message


@given(
    st.lists(st.tuples(st.floats(-200, 200) | st.integers(-DAY, DAY), st.floats() | st.integers(0, 99), st.booleans())),
    st.sampled_from(["0s", "1m", "24h", "99999h"]),
    st.integers(0, 20),
    st.integers(0, HOUR),
)
def test_the_bounds_hold_and_missing_data_lowers_nothing(readings, delay, replicas, start):
    scaler, time = Scaler(replicas, start, minReplicas=2, maxReplicas=5, scaleDownAfter=delay), 0
    for seconds, load, is_complete in readings:
        before = min(scaler.replicas, 5)
        assert 2 <= scaler.at(time := time + seconds, load, is_complete) <= 5
        assert is_complete or scaler.replicas >= before
