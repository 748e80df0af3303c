"""The planner and the forecast share indexes and compiled selectors from two threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from earmark.api.inference_class import Device
from earmark.api.kinds import InvalidError, parse
from earmark.api.node_pool import Requirement
from earmark.matching.devices import selects
from earmark.matching.label_index import LabelIndex
from tests import builders as b

IN_ZONE_A = [("zone", "In", ("a",))]


class HeldLabels(dict):
    """Labels that hold the first thread which reads them until it is released."""

    def __init__(self, **labels):
        super().__init__(labels)
        self.entered, self.released = threading.Event(), threading.Event()

    def get(self, key):
        if not self.entered.is_set():
            self.entered.set()
            self.released.wait()
        return super().get(key)


def test_an_index_that_another_thread_is_filling_gives_the_whole_answer():
    held = HeldLabels(zone="b")
    index = LabelIndex({0b001: {"zone": "a"}, 0b010: held, 0b100: {"zone": "a"}})
    with ThreadPoolExecutor(1) as pool:
        other_thread = pool.submit(index.by_value, "zone")
        held.entered.wait()
        meanwhile = index.meeting(IN_ZONE_A)
        held.released.set()
    assert meanwhile == index.meeting(IN_ZONE_A) == 0b101
    assert other_thread.result() == {"a": 0b101, "b": 0b010}


@pytest.fixture
def threads():
    """Four threads that the interpreter switches between as often as it can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


def test_threads_that_share_a_selector_get_their_own_answers(threads):
    # The runtime calls back into Python for each quantity, so a thread can be interrupted in mid-evaluation.
    selector = 'device.capacity["gpu.nvidia.com"].memory.compareTo(quantity("40Gi")) >= 0'
    sizes = [24, 80] * 200
    devices = [parse(Device, b.device(memory=f"{size}Gi")) for size in sizes]
    assert list(threads.map(lambda device: selects(selector, device), devices)) == [size >= 40 for size in sizes]


def test_threads_that_share_an_admission_rule_get_their_own_answers(threads):
    def is_admitted(number):
        try:
            return bool(parse(Requirement, {"key": f"key-{number}", "operator": "In", "values": ["a"] * (number % 2)}))
        except InvalidError:
            return False

    assert list(threads.map(is_admitted, range(400))) == [False, True] * 200
