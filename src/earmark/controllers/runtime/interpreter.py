"""Settings of the Python interpreter that keep a controller responsive when it caches millions of objects."""

import contextlib
import ctypes
import gc
import sys

from earmark.controllers.runtime.clock import SYSTEM_CLOCK

_OLDEST_GENERATION = 2
_SLOW_COLLECTION_SECONDS = 0.1
_UNFREEZE_EVERY_SECONDS = 3600
_M_MMAP_THRESHOLD = -3
_MAPPED_BYTES = 256 * 2**10
"""The size of the read buffer that uvloop gives each TLS connection."""


class _Freezer:
    """A garbage collector callback that leaves the survivors of a slow full collection out of later ones.

    A full collection stops every thread. The frozen objects are looked at again once an hour.
    """

    def __init__(self) -> None:
        self._collection_started = self._last_unfrozen = SYSTEM_CLOCK.monotonic()

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] < _OLDEST_GENERATION:
            return
        now = SYSTEM_CLOCK.monotonic()
        if phase == "start":
            self._collection_started = now
            if now - self._last_unfrozen > _UNFREEZE_EVERY_SECONDS:
                self._last_unfrozen = now
                gc.unfreeze()
        elif now - self._collection_started > _SLOW_COLLECTION_SECONDS:
            gc.freeze()


def _map_large_blocks() -> None:
    """Have glibc map each large block by itself, so that only the pages which are written take memory.

    Left alone, it soon cuts them from used heap, where the mostly empty buffers of 1,500 watches are resident.
    """
    with contextlib.suppress(AttributeError, OSError):  # Other C libraries have no such setting.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)


def tune() -> None:
    """Make garbage collections rare and short, and thread switches more frequent, for the whole process."""
    _map_large_blocks()
    # A plan of 10,000 replicas starts no collection, and a full one soon follows growth, so it has little to examine.
    gc.set_threshold(100_000, 0, 0)
    gc.callbacks.append(_Freezer())
    # The event loop waits this long for the planner's thread after each call on a socket.
    sys.setswitchinterval(0.0005)
