"""Starting and stopping the local fleet from another process."""

import asyncio
import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from earmark import processes
from earmark.errors import EarmarkError
from earmark.kube import kubeconfig
from earmark.local import packages
from earmark.local.home import Home

_START_SECONDS = 300
_STOP_SECONDS = 45


def supervisor_pid(home: Home) -> int | None:
    """Return the supervisor's process id, or None if it is not running.

    The lock, which the kernel drops with its holder, proves that the id is still the supervisor's.
    """
    with contextlib.suppress(FileNotFoundError), home.lock.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(lock.read() or 0) or None
    return None


def control_plane(home: Home) -> kubeconfig.Kubeconfig:
    """Return the kubeconfig of the fleet's control plane. Raise EarmarkError if the fleet is not running."""
    if supervisor_pid(home) is None or not home.kubeconfig.exists():
        raise EarmarkError("the local fleet is not running; start it with `earmark up`")
    return kubeconfig.load(home.kubeconfig)


def kubectl_command(home: Home) -> list[str]:
    """Return the start of a kubectl command line for the fleet. Raise EarmarkError if the fleet is not running."""
    control_plane(home)
    program = home.fleet / "binaries" / "kubectl"
    return [str(program), f"--kubeconfig={home.kubeconfig}", f"--cache-dir={home.fleet / 'kubectl-cache'}"]


@contextlib.contextmanager
def _one_at_a_time(home: Home) -> Iterator[None]:
    """Keep other processes from starting or stopping this fleet while the block runs."""
    home.root.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(home.root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def up(home: Home, binaries: Path | None) -> None:
    """Start the fleet unless it is running, and return when it is ready."""
    with _one_at_a_time(home):
        home.fleet.mkdir(mode=0o700, exist_ok=True)
        child = None if supervisor_pid(home) else _start_supervisor(home, binaries)
        _await_outcome(home, child)
        if problem := home.outcome.read_text():
            raise EarmarkError(f"the local fleet could not start: {problem}")


def _await_outcome(home: Home, child: subprocess.Popen[bytes] | None) -> None:
    """Wait until the supervisor says how starting went. `child` is the supervisor, if this process started it."""
    deadline = time.monotonic() + _START_SECONDS
    log = home.logs / "supervisor.log"
    while not home.outcome.exists():
        has_exited = child.poll() is not None if child else not supervisor_pid(home)
        # It may have written the outcome just before it exited.
        if has_exited and not home.outcome.exists():
            raise EarmarkError(f"the local fleet stopped while starting: {processes.last_line(log)} (see {log})")
        if time.monotonic() > deadline:
            raise EarmarkError(f"the local fleet was not ready in {_START_SECONDS} s and is still trying (see {log})")
        time.sleep(0.1)


def _start_supervisor(home: Home, binaries: Path | None) -> subprocess.Popen[bytes]:
    folder = asyncio.run(packages.programs(packages.KUBERNETES, binaries))
    (home.fleet / "binaries").unlink(missing_ok=True)
    (home.fleet / "binaries").symlink_to(folder)
    home.outcome.unlink(missing_ok=True)
    home.logs.mkdir(exist_ok=True)
    env = os.environ | ({"EARMARK_BINARIES": str(folder)} if binaries else {})
    with (home.logs / "supervisor.log").open("ab") as log:
        command = [sys.executable, "-P", "-m", "earmark.local.supervisor", str(home.root), str(folder)]
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, start_new_session=True
        )


def down(home: Home, *, purge: bool) -> bool:
    """Stop the fleet, and with `purge` delete its files. Return whether it was running."""
    if not home.fleet.exists():
        return False
    with _one_at_a_time(home):
        if pid := supervisor_pid(home):
            _stop_supervisor(home, pid)
        holds_a_fleet = home.lock.exists() or home.purchases.exists()
        if purge and holds_a_fleet:
            shutil.rmtree(home.fleet)
    return pid is not None


def _stop_supervisor(home: Home, pid: int) -> None:
    """Ask the supervisor to stop and wait until it has. If it takes too long, kill it and its children."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + _STOP_SECONDS
        while supervisor_pid(home) == pid:
            if time.monotonic() > deadline:
                os.killpg(pid, signal.SIGKILL)
            time.sleep(0.05)
