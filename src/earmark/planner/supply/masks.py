"""Helpers for bit masks. One can have a few hundred thousand bits, so these do little arithmetic on the whole."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

K = TypeVar("K", bound=Hashable)

_SHORT = 4096
"""Up to this many bits, arithmetic on the whole integer is quicker than converting it to an array."""


def positions_in(mask: int) -> Iterator[int]:
    """Yield the positions of a mask's bits, the lowest first."""
    if mask.bit_length() > _SHORT:
        packed = np.frombuffer(mask.to_bytes((mask.bit_length() + 63) // 64 * 8, "little"), dtype="<u8")
        for index in np.flatnonzero(packed):
            start = 64 * int(index)
            for position in positions_in(int(packed[index])):
                yield start + position
        return
    while mask:
        lowest = mask & -mask
        mask ^= lowest
        yield lowest.bit_length() - 1


def bits_of(mask: int) -> np.ndarray[Any, np.dtype[np.bool_]]:
    """Return whether each position is in a mask, up to its highest."""
    packed = np.frombuffer(mask.to_bytes((mask.bit_length() + 7) // 8, "little"), dtype=np.uint8)
    return np.unpackbits(packed, bitorder="little").view(np.bool_)


def has_bits(mask: int, positions: list[int]) -> list[bool]:
    """Return whether each of these positions is in a mask."""
    bits = bits_of(mask)
    return [position < len(bits) and bool(bits[position]) for position in positions]


def mask_of(positions: list[int]) -> int:
    """Return the mask that has the bits at these positions, which are distinct and in ascending order."""
    if not positions or positions[-1] < _SHORT:
        return sum(1 << position for position in positions)
    if len(positions) > _SHORT:
        bits = np.zeros(positions[-1] + 1, dtype=np.bool_)
        bits[positions] = True
        return int.from_bytes(np.packbits(bits, bitorder="little").tobytes(), "little")
    lowest = positions[0] >> 3
    packed = bytearray((positions[-1] >> 3) - lowest + 1)
    for position in positions:
        packed[(position >> 3) - lowest] |= 1 << (position & 7)
    return int.from_bytes(packed, "little") << 8 * lowest


def masks_by_key(keys: Iterable[tuple[int, K]]) -> dict[K, int]:
    """Return the mask of the positions that have each key, given the pairs in ascending order of position."""
    positions: dict[K, list[int]] = defaultdict(list)
    for position, key in keys:
        positions[key].append(position)
    return {key: mask_of(of_key) for key, of_key in positions.items()}


class MaskUnion(Generic[K]):
    """A set of keys whose masks do not overlap, and the union of those masks."""

    def __init__(self, masks: Mapping[K, int]) -> None:
        self._masks = masks
        self.keys: set[K] = set()
        self.mask = 0

    def switch(self, key: K, is_member: bool) -> None:
        """Add the key or remove it. Nothing is computed if that changes nothing."""
        if is_member != (key in self.keys):
            self.keys ^= {key}
            self.mask ^= self._masks.get(key, 0)
