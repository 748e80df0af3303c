"""The HPA that a replay compares Earmark with."""

from datetime import timedelta

import pytest

from earmark.api.autoscaling import Autoscaling
from earmark.autoscaling.hpa import HorizontalPodAutoscaler
from tests.builders import NOW


def counts(loads, replicas, least=1, most=100, **options):
    """The count after each sync, 15 seconds apart, with a target of 10."""
    spec = Autoscaling(min_replicas=least, max_replicas=most, target_concurrency=10)
    hpa, found = HorizontalPodAutoscaler(spec, **options), []
    for index, load in enumerate(loads):
        found.append(replicas := hpa.sync(NOW + index * timedelta(seconds=15), load, replicas, replicas))
    return found


@pytest.mark.parametrize(("load", "expected"), [(89, 9), (90, 10), (110, 10), (111, 12)])
def test_a_load_within_a_tenth_of_the_target_changes_nothing(load, expected):
    assert counts([load], replicas=10) == [expected]


def test_one_step_goes_up_to_four_or_doubles():
    assert counts([300] * 5, replicas=1) == [4, 8, 16, 30, 30]


def test_it_goes_down_to_the_highest_recommendation_of_the_window():
    assert counts([80, 50, *[20] * 22], replicas=8) == [8] * 21 + [5, 2, 2]
    assert counts([80, 20, 20, 20], replicas=8, window=timedelta(seconds=30)) == [8, 8, 8, 2]


def test_a_spike_that_has_passed_is_still_followed_up():
    assert counts([160, 10, 10], replicas=1) == [4, 8, 16]


def test_it_keeps_within_its_bounds():
    assert counts([900], replicas=4, most=6) == [6]
    assert counts([0], replicas=4, least=3) == [3]


def test_from_zero_it_takes_one_step_to_one():
    assert counts([0, 60, 60, 60], replicas=0, least=0) == [0, 1, 4, 6]


def test_zero_comes_after_the_cooldown_whatever_the_window():
    assert counts([30, *[0] * 21], replicas=3, least=0, window=timedelta(0)) == [3, *[1] * 20, 0]


def test_the_tolerance_goes_by_the_replicas_that_exist():
    hpa = HorizontalPodAutoscaler(Autoscaling(max_replicas=20, target_concurrency=10))
    assert hpa.sync(NOW, 105, replicas=10, existing=5) == 11
