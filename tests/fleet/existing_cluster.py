"""Runs a cluster of its own until it is terminated."""

import asyncio
import sys
from pathlib import Path

from earmark.api.kinds import parse
from earmark.clouds.simulated import MachineTemplate
from earmark.local.datacenter import running_cluster
from earmark.local.kubernetes import Site, running_etcd
from earmark.local.nodes import Nodes
from earmark.processes import run_until_signalled
from tests.builders import device


async def main(binaries, folder):
    nodes, template = Nodes(), parse(MachineTemplate, {"labels": {"modelplane.ai/pool": "gpus"}, "devices": [device()]})
    nodes.set_machines({"mine-0": template, "mine-1": template})
    async with (
        running_etcd(Site(binaries, folder / "etcd", folder)) as etcd,
        running_cluster(Site(binaries, folder / "cluster", folder), etcd, nodes),
    ):
        print("up", flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    run_until_signalled(main(*map(Path, sys.argv[1:])))
