"""Drives the product from outside, as a user does."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.builders import flattened


def earmark(*args, home=None, input=None, check=True):
    env = os.environ | ({"EARMARK_HOME": str(home)} if home else {})
    command = [sys.executable, "-m", "earmark", *map(str, args)]
    run = subprocess.run(command, input=input, capture_output=True, text=True, env=env, timeout=900)
    assert "Traceback" not in run.stderr, run.stderr
    assert not (check and run.returncode), run.stderr
    return run


def as_list(*documents):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": list(flattened(documents))})


def eventually(check, seconds=90):
    """Returns the first true result. The limit only ends a test that would otherwise hang."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, (
            f"never became true: {check.__code__.co_filename}:{check.__code__.co_firstlineno}"
        )
        time.sleep(0.25)
    return result


async def until(read, check):
    for _ in range(1200):
        if check(found := await read()):
            return found
        await asyncio.sleep(0.1)
    raise AssertionError(found)


def condition(document, type="Ready"):
    found = (each for each in (document or {}).get("status", {}).get("conditions", []) if each["type"] == type)
    current = (each for each in found if each.get("observedGeneration") == document["metadata"].get("generation"))
    return next(current, {"status": "", "reason": "", "message": ""})


class LocalFleet:
    def __init__(self, home: Path):
        self.home = home
        self._bought = {}

    def run(self, *args, **options):
        return earmark(*args, home=self.home, **options)

    def buy(self, *purchases, failing=(), missing=()):
        self._bought |= {each["id"]: each for each in purchases}
        cloud = {"reservations": self.bought, "launchFailures": failing, "missingResources": missing}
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
        ]
        run = subprocess.run([*command, *map(str, args)], input=input, capture_output=True, text=True, timeout=120)
        assert not (check and run.returncode), run.stderr
        return run

    def apply(self, *documents):
        return self.kubectl("apply", "-f", "-", input=as_list(*documents))

    def get(self, *args):
        output = self.kubectl("get", *args, "--ignore-not-found", "-o", "json").stdout
        return json.loads(output) if output else None

    def items(self, *args):
        return (self.get(*args) or {"items": []})["items"]

    def until(self, *args, type="Ready", status="True", reason=None, seconds=90):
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

    def process(self, *words):
        """The one descendant whose command line holds all the words."""
        children = self.supervisor().children(recursive=True)
        (found,) = (each for each in children if all(word in " ".join(each.cmdline()) for word in words))
        return found

    def log(self):
        return (self.home / "fleet/logs/supervisor.log").read_text()
