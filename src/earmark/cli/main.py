"""Commands and their flags. Each imports what it needs when it runs, so that a gateway never loads the planner."""

import os
import sys
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from earmark.cli.output import complain, print_json, say
from earmark.errors import BadInputError, EarmarkError
from earmark.planner.settings import Settings

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Output = Annotated[Literal["text", "json"], Option("--output", "-o")]
Kubeconfig = Annotated[Path | None, Option(help="A control plane other than the local fleet's.")]
PodKubeconfig = Annotated[Path | None, Option(envvar="EARMARK_KUBECONFIG", help="Not needed inside a pod.")]
Binaries = Annotated[
    Path | None,
    Option(envvar="EARMARK_BINARIES", help="A folder with etcd and Kubernetes, instead of downloading them."),
]
Files = Annotated[list[Path] | None, Option("--filename", "-f", help="A file, a folder, or - for standard input.")]
MoreFiles = Annotated[list[Path] | None, Argument(metavar="[PATH]...", help="More files, as after `-f *.yaml`.")]
LogFormat = Annotated[Literal["text", "json"], Option(envvar="EARMARK_LOG_FORMAT")]
At = Annotated[
    str | None, Option(help="Plan as of this time, such as 2027-01-15T12:00:00Z. UTC unless it says otherwise.")
]
DrainLead = Annotated[
    int,
    Option(min=0, max=10_080, metavar="MINUTES", help="Leave a reservation this long before the cloud reclaims it."),
]
MinSaving = Annotated[float, Option(min=0, max=1e6, metavar="DOLLARS", help="The least that a move saves in an hour.")]

_LOCAL, _LOOK, _MONEY, _PRODUCTION = "The local fleet", "Looking", "Money", "Production"


def _show_version(asked: bool) -> None:
    if asked:
        say(version("earmark"))
        raise typer.Exit


@app.callback()
def earmark(_: Annotated[bool, Option("--version", callback=_show_version, is_eager=True)] = False) -> None:
    """A control plane for GPU inference fleets that spends reserved capacity first."""


@app.command(rich_help_panel=_LOCAL)
def demo(binaries: Binaries = None) -> None:
    """Serve a real model from a simulated reservation."""
    from earmark.cli import demo

    demo.run(binaries)


@app.command(rich_help_panel=_LOCAL)
def up(
    cloud: Annotated[
        Path | None, Option(help="The reservations that have been bought. Replaces the earlier list.")
    ] = None,
    binaries: Binaries = None,
) -> None:
    """Start the local fleet in the background."""
    from earmark.clouds.purchases import Purchases
    from earmark.local import lifecycle
    from earmark.local.home import Home, load, save

    home = Home.default()
    if cloud:
        purchases = load(Purchases, cloud).dated(datetime.now(UTC))
        home.fleet.mkdir(mode=0o700, parents=True, exist_ok=True)
        save(home.purchases, purchases)
    lifecycle.up(home, binaries)
    say("The local fleet is up. Its cloud and machines are simulated.")
    say(f"Use `earmark kubectl`, or KUBECONFIG={home.kubeconfig}")
    say(f"Its dashboard is at {home.dashboard.read_text()}")


@app.command(rich_help_panel=_LOCAL)
def down(purge: Annotated[bool, Option("--purge", help="Also delete its state. Downloads stay.")] = False) -> None:
    """Stop the local fleet."""
    from earmark.local import lifecycle
    from earmark.local.home import Home

    was_running = lifecycle.down(Home.default(), purge=purge)
    outcome = "has stopped" if was_running else "was not running"
    say(f"The local fleet {outcome}. Its state is {'deleted' if purge else 'kept'}.")


@app.command(rich_help_panel=_LOCAL)
def kubectl(args: Annotated[list[str] | None, Argument()] = None) -> None:
    """Run kubectl against the local control plane, or with --context NAME against one of its clusters."""
    from earmark.local import lifecycle
    from earmark.local.home import Home

    command = [*lifecycle.kubectl_command(Home.default()), *(args or [])]
    os.execv(command[0], command)


@app.command(rich_help_panel=_LOOK)
def status(kubeconfig: Kubeconfig = None, output: Output = "text") -> None:
    """Show reservations, node groups, models, and what is waiting and why."""
    from earmark.cli.live import read_objects
    from earmark.cli.status import print_status, summarise

    (print_json if output == "json" else print_status)(summarise(read_objects(kubeconfig), local=kubeconfig is None))


@app.command(rich_help_panel=_LOOK)
def plan(
    more: MoreFiles = None,
    files: Files = None,
    at: At = None,
    drain_lead: DrainLead = 30,
    min_saving: MinSaving = Settings.min_saving,
    output: Annotated[Literal["text", "json", "manifests"], Option("--output", "-o")] = "text",
) -> None:
    """Show what would run where, and what it would cost, from manifests alone."""
    from earmark.cli import plan

    if not (paths := [*(files or []), *(more or [])]):
        raise BadInputError("name the manifests with -f FILE, -f FOLDER or -f -")
    raise typer.Exit(plan.run(paths, at, Settings(timedelta(minutes=drain_lead), min_saving=min_saving), output))


@app.command(rich_help_panel=_LOOK)
def explain(
    target: Annotated[str, Argument(metavar="KIND/NAME", help="A deployment, replica, reservation or cluster.")],
    more: MoreFiles = None,
    namespace: Annotated[str | None, Option("--namespace", "-n")] = None,
    files: Files = None,
    kubeconfig: Kubeconfig = None,
    at: At = None,
    drain_lead: DrainLead = 30,
    output: Output = "text",
) -> None:
    """Say why something is where it is, or is not: in the running fleet, or with -f in a plan."""
    from earmark.cli import explain

    if more and not files:
        raise BadInputError(f"unexpected argument {str(more[0])!r}; write KIND/NAME as one word, and files after -f")
    paths = [*(files or []), *(more or [])]
    settings = Settings(timedelta(minutes=drain_lead))
    raise typer.Exit(explain.run(target, namespace, paths, kubeconfig, at, settings, output))


@app.command(rich_help_panel=_MONEY)
def audit(
    more: MoreFiles = None,
    files: Files = None,
    region: Annotated[list[str] | None, Option(help="An AWS region to read. Can be repeated.")] = None,
    project: Annotated[list[str] | None, Option(help="A Google project to read. Can be repeated.")] = None,
    price: Annotated[list[str] | None, Option(metavar="TYPE=DOLLARS", help="Your price for an hour of it.")] = None,
    ending_within: Annotated[int, Option(min=0, max=3650, metavar="DAYS", help="List what ends this soon.")] = 7,
    at: Annotated[str | None, Option(help="When the files were saved, such as 2027-01-15T12:00:00Z.")] = None,
    fail_above: Annotated[
        float | None,
        Option(min=0, max=1e15, metavar="DOLLARS", help="Exit 3 unless idle slots cost at most this in a month."),
    ] = None,
    output: Annotated[Literal["text", "table", "json", "csv"], Option("--output", "-o")] = "text",
) -> None:
    """Find the idle reservations of a cloud account, and say why each is idle. It only reads."""
    from earmark.cli import audit
    from earmark.cli.plan import parse_time

    if not (paths := [*(files or []), *(more or [])]) and not region and not project:
        raise BadInputError(
            "name an AWS region with --region, a Google project with --project, or saved output with -f"
        )
    scopes, prices = (sorted(set(region or [])), sorted(set(project or []))), audit.parse_prices(price or [])
    raise typer.Exit(audit.run(paths, *scopes, prices, parse_time(at), timedelta(ending_within), fail_above, output))


@app.command(rich_help_panel=_MONEY)
def report(
    kubeconfig: Kubeconfig = None, output: Annotated[Literal["text", "json", "csv"], Option("--output", "-o")] = "text"
) -> None:
    """Show what the fleet has used, left idle and rented, by reservation and by namespace."""
    from earmark.cli import report

    report.run(kubeconfig, output)


@app.command(rich_help_panel=_MONEY)
def dashboard(
    more: MoreFiles = None,
    files: Annotated[
        list[Path] | None, Option("--filename", "-f", help="The JSON of `plan` or `audit`, or the input of either.")
    ] = None,
    kubeconfig: Kubeconfig = None,
    listen: Annotated[str, Option(metavar="HOST:PORT", help="Anyone who reaches it can read it.")] = "127.0.0.1:8400",
    drain_lead: DrainLead = 30,
) -> None:
    """Serve a read-only page about the running fleet, or about files."""
    from earmark.cli import dashboard

    settings = Settings(timedelta(minutes=drain_lead))
    dashboard.run([*(files or []), *(more or [])], kubeconfig, _address("--listen", listen), settings)


@app.command(rich_help_panel=_LOOK)
def catalog(
    cloud: Annotated[Literal["aws", "gcp"], Option()],
    region: Annotated[str, Option()],
    patterns: Annotated[list[str] | None, Argument(metavar="[TYPE]...", help="Only these, such as 'p5*'.")] = None,
    project: Annotated[str | None, Option(help="For gcp. Defaults to the project of the credentials.")] = None,
    output: Annotated[Literal["yaml", "json"], Option("--output", "-o")] = "yaml",
) -> None:
    """Print a region's instance types and list prices as InstanceType manifests, for `plan`."""
    from earmark.cli import catalog

    catalog.run({"aws": "EKS", "gcp": "GKE"}[cloud], region, project, patterns or [], output)


@app.command(rich_help_panel=_PRODUCTION)
def controller(
    gateway_image: Annotated[str, Option(envvar="EARMARK_GATEWAY_IMAGE", help="An image with Earmark installed.")],
    kubeconfig: PodKubeconfig = None,
    drain_lead: DrainLead = 30,
    min_saving: MinSaving = Settings.min_saving,
    settle: Annotated[
        int,
        Option(min=0, max=10**7, metavar="SECONDS", help="How long a replica serves before it moves to save money."),
    ] = 300,
    disruption_budget: Annotated[
        int, Option(min=0, max=100, metavar="PERCENT", help="Replicas moving by choice at once. 0 saves no money.")
    ] = 10,
    poll: Annotated[float, Option(min=0.1, max=600, metavar="SECONDS", help="How often to ask the clouds.")] = 15,
    public_edges: Annotated[
        bool, Option(help="Put edges on the internet, for clusters with no common network.")
    ] = False,
    nvidia_chart: Annotated[str | None, Option(help="Another copy of the NVIDIA DRA driver's chart.")] = None,
    efa_chart: Annotated[str | None, Option(help="Another copy of the EFA DRA driver's chart.")] = None,
    proxy_replicas: Annotated[int, Option(min=1, max=100, help="The pods of each gateway and edge.")] = 2,
    observe_only: Annotated[bool, Option("--observe-only", help="Say what it would do, and change nothing.")] = False,
    lease: Annotated[int, Option(min=2, max=600, metavar="SECONDS", help="A standby's wait for a silent leader.")] = 12,
    listen: Annotated[str | None, Option(metavar="HOST:PORT", help="Serve probes, /metrics and /plan here.")] = None,
    log_format: LogFormat = "text",
) -> None:
    """Run the controllers. Of several, one leads and the others stand by."""
    import uvloop

    from earmark import logs, processes
    from earmark.api.inference_class import NVIDIA
    from earmark.controllers import interpreter
    from earmark.controllers.context import Context
    from earmark.controllers.credentials import Drivers
    from earmark.controllers.manager import Duty, serve
    from earmark.controllers.store import Store
    from earmark.kube.client import Client
    from earmark.kube.kubeconfig import load_or_in_cluster
    from earmark.workloads.device_drivers import CHARTS, EFA, Chart
    from earmark.workloads.proxies import ProxySettings

    config = load_or_in_cluster(kubeconfig)
    charts = CHARTS | {name: Chart(given) for name, given in ((NVIDIA, nvidia_chart), (EFA, efa_chart)) if given}
    settings = Settings(timedelta(minutes=drain_lead), timedelta(seconds=settle), min_saving, disruption_budget / 100)
    proxies = ProxySettings(gateway_image, proxy_replicas, public_edges)

    def context_for(client: Client) -> Context:
        return Context(Store(client), Drivers(client, poll), proxies, settings, charts)

    duty = Duty(lease, observe_only, _address("--listen", listen) if listen else None)
    logs.log_to_stderr(log_format)
    interpreter.tune()
    # asyncio's own loop takes a quarter of a megabyte for each TLS connection, and each cluster has fifteen.
    processes.run_until_signalled(serve(config, context_for, duty), uvloop.new_event_loop)


@app.command(rich_help_panel=_PRODUCTION)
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
) -> None:
    """Run Envoy with the routes that its own cluster holds."""
    from earmark import logs, processes
    from earmark.gateway.watcher import serve
    from earmark.kube.kubeconfig import load_or_in_cluster

    addresses = _address("--listen", listen), _address("--metrics", metrics) if metrics else None
    config = load_or_in_cluster(kubeconfig)
    logs.log_to_stderr(log_format)
    processes.run_until_signalled(serve(role, config, *addresses, pod, workers))


def _address(flag: str, text: str) -> tuple[str, int]:
    from earmark.api.route_table import split_address

    try:
        return split_address(text)
    except ValueError:
        raise BadInputError(f"{flag}: {text!r} is not HOST:PORT") from None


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


@app.command(rich_help_panel=_PRODUCTION)
def crds(
    warnings: Annotated[bool, Option("--warnings", help="Add the policy that warns about older spellings.")] = False,
    output: Annotated[Literal["yaml", "json"], Option("--output", "-o")] = "yaml",
) -> None:
    """Print the CustomResourceDefinitions."""
    import orjson
    import yaml

    from earmark.api.crds import crds, warning_policies

    documents = orjson.loads(orjson.dumps(crds() + (warning_policies() if warnings else [])))  # No YAML anchors.
    if output == "json":
        print_json({"apiVersion": "v1", "kind": "List", "items": documents})
    else:
        print(yaml.safe_dump_all(documents, sort_keys=False), end="")


def main() -> None:
    try:
        if sys.argv[1:2] == ["kubectl"]:  # Every argument is kubectl's, even --help and --.
            kubectl(sys.argv[2:])
        app(prog_name="earmark")
    except EarmarkError as error:
        complain(error)
        sys.exit(2 if isinstance(error, BadInputError) else 1)
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else error)
        sys.exit(1)
