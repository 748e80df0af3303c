"""The autoscaling benchmark's parts, on a load that is small enough to work out."""

import numpy as np
import pytest

from benchmarks.autoscaling import Experiment, Scenario, cost_at, share_at
from benchmarks.autoscaling_fleet import Point, read_loads


def test_no_policy_beats_the_bound():
    # The reservation holds 4 replicas. For half an hour the load needs 8, which is one more node at $16 an hour.
    experiment = Experiment({"mm-image": np.array([400, 400, 800, 800, 800, 400, 400, 400])}, Scenario(), 10, 80)
    assert experiment.bound(100) == pytest.approx((16 * 40 / 60, 0))
    assert experiment.bound(0) == pytest.approx((0, 0.3))
    assert experiment.fixed(100) == pytest.approx((16 * 70 / 60, 0))
    for late in (experiment.hpa(100, 10), experiment.earmark(100, 10)):
        assert late == pytest.approx((16 * 40 / 60, 0.1), rel=0.02)


def test_policies_are_compared_by_their_best_settings():
    curves = [[Point(100, 0.04), Point(300, 0.01)], [Point(190, 0.03), Point(290, 0.015)]]
    assert (cost_at(curves, 0.02), share_at(curves, 200)) == pytest.approx((200, 0.02))
    assert np.isnan(cost_at(curves, 0.001))


def test_gaps_in_the_data_are_filled(tmp_path):
    rows = (f"{model},{rate}" for model in ("m-large", "m-small", "deepseek-r1", "mm-image") for rate in (1, 0, 3))
    (path := tmp_path / "rates.csv").write_text("\n".join(["model,requests_per_second", *rows]))
    assert read_loads(path)["m-small"][:4].tolist() == [600, 1200, 1800, 600]
