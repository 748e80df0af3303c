"""A real proxy, on a real API server, says on its pod what it serves."""

import asyncio

import pytest

from earmark.api import labels
from earmark.api.core import annotations_of
from earmark.api.route_table import RouteTable
from earmark.gateway import watcher
from earmark.kube import apis
from earmark.kube.client import Client
from earmark.local.kubernetes import Site, running_api_server, running_etcd
from earmark.processes import LOOPBACK, background, free_port
from earmark.workloads import proxies
from tests.driving import until
from tests.gateway.path import identity

POD = labels.SYSTEM_NAMESPACE, "proxy"


@pytest.mark.parametrize("role", ["edge", "gateway"])
async def test_a_proxy_puts_back_an_annotation_that_a_restore_has_rolled_back(binaries, tmp_path, monkeypatch, role):
    monkeypatch.setattr(watcher, "_ANNOTATE_AGAIN_SECONDS", 0.2)
    async with (
        running_etcd(Site(binaries, tmp_path / "etcd", tmp_path)) as etcd,
        running_api_server(Site(binaries, tmp_path / "api", tmp_path), etcd) as config,
        Client(config) as client,
    ):

        async def routes_served():
            return annotations_of(await client.get(apis.PODS, POD)).get(labels.ROUTES_SERVED)

        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": POD[0], "name": "default"}}
        pod = apis.PODS.new(POD, spec={"containers": [{"name": "proxy", "image": "earmark"}]})
        table = proxies.route_table(role, RouteTable(identity=identity(role)))
        for document in (proxies.system_namespace(), account, pod, table):
            await client.apply(document)

        async with background(watcher.serve(role, config, (LOOPBACK, free_port()), None, POD[1], workers=1)):
            await asyncio.wait_for(until(routes_served, lambda routes: routes == ""), 60)
            await client.patch(apis.PODS, POD, {"metadata": {"annotations": {labels.ROUTES_SERVED: "team/deleted"}}})
            await asyncio.wait_for(until(routes_served, lambda routes: routes == ""), 60)
