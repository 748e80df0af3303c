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
    """The lock, which the kernel drops with its holder, proves that the id is still the supervisor's."""
    with contextlib.suppress(FileNotFoundError), home.lock.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(lock.read() or 0) or None
    return None


def control_plane(home: Home) -> kubeconfig.Kubeconfig:
    if supervisor_pid(home) is None or not home.kubeconfig.exists():
        raise EarmarkError("the local fleet is not running; start it with `earmark up`")
    return kubeconfig.load(home.kubeconfig)


def kubectl_command(home: Home) -> list[str]:
    control_plane(home)
    program = home.fleet / "binaries" / "kubectl"
    return [str(program), f"--kubeconfig={home.kubeconfig}", f"--cache-dir={home.fleet / 'kubectl-cache'}"]


@contextlib.contextmanager
def _one_at_a_time(home: Home) -> Iterator[None]:
    home.root.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(home.root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def up(home: Home, binaries: Path | None) -> None:
    """Returns when the fleet is ready. Does nothing to one that is running."""
    with _one_at_a_time(home):
        home.fleet.mkdir(mode=0o700, exist_ok=True)
        started = None if supervisor_pid(home) else _start(home, binaries)
        deadline, log = time.monotonic() + _START_SECONDS, home.logs / "supervisor.log"
        while not home.outcome.exists():
            if (started.poll() is not None if started else not supervisor_pid(home)) and not home.outcome.exists():
                raise EarmarkError(f"the local fleet stopped while starting: {processes.last_line(log)} (see {log})")
            if time.monotonic() > deadline:
                raise EarmarkError(
                    f"the local fleet was not ready in {_START_SECONDS} s and is still trying (see {log})"
                )
            time.sleep(0.1)
        if problem := home.outcome.read_text():
            raise EarmarkError(f"the local fleet could not start: {problem}")


def _start(home: Home, binaries: Path | None) -> subprocess.Popen[bytes]:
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
    """Returns whether it was running."""
    if not home.fleet.exists():
        return False
    with _one_at_a_time(home):
        if pid := supervisor_pid(home):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
                deadline = time.monotonic() + _STOP_SECONDS
                while supervisor_pid(home) == pid:
                    if time.monotonic() > deadline:
                        os.killpg(pid, signal.SIGKILL)
                    time.sleep(0.05)
        if purge and (home.lock.exists() or home.purchases.exists()):
            shutil.rmtree(home.fleet)
    return pid is not None
