import asyncio

import uvloop

from earmark.errors import EarmarkError
from earmark.kube.queue import WorkQueue
from earmark.processes import background


async def test_a_name_is_handled_by_one_worker_and_again_if_it_changed_meanwhile():
    queue, calls, done = WorkQueue("test"), [], asyncio.Event()

    async def handle(key):
        calls.append("start")
        if len(calls) == 1:
            queue.add(key)
            queue.add(key)
        await asyncio.sleep(0.01)
        calls.append("end")
        if len(calls) == 4:
            done.set()

    queue.add("a")
    queue.add("a")
    async with background(queue.run(handle)):
        await done.wait()
        await asyncio.sleep(0.05)
    assert calls == ["start", "end", "start", "end"]


async def test_failures_back_off_up_to_a_limit_and_stop_no_other_name(monkeypatch):
    queue, delays, handled, done = WorkQueue("test", first_retry=1, longest_retry=5), [], [], asyncio.Event()
    monkeypatch.setattr(queue, "add_after", lambda key, seconds: (delays.append(seconds), queue.add(key)))

    async def handle(key):
        if key == "bad" and len(delays) < 5:
            raise EarmarkError("no")
        handled.append(key)
        if len(handled) == 2:
            done.set()

    queue.add("bad")
    queue.add("good")
    async with background(queue.run(handle, workers=1)):
        await done.wait()
    assert (delays, handled) == ([1, 2, 4, 5, 5], ["good", "bad"])


def test_no_delay_wins_over_a_long_one_on_the_controller_s_event_loop():
    async def run():
        queue = WorkQueue("test")
        for seconds in (60, 0, 60):
            queue.add_after("a", seconds)
        await asyncio.sleep(0)
        return queue.depth

    assert uvloop.run(run()) == 1
