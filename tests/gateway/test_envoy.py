"""A real Envoy as gateway, a real Envoy as edge, and engines that echo what reached them."""

import asyncio
import contextlib
import json
from collections import Counter

import aiohttp
import pytest
from aiohttp import web

from earmark.api import labels
from earmark.api.route_table import Backend, Entry, ModelRoute, RouteTable
from earmark.gateway.edge_routes import edge_config
from earmark.gateway.envoy import running_envoy
from earmark.gateway.fleet_routes import fleet_config
from earmark.processes import free_port

CHAT = "/v1/chat/completions"


class Engine:
    def __init__(self, name):
        self.name, self.port, self.status = name, free_port(), 200
        self.may_finish = asyncio.Event()

    async def handle(self, request):
        if "stream" not in request.query:
            seen = {"engine": self.name, "path": request.path_qs, "body": await request.text()}
            return web.json_response(seen | {"headers": list(map(str.lower, request.headers))}, status=self.status)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"first\n")
        await self.may_finish.wait()
        await response.write(b"last\n")
        return response

    def pod(self, namespace=None):
        marks = {labels.NAMESPACE: "team", labels.SERVING: self.name}
        return {
            "metadata": {
                "namespace": namespace or labels.workload_namespace("team"),
                "labels": marks,
                "annotations": {labels.PORT: str(self.port)},
            },
            "status": {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]},
        }


class Path:
    def __init__(self):
        self.engines = {name: Engine(name) for name in "abc"}
        self.gateway_port, self.edge_port = free_port(), free_port()

    def backend(self, name, host="127.0.0.1"):
        return Backend(
            host=host, port=self.edge_port, prefix=f"/team/{name}/v1", model=f"team/served-by-{name * (ord(name) - 96)}"
        )

    def entry(self, names, **fields):
        return Entry(backends=[self.backend(each) for each in names], **fields)

    async def route(self, *entries, **fields):
        await self.gateway.load(
            fleet_config(RouteTable(models=[ModelRoute(model="team/chat", entries=list(entries), **fields)]))
        )

    async def post(self, body='{"model": "team/chat"}', path=CHAT, **options):
        async with self.session.post(path, data=body, **options) as response:
            return response.status, await response.json()

    async def tally(self, count):
        return Counter([(await self.post())[1].get("engine") for _ in range(count)])


@pytest.fixture
async def path():
    path = Path()
    async with contextlib.AsyncExitStack() as stack:
        for engine in path.engines.values():
            app = web.Application(client_max_size=2**26)
            app.router.add_route("*", "/{any:.*}", engine.handle)
            await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", engine.port).start()
        pods = edge_config(each.pod() for each in path.engines.values())
        path.edge = await stack.enter_async_context(running_envoy("edge", "127.0.0.1", path.edge_port, pods, 1))
        empty = fleet_config(RouteTable())
        path.gateway = await stack.enter_async_context(
            running_envoy("gateway", "127.0.0.1", path.gateway_port, empty, 1)
        )
        path.session = await stack.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{path.gateway_port}"))
        await path.route(path.entry("a"))
        yield path


async def test_only_the_top_level_model_changes(path):
    bodies = [
        '{"model":MODEL}',
        ' {\n"z": 9007199254740993, "model" :\t MODEL , "a": 1000000, "text": "é \U0001f600"}\n',
        '{"messages": [{"model": "team/decoy"}, "model"], "tools": {"model": 1}, "model": MODEL}',
        '{"a": "\\"model\\": \\"team/decoy\\" }] \\\\", "b": "model", "model": MODEL}',
        '{"mod\\u0065l": MODEL}',
        '{"prompt": "' + "x" * 3_000_000 + '", "model": MODEL}',
    ]
    for body in bodies:
        for spelling in ('"team/chat"', '"team\\/chat"'):
            status, seen = await path.post(body.replace("MODEL", spelling).encode(), f"{CHAT}?a=b")
            assert (status, seen["path"], seen["body"]) == (
                200,
                f"{CHAT}?a=b",
                body.replace("MODEL", '"team/served-by-a"'),
            )


async def test_errors_have_openais_shape(path):
    cases = {
        "": (400, None),
        "not json": (400, None),
        '["model"]': (400, None),
        '{"model": "team/chat"': (400, None),
        '{"model": "team/chat"} {}': (400, None),
        '{"messages": []}': (400, None),
        '{"model": 7}': (400, None),
        '{"model": "team/chat", "model": "team/other"}': (400, None),
        '{"model": "team/absent"}': (404, "model_not_found"),
        '{"model": "a\\r\\nx-evil: \\"1"}': (404, "model_not_found"),
    }
    for body, expected in cases.items():
        status, reply = await path.post(body)
        assert (status, reply["error"]["code"]) == expected, body
        assert reply["error"]["type"] == "invalid_request_error"
        assert reply["error"]["message"]
    await path.route()
    status, reply = await path.post()
    assert (status, reply["error"]["message"]) == (503, "No replica of team/chat is serving.")


async def test_a_body_past_the_limit_is_refused(path):
    async def chunks():
        for _ in range(51):
            yield b" " * 2**20

    status, reply = await path.post(chunks())
    assert (status, reply["error"]["type"]) == (413, "invalid_request_error")


async def test_models_are_listed(path):
    card = {"id": "team/chat", "object": "model", "created": 0, "owned_by": "team"}
    assert await (await path.session.get("/v1/models")).json() == {"object": "list", "data": [card]}
    assert await (await path.session.get("/v1/models/team%2Fchat")).json() == card
    assert (await path.session.get("/v1/models/team/absent")).status == 404


async def test_a_caller_cannot_steer_or_leak(path):
    forged = {"authorization": "Bearer mine", "x-earmark-backend-prefix": "/team/b/v1", "x-earmark-model": "team/other"}
    _, seen = await path.post(headers=forged)
    assert seen["engine"] == "a"
    assert not [each for each in seen["headers"] if each == "authorization" or each.startswith("x-earmark")]
    assert (await path.session.get("/v1/x", headers={"x-earmark-model": "team/chat"})).status == 404
    for escape in ("/v1/../../b/v1/x", "/v1/%2e%2e/%2e%2e/b/v1/x", "/v1/..%2f..%2fb/v1/x", "/v1/..\\..\\b/v1/x"):
        reader, writer = await asyncio.open_connection("127.0.0.1", path.gateway_port)
        body = '{"model": "team/chat"}'
        head = f"POST {escape} HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        assert b" 404 " in (await reader.readline()), escape
        writer.close()


async def test_replicas_behind_one_edge_share_the_traffic(path):
    await path.route(path.entry("abc"))
    assert set(await path.tally(60)) == {"a", "b", "c"}


async def test_weights_split_the_traffic(path):
    await path.route(path.entry("a", weight=8), path.entry("bc", weight=2))
    assert 70 <= (await path.tally(100))["a"] <= 90


@pytest.mark.parametrize("status", [429, 503])
async def test_failover_rewrites_the_request_for_each_attempt(path, status):
    await path.route(path.entry("a"), path.entry("c", priority=5))
    assert await path.tally(10) == {"a": 10}
    path.engines["a"].status = status
    answers = await asyncio.gather(*(path.post('{"model": "team/chat", "n": 1}') for _ in range(30)))
    assert {(code, seen["body"]) for code, seen in answers} == {(200, '{"model": "team/served-by-ccc", "n": 1}')}


async def test_a_replica_that_the_edge_has_dropped_costs_no_request(path):
    await path.route(path.entry("ab"))
    await path.edge.load(edge_config([path.engines["b"].pod()]))
    assert await path.tally(40) == {"b": 40}


async def test_an_edge_can_have_a_dns_name(path):
    await path.route(Entry(backends=[path.backend(each, "localhost") for each in "ab"]))
    assert set(await path.tally(40)) == {"a", "b"}


async def test_a_stream_flows_at_once_and_outlives_its_route(path):
    async with path.session.post(f"{CHAT}?stream", data=json.dumps({"model": "team/chat"})) as response:
        assert await response.content.readline() == b"first\n"
        await path.route(path.entry("b"))
        await path.edge.load(edge_config([path.engines["b"].pod()]))
        assert await path.tally(3) == {"b": 3}
        path.engines["a"].may_finish.set()
        assert await response.content.read() == b"last\n"


def test_a_pod_in_another_namespace_gets_no_route():
    assert edge_config([Engine("a").pod(), Engine("b").pod("default")]).served == ["team/a"]
