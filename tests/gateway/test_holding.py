"""A gateway holds the requests for an autoscaled model until a replica serves."""

import asyncio
import json
from collections import Counter

import pytest

from earmark.api.route_table import Entry, ModelRoute, Rights, RouteTable
from earmark.gateway import listeners, load_stats
from earmark.gateway.fleet_routes import fleet_config
from earmark.gateway.load_stats import Series
from earmark.processes import background
from tests.driving import until
from tests.gateway.path import CHAT, refuses, running_path

pytestmark = pytest.mark.serving

BODY = '{"model": "team/chat"}'
WAITING = Series("team/chat", None)


async def route(path, *entries, **fields):
    """Load a route that holds, as the watcher would."""
    await path.route(*entries, **{"max_held": 500} | fields)
    await path.gateway.release_serving()


async def reading(path):
    return load_stats.reading_of(await path.gateway.metrics(load_stats.PREFIX))


async def holds(path, count, series=WAITING):
    await until(lambda: reading(path), lambda read: read.active.get(series, 0) == count)


async def send(path, body=BODY, url=CHAT, **options):
    async with path.session.post(url, data=body, **options) as response:
        return response.status, response.headers, await response.read()


def start(path, *args, **options):
    return asyncio.create_task(send(path, *args, **options))


@pytest.mark.parametrize("replicas", ["b", "bc"], ids=["one name", "a name for each backend"])
async def test_held_requests_of_every_kind_are_answered_under_the_name_that_is_served_later(path, replicas):
    table = {"aliases": {"gpt": "team/chat"}}
    await route(path, table=table)
    form = '--x\r\nContent-Disposition: form-data; name="model"\r\n\r\n{}\r\n--x--\r\n'
    as_form = {"headers": {"content-type": "multipart/form-data; boundary=x"}}
    held = [
        start(path, '{"model": "gpt", "n": 1}'),
        start(path, '{"a": 1, "model": "team/chat"}', "/anthropic/v1/messages"),
        start(path, '{"stream_options": {}, "model": "team/chat", "stream": true}'),
        start(path, form.format("team/chat"), "/v1/audio/transcriptions", **as_form),
    ]
    await holds(path, 4)
    await route(path, table=table, created=1)
    await route(path, path.entry(replicas), table=table)
    seen = [json.loads(body) for _, _, body in await asyncio.gather(*held)]
    names = [path.backend(request["engine"]).model for request in seen]
    assert [request["body"] for request in seen] == [
        f'{{"model": "{names[0]}", "n": 1}}',
        f'{{"a": 1, "model": "{names[1]}"}}',
        f'{{"stream_options": {{"include_usage":true}}, "model": "{names[2]}", "stream": true}}',
        form.format(names[3]),
    ]
    assert seen[1]["path"] == "/v1/messages"
    assert not [name for request in seen for name in request["headers"] if "earmark" in name]
    lines = await path.logged(4)
    assert [(line["service"], line["status"]) for line in lines] == [("team/chat", 200)] * 4
    await holds(path, 0)


async def test_a_replica_is_waited_for_until_it_passes_its_health_check(path):
    await path.serve()
    await route(path, path.entry("b"))
    held = [start(path) for _ in range(200)]
    await holds(path, 200)
    await path.serve(path.engines["b"].pod())
    await until(lambda: path.gateway.healthy({"chat": "team/chat"}), bool)
    await path.gateway.release_serving()
    assert Counter(status for status, _, _ in await asyncio.gather(*held)) == {200: 200}


async def test_an_ejected_replica_is_tried_for_as_long_as_it_has_a_pod(path):
    async def is_held():
        await path.gateway.release_serving()
        request = start(path)
        while not request.done() and not (await reading(path)).active.get(WAITING):
            await asyncio.sleep(0.02)
        return request.cancel()

    path.engines["b"].status = 500
    await route(path, path.entry("b"))
    await path.tally(5)
    await until(lambda: path.gateway.healthy({"chat": "team/chat"}), lambda healthy: not healthy)
    assert not await is_held()
    await path.serve()
    await until(is_held, bool)


async def test_no_request_fails_as_the_last_replica_comes_and_goes(path):
    statuses, may_end = Counter(), asyncio.Event()

    async def call():
        while not may_end.is_set():
            statuses[(await send(path))[0]] += 1

    async def slow_upload():
        yield BODY[:-1].encode()
        await may_end.wait()
        yield b"}"

    await route(path, path.entry("a"))
    callers = [asyncio.create_task(call()) for _ in range(4)]
    slow = start(path, slow_upload())
    for name in "bc":
        await route(path)
        await holds(path, 4)
        await route(path, path.entry(name))
        await holds(path, 0)
    await route(path)
    await holds(path, 4)
    may_end.set()
    await holds(path, 5)
    await route(path, path.entry("b"))
    await asyncio.gather(*callers)
    assert list(statuses) == [200]
    assert json.loads((await slow)[2])["body"] == '{"model": "team/served-by-bb"}'


async def test_a_refused_caller_is_not_held_and_a_held_one_is_charged_once(path):
    rights = {"alice": Rights(requests_per_minute=1), "bob": Rights(models=[["other/*"]])}
    table = {"callers": {"a": "alice", "b": "bob"}, "rights": rights}
    await route(path, table=table)
    assert [(await send(path, headers={"x-api-key": key}))[0] for key in "xb"] == [401, 403]
    assert await reading(path) == ({}, {}, {})
    held = start(path, headers={"x-api-key": "a", "x-earmark-released": "true"})
    await holds(path, 1)
    assert (await send(path, headers={"x-api-key": "a"}))[0] == 429
    await route(path, path.entry("a"), table=table)
    assert json.loads((await held)[2])["headers"]["x-modelplane-caller"] == "alice"


def error_of(reply):
    status, headers, body = reply
    return status, headers.get("retry-after"), json.loads(body)["error"]["code"]


async def test_past_the_timeout_the_caller_is_told_to_try_again(path):
    await route(path, request_timeout_ms=600)
    assert error_of(await send(path)) == (503, "10", "model_not_ready")
    assert (await reading(path)).refused == {"team/chat": 1}


async def test_past_the_cap_the_caller_is_told_to_try_again_until_another_hangs_up(path):
    await route(path, max_held=2)
    first, second = start(path, json.dumps({"model": "team/chat", "prompt": "x" * 2**22})), start(path)
    await holds(path, 2)
    assert error_of(await send(path)) == (503, "10", "too_many_held_requests")
    first.cancel()
    await holds(path, 1)
    third = start(path)
    await holds(path, 2)
    assert error_of(await send(path)) == (503, "10", "too_many_held_requests")
    await route(path, path.entry("a"))
    assert [status for status, _, _ in await asyncio.gather(second, third)] == [200, 200]
    assert len(path.engines["a"].seen) == 2
    await route(path, max_held=1)
    replies, held = await asyncio.wait([start(path), start(path)], return_when=asyncio.FIRST_COMPLETED)
    assert error_of(replies.pop().result()) == (503, "10", "too_many_held_requests")
    await holds(path, 1)
    held.pop().cancel()


async def test_large_bodies_leave_room_for_other_services_and_namespaces(tmp_path):
    async with running_path(tmp_path, memory_limit=2**28) as path:
        models = [ModelRoute(model=model, max_held=500) for model in ("team/chat", "team/code", "other/chat")]
        await path.gateway.load(fleet_config(RouteTable(models=models)))
        counts, requests = Counter(), []
        for route in models:
            series, body = Series(route.model, None), json.dumps({"model": route.model, "prompt": "x" * 2**22})
            while True:
                requests.append(start(path, body))
                while not requests[-1].done() and (await reading(path)).active.get(series, 0) <= counts[route.model]:
                    await asyncio.sleep(0.02)
                if requests[-1].done():
                    break
                counts[route.model] += 1
            assert error_of(requests[-1].result()) == (503, "10", "too_many_held_requests")
        assert counts == {"team/chat": 5, "team/code": 1, "other/chat": 3}
        for request in requests:
            request.cancel()


async def test_nothing_is_held_while_replicas_are_added_and_removed_or_autoscaling_is_turned_on(path):
    async def call():
        while True:
            assert (await send(path))[0] == 200

    async with background(call()):
        for names in ("a", "ab", "abc", "bc", "c"):
            await route(path, path.entry(names))
    assert WAITING not in (await reading(path)).totals


async def test_no_timeout_of_a_reply_runs_while_its_request_is_held(tmp_path, monkeypatch):
    monkeypatch.setitem(listeners._UPLOAD_TIMEOUTS, "stream_idle_timeout", "2s")
    monkeypatch.setitem(listeners._UPLOAD_TIMEOUTS, "request_timeout", "2s")
    async with running_path(tmp_path) as path:
        await route(path, idle_timeout_ms=2000)
        held = start(path, '{"model": "team/chat", "stream": true}')
        assert not (await asyncio.wait([held], timeout=2.5))[0]
        await route(path, path.entry("a"), idle_timeout_ms=2000)
        assert (await held)[0] == 200


async def test_a_stopping_gateway_goes_on_holding(path):
    await route(path)
    held = start(path)
    await holds(path, 1)
    draining = asyncio.create_task(path.gateway.drain(limit=600, quiet=0))
    await until(lambda: refuses(path.gateway_port), bool)
    polls = (await reading(path)).totals[WAITING]
    await until(lambda: reading(path), lambda read: read.totals[WAITING] > polls + 1)
    await route(path, path.entry("a"))
    assert (await held)[0] == 200
    await asyncio.wait_for(draining, 60)


@pytest.mark.parametrize(("replicas", "status"), [("a", 200), ("", 503)])
async def test_a_held_request_follows_a_service_that_is_no_longer_autoscaled(path, replicas, status):
    await route(path)
    held = start(path)
    await holds(path, 1)
    await route(path, *map(path.entry, replicas), max_held=0)
    assert (await held)[0] == status


async def test_only_the_api_that_no_outside_backend_speaks_is_held(path):
    outside = Entry(priority=1, backends=[path.engines["c"].outside()])
    await route(path, outside)
    held = start(path, url="/anthropic/v1/messages")
    assert await path.tally(1) == {"c": 1}
    await holds(path, 1)
    await route(path, path.entry("a"), outside)
    assert json.loads((await held)[2])["body"] == '{"model": "team/served-by-a"}'


async def test_requests_count_for_the_deployment_that_answers_even_when_it_has_left_the_routes(path):
    path.engines["a"].status = 429
    await path.route(path.entry("a"), path.entry("b", priority=1))
    path.engines["b"].may_answer.clear()
    requests = [start(path) for _ in range(3)]
    await holds(path, 3, Series("team/chat", "served-by-bb"))
    await path.route()
    assert (await send(path))[0] == 503
    read = await until(lambda: reading(path), lambda read: read.refused)
    assert {series.deployment: count for series, count in read.active.items()} == {"served-by-a": 0, "served-by-bb": 3}
    assert read.refused == {"team/chat": 1}
    requests.pop().cancel()
    await holds(path, 2, Series("team/chat", "served-by-bb"))
    path.engines["b"].may_answer.set()
    await holds(path, 0, Series("team/chat", "served-by-bb"))
