"""What the drivers rely on from their cache."""

import asyncio
import itertools

import pytest

from earmark.clouds.recent import Recent


def counting():
    numbers = itertools.count(1)

    async def ask():
        await asyncio.sleep(0)
        return next(numbers)

    return ask


async def test_an_answer_is_kept_by_key_and_by_cache():
    first, second, ask = Recent(3600), Recent(3600), counting()
    questions = [(first, "a"), (first, "a"), (first, "b"), (second, "a")]
    assert [await cache.get(key, ask) for cache, key in questions] == [1, 1, 2, 3]


async def test_with_no_time_to_keep_it_only_concurrent_callers_share_an_answer():
    cache, ask = Recent(0), counting()
    assert await asyncio.gather(cache.get("a", ask), cache.get("a", ask)) == [1, 1]
    assert [await cache.get("a", ask), await cache.get("a", ask)] == [2, 3]


async def test_a_failure_is_not_kept():
    async def fail():
        raise TimeoutError

    cache = Recent(3600)
    with pytest.raises(TimeoutError):
        await cache.get("a", fail)
    assert await cache.get("a", counting()) == 1


async def test_a_caller_that_gives_up_does_not_cancel_the_call_for_another():
    cache, answered = Recent(3600), asyncio.Event()
    impatient, patient = (asyncio.create_task(cache.get("a", answered.wait)) for _ in range(2))
    await asyncio.sleep(0)
    impatient.cancel()
    await asyncio.sleep(0)
    answered.set()
    assert await patient is True
