"""Runs the simulated cloud's clusters: a real control plane each, and a node agent in place of the machines."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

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
async def running_cluster(site: Site, etcd: Etcd, nodes: Nodes, *scheduler_flags: str) -> AsyncIterator[Kubeconfig]:
    """Run one workload cluster's control plane and node agent for as long as the block does."""
    async with (
        kubernetes.running_api_server(site, etcd) as config,
        Client(config, "node-agent") as client,
        kubernetes.running_scheduler(site, *scheduler_flags),
        kubernetes.running_controller_manager(site),
        Pods(client, site, nodes).running(),
        processes.background(nodes.run(client), provide_volumes(client, site)),
    ):
        yield config


class _RunningCluster(NamedTuple):
    task: asyncio.Task[None]
    nodes: Nodes


class LocalDatacenter:
    """The simulated cloud's datacenter, which runs each of its clusters as child processes."""

    def __init__(self, home: Home, binaries: Path, etcd: Etcd, control_plane: Kubeconfig) -> None:
        self._home = home
        self._binaries = binaries
        self._etcd = etcd
        self._control_plane = control_plane
        self._running: dict[str, _RunningCluster] = {}
        self._configs: dict[str, Kubeconfig] = {}
        self._write_kubeconfig()

    def _site(self, name: str) -> Site:
        return Site(self._binaries, self._home.fleet / "clusters" / name, self._home.logs / "clusters" / name)

    def _write_kubeconfig(self) -> None:
        """Write the fleet's kubeconfig: the control plane's context, which is current, and one for each cluster."""
        contexts = {CONTROL_PLANE: self._control_plane}
        for name, config in self._configs.items():
            contexts[f"{name}.cluster" if name == CONTROL_PLANE else name] = config
        write_atomically(self._home.kubeconfig, kubeconfig_text(contexts))

    def run_cluster(self, name: str, machines: dict[str, MachineTemplate]) -> Kubeconfig | None:
        """Keep the cluster running with these machines. Return its kubeconfig, or None while it is starting."""
        if name not in self._running:
            nodes = Nodes()
            self._running[name] = _RunningCluster(asyncio.create_task(self._run(name, nodes)), nodes)
        self._running[name].nodes.set_machines(machines)
        return self._configs.get(name)

    def config_of(self, name: str) -> Kubeconfig | None:
        """Return a cluster's kubeconfig, or None unless it has started."""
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
        """Stop the cluster and delete its files."""
        if running := self._running.pop(name, None):
            await processes.cancel(running.task)
        self._configs.pop(name, None)
        self._write_kubeconfig()
        shutil.rmtree(self._site(name).folder, ignore_errors=True)

    async def stop(self) -> None:
        """Stop every cluster and keep its files, so that it can start again."""
        await processes.cancel(*(cluster.task for cluster in self._running.values()))
