"""Child processes and tasks that never outlive their parent."""

import asyncio
import contextlib
import ctypes
import fcntl
import functools
import os
import random
import signal
import socket
import sys
import tempfile
from asyncio.subprocess import DEVNULL, STDOUT, Process
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"

_PR_SET_PDEATHSIG = 1
_MAX_LOG_BYTES = 20 * 2**20
# Below the range that the kernel gives to outgoing connections, which could take a port before its server starts.
# Also below 20000, from where the first release picks ports without claiming them.
_PORTS = range(10000, 20000)
_handed_out: set[int] = set()


def _die_with_parent() -> Callable[[], None] | None:
    """Return a function for a child to run before its program, after which Linux kills it when we die."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:  # The parent died before the call took effect.
            os._exit(1)

    return arrange


async def spawn(command: Sequence[str | Path], log: Path | None, env: Mapping[str, str] | None = None) -> Process:
    """Start a child that Linux kills when this process dies, however it dies.

    Call this from the main thread: the kernel watches the thread that forked, not the process.
    """
    with contextlib.ExitStack() as stack:
        output = None
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
            is_too_large = log.exists() and log.stat().st_size > _MAX_LOG_BYTES
            output = stack.enter_context(log.open("wb" if is_too_large else "ab"))
        return await asyncio.create_subprocess_exec(
            *command,
            stdin=DEVNULL,
            stdout=output,
            stderr=STDOUT if log else None,
            env=env,
            preexec_fn=_die_with_parent(),
        )


async def stop(process: Process, grace: float = 10) -> None:
    """Send SIGTERM, kill the process if it still runs after `grace` seconds, and wait for it to exit."""
    try:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), grace)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    await process.wait()


def last_line(log: Path) -> str:
    """Return the last line of a process's log, to explain its exit. An unreadable log gives an empty string."""
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2000))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2]
    return ""


def free_port(preferred: int | None = None) -> int:
    """Return a loopback port that nothing listens on, and that no other Earmark process is about to listen on.

    The preferred port is returned whenever nothing listens on it, so that addresses survive a restart.
    """
    if preferred and _can_bind(preferred):
        _claim(preferred)
        return preferred
    for port in random.sample(_PORTS, len(_PORTS)):
        if port not in _handed_out and _can_bind(port) and _claim(port):
            return port
    raise OSError("no free port on loopback")


def _can_bind(port: int) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((LOOPBACK, port))
        return True
    return False


def _claim(port: int) -> bool:
    """Keep the user's other Earmark processes from choosing a port, and return False if one of them has chosen it.

    A server may take seconds to start listening, so a port that can be bound may already be spoken for. A claim is a
    lock on one byte of a shared file, which the kernel releases when this process ends.
    """
    try:
        fcntl.lockf(_claims_file(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Without a temporary folder that takes locks, a port that can be bound is the best choice left.
    _handed_out.add(port)
    return True


@functools.cache
def _claims_file() -> int:
    """Return the descriptor of the file of claims. It stays open, because closing it would release them all."""
    path = Path(tempfile.gettempdir()) / f"earmark-ports-{os.getuid()}.lock"
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def run_until_signalled(
    main: Coroutine[Any, Any, None], loop: Callable[[], asyncio.AbstractEventLoop] | None = None
) -> None:
    """Run a server. The first SIGTERM or SIGINT cancels it, so that it cleans up; later ones do not cut that short."""

    async def run() -> None:
        task = asyncio.create_task(main)
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, lambda: task.cancelling() or task.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await task

    with asyncio.Runner(loop_factory=loop) as runner:
        runner.run(run())


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Cancel the tasks and wait until they have ended, ignoring their errors."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def background(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run the work for as long as the block does. If any of it fails, the block ends with that error."""
    body = asyncio.current_task()
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    failures: list[BaseException] = []

    def finished(task: asyncio.Task[None]) -> None:
        if body and not task.cancelled() and (error := task.exception()):
            failures.append(error)
            body.cancel()

    for task in tasks:
        task.add_done_callback(finished)
    try:
        yield
    except asyncio.CancelledError:
        if body and failures:
            body.uncancel()
            raise failures[0] from None
        raise
    finally:
        for task in tasks:
            task.remove_done_callback(finished)
        await cancel(*tasks)
