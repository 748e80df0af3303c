"""The client and informer against a real API server."""

import asyncio
import base64
import contextlib
import dataclasses
import json
import sys

import pytest
import yaml

from earmark.kube import apis, kubeconfig
from earmark.kube.client import Client
from earmark.kube.errors import ApiError, KubeconfigError, UnreachableError
from earmark.kube.informer import Informer
from earmark.processes import background, free_port

pytestmark = pytest.mark.fleet


@pytest.fixture
def config(fleet):
    return kubeconfig.load(fleet.home / "fleet/kubeconfig")


@pytest.fixture
async def client(config):
    async with Client(config) as client:
        yield client


def note(name, text="", test=""):
    document = apis.CONFIG_MAPS.new(("default", name), data={"text": text})
    document["metadata"]["labels"] = {"test": test}
    return document


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.05)


class Cable:
    """A TCP relay that can be unplugged."""

    def __init__(self, target):
        self.target, self.port, self.plugged, self._ends = target, free_port(), True, []

    async def relay(self, reader, writer):
        async def copy(source, sink):
            with contextlib.suppress(OSError), contextlib.closing(sink):
                while data := await source.read(65536):
                    sink.write(data)

        if not self.plugged:
            return writer.close()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
        self._ends += [writer, far_writer]
        return await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    def unplug(self):
        self.plugged = False
        for end in self._ends:
            end.transport.abort()


async def test_an_informer_that_lost_contact_reports_what_it_missed(client, config):
    for name in ("kept", "changed", "deleted"):
        await client.apply(note(name, test="relist"))
    cable = Cable(int(config.server.rpartition(":")[2]))
    server = await asyncio.start_server(cable.relay, "127.0.0.1", cable.port)
    async with Client(dataclasses.replace(config, server=f"https://127.0.0.1:{cable.port}")) as distant:
        informer, events = Informer(distant, apis.CONFIG_MAPS, labelSelector="test=relist"), []
        async with background(informer.run()):
            await informer.synced.wait()
            informer.on_change(lambda old, new: events.append(((old or new)["metadata"]["name"], bool(old), bool(new))))
            cable.unplug()
            await until(lambda: not informer.synced.is_set())
            assert len(informer.objects) == 3
            await client.delete(apis.CONFIG_MAPS, ("default", "deleted"))
            await client.apply(note("changed", "new", test="relist"))
            await client.apply(note("added", test="relist"))
            cable.plugged = True
            await informer.synced.wait()
    server.close()
    assert sorted(events) == [("added", False, True), ("changed", True, True), ("deleted", True, False)]


async def test_a_watch_carries_any_text(client):
    informer, text = (
        Informer(client, apis.CONFIG_MAPS, labelSelector="test=text"),
        "a\u0085b\u2028c\x7f\x9f\U0001f600\n" + "x" * 500_000,
    )
    async with background(informer.run()):
        await informer.synced.wait()
        await client.apply(note("odd", text, test="text"))
        await until(lambda: informer.objects)
    assert informer.objects["default", "odd"]["data"]["text"] == text


async def test_applying_twice_changes_nothing_and_an_unknown_field_is_final(client):
    first, second = await client.apply(note("twice")), await client.apply(note("twice"))
    assert first["metadata"]["resourceVersion"] == second["metadata"]["resourceVersion"]
    with pytest.raises(ApiError) as refusal:
        await client.apply(note("twice") | {"dta": {}})
    assert refusal.value.is_invalid


def with_user(config, user):
    document = yaml.safe_load(kubeconfig.kubeconfig_text({"test": config}))
    document["users"][0]["user"] = user
    return Client(kubeconfig.parse(json.dumps(document).encode()))


async def who(client):
    review = await client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    return review["status"]["userInfo"]["username"]


@pytest.fixture
async def token(client):
    await client.apply(apis.SERVICE_ACCOUNTS.new(("default", "robot")))
    return (await client.request("POST", apis.SERVICE_ACCOUNTS.path("default", "robot", "token"), {}))["status"][
        "token"
    ]


async def test_a_token(config, token):
    async with with_user(config, {"token": token}) as client:
        assert await who(client) == "system:serviceaccount:default:robot"


def plugin(script, *args):
    return {
        "exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": sys.executable,
            "args": ["-c", script, *args],
        }
    }


async def test_an_exec_plugin_is_asked_again_when_its_token_is_refused(config, token, tmp_path):
    (tmp_path / "tokens").write_text(f"expired {token}")
    script = (
        "import json, pathlib, sys; path = pathlib.Path(sys.argv[1]); first, _, rest = path.read_text().partition(' ');"
        "path.write_text(rest); print(json.dumps({'status': {'token': first}}))"
    )
    async with with_user(config, plugin(script, str(tmp_path / "tokens"))) as client:
        assert [await who(client), await who(client)] == ["system:serviceaccount:default:robot"] * 2


async def test_an_exec_plugin_can_give_a_certificate(config):
    status = {"clientCertificateData": config.certificate.decode(), "clientKeyData": config.key.decode()}
    async with with_user(config, plugin("import sys; print(sys.argv[1])", json.dumps({"status": status}))) as client:
        assert await who(client) == "admin"


async def test_failures_never_quote_a_credential(config):
    async with with_user(config, plugin("print('hunter2'); raise SystemExit(3)")) as client:
        with pytest.raises(KubeconfigError, match=r"exited with status 3$"):
            await client.ping()
    async with Client(
        dataclasses.replace(config, server=f"https://127.0.0.1:{free_port()}", token="hunter2")
    ) as client:
        with pytest.raises(UnreachableError) as failure:
            await client.ping()
    assert "hunter2" not in str(failure.value) + repr(client.config)


async def test_a_server_with_another_authority_is_not_trusted(fleet, config):
    stranger = (fleet.home / "fleet/etcd/pki/ca.crt").read_bytes()
    async with Client(dataclasses.replace(config, authority=stranger)) as client:
        with pytest.raises(UnreachableError, match="certificate"):
            await client.ping()


def test_a_kubeconfig_from_a_secret_cannot_read_this_machines_files(config):
    with pytest.raises(KubeconfigError, match="tokenFile names a file"):
        with_user(config, {"tokenFile": "token", "client-key-data": base64.b64encode(b"x").decode()})
