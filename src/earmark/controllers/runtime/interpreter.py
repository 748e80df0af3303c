"""Settings that keep a controller responsive when it caches millions of objects."""

import gc
import sys

from earmark.controllers.runtime.clock import SYSTEM_CLOCK

_SLOW_COLLECTION_SECONDS, _THAW_SECONDS = 0.1, 3600


class _Freezer:
    """A full collection stops everything, so what survives a slow one is left out of the next, for an hour."""

    def __init__(self) -> None:
        self._started = self._thawed = SYSTEM_CLOCK.monotonic()

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] < 2:
            return
        now = SYSTEM_CLOCK.monotonic()
        if phase == "start":
            self._started = now
            if now - self._thawed > _THAW_SECONDS:
                self._thawed = now
                gc.unfreeze()
        elif now - self._started > _SLOW_COLLECTION_SECONDS:
            gc.freeze()


def tune() -> None:
    gc.set_threshold(20_000, 10, 10)
    gc.callbacks.append(_Freezer())
    # The event loop waits this long for the planner's thread after each call on a socket.
    sys.setswitchinterval(0.0005)
