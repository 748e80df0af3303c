"""Callers' keys, backends' credentials, TLS on every hop, and where a team may aim the gateway."""

import asyncio
import json
import ssl
from datetime import timedelta

import aiohttp
import pytest

from earmark.api.origins import split_origin, why_forbidden
from earmark.api.route_table import Backend, Entry, ModelRoute, Outside, RouteTable
from earmark.certificates import parsed
from earmark.controllers.runtime.identities import renewed_authorities, renewed_identity
from earmark.gateway import resolver
from earmark.processes import LOOPBACK
from tests.gateway.path import AUTHORITIES, CHAT, NOW, PUBLIC, Engine, identity, public_pair, tls_context

pytestmark = pytest.mark.serving

KEYS = {"callers": {"secret-1": "alice"}}


def bearer(key):
    return {"headers": {"authorization": f"Bearer {key}"}}


async def test_a_key_names_its_caller_and_goes_no_further(path):
    await path.route(path.entry("a"), table=KEYS)
    for headers in ({"authorization": "Bearer secret-1"}, {"x-api-key": "secret-1"}):
        status, seen = await path.post(headers=headers | {"x-modelplane-caller": "boss"})
        assert (status, seen["headers"]["x-modelplane-caller"], "secret-1" in str(seen)) == (200, "alice", False)
    for options in ({}, bearer("wrong"), bearer("")):
        status, reply = await path.post(**options)
        assert (status, reply["error"]["type"]) == (401, "invalid_request_error")
    assert [(await path.session.get(each)).status for each in ("/v1/models", "/healthz")] == [401, 200]
    assert (await path.post(path="/healthz/../v1/chat/completions"))[0] == 401


async def test_with_no_key_or_no_certificate_nobody_gets_in(path):
    await path.route(path.entry("a"), table={"callers": {}})
    assert [(await path.post(**each))[0] for each in ({}, bearer("nobody"))] == [401, 401]
    await path.route(path.entry("a"), table={"certificates": []})
    assert (await path.post())[0] == 503


async def test_200_streams_outlive_a_route_change_a_key_rotation_and_new_certificates(path):
    await path.route(path.entry("a"), table=KEYS)
    opening = (
        path.session.post(f"{CHAT}?stream", data='{"model": "team/chat"}', **bearer("secret-1")) for _ in range(200)
    )
    streams = await asyncio.gather(*opening)
    path.identities = {role: identity(role) for role in path.identities}
    await path.serve(path.engines["b"].pod())
    await path.route(path.entry("b"), table={"callers": {"secret-2": "alice"}})
    assert [(await path.post(**bearer(each)))[0] for each in ("secret-1", "secret-2")] == [401, 200]
    await path.route(path.entry("b"), table={"certificates": [public_pair("localhost")]})
    path.engines["a"].may_finish.set()
    assert [await each.read() for each in streams] == [b"first\nlast\n"] * 200


async def test_each_attempt_has_its_own_model_path_and_credential(path):
    first, keyless, last = [await Engine(each).start(path.stack) for each in ("first", "keyless", "last")]
    first.status, keyless.status = 503, 429
    entries = [
        Entry(backends=[first.outside("one", key="first-%secret%", prefix="/api/")]),
        Entry(backends=[keyless.outside('t"wo')], priority=1),
    ]
    await path.route(*entries, table=KEYS)
    await path.post(path=f"{CHAT}?q", headers={"x-api-key": "secret-1", "x-earmark-backend-key": "forged"})
    await path.route(entries[0], path.entry("a", priority=1), table=KEYS)
    assert (await path.post(**bearer("secret-1")))[1]["headers"]["x-modelplane-caller"] == "alice"
    await path.route(entries[0], Entry(backends=[last.outside("three", key="last-secret")], priority=1), table=KEYS)
    await path.post(**bearer("secret-1"))

    def got(engine):
        return {
            (json.loads(e["body"])["model"], e["path"].partition("?")[0], e["headers"].get("authorization"))
            for e in engine.seen
        }

    assert got(first) == {("one", "/api/chat/completions", "Bearer first-%secret%")}
    assert got(keyless) == {('t"wo', CHAT, None)}
    assert got(last) == {("three", CHAT, "Bearer last-secret")}
    assert got(path.engines["a"]) == {("team/served-by-a", CHAT, None)}
    assert {each["headers"]["host"] for each in last.seen} == {f"localhost:{last.port}"}
    assert not any(word in str(first.seen + keyless.seen + last.seen) for word in ("alice", "secret-1", "x-earmark"))
    assert {each["caller"] for each in await path.logged(3)} == {"alice"}
    for probe in ("/metrics", "/config_dump", "/metrics/../config_dump"):
        assert "-secret" not in await path.metrics(probe)


async def test_anthropic_requests_go_to_the_backends_that_speak_it(path):
    claude, messages = await Engine("claude").start(path.stack), "/anthropic/v1/messages"
    outside = Entry(backends=[claude.outside("claude", api_schema="Anthropic", key="sk-ant")])
    await path.route(outside)
    _, seen = await path.post(path=messages)
    assert (seen["path"], seen["headers"]["x-api-key"], "authorization" in seen["headers"]) == (
        "/v1/messages",
        "sk-ant",
        False,
    )
    status, reply = await path.post()
    assert (status, "speaks the OpenAI API" in reply["error"]["message"]) == (400, True)
    await path.route(outside, path.entry("a"))
    assert await path.tally(20) == {"a": 20}
    await path.route(path.entry("a"))
    assert (await path.post(path=messages))[1]["path"] == "/v1/messages"


@pytest.mark.parametrize(("name", "status"), [("localhost", 200), ("elsewhere.example", 503)])
async def test_an_outside_backend_must_prove_its_name(path, name, status):
    secure = await Engine("secure").start(
        path.stack, tls_context(ssl.PROTOCOL_TLS_SERVER, path.folder, public_pair(name))
    )
    await path.route(Entry(backends=[secure.outside(tls=True, key="k")]))
    assert ((await path.post())[0], bool(secure.seen)) == (status, status == 200)


async def test_callers_get_the_certificate_of_the_name_they_ask_for(path):
    await path.route(path.entry("a"), table={"certificates": [public_pair("one.example"), public_pair("two.example")]})
    trusting, url = (
        tls_context(ssl.PROTOCOL_TLS_CLIENT, path.folder, trusted=PUBLIC[0]),
        f"https://{LOOPBACK}:{path.gateway_port}",
    )
    for name in ("one.example", "two.example"):
        async with aiohttp.ClientSession() as session:
            response = await session.post(url + CHAT, data='{"model": "team/chat"}', ssl=trusting, server_hostname=name)
            assert response.status == 200
    async with aiohttp.ClientSession(url.replace("https", "http")) as plain:
        response = await plain.post(CHAT, allow_redirects=False)
        assert (response.status, response.headers["location"]) == (301, url + CHAT)
        assert (await plain.get("/healthz")).status == 200


async def test_an_edge_refuses_everyone_but_a_gateway_of_its_fleet(path):
    async def call(scheme, presenting=None):
        context = tls_context(ssl.PROTOCOL_TLS_CLIENT, path.folder, presenting, AUTHORITIES[0][0])
        options = {"ssl": context, "server_hostname": "edge.earmark.internal"} if scheme == "https" else {}
        async with aiohttp.ClientSession(headers={"host": "a.team.replica"}) as session:
            try:
                return (await session.post(f"{scheme}://{LOOPBACK}:{path.edge_port}{CHAT}", **options)).status
            except (aiohttp.ClientError, OSError):
                return "refused"

    foreign = renewed_authorities([], NOW + timedelta(seconds=1))
    strangers = [None, identity("edge"), identity("gateway", foreign)]
    assert [await call("http"), *[await call("https", each) for each in strangers]] == [403, *["refused"] * 3]
    assert (await call("https", identity("gateway")), len(path.engines["a"].seen)) == (200, 1)
    path.identities["edge"] = identity("edge", foreign).model_copy(update={"authorities": AUTHORITIES[0][0]})
    await path.serve(path.engines["a"].pod())
    await path.route(path.entry("a", weight=2))
    assert (await path.post())[0] == 503, "nor does a gateway trust another fleet's edge"


def test_certificates_are_renewed_and_a_new_authority_is_trusted_before_it_signs():
    authorities, current, issuers = AUTHORITIES, None, set()
    for now in (NOW + timedelta(days=day) for day in range(0, 4000, 3)):
        authorities, before = renewed_authorities(authorities, now), current
        current = renewed_identity("edge", current, authorities, now)
        certificate = parsed(current.certificate)
        assert certificate.not_valid_after_utc - now >= timedelta(days=60)
        (signer,) = (each for each, _ in authorities if parsed(each).subject == certificate.issuer)
        assert before is None or signer in before.authorities
        issuers.add(signer)
    assert (len(issuers), len(authorities)) == (2, 1)


@pytest.mark.parametrize(
    "origin",
    [
        "http://169.254.169.254",
        "http://[fe80::1]",
        "http://[fd00:ec2::254]",
        "http://[::ffff:169.254.169.254]",
        "http://2852039166",
        "http://0xa9.0xfe.0xa9.0xfe",
        "http://169.254.43518",
        "http://METADATA.google.internal",
        "http://127.0.0.1:9901",
        "http://localhost:9090",
        "http://[::1]",
        "http://0.0.0.0",
        "https://10.0.0.7:8443",
        "http://earmark-edge.modelplane-system.svc.cluster.local",
    ],
)
def test_where_an_endpoint_may_not_point(origin):
    assert why_forbidden(*split_origin(origin)[1:], [("10.0.0.7", 80)], allows_loopback=False)


def test_where_an_endpoint_may_point():
    for origin in ("https://api.example.com", "http://10.0.0.8:8000", "http://vllm.team.svc"):
        assert why_forbidden(*split_origin(origin)[1:], [("10.0.0.7", 80)], allows_loopback=False) is None
    on_loopback = [why_forbidden("localhost", port, [(LOOPBACK, 1)], allows_loopback=True) for port in (1, 2)]
    assert on_loopback == ["an edge or a gateway of this fleet", None]


async def test_a_name_that_resolves_to_a_forbidden_address_gets_none(monkeypatch):
    answers = {"evil.example": ["169.254.169.254", "::1"], "mixed.example": ["fe80::1%eth0", "192.0.2.1"]}
    monkeypatch.setattr(resolver, "_look_up", lambda host: asyncio.sleep(0, answers[host]))
    backends = [Backend(name="e", host=each, port=80, model="m", outside=Outside()) for each in answers]
    table = RouteTable(models=[ModelRoute(model="team/chat", entries=[Entry(backends=backends)])])
    assert await resolver.Resolver().addresses(table) == {"evil.example": [], "mixed.example": ["192.0.2.1"]}
