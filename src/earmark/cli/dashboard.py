"""`earmark dashboard`: serves the page until it is interrupted."""

import asyncio
import contextlib
from pathlib import Path

from earmark import processes
from earmark.api.route_table import join_address
from earmark.cli.live import config_of
from earmark.cli.output import complain, say
from earmark.errors import BadInputError
from earmark.kube.client import Client
from earmark.kube.objects import Objects
from earmark.planner.settings import Settings
from earmark.web.live import LiveFleet
from earmark.web.saved import SavedFiles
from earmark.web.server import Source, running_dashboard


async def _serve(paths: list[Path], kubeconfig: Path | None, address: tuple[str, int], settings: Settings) -> None:
    sources: list[Source] = []
    async with contextlib.AsyncExitStack() as stack:
        if kubeconfig or not paths:
            objects = Objects(await stack.enter_async_context(Client(config_of(kubeconfig))))
            sources.append(LiveFleet(objects, settings, is_local=kubeconfig is None))
            watches = [informer.run() for informer in objects.informers.values()]
            await stack.enter_async_context(processes.background(*watches))
        if paths:
            files = SavedFiles(paths, settings)
            sources.append(files)
            view = await files.view()
            if not view["pages"]:
                raise BadInputError("; ".join(view["problems"]) or "the files are empty")
            for problem in view["problems"]:
                complain(problem, "warning")
        async with running_dashboard(sources, address):
            say(f"The dashboard is at http://{join_address(*address)}/ until you press Ctrl-C.")
            await asyncio.Future()


def run(paths: list[Path], kubeconfig: Path | None, address: tuple[str, int], settings: Settings) -> None:
    """Serve the dashboard until a signal comes. It shows the files, and a fleet if one is named or no file is."""
    processes.run_until_signalled(_serve(paths, kubeconfig, address, settings))
