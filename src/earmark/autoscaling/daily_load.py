"""The load of the last few days in ten-minute slots, and its encoding for a status."""

import base64
import struct
import zlib
from array import array

from earmark.autoscaling.recent_load import SLOT_SECONDS

SLOTS_A_DAY = 24 * 3600 // SLOT_SECONDS
DAYS = 4

_MOST_SLOTS = DAYS * SLOTS_A_DAY + 4
_VERSION = "1:"
_FIRST_SLOT = struct.Struct("<i")
_LEVEL = struct.Struct("<e")
_HIGHEST_LEVEL = 65504.0
"""The largest half-precision number."""
_LEAST_CHANGE = 0.02


class DailyLoad:
    """A level for each slot, which is the mean load of its busiest minute. Slots are counted from the epoch.

    A slot that was not watched, or that differs little from the one before it, repeats that one's level. The text
    stops at the last change of level, so a steady load leaves it as it is.
    """

    def __init__(self, saved: str | None) -> None:
        self._first, self._levels = _decoded(saved or "")
        self.text = saved if self._levels else None

    def add(self, slot: int, level: float, noise: float) -> None:
        """Note the level of a slot that has ended."""
        # There are later slots only if the clock has been put back.
        del self._levels[max(slot - self._first, 0) :]
        level = _LEVEL.unpack(_LEVEL.pack(min(round(level), _HIGHEST_LEVEL)))[0]
        if not self._levels:
            self._first, self._levels = slot, array("f", [level])
            return
        last = self._levels[-1]
        if abs(level - last) <= max(noise / 2, last * _LEAST_CHANGE):
            return
        first = max(self._first, slot + 1 - _MOST_SLOTS)
        self._first, self._levels = first, array("f", [*self.levels(first, slot - 1), level])
        packed = _FIRST_SLOT.pack(first) + b"".join(map(_LEVEL.pack, self._levels))
        self.text = _VERSION + base64.b64encode(zlib.compress(packed)).decode()

    def levels(self, first: int, last: int) -> list[float]:
        """Return the levels from one slot to another, or none if the record begins after the first."""
        if not self._levels or first < self._first:
            return []
        stored = self._levels[first - self._first : last + 1 - self._first].tolist()
        return stored + [self._levels[-1]] * (last + 1 - first - len(stored))


def _decoded(text: str) -> tuple[int, "array[float]"]:
    """Return the first slot and the levels, or no levels for text that is spoilt or of another version."""
    nothing = 0, array("f")
    if not text.startswith(_VERSION):
        return nothing
    inflater = zlib.decompressobj()
    try:
        compressed = base64.b64decode(text.removeprefix(_VERSION), validate=True)
        packed = inflater.decompress(compressed, _FIRST_SLOT.size + _LEVEL.size * _MOST_SLOTS + 1)
        (first,) = _FIRST_SLOT.unpack_from(packed)
        levels = array("f", (level for (level,) in _LEVEL.iter_unpack(packed[_FIRST_SLOT.size :])))
    except (ValueError, zlib.error, struct.error):
        return nothing
    return (first, levels) if inflater.eof and all(0 <= level <= _HIGHEST_LEVEL for level in levels) else nothing
