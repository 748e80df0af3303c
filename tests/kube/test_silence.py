"""A proxy or load balancer can swallow a watch without closing it."""

import asyncio
import contextlib
import gc
import json

import aiohttp
import pytest
from aiohttp import web

from earmark import http_server, processes
from earmark.kube import apis
from earmark.kube.client import Client
from earmark.kube.errors import UnreachableError
from earmark.kube.informer import Informer
from earmark.kube.kubeconfig import Kubeconfig

NOTE = {"metadata": {"namespace": "default", "name": "note", "resourceVersion": "2"}}


@pytest.mark.parametrize(
    ("is_answered", "limit", "lists"),
    [
        (False, {"_REQUEST_TIMEOUT": aiohttp.ClientTimeout(total=2)}, 2),
        (True, {"_WATCH_TIMEOUT": aiohttp.ClientTimeout(sock_read=2)}, 1),
    ],
    ids=["unanswered", "silent"],
)
async def test_an_informer_gets_past_a_swallowed_watch(monkeypatch, is_answered, limit, lists):
    for name, value in limit.items():
        monkeypatch.setattr(f"earmark.kube.client.{name}", value)
    asked, seen = [], asyncio.Event()

    async def answer(request):
        asked.append("watch" if "watch" in request.query else "version" if request.query["limit"] == "1" else "list")
        if asked[-1] != "watch":
            return web.json_response({"items": [], "metadata": {"resourceVersion": "1"}})
        stream, is_first = web.StreamResponse(), asked.count("watch") == 1
        if is_answered or not is_first:
            await stream.prepare(request)
        if not is_first:
            await stream.write(json.dumps({"type": "ADDED", "object": NOTE}).encode() + b"\n")
        await seen.wait()
        return stream

    app, port = web.Application(), processes.free_port()
    app.router.add_get("/{path:.*}", answer)
    config = Kubeconfig(f"http://{processes.LOOPBACK}:{port}")
    async with http_server.listening(app, (processes.LOOPBACK, port)), Client(config) as client:
        informer = Informer(client, apis.CONFIG_MAPS)
        informer.on_object(lambda _: seen.set())
        async with processes.background(informer.run()):
            await asyncio.wait_for(seen.wait(), 60)
    assert (list(informer.objects), asked.count("list")) == ([("default", "note")], lists)


async def test_a_connection_that_fails_is_freed_without_the_garbage_collector():
    def live_errors():
        return sum(type(found) is aiohttp.ClientConnectorError for found in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = live_errors()
        async with Client(Kubeconfig(f"http://{processes.LOOPBACK}:{processes.free_port()}")) as client:
            with contextlib.suppress(UnreachableError):
                await client.ping()
        assert live_errors() == before
    finally:
        gc.enable()
