"""The demo's load, on a model whose replicas follow the callers at once."""

import asyncio

import pytest

from earmark.cli import demo_load
from earmark.cli.demo_load import DemoLoad
from earmark.errors import EarmarkError


class Model:
    """Answers every request but the one that it is told to fail, and has a replica for every two callers."""

    def __init__(self, monkeypatch, failing=None):
        self.requests, self.in_flight, self.failing = 0, 0, failing
        monkeypatch.setattr(demo_load, "_POLL_SECONDS", 0)
        monkeypatch.setattr(DemoLoad, "_read_model", lambda _: self.row())

    async def ask(self):
        self.requests += 1
        if self.requests == self.failing:
            raise EarmarkError("the gateway answered 503")
        self.in_flight += 1
        try:
            await asyncio.sleep(0.001)
        finally:
            self.in_flight -= 1
        return "Paris"

    def row(self):
        replicas = (self.in_flight + 1) // 2
        return dict.fromkeys(("desired", "placed", "ready"), replicas) | {"capacityTypes": {}}


async def test_a_failed_request_is_counted_and_fails_the_demo(monkeypatch, capsys):
    model = Model(monkeypatch, failing=2)
    with pytest.raises(EarmarkError, match="answered 503"):
        await DemoLoad("demo/model", model.ask).run()
    assert f"Of {model.requests} requests, 1 failed." in capsys.readouterr().out


async def test_an_interrupt_leaves_no_caller(monkeypatch):
    model, before = Model(monkeypatch), asyncio.all_tasks()
    running = asyncio.create_task(DemoLoad("demo/model", model.ask).run())
    while model.in_flight < 3:
        await asyncio.sleep(0)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert (model.in_flight, asyncio.all_tasks()) == (0, before)
