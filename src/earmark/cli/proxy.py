"""The commands that run on workload clusters. They are all that the proxy image holds."""

from typing import Annotated, Literal

import typer
from typer import Option

from earmark.api.route_table import DEFAULT_MEMORY_GIB
from earmark.cli.flags import LogFormat, PodKubeconfig, address
from earmark.cli.output import escape_unencodable_output, exit_on_failure

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

PRODUCTION = "Production"
"""The heading under which `--help` lists the commands that run in pods."""


@app.command(rich_help_panel=PRODUCTION)
def gateway(
    role: Annotated[Literal["gateway", "edge"], Option(help="The fleet's gateway, or one cluster's edge.")] = "gateway",
    listen: Annotated[str, Option(envvar="EARMARK_LISTEN", metavar="HOST:PORT")] = "127.0.0.1:8080",
    metrics: Annotated[
        str | None, Option(envvar="EARMARK_METRICS", metavar="HOST:PORT", help="Serve /metrics here.")
    ] = None,
    kubeconfig: PodKubeconfig = None,
    pod: Annotated[str | None, Option(envvar="EARMARK_POD", help="The pod on which to note the routes loaded.")] = None,
    workers: Annotated[int, Option(envvar="EARMARK_WORKERS", min=1, max=256, help="Envoy's worker threads.")] = 2,
    log_format: LogFormat = "text",
    memory_limit: Annotated[
        int, Option(envvar="EARMARK_MEMORY_LIMIT", min=2**28, metavar="BYTES", help="Shed load to stay within this.")
    ] = DEFAULT_MEMORY_GIB * 2**30,
) -> None:
    """Run Envoy with the routes that its own cluster holds."""
    from earmark import logs, processes
    from earmark.gateway.watcher import serve
    from earmark.kube.kubeconfig import load_or_in_cluster

    listen_address = address("--listen", listen)
    metrics_address = address("--metrics", metrics) if metrics else None
    config = load_or_in_cluster(kubeconfig)
    logs.log_to_stderr(log_format)
    processes.run_until_signalled(serve(role, config, listen_address, metrics_address, pod, workers, memory_limit))


@app.command(hidden=True)
def stage(
    repo: Annotated[str, Option()],
    revision: Annotated[str, Option()],
    size_gib: Annotated[int, Option()],
    job: Annotated[str, Option(metavar="NAMESPACE/NAME")],
    kubeconfig: PodKubeconfig = None,
) -> None:
    """Download a ModelCache's repository. Its Job runs this."""
    import asyncio

    from earmark.cli import stage
    from earmark.kube.kubeconfig import load_or_in_cluster

    asyncio.run(stage.run(repo, revision, size_gib, job, load_or_in_cluster(kubeconfig)))


def main() -> None:
    """Run the command line of the proxy image."""
    escape_unencodable_output()
    with exit_on_failure():
        app(prog_name="earmark")
