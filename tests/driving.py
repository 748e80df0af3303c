"""Drives the product from outside, as a user does."""

import asyncio
import contextlib
import difflib
import json
import os
import pprint
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.builders import flattened
from tests.reading import ClusterReader, parse_query

PATIENCE_SECONDS = 240
"""How long any wait lasts. It only ends a test that would otherwise hang, so it allows for a very busy machine."""


def earmark(*args, home=None, input=None, check=True, env=None):
    env = os.environ | (env or {}) | ({"EARMARK_HOME": str(home)} if home else {})
    command = [sys.executable, "-m", "earmark", *map(str, args)]
    run = subprocess.run(command, input=input, capture_output=True, text=True, env=env, timeout=900)
    assert "Traceback" not in run.stderr, run.stderr
    assert not (check and run.returncode), run.stderr
    return run


def as_list(*documents):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": list(flattened(documents))})


def eventually(check, seconds=PATIENCE_SECONDS, pause=0.25):
    """Call `check` until its result is true, and return that result. Give a costly check a longer pause."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, (
            f"never became true: {check.__code__.co_filename}:{check.__code__.co_firstlineno}"
        )
        time.sleep(pause)
    return result


def becomes(read, expected, seconds=PATIENCE_SECONDS):
    """Wait until `read` returns what is expected. If it never does, fail by showing the difference."""
    deadline = time.monotonic() + seconds
    while (found := read()) != expected:
        assert time.monotonic() < deadline, "\n".join(difflib.ndiff(_lines(expected), _lines(found)))
        time.sleep(0.25)


def _lines(value):
    return pprint.pformat(value, width=120).splitlines()


async def until(read, check, pause=0.1):
    for _ in range(int(PATIENCE_SECONDS / pause)):
        if check(found := await read()):
            return found
        await asyncio.sleep(pause)
    raise AssertionError(found)


async def threads_ended():
    """Wait for the threads of `asyncio.to_thread`, which hold a result or an error for a moment after delivering it."""
    loop = asyncio.get_running_loop()
    executor = loop._default_executor
    loop.set_default_executor(ThreadPoolExecutor())
    await asyncio.to_thread(executor.shutdown)


def condition(document, type="Ready"):
    """Return the condition of this type if it describes the object's current generation, or else an empty one."""
    for found in (document or {}).get("status", {}).get("conditions", []):
        if found["type"] == type and found.get("observedGeneration") == document["metadata"].get("generation"):
            return found
    return {"status": "", "reason": "", "message": ""}


class LocalFleet:
    """The local fleet that keeps its state in `home`."""

    def __init__(self, home: Path):
        self.home = home
        self._bought = {}
        self._readers = {}

    def run(self, *args, **options):
        return earmark(*args, home=self.home, **options)

    def buy(self, *purchases, failing=(), missing=(), interruptions=()):
        self._bought |= {purchase["id"]: purchase for purchase in purchases}
        cloud = {"reservations": self.bought, "launchFailures": failing, "missingResources": missing}
        cloud |= {"interruptions": interruptions} if interruptions else {}
        (self.home / "bought.json").write_text(json.dumps(cloud))
        self.run("up", "--cloud", self.home / "bought.json")

    @property
    def bought(self):
        return list(self._bought.values())

    def kubectl(self, *args, input=None, check=True):
        """What `earmark kubectl` runs, without starting Python each time."""
        state = self.home / "fleet"
        command = [
            state / "binaries/kubectl",
            f"--kubeconfig={state / 'kubeconfig'}",
            f"--cache-dir={state / 'kubectl-cache'}",
            f"--request-timeout={PATIENCE_SECONDS}s",
            *map(str, args),
        ]
        run = subprocess.run(command, input=input, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        assert not (check and run.returncode), run.stderr
        return run

    def apply(self, *documents):
        return self.kubectl("apply", "-f", "-", input=as_list(*documents))

    def get(self, *args):
        """Return what `kubectl get` finds with these arguments, or None."""
        query = parse_query(*args)
        folder = self.home / "fleet" / (f"clusters/{query.context}" if query.context else "control-plane")
        return self._readers.setdefault(folder, ClusterReader(folder)).get(query)

    def items(self, *args):
        return (self.get(*args) or {"items": []})["items"]

    def until(self, *args, type="Ready", status="True", reason=None, seconds=PATIENCE_SECONDS):
        """Waits for a condition, and returns it."""
        seen = []

        def check():
            seen[:] = [condition(self.get(*args), type)]
            return seen[0]["reason"] == reason if reason else seen[0]["status"] == status

        try:
            eventually(check, seconds)
        except AssertionError:
            raise AssertionError(f"{args} stayed at {seen[0]}") from None
        return seen[0]

    def supervisor(self):
        return psutil.Process(int((self.home / "fleet/supervisor.lock").read_text()))

    def processes(self, *words):
        """Return the supervisor's descendants whose command lines hold all the words."""
        found = []
        for child in self.supervisor().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if all(word in " ".join(child.cmdline()) for word in words):
                    found.append(child)
        return found

    def process(self, *words):
        (found,) = self.processes(*words)
        return found

    def log(self):
        return (self.home / "fleet/logs/supervisor.log").read_text()
