"""A load history stays small, and its saved text is safe to read."""

import base64
import pickle
import random
import struct
import zlib
from datetime import timedelta

import pytest

from earmark.autoscaling.history import LoadHistory
from earmark.autoscaling.recent_load import Peaks
from tests import builders as b


def recorded(loads, seconds):
    history = LoadHistory()
    for index, load in enumerate(loads):
        history.record(b.NOW + timedelta(seconds=index * seconds), load)
    return history


def encoded(packed):
    return "1:" + base64.b64encode(zlib.compress(packed)).decode()


def test_the_saved_text_of_a_wild_fortnight_is_small_and_reads_back():
    chance = random.Random(1)
    history = recorded((load for _ in range(2016) for load in [2 ** chance.uniform(0, 20)] * 5), 120)
    assert 1000 < len(history.saved()) < 2000
    slot = int(b.NOW.timestamp() // 600) + 2016
    levels = history.daily.levels(slot - 576, slot)
    assert len(set(levels)) > 200
    assert LoadHistory(history.saved()).daily.levels(slot - 576, slot) == levels


def test_memory_is_bounded_while_the_load_only_falls():
    assert len(pickle.dumps(recorded(range(20_000, 0, -1), 1))) < 6000


def test_merged_peaks_are_never_too_low_and_little_too_old():
    peaks = Peaks()
    for time in range(10_000):
        peaks.add(10_000 - time, time + 1)
    for age in (5, 30, 300, 3000):
        assert age <= peaks.since(10_000 - age) <= age * 1.25 + 1


@pytest.mark.parametrize(
    "text",
    [
        "",
        "1:",
        "1:é",
        "not a history",
        "2" + encoded(struct.pack("<iee", 1, 2, 3))[1:],
        encoded(struct.pack("<iee", 1, 2, 3))[:-4],
        encoded(struct.pack("<iee", 1, 2, float("nan"))),
        encoded(struct.pack("<iee", 1, 2, -3)),
        encoded(b"12345"),
        encoded(bytes(100_000)),
    ],
    ids=lambda text: text[:20],
)
def test_spoilt_text_is_ignored(text):
    assert LoadHistory(text).saved() is None
