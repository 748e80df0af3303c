"""The search for savings gives way to changes, and still finds its moves. No test here depends on speed."""

import asyncio
import gc
import math
from types import SimpleNamespace

import pytest

from earmark.api import labels
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.controllers.planning import plans
from earmark.controllers.planning.plans import Planning
from earmark.controllers.planning.search_schedule import SearchSchedule
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.settings import Settings
from earmark.planner.state.node import Node
from tests import builders as b
from tests.driving import threads_ended

UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


@pytest.fixture
def searches(monkeypatch):
    """Whether each plan that was begun searched."""
    begun, plan = [], plans.plan

    def noting(*arguments, save, **options):
        begun.append(save)
        return plan(*arguments, save=save, **options)

    monkeypatch.setattr(plans, "plan", noting)
    return begun


async def start(world, *documents):
    """Run three replicas on rented nodes until they have settled, and search once."""
    await world.start(b.machine(), b.cluster("east", b.reserved_first()), b.deployment(replicas=3), documents)
    await world.restart(Settings(budget=1))
    for _ in range(4):
        world.clock.advance(minutes=3)
        await world.plan()


async def buy_a_reservation(world, **wait):
    await world.apply(b.reservation(count=3))
    world.clock.advance(**wait)


def during_each_trial(world, monkeypatch, action):
    loop, simulate = asyncio.get_running_loop(), Simulator.simulate

    def simulate_and_act(*arguments, **options):
        trial = simulate(*arguments, **options)
        asyncio.run_coroutine_threadsafe(action(), loop).result()
        return trial

    monkeypatch.setattr(Simulator, "simulate", simulate_and_act)


def moves(world):
    return sum(labels.REPLACES in replica.metadata.annotations for replica in world.store.all(ModelReplica))


@pytest.mark.parametrize("change", [b.deployment("new"), b.pod() | {"status": UNSCHEDULABLE}], ids=["model", "pod"])
async def test_a_change_ends_a_search_and_is_planned_before_the_next(world, monkeypatch, searches, change):
    async def make_the_change():
        await world.apply(change)
        await world.sync()
        world.clock.advance(seconds=1)

    await start(world)
    await buy_a_reservation(world, seconds=15)
    during_each_trial(world, monkeypatch, make_the_change)
    searches.clear()
    before = world.context.latest_plan.value
    assert await world.plan() is before
    assert await world.reconcile(Planning) == 0, "the search starts again at once"
    assert moves(world) == 0
    await world.plan()
    assert (searches, moves(world) > 0) == ([True, False, True], True)


async def test_a_search_that_gives_way_leaves_no_nodes_for_the_garbage_collector(world, monkeypatch):
    async def make_a_change():
        await world.apply(b.deployment("new"))
        await world.sync()

    def live_nodes():
        return sum(type(found) is Node for found in gc.get_objects())

    await start(world)
    await buy_a_reservation(world, seconds=15)
    during_each_trial(world, monkeypatch, make_a_change)
    gc.collect()
    gc.disable()
    try:
        before = live_nodes()
        await world.plan()
        await threads_ended()
        assert (moves(world), live_nodes()) == (0, before)
    finally:
        gc.enable()


async def test_under_a_steady_stream_of_changes_a_search_stops_early_and_keeps_its_moves(world, monkeypatch):
    async def take_a_second():
        world.clock.advance(seconds=1)

    await start(world)
    await buy_a_reservation(world)
    during_each_trial(world, monkeypatch, take_a_second)
    found = []
    for minute in range(3):
        world.clock.advance(minutes=1)
        await world.apply(b.deployment(f"new-{minute}", replicas=0))
        await world.plan()
        found.append(moves(world))
    assert found == [0, 0, 1]


async def test_a_search_that_is_too_slow_to_find_anything_gets_longer_each_time(world, monkeypatch):
    count_under_way = Simulator.count_under_way

    def slowly(simulator):
        world.clock.advance(seconds=0.4)
        count_under_way(simulator)

    await start(world)
    await buy_a_reservation(world)
    monkeypatch.setattr(Simulator, "count_under_way", slowly)
    found = []
    for attempt in range(4):
        world.clock.advance(minutes=3)
        await world.apply(b.deployment(f"new-{attempt}", replicas=0))
        await world.plan()
        found.append(moves(world))
    assert (found[0], found[-1]) == (0, 3)


async def test_one_plan_starts_a_bounded_number_of_moves_and_the_next_soon_follows(world, monkeypatch):
    monkeypatch.setattr(plans, "MOST_MOVES", 2)
    await start(world)
    await buy_a_reservation(world, seconds=15)
    assert (await world.reconcile(Planning), moves(world)) == (3, 2)


async def count_searches(world, searches, minutes):
    searches.clear()
    end = world.clock.monotonic() + 60 * minutes
    while world.clock.monotonic() < end:
        world.clock.advance(seconds=await world.reconcile(Planning))
    return sum(searches)


async def test_at_rest_a_search_is_repeated_every_few_minutes_until_something_changes(world, searches):
    await start(world)
    assert await count_searches(world, searches, minutes=9) == 3
    assert len(searches) == 36, "plans without a search go on"
    await world.apply(b.machine("other"))
    assert await count_searches(world, searches, minutes=4) == 16, "work may settle at any of these times"


async def test_near_a_drain_window_a_search_runs_every_minute_whatever_else_happens(world, searches):
    world.sold["reservations"] = [b.purchase(count=3, type="CapacityBlock")]
    await start(world, b.reservation(count=3, block=True, endTime=world.clock.stamp(hours=3)))
    assert await count_searches(world, searches, minutes=5) >= 5
    searches.clear()
    for number in range(6):
        world.clock.advance(seconds=30)
        await world.apply(b.deployment(f"new-{number}", replicas=0))
        await world.plan()
    assert sum(searches) == 3


@pytest.mark.parametrize(("replicas", "due_at"), [(999, -math.inf), (1000, 105)])
def test_in_a_large_fleet_no_search_begins_until_changes_have_paused(replicas, due_at):
    schedule = SearchSchedule(Settings())
    schedule.observe("inputs", 0)
    schedule.changed(SimpleNamespace(snapshot=SimpleNamespace(replicas=range(replicas))), 100)
    assert (schedule.due_at, schedule.is_overdue(180)) == (due_at, True)


async def test_counts_that_keep_rising_neither_starve_the_search_nor_keep_the_others_paused(world, monkeypatch):
    paused, plan = [], plans.plan

    def plan_for_a_second(*arguments, **options):
        paused.append(not world.context.may_work.is_set())
        result = plan(*arguments, **options)
        world.clock.advance(seconds=1)
        return result

    async def rise(replicas):
        await world.set_status(ModelDeployment, ("team", "rising"), {"autoscaling": {"replicas": replicas}})
        await world.plan()

    await start(world, b.autoscaled("rising", needs=0, gpus=64))
    await buy_a_reservation(world, seconds=1)
    monkeypatch.setattr(plans, "plan", plan_for_a_second)
    monkeypatch.setattr(plans, "_LONGEST_PAUSE_SECONDS", 100)
    for replicas in range(1, 7):
        await rise(replicas)
    assert (paused, moves(world)) == ([True, False, False, False, False, True], 0)
    world.clock.advance(minutes=3)
    await rise(7)
    assert moves(world) == 3
