"""Settings of the Python interpreter that keep a controller responsive when it caches millions of objects."""

import gc
import sys

from earmark.controllers.runtime.clock import SYSTEM_CLOCK

_OLDEST_GENERATION = 2
_SLOW_COLLECTION_SECONDS = 0.1
_UNFREEZE_EVERY_SECONDS = 3600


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


def tune() -> None:
    """Make garbage collections rarer and thread switches more frequent, for the whole process."""
    gc.set_threshold(20_000, 10, 10)
    gc.callbacks.append(_Freezer())
    # The event loop waits this long for the planner's thread after each call on a socket.
    sys.setswitchinterval(0.0005)
