"""After etcd is restored from a backup, resource versions go back and are given out again."""

import asyncio
import contextlib
import copy
from types import SimpleNamespace

import pytest

from earmark.api.model_deployment import ModelDeployment
from earmark.kube import apis, election
from earmark.kube.client import Client
from earmark.kube.errors import ApiError, KubeError, UnreachableError
from earmark.kube.informer import Informer
from earmark.kube.objects import Objects
from earmark.local.kubernetes import Site, running_api_server, running_etcd
from earmark.processes import background
from tests import builders as b
from tests import etcd_backups


async def until(check):
    async with asyncio.timeout(120):
        while not check():
            await asyncio.sleep(0.01)


def note(name, text):
    return apis.CONFIG_MAPS.new(("default", name), data={"text": text})


def texts(informer):
    return {name: cached["data"]["text"] for (_, name), cached in informer.objects.items()}


async def test_a_cache_follows_a_real_etcd_back_to_its_backup(binaries, tmp_path):
    etcd_site = Site(binaries, tmp_path / "etcd", tmp_path)
    async with (
        running_etcd(etcd_site) as etcd,
        running_api_server(Site(binaries, tmp_path / "api", tmp_path), etcd) as config,
        Client(config) as client,
    ):
        while not await client.get(apis.NAMESPACES, ("", "default")):
            await asyncio.sleep(0.1)
        informer = Informer(client, apis.CONFIG_MAPS, "default")
        async with background(informer.run()):
            await client.apply(note("chat", "backed up"))
            await client.apply(note("deleted", "backed up"))
            await etcd_backups.back_up(etcd_site, etcd)
            await client.delete(apis.CONFIG_MAPS, ("default", "deleted"))
            for number in range(100):
                await client.apply(note("chat", str(number)))
            lost = await client.apply(note("later", "lost"))
            await until(lambda: texts(informer) == {"chat": "99", "later": "lost"})

            await etcd_backups.restore(etcd_site, etcd)
            await until(lambda: not informer.synced.is_set())
            await until(informer.synced.is_set)
            assert texts(informer) == {"chat": "backed up", "deleted": "backed up"}
            assert await client.current_version(apis.CONFIG_MAPS) < int(lost["metadata"]["resourceVersion"])
            await client.apply(note("chat", "after"))
            await until(lambda: texts(informer)["chat"] == "after")


class Server:
    """Stands in for a Client, so that a test chooses what a watch does across a restore."""

    def __init__(self):
        self.objects, self.version, self.lists = {}, 0, 0
        self.events = asyncio.Queue()
        self.while_listing = lambda: None

    def put(self, document, *, announce=True):
        self.version += 1
        stamps = {"resourceVersion": str(self.version), "uid": "same", "generation": self.version}
        stored = self.objects[apis.key_of(document)] = document | {"metadata": document["metadata"] | stamps}
        if announce:
            self.events.put_nowait({"type": "MODIFIED", "object": copy.deepcopy(stored)})
        return copy.deepcopy(stored)

    def restore(self):
        self.objects, self.version = {}, 0

    async def pages(self, api, namespace):
        self.lists += 1
        page = copy.deepcopy(list(self.objects.values())), str(self.version)
        self.while_listing()
        yield page

    async def current_version(self, api, namespace):
        return self.version

    async def watch(self, api, version, namespace):
        while event := await self.events.get():
            if isinstance(event, KubeError):
                raise event
            yield event


@contextlib.asynccontextmanager
async def watching():
    """The cache is at version 3, and holds `chat` and `later`."""
    server = Server()
    informer = Informer(server, apis.CONFIG_MAPS)
    async with background(informer.run()):
        await informer.synced.wait()
        for document in (note("chat", "first"), note("chat", "lost"), note("later", "lost")):
            server.put(document)
        await until(lambda: "later" in texts(informer))
        yield server, informer


@pytest.mark.parametrize(
    "ending",
    [UnreachableError("restarted"), ApiError(410, "too old"), ApiError(504, "Too large resource version"), None],
    ids=["dropped", "expired", "too large", "closed without an error"],
)
async def test_however_a_watch_ends_the_cache_follows_a_restore(ending):
    async with watching() as (server, informer):
        server.restore()
        server.put(note("chat", "restored"), announce=False)
        server.events.put_nowait(ending)
        await until(lambda: server.lists == 2)
        assert texts(informer) == {"chat": "restored"}


async def test_a_watch_that_closes_without_a_restore_resumes_without_a_list():
    async with watching() as (server, informer):
        server.events.put_nowait(None)
        server.put(note("chat", "next"))
        await until(lambda: texts(informer)["chat"] == "next")
        assert (server.lists, informer.interruptions) == (1, 0)


async def test_a_watch_that_survives_a_restore_is_given_up_at_its_first_event():
    async with watching() as (server, informer):
        server.restore()
        server.put(note("chat", "restored"))
        await until(lambda: server.lists == 2)
        assert (texts(informer), informer.interruptions) == ({"chat": "restored"}, 1)


async def test_a_silent_watch_is_given_up_when_a_write_shows_an_old_version(monkeypatch):
    monkeypatch.setattr("earmark.kube.informer._CHECK_AFTER_SECONDS", 0)
    async with watching() as (server, informer):
        server.restore()
        informer.remember(server.put(note("chat", "restored"), announce=False))
        await until(lambda: server.lists == 2)
        assert texts(informer) == {"chat": "restored"}


async def test_a_write_from_before_the_restore_does_not_outrank_the_list():
    async with watching() as (server, informer):
        informer.remember(server.put(note("ours", "lost"), announce=False))
        server.restore()
        for _ in range(3):  # As far as the watch had got, but short of our write.
            server.put(note("chat", "restored"), announce=False)
        server.events.put_nowait(None)
        await until(lambda: server.lists == 2)
        assert texts(informer) == {"chat": "restored"}


async def test_versions_that_have_caught_up_are_found_out_by_the_periodic_list(monkeypatch):
    monkeypatch.setattr("earmark.kube.informer._RELIST_SECONDS", (0.1, 0.1))
    async with watching() as (server, informer):
        server.restore()
        for document in (note("chat", "first"), note("chat", "same version"), note("other", "new")):
            server.put(document, announce=False)
        server.events.put_nowait(None)
        await until(lambda: server.lists == 2)
        assert texts(informer) == {"chat": "same version", "other": "new"}


async def test_our_write_outlives_a_list_that_was_taken_just_before_it():
    server = Server()
    informer = Informer(server, apis.CONFIG_MAPS)
    server.put(note("chat", "old"))
    server.while_listing = lambda: [informer.remember(server.put(note(name, "ours"))) for name in ("chat", "new")]
    await informer.refresh()
    assert texts(informer) == {"chat": "ours", "new": "ours"}


async def test_a_generation_that_is_given_out_again_is_parsed_again():
    server = Server()
    objects = Objects(server)
    for replicas in (2, 7):
        server.restore()
        server.put(b.deployment("chat", replicas))
        await objects.informers[ModelDeployment].refresh()
        assert objects.get(ModelDeployment, ("team", "chat")).spec.replicas == replicas


LEASE_SECONDS = 12


@pytest.fixture
def candidates(monkeypatch):
    """Two candidates that share a Lease in memory, and a clock that the test moves."""
    shared = SimpleNamespace(lease=None, now=1000.0)

    async def get(api, key):
        return shared.lease

    async def request(method, path, document):
        version = int(document["metadata"].get("resourceVersion", 0)) + 1
        shared.lease = document | {"metadata": document["metadata"] | {"resourceVersion": str(version)}}
        return shared.lease

    monkeypatch.setattr(election, "time", SimpleNamespace(monotonic=lambda: shared.now))
    pair = [election.Election(None, ("system", "lease"), name, LEASE_SECONDS) for name in ("first", "second")]
    for candidate in pair:
        candidate._client = SimpleNamespace(get=get, request=request)
        candidate._loop.close()
    return shared, *pair


async def campaign(shared, candidate):
    """Try once a second until it leads, and return the seconds that took."""
    began = shared.now
    while not await candidate._claim():
        shared.now += 1
    return shared.now - began


@pytest.mark.parametrize("saw_its_successor", [True, False])
async def test_a_restored_lease_does_not_make_its_old_holder_a_second_leader(candidates, saw_its_successor):
    shared, first, second = candidates
    assert await campaign(shared, first) == 0
    backup = shared.lease
    assert await campaign(shared, second) == LEASE_SECONDS
    if saw_its_successor:
        assert not await first._claim()
    shared.lease = backup
    await campaign(shared, first)
    assert (first.leads(), second.leads()) == (True, False)


async def test_a_leader_keeps_the_lead_when_its_own_older_lease_comes_back(candidates):
    shared, leader, _ = candidates
    await campaign(shared, leader)
    backup = shared.lease
    assert await leader._claim()
    shared.lease = backup
    assert await leader._claim()


async def test_a_restored_resignation_does_not_cut_short_the_wait(candidates):
    shared, leader, standby = candidates
    await campaign(shared, leader)
    resigned = await leader._write(shared.lease, 1)
    assert await leader._claim()
    assert not await standby._claim()
    shared.lease = resigned
    assert await campaign(shared, standby) == LEASE_SECONDS
