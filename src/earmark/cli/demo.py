"""`earmark demo`: a reservation, replicas of a real model, and answers through the gateway."""

import asyncio
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from importlib import resources
from pathlib import Path

import aiohttp
import yaml

from earmark.cli import status
from earmark.cli.demo_load import AUTOSCALING, DemoLoad
from earmark.cli.live import read_objects
from earmark.cli.output import say
from earmark.clouds.purchases import Purchase, Purchases
from earmark.errors import EarmarkError
from earmark.local import lifecycle, packages
from earmark.local.home import Home, load_or_empty, save
from earmark.local.weights import DEMO_REPOSITORY, gguf_file

_MANIFESTS = resources.files("earmark.local").joinpath("demo.yaml")
_MODEL = "demo/smollm2"
_QUESTION = "In one sentence, what is the capital of France?"
_RESERVATION = Purchase(
    provider="GKE", name="l4-reservation", zone="us-central1-a", instance_type="g2-standard-8", count=2
)
_READY_SECONDS, _REMOVAL_SECONDS = 300, 20


def run(binaries: Path | None, *, autoscale: bool = False) -> None:
    """Start the local fleet, deploy the demo's model, send it requests, and leave the fleet running."""
    home = Home.default()
    say("Starting the local fleet. Kubernetes, Envoy and the model are real; the cloud and its GPUs are simulated.")
    lifecycle.up(home, binaries)
    asyncio.run(packages.programs(packages.LLAMA_CPP, binaries))
    gguf_file(DEMO_REPOSITORY)
    _buy_reservation(home)
    url = _follow_load(home) if autoscale else _answer_once(home)
    say()
    status.print_status(status.summarise(read_objects(None), local=True))
    say()
    _print_next_steps(home, url, autoscale=autoscale)


def _answer_once(home: Home) -> str:
    """Deploy a fixed number of replicas, print one answer, and return the gateway's URL."""
    say(f"Deploying 3 replicas of {DEMO_REPOSITORY}, with a reservation for 2 nodes.")
    _apply_manifests(home, _MANIFESTS.read_text())
    url = _await_serving(home)
    say()
    say(f"Asked {url}: {_QUESTION}")
    say(f"{_MODEL} answered: {asyncio.run(_ask(url))}")
    return url


def _follow_load(home: Home) -> str:
    """Deploy the model with autoscaling, show it follow a load, and return the gateway's URL."""
    say(f"Deploying {DEMO_REPOSITORY}, with a reservation for 2 nodes, and")
    say(f"  autoscaling: {yaml.safe_dump(AUTOSCALING, default_flow_style=True, sort_keys=False, width=200).strip()}")
    documents = list(yaml.safe_load_all(_MANIFESTS.read_text()))
    (spec,) = (document["spec"] for document in documents if document["kind"] == "ModelDeployment")
    del spec["replicas"]
    spec["autoscaling"] = AUTOSCALING
    _apply_manifests(home, yaml.safe_dump_all(documents))
    url = _await_serving(home)
    say()
    say(f"Asking {url}: {_QUESTION}")
    load = DemoLoad(_MODEL, lambda: _ask(url))
    try:
        asyncio.run(load.run())
    except KeyboardInterrupt:
        say()
        say(f"The load has stopped. {load.tally} The fleet is still running; to stop it: {_own_command()} down")
        raise
    _await_nodes_removed()
    return url


def _await_nodes_removed() -> None:
    """Give the last nodes a moment to go, so that the final status shows a fleet at rest."""
    deadline = time.monotonic() + _REMOVAL_SECONDS
    while time.monotonic() < deadline:
        reservations = status.summarise(read_objects(None), local=True)["reservations"]
        if not any(row["used"] for row in reservations if row["name"] == _RESERVATION.name):
            return
        time.sleep(0.5)


def _buy_reservation(home: Home) -> None:
    """Add the demo's reservation to the simulated cloud, and keep any others."""
    purchases = load_or_empty(Purchases, home.purchases)
    others = [purchase for purchase in purchases.reservations if purchase.identity != _RESERVATION.identity]
    save(home.purchases, purchases.model_copy(update={"reservations": [*others, _RESERVATION]}))


def _apply_manifests(home: Home, manifests: str) -> None:
    command = [*lifecycle.kubectl_command(home), "apply", "-f", "-"]
    applied = subprocess.run(command, input=manifests.encode(), capture_output=True)
    if applied.returncode:
        raise EarmarkError(f"the demo's manifests were refused: {applied.stderr.decode(errors='replace').strip()}")


def _print_next_steps(home: Home, url: str, *, autoscale: bool) -> None:
    earmark = _own_command()
    body = {"model": _MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 40}
    say(f"The fleet is still running, with a dashboard at {home.dashboard.read_text()}")
    say("To go on:")
    say(f"  curl {url}/chat/completions -H 'content-type: application/json' -d {shlex.quote(json.dumps(body))}")
    say(f"  {earmark} explain modeldeployment/smollm2")
    if autoscale:
        patch = shlex.quote(json.dumps({"spec": {"autoscaling": {"spare": "PaidFor"}}}))
        say(f"  {earmark} kubectl -n demo patch md/smollm2 --type merge -p {patch}   # spares fill the reservation")
    else:
        say(f"  {earmark} kubectl -n demo scale modeldeployment/smollm2 --replicas 2   # the on-demand node goes")
    say(f"  {earmark} status")
    say(f"  {earmark} report")
    if not autoscale:
        say(f"  {earmark} demo --autoscale   # from zero replicas, under a load that rises and ends")
    say(f"Its manifests are in {_MANIFESTS}" + (", apart from the autoscaling above" if autoscale else ""))
    say(f"To stop: {earmark} down")


def _await_serving(home: Home) -> str:
    """Wait until none of the demo's objects is waiting, and return its gateway's URL."""
    deadline = time.monotonic() + _READY_SECONDS
    announced = set()
    while True:
        data = status.summarise(read_objects(None), local=True)
        waiting = [entry for entry in data["waiting"] if "demo" in (entry["name"], entry["namespace"])]
        if not waiting:
            return str(next(gateway["url"] for gateway in data["gateways"] if gateway["name"] == "demo"))
        if time.monotonic() > deadline:
            why = "; ".join(f"{status.title(entry)}: {entry['message']}" for entry in waiting)
            raise EarmarkError(f"the demo was not serving after {_READY_SECONDS} s (logs are in {home.logs}): {why}")
        if (title := status.title(waiting[0])) not in announced:
            announced.add(title)
            say(f"  waiting for {title}")
        time.sleep(0.5)


async def _ask(url: str) -> str:
    messages = [{"role": "user", "content": _QUESTION}]
    request = {"model": _MODEL, "messages": messages, "temperature": 0, "max_tokens": 40}
    try:
        async with aiohttp.request("POST", f"{url}/chat/completions", json=request) as response:
            if not response.ok:
                raise EarmarkError(f"the gateway answered {response.status}: {await response.text()}")
            return str((await response.json())["choices"][0]["message"]["content"])
    except (aiohttp.ClientError, TimeoutError) as error:
        raise EarmarkError(f"the gateway at {url} did not answer: {error}") from None


def _own_command() -> str:
    """Return what the user must type in a shell to run this same Earmark."""
    program, on_path = Path(sys.argv[0]), shutil.which("earmark")
    if program.name != "earmark":
        return f"{shlex.quote(sys.executable)} -m earmark"
    if on_path and program.exists() and program.samefile(on_path):
        return "earmark"
    return shlex.quote(os.path.relpath(program) if program.absolute().is_relative_to(Path.cwd()) else str(program))
