"""`earmark demo`: a reservation, three replicas of a real model, and an answer through the gateway."""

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

from earmark.api.base import Json
from earmark.cli import status
from earmark.cli.live import read_objects
from earmark.cli.output import say
from earmark.clouds.purchases import Purchase, Purchases
from earmark.errors import EarmarkError
from earmark.local import lifecycle, packages
from earmark.local.home import Home, load_or_empty, save
from earmark.local.weights import DEMO_REPOSITORY, gguf_file

_MODEL = "demo/smollm2"
_QUESTION = "In one sentence, what is the capital of France?"
_RESERVATION = Purchase(
    provider="GKE", name="l4-reservation", zone="us-central1-a", instance_type="g2-standard-8", count=2
)
_READY_SECONDS = 300


def run(binaries: Path | None) -> None:
    home = Home.default()
    say("Starting the local fleet. Kubernetes, Envoy and the model are real; the cloud and its GPUs are simulated.")
    lifecycle.up(home, binaries)
    asyncio.run(packages.programs(packages.LLAMA_CPP, binaries))
    gguf_file(DEMO_REPOSITORY)
    bought = load_or_empty(Purchases, home.purchases)
    others = [each for each in bought.reservations if each.identity != _RESERVATION.identity]
    save(home.purchases, bought.model_copy(update={"reservations": [*others, _RESERVATION]}))
    say(f"Deploying 3 replicas of {DEMO_REPOSITORY}, with a reservation for 2 nodes.")
    manifests = resources.files("earmark.local").joinpath("demo.yaml")
    command = [*lifecycle.kubectl_command(home), "apply", "-f", "-"]
    if (applied := subprocess.run(command, input=manifests.read_bytes(), capture_output=True)).returncode:
        raise EarmarkError(f"the demo's manifests were refused: {applied.stderr.decode(errors='replace').strip()}")
    url = _await_serving(home)
    request = {
        "model": _MODEL,
        "messages": [{"role": "user", "content": _QUESTION}],
        "temperature": 0,
        "max_tokens": 40,
    }
    say()
    say(f"Asked {url}: {_QUESTION}")
    say(f"{_MODEL} answered: {asyncio.run(_ask(url, request))}")
    say()
    status.print_status(status.summarise(read_objects(None), local=True))
    earmark, body = (
        _how_to_call_us(),
        {"model": _MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 40},
    )
    say()
    say(f"The fleet is still running, with a dashboard at {home.dashboard.read_text()}")
    say("To go on:")
    say(f"  curl {url}/chat/completions -H 'content-type: application/json' -d {shlex.quote(json.dumps(body))}")
    say(f"  {earmark} explain modeldeployment/smollm2")
    say(f"  {earmark} kubectl -n demo scale modeldeployment/smollm2 --replicas 2   # the on-demand node goes")
    say(f"  {earmark} status")
    say(f"  {earmark} report")
    say(f"Its manifests are in {manifests}")
    say(f"To stop: {earmark} down")


def _await_serving(home: Home) -> str:
    deadline, told = time.monotonic() + _READY_SECONDS, set()
    while True:
        data = status.summarise(read_objects(None), local=True)
        waiting = [each for each in data["waiting"] if "demo" in (each["name"], each["namespace"])]
        if not waiting:
            return str(next(each["url"] for each in data["gateways"] if each["name"] == "demo"))
        if time.monotonic() > deadline:
            why = "; ".join(f"{status.title(each)}: {each['message']}" for each in waiting)
            raise EarmarkError(f"the demo was not serving after {_READY_SECONDS} s (logs are in {home.logs}): {why}")
        if (title := status.title(waiting[0])) not in told:
            told.add(title)
            say(f"  waiting for {title}")
        time.sleep(0.5)


async def _ask(url: str, request: Json) -> str:
    try:
        async with aiohttp.request("POST", f"{url}/chat/completions", json=request) as response:
            if not response.ok:
                raise EarmarkError(f"the gateway answered {response.status}: {await response.text()}")
            return str((await response.json())["choices"][0]["message"]["content"])
    except (aiohttp.ClientError, TimeoutError) as error:
        raise EarmarkError(f"the gateway at {url} did not answer: {error}") from None


def _how_to_call_us() -> str:
    program, on_path = Path(sys.argv[0]), shutil.which("earmark")
    if program.name != "earmark":
        return f"{shlex.quote(sys.executable)} -m earmark"
    if on_path and program.exists() and program.samefile(on_path):
        return "earmark"
    return shlex.quote(os.path.relpath(program) if program.absolute().is_relative_to(Path.cwd()) else str(program))
