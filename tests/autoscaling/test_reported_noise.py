"""A gateway reports means of about 24 seconds, whose noise is slower and smaller than that of single readings."""

from itertools import pairwise
from statistics import fmean

import pytest

from tests.autoscaling.test_decision import HOUR, Scaler, random_requests


@pytest.mark.parametrize("mean", [13, 14, 27, 28, 42, 43])
def test_a_steady_load_just_under_a_boundary_does_not_make_the_count_flap(mean):
    in_flight = random_requests(mean, seed=mean)
    counts = list(Scaler().play(lambda time: fmean(map(in_flight, range(time, time + 24))), 0, 3 * HOUR, 24).values())
    assert sum(later < earlier for earlier, later in pairwise(counts)) <= 1
