"""A gateway's load report follows the load closely, and is seldom written."""

import itertools
import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from earmark.api.gateway_load import RENEW_SECONDS, LoadReport, ServiceLoad, load_reports_in
from earmark.api.route_table import encoded, pack
from earmark.gateway import load_reporter
from earmark.gateway.load_reporter import LoadReporter

CHAT = "team/chat"


class Pod:
    """A reporter on a virtual clock. It also stands for the reporter's Envoy and API server."""

    def __init__(self):
        self.now, self.config_map, self.writes, self.autoscaled = 0, {}, [], {CHAT}
        self.is_readable, self.totals, self.text = True, Counter(), ""
        self.reporter = LoadReporter(self, "pod")

    async def metrics(self, _prefix):
        return self.text if self.is_readable else None

    async def get(self, *_):
        return self.config_map

    async def patch(self, _api, _key, patch):
        if self.config_map is not None:
            self.config_map["binaryData"] = self.config_map.get("binaryData", {}) | patch["binaryData"]
            self.writes.append(self.now)
        return self.config_map

    @property
    def services(self):
        return load_reports_in(self.config_map)["pod"].services

    async def sample(self, active, ended=()):
        """Let a second pass. Both arguments are by a statistic's name and its tag."""
        self.now += 1
        self.totals.update(ended)
        kinds = {"active": active, "total": self.totals}
        self.text = "\n".join(
            f'envoy_load_{name}_{kind}{{to="{to}"}} {value}'
            for kind, values in kinds.items()
            for (name, to), value in values.items()
        )
        await self.reporter.report(self, self.autoscaled)

    async def run(self, seconds, in_flight=0, held=0, short=0, refused=0):
        attempts = "attempts", f"{CHAT}/chat"
        for _ in range(int(seconds)):
            ended = {attempts: short, ("unavailable", f"{CHAT}/-"): refused}
            await self.sample({attempts: in_flight, ("polls", CHAT): held}, ended)


@pytest.fixture
def pod(monkeypatch):
    pod = Pod()
    monkeypatch.setattr(load_reporter, "time", SimpleNamespace(time=lambda: pod.now))
    return pod


def in_flight(count):
    return {CHAT: ServiceLoad(in_flight={"chat": count})}


async def test_an_idle_pod_writes_only_while_it_has_an_autoscaled_route(pod):
    pod.autoscaled = set()
    await pod.run(100)
    assert pod.writes == []
    pod.autoscaled = {CHAT}
    await pod.run(100)
    assert (pod.writes[0], pod.services) == (101, {})
    assert all(later - earlier < RENEW_SECONDS for earlier, later in itertools.pairwise([*pod.writes, pod.now]))
    assert load_reports_in(pod.config_map)["pod"].sequence == len(pod.writes)


async def test_a_pod_that_cannot_read_envoy_stops_renewing(pod):
    await pod.run(1, in_flight=5)
    pod.is_readable = False
    await pod.run(100)
    assert pod.writes == [1]


async def test_a_held_request_is_reported_at_once_and_counts_once_as_it_is_released(pod):
    await pod.run(1)
    await pod.run(1, held=32)
    assert pod.services == {CHAT: ServiceLoad(waiting=32)}
    await pod.run(3, in_flight=32)
    assert pod.services == in_flight(32)


async def test_a_caller_who_hangs_up_soon_stops_counting(pod):
    await pod.run(1, held=1)
    await pod.run(3)
    assert 0 < pod.services[CHAT].waiting < 0.1
    await pod.run(RENEW_SECONDS)
    assert pod.services == {}


@pytest.mark.parametrize(("before", "after"), [(29, 32), (33, 32), (32, 33), (1, 2), (200, 199)])
@pytest.mark.parametrize("lasted", range(40, 64, 5))
async def test_the_smallest_lasting_change_is_reported_exactly(pod, before, after, lasted):
    await pod.run(lasted, in_flight=before)
    await pod.run(RENEW_SECONDS + 2, in_flight=after)
    assert pod.services == in_flight(after)


async def test_a_rise_and_an_end_do_not_wait_for_the_renewal(pod):
    await pod.run(1, in_flight=20)
    await pod.run(6, in_flight=32)
    assert pod.services == in_flight(32)
    await pod.run(3, in_flight=100)
    assert pod.services == in_flight(100)
    await pod.run(3)
    assert 0 < pod.services[CHAT].in_flight["chat"] < 0.1
    await pod.run(24)
    assert pod.services == {}


async def test_a_short_request_now_and_then_always_counts_and_causes_no_write(pod):
    for _ in range(20):
        await pod.run(1, short=1)
        for _ in range(19):
            await pod.run(1)
            assert 0 < pod.services[CHAT].in_flight["chat"] < 0.1
    assert len(pod.writes) <= 2 + pod.now / 24


async def test_a_refusal_lasts_until_keda_has_looked_and_then_the_pod_falls_silent(pod):
    pod.autoscaled = set()
    await pod.run(1, refused=1)
    await pod.run(40)
    assert pod.services == {CHAT: ServiceLoad(waiting=1)}
    await pod.run(60)
    writes = len(pod.writes)
    await pod.run(100)
    assert (pod.services, len(pod.writes)) == ({}, writes)


@pytest.mark.parametrize(("mean", "seconds"), [(2, 1), (2, 30), (32, 1), (32, 30), (500, 10)])
async def test_callers_who_come_at_random_cause_hardly_any_write_but_the_renewal(pod, mean, seconds):
    draw, arrival, ends, figures = random.Random(0), -300.0, [], []
    for _ in range(2400):
        while arrival < pod.now:
            ends.append(arrival + draw.expovariate(1 / seconds))
            arrival += draw.expovariate(mean / seconds)
        ends = [end for end in ends if end > pod.now]
        await pod.run(1, in_flight=len(ends), short=1)
        figures.append(pod.services[CHAT].in_flight["chat"])
    assert len(pod.writes) <= 105
    assert math.isclose(sum(figures) / len(figures), mean, rel_tol=0.15)


async def test_a_restarted_container_withdraws_the_load_that_the_last_one_left(pod):
    pod.autoscaled, pod.config_map = set(), {"binaryData": {"pod": encoded(LoadReport(services=in_flight(9)))}}
    await pod.run(1)
    assert pod.services == {}


async def test_a_report_is_written_as_soon_as_its_config_map_exists(pod):
    pod.config_map = None
    await pod.run(2, held=1)
    pod.config_map = {}
    await pod.run(1, held=1)
    assert pod.services == {CHAT: ServiceLoad(waiting=1)}


async def test_among_many_pods_a_report_keeps_the_autoscaled_services_and_the_busiest(pod):
    draw = random.Random(0)
    services = [f"team/{draw.randbytes(8).hex()}" for _ in range(1000)]
    pod.autoscaled, pod.config_map = set(services[:100]), {"binaryData": {f"pod-{index}": "" for index in range(99)}}
    await pod.sample({("attempts", f"{service}/chat"): count for count, service in enumerate(services, 1)})
    assert pod.services.keys() >= {*services[:100], *services[-100:]}
    assert len(pack(load_reports_in(pod.config_map)["pod"])) * 100 < 2**20
