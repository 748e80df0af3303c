"""A stored reason is replaced once it has been wrong for a while, and never because of noise."""

from datetime import timedelta

import pytest

from earmark.autoscaling.status import ReasonTimer
from tests import builders as b


def seconds_until_written(stored, reasons, **options):
    """The reasons take turns, one every 15 seconds, for an hour."""
    timer = ReasonTimer()
    for step in range(240):
        if timer.is_due(stored, reasons[step % len(reasons)], b.NOW + timedelta(seconds=15 * step), **options):
            return 15 * step
    return None


@pytest.mark.parametrize(
    ("stored", "reasons", "seconds"),
    [
        ("Load", ["LoadUnknown"], 45),
        ("Load", ["LoadUnknown", "LoadUnknown", "LoadUnknown", "Load"], None),
        ("LoadUnknown", ["Load"], 0),
        ("Load", ["MaxReplicas"], 0),
        ("MaxReplicas", ["Load", "EarlierDays"], 60),
        ("MaxReplicas", ["Load", "Load", "MaxReplicas"], None),
        ("RisingLoad", ["Load", "RecentPeak", "MinReplicas"], None),
        ("Load", ["EarlierDays"], 600),
    ],
)
def test_when_a_reason_is_replaced(stored, reasons, seconds):
    assert seconds_until_written(stored, reasons) == seconds


def test_noise_at_the_maximum_does_not_clear_it():
    assert seconds_until_written("MaxReplicas", ["Load"], is_near_maximum=True) is None
