"""Runs the simulated cloud's clusters: a real control plane each, and a node agent in place of the machines."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from earmark import processes
from earmark.clouds.simulated import MachineTemplate
from earmark.errors import EarmarkError
from earmark.files.atomic import write_atomically
from earmark.kube.client import Client
from earmark.kube.kubeconfig import Kubeconfig, kubeconfig_text
from earmark.local import kubernetes
from earmark.local.home import Home
from earmark.local.kubernetes import Etcd, Site
from earmark.local.nodes import Nodes
from earmark.local.pods import Pods
from earmark.local.volumes import provide_volumes

log = logging.getLogger(__name__)

CONTROL_PLANE = "control-plane"


@contextlib.asynccontextmanager
async def running_cluster(site: Site, etcd: Etcd, nodes: Nodes) -> AsyncIterator[Kubeconfig]:
    async with (
        kubernetes.running_api_server(site, etcd) as config,
        Client(config, "node-agent") as client,
        kubernetes.running_scheduler(site),
        kubernetes.running_controller_manager(site),
        Pods(client, site, nodes).running(),
        processes.background(nodes.run(client), provide_volumes(client, site)),
    ):
        yield config


class LocalDatacenter:
    def __init__(self, home: Home, binaries: Path, etcd: Etcd, control_plane: Kubeconfig) -> None:
        self._home, self._binaries, self._etcd, self._control_plane = home, binaries, etcd, control_plane
        self._running: dict[str, tuple[asyncio.Task[None], Nodes]] = {}
        self._configs: dict[str, Kubeconfig] = {}
        self._write_kubeconfig()

    def _site(self, name: str) -> Site:
        return Site(self._binaries, self._home.fleet / "clusters" / name, self._home.logs / "clusters" / name)

    def _write_kubeconfig(self) -> None:
        """A context for each cluster, after the control plane's, which is the current one."""
        clusters = {f"{name}.cluster" if name == CONTROL_PLANE else name: each for name, each in self._configs.items()}
        write_atomically(self._home.kubeconfig, kubeconfig_text({CONTROL_PLANE: self._control_plane} | clusters))

    def run_cluster(self, name: str, machines: dict[str, MachineTemplate]) -> Kubeconfig | None:
        if name not in self._running:
            nodes = Nodes()
            self._running[name] = asyncio.create_task(self._run(name, nodes)), nodes
        self._running[name][1].set_machines(machines)
        return self._configs.get(name)

    async def _run(self, name: str, nodes: Nodes) -> None:
        while True:
            try:
                async with running_cluster(self._site(name), self._etcd, nodes) as config:
                    self._configs[name] = config
                    self._write_kubeconfig()
                    await asyncio.Future()
            except (EarmarkError, OSError) as error:
                log.warning("cluster did not start name=%s error=%s", name, error)
                await asyncio.sleep(5)

    async def destroy_cluster(self, name: str) -> None:
        if running := self._running.pop(name, None):
            await processes.cancel(running[0])
        self._configs.pop(name, None)
        self._write_kubeconfig()
        shutil.rmtree(self._site(name).folder, ignore_errors=True)

    async def stop(self) -> None:
        await processes.cancel(*(task for task, _ in self._running.values()))
